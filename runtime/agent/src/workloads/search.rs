//! Decides when to search the machine for the work that the rules name.

use std::time::{Duration, Instant};

use manx_host::cgroup::Trees;

/// The pause after a search is this many times its cost, up to the longest. With a few rules, that
/// is less than a round.
const QUIET_RATIO: u32 = 1000;
const LONGEST_QUIET_PAUSE: Duration = Duration::from_secs(5);
/// The same, once the cgroups have changed.
const CHANGED_RATIO: u32 = 100;
const LONGEST_CHANGED_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct SearchTimer {
    /// When the last search ended, and the CPU time that it took.
    last: Option<(Instant, Duration)>,
    group_counts: Vec<String>,
    /// Searches that are still to come because the cgroups have changed.
    owed: u8,
}

impl SearchTimer {
    pub fn is_due(&mut self, trees: &Trees) -> bool {
        let counts = trees.group_counts();
        if counts != self.group_counts {
            self.group_counts = counts;
            self.note_change();
        }
        let (ratio, longest) = match self.owed {
            0 => (QUIET_RATIO, LONGEST_QUIET_PAUSE),
            _ => (CHANGED_RATIO, LONGEST_CHANGED_PAUSE),
        };
        self.last.is_none_or(|(ended, cost)| ended.elapsed() >= (cost * ratio).min(longest))
    }

    /// Makes a search due at once.
    pub fn hasten(&mut self) {
        self.last = None;
    }

    /// A new group may get its name and its processes a moment later, so it is searched for twice.
    pub fn note_change(&mut self) {
        self.owed = 2;
    }

    pub fn note_search(&mut self, cost: Duration) {
        self.last = Some((Instant::now(), cost));
        self.owed = self.owed.saturating_sub(1);
    }
}
