//! Samples RAPL's zones.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::rapl::{self, Domain, Zone};
use manx_protocol::messages::power::ZoneStatus;

/// Counters move every millisecond, so a shorter interval gives a rough rate.
const SHORTEST_SAMPLING: Duration = Duration::from_millis(100);
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Counters {
    sysroot: PathBuf,
    pub zones: Vec<Zone>,
    sampled_at: Option<Instant>,
    searched_at: Instant,
}

impl Counters {
    pub fn new(sysroot: &Path) -> Self {
        let (sysroot, searched_at) = (sysroot.to_owned(), Instant::now());
        Self { sysroot, zones: Vec::new(), sampled_at: None, searched_at }
    }

    pub fn sample(&mut self) {
        let now = Instant::now();
        if self.sampled_at.is_some_and(|then| now < then + SHORTEST_SAMPLING) {
            return;
        }
        self.sampled_at = Some(now);
        if self.zones.is_empty() || now >= self.searched_at + SEARCH_INTERVAL {
            self.searched_at = now;
            Zone::find_again(&mut self.zones, &self.sysroot);
        }
        self.zones.iter_mut().for_each(|zone| zone.sample(Instant::now()));
    }

    fn latest(&self) -> Vec<Option<f64>> {
        self.zones.iter().map(|zone| zone.watts).collect()
    }

    pub fn watts(&self) -> Option<f64> {
        rapl::total(&self.zones, &self.latest())
    }

    /// Each zone's part of the total, as a mean since the last call.
    pub fn take_parts(&mut self) -> Vec<Option<f64>> {
        let means = Vec::from_iter(self.zones.iter_mut().map(Zone::take_mean_watts));
        rapl::parts(&self.zones, &means)
    }

    pub fn describe(&self) -> Vec<ZoneStatus> {
        // Until a counter has moved, this shows which zones will be in the total.
        let figures = match self.watts() {
            Some(_) => self.latest(),
            None => vec![Some(0.0); self.zones.len()],
        };
        let describe = |(zone, part): (&Zone, Option<f64>)| ZoneStatus {
            name: zone.name.clone(),
            is_in_total: part.is_some(),
            joules: zone.joules().ok(),
            watts: zone.watts,
            limit_watts: zone.limit_watts(),
            problem: zone.joules().err().map(Into::into),
        };
        self.zones.iter().zip(rapl::parts(&self.zones, &figures)).map(describe).collect()
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let has_total = self.watts().is_some();
        let parts = rapl::parts(&self.zones, &self.latest());
        self.zones.iter().zip(parts).filter_map(move |(zone, part)| {
            let is_needed = has_total && matches!(zone.domain, Domain::Package | Domain::Memory);
            let outcome = match part {
                Some(_) => "it is counted as the mean of the other zones of its kind",
                None => "it is left out of the total",
            };
            (is_needed && zone.watts.is_none())
                .then(|| format!("RAPL's zone {} gives no figure, so {outcome}", zone.name))
        })
    }
}
