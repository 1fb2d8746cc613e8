//! Chooses the best reading of the whole server's power.

use std::path::Path;

use manx_host::power_meter;
use manx_policy::boost::governor::Reading;
use manx_protocol::messages::boost::Sensor;

/// A figure from `manx boost power` is used for this long.
const FED_SECONDS: f64 = 10.0;
/// A BMC takes milliseconds to answer, and has a new figure no more often.
const POLL_SECONDS: f64 = 1.0;
const BMC_LAG_SECONDS: f64 = 2.0;
const RAPL_LAG_SECONDS: f64 = 1.0;
/// RAPL's first reading takes two samples, so its absence is no fault for this long.
const RAPL_START_SECONDS: f64 = 2.5;

#[derive(Debug, Default)]
pub(super) struct Sensors {
    /// The best reading as of the last round.
    pub reading: Option<(Reading, Sensor)>,
    pub awaits_rapl: bool,
    /// The watts that `manx boost power` last gave, and when.
    pub fed: Option<(f64, f64)>,
    /// The watts that the BMC last gave, and when it was asked.
    polled: (Option<f64>, f64),
    first_update_at: Option<f64>,
}

impl Sensors {
    /// RAPL sees only part of a server, so it is used only if `margin_watts` stands for the rest.
    pub fn update(
        &mut self,
        sysroot: &Path,
        rapl_watts: Option<f64>,
        margin_watts: Option<u32>,
        now: f64,
    ) {
        let whole = rapl_watts.zip(margin_watts).map(|(watts, margin)| watts + f64::from(margin));
        self.reading = self.read(sysroot, whole, now);
        self.awaits_rapl = margin_watts.is_some()
            && now < *self.first_update_at.get_or_insert(now) + RAPL_START_SECONDS;
    }

    fn read(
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
