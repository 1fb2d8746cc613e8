//! Follows who has set a thread's mask: the agent, the thread's owner, or a cpuset.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use manx_host::cpuset::{Cpusets, within};
use manx_host::thread::{self, Thread};
use manx_types::CoreSet;

use crate::harvest::record::UndoRecord;

#[derive(Debug)]
pub(super) struct Affinity {
    /// The mask that its owner asked for, which is every core if the thread is not pinned.
    pub request: CoreSet,
    /// The cores that it would have without the agent.
    pub allowed: CoreSet,
    /// The cpuset that its owner put it in.
    group: PathBuf,
    /// The mask that was last asked for, and what a cpuset or an offline core left of it.
    asked: CoreSet,
    got: CoreSet,
}

/// Reads the affinities of one workload's threads.
pub(super) struct Reader<'a> {
    cpusets: &'a Cpusets,
    /// Paths are slow to hash and compare, so the keys are their bytes.
    limits: BTreeMap<OsString, Limit>,
}

/// The cores that a cpuset allows.
#[derive(Clone, Copy)]
struct Limit {
    now: CoreSet,
    /// Had the agent not narrowed it.
    owners: CoreSet,
}

impl Affinity {
    pub fn note_change(&mut self, asked: CoreSet, got: CoreSet) {
        (self.asked, self.got) = (asked, got);
    }
}

impl<'a> Reader<'a> {
    pub fn new(cpusets: &'a Cpusets) -> Self {
        Self { cpusets, limits: BTreeMap::new() }
    }

    /// The group that a thread's owner put it in, and the cores of the one that it is in now.
    fn locate(&self, thread: &Thread, record: &UndoRecord) -> (PathBuf, CoreSet) {
        let group = self.cpusets.group_of(thread.tid);
        let cpuset = self.cpusets.cores_of(&group);
        let moved = record.idle_cgroup.as_ref().filter(|idle| group.starts_with(&idle.group));
        let origin = moved.and_then(|idle| idle.origin_of(thread::process_of(thread.tid)?));
        (origin.map_or(group, PathBuf::from), cpuset)
    }

    fn limit(&mut self, group: &Path, record: &UndoRecord) -> Limit {
        if let Some(&known) = self.limits.get(group.as_os_str()) {
            return known;
        }
        let now = self.cpusets.cores_of(group);
        let narrowed = record.cpuset.as_ref();
        let owners = narrowed.map_or(now, |cpuset| cpuset.owners_cores(group, self.cpusets));
        *self.limits.entry(group.into()).or_insert(Limit { now, owners })
    }

    /// The affinity of a new thread, and the mask for its entry in the journal.
    pub fn first(&mut self, thread: &Thread, record: &UndoRecord) -> (Affinity, CoreSet) {
        let (group, cpuset) = self.locate(thread, record);
        let seen = thread.cores & self.cpusets.online;
        let inherited = record.original_of(seen, cpuset);
        let request =
            inherited.unwrap_or_else(|| self.cpusets.request_behind(thread.tid, seen, cpuset));
        let allowed = within(request, self.limit(&group, record).owners);
        (Affinity { request, allowed, group, asked: seen, got: seen }, inherited.unwrap_or(seen))
    }

    /// Brings a known thread's affinity up to date. True if its owner has set a new mask.
    pub fn update(
        &mut self,
        affinity: &mut Affinity,
        thread: &Thread,
        record: &UndoRecord,
    ) -> bool {
        let seen = thread.cores & self.cpusets.online;
        let has_changed = seen != affinity.got & self.cpusets.online;
        let mut is_overruled = false;
        let mut limit = self.limit(&affinity.group, record);
        // libvirt moves each vCPU to a group of its own, which need not change its mask.
        if has_changed || thread.is_vcpu || !limit.now.covers(seen) {
            let (group, cpuset) = self.locate(thread, record);
            let explains = |mask| within(mask, cpuset) == seen;
            is_overruled = has_changed && !explains(affinity.asked) && !explains(affinity.request);
            if is_overruled {
                affinity.request = self.cpusets.request_behind(thread.tid, seen, cpuset);
                affinity.asked = affinity.request;
            }
            limit = self.limit(&group, record);
            (affinity.group, affinity.got) = (group, seen);
        }
        affinity.allowed = within(affinity.request, limit.owners);
        is_overruled
    }
}
