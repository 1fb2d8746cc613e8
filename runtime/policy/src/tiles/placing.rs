//! Chooses a core for a function's next stretch, which is its work between two waits.

use std::time::Duration;

use super::states::WarmthEstimate;

/// Means cover about this many stretches, because their noise can exceed what a warm cache saves.
const MEMORY: f64 = 64.0;

/// How long a function's stretches run, on a core without its state and on one with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunTimes {
    cold: Mean,
    warm: Mean,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    seconds: f64,
    weight: f64,
}

/// What a function would find on one core.
#[derive(Clone, Copy, Debug)]
pub struct CoreCandidate {
    /// The time until the work on that core should end. `None` if the core is idle.
    pub wait: Option<Duration>,
    pub estimate: WarmthEstimate,
}

/// Orders cores for a function. The smallest rank is the best core.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rank {
    is_second_best: bool,
    pub finish: Duration,
    is_busy: bool,
    evicts: u32,
}

impl Mean {
    fn add(&mut self, seconds: f64, weight: f64) {
        self.weight = (self.weight + weight).min(MEMORY);
        if weight > 0.0 {
            self.seconds += (seconds - self.seconds) * weight / self.weight;
        }
    }
}

impl RunTimes {
    pub fn observe(&mut self, warmth: f64, running: Duration) {
        self.warm.add(running.as_secs_f64(), warmth);
        self.cold.add(running.as_secs_f64(), 1.0 - warmth);
    }

    /// The expected length of a stretch. `warmth` is the share of its state in the cache. It has no
    /// effect until both warm and cold stretches have been seen, and never lengthens one.
    pub fn expected(&self, warmth: f64) -> Duration {
        let known = |mean: Mean, other: Mean| if mean.weight > 0.0 { mean } else { other }.seconds;
        let (warm, cold) = (known(self.warm, self.cold), known(self.cold, self.warm));
        Duration::from_secs_f64(warm + (cold - warm).max(0.0) * (1.0 - warmth))
    }

    /// An idle core that holds the function's state comes first, and then the soonest finish.
    /// Among equals it is the core where least is evicted, which keeps large tiles apart.
    pub fn rank(&self, CoreCandidate { wait, estimate }: CoreCandidate) -> Rank {
        Rank {
            is_second_best: wait.is_some() || estimate.warmth < 1.0,
            finish: wait.unwrap_or_default().saturating_add(self.expected(estimate.warmth)),
            is_busy: wait.is_some(),
            evicts: estimate.evicts,
        }
    }

    /// How long to wait for a busy core with this much state before an idle core steals the work.
    /// It is what the state saves, so a wrong prediction at most doubles the cost of a cold start.
    pub fn max_wait(&self, warmth: f64) -> Duration {
        self.expected(0.0).saturating_sub(self.expected(warmth))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(times: &RunTimes, cores: &[(Option<u64>, f64, u32)]) -> usize {
        let prospect = |&(wait, warmth, evicts): &(Option<u64>, f64, u32)| CoreCandidate {
            wait: wait.map(Duration::from_micros),
            estimate: WarmthEstimate { warmth, evicts },
        };
        (0..cores.len()).min_by_key(|&core| times.rank(prospect(&cores[core]))).unwrap()
    }

    #[test]
    fn a_warm_core_is_waited_for_only_as_long_as_its_state_is_worth() {
        let mut times = RunTimes::default();
        assert_eq!(best(&times, &[(Some(0), 1.0, 0), (None, 0.0, 9)]), 1);
        times.observe(0.0, Duration::from_micros(300));
        times.observe(1.0, Duration::from_micros(200));
        assert_eq!(best(&times, &[(None, 0.0, 0), (None, 1.0, 0), (Some(1), 1.0, 0)]), 1);
        assert_eq!(best(&times, &[(None, 0.0, 0), (Some(90), 1.0, 0)]), 1);
        assert_eq!(best(&times, &[(None, 0.0, 0), (Some(110), 1.0, 0)]), 0);
        assert_eq!(times.max_wait(0.5).as_micros(), 50);
    }

    #[test]
    fn among_cold_cores_the_one_that_loses_least_is_chosen() {
        assert_eq!(best(&RunTimes::default(), &[(None, 0.0, 40), (None, 0.0, 7)]), 1);
    }
}
