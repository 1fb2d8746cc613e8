//! The journal's record of a resctrl group that Manx has taken, and how it is given back.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use manx_host::resctrl::{Group, Resctrl, Resources, Schemata};
use manx_types::CoreSet;
use serde::{Deserialize, Serialize};

use crate::journal::{Journal, JournalError, Restored, Section};

pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// Threads fork while they are being moved out.
const EMPTYING_PASSES: usize = 5;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Claim {
    path: PathBuf,
    /// `None` while the group is still to be made.
    pub(super) inode: Option<u64>,
    /// The schemata of a group that was there already.
    original: Option<String>,
}

/// The groups that could be taken, best first.
///
/// `pqos -I` creates a group named COSn for every class when it starts, fails if it cannot, and
/// treats an unused one as free. So Manx uses the same names, and may take an unused group. Users
/// of pqos count up from COS1, so this counts down.
pub(super) fn available(resctrl: &Resctrl, resources: &Resources) -> Vec<Claim> {
    let (groups, top) = (resctrl.groups(), resctrl.root().0);
    let mut spare_classes = resources.classes.saturating_sub(1 + groups.len());
    let claim = |number| {
        let group = Group(top.join(format!("COS{number}")));
        if !groups.contains(&group) {
            spare_classes = spare_classes.checked_sub(1)?;
            return Some(Claim { path: group.0, inode: None, original: None });
        }
        let schemata = group.schemata().ok().filter(|it| resources.is_untouched(it))?;
        let (inode, original) = (group.inode(), Some(schemata.lines().join("\n")));
        group.is_unused().then_some(Claim { path: group.0, inode, original })
    };
    (1..resources.classes).rev().filter_map(claim).collect()
}

impl Claim {
    pub(super) fn group(&self) -> Group {
        Group(self.path.clone())
    }

    /// False if the group has been removed, even if another now has its name.
    pub(super) fn exists(&self) -> bool {
        match (self.inode, self.group()) {
            (Some(inode), group) => group.inode() == Some(inode),
            (None, group) => group.inode().is_some() && group.is_unused(),
        }
    }

    pub(super) fn release(&self, resctrl: &Resctrl) -> io::Result<()> {
        let group = self.group();
        let original = match &self.original {
            _ if !self.exists() => return Ok(()),
            None => return resctrl.remove(&group),
            Some(text) => Schemata::parse(text).map_err(io::Error::other)?,
        };
        let mut present = group.schemata()?;
        for (resource, domain, value) in original.values() {
            if present.get(resource, domain).is_some() {
                present.set(resource, domain, value);
            }
        }
        for _ in 0..EMPTYING_PASSES {
            group.threads().into_iter().try_for_each(|tid| resctrl.admit(&resctrl.root(), tid))?;
        }
        resctrl.set_cores(&group, CoreSet::default())?;
        resctrl.set_schemata(&group, &present)
    }
}

/// Returns the claims that could not be given back.
pub(crate) fn release_all(mut claims: Vec<Claim>, restored: &mut Restored) -> Vec<Claim> {
    claims.retain(Claim::exists);
    let Some(top) = claims.first().and_then(|claim| claim.path.parent()) else { return claims };
    let resctrl = Resctrl::lock(top, LOCK_TIMEOUT).map_err(|error| error.to_string());
    claims.retain(|claim| {
        let action = if claim.original.is_some() { "empty and reset" } else { "remove" };
        let action = format!("{action} {}", claim.path.display());
        let release = |resctrl| claim.release(resctrl).map_err(|error| error.to_string());
        let done = resctrl.as_ref().map_err(String::clone).and_then(release);
        match &done {
            Ok(()) => restored.changes.push(format!("cache: {action}")),
            Err(error) => restored.failures.push(format!("cache: cannot {action}: {error}")),
        }
        done.is_err()
    });
    claims
}

/// Gives back the groups that a journal lists. Returns those that stay in it.
pub(crate) fn restore(
    journal: &Journal,
    restored: &mut Restored,
) -> Result<Vec<Claim>, JournalError> {
    let claims = release_all(journal.load(Section::CacheGroups)?, restored);
    journal.save(Section::CacheGroups, &claims)?;
    Ok(claims)
}
