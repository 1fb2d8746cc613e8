//! What the agent's rounds and the guard's threads tell one another.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use manx_host::cgroup::processes_below;
use manx_host::disks::Disk;
use manx_host::thread::{self, Tid};
use manx_policy::guard::Limits;
use manx_protocol::config;
use manx_protocol::messages::guard::{Pressure, RestraintStatus};
use parking_lot::{Condvar, Mutex};

use super::job::Job;
use super::writeback::MAX_PROCESSES;
use crate::harvest::discovery::Source;

/// Who is on the machine, as of the last round.
#[derive(Debug, Default)]
pub(super) struct Roster {
    pub settings: config::Guard,
    pub disks: Vec<Disk>,
    pub primaries: Vec<PrimaryEntry>,
    pub jobs: Vec<JobEntry>,
}

#[derive(Debug)]
pub(super) struct PrimaryEntry {
    pub name: String,
    pub limits: Limits,
    /// The threads that are scheduled most often.
    pub threads: Vec<Tid>,
    /// A v2 group that holds nothing else, and whose pressure is thus the Primary's own.
    pub own_group: Option<PathBuf>,
    pub memory_group: Option<PathBuf>,
}

#[derive(Debug)]
pub(super) struct JobEntry {
    pub name: String,
    /// Tells it from an earlier job of the same name.
    pub source: Source,
    pub parts: Vec<Arc<Job>>,
    pub cores_used: f64,
    pub threads: Vec<Tid>,
}

/// What the guard's threads have seen and done. Every map is by the workload's name.
#[derive(Debug, Default)]
pub(super) struct Findings {
    /// Each Primary's step on the ladder of cores.
    pub core_steps: BTreeMap<String, usize>,
    pub pressures: BTreeMap<String, Vec<Pressure>>,
    pub restraints: BTreeMap<String, RestraintStatus>,
    /// Each Primary's last report of its latency, and when that came.
    pub reports: BTreeMap<String, (Duration, Instant)>,
    /// What the kernel last refused to do to each job.
    pub refusals: BTreeMap<String, String>,
    pub network_note: Option<String>,
    pub memory_limits: BTreeMap<String, u64>,
    /// For the watcher: the bytes that each job holds where memory is short.
    pub scarce_memory: BTreeMap<String, f64>,
    /// For the memory keeper: the jobs whose page cache is to go, and whether the active part too.
    pub reclaims: BTreeMap<String, bool>,
}

#[derive(Debug, Default)]
struct Notices {
    roster: Arc<Roster>,
    /// The worst report from each Primary that the watcher has not yet taken.
    reports: BTreeMap<String, Duration>,
    is_closed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Board {
    pub findings: Mutex<Findings>,
    notices: Mutex<Notices>,
    has_news: Condvar,
}

impl PrimaryEntry {
    /// Some of its processes, and all of them unless it has very many.
    pub fn processes(&self) -> Vec<Tid> {
        let Some(group) = &self.own_group else {
            let processes = self.threads.iter().filter_map(|&it| thread::process_of(it));
            return Vec::from_iter(BTreeSet::from_iter(processes));
        };
        processes_below(group).take(MAX_PROCESSES).collect()
    }
}

impl Roster {
    /// Each workload's name, and a job's source too.
    pub fn identities(&self) -> impl Iterator<Item = (&str, Option<&Source>)> {
        let primaries = self.primaries.iter().map(|primary| (primary.name.as_str(), None));
        primaries.chain(self.jobs.iter().map(|job| (job.name.as_str(), Some(&job.source))))
    }

    pub fn parts(&self) -> impl Iterator<Item = (&str, &Arc<Job>)> {
        self.jobs.iter().flat_map(|job| job.parts.iter().map(|part| (job.name.as_str(), part)))
    }
}

impl Board {
    pub fn post(&self, roster: Roster) {
        let mut notices = self.notices.lock();
        let size = |roster: &Roster| (roster.primaries.len(), roster.parts().count());
        if size(&roster) != size(&notices.roster) {
            self.has_news.notify_all();
        }
        notices.roster = roster.into();
    }

    pub fn report(&self, primary: &str, latency: Duration) {
        self.findings.lock().reports.insert(primary.into(), (latency, Instant::now()));
        let mut notices = self.notices.lock();
        let worst = notices.reports.entry(primary.into()).or_default();
        *worst = latency.max(*worst);
        self.has_news.notify_all();
    }

    pub fn take_reports(&self) -> BTreeMap<String, Duration> {
        std::mem::take(&mut self.notices.lock().reports)
    }

    pub fn close(&self) {
        self.notices.lock().is_closed = true;
        self.has_news.notify_all();
    }

    /// Waits that long, or for news. `None` means stop.
    pub fn wait(&self, pause: Duration) -> Option<Arc<Roster>> {
        let mut notices = self.notices.lock();
        if !notices.is_closed {
            self.has_news.wait_for(&mut notices, pause);
        }
        (!notices.is_closed).then(|| Arc::clone(&notices.roster))
    }
}
