//! Finds workloads' threads, moves them between cores and cgroups, and undoes those changes.

pub mod change;
pub mod discovery;
pub mod record;
pub mod tracker;
