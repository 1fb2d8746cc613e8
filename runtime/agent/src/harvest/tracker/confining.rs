//! Keeps a workload on its cores, by its cpuset and its threads' affinities.

use std::path::PathBuf;

use manx_host::cgroup::Trees;
use manx_host::sysfs::{folders_in, read_value};
use manx_host::thread::{self, Thread};
use manx_policy::allocation::{Constraints, EmulatorRequest};
use manx_types::{CoreSet, Topology};

use super::ThreadTracker;
use crate::harvest::change::Change;
use crate::harvest::record::{Cpuset, Mask};

/// An emulator thread that may use all its vCPUs' cores is pinned only if it has this few others.
const MAX_PINNED_BESIDE_VCPUS: usize = 4;

/// Where a workload's threads are to run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layout {
    pub cores: CoreSet,
    /// All that its workers are allowed. One that is allowed fewer is pinned.
    pub allowed: CoreSet,
    /// For those of a VM's other threads that are not pinned.
    pub emulator: CoreSet,
    pub emulator_pins: CoreSet,
}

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

    /// What a VM's threads other than its vCPUs need. `vcpus` are the cores that those are allowed.
    ///
    /// A mask that is a whole node, or the vCPUs' with many cores more, is a range to run in. To
    /// take it as a pin would give one VM most of the machine.
    pub fn emulator_request(&self, vcpus: CoreSet, topology: &Topology) -> EmulatorRequest {
        let is_pin = |mask: &CoreSet| {
            let mut nodes = topology.nodes.values().map(|&node| node - topology.isolated);
            let is_beside = (1..=MAX_PINNED_BESIDE_VCPUS).contains(&(*mask - vcpus).len());
            (is_beside || !mask.covers(vcpus)) && !nodes.any(|it| !it.is_empty() && mask.covers(it))
        };
        let threads = self.threads.values().filter(|thread| !self.is_worker(thread));
        let masks = threads.map(|thread| self.original_cores(thread) & topology.online);
        let (pins, ranges): (Vec<_>, Vec<_>) = masks.partition(is_pin);
        EmulatorRequest {
            pinned: pins.into_iter().collect(),
            allowed: ranges.into_iter().collect(),
            ..EmulatorRequest::default()
        }
    }

    /// The cpuset that the threads are in, as a path in its tree.
    pub fn cpuset_of_threads(&self) -> Option<PathBuf> {
        let path = read_value(format!("/proc/{}/cpuset", self.threads.keys().next()?))?;
        Some(path.trim_start_matches('/').into())
    }

    /// A thread that its owner pinned stays within its pinning.
    fn mask_for(&self, thread: &Thread, layout: &Layout) -> CoreSet {
        let original = self.original_cores(thread);
        let is_unpinned = original.covers(layout.allowed);
        let usual = if is_unpinned { layout.cores } else { (original & layout.cores).or(original) };
        if self.is_worker(thread) {
            usual
        } else if layout.emulator_pins.covers(original) {
            original
        } else {
            (original & layout.emulator).or(usual)
        }
    }

    /// Narrows the group's cpuset to the layout, or with `None` gives it back.
    pub fn set_cpuset(
        &mut self,
        layout: Option<&Layout>,
        trees: &Trees,
        online: CoreSet,
    ) -> Option<Change> {
        let found = self.read_cpuset(trees)?;
        let now = found.original & online;
        // On cgroup v1 a parent cannot have fewer cores than its children.
        let layout = layout.filter(|_| trees.is_unified || folders_in(&found.group).is_empty());
        let wanted: Option<CoreSet> = layout.map(|layout| {
            let masks = self.threads.values().map(|thread| self.mask_for(thread, layout));
            masks.chain([layout.cores]).collect()
        });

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
        layout: &Layout,
        is_reset: bool,
        online: CoreSet,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        for thread in self.threads.values() {
            let (tid, given) = (thread.tid, self.mask_for(thread, layout));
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
