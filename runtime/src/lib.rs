//! The node agent: who may use which cores, and how batch work harvests the rest.

pub mod agent;
mod allocation;
pub mod config;
mod core_set;
pub mod cores;
pub mod doctor;
mod hardware;
pub mod harvest;
pub mod journal;
pub mod supervisor;

pub use core_set::CoreSet;
pub use hardware::{cgroup, limit_group};
