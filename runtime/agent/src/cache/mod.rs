//! Partitions the caches into harvest regions and tiles, through resctrl and manx_tile. The
//! arithmetic is in [`manx_policy::tiles`].

mod backoff;
mod bandwidth;
pub(crate) mod claim;
mod classes;
mod layout;
mod module;
mod profiles;
mod sizer;
mod status;
pub mod sweep;
mod trial;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_host::doctor;
use manx_host::resctrl::{MOUNT, Resctrl, Resources};
use manx_host::thread::{Thread, Tid};
use manx_host::tile_device::TileThread;
use manx_policy::tiles::forest::Forest;
use manx_policy::tiles::{FunctionTraits, packing, states};
use manx_protocol::config;
use manx_protocol::messages::cache::{CacheStatus, FunctionReport, Sample, Source, Tiling};
use manx_types::caches::{CacheGeometry, CacheLevel, CacheShape};
use manx_types::{CoreSet, Topology, masks};

use self::backoff::{Backoff, Feature};
use self::claim::Claim;
use self::classes::{Classes, GroupSpec, Purpose};
use self::layout::{Layout, Tiled};
use self::module::TileModule;
use self::profiles::Profiles;
use self::sizer::{SizingContext, TileSizer};
use self::status::Monitor;
use crate::journal::{Journal, Restored};

const LOCK_TIMEOUT: Duration = Duration::from_millis(20);
/// Another program's lock is worth a note once it has lasted this long.
const LONG_LOCK: Duration = Duration::from_secs(3);

/// Finds the L2 and L3 ways that keep a function within a slowdown, without hardware counters.
pub type Profiler = fn(FunctionTraits, CacheGeometry, f64) -> Result<Vec<u32>, String>;

/// A reported function, with only those of its processes that are really its server's.
#[derive(Debug)]
pub(crate) struct Function {
    pub id: u64,
    pub report: FunctionReport,
    pub pids: Vec<Tid>,
    pub threads: Vec<Thread>,
}

#[derive(Debug, Default)]
pub(crate) struct CacheInputs {
    pub harvest_threads: BTreeSet<Tid>,
    /// Each Primary's cores, and how often its guard has halved the harvest region.
    pub primaries: Vec<(CoreSet, u32)>,
    pub server_cores: CoreSet,
    pub functions: Vec<Function>,
    /// When the threads began to be listed.
    pub listed_ns: u64,
}

#[derive(Debug, Default)]
pub(crate) struct CacheController {
    sysroot: PathBuf,
    config: config::Cache,
    inputs: CacheInputs,
    topology: Topology,
    /// As last read, while resctrl is in use.
    resources: Option<Resources>,
    classes: Classes,
    /// The functions that have a class of their own.
    holders: Vec<u64>,
    module: TileModule,
    sizer: TileSizer,
    monitor: Monitor,
    backoff: Backoff,
    locked_since: Option<Instant>,
    /// The notes from the last round that got resctrl's lock.
    notes: Vec<String>,
}

impl Function {
    fn key(&self) -> String {
        format!("{}@{}", self.report.name, self.report.revision)
    }
}

impl CacheController {
    pub fn new(sysroot: &Path) -> Self {
        Self { sysroot: sysroot.to_owned(), ..Self::default() }
    }

    /// `leftovers` are an earlier agent's groups that could not be given back.
    pub fn start(&mut self, state_dir: &Path, profiler: Profiler, leftovers: Vec<Claim>) {
        (self.sizer.profiles, self.sizer.profiler) = (Profiles::open(state_dir), Some(profiler));
        self.classes.leftovers = leftovers;
    }

    pub fn wants_functions(&self) -> bool {
        self.config.tiles || self.module.device.is_some()
    }

    /// Whether the guards have a region to shrink.
    pub fn has_region(&self) -> bool {
        self.classes.find(Purpose::Harvest).is_some()
    }

    pub fn is_idle(&self) -> bool {
        !self.wants_functions() && !self.config.regions && self.classes.held.is_empty()
    }

    fn sizing_context(&self) -> Option<SizingContext> {
        let offered = |level| self.resources.as_ref()?.cache(level);
        let shape = |level| {
            let shape = self.topology.caches.shape(level)?;
            Some(CacheShape {
                ways: offered(level).map_or(shape.ways, |it| it.all_ways.count_ones()),
                ..shape
            })
        };
        let enforced = match self.config.switch_l2 {
            true => [!self.module.switching_cores().is_empty(), false],
            false => CacheLevel::BOTH
                .map(|level| offered(level).is_some() && self.monitor.tile_classes > 1),
        };
        let geometry = [shape(CacheLevel::L2)?, shape(CacheLevel::L3)?];
        let slowdown = f64::from(self.config.slowdown_percent.0) / 100.0;
        self.config.tiles.then_some(SizingContext { geometry, slowdown, enforced })
    }

    fn tile_of(&self, function: &Function) -> Option<(manx_policy::tiles::Tile, Source)> {
        self.sizer.tile(function, self.sizing_context()).filter(|_| self.config.tiles)
    }

