//! What has gone wrong lately. Each use of the cache then rests, for longer each time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const FIRST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(300);
/// A setback is forgotten when the next try has lasted this long.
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
    rest: Duration,
    retry_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Backoff(BTreeMap<Feature, Failure>);

impl Backoff {
    /// A run of setbacks has the note of its first.
    pub fn add(&mut self, what: Feature, problem: &str) {
        let now = Instant::now();
        let first = Failure { problem: problem.into(), rest: FIRST_REST / 2, retry_at: now };
        let setback = self.0.entry(what).or_insert(first);
        if setback.retry_at <= now {
            setback.rest = (setback.rest * 2).min(LONGEST_REST);
            setback.retry_at = now + setback.rest;
        }
    }

    pub fn allows(&self, what: Feature) -> bool {
        self.0.get(&what).is_none_or(|setback| setback.retry_at <= Instant::now())
    }

    pub fn notes(&mut self) -> impl Iterator<Item = String> {
        self.0.retain(|_, setback| setback.retry_at.elapsed() < MEMORY);
        self.0.iter().map(|(what, setback)| {
            let fallback = match what {
                Feature::Region => "Harvest work has the whole cache",
                Feature::Tiles => "functions have the whole cache",
                Feature::Switching => "masks are not switched",
            };
            format!("{}; {fallback} until a retry succeeds", setback.problem)
        })
    }

    pub fn problem(&self) -> Option<&str> {
        self.0.values().next().map(|setback| setback.problem.as_str())
    }
}
