//! Describes the classes and the tiles, with what resctrl's monitoring says of them.

use std::collections::BTreeMap;
use std::time::Instant;

use manx_host::doctor;
use manx_host::resctrl::{Group, Resctrl, Schemata};
use manx_host::tile_device::TileDevice;
use manx_protocol::messages::cache::{CacheStatus, ClassStatus, FunctionStatus, ModuleStatus};
use manx_types::CoreSet;

use super::claim::Claim;
use super::classes::{Classes, GroupSpec, Purpose};
use super::{CacheController, Function};

const ROOT: &str = "/";

/// One group's counters.
#[derive(Debug, Default)]
struct Reading {
    /// By L3.
    occupancy_bytes: Vec<Option<u64>>,
    bytes_per_second: Vec<Option<u64>>,
    /// The last number that each L3 gave for its traffic, and when.
    total_bytes: BTreeMap<String, (u64, Instant)>,
}

#[derive(Debug, Default)]
pub(super) struct Monitor {
    /// How many classes tiles could have in the last round.
    pub tile_classes: usize,
    /// By group.
    readings: BTreeMap<String, Reading>,
}

impl Reading {
    fn update(&mut self, group: &Group) {
        let (totals, now) = (group.counters("mbm_total_bytes"), Instant::now());
        let rate = |(l3, bytes): (String, Option<u64>)| {
            let (before, then) = self.total_bytes.insert(l3, (bytes?, now))?;
            let nanos = now.duration_since(then).as_nanos();
            let moved = u128::from(bytes?.checked_sub(before)?);
            (moved * 1_000_000_000).checked_div(nanos)?.try_into().ok()
        };
        self.bytes_per_second = totals.into_iter().map(rate).collect();
        self.occupancy_bytes = group.counters("llc_occupancy").into_values().collect();
    }
}

/// The sum over the L3s that have a number, if any has.
fn sum(values: &[Option<u64>]) -> Option<u64> {
    values.iter().flatten().copied().reduce(u64::saturating_add)
}

fn is_partial(values: &[Option<u64>]) -> bool {
    values.contains(&None) && sum(values).is_some()
}

impl Monitor {
    pub fn read(&mut self, resctrl: &Resctrl, classes: &Classes) {
        let mut before = std::mem::take(&mut self.readings);
        let own = classes.held.iter().map(|class| class.claim.group());
        let named = own.map(|group| (group.name().to_owned(), group));
        for (name, group) in named.chain([(ROOT.into(), resctrl.root())]) {
            let mut reading = before.remove(&name).unwrap_or_default();
            reading.update(&group);
            self.readings.insert(name, reading);
        }
    }

    fn class(&self, group: &str, holder: String, schemata: &Schemata) -> ClassStatus {
        let unread = Reading::default();
        let Reading { occupancy_bytes, bytes_per_second, .. } =
            self.readings.get(group).unwrap_or(&unread);
        let (group, schemata, cores) = (group.into(), schemata.lines(), CoreSet::default());
        ClassStatus {
            group,
            holder,
            schemata,
            threads: None,
            cores,
            occupancy_bytes: sum(occupancy_bytes),
            bytes_per_second: sum(bytes_per_second).map(|rate| rate as f64),
            is_partial: is_partial(occupancy_bytes) || is_partial(bytes_per_second),
        }
    }
}

impl CacheController {
    fn holder(&self, purpose: Purpose) -> String {
        match purpose {
            Purpose::Harvest => "Harvest work".into(),
            Purpose::Sibling(rank) => format!("manx_tile, thread {rank}"),
            Purpose::Shared => "other functions".into(),
            Purpose::Function(id) => {
                let function = self.inputs.functions.iter().find(|function| function.id == id);
                function.map(|function| function.report.name.clone()).unwrap_or_default()
            }
        }
    }

    pub(super) fn describe(&self, claim: &Claim, spec: &GroupSpec) -> String {
        let (holder, masks) = (self.holder(spec.purpose), spec.schemata.lines().join(" "));
        format!("{holder}: take resctrl group {}, with {masks}", claim.group().name())
    }

    fn describe_function(&self, function: &Function) -> FunctionStatus {
        let (tile, source) = self.tile_of(function).unzip();
        let shared = || self.classes.find(Purpose::Shared).filter(|_| tile.is_some());
        let class = self.classes.find(Purpose::Function(function.id)).or_else(shared);
        let warm_cores = |device: &TileDevice| {
            let is_warm = |&core: &_| {
                let table = (0..3).find_map(|_| device.table(core, &mut 1));
                table
                    .is_some_and(|(_, entries)| entries.iter().any(|it| it.function == function.id))
            };
            self.inputs.server_cores.iter().filter(is_warm).collect()
        };
        FunctionStatus {
            name: function.report.name.clone(),
            tile,
            source,
            group: class.map(|class| class.claim.group().name().to_owned()),
            warm_cores: self.module.device.as_ref().map(warm_cores),
        }
    }

    pub(super) fn describe_all(&self) -> CacheStatus {
        let root = self
            .resources
            .iter()
            .map(|resources| self.monitor.class(ROOT, "all else".into(), &resources.root));
        let own = self.classes.held.iter().map(|class| {
            let (group, spec) = (class.claim.group(), &class.spec);
            let status =
                self.monitor.class(group.name(), self.holder(spec.purpose), &spec.schemata);
            ClassStatus { threads: Some(spec.threads.len()), cores: spec.cores, ..status }
        });
        let module = self.module.device.as_ref().map(|device| {
            let [switches, mask_writes] = device.totals();

            ModuleStatus {
                switching_cores: self.module.switching_cores(),
                is_recording: device.is_recording(),
                switches,
                mask_writes,
            }
        });
        CacheStatus {
            tier: doctor::cache(&self.sysroot).tier,
            classes: root.chain(own).collect(),
            functions: self.inputs.functions.iter().map(|it| self.describe_function(it)).collect(),
            module,
        }
    }
}
