//! Waits on the spot for a lone, quick call. Sleeping and being woken would take longer than it does.

use std::time::Duration;

use manx_runtime::cores::CoreId;

use super::engine::Engine;
use super::policy::HandlerId;
use crate::clock;

/// The server does nothing else meanwhile.
const PATIENCE: Duration = Duration::from_micros(25);

/// How a handler's last call went.
#[derive(Clone, Copy, Debug)]
pub(super) struct LastCall {
    pub(super) took: Duration,
    pub(super) core: CoreId,
}

impl LastCall {
    /// On the server's own core, the handler could not run until the wait was over.
    fn is_worth_awaiting(self, server_core: Option<CoreId>) -> bool {
        self.took < PATIENCE * 2 / 3 && server_core.is_some_and(|core| core != self.core)
    }
}

impl Engine {
    /// The handler that was waited for. Its bell is off until it is answered.
    pub(super) fn await_lone_call(&mut self) -> Option<HandlerId> {
        let &id = self.busy.iter().next().filter(|_| self.busy.len() == 1)?;
        let member = self.members.get_mut(&id)?;
        let last_call = member.last_call.take()?;
        let server_core = || nix::sched::sched_getcpu().ok().map(CoreId);
        if !(member.handler.took_lone_call_awake() && last_call.is_worth_awaiting(server_core())) {
            return None;
        }
        member.handler.spin_for_reply(clock::monotonic() + PATIENCE);
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_quick_call_on_another_core_is_awaited() {
        let call = |micros| LastCall { took: Duration::from_micros(micros), core: CoreId(1) };
        assert!(call(6).is_worth_awaiting(Some(CoreId(0))));
        assert!(!call(6).is_worth_awaiting(Some(CoreId(1))));
        assert!(!call(6).is_worth_awaiting(None));
        assert!(!call(30).is_worth_awaiting(Some(CoreId(0))));
    }
}
