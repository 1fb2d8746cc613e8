//! The thread that keeps Harvest work within the memory that the Primaries leave.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use manx_host::clock::thread_cpu_time;
use manx_host::memory::{self, Memory, MemoryGroup};
use manx_policy::guard::memory::{Domain, Holding, Verdict};
use manx_policy::guard::{Action, Episode, Measure, Measurement, Resource};

use super::board::{Board, Roster};
use super::history::History;
use super::job::Job;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// With many jobs, a pass is followed by a pause of this many times its cost, up to the longest.
const USUAL_PACE: (u32, Duration) = (300, Duration::from_secs(1));
/// The pace while every domain has half of its memory free, and at least this much.
const PLENTIFUL_PACE: (u32, Duration) = (1000, Duration::from_secs(3));
const PLENTY_BYTES: u64 = 8 << 30;
/// Reclaiming more at once would hold up the other jobs' limits.
const MAX_RECLAIM_BYTES: u64 = 256 << 20;
const MIB: f64 = 1_048_576.0;

/// A job's memory, in a domain that it shares with a Primary.
struct Member<'a> {
    name: &'a str,
    job: &'a Arc<Job>,
    holding: Holding,
}

/// The strictest of the verdicts of a job's domains, and the episode to record if it is killed.
#[derive(Debug)]
struct Ruling {
    name: String,
    job: Arc<Job>,
    verdict: Verdict,
    headroom: u64,
    primary: String,
    measured: Measurement,
    /// How many of its processes the kernel had killed before the ruling.
    kills: Option<u64>,
    is_killed: bool,
}

#[derive(Debug)]
pub(super) struct Keeper {
    sysroot: PathBuf,
    board: Arc<Board>,
    history: History,
    /// The last pass's, by the job's group in the v2 tree.
    rulings: BTreeMap<PathBuf, Ruling>,
    machine_kills: u64,
}

fn holding(memory: Memory) -> Holding {
    Holding {
        used: memory.used,
        idle_cache: memory.inactive_file.saturating_sub(memory.unwritten),
        cache: (memory.inactive_file + memory.active_file).saturating_sub(memory.unwritten),
        unwritten: memory.unwritten.min(memory.inactive_file + memory.active_file),
    }
}

impl Keeper {
    pub fn new(sysroot: &Path, board: Arc<Board>, history: History) -> Self {
        Self { sysroot: sysroot.into(), board, history, rulings: BTreeMap::new(), machine_kills: 0 }
    }

    pub fn run(mut self) {
        let mut pause = Duration::ZERO;
        while let Some(roster) = self.board.wait(pause) {
            self.notice_kills();
            let began = thread_cpu_time();
            let is_plentiful = self.decide(&roster);
            let (ratio, longest) = if is_plentiful { PLENTIFUL_PACE } else { USUAL_PACE };
            pause = match self.rulings.is_empty() {
                true => IDLE_PAUSE * if roster.jobs.is_empty() { 60 } else { 1 },
                false => ((thread_cpu_time() - began) * ratio).clamp(SHORTEST_PAUSE, longest),
            };
            self.enforce();
        }
    }

