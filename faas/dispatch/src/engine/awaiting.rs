//! Spins for the reply to a lone, quick call, which ends sooner than a sleep and a wake would.

use std::time::Duration;

use faas_types::clock;
use manx_types::CoreId;

use super::Engine;
use crate::policy::HandlerId;

/// The longest spin. The server's thread does nothing else during it.
const MAX_SPIN: Duration = Duration::from_micros(25);

const LONE_CALLS: u8 = 8;

/// Counts one caller's consecutive calls. A spin would leave another caller's request unread.
#[derive(Debug, Default)]
pub(super) struct Streak<Caller> {
    caller: Caller,
    calls: u8,
}

impl<Caller: PartialEq> Streak<Caller> {
    pub(super) fn note(&mut self, caller: Caller) {
        self.calls = if caller == self.caller { self.calls.saturating_add(1) } else { 1 };
        self.caller = caller;
    }

    fn is_alone(&self) -> bool {
        self.calls >= LONE_CALLS
    }
}

/// How a handler's last call went.
#[derive(Clone, Copy, Debug)]
pub(super) struct LastCall {
    pub(super) took: Duration,
    pub(super) core: CoreId,
}

impl LastCall {
    /// A handler on the server's own core could not run until the spin was over.
    fn is_worth_awaiting(self, server_core: Option<CoreId>) -> bool {
        self.took < MAX_SPIN * 2 / 3 && server_core.is_some_and(|core| core != self.core)
    }
}

impl Engine {
    /// Returns the handler that it spun for. That handler's bell stays off until it is answered.
    pub(super) fn await_lone_call(&mut self) -> Option<HandlerId> {
        if self.busy.len() != 1 || !self.streak.is_alone() {
            return None;
        }
        let &id = self.busy.iter().next()?;
        let entry = self.handlers.get_mut(&id)?;
        let last_call = entry.last_call.take()?;
        let server_core = || nix::sched::sched_getcpu().ok().map(CoreId);
        if !(entry.handler.took_lone_call_awake() && last_call.is_worth_awaiting(server_core())) {
            return None;
        }
        entry.handler.spin_for_reply(clock::monotonic() + MAX_SPIN);
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_caller_ends_the_streak() {
        let mut streak = Streak::default();
        (0..300).for_each(|_| streak.note('a'));
        assert!(streak.is_alone());
        streak.note('b');
        streak.note('a');
        assert!(!streak.is_alone());
    }

    #[test]
    fn only_a_quick_call_on_another_core_is_awaited() {
        let call = |micros| LastCall { took: Duration::from_micros(micros), core: CoreId(1) };
        assert!(call(6).is_worth_awaiting(Some(CoreId(0))));
        assert!(!call(6).is_worth_awaiting(Some(CoreId(1))));
        assert!(!call(6).is_worth_awaiting(None));
        assert!(!call(30).is_worth_awaiting(Some(CoreId(0))));
    }
}
