//! The guard's own thread: it reads pressure, asks the policy, and applies the restraints.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use manx_host::clock::thread_cpu_time;
use manx_host::disks::Disk;
use manx_policy::guard::{FreezeTimer, Guard, Resource, Restraint, Usage};
use manx_protocol::messages::guard::{Pressure, RestraintStatus};

use super::board::{Board, JobEntry, Roster};
use super::brakes::Freezer;
use super::history::History;
use super::job::Job;
use super::network::Network;
use super::sensors::{Counting, JobSensors, PrimarySensors, Surroundings};
use super::writeback::Pacer;

const TICK: Duration = Duration::from_millis(100);
/// With no Harvest work, it only learns what the Primaries' measures are when they are alone.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A tick spends this long on calm Primaries, and as long on unrestrained jobs. The rest wait for
/// the next tick. Every reading is a running total, so nothing is missed.
const READING_BUDGET: Duration = Duration::from_micros(400);

#[derive(Debug, Default)]
struct Primary {
    sensors: PrimarySensors,
    guard: Guard,
}

#[derive(Debug, Default)]
struct Harvest {
    counting: Counting,
    freeze_timer: FreezeTimer,
    status: RestraintStatus,
    /// By their groups in the v2 tree.
    parts: BTreeMap<PathBuf, Part>,
    fetched_bytes_per_second: Option<f64>,
    read_at: Option<Instant>,
}

#[derive(Debug, Default)]
struct Part {
    sensors: JobSensors,
    pacer: Option<Pacer>,
}

/// Takes turns among more workloads than one tick can read.
#[derive(Debug, Default)]
struct Rotation(usize);

