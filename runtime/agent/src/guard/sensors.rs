//! Reads what a Primary experiences of each resource, and how much of each a job uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use manx_host::counters::Counters;
use manx_host::disks::{self, Activity, Caps, DeviceNumber, Disk, Traffic};
use manx_host::open_files::{OpenFiles, storage_bytes};
use manx_host::pressure::stalled_us;
use manx_host::thread::{self, Tid};
use manx_policy::guard::{Observation, Resource};

use super::board::PrimaryEntry;
use super::job::Job;
use super::writeback::MAX_PROCESSES;

const LISTING_LIFE: Duration = Duration::from_secs(2);
/// A Primary's wait for a disk is divided by how many pages it has read and written.
const PAGE_BYTES: f64 = 4096.0;
const STALLING_SMOOTHING: f64 = 0.05;
const CACHE_LINE_BYTES: f64 = 64.0;
/// Counters make a context switch slower, so few threads have them.
const COUNTED_THREADS: usize = 2;
/// A job with this much that is dirty or being written counts as writing through the page cache.
const BUFFERING_BYTES: u64 = 4 << 20;

/// The growth of a running total since it was last given.
#[derive(Clone, Copy, Debug, Default)]
struct Growth(Option<u64>);

impl Growth {
    fn to(&mut self, total: u64) -> f64 {
        self.0.replace(total).map_or(0, |before| total.saturating_sub(before)) as f64
    }
}

/// A workload's processes and what they have open, which are listed only now and then.
#[derive(Debug, Default)]
struct Listing {
    made_at: Option<Instant>,
    processes: Vec<Tid>,
    /// Bytes read from storage, and written or dirtied.
    moved: [Growth; 2],
    open: Option<(OpenFiles, Vec<Disk>)>,
}

impl Listing {
    /// The bytes that its processes have read and written since the last call.
    fn read(&mut self, life: Duration, list: impl FnOnce() -> Vec<Tid>) -> [f64; 2] {
        let totals = storage_bytes(&self.processes);
        let moved = [0, 1].map(|kind| self.moved[kind].to(totals[kind]));
        if self.made_at.is_none_or(|then| then.elapsed() >= life) {
            let processes = list();
            let moved = storage_bytes(&processes).map(|total| Growth(Some(total)));
            *self = Self { made_at: Some(Instant::now()), processes, moved, open: None };
        }
        moved
    }

    /// Its open files, and the disks under them. Where that cannot be told, it may be any disk.
    fn open(&mut self, sysroot: &Path, all: &[Disk]) -> &(OpenFiles, Vec<Disk>) {
        self.open.get_or_insert_with(|| {
            let open = OpenFiles::of(&self.processes);
            let under = open.devices.iter().flat_map(|&device| Disk::under(sysroot, device));
            let disks = Vec::from_iter(BTreeSet::from_iter(under));
            (open, if disks.is_empty() { all.to_vec() } else { disks })
        })
    }
}

/// Performance counters on a workload's busiest threads.
#[derive(Debug, Default)]
pub(super) struct Counting(BTreeMap<Tid, Option<(Counters, [Growth; 3])>>);

impl Counting {
    /// Cycles, instructions and last-level misses since the last call, if the CPU counts them.
    pub fn read(&mut self, threads: &[Tid]) -> Option<[f64; 3]> {
        self.0.retain(|tid, _| threads.contains(tid));
        for &tid in threads {
            if self.0.len() < COUNTED_THREADS {
                let start = || Some((Counters::start(tid).ok()?, [Growth::default(); 3]));
                self.0.entry(tid).or_insert_with(start);
            }
        }
        let grown = self.0.values_mut().flatten().filter_map(|(counters, growth)| {
            let [cycles, instructions, _, misses] = counters.read().ok()?;
            Some([
                growth[0].to(cycles?),
                growth[1].to(instructions?),
                growth[2].to(misses.unwrap_or(0)),
            ])
        });
        grown.reduce(|sum, more| std::array::from_fn(|kind| sum[kind] + more[kind]))
    }

    /// The bytes that the workload has fetched from memory, if its other threads are like these.
    pub fn fetched_bytes(&mut self, threads: &[Tid], cores_used: f64) -> Option<f64> {
        let [_, _, misses] = self.read(threads)?;
        Some(misses * CACHE_LINE_BYTES * (cores_used / self.0.len() as f64).max(1.0))
    }
}

/// What the watcher knows of the whole machine in one tick.
pub(super) struct Surroundings<'a> {
    pub sysroot: &'a Path,
    pub disks: &'a [Disk],
    pub uses_counters: bool,
}

#[derive(Debug, Default)]
pub(super) struct PrimarySensors {
    read_at: Option<Instant>,
    /// Each sampled thread's wait for a core in nanoseconds, and its turns.
    scheduling: BTreeMap<Tid, [Growth; 2]>,
    counting: Counting,
    memory_stall: Growth,
    disk_stall: Growth,
    /// The part of its recent readings with I/O in which it has stalled.
    stalling_share: Option<f64>,
    disk_activity: BTreeMap<DeviceNumber, Activity>,
    listing: Listing,
}

fn mean_of(total: f64, events: f64) -> Observation {
    Observation { total, events, ..Observation::default() }
}

