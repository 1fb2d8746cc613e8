//! Makes Manx's resctrl groups match their specs, and touches no other groups.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use manx_host::resctrl::{Group, Resctrl, Resources, Schemata};
use manx_host::thread::Tid;
use manx_types::CoreSet;

use super::backoff::{Backoff, Feature};
use super::claim::{self, Claim};
use crate::journal::{Journal, Restored, Section};

/// pqos gives up on the lock after 100 ms, so further threads wait for the next round.
const MOVING_TIME: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Purpose {
    Harvest,
    /// For manx_tile to switch masks in: the nth thread of each physical core.
    Sibling(usize),
    /// For the functions that have no class of their own.
    Shared,
    Function(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct GroupSpec {
    pub purpose: Purpose,
    pub schemata: Schemata,
    pub threads: BTreeSet<Tid>,
    pub cores: CoreSet,
}

#[derive(Debug)]
pub(super) struct Class {
    pub claim: Claim,
    /// The spec that was last written to the group.
    pub spec: GroupSpec,
}

#[derive(Debug, Default)]
pub(super) struct Classes {
    pub held: Vec<Class>,
    /// These could not be given back, and stay in the journal.
    pub leftovers: Vec<Claim>,
    /// Threads that are in another program's group, and so are left there.
    pub foreign_threads: usize,
    journaled: Vec<Claim>,
}

impl Purpose {
    pub fn usage(self) -> Feature {
        match self {
            Self::Harvest => Feature::Region,
            Self::Sibling(_) => Feature::Switching,
            Self::Shared | Self::Function(_) => Feature::Tiles,
        }
    }
}

impl GroupSpec {
    pub fn new(purpose: Purpose, schemata: Schemata) -> Self {
        Self { purpose, schemata, threads: BTreeSet::new(), cores: CoreSet::default() }
    }
}

impl Classes {
    pub fn find(&self, purpose: Purpose) -> Option<&Class> {
        self.held.iter().find(|class| class.spec.purpose == purpose)
    }

    /// Notices groups that another program has removed or changed.
    pub fn inspect(&mut self, backoff: &mut Backoff) {
        self.held.retain(|Class { claim, spec }| {
            let (group, exists) = (claim.group(), claim.exists());
            let change = || spec.schemata.difference(&group.schemata().ok()?);
            let event = match exists {
                true => change().map(|change| format!("changed group {}: {change}", group.name())),
                false => Some(format!("removed group {}", group.name())),
            };
            if let Some(event) = event {
                backoff.add(spec.purpose.usage(), &format!("another program {event}"));
            }
            exists
        });
    }

    fn others(&self, resctrl: &Resctrl) -> Vec<Group> {
        let mut groups = resctrl.groups();
        groups.retain(|group| self.held.iter().all(|class| class.claim.group() != *group));
        groups
    }

    /// The groups that could be taken. One of ours may look unused for a moment, and is left out.
    pub fn available(&self, resctrl: &Resctrl, resources: &Resources) -> Vec<Claim> {
        let mut claims = claim::available(resctrl, resources);
        claims.retain(|it| self.held.iter().all(|class| class.claim.group() != it.group()));
        claims
    }

    pub fn foreign_cores(&self, resctrl: &Resctrl) -> CoreSet {
        self.others(resctrl).iter().map(Group::cores).collect()
    }

    /// Threads that must not be moved: those in others' groups, or in any monitoring group.
    fn threads_of_others(&self, resctrl: &Resctrl) -> BTreeSet<Tid> {
        let parents = self.held.iter().map(|class| class.claim.group()).chain([resctrl.root()]);
        let monitored = parents.flat_map(|group| group.monitoring_groups());
        self.others(resctrl).into_iter().chain(monitored).flat_map(|it| it.threads()).collect()
    }

    fn save(&mut self, journal: &Journal, next: Option<&Claim>) -> io::Result<()> {
        let held = self.held.iter().map(|class| &class.claim);
        let claims = Vec::from_iter(held.chain(&self.leftovers).chain(next).cloned());
        if claims != self.journaled {
            journal.save(Section::CacheGroups, &claims).map_err(io::Error::other)?;
            self.journaled = claims;
        }
        Ok(())
    }

    fn take(
        &mut self,
        resctrl: &Resctrl,
        journal: &Journal,
        mut claim: Claim,
    ) -> io::Result<Claim> {
        self.save(journal, Some(&claim))?;
        if claim.inode.is_none() {
            resctrl.create(&claim.group())?;
            claim.inode = claim.group().inode();
            if let Err(error) = self.save(journal, Some(&claim)) {
                return claim.release(resctrl).and(Err(error));
            }
        }
        Ok(claim)
    }

    fn release(&mut self, resctrl: &Resctrl, classes: Vec<Class>) {
        for Class { claim, .. } in classes {
            if let Err(error) = claim.release(resctrl) {
                tracing::warn!("cannot give back group {}: {error}", claim.group().name());
                self.leftovers.push(claim);
            }
        }
    }

    fn remove_where(&mut self, leaves: impl Fn(Purpose) -> bool) -> Vec<Class> {
        let held = std::mem::take(&mut self.held).into_iter();
        let (removed, kept) = held.partition(|class| leaves(class.spec.purpose));
        self.held = kept;
        removed
    }

    /// Creates, updates and releases groups. `available` has a free group for each new spec.
    pub fn reconcile(
        &mut self,
        (resctrl, journal): (&Resctrl, &Journal),
        specs: &[GroupSpec],
        available: Vec<Claim>,
        backoff: &mut Backoff,
    ) {
        // A group is reused for the next function, since a new one would use up a monitoring id
        // (RMID).
        let is_wanted = |purpose| specs.iter().any(|spec| spec.purpose == purpose);
        let mut available = available.into_iter();
        for spec in specs {
            if self.find(spec.purpose).is_some() || !backoff.allows(spec.purpose.usage()) {
                continue;
            }
            if let Some(spare) = self.held.iter_mut().find(|class| !is_wanted(class.spec.purpose)) {
                (spare.spec.purpose, spare.spec.threads) =
                    (spec.purpose, spare.claim.group().threads());
            } else if let Some(claim) = available.next() {
                let name = claim.group().name().to_owned();
                match self.take(resctrl, journal, claim) {
                    Ok(claim) => {
                        let spec = GroupSpec::new(spec.purpose, Schemata::default());
                        self.held.push(Class { claim, spec });
                    }
                    Err(error) => backoff
                        .add(spec.purpose.usage(), &format!("cannot make group {name}: {error}")),
                }
            }
        }
        let unwanted = self.remove_where(|purpose| !is_wanted(purpose));
        self.release(resctrl, unwanted);

        let mut moves = Moves::default();
        for index in 0..self.held.len() {
            let purpose = self.held[index].spec.purpose;
            let Some(spec) = specs.iter().find(|spec| spec.purpose == purpose) else { continue };
            if let Err(problem) = self.update(resctrl, index, spec, &mut moves) {
                backoff.add(purpose.usage(), &problem);
            }
        }
        self.foreign_threads = moves.refused;
        let failed = self.remove_where(|purpose| !backoff.allows(purpose.usage()));
        self.release(resctrl, failed);
        // A journal that still has a group that was given back does no harm.
        let _ = self.save(journal, None);
    }

    fn update(
        &mut self,
        resctrl: &Resctrl,
        index: usize,
        spec: &GroupSpec,
        moves: &mut Moves,
    ) -> Result<(), String> {
        let (group, before) = (self.held[index].claim.group(), &self.held[index].spec);
        let failed = |what: &str, error| format!("cannot {what} group {}: {error}", group.name());
        if before.schemata != spec.schemata {
            resctrl
                .set_schemata(&group, &spec.schemata)
                .map_err(|it| failed("set the masks of", it))?;
        }
        if group.cores() != spec.cores {
            resctrl.set_cores(&group, spec.cores).map_err(|it| failed("set the cores of", it))?;
        }
        // A thread in the group that no spec has listed inherited it from its parent, and stays.
        let present = group.threads();
        let departed = before.threads.difference(&spec.threads).filter(|tid| present.contains(tid));
        let (root, mut staying) = (resctrl.root(), spec.threads.clone());
        let arriving = spec.threads.difference(&present).map(|tid| (tid, &group));
        for (&tid, to) in departed.map(|tid| (tid, &root)).chain(arriving) {
            if moves.barred.get_or_insert_with(|| self.threads_of_others(resctrl)).contains(&tid) {
                moves.refused += 1;
            } else if moves.began.get_or_insert_with(Instant::now).elapsed() < MOVING_TIME {
                resctrl.admit(to, tid).map_err(|it| failed("move a thread into or out of", it))?;
            } else {
                staying.insert(tid);
            }
        }
        self.held[index].spec = GroupSpec { threads: staying, ..spec.clone() };
        Ok(())
    }

    /// Gives every group back.
    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) {
        let held = std::mem::take(&mut self.held).into_iter().map(|class| class.claim);
        let claims = held.chain(std::mem::take(&mut self.leftovers)).collect();
        self.leftovers = claim::release_all(claims, restored);
        self.journaled.clear();
        restored.failures.extend(
            journal.save(Section::CacheGroups, &self.leftovers).err().map(|it| it.to_string()),
        );
    }
}

#[derive(Default)]
struct Moves {
    began: Option<Instant>,
    /// Read when first needed.
    barred: Option<BTreeSet<Tid>>,
    refused: usize,
}
