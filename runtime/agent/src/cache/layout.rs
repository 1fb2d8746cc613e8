//! Turns the harvest region and the tiles into the masks of resctrl groups. It does no I/O.

use std::collections::BTreeSet;

use manx_host::resctrl::{Cache, Resources, Schemata};
use manx_policy::tiles::{Tile, packing, region};
use manx_protocol::config;
use manx_types::caches::CacheLevel;
use manx_types::{CoreSet, Topology};

use super::bandwidth::BandwidthLimits;
use super::classes::{GroupSpec, Purpose};
use super::{CacheInputs, Function};

#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    pub config: &'a config::Cache,
    pub resources: &'a Resources,
    pub topology: &'a Topology,
    pub inputs: &'a CacheInputs,
}

pub(super) type Tiled<'a> = (&'a Function, Tile);

pub(super) fn set_masks(schemata: &mut Schemata, cache: &Cache, domain: u32, masks: [u32; 2]) {
    for (name, mask) in cache.names.into_iter().zip(masks) {
        schemata.set(name, domain, mask);
    }
}

impl<'a> Layout<'a> {
    fn bandwidth(self) -> BandwidthLimits<'a> {
        BandwidthLimits { config: self.config, resources: self.resources, topology: self.topology }
    }

    pub fn has_region(self) -> bool {
        self.config.regions && !self.inputs.harvest_threads.is_empty()
    }

    /// How often the region is halved in a domain. `None` if no Primary is there to protect.
    /// A domain that sysfs does not list might have any of them.
    fn step(self, level: CacheLevel, domain: u32) -> Option<u32> {
        let cores = self.topology.caches.cores_of(level, domain).unwrap_or(CoreSet::ALL);
        let there = self.inputs.primaries.iter().filter(|(own, _)| own.intersects(cores));
        there.map(|&(_, step)| step).max()
    }

    fn region(self, cache: &Cache, run: u32, step: u32) -> u32 {
        let percents = [self.config.harvest_l2_percent, self.config.harvest_l3_percent];
        region::ways(
            run,
            cache.shared_with_io,
            cache.least_ways,
            percents[cache.level as usize].0,
            step,
        )
    }

    pub fn harvest(self) -> GroupSpec {
        let mut schemata = self.resources.root.clone();
        for cache in &self.resources.caches {
            for (domain, run) in self.resources.runs(cache) {
                // Work that no rule names shares the L3 too, but an L2 only with its own cores.
                let step =
                    self.step(cache.level, domain).or((cache.level == CacheLevel::L3).then_some(0));
                if let Some(step) = step {
                    set_masks(&mut schemata, cache, domain, [self.region(cache, run, step); 2]);
                }
            }
        }
        self.bandwidth().set(&mut schemata, |l3| self.step(CacheLevel::L3, l3).unwrap_or(0));
        let threads = self.inputs.harvest_threads.clone();
        GroupSpec { threads, ..GroupSpec::new(Purpose::Harvest, schemata) }
    }

    /// The ways that tiles are cut from. They avoid the harvest region if the widest tile fits
    /// beside it.
    pub fn room(self, cache: &Cache, run: u32, tiled: &[Tiled<'_>]) -> u32 {
        let widths = tiled.iter().map(|(_, tile)| tile.ways(cache.level, run.count_ones()));
        let widest = widths.max().unwrap_or(0).max(cache.least_ways);
        let region = if self.has_region() { self.region(cache, run, 0) } else { 0 };
        region::rest(run, region, widest)
    }

    /// A group for each of the `holders`, and a shared one if there are other functions.
    pub fn tiles(self, holders: &[u64], tiled: &[Tiled<'_>]) -> Vec<GroupSpec> {
        let find = |id: &u64| tiled.iter().find(|(function, _)| function.id == *id);
        let own = Vec::from_iter(holders.iter().filter_map(find));
        let others = Vec::from_iter(tiled.iter().filter(|(it, _)| !holders.contains(&it.id)));
        let spec = |purpose, members: &[&Tiled<'_>]| GroupSpec {
            threads: BTreeSet::from_iter(
                members.iter().flat_map(|(it, _)| &it.threads).map(|it| it.tid),
            ),
            ..GroupSpec::new(purpose, self.resources.root.clone())
        };
        let mut specs =
            Vec::from_iter(own.iter().map(|&it| spec(Purpose::Function(it.0.id), &[it])));
        let mut shared = spec(Purpose::Shared, &others);
        for cache in &self.resources.caches {
            for (domain, run) in self.resources.runs(cache) {
                let (level, all) = (cache.level, run.count_ones());
                let widths = |list: &[&Tiled<'_>]| {
                    Vec::from_iter(list.iter().map(|it| it.1.ways(level, all)))
                };
                let room = self.room(cache, run, tiled);
                let packed = packing::pack(room, cache.least_ways, &widths(&own), &widths(&others));
                for ((spec, (_, tile)), mask) in specs.iter_mut().zip(&own).zip(packed.tiles) {
                    let code_ways = if cache.has_cdp() { tile.code_ways(level, all) } else { 0 };
                    let masks = packing::split(mask, code_ways, cache.least_ways);
                    set_masks(&mut spec.schemata, cache, domain, masks);
                }
                set_masks(&mut shared.schemata, cache, domain, [packed.shared; 2]);
            }
        }
        specs.extend((!others.is_empty()).then_some(shared));
        specs
    }

    /// The groups in which manx_tile switches masks. Cores that share an L2 go in different groups,
    /// since a group has only one mask for each L2.
    pub fn siblings(self, cores: CoreSet) -> Vec<GroupSpec> {
        let mut specs = Vec::new();
        for core in cores.iter() {
            let rank = (self.topology.caches.l2_of(core).1 & cores)
                .iter()
                .take_while(|&it| it < core)
                .count();
            if rank == specs.len() {
                specs.push(GroupSpec::new(Purpose::Sibling(rank), self.resources.root.clone()));
            }
            specs[rank].cores |= CoreSet::of(core);
        }
        specs
    }

    /// What the operator should know of this resctrl.
    pub fn notes(self) -> Vec<String> {
        let (resources, mut notes) = (self.resources, Vec::new());
        for cache in &resources.caches {
            let is_unknown =
                |&(id, _): &(u32, u32)| self.topology.caches.cores_of(cache.level, id).is_none();
            if let Some((id, _)) =
                resources.runs(cache).find(is_unknown).filter(|_| self.has_region())
            {
                notes.push(format!(
                    "sysfs lists no core for resctrl's {:?} {id}, so the region is applied there \
                     as if every Primary used it",
                    cache.level
                ));
            }
            let asks_for_cdp = |function: &Function| {
                function
                    .report
                    .tile
                    .is_some_and(|it| [it.l2_code, it.l3_code][cache.level as usize] > 0)
            };
            if self.config.tiles
                && !cache.has_cdp()
                && self.inputs.functions.iter().any(asks_for_cdp)
            {
                notes.push(format!(
                    "code and data share their {:?} ways, because resctrl is mounted without CDP; \
                     to part them, stop its users, unmount it, and run \
                     `mount -t resctrl -o {} resctrl /sys/fs/resctrl`",
                    cache.level,
                    ["cdpl2", "cdp"][cache.level as usize]
                ));
            }
        }
        if self.has_region() {
            let problem = "Harvest work has the whole cache: resctrl offers no cache allocation";
            notes.extend(resources.caches.is_empty().then(|| problem.into()));
            notes.append(&mut self.bandwidth().notes());
        }
        notes
    }
}
