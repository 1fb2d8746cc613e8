//! How long each core has been boosted, in epochs of a week.
//!
//! The ledger is told how much time has passed, and never the date, so setting the clock cannot
//! renew a budget.

use manx_types::{CoreId, CoreSet};
use serde::{Deserialize, Serialize};

use super::calendar::WEEK_SECONDS;

const EPOCH_SECONDS: f64 = WEEK_SECONDS as f64;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
struct Wear {
    /// What the last epoch left, or below zero, what it overspent.
    carried_seconds: f64,
    spent_seconds: f64,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Ledger {
    /// How much of this epoch has passed.
    age_seconds: f64,
    /// Indexed by core number.
    cores: Vec<Wear>,
    /// What a core that is not yet listed has carried.
    unlisted: Wear,
}

impl Ledger {
    /// Advances time, and charges it to the `boosted` cores. At most one week's allowance is
    /// carried over, so that a quiet year cannot be spent in a month.
    pub fn pass(&mut self, seconds: f64, boosted: CoreSet, allowance_seconds: f64) {
        let mut left = seconds;
        while left > 0.0 {
            let part = left.min(self.renews_in_seconds());
            self.charge(boosted, part);
            if part < self.renews_in_seconds() {
                self.age_seconds += part;
                return;
            }
            (left, self.age_seconds) = (left - part, 0.0);
            for wear in self.cores.iter_mut().chain([&mut self.unlisted]) {
                let unused = (wear.carried_seconds - wear.spent_seconds).min(0.0);
                *wear = Wear { carried_seconds: allowance_seconds + unused, spent_seconds: 0.0 };
            }
        }
    }

    pub fn charge(&mut self, cores: CoreSet, seconds: f64) {
        for CoreId(core) in cores.iter() {
            if core >= self.cores.len() {
                self.cores.resize(core + 1, self.unlisted);
            }
            self.cores[core].spent_seconds += seconds;
        }
    }

    pub fn left_seconds(&self, core: CoreId, allowance_seconds: f64) -> f64 {
        let wear = self.cores.get(core.0).unwrap_or(&self.unlisted);
        allowance_seconds + wear.carried_seconds.min(allowance_seconds) - wear.spent_seconds
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "at most a week")]
    pub fn whole_seconds_left(&self) -> u32 {
        self.renews_in_seconds() as u32
    }

    pub fn renews_in_seconds(&self) -> f64 {
        (EPOCH_SECONDS - self.age_seconds).clamp(0.0, EPOCH_SECONDS)
    }
}
