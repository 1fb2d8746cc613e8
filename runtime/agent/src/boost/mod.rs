//! Frequencies above the sustained one, within a share of the rack's power and each core's lifetime.
//!
//! ```text
//! asks → governor → bounds for the power controller's clocks
//!        ↑ history, ledger, explorer, and a share from the rack's coordinator
//! ```
//!
//! The public modules do no I/O, and the model runs them as they stand.

pub mod asks;
pub mod calendar;
mod commands;
mod controller;
mod desk;
pub mod explorer;
pub mod governor;
pub mod history;
pub mod ledger;
mod outcomes;
pub(crate) mod priority;
pub mod protocol;
mod reporting;
mod sensors;
pub mod settings;
pub mod shares;
mod store;
#[cfg(test)]
mod tests;

use nix::time::{ClockId, clock_gettime};

pub(crate) use self::controller::{BoostController, BoostInputs};
pub(crate) use self::requests::Instance;
pub(crate) use self::store::end_boosts;

/// Seconds since boot, which no setting of the clock changes.
pub fn now() -> f64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    std::time::Duration::from(time).as_secs_f64()
}
