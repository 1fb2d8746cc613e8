//! Bounds how far oldest-first may put a started call behind fair sharing.
//!
//! A call that has started may hold a lock or a lease, which lapses while the call is held. So each
//! has a *delay*: how much later it would now end than if its pool's ready calls had all shared
//! the pool's cores equally. The delay grows second for second while the call is held. While the
//! call runs beside `held` others on `running` cores, it gains `held / running` seconds a second.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::{HandlerId, Policy, PoolId, State};

/// A held call with this much delay is *late*, and takes the place of another.
pub const MAX_DELAY: Duration = Duration::from_millis(300);
/// A late call keeps its place until it has made up this much, so that places change seldom.
pub(super) const SLICE: Duration = Duration::from_millis(20);

/// A call's delay, stored as an offset from a clock, so that nothing is updated as time passes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Delay(Duration);

/// The delays of one pool's calls.
#[derive(Debug, Default)]
pub(super) struct Delays {
    /// What a call would have gained by running ever since the pool was made.
    gained: Duration,
    /// The held calls, most delayed first.
    held: BTreeSet<(Duration, HandlerId)>,
}

impl Delays {
    pub(super) fn accrue(&mut self, elapsed: Duration, running: usize) {
        if !self.held.is_empty() && running > 0 {
            self.gained += elapsed.mul_f64(self.held.len() as f64 / running as f64);
        }
    }

    fn read(&self, delay: Delay, state: State, now: Duration) -> Duration {
        match state {
            State::Idle => Duration::ZERO,
            State::Blocked => delay.0,
            State::Held(_) => now.saturating_sub(delay.0),
            State::Running(_) => delay.0.saturating_sub(self.gained),
        }
    }

    /// Takes a call out of its state, and returns its delay.
    pub(super) fn leave(
        &mut self,
        id: HandlerId,
        delay: Delay,
        state: State,
        now: Duration,
    ) -> Duration {
        if let State::Held(_) = state {
            self.held.remove(&(delay.0, id));
        }
        self.read(delay, state, now)
    }

    pub(super) fn enter(
        &mut self,
        id: HandlerId,
        delay: Duration,
        state: State,
        now: Duration,
    ) -> Delay {
        Delay(match state {
            State::Idle | State::Blocked => delay,
            State::Running(_) => self.gained + delay,
            State::Held(_) => {
                let since = now.saturating_sub(delay);
                self.held.insert((since, id));
                since
            }
        })
    }
}

impl Policy {
    /// The delay of the handler's call. Its pool must have accrued up to now.
    pub(super) fn delay(&self, id: HandlerId) -> Duration {
        let handler = &self.handlers[&id];
        self.pools[&handler.pool].delays.read(handler.delay, handler.state, self.now)
    }

    /// Resets the delay of a handler that goes on to its next call.
    pub(super) fn forget_delay(&mut self, id: HandlerId) {
        let handler = self.handlers.get_mut(&id).expect("lists hold only live handlers");
        let delays = &mut self.pools.get_mut(&handler.pool).expect("it has a handler").delays;
        delays.leave(id, handler.delay, handler.state, self.now);
        handler.delay = delays.enter(id, Duration::ZERO, handler.state, self.now);
    }

    /// The pool's most delayed held call, if it is late.
    pub(super) fn late_call(&self, id: PoolId) -> Option<HandlerId> {
        let &(_, handler) = self.pools[&id].delays.held.first()?;
        (self.delay(handler) >= MAX_DELAY).then_some(handler)
    }

    /// Whether a running call was late, and is not yet to be held for an older one.
    pub(super) fn is_catching_up(&self, id: HandlerId) -> bool {
        self.delay(id) > MAX_DELAY - SLICE
    }

    /// Late calls take the places of the youngest that are not catching up, and then of the least
    /// delayed.
    pub(super) fn run_late_calls(&mut self, id: PoolId) {
        while let Some(late) = self.late_call(id) {
            let can_yield = |&other: &HandlerId| self.delay(other) + SLICE <= self.delay(late);
            let rank = |&other: &HandlerId| {
                (Reverse(self.delay(other).max(MAX_DELAY - SLICE)), self.ticket(other))
            };
            let running = self.long_running(&self.pools[&id].running);
            let Some(yielding) = running.filter(can_yield).max_by_key(rank) else { return };
            self.hold(yielding);
            self.run(late);
        }
    }
}
