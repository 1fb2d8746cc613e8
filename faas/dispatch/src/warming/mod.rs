//! Loads functions before they are called, and unloads them when no call is likely.
//!
//! [`planner`] and [`stages`] decide, and do no I/O. `manx replay` runs the same planner.

mod chance;
mod histogram;
pub mod network;
pub mod planner;
mod predictors;
mod price;
pub mod stages;
#[cfg(test)]
mod tests;

pub use self::chance::Estimate;
pub use self::predictors::{Predictor, Trigger};
