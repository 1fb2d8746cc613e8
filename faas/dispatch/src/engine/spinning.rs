//! Spins for the reply to a lone, quick call, which ends sooner than a sleep and a wake would.

use std::time::Duration;

use faas_types::clock;
use manx_types::CoreId;
use tokio::task;

use super::handlers::LastCall;
use super::shard::Shard;
use crate::policy::HandlerId;

/// The longest spin. The shard's thread does nothing else during it.
const MAX_SPIN: Duration = Duration::from_micros(25);

const LONE_CALLS: u8 = 8;

/// Counts one caller's consecutive calls. A spin would leave another caller's request unread.
#[derive(Debug, Default)]
pub(super) struct Streak<Caller = Option<task::Id>> {
    caller: Caller,
    calls: u8,
}

impl<Caller: PartialEq> Streak<Caller> {
    pub(super) fn note(&mut self, caller: Caller) {
        self.calls = if caller == self.caller { self.calls.saturating_add(1) } else { 1 };
        self.caller = caller;
    }

    pub(super) fn is_alone(&self) -> bool {
        self.calls >= LONE_CALLS
    }
}

impl LastCall {
    /// A handler on the server's own core could not run until the spin was over.
    fn is_worth_awaiting(self, server_core: Option<CoreId>) -> bool {
        self.took < MAX_SPIN * 2 / 3 && server_core.is_some_and(|core| core != self.core)
    }
}

/// True if it spun for the handler, whose bell then stays off until it is answered.
pub(super) fn await_reply(shard: &mut Shard, id: HandlerId) -> bool {
    let Some(entry) = shard.handlers.by_id.get_mut(&id) else { return false };
    let server_core = || nix::sched::sched_getcpu().ok().map(CoreId);
    let is_worth_it = shard.policy.running_calls() == 1
        && entry.handler.took_lone_call_awake()
        && entry.last_call.take().is_some_and(|call| call.is_worth_awaiting(server_core()));
    if is_worth_it {
        entry.handler.spin_for_reply(clock::monotonic() + MAX_SPIN);
    }
    is_worth_it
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
