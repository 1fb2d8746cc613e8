//! One class whose ways can be set, for `manx measure`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use manx_host::resctrl::{Group, MOUNT, Resctrl};
use manx_types::caches::CacheLevel;
use manx_types::masks;

use crate::journal::{Journal, JournalError, Leftovers, Restored};
use super::backoff::Backoff;
use super::claim::{self, LOCK_PATIENCE};
use super::classes::{Classes, GroupSpec, Purpose};
use super::layout::set_masks;


/// Its journal's folder, inside an agent's.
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
    let more = match Journal::exists_in(&folder).is_ok_and(|it| it).then(|| Journal::open(&folder))
    {
        None | Some(Err(JournalError::InUse(_))) => return Ok(()),
        Some(journal) => journal?.restore()?,
    };
    restored.changes.extend(more.changes);
    restored.failures.extend(more.failures);
    Ok(())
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
        Ok(Self { before: Resctrl::lock(&top, LOCK_PATIENCE)?.groups(), top })
    }
}

impl Drop for PqosGroups {
    fn drop(&mut self) {
        let Ok(resctrl) = Resctrl::lock(&self.top, LOCK_PATIENCE) else { return };
        let Ok(offer) = resctrl.offer() else { return };
        let unused = claim::available(&resctrl, &offer).into_iter().filter(|it| it.inode.is_some());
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
        let offer = Resctrl::lock(&top, LOCK_PATIENCE)?.offer()?;
        let cache = level.map_or(offer.caches.last(), |level| offer.cache(level));
        let most = cache.and_then(|cache| offer.runs(cache).map(|(_, run)| run.count_ones()).min());
        let Some((cache, most)) = cache.zip(most) else {
            return Err(io::Error::other("resctrl cannot allocate the ways of that cache"));
        };
        let journal = Journal::open(&state_dir.join(FOLDER)).map_err(|error| match error {
            JournalError::InUse(_) => io::Error::other("another sweep is running"),
            other => io::Error::other(other),
        })?;
        let (_, Leftovers { claims: leftovers, .. }) =
            journal.restore_keeping().map_err(io::Error::other)?;
        let mut classes = Classes::default();
        classes.leftovers = leftovers;
        Ok(Self { top, level: cache.level, journal, classes, limits: [cache.least_ways, most] })
    }

    pub fn level(&self) -> CacheLevel {
        self.level
    }

    /// Confines a process that has one thread, and whatever it starts.
    pub fn confine(&mut self, pid: i32, ways: u32) -> io::Result<()> {
        let resctrl = Resctrl::lock(&self.top, LOCK_PATIENCE)?;
        let (offer, mut setbacks) = (resctrl.offer()?, Backoff::default());
        let mut wish =
            GroupSpec { threads: BTreeSet::from([pid]), ..GroupSpec::new(PURPOSE, offer.root.clone()) };
        for cache in offer.cache(self.level).into_iter() {
            for (domain, run) in offer.runs(cache) {
                set_masks(&mut wish.schemata, cache, domain, [masks::bottom(run, ways); 2]);
            }
        }
        let available = self.classes.available(&resctrl, &offer);
        self.classes.reconcile((&resctrl, &self.journal), &[wish], available, &mut setbacks);
        match self.classes.find(PURPOSE) {
            Some(class) if class.claim.group().threads().contains(&pid) => Ok(()),
            Some(_) => Err(io::Error::other("this process is in another program's resctrl group")),
            None => {
                Err(io::Error::other(setbacks.problem().unwrap_or("resctrl has no free class")))
            }
        }
    }

    /// Fails if the class has not stayed as it was set.
    pub fn check(&mut self) -> io::Result<()> {
        let mut setbacks = Backoff::default();
        self.classes.inspect(&mut setbacks);
        setbacks.problem().map_or(Ok(()), |problem| Err(io::Error::other(problem)))
    }
}

impl Drop for Sweep {
    fn drop(&mut self) {
        let mut restored = Restored::default();
        self.classes.stop(&self.journal, &mut restored);
        restored.failures.iter().for_each(|failure| eprintln!("{failure}"));
    }
}
