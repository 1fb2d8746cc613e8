//! The node's view of its hardware: who may use which cores, and how batch work harvests the rest.

pub mod cgroup;
pub mod cores;
pub mod harvest;
