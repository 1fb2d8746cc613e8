//! Notes for the operator. Each is logged once, and is shown until its cause has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::harvest::change::Change;

const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Debug)]
struct Refusal {
    note: String,
    wait: Duration,
    retry_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Notes {
    standing: BTreeSet<String>,
    /// Notes that will stand until the operator acts.
    pub warnings: BTreeSet<String>,
    /// By workload and kind of change.
    refusals: BTreeMap<(String, String), Refusal>,
}

impl Notes {
    pub fn replace(&mut self, notes: BTreeSet<String>) {
        for note in notes.difference(&self.standing) {
            tracing::warn!("{note}");
        }
        self.standing = notes;
        // A change that is still wanted is tried again as soon as its wait is over.
        self.refusals.retain(|_, refusal| refusal.retry_at.elapsed() < FIRST_WAIT * 5);
    }

    pub fn replace_warnings(&mut self, warnings: BTreeSet<String>) {
        for warning in warnings.difference(&self.warnings) {
            tracing::warn!("{warning}");
        }
        self.warnings = warnings;
    }

    pub fn all(&self) -> Vec<String> {
        self.standing
            .iter()
            .chain(self.refusals.values().map(|refusal| &refusal.note))
            .cloned()
            .collect()
    }

    /// Makes a workload's changes, except of kinds that the kernel has lately refused.
    pub fn apply(&mut self, workload: &str, changes: &[Change], mut applied: impl FnMut(&Change)) {
        let now = Instant::now();
        let mut outcomes = BTreeMap::<_, Option<String>>::new();
        for change in changes {
            let key = (workload.to_owned(), change.kind());
            if self.refusals.get(&key).is_some_and(|refusal| now < refusal.retry_at) {
                continue;
            }
            let outcome = outcomes.entry(key).or_default();
            match change.apply() {
                Ok(()) => applied(change),
                Err(error) => *outcome = Some(format!("{workload}: cannot {change}: {error}")),
            }
        }
        for (key, outcome) in outcomes {
            let earlier = self.refusals.remove(&key);
            let Some(note) = outcome else { continue };
            if earlier.is_none() {
                tracing::warn!("{note}");
            }
            let wait = earlier.map_or(FIRST_WAIT, |earlier| (earlier.wait * 2).min(LONGEST_WAIT));
            self.refusals.insert(key, Refusal { note, wait, retry_at: now + wait });
        }
    }
}
