//! What a handler and its effect filter are told when the handler starts.

use std::net::SocketAddr;

use faas_types::action::{Exec, Isolation, Limits, Runtime};
use faas_types::deployed::Deployed;

use super::callers::HandlerNumber;

#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    pub(super) limits: Limits,
    pub(super) spin_us: u16,
    pub(super) number: HandlerNumber,
    pub(super) api_address: Option<SocketAddr>,
    pub(super) is_single_use: bool,
    pub(super) is_concurrent: bool,
}

/// How many calls one of the action's handlers may have in progress, if that is more than one.
pub(super) fn concurrency(action: &Deployed) -> Option<usize> {
    let most = action.action.limits.concurrency as usize;
    let has_event_loop =
        matches!(&action.action.exec, Exec::Program(it) if it.runtime() != Runtime::Native);
    let needs_own_process = action.isolation == Isolation::Fresh || action.is_filtered;
    (most > 1 && has_event_loop && !needs_own_process).then_some(most)
}
