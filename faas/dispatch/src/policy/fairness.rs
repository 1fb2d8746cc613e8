//! Bounds how far oldest-first may put a started call behind fair sharing.
//!
//! A call that has started may hold a lock or a lease, which lapses while the call is held. So each
//! has a *delay*: how much later it would now end than if its pool's ready calls had all shared
//! the pool's cores equally. The delay grows second for second while the call is held. While the
//! call runs beside `held` others on `running` cores, it gains `held / running` seconds a second.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{HandlerId, State};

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

    pub(super) fn read(&self, delay: Delay, state: State, now: Duration) -> Duration {
        match state {
            State::Unlisted | State::Idle => Duration::ZERO,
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
            State::Unlisted | State::Idle | State::Blocked => delay,
            State::Running(_) => self.gained + delay,
            State::Held(_) => {
                let since = now.saturating_sub(delay);
                self.held.insert((since, id));
                since
            }
        })
    }

    pub(super) fn most_delayed(&self) -> Option<HandlerId> {
        self.held.first().map(|&(_, handler)| handler)
    }
}
