//! The node agent: who may use which cores, and how batch work harvests the rest.

pub mod agent;
mod allocation;
pub mod cache;
pub mod config;
mod core_set;
pub mod cores;
pub mod doctor;
mod hardware;
pub mod harvest;
pub mod journal;
pub mod overclock;
pub mod pacing;
pub mod placement;
pub mod power;
pub mod supervisor;
pub mod tiles;
pub mod versioned;

pub use core_set::CoreSet;
pub use hardware::{caches, cgroup, limit_group, tile_device};
