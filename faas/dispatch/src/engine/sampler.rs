//! Reads `/proc` for a shard, on a thread of its own. One read can take milliseconds.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use faas_sandbox::procfs::{self, Vitals};
use faas_types::clock;
use manx_types::CoreId;
use nix::unistd::Pid;

use super::handlers::HandlerEntry;
use super::inbox::Inbox;
use crate::policy::HandlerId;

/// Measuring a handler's descendants takes at most one part in this many of the sampler's time.
const TREE_PATIENCE: u32 = 50;

struct Request {
    handler: HandlerId,
    pid: Pid,
    with_descendants: bool,
    with_core: bool,
}

pub(super) struct Reading {
    pub(super) handler: HandlerId,
    /// When the reading began. It is out of date if the handler has changed since.
    pub(super) at: Duration,
    pub(super) vitals: Vitals,
    pub(super) core: Option<CoreId>,
    /// Set if descendants were measured: when they may next be.
    pub(super) tree_due: Option<Duration>,
}

pub(super) struct Sampler {
    inbox: Arc<Inbox>,
    /// The thread starts with the first request, and ends when this is dropped.
    requests: Option<Sender<Request>>,
}

impl Sampler {
    pub(super) fn new(inbox: &Arc<Inbox>) -> Self {
        Self { inbox: Arc::clone(inbox), requests: None }
    }

    /// The engine gets a [`Reading`] later.
    pub(super) fn ask(
        &mut self,
        handler: HandlerId,
        entry: &mut HandlerEntry,
        now: Duration,
        with_core: bool,
    ) {
        if self.requests.is_none() {
            self.requests = start(Arc::clone(&self.inbox));
        }
        let with_descendants = now >= entry.tree_due && !entry.is_sampled;
        let request = Request { handler, pid: entry.handler.pid(), with_descendants, with_core };
        entry.is_sampled = self.requests.as_ref().is_some_and(|it| it.send(request).is_ok());
    }
}

fn start(inbox: Arc<Inbox>) -> Option<Sender<Request>> {
    let (sender, requests) = mpsc::channel();
    let serve = move || {
        for reading in requests.into_iter().map(read) {
            inbox.run(move |engine| engine.scheduler.apply(&reading));
        }
    };
    let started = std::thread::Builder::new().name("sampler".into()).spawn(serve);
    started.inspect_err(|error| tracing::warn!("cannot start a thread: {error}")).ok()?;
    Some(sender)
}

fn read(Request { handler, pid, with_descendants, with_core }: Request) -> Reading {
    let at = clock::monotonic();
    let vitals = if with_descendants { procfs::vitals(pid) } else { procfs::own_vitals(pid) };
    let tree_due = with_descendants.then(|| at + (clock::monotonic() - at) * TREE_PATIENCE);
    Reading { handler, at, vitals, core: with_core.then(|| procfs::core(pid)).flatten(), tree_due }
}