impl PrimarySensors {
    pub fn read(
        &mut self,
        primary: &PrimaryEntry,
        around: &Surroundings,
    ) -> BTreeMap<Resource, Observation> {
        let seconds =
            self.read_at.replace(Instant::now()).map_or(0.0, |it| it.elapsed().as_secs_f64());
        let mut seen = BTreeMap::from([(Resource::Cpu, self.wait_for_cores(&primary.threads))]);
        let counted = if around.uses_counters { &primary.threads[..] } else { &[] };
        if let Some([cycles, instructions, _]) = self.counting.read(counted) {
            seen.insert(Resource::Cache, mean_of(cycles, instructions));
        }
        if let Some(total) = primary.own_group.as_ref().and_then(|it| stalled_us(it, "memory")) {
            seen.insert(Resource::Memory, mean_of(self.memory_stall.to(total) / 1e4, seconds));
        }
        self.wait_for_disks(primary, around, &mut seen);
        seen
    }

    fn wait_for_cores(&mut self, threads: &[Tid]) -> Observation {
        self.scheduling.retain(|tid, _| threads.contains(tid));
        let mut seen = Observation::default();
        for (tid, usage) in threads.iter().filter_map(|&tid| Some((tid, thread::usage(tid)?))) {
            let [waited_ns, turns] = self.scheduling.entry(tid).or_default();
            seen.total += waited_ns.to(usage.run_delay) / 1000.0;
            seen.events += turns.to(usage.pcount);
        }
        seen
    }

    fn wait_for_disks(
        &mut self,
        primary: &PrimaryEntry,
        around: &Surroundings,
        seen: &mut BTreeMap<Resource, Observation>,
    ) {
        let [read, written] = self.listing.read(LISTING_LIFE, || primary.processes());
        let pages = (read + written) / PAGE_BYTES;
        let stall = primary.own_group.as_ref().and_then(|group| stalled_us(group, "io"));
        let stall = stall.map(|total| self.disk_stall.to(total));
        if pages == 0.0 && stall.is_none_or(|us| us == 0.0) {
            return;
        }
        let (open, disks) = self.listing.open(around.sysroot, around.disks);
        let has_stalled = f64::from(stall.is_some_and(|us| us > 0.0));
        let share = self.stalling_share.get_or_insert(has_stalled);
        *share += STALLING_SMOOTHING * (has_stalled - *share);
        // The kernel counts no stall for asynchronous direct I/O. The disk's own figure is the
        // second choice, because it leaves out the wait for a place in the disk's queue.
        let is_asynchronous = open.has_direct_io && *share < 0.5;
        for disk in disks {
            let observation = match stall.filter(|_| !is_asynchronous) {
                Some(us) => mean_of(us, pages),
                None => {
                    let Some(now) = disk.activity(around.sysroot) else { continue };
                    let before = self.disk_activity.insert(disk.number, now).unwrap_or(now);
                    let waited_us = now.waited_ms.saturating_sub(before.waited_ms) as f64 * 1000.0;
                    let requests = now.requests.saturating_sub(before.requests) as f64;
                    Observation { is_upper_bound: true, ..mean_of(waited_us, requests) }
                }
            };
            seen.insert(Resource::Disk(disk.name.clone()), observation);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct JobSensors {
    read_at: Option<Instant>,
    traffic: BTreeMap<DeviceNumber, Traffic>,
    listing: Listing,
    /// In bytes a second, as of the last reading.
    pub rates: BTreeMap<Resource, f64>,
    /// The disks that it is writing to through the page cache, where no cap applies to that.
    pub buffering: Vec<Disk>,
}

impl JobSensors {
    pub fn read(&mut self, job: &Job, around: &Surroundings, is_paced: bool) {
        let seconds =
            self.read_at.replace(Instant::now()).map_or(f64::MAX, |it| it.elapsed().as_secs_f64());
        self.rates.clear();
        let Some(group) = &job.groups.disks else { return };
        let traffic = disks::traffic_of(group);
        for disk in around.disks {
            let now = traffic.get(&disk.number).copied().unwrap_or_default();
            match self.traffic.insert(disk.number, now) {
                Some(before) if before != now => {
                    self.rates.insert(
                        Resource::Disk(disk.name.clone()),
                        now.cost_since(before) as f64 / seconds,
                    );
                }
                Some(_) => {}
                // From Linux 6.10, cgroup v1 counts nothing on a disk until a cap has been written.
                None if *group != job.groups.unified => {
                    let unchanged = Caps::read(group, disk.number).writes(group, disk.number);
                    let _ = unchanged[0].write();
                }
                None => {}
            }
        }
        self.read_buffering(job, around, seconds, is_paced);
    }

    fn read_buffering(&mut self, job: &Job, around: &Surroundings, seconds: f64, is_paced: bool) {
        self.buffering.clear();
        let legacy = job.groups.memory.as_ref().filter(|group| !group.is_unified);
        let Some(memory) = legacy.and_then(|group| group.read()) else { return };
        // A paced job has little that is dirty, however much it writes.
        if memory.unwritten < BUFFERING_BYTES && !is_paced {
            self.listing = Listing::default();
            return;
        }
        let list = || job.processes().take(MAX_PROCESSES).collect();
        let [_, dirtied] = self.listing.read(LISTING_LIFE / 4, list);
        self.buffering.clone_from(&self.listing.open(around.sysroot, around.disks).1);
        for disk in &self.buffering {
            let rate = self.rates.entry(Resource::Disk(disk.name.clone())).or_default();
            *rate = rate.max(dirtied.max(memory.being_written as f64) / seconds);
        }
    }
}
