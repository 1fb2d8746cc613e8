//! Runs workloads above the sustained frequency on request.
//!
//! This feeds requests and power readings to manx-policy's governor, and keeps its state on disk.
//! The power controller then sets the frequencies that the governor has granted.

mod commands;
mod controller;
mod outcomes;
pub mod priority;
mod reporting;
mod requests;
mod sensors;
mod share;
mod store;

use manx_policy::boost::calendar::{DAY_SECONDS, WeekTime};

pub(crate) use self::controller::{BoostController, BoostInputs};
pub(crate) use self::requests::Instance;
pub(crate) use self::store::end_boosts;

/// The present time of the week, in the local time zone.
fn week_time() -> WeekTime {
    let now = jiff::Zoned::now();
    let [day, hour, minute, second] =
        [now.weekday().to_monday_zero_offset(), now.hour(), now.minute(), now.second()]
            .map(|part| u32::from(part.unsigned_abs()));
    WeekTime::new(day * DAY_SECONDS + hour * 3600 + minute * 60 + second)
}