impl Rotation {
    /// Visits every urgent item, and then the others from where it last stopped.
    fn visit<T>(&mut self, items: &[T], is_urgent: &[bool], mut visit: impl FnMut(&T)) {
        items.iter().zip(is_urgent).filter(|(_, is)| **is).for_each(|(item, _)| visit(item));
        let deadline = thread_cpu_time() + READING_BUDGET;
        for _ in 0..items.len() {
            self.0 = (self.0 + 1) % items.len();
            if !is_urgent[self.0] {
                visit(&items[self.0]);
                if thread_cpu_time() >= deadline {
                    break;
                }
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct Watcher {
    sysroot: PathBuf,
    board: Arc<Board>,
    history: History,
    primaries: BTreeMap<String, Primary>,
    harvests: BTreeMap<String, Harvest>,
    rotations: [Rotation; 2],
    usage: Usage,
    network: Network,
}

impl Watcher {
    pub fn new(sysroot: &Path, board: Arc<Board>, history: History) -> Self {
        let (primaries, harvests, rotations, usage, network) = Default::default();
        Self {
            sysroot: sysroot.into(),
            board,
            history,
            primaries,
            harvests,
            rotations,
            usage,
            network,
        }
    }

    pub fn run(mut self, replan: &dyn Fn()) {
        let mut roster = Arc::new(Roster::default());
        let (mut ticked_at, mut restrained_at) = (Instant::now(), Instant::now());
        loop {
            let tick = if roster.jobs.is_empty() { IDLE_TICK } else { TICK };
            let pause = if roster.primaries.is_empty() {
                IDLE_TICK * 60
            } else {
                tick.saturating_sub(ticked_at.elapsed())
            };
            let Some(newer) = self.board.wait(pause) else { break };
            if !Arc::ptr_eq(&roster, &newer) && !roster.identities().eq(newer.identities()) {
                self.forget_the_departed(&roster, &newer);
            }
            roster = newer;
            // A report is judged at once, but rates over a very short time would be noise.
            let is_tick = ticked_at.elapsed() >= TICK.mul_f64(0.9);
            if is_tick {
                ticked_at = Instant::now();
            }
            // A report may come before the first tick, and needs a job to blame.
            if is_tick || self.usage.is_empty() {
                self.read_jobs(&roster);
            }
            if self.watch_primaries(&roster, is_tick) {
                replan();
            }
            self.restrain(&roster, std::mem::replace(&mut restrained_at, Instant::now()).elapsed());
        }
        self.forget_the_departed(&roster, &Roster::default());
    }

    fn forget_the_departed(&mut self, before: &Roster, roster: &Roster) {
        let primaries = BTreeSet::from_iter(roster.primaries.iter().map(|it| &it.name));
        for (name, primary) in std::mem::take(&mut self.primaries) {
            if primaries.contains(&name) {
                self.primaries.insert(name, primary);
            } else {
                self.history.record(&name, primary.guard.end(self.history.now()));
                self.history.forget(&name);
            }
        }
        let known = BTreeSet::from_iter(before.jobs.iter().map(|it| &it.source));
        let staying = roster.jobs.iter().filter(|it| known.contains(&it.source));
        let jobs = BTreeSet::from_iter(staying.map(|it| &it.name));
        self.harvests.retain(|name, _| jobs.contains(name));
        self.network.forget_the_departed(roster);
        let mut findings = self.board.findings.lock();
        findings.core_steps.retain(|name, _| primaries.contains(name));
        findings.pressures.retain(|name, _| primaries.contains(name));
        findings.reports.retain(|name, _| primaries.contains(name));
        findings.restraints.retain(|name, _| jobs.contains(name));
        findings.refusals.retain(|name, _| jobs.contains(name));
    }

    fn read_jobs(&mut self, roster: &Arc<Roster>) {
        let around = surroundings(&self.sysroot, roster);
        let restrained = names_where(&self.harvests, |it| it.status.is_restrained());
        let is_urgent = Vec::from_iter(roster.jobs.iter().map(|it| restrained.contains(&it.name)));
        self.rotations[0].visit(&roster.jobs, &is_urgent, |job| {
            self.harvests.entry(job.name.clone()).or_default().read(job, &around);
        });

        self.usage =
            Usage::from([(Resource::Memory, self.board.findings.lock().scarce_memory.clone())]);
        self.usage.insert(Resource::Network, self.network.read(roster));
        self.board.findings.lock().network_note = self.network.note();
        for job in &roster.jobs {
            let mut add = |resource: &Resource, amount: f64| {
                let jobs = self.usage.entry(resource.clone()).or_default();
                *jobs.entry(job.name.clone()).or_default() += amount;
            };
            add(&Resource::Cpu, job.cores_used);
            let Some(harvest) = self.harvests.get(&job.name) else { continue };
            harvest
                .fetched_bytes_per_second
                .into_iter()
                .for_each(|rate| add(&Resource::Cache, rate));
            let rates = harvest.parts.values().flat_map(|part| &part.sensors.rates);
            rates.for_each(|(resource, &rate)| add(resource, rate));
        }
    }

    /// True if a Primary's step on the ladder of cores has changed.
    fn watch_primaries(&mut self, roster: &Roster, is_tick: bool) -> bool {
        let (around, reports) = (surroundings(&self.sysroot, roster), self.board.take_reports());
        let alert = names_where(&self.primaries, |it| is_tick && it.guard.is_alert());
        let is_urgent = roster
            .primaries
            .iter()
            .map(|it| reports.contains_key(&it.name) || alert.contains(&it.name));
        let is_urgent = Vec::from_iter(is_urgent);
        let mut has_changed = false;
        self.rotations[1].visit(&roster.primaries, &is_urgent, |entry| {
            if !is_tick && !reports.contains_key(&entry.name) {
                return;
            }
            let Primary { sensors, guard } = self.primaries.entry(entry.name.clone()).or_default();
            let mut seen = if is_tick { sensors.read(entry, &around) } else { BTreeMap::new() };
            let delay = is_tick.then(|| self.network.observe(&entry.name)).flatten();
            seen.extend(delay.map(|delay| (Resource::Network, delay)));
            seen.entry(Resource::Cpu).or_default().worst_report = reports.get(&entry.name).copied();
            let episodes = guard.observe(&entry.limits, self.history.now(), seen, &self.usage);
            self.history.record(&entry.name, episodes);

            let mut findings = self.board.findings.lock();
            let before = findings.core_steps.insert(entry.name.clone(), guard.core_step());
            has_changed |= before.unwrap_or(0) != guard.core_step();
            findings
                .pressures
                .insert(entry.name.clone(), guard.outlooks().filter_map(Pressure::of).collect());
        });
        has_changed
    }

    /// `elapsed` is how long the last restraints have been in force.
    fn restrain(&mut self, roster: &Roster, elapsed: Duration) {
        let mut restraints = BTreeMap::new();
        let alert = names_where(&self.primaries, |it| it.guard.is_alert());
        for entry in roster.primaries.iter().filter(|it| alert.contains(&it.name)) {
            self.primaries[&entry.name].guard.restrain(&entry.limits, &mut restraints);
        }
        let reclaims =
            restraints.iter().filter_map(|(job, it)| Some((job.clone(), it.reclaims_cache?)));
        self.board.findings.lock().reclaims = reclaims.collect();
        for job in &roster.jobs {
            let Some(harvest) = self.harvests.get_mut(&job.name) else { continue };
            let mut wanted = restraints.remove(&job.name).unwrap_or_default();
            if wanted == Restraint::default() && !harvest.status.is_restrained() {
                continue;
            }
            wanted.is_frozen = harvest.freeze_timer.decide(wanted.is_frozen, self.history.now());
            harvest.account(job, elapsed);
            self.network.restrain(&job.name, &wanted);
            let outcome = harvest.apply(job, &wanted, &roster.disks);
            let mut findings = self.board.findings.lock();
            findings.restraints.insert(job.name.clone(), harvest.status.clone());
            // A job that has just ended has no files left.
            if let Some(error) = outcome
                .err()
                .filter(|it| !matches!(it.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)))
            {
                findings.refusals.insert(job.name.clone(), format!("cannot restrain it: {error}"));
            }
        }
    }
}

/// In a calm tick there are none, so looking a name up among these costs nothing.
fn names_where<T>(
    by_name: &BTreeMap<String, T>,
    is_wanted: impl Fn(&T) -> bool,
) -> BTreeSet<&String> {
    by_name.iter().filter(|(_, it)| is_wanted(it)).map(|(name, _)| name).collect()
}

fn surroundings<'a>(sysroot: &'a Path, roster: &'a Roster) -> Surroundings<'a> {
    let uses_counters = roster.settings.counters && !roster.jobs.is_empty();
    Surroundings { sysroot, disks: &roster.disks, uses_counters }
}

impl Harvest {
    fn read(&mut self, entry: &JobEntry, around: &Surroundings) {
        let seconds =
            self.read_at.replace(Instant::now()).map_or(f64::MAX, |it| it.elapsed().as_secs_f64());
        let counted = if around.uses_counters { &entry.threads[..] } else { &[] };
        self.fetched_bytes_per_second =
            self.counting.fetched_bytes(counted, entry.cores_used).map(|it| it / seconds);
        let mut before = std::mem::take(&mut self.parts);
        for job in &entry.parts {
            let mut part = before.remove(&job.groups.unified).unwrap_or_default();
            part.sensors.read(job, around, part.pacer.is_some());
            self.parts.insert(job.groups.unified.clone(), part);
        }
    }

    fn account(&mut self, entry: &JobEntry, elapsed: Duration) {
        let status = &mut self.status;
        if status.is_frozen {
            status.frozen_seconds += elapsed.as_secs_f64();
        } else if status.is_restrained() {
            status.slowed_seconds += elapsed.as_secs_f64();
        }
        for job in &entry.parts {
            job.note_losses(|losses| {
                losses.frozen_seconds = status.frozen_seconds;
                losses.slowed_seconds = status.slowed_seconds;
            });
        }
    }

    fn apply(&mut self, entry: &JobEntry, wanted: &Restraint, disks: &[Disk]) -> io::Result<()> {
        self.status.set(wanted);
        // The parts that use a resource share the workload's cap on it.
        let users = |resource| {
            self.parts.values().filter(|it| it.sensors.rates.contains_key(resource)).count()
        };
        let shares =
            wanted.caps.iter().map(|(it, cap)| (it.clone(), cap / users(it).max(1) as u64));
        let shares = shares.collect();
        let mut outcome = Ok(());
        for job in &entry.parts {
            let part = self.parts.entry(job.groups.unified.clone()).or_default();
            outcome = outcome.and(part.apply(job, &shares, wanted.is_frozen, disks));
        }
        outcome
    }
}

impl Part {
    fn apply(
        &mut self,
        job: &Arc<Job>,
        caps: &BTreeMap<Resource, u64>,
        is_frozen: bool,
        disks: &[Disk],
    ) -> io::Result<()> {
        let Some(mut brakes) = job.brakes() else { return Ok(()) };
        let cap_on = |disk: &Disk| caps.get(&Resource::Disk(disk.name.clone())).copied();
        let mut outcome = brakes.set_frozen(Freezer::Guard, is_frozen);
        if let Some(group) = &job.groups.disks {
            for disk in disks {
                outcome = outcome.and(brakes.set_cap(group, disk.number, cap_on(disk)));
            }
        }
        match (&self.pacer, self.sensors.buffering.iter().filter_map(cap_on).min()) {
            (_, None) => self.pacer = None,
            (Some(pacer), Some(cap)) => pacer.set_cap(cap),
            (None, Some(cap)) => self.pacer = Some(Pacer::start(Arc::clone(job), cap)?),
        }
        outcome
    }
}
