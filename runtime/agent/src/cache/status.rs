//! Describes the classes and the tiles, with what resctrl's monitoring says of them.

use std::collections::BTreeMap;
use std::time::Instant;

use manx_host::resctrl::{Resctrl, Schemata};
use manx_host::tile_device::TileDevice;
use manx_protocol::messages::cache::{CacheStatus, ClassStatus, FunctionStatus, ModuleStatus};
use manx_types::{CoreSet, Tier};

use super::claim::Claim;
use super::classes::{Classes, GroupSpec, Purpose};
use super::{CacheController, Function};

const ROOT: &str = "/";

#[derive(Clone, Copy, Debug, Default)]
struct Reading {
    occupancy_bytes: Option<u64>,
    total_bytes: Option<u64>,
    bytes_per_second: Option<f64>,
}

#[derive(Debug, Default)]
pub(super) struct Monitor {
    /// How many classes tiles could have in the last round.
    pub tile_classes: usize,
    read_at: Option<Instant>,
    /// By group.
    readings: BTreeMap<String, Reading>,
}

impl Monitor {
    pub fn read(&mut self, resctrl: &Resctrl, classes: &Classes) {
        let elapsed = self.read_at.replace(Instant::now()).map(|then| then.elapsed());
        let before = std::mem::take(&mut self.readings);
        let own = classes.held.iter().map(|class| class.claim.group());
        let named = own.map(|group| (group.name().to_owned(), group));
        for (name, group) in named.chain([(ROOT.into(), resctrl.root())]) {
            let total_bytes = group.counter("mbm_total_bytes");
            let rate = || {
                let bytes = total_bytes?.checked_sub(before.get(&name)?.total_bytes?)?;
                Some((bytes as f64 / elapsed?.as_secs_f64()).round())
            };
            let (occupancy_bytes, bytes_per_second) = (group.counter("llc_occupancy"), rate());
            self.readings.insert(name, Reading { occupancy_bytes, total_bytes, bytes_per_second });
        }
    }

    fn class(&self, group: &str, holder: String, schemata: &Schemata) -> ClassStatus {
        let Reading { occupancy_bytes, bytes_per_second, .. } =
            self.readings.get(group).copied().unwrap_or_default();
        let (group, schemata, cores) = (group.into(), schemata.lines(), CoreSet::default());
        ClassStatus {
            group,
            holder,
            schemata,
            threads: None,
            cores,
            occupancy_bytes,
            bytes_per_second,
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
            tier: if self.resources.is_some() { Tier::Hardware } else { Tier::Software },
            classes: root.chain(own).collect(),
            functions: self.inputs.functions.iter().map(|it| self.describe_function(it)).collect(),
            module,
        }
    }
}
