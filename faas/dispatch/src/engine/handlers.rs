//! A shard's handlers, and what the engine knows of each.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use faas_sandbox::Template;
use manx_host::scheduling;
use manx_types::CoreId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::inbox::{Inbox, Message};
use crate::callers::HandlerNumber;
use crate::handler::Handler;
use crate::policy::{HandlerId, PoolId, Sample};

/// How a handler's last call went.
#[derive(Clone, Copy, Debug)]
pub(super) struct LastCall {
    pub(super) took: Duration,
    pub(super) core: CoreId,
}

pub(crate) struct HandlerEntry {
    pub(crate) handler: Handler,
    pub(crate) pool: PoolId,
    pub(super) on_bell: Waker,
    pub(super) on_process: Waker,
    /// Whether the policy was last told that the handler is blocked.
    pub(super) is_blocked: bool,
    /// The process is in SCHED_BATCH, so its wakes preempt nothing.
    pub(super) is_sched_batch: bool,
    /// When it was last seen to start a call, block or wake.
    pub(super) changed_at: Duration,
    /// Set from the end of a speculative stage until its turn.
    pub(super) parked: Option<Sample>,
    pub(super) last_call: Option<LastCall>,
    /// Keeps alive the template of the pool that the handler came from, which it would die with.
    pub(super) foreign_template: Option<Arc<Template>>,
    /// The sampler has yet to answer for it.
    pub(super) is_sampled: bool,
    /// When its descendants may next be measured.
    pub(super) tree_due: Duration,
}

impl HandlerEntry {
    pub(super) fn set_sched_batch(&mut self, is_sched_batch: bool) {
        if std::mem::replace(&mut self.is_sched_batch, is_sched_batch) != is_sched_batch {
            scheduling::set_sched_batch(self.handler.pid(), is_sched_batch);
        }
    }
}

#[derive(Default)]
pub(crate) struct Handlers {
    pub(crate) by_id: FxHashMap<HandlerId, HandlerEntry>,
    by_number: FxHashMap<HandlerNumber, HandlerId>,
    pub(super) by_pid: FxHashMap<i32, HandlerId>,
    /// Those that have a call in their ring.
    pub(super) busy: FxHashSet<HandlerId>,
    /// The busy ones that do not report when they block and wake.
    pub(super) unwatched: FxHashSet<HandlerId>,
    /// Those that have detached calls.
    pub(super) with_detached: FxHashSet<HandlerId>,
    last_id: u64,
}

impl Handlers {
    pub(super) fn add(
        &mut self,
        handler: Handler,
        pool: PoolId,
        inbox: &Arc<Inbox>,
        now: Duration,
    ) -> HandlerId {
        self.last_id += 1;
        let id = HandlerId(self.last_id);
        self.by_number.insert(handler.number, id);
        self.by_pid.insert(handler.pid().as_raw(), id);
        let entry = HandlerEntry {
            handler,
            pool,
            on_bell: inbox.waker(move || Message::Rang(id)),
            on_process: inbox.waker(move || Message::ProcessEvent(id)),
            is_blocked: false,
            is_sched_batch: false,
            changed_at: now,
            parked: None,
            last_call: None,
            foreign_template: None,
            is_sampled: false,
            tree_due: now,
        };
        self.by_id.insert(id, entry);
        id
    }

    pub(super) fn remove(&mut self, id: HandlerId) -> Option<Handler> {
        self.set_idle(id);
        self.with_detached.remove(&id);
        let handler = self.by_id.remove(&id)?.handler;
        self.by_number.remove(&handler.number);
        self.by_pid.remove(&handler.pid().as_raw());
        Some(handler)
    }

    pub(super) fn set_idle(&mut self, id: HandlerId) {
        self.busy.remove(&id);
        self.unwatched.remove(&id);
    }

    pub(super) fn get(&self, id: HandlerId) -> Option<&Handler> {
        self.by_id.get(&id).map(|entry| &entry.handler)
    }

    pub(super) fn numbered(&self, number: HandlerNumber) -> Option<&Handler> {
        self.get(*self.by_number.get(&number)?)
    }

    pub(super) fn entry(&mut self, id: HandlerId) -> &mut HandlerEntry {
        self.by_id.get_mut(&id).expect("only live handlers are named")
    }

    pub(super) fn have_calls(&self) -> bool {
        !(self.busy.is_empty() && self.with_detached.is_empty())
    }
}
