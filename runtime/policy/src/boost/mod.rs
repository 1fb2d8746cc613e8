//! Which workloads may run above the sustained frequency.
//!
//! A boost is limited by the server's share of its rack's power, and by each core's weekly budget.
//!
//! ```text
//! requests → governor → a frequency for each workload
//!            ↑ history, ledger, explorer, and a share from the rack's coordinator
//! RAPL and the BMC's meter → draw → the governor, and the limiter → a limit for each package
//! ```

pub mod calendar;
pub mod draw;
pub mod explorer;
pub mod governor;
pub mod history;
pub mod ledger;
pub mod limiter;
#[cfg(test)]
mod plant_tests;
pub mod request;
pub mod shares;
#[cfg(test)]
mod tests;
