//! Suspends a cache feature after a failure, for twice as long each time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(300);
/// A failure is forgotten once the retry has worked for this long.
const MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Feature {
    Region,
    Tiles,
    Switching,
}

#[derive(Debug)]
struct Failure {
    problem: String,
    delay: Duration,
    retry_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Backoff(BTreeMap<Feature, Failure>);

impl Backoff {
    /// Records a failure. Repeated failures keep the message of the first.
    pub fn add(&mut self, what: Feature, problem: &str) {
        let now = Instant::now();
        let first = Failure { problem: problem.into(), delay: FIRST_DELAY / 2, retry_at: now };
        let failure = self.0.entry(what).or_insert(first);
        if failure.retry_at <= now {
            failure.delay = (failure.delay * 2).min(LONGEST_DELAY);
            failure.retry_at = now + failure.delay;
        }
    }

    pub fn allows(&self, what: Feature) -> bool {
        self.0.get(&what).is_none_or(|failure| failure.retry_at <= Instant::now())
    }

    pub fn notes(&mut self) -> impl Iterator<Item = String> {
        self.0.retain(|_, failure| failure.retry_at.elapsed() < MEMORY);
        self.0.iter().map(|(what, failure)| {
            let fallback = match what {
                Feature::Region => "Harvest work has the whole cache",
                Feature::Tiles => "functions have the whole cache",
                Feature::Switching => "masks are not switched",
            };
            format!("{}; {fallback} until a retry succeeds", failure.problem)
        })
    }

    pub fn problem(&self) -> Option<&str> {
        self.0.values().next().map(|failure| failure.problem.as_str())
    }
}
