//! Keeps a workload on its cores, by its cpuset and its threads' affinities.

use std::path::PathBuf;

use manx_host::cgroup::Trees;
use manx_host::sysfs::{folders_in, read_value};
use manx_host::thread::{self, Thread};
use manx_policy::allocation::Constraints;
use manx_types::{CoreSet, Topology};

use super::ThreadTracker;
use crate::harvest::change::Change;
use crate::harvest::record::{Cpuset, Mask};

impl ThreadTracker {
    fn original_cores(&self, thread: &Thread) -> CoreSet {
        self.affinities.get(&thread.tid).map_or(thread.cores, |affinity| affinity.allowed)
    }

    /// The group's own cpuset, if it has one. An empty list could not be written back while the
    /// group has members, so that counts as none.
    fn read_cpuset(&self, trees: &Trees) -> Option<Cpuset> {
        let group = trees.cpuset.as_ref()?.join(self.record.source.path()?);
        let now = Cpuset::read(&group).filter(|cores| !cores.is_empty())?;
        Some(Cpuset { group, original: now, written: [now; 2] })
    }

    pub fn constraints(&self, topology: &Topology, trees: &Trees) -> Constraints {
        let masks = || self.workers().map(|thread| self.original_cores(thread) & topology.online);
        let cpuset = self.record.cpuset.clone().or_else(|| self.read_cpuset(trees));
        let of_group = cpuset.map(|cpuset| cpuset.original & topology.online).unwrap_or_default();
        let allowed =
            masks().collect::<CoreSet>().or(of_group).or(topology.online - topology.isolated);
        let nodes = self.workers().next().and_then(|thread| thread::memory_nodes(thread.tid));
        Constraints {
            allowed,
            pinned: masks().filter(|&mask| mask != allowed).collect(),
            local: topology.cores_of_nodes(nodes.unwrap_or_default()),
            recent: self.workers().map(|thread| thread.last_core).collect(),
        }
    }

    /// The cpuset that the threads are in, as a path in its tree.
    pub fn cpuset_of_threads(&self) -> Option<PathBuf> {
        let path = read_value(format!("/proc/{}/cpuset", self.threads.keys().next()?))?;
        Some(path.trim_start_matches('/').into())
    }

    /// A thread that its owner pinned stays within its pinning.
    fn mask_for(&self, thread: &Thread, cores: CoreSet, constraints: &Constraints) -> CoreSet {
        let original = self.original_cores(thread);
        if original.covers(constraints.allowed) { cores } else { (original & cores).or(original) }
    }

    /// Narrows the group's cpuset to `cores`, or with `None` gives it back.
    pub fn set_cpuset(
        &mut self,
        cores: Option<CoreSet>,
        constraints: &Constraints,
        trees: &Trees,
        online: CoreSet,
    ) -> Option<Change> {
        let found = self.read_cpuset(trees)?;
        let now = found.original & online;
        // On cgroup v1 a parent cannot have fewer cores than its children.
        let cores = cores.filter(|_| trees.is_unified || folders_in(&found.group).is_empty());
        let given = |cores| {
            self.threads
                .values()
                .map(|thread| self.mask_for(thread, cores, constraints))
                .chain([cores])
                .collect()
        };
        let wanted: Option<CoreSet> = cores.map(given);

        let mut cpuset = match self.record.cpuset.clone() {
            Some(mut known) if known.is_as_left(now, online) || known.original & online == now => {
                // Once the last write has been seen to take effect, the value before it is
                // forgotten.
                if known.written[1] & online == now {
                    known.written[0] = known.written[1];
                    self.record.cpuset = Some(known.clone());
                }
                known
            }
            // Its owner has changed it, and the next round starts from the new value.
            Some(_) => {
                (self.record.cpuset, self.is_unsaved) = (Some(found), true);
                return None;
            }
            None => found,
        };
        let wanted = wanted.unwrap_or(cpuset.original);
        if wanted & online == now {
            return None;
        }
        // Any thread that joins the group inherits this mask.
        self.is_unsaved |= self.record.note_mask(Mask { given: wanted, original: CoreSet::ALL });
        cpuset.written = [now, wanted];
        let change = cpuset.write(wanted);
        self.is_unsaved |= self.record.cpuset.replace(cpuset.clone()) != Some(cpuset);
        Some(change)
    }

    /// `is_reset` says that an earlier change may have reset the threads' masks.
    pub fn set_affinities(
        &mut self,
        cores: CoreSet,
        constraints: &Constraints,
        is_reset: bool,
        online: CoreSet,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        for thread in self.threads.values() {
            let (tid, given) = (thread.tid, self.mask_for(thread, cores, constraints));
            let known = self.affinities.get(&tid).zip(self.record.threads.get_mut(&tid));
            let Some((affinity, original)) = known else { continue };
            let is_new = self.newcomers.contains(&tid);
            let is_due = is_reset || thread.cores != given & online;
            if is_due || given != affinity.allowed {
                self.is_unsaved |= !is_new && original.cores != affinity.request;
                original.cores = affinity.request;
            }
            let original = original.cores;
            if original == affinity.request {
                self.is_unsaved |= self.record.note_mask(Mask { given, original });
            }
            // A new thread needs a journal entry only if its mask would be mapped to the wrong
            // original.
            let read_as = || self.record.original_of(given, online).unwrap_or(given);
            self.is_unsaved |= is_new && read_as() != original;
            if is_due && given.intersects(online) {
                changes.push(Change::Affinity { tid, cores: given });
            }
        }
        changes
    }
}
