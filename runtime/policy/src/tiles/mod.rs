//! Decides which ways of a cache each function gets, called its tile, and which core it runs on.
//! The agent, the dispatcher and the model all run this code.

pub mod forest;
pub mod packing;
pub mod placing;
pub mod region;
pub mod sizing;
pub mod states;

use std::fmt;

use manx_types::caches::CacheLevel;
use serde::{Deserialize, Serialize};

/// A function's ways in each cache. Zero is all of them.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Tile {
    pub l2: u8,
    pub l3: u8,
    /// With code and data prioritization (CDP), how many of those ways hold code. Zero means a
    /// quarter.
    pub l2_code: u8,
    pub l3_code: u8,
}

/// The memory that a function's calls touch, and how long one runs.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct FunctionTraits {
    pub code_kib: u32,
    pub data_kib: u32,
    pub running_us: f64,
}

impl Tile {
    pub fn of(sizes: &[u32]) -> Self {
        let ways = |index: usize| sizes[index].try_into().unwrap_or(0);
        Self { l2: ways(0), l3: ways(1), ..Self::default() }
    }

    /// The tile's ways in one cache, up to the `available` ones.
    pub fn ways(self, level: CacheLevel, available: u32) -> u32 {
        match [self.l2, self.l3][level as usize] {
            0 => available,
            ways => available.min(ways.into()),
        }
    }

    /// Zero if code and data should share the ways, as in a tile of one way or of all.
    pub fn code_ways(self, level: CacheLevel, available: u32) -> u32 {
        let ways = self.ways(level, available);
        let wanted = match [self.l2_code, self.l3_code][level as usize] {
            0 if ways == available => 0,
            0 => ways.div_ceil(4),
            code => code.into(),
        };
        wanted.min(ways.saturating_sub(1))
    }

    pub fn is_valid(self) -> bool {
        let fits = |ways: u8, code: u8| ways <= 32 && code < if ways == 0 { 32 } else { ways };
        fits(self.l2, self.l2_code) && fits(self.l3, self.l3_code)
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ways = |ways: u8| if ways == 0 { "all".into() } else { ways.to_string() };
        write!(out, "L2 {}, L3 {}", ways(self.l2), ways(self.l3))
    }
}
