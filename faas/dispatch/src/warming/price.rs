//! The price of idle memory: the least chance of a call, for each MiB, that keeps a function loaded.
//!
//! One price for all functions and windows buys the fewest cold starts with any amount of
//! memory-time. It is set to what would have spent the allowance over the recent past.

use std::collections::BTreeMap;

/// The price looks back this many windows, and makes up over- or underspending over as many.
const HORIZON: f64 = 60.0;
const KEPT: f64 = 1.0 - 1.0 / HORIZON;
const STEPS_PER_DOUBLING: f64 = 8.0;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Bid(i32);

impl Bid {
    /// A `SURE` function is loaded at any price, and a `NONE` function at no price.
    pub(super) const SURE: Self = Self(i32::MAX);
    pub(super) const NONE: Self = Self(i32::MIN);

    pub(super) fn new(chance: f64, mib: f64) -> Self {
        #[expect(clippy::cast_possible_truncation, reason = "it is a logarithm")]
        Self(((chance / mib).log2() * STEPS_PER_DOUBLING).round() as i32)
    }
}

/// Amounts are in MiB-windows. All but `saved` fade.
#[derive(Debug, Default)]
pub(super) struct Price {
    /// Memory that turned out idle, or would have if it had been loaded.
    idle: BTreeMap<Bid, f64>,
    allowed: f64,
    called: f64,
    saved: f64,
}

/// One function in a window that has ended.
pub(super) struct Spending {
    pub(super) mib: f64,
    pub(super) allowed_mib: f64,
    pub(super) bid: Bid,
    pub(super) was_called: bool,
    pub(super) was_loaded: bool,
}

impl Price {
    pub(super) fn fade(&mut self) {
        self.idle.values_mut().for_each(|amount| *amount *= KEPT);
        (self.allowed, self.called) = (self.allowed * KEPT, self.called * KEPT);
        // The clamp keeps a quiet or a busy week from deciding the price in the next.
        self.saved = self.saved.clamp(-self.allowed, self.allowed);
    }

    pub(super) fn add(&mut self, spending: Spending) {
        let Spending { mib, allowed_mib, bid, was_called, was_loaded } = spending;
        self.allowed += allowed_mib;
        self.saved += allowed_mib - mib * f64::from(was_called || was_loaded);
        if was_called {
            self.called += mib;
        } else {
            *self.idle.entry(bid).or_default() += mib;
        }
    }

    /// A bid must be above this.
    pub(super) fn current(&self) -> Bid {
        let mut left = self.allowed - self.called + self.saved;
        let first_too_many = self.idle.iter().rev().find(|&(&bid, amount)| {
            left -= amount;
            left < 0.0 && bid != Bid::SURE
        });
        first_too_many.map_or(Bid::NONE, |(&bid, _)| bid)
    }
}