    fn tiled(&self) -> Vec<Tiled<'_>> {
        self.inputs.functions.iter().filter_map(|it| Some((it, self.tile_of(it)?.0))).collect()
    }

    fn layout<'a>(&'a self, resources: &'a Resources) -> Layout<'a> {
        Layout { config: &self.config, resources, topology: &self.topology, inputs: &self.inputs }
    }

    /// Runs one round. With no journal it is a dry run. Returns the notes, and a dry run's changes.
    pub fn round(
        &mut self,
        config: config::Cache,
        topology: &Topology,
        inputs: CacheInputs,
        journal: Option<&Journal>,
    ) -> [Vec<String>; 2] {
        let is_wanted = config.module.unwrap_or(config.tiles) && !inputs.server_cores.is_empty();
        let mut notes =
            Vec::from_iter(self.module.update_device(&self.sysroot, is_wanted, journal.is_some()));
        (self.config, self.inputs) = (config, inputs);
        if self.topology != *topology {
            self.topology = topology.clone();
        }
        self.sizer.round(&self.inputs.functions, self.sizing_context());
        let changes = self.use_resctrl(journal);
        if journal.is_some() {
            notes.extend(self.update_module().err());
        }
        if self.config.tiles {
            notes.extend(
                [&self.sizer.problem, &self.sizer.profiles.problem].into_iter().flatten().cloned(),
            );
            let problem =
                "only annotations give tiles, since sysfs does not show the caches' sizes";
            notes.extend(self.sizing_context().is_none().then(|| problem.into()));
        }
        if self.locked_since.is_some_and(|since| since.elapsed() > LONG_LOCK) {
            notes.push(
                "another program keeps resctrl locked, so its groups stay as they are".into(),
            );
        }
        notes.extend(self.notes.iter().cloned().chain(self.backoff.notes()));
        [notes, changes]
    }

    fn use_resctrl(&mut self, journal: Option<&Journal>) -> Vec<String> {
        if !self.config.regions && !self.config.tiles && self.classes.held.is_empty() {
            (self.resources, self.notes, self.locked_since) = Default::default();
            return Vec::new();
        }
        let top = self.sysroot.join(MOUNT);
        let opened = Resctrl::lock(&top, LOCK_TIMEOUT).and_then(|it| Ok((it.resources()?, it)));
        if opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.locked_since.get_or_insert_with(Instant::now);
            return Vec::new();
        }
        (self.notes, self.locked_since) = Default::default();
        self.classes.inspect(&mut self.backoff);
        self.module.inspect(self.topology.online, &mut self.backoff);
        let (resources, resctrl) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                let finding = doctor::cache(&self.sysroot);
                let reason = match error.kind() {
                    io::ErrorKind::NotFound => format!("{}; {}", finding.reason, finding.fix),
                    _ => error.to_string(),
                };
                self.notes.push(format!("the caches are not partitioned: {reason}"));
                (self.resources, self.monitor) = Default::default();
                return Vec::new();
            }
        };
        let mut available = self.classes.available(&resctrl, &resources);
        let limit = self.config.max_classes.map_or(usize::MAX, usize::from);
        let capacity = (self.classes.held.len() + available.len()).min(limit);
        self.resources = Some(resources.clone());
        let specs = self.specs(&resources, capacity, self.classes.foreign_cores(&resctrl));
        let Some(journal) = journal else {
            available.truncate(specs.len());
            return available
                .iter()
                .zip(&specs)
                .map(|(claim, spec)| self.describe(claim, spec))
                .collect();
        };
        let reserved = |spec: &&GroupSpec| spec.purpose.usage() == Feature::Switching;
        let held = self.classes.held.iter().map(|class| &class.spec);
        if !held.filter(reserved).all(|held| specs.contains(held)) {
            self.module.stop_switching();
        }
        self.classes.reconcile((&resctrl, journal), &specs, available, &mut self.backoff);
        if self.classes.foreign_threads > 0 {
            self.notes
                .push("some threads are in another program's resctrl group, and stay there".into());
        }
        self.monitor.read(&resctrl, &self.classes);
        Vec::new()
    }

    /// The groups that should exist. The harvest region comes first, because it protects Primaries.
    fn specs(
        &mut self,
        resources: &Resources,
        capacity: usize,
        foreign_cores: CoreSet,
    ) -> Vec<GroupSpec> {
        let (layout, tiled) = (self.layout(resources), self.tiled());
        let (mut specs, mut notes) = (Vec::new(), layout.notes());
        let mut holders = self.holders.clone();
        let mut grant = |specs: &mut Vec<GroupSpec>, more: Vec<GroupSpec>, what: &str| {
            if specs.len() + more.len() <= capacity {
                return specs.extend(more);
            }
            notes.push(format!(
                "too few classes for {what}: resctrl has {}, and Manx may take {capacity}; \
                 remove other groups, raise `max_classes`, or mount it without CDP",
                resources.classes
            ));
        };
        if layout.has_region() && self.backoff.allows(Feature::Region) {
            grant(&mut specs, vec![layout.harvest()], "a harvest region");
        }
        let may_tile = self.config.tiles
            && !resources.caches.is_empty()
            && self.backoff.allows(Feature::Tiles);
        let classes = if may_tile { capacity - specs.len() } else { 0 };
        let can_switch = self.module.device.is_some() && resources.cache(CacheLevel::L2).is_some();
        if self.config.switch_l2 {
            if may_tile && can_switch && self.backoff.allows(Feature::Switching) {
                let siblings = layout.siblings(self.inputs.server_cores - foreign_cores);
                grant(&mut specs, siblings, "switching masks");
            } else if !can_switch && !self.inputs.server_cores.is_empty() {
                notes.push(
                    "functions have no tiles: `switch_l2` needs L2 CAT and the manx_tile module"
                        .into(),
                );
            }
        } else if may_tile {
            let own = if tiled.len() <= classes { classes } else { classes.saturating_sub(1) };
            let is_on_trial =
                |it: &Function| self.tile_of(it).is_some_and(|it| it.1 == Source::Trial);
            let trials = Vec::from_iter(
                tiled.iter().filter(|it| is_on_trial(it.0)).map(|it| it.0.id).take(own),
            );
            let rest = tiled.iter().map(|it| it.0.id).filter(|id| !trials.contains(id));
            let unused = Vec::from_iter(rest.map(|id| (id, self.sizer.unused_for(id))));
            packing::choose_holders(&mut holders, &unused, own - trials.len());
            holders.extend(trials);
            grant(&mut specs, layout.tiles(&holders, &tiled), "tiles");
        }
        if self.config.tiles && resources.caches.is_empty() {
            notes.push("functions have no tiles: resctrl offers no cache allocation".into());
        }
        (self.holders, self.notes, self.monitor.tile_classes) = (holders, notes, classes);
        specs
    }

    fn l2_ways(&self) -> u32 {
        let offered = self.resources.as_ref().and_then(|resources| resources.cache(CacheLevel::L2));
        offered.map_or(self.topology.caches.l2_ways(), |cache| cache.all_ways.count_ones())
    }

    fn update_module(&mut self) -> Result<(), String> {
        if self.module.device.is_none() {
            return Ok(());
        }
        let reserved =
            self.classes.held.iter().filter(|it| it.spec.purpose.usage() == Feature::Switching);
        let switching: CoreSet = reserved.map(|class| class.spec.cores).collect();
        let switching =
            if self.backoff.allows(Feature::Switching) { switching } else { CoreSet::default() };
        let (all, tiled) = (self.l2_ways(), self.tiled());
        let room = |id: Option<u32>| {
            let resources = self.resources.as_ref()?;
            let cache = resources.cache(CacheLevel::L2)?;
            let (_, run) = resources.runs(cache).find(|run| Some(run.0) == id)?;
            Some(self.layout(resources).room(cache, run, &tiled))
        };
        let cores = [self.inputs.server_cores, switching];
        let policies = module::policies(&self.topology.caches, cores, |id| {
            room(id).unwrap_or(masks::low(all))
        });
        let mut threads = Vec::new();
        for function in &self.inputs.functions {
            let (ways, code_ways) = match self.tile_of(function) {
                Some((tile, _)) => {
                    (tile.ways(CacheLevel::L2, all), tile.code_ways(CacheLevel::L2, all))
                }
                // Without masks, the table only accounts for what a function pushes out.
                None if switching.is_empty() => (states::unsized_ways(all), 0),
                None => (all, 0),
            };
            threads.extend(function.threads.iter().map(|thread| TileThread {
                tid: thread.tid,
                ways: ways.try_into().unwrap_or(u8::MAX),
                code_ways: code_ways.try_into().unwrap_or(0),
                reserved: 0,
                start_ticks: thread.start_ticks,
                function: function.id,
            }));
        }
        self.module.instruct(policies, (threads, self.inputs.listed_ns), &mut self.backoff)
    }

    /// The tiles of the server whose functions are numbered from `first_function`.
    pub fn tiling(&self, first_function: u64) -> Tiling {
        let own = self
            .tiled()
            .into_iter()
            .filter(|(it, _)| it.id == first_function + u64::from(it.report.id));
        let l2_ways =
            own.map(|(it, tile)| (it.report.id, tile.ways(CacheLevel::L2, self.l2_ways())));
        Tiling {
            first_function,
            l2_ways: l2_ways.collect(),
            has_module: self.module.device.is_some(),
        }
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.sizer.profiles.samples()
    }

    pub fn set_forest(&mut self, forest: Forest) -> Result<(), String> {
        let geometry = [CacheShape { kib: 1, ways: 1 }; 2];
        forest.size(FunctionTraits::default(), geometry).ok_or("the forest is malformed")?;
        self.sizer.profiles.set_forest(forest)
    }

    pub fn status(&self) -> Option<CacheStatus> {
        (!self.is_idle()).then(|| self.describe_all())
    }

    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        self.module = TileModule::default();
        self.classes.stop(journal, restored);
    }
}
