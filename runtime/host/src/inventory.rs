//! What `manx trial` needs to know of a machine. Nothing here writes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use manx_types::{CoreSet, Khz};

use crate::cpufreq::Policy;
use crate::rapl::{self, Domain, Zone};
use crate::resctrl::{MOUNT, Resctrl};
use crate::{thread, topology};

const MAX_SERVICE_CORES: usize = 4;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Inventory {
    /// A few whole cores, as far as possible from the first.
    pub service_cores: CoreSet,
    /// The service cores, and the other usable cores of their NUMA node.
    pub node_cores: CoreSet,
    /// Where turbo begins, if the driver says.
    pub base: Option<Khz>,
    /// The packages' long-term limits together.
    pub limit_watts: Option<f64>,
}

impl Inventory {
    pub fn of(sysroot: &Path) -> io::Result<Self> {
        let topology = topology::read(sysroot).map_err(io::Error::other)?;
        let allowed = topology.online & thread::affinity(0)?;
        let usable = (allowed - topology.isolated).or(allowed);
        let last = usable.iter().next_back().ok_or(io::Error::other("no core can be used"))?;
        let node = topology.nodes.values().find(|node| node.contains(last));
        let node_cores = node.map_or(usable, |&node| node & usable);
        let whole = |core| (topology.whole_cores(CoreSet::of(core)) | CoreSet::of(core)) & usable;
        let spare = node_cores - node_cores.iter().take(1).map(whole).collect();
        let mut service_cores = CoreSet::default();
        for core in spare.or(CoreSet::of(last)).iter().rev() {
            if service_cores.len() < MAX_SERVICE_CORES {
                service_cores |= whole(core);
            }
        }
        let zones = Zone::find_all(sysroot);
        let packages = zones.iter().filter(|zone| zone.domain == Domain::Package);
        let limit_watts = packages.map(Zone::limit_watts).sum::<Option<f64>>();
        let base = Policy::read_all(sysroot).iter().filter_map(|policy| policy.base).min();
        Ok(Self {
            service_cores,
            node_cores,
            base,
            limit_watts: limit_watts.filter(|&it| it > 0.0),
        })
    }
}

/// Every frequency limit, power limit and resctrl group, by its path.
pub fn settings(sysroot: &Path) -> BTreeMap<String, String> {
    let name = |path: &Path| path.display().to_string();
    let clocks = Policy::read_all(sysroot).into_iter().flat_map(|policy| policy.originals());
    let mut all = BTreeMap::from_iter(clocks.map(|file| (name(&file.path), file.value)));
    for zone in Zone::find_all(sysroot) {
        all.extend(zone.limit_watts().map(|watts| (name(&zone.folder), format!("{watts} W"))));
    }
    if let Ok(resctrl) = Resctrl::lock(&sysroot.join(MOUNT), LOCK_TIMEOUT) {
        for group in resctrl.groups().into_iter().chain([resctrl.root()]) {
            all.extend(group.schemata().ok().map(|it| (name(&group.0), it.lines().join(" "))));
        }
    }
    all
}

/// Counts RAPL's total energy from its own start. Sample it more often than a counter wraps.
#[derive(Debug)]
pub struct EnergyMeter(Vec<Zone>);

impl EnergyMeter {
    pub fn start(sysroot: &Path) -> Self {
        let mut meter = Self(Zone::find_all(sysroot));
        meter.sample();
        meter
    }

    pub fn sample(&mut self) {
        self.0.iter_mut().for_each(|zone| zone.sample(Instant::now()));
    }

    pub fn joules(&self) -> Result<f64, &str> {
        let moved = |zone: &Zone| zone.joules().ok().filter(|&joules| joules > 0.0);
        rapl::total(&self.0, &Vec::from_iter(self.0.iter().map(moved))).ok_or_else(|| {
            match self.0.iter().find_map(|zone| zone.joules().err()) {
                Some(problem) => problem,
                None if self.0.is_empty() => "there are no RAPL counters",
                None => "RAPL's counters did not move",
            }
        })
    }
}
