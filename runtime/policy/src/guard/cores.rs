//! The steps by which a Primary lends less of its cores and caches.

use manx_types::lending::MAX_THRESHOLD_US;

use crate::tiles::region;

/// How far harvesting is held back.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Throttle {
    /// How often the harvest region is halved.
    pub region_step: u32,
    pub threshold_us: u32,
    pub buffer_cores: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CoreLimits {
    pub configured: Throttle,
    pub cores: usize,
    /// Whether an idle threshold can be enforced, which only the manx_lend module does.
    pub has_threshold: bool,
    pub has_region: bool,
}

impl CoreLimits {
    pub fn throttle(&self, step: usize) -> Throttle {
        let steps = self.steps();
        steps[step.min(steps.len() - 1)]
    }

    pub(super) fn region_steps(&self) -> usize {
        if self.has_region { region::STEPS as usize } else { 0 }
    }

    /// From what is configured to lending nothing, mildest first.
    pub(super) fn steps(&self) -> Vec<Throttle> {
        let mut step = self.configured;
        step.buffer_cores = step.buffer_cores.min(self.cores);
        let lendable = self.cores - step.buffer_cores;
        let mut steps = vec![step];
        for _ in 0..self.region_steps() {
            step.region_step += 1;
            steps.push(step);
        }
        for least_us in [200, 2000].into_iter().filter(|_| self.has_threshold && lendable > 0) {
            step.threshold_us = (step.threshold_us * 4).clamp(least_us, MAX_THRESHOLD_US);
            steps.push(step);
        }
        for still_lent in [lendable * 3 / 4, lendable / 2, 0] {
            steps.push(Throttle { buffer_cores: self.cores - still_lent, ..step });
        }
        steps.dedup();
        steps
    }
}
