//! A temporary resctrl group whose ways can be varied, for `manx measure`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use manx_host::resctrl::{Group, MOUNT, Resctrl};
use manx_types::caches::CacheLevel;
use manx_types::masks;

use super::backoff::Backoff;
use super::claim::{self, LOCK_TIMEOUT};
use super::classes::{Classes, GroupSpec, Purpose};
use super::layout::set_masks;
use crate::journal::{Journal, JournalError, Restored};

/// The folder of a sweep's journal, inside the agent's state folder.
const FOLDER: &str = "measure";
const PURPOSE: Purpose = Purpose::Function(0);

/// Dropping it gives the class back.
#[derive(Debug)]
pub struct Sweep {
    top: PathBuf,
    level: CacheLevel,
    journal: Journal,
    classes: Classes,
    /// The fewest and the most ways that it can be given.
    pub limits: [u32; 2],
}

pub fn is_mounted(sysroot: &Path) -> bool {
    sysroot.join(MOUNT).join("info").exists()
}

/// Gives back the class of a sweep that was killed.
pub fn restore(state_dir: &Path, restored: &mut Restored) -> Result<(), JournalError> {
    let folder = state_dir.join(FOLDER);
    match Journal::exists_in(&folder).is_ok_and(|it| it).then(|| Journal::open(&folder)) {
        None | Some(Err(JournalError::InUse(_))) => Ok(()),
        Some(journal) => claim::restore(&journal?, restored).map(drop),
    }
}

/// `pqos -I` makes a group for every class, and leaves them. Dropping this removes those.
#[derive(Debug)]
pub struct PqosGroups {
    top: PathBuf,
    before: Vec<Group>,
}

impl PqosGroups {
    pub fn note(sysroot: &Path) -> io::Result<Self> {
        let top = sysroot.join(MOUNT);
        Ok(Self { before: Resctrl::lock(&top, LOCK_TIMEOUT)?.groups(), top })
    }
}

impl Drop for PqosGroups {
    fn drop(&mut self) {
        let Ok(resctrl) = Resctrl::lock(&self.top, LOCK_TIMEOUT) else { return };
        let Ok(resources) = resctrl.resources() else { return };
        let unused =
            claim::available(&resctrl, &resources).into_iter().filter(|it| it.inode.is_some());
        for group in unused.map(|it| it.group()).filter(|group| !self.before.contains(group)) {
            if let Err(error) = resctrl.remove(&group) {
                eprintln!("cannot remove {}, which pqos made: {error}", group.0.display());
            }
        }
    }
}

impl Sweep {
    /// With no level given, it takes the L3, or else the L2.
    pub fn start(sysroot: &Path, state_dir: &Path, level: Option<CacheLevel>) -> io::Result<Self> {
        if !is_mounted(sysroot) {
            let finding = manx_host::doctor::cache(sysroot);
            return Err(io::Error::other(format!("{}; {}", finding.reason, finding.fix)));
        }
        let top = sysroot.join(MOUNT);
        let resources = Resctrl::lock(&top, LOCK_TIMEOUT)?.resources()?;
        let cache = level.map_or(resources.caches.last(), |level| resources.cache(level));
        let most =
            cache.and_then(|cache| resources.runs(cache).map(|(_, run)| run.count_ones()).min());
        let Some((cache, most)) = cache.zip(most) else {
            return Err(io::Error::other("resctrl cannot allocate the ways of that cache"));
        };
        let journal = Journal::open(&state_dir.join(FOLDER)).map_err(|error| match error {
            JournalError::InUse(_) => io::Error::other("another sweep is running"),
            other => io::Error::other(other),
        })?;
        let mut classes = Classes::default();
        classes.leftovers =
            claim::restore(&journal, &mut Restored::default()).map_err(io::Error::other)?;
        Ok(Self { top, level: cache.level, journal, classes, limits: [cache.least_ways, most] })
    }

    pub fn level(&self) -> CacheLevel {
        self.level
    }

    /// Confines a process that has one thread, and whatever it starts.
    pub fn confine(&mut self, pid: i32, ways: u32) -> io::Result<()> {
        let resctrl = Resctrl::lock(&self.top, LOCK_TIMEOUT)?;
        let (resources, mut backoff) = (resctrl.resources()?, Backoff::default());
        let mut spec = GroupSpec {
            threads: BTreeSet::from([pid]),
            ..GroupSpec::new(PURPOSE, resources.root.clone())
        };
        for cache in resources.cache(self.level).into_iter() {
            for (domain, run) in resources.runs(cache) {
                set_masks(&mut spec.schemata, cache, domain, [masks::bottom(run, ways); 2]);
            }
        }
        let available = self.classes.available(&resctrl, &resources);
        self.classes.reconcile((&resctrl, &self.journal), &[spec], available, &mut backoff);
        match self.classes.find(PURPOSE) {
            Some(class) if class.claim.group().threads().contains(&pid) => Ok(()),
            Some(_) => Err(io::Error::other("this process is in another program's resctrl group")),
            None => Err(io::Error::other(backoff.problem().unwrap_or("resctrl has no free class"))),
        }
    }

    /// Fails if the class has not stayed as it was set.
    pub fn check(&mut self) -> io::Result<()> {
        let mut backoff = Backoff::default();
        self.classes.inspect(&mut backoff);
        backoff.problem().map_or(Ok(()), |problem| Err(io::Error::other(problem)))
    }
}

impl Drop for Sweep {
    fn drop(&mut self) {
        let mut restored = Restored::default();
        self.classes.stop(&self.journal, &mut restored);
        restored.failures.iter().for_each(|failure| eprintln!("{failure}"));
    }
}
