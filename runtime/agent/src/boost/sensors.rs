//! Chooses the best reading of the whole server's power.

use std::path::Path;

use manx_host::power_meter;
use manx_policy::boost::governor::Reading;
use manx_protocol::messages::boost::Sensor;


/// A figure that is fed in counts for this long.
const FED_SECONDS: f64 = 10.0;
/// A BMC takes milliseconds to answer, and has a new figure no more often.
const POLL_SECONDS: f64 = 1.0;
const BMC_LAG_SECONDS: f64 = 2.0;
const RAPL_LAG_SECONDS: f64 = 1.0;

/// Each figure is in watts, with the time at which it was taken.
#[derive(Debug, Default)]
pub(super) struct Sensors {
    pub fed: Option<(f64, f64)>,
    polled: (Option<f64>, f64),
}

impl Sensors {
    /// `rapl_watts` includes the margin.
    pub fn read(
        &mut self,
        sysroot: &Path,
        rapl_watts: Option<f64>,
        now: f64,
    ) -> Option<(Reading, Sensor)> {
        let aged = |watts, then: f64| Reading { watts, lag_seconds: BMC_LAG_SECONDS + now - then };
        if let Some((watts, then)) = self.fed.filter(|&(_, then)| now < then + FED_SECONDS) {
            return Some((aged(watts, then), Sensor::Fed));
        }
        if now >= self.polled.1 + POLL_SECONDS {
            self.polled = (power_meter::watts(sysroot), now);
        }
        let rapl = |watts| (Reading { watts, lag_seconds: RAPL_LAG_SECONDS }, Sensor::Rapl);
        let (polled, then) = self.polled;
        polled.map(|watts| (aged(watts, then), Sensor::Bmc)).or(rapl_watts.map(rapl))
    }
}
