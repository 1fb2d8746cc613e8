//! The caches that can be partitioned, and what a function holds in one.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum CacheLevel {
    L2,
    L3,
}

impl CacheLevel {
    pub const BOTH: [Self; 2] = [Self::L2, Self::L3];
}

/// One instance of a cache.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct CacheShape {
    pub kib: u32,
    pub ways: u32,
}

/// The L2 and the L3.
pub type CacheGeometry = [CacheShape; 2];

/// One function's entry in the table of an L2. The ways are bit masks.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct TileState {
    pub function: u64,
    /// The ways that it last ran in.
    pub tile: u32,
    /// Those of them that no other function has run in since.
    pub held: u32,
}
