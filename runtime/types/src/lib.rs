//! The vocabulary that the other crates share: cores, topology, caches and units. It does no I/O.

pub mod caches;
mod core_set;
pub mod lending;
pub mod masks;
mod tier;
mod topology;
mod units;
pub mod versioned;

pub use self::core_set::{CoreId, CoreSet, MAX_CORES};
pub use self::tier::Tier;
pub use self::topology::Topology;
pub use self::units::{Khz, MAX_FREQUENCY_LEVELS, Percent, Watts};