    /// The machine, and each group with a limit that holds both a job and a Primary. Each comes with
    /// its group and one of its Primaries.
    fn domains<'a>(&self, roster: &'a Roster) -> Vec<(Option<PathBuf>, Domain, &'a str)> {
        let Some(first) = roster.primaries.first().filter(|_| !roster.jobs.is_empty()) else {
            return Vec::new();
        };
        let machine = memory::of_machine(&self.sysroot);
        let machine = machine.map(|(size, memory)| {
            (None, Domain { size, holding: holding(memory) }, &first.name[..])
        });
        let groups = roster.parts().filter_map(|(_, job)| job.groups.memory.as_ref());
        let ancestors = groups
            .flat_map(|group| group.folder.ancestors().skip(1).map(|it| (it, group.is_unified)));
        let shared =
            BTreeMap::from_iter(ancestors).into_iter().filter_map(|(folder, is_unified)| {
                let group = MemoryGroup { folder: folder.into(), is_unified };
                let size = group.limit()?;
                let mut primaries = roster.primaries.iter();
                let primary = primaries
                    .find(|it| it.memory_group.as_ref().is_some_and(|it| it.starts_with(folder)))?;
                Some((
                    Some(folder.into()),
                    Domain { size, holding: holding(group.read()?) },
                    &primary.name[..],
                ))
            });
        machine.into_iter().chain(shared).collect()
    }

    /// True if memory is plentiful in every domain.
    fn decide(&mut self, roster: &Roster) -> bool {
        let read = |(name, job): (_, _)| {
            let job: &Arc<Job> = job;
            Some(Member { name, job, holding: holding(job.groups.memory.as_ref()?.read()?) })
        };
        let members = Vec::from_iter(roster.parts().filter_map(read));
        let reclaims = self.board.findings.lock().reclaims.clone();
        let percent = roster.settings.memory_headroom_percent.0.into();
        let before = std::mem::take(&mut self.rulings);
        let mut scarce = BTreeMap::<String, f64>::new();
        let mut is_plentiful = true;
        for (folder, domain, primary) in self.domains(roster) {
            is_plentiful &= domain.free() >= PLENTY_BYTES.max(domain.size / 2);
            let is_inside = |member: &&Member| {
                let own = member.job.groups.memory.iter();
                folder.iter().zip(own).all(|(folder, own)| own.folder.starts_with(folder))
            };
            let inside = Vec::from_iter(members.iter().filter(is_inside));
            let holdings = Vec::from_iter(inside.iter().map(|member| member.holding));
            let is_stalling = inside.iter().any(|member| reclaims.get(member.name) == Some(&true));
            let headroom = domain.headroom(percent);
            for (member, mut verdict) in
                inside.iter().zip(domain.divide(percent, &holdings, is_stalling))
            {
                if domain.free() < 2 * headroom {
                    let held = scarce.entry(member.name.into()).or_default();
                    *held = held.max(member.holding.used as f64);
                }
                let asked = reclaims
                    .get(member.name)
                    .map(|&active_too| member.holding.spare_cache(active_too));
                verdict.reclaim = verdict.reclaim.max(asked.unwrap_or(0));
                let key = &member.job.groups.unified;
                let other = self.rulings.remove(key);
                let limit = domain.size.saturating_sub(headroom) as f64 / MIB;
                let ruling = Ruling {
                    name: member.name.into(),
                    job: Arc::clone(member.job),
                    verdict,
                    headroom,
                    primary: primary.into(),
                    measured: Measurement {
                        measure: Measure::MemoryUsedMib,
                        value: limit.max(domain.holding.pinned() as f64 / MIB),
                        limit,
                    },
                    kills: before
                        .get(key)
                        .map_or_else(|| member.job.groups.memory.as_ref()?.kills(), |it| it.kills),
                    is_killed: before.get(key).is_some_and(|it| it.is_killed)
                        && member.holding.pinned() > headroom / 8,
                };
                self.rulings.insert(key.clone(), ruling.stricter(other));
            }
        }
        self.board.findings.lock().scarce_memory = scarce;
        is_plentiful
    }

    fn enforce(&mut self) {
        let mut limits = BTreeMap::<String, u64>::new();
        let mut refusals = Vec::new();
        for ruling in self.rulings.values_mut() {
            if ruling.verdict.must_die && !ruling.is_killed {
                ruling.record_kill(&self.history, "a Primary needed its memory");
                ruling.job.kill();
            }
            let Some((mut limit, group)) =
                ruling.job.memory().zip(ruling.job.groups.memory.as_ref())
            else {
                continue;
            };
            let reclaimed = ruling.verdict.reclaim.min(MAX_RECLAIM_BYTES);
            let outcome = limit.set(group, ruling.verdict.limit, ruling.headroom / 16);
            let outcome = outcome.and_then(|()| limit.reclaim(group, reclaimed));
            let is_gone = |error: &io::Error| {
                matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
            };
            if let Some(error) = outcome.err().filter(|error| !is_gone(error)) {
                refusals.push((ruling.name.clone(), format!("cannot limit its memory: {error}")));
            }
            *limits.entry(ruling.name.clone()).or_default() += limit.in_force().unwrap_or(0);
        }
        let mut findings = self.board.findings.lock();
        findings.memory_limits = limits;
        findings.refusals.extend(refusals);
    }

    /// Finds the jobs that the kernel has killed, at their limits or to save a Primary.
    fn notice_kills(&mut self) {
        let machine_kills = memory::machine_kills(&self.sysroot);
        if std::mem::replace(&mut self.machine_kills, machine_kills) == machine_kills {
            return;
        }
        for ruling in self.rulings.values_mut() {
            let kills = ruling.job.groups.memory.as_ref().and_then(MemoryGroup::kills);
            // A killed `manx batch` job may have removed its groups already.
            let is_hit = std::mem::replace(&mut ruling.kills, kills) != kills;
            let is_owners_doing = ruling.job.memory().is_some_and(|limit| limit.is_owners());
            if is_hit && !is_owners_doing && !ruling.is_killed {
                ruling.record_kill(&self.history, "it needed more memory than the Primaries leave");
                ruling.job.kill();
            }
        }
    }
}

impl Ruling {
    fn stricter(self, other: Option<Self>) -> Self {
        let Some(other) = other else { return self };
        let [one, two] = [self.verdict, other.verdict];
        let verdict = Verdict {
            limit: one.limit.min(two.limit),
            reclaim: one.reclaim.max(two.reclaim),
            must_die: one.must_die || two.must_die,
        };
        let is_stricter = (one.must_die, two.limit) > (two.must_die, one.limit);
        Self { verdict, ..if is_stricter { self } else { other } }
    }

    fn record_kill(&mut self, history: &History, because: &str) {
        self.is_killed = true;
        self.job.note_losses(|losses| losses.killed_because = Some(because.into()));
        let episode = Episode {
            watched: Resource::Memory,
            began: history.now(),
            ended: Some(history.now()),
            resource: Resource::Memory,
            worst: self.measured,
            culprit: Some(self.name.clone()),
            step: 0,
            action: Action::Kill,
            value_after: None,
        };
        history.record(&self.primary, vec![episode]);
    }
}
