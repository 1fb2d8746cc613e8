//! Waits on the spot for a lone, quick call. Sleeping and being woken would take longer than it does.

use std::time::Duration;

use manx_types::CoreId;

use super::Engine;
use crate::clock;
use crate::dispatch::policy::HandlerId;

/// The server does nothing else meanwhile.
const MAX_SPIN: Duration = Duration::from_micros(25);

const LONE_CALLS: u8 = 8;

/// Calls in a row from one caller. Another caller's request would lie unread during a wait.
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
    /// On the server's own core, the handler could not run until the wait was over.
    fn is_worth_awaiting(self, server_core: Option<CoreId>) -> bool {
        self.took < MAX_SPIN * 2 / 3 && server_core.is_some_and(|core| core != self.core)
    }
}

impl Engine {
    /// The handler that was waited for. Its bell is off until it is answered.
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
