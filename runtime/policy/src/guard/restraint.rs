//! What all of the guards together ask of one Harvest job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::episode::Action;
use super::resource::Resource;

const LONGEST_FREEZE: Duration = Duration::from_secs(4);
const SHORTEST_THAW: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restraint {
    /// Bytes a second, on disks and the network.
    pub caps: BTreeMap<Resource, u64>,
    /// Set while its page cache is to be reclaimed: whether that includes the active pages.
    pub reclaims_cache: Option<bool>,
    /// A Primary lends less of its cores or caches because of it.
    pub is_lent_less: bool,
    pub is_frozen: bool,
}

impl Restraint {
    /// Adds an action that `jobs` jobs share. Where guards differ, the stricter wins.
    pub(super) fn add(&mut self, resource: &Resource, action: Action, jobs: usize) {
        match action {
            Action::Lend { .. } => self.is_lent_less = true,
            Action::Cap { bytes_per_second } => {
                let cap = self.caps.entry(resource.clone()).or_insert(u64::MAX);
                *cap = (*cap).min(bytes_per_second / jobs as u64);
            }
            Action::ReclaimCache { active_too } => {
                self.reclaims_cache = self.reclaims_cache.max(Some(active_too));
            }
            Action::Freeze => self.is_frozen = true,
            Action::None | Action::Kill => {}
        }
    }
}

/// Lets a job run for a fifth of the time at least, however many guards want it frozen.
#[derive(Clone, Copy, Debug, Default)]
pub struct FreezeTimer {
    frozen_since: Option<Duration>,
    thawed_until: Duration,
}

impl FreezeTimer {
    /// Whether the job is to be frozen now.
    pub fn decide(&mut self, is_wanted: bool, now: Duration) -> bool {
        if self.frozen_since.is_some_and(|since| now - since >= LONGEST_FREEZE) {
            self.thawed_until = now + SHORTEST_THAW;
        }
        let is_frozen = is_wanted && now >= self.thawed_until;
        self.frozen_since = is_frozen.then(|| self.frozen_since.unwrap_or(now));
        is_frozen
    }
}
