//! Gathers the readings of the whole server's power.

use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use manx_host::clock::uptime_seconds;
use manx_host::power_meter::PowerMeter;
use manx_policy::boost::draw::{Basis, DrawEstimator, MeterReading, OFFSET_KEPT_SECONDS};
use manx_policy::boost::governor::Reading;
use manx_protocol::messages::boost::Sensor;

/// A figure from `manx boost power` is good for this long.
const FED_SECONDS: f64 = 10.0;
/// And one from the BMC for this long, so that one slow or failed poll ends no boost.
const POLLED_SECONDS: f64 = 3.0;
/// A BMC has a new figure no more often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the first round waits for the BMC, so that a boost can be granted at once.
const FIRST_POLL_TIMEOUT: Duration = Duration::from_millis(500);
/// RAPL's first reading takes two samples, so its absence is no fault for this long.
const RAPL_START_SECONDS: f64 = 2.5;

#[derive(Debug, Default)]
pub(super) struct Sensors {
    /// The best reading as of the last update.
    pub reading: Option<(Reading, Sensor)>,
    pub awaits_rapl: bool,
    pub estimator: DrawEstimator,
    /// When `manx boost power` gave the last figure, unless the BMC has given one since.
    fed_at: Option<f64>,
    polls: Option<Receiver<Option<MeterReading>>>,
    first_update_at: Option<f64>,
}

/// Polls the BMC on a thread of its own, since a busy BMC takes seconds to answer. The thread ends
/// once the receiver is dropped.
fn poll_meter(sysroot: &Path) -> Option<Receiver<Option<MeterReading>>> {
    let (sysroot, (sender, receiver)) = (sysroot.to_owned(), mpsc::sync_channel(4));
    let poll = move || {
        let mut meter = None;
        loop {
            // While the meter has no figure, a meter of one part must not take its place.
            meter = meter.filter(PowerMeter::exists).or_else(|| PowerMeter::find(&sysroot));
            let reading = meter.as_ref().and_then(|meter| {
                let interval_seconds = meter.interval_seconds();
                let watts = meter.watts()?;
                let read_at = uptime_seconds();
                Some(MeterReading {
                    watts,
                    interval_seconds,
                    read_at,
                    expires_at: read_at + POLLED_SECONDS,
                })
            });
            if sender.send(reading).is_err() {
                return;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    };
    std::thread::Builder::new().name("power-meter".into()).spawn(poll).ok().map(|_| receiver)
}

impl Sensors {
    /// Takes a figure from `manx boost power`, which goes before the BMC's while it is fresh.
    pub fn feed(&mut self, watts: f64, now: f64) {
        self.fed_at = Some(now);
        self.estimator.record_meter(MeterReading {
            watts,
            interval_seconds: None,
            read_at: now,
            expires_at: now + FED_SECONDS,
        });
    }

    pub fn update(&mut self, sysroot: &Path, margin_watts: Option<u32>, now: f64) {
        let mut first = None;
        if self.polls.is_none() {
            self.polls = poll_meter(sysroot);
            first = self.polls.as_ref().and_then(|it| it.recv_timeout(FIRST_POLL_TIMEOUT).ok());
        }
        let polled = first.into_iter().chain(self.polls.iter().flat_map(Receiver::try_iter));
        for meter in polled.flatten() {
            if self.fed_at.is_none_or(|then| now >= then + FED_SECONDS) {
                self.fed_at = None;
                self.estimator.record_meter(meter);
            }
        }
        let estimate = self.estimator.estimate(now, margin_watts.map(f64::from));
        self.reading = estimate.map(|(reading, basis)| match basis {
            Basis::Margin => (reading, Sensor::Rapl),
            Basis::Meter if self.fed_at.is_some() => (reading, Sensor::Fed),
            Basis::Meter => (reading, Sensor::Bmc),
        });
        self.awaits_rapl = margin_watts.is_some()
            && now < *self.first_update_at.get_or_insert(now) + RAPL_START_SECONDS;
    }

    pub fn note(&self, now: f64) -> Option<String> {
        self.reading.filter(|(_, sensor)| *sensor != Sensor::Rapl)?;
        self.estimator.meter_age_seconds(now).filter(|&age| age >= FED_SECONDS)?;
        Some(format!(
            "the server's power meter has stopped giving figures; for {} minutes the draw is taken \
             from RAPL and the meter's last offset",
            OFFSET_KEPT_SECONDS / 60.0
        ))
    }
}
