//! One handler process: its calls, and where its time goes.

mod detached;
pub(super) mod leftovers;
mod output_splitter;
mod reply;
mod steering;
mod stopwatch;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use faas_sandbox::output::{Log, STREAMS};
use faas_sandbox::{CellProcess, Exit, Import, LaunchError, Template};
use faas_speculation::Turn;
use faas_types::action::Limits;
use faas_types::activation::{Outcome, Status, Times};
use faas_types::clock;
use manx_types::CoreId;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use self::detached::DetachedCalls;
use self::leftovers::Leftovers;
use self::output_splitter::OutputSplitter;
use self::steering::Steering;
use self::stopwatch::Stopwatch;
use super::callers::HandlerNumber;
use super::effect_filter::{EffectFilter, FilterContext};
use super::job::{CANCELLED, Job};
use super::policy::{CallId, Sample};
use super::ring::{Ring, Sleep};
use super::setup::Setup;

/// Why the server ends a call.
#[derive(Debug)]
pub(super) struct Failure {
    pub(super) status: Status,
    pub(super) message: String,
    pub(super) timed_out: bool,
}

impl Failure {
    pub(super) fn of_action(message: String) -> Self {
        Self { status: Status::DeveloperError, message, timed_out: false }
    }

    pub(super) fn cancelled() -> Self {
        Self { status: Status::InternalError, message: CANCELLED.into(), timed_out: false }
    }

    fn outcome(&self) -> Outcome {
        Outcome { timed_out: self.timed_out, ..Outcome::error(self.status, &self.message) }
    }
}

/// A call that has left a handler's ring.
pub(super) enum Finished {
    Call(Box<Job>, Outcome, Sample),
    /// It goes on in the handler's event loop.
    Detached(CallId, Sample),
}

#[derive(Debug)]
pub(super) struct Handler {
    process: CellProcess,
    ring: Ring,
    /// The eventfd that the handler writes to. It is edge-triggered, so its counter is never read.
    bell: AsyncFd<OwnedFd>,
    output_splitter: OutputSplitter,
    /// That of the call in progress.
    log: Log,
    pub(super) limits: Limits,
    pub(super) number: HandlerNumber,
    pub(super) is_single_use: bool,
    import: Option<Import>,
    ready_at: Duration,
    /// The call in progress, then those queued behind it.
    jobs: VecDeque<Box<Job>>,
    /// When the call in progress reached the front of the queue.
    front_since: Duration,
    held: Stopwatch,
    is_stopped: bool,
    has_asked: bool,
    /// Whether the handler was asleep when its newest call was posted.
    was_asleep: bool,
    /// Time in waits that the handler did not announce.
    found_asleep: Stopwatch,
    pub(super) steering: Steering,
    /// Set if it may have several calls in progress.
    pub(super) detached: Option<DetachedCalls>,
    filter: Option<EffectFilter>,
    /// `None` for a single-use handler.
    leftovers: Option<Leftovers>,
}

impl Handler {
    pub(super) async fn start(
        template: &Template,
        setup: Setup,
        filters: Option<Arc<FilterContext>>,
    ) -> Result<Self, LaunchError> {
        let Setup { limits, spin_us, number, api_address, is_single_use, is_concurrent } = setup;
        let (process, output, import) = template.instantiate().await?;
        let (ring, memory) = Ring::create(spin_us)?;
        if let Some(SocketAddr::V4(api)) = api_address {
            ring.set_addresses(api, number.address());
        }
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(std::io::Error::from)?;
        let bell = faas_io::readiness::watch(OwnedFd::from(bell), Interest::READABLE)?;
        filters.iter().for_each(|filters| ring.ask_for_filter(filters.watches_reads()));
        let (detached, socket) =
            is_concurrent.then(|| DetachedCalls::new(limits)).transpose()?.unzip();
        let fds = [memory.as_fd(), bell.as_fd()];
        process.serve(fds, &output, socket, number.0, is_single_use).await?;
        let filter = match filters {
            Some(filters) => {
                Some(EffectFilter::attach(filters, setup, &process, &ring, &bell, &output).await?)
            }
            None => None,
        };
        Ok(Self {
            leftovers: (!is_single_use).then(|| Leftovers::new(process.files())),
            steering: Steering::new(process.pid()),
            detached,
            process,
            ring,
            bell,
            filter,
            output_splitter: OutputSplitter::new(output),
            log: Log::new(limits.log_bytes()),
            limits,
            import,
            number,
            is_single_use,
            ready_at: clock::monotonic(),
            jobs: VecDeque::new(),
            front_since: Duration::ZERO,
            held: Stopwatch::default(),
            is_stopped: false,
            has_asked: false,
            was_asleep: true,
            found_asleep: Stopwatch::default(),
        })
    }

    pub(super) fn start_filter(&mut self, notify: impl Fn() + Send + Sync + 'static) {
        if let Some(filter) = &mut self.filter {
            filter.start(notify);
        }
    }

    pub(super) fn turn(&self) -> Option<Arc<Turn>> {
        self.filter.as_ref()?.stage.turn()
    }

    /// Whether the call that has just ended must be its last.
    pub(super) fn is_spent(&self, status: Status) -> bool {
        self.filter.as_ref().is_some_and(|it| !self.is_single_use && it.stage.is_spent(status))
    }

    pub(super) fn take_import(&mut self) -> Option<Import> {
        self.import.take()
    }

    pub(super) fn pid(&self) -> Pid {
        self.process.pid()
    }

    pub(super) fn front(&self) -> Option<&Job> {
        self.jobs.front().map(Box::as_ref)
    }

    pub(super) fn front_mut(&mut self) -> Option<&mut Job> {
        self.jobs.front_mut().map(Box::as_mut)
    }

    /// Unlike [`Self::front`], this skips calls that have finished and are not yet collected.
    pub(super) fn in_progress(&self) -> Option<&Job> {
        let detaching = self.detached.as_ref().and_then(|it| it.outermost().or(self.front()));
        detaching.or_else(|| self.jobs.get(self.ring.finished()).map(Box::as_ref))
    }

    /// Whether what its calls left behind could explain its latest failures.
    pub(super) fn is_contaminated(&mut self, now: Duration) -> bool {
        self.leftovers.as_mut().is_some_and(|it| it.are_suspect(self.process.pid(), now))
    }

    pub(super) fn has_changed_files(&self) -> bool {
        self.leftovers.as_ref().is_some_and(Leftovers::have_files_changed)
    }

    pub(super) fn memory_kill(&self, exit: Exit) -> Option<String> {
        self.process.memory_kill(exit)
    }

    pub(super) fn post(
        &mut self,
        job: Box<Job>,
        now: Duration,
        epoch_ms: u64,
        brief_stretches: u32,
    ) {
        if self.jobs.is_empty() {
            self.front_since = now;
        }
        self.filter.iter().for_each(|it| it.stage.set(job.call.context.turn.clone()));
        self.ring.post(
            job.call.id,
            [&job.call.payload, &job.call.variables],
            epoch_ms + u64::from(self.limits.timeout_ms),
            brief_stretches,
        );
        self.jobs.push_back(job);
    }

    pub(super) fn wake(&mut self) {
        let sleep = self.ring.wake();
        self.detached.iter().filter(|_| sleep == Sleep::InEventLoop).for_each(DetachedCalls::wake);
        self.was_asleep = sleep != Sleep::Awake;
    }

    pub(super) fn took_lone_call_awake(&self) -> bool {
        self.jobs.len() == 1 && !self.was_asleep
    }

    /// Follow this with [`Self::poll_bell`].
    pub(super) fn spin_for_reply(&self, until: Duration) {
        self.ring.disarm_bell();
        while self.ring.finished() == 0 && clock::monotonic() < until {
            std::hint::spin_loop();
        }
    }

    /// Takes back the newest call, unless it has begun or only `keep` are left.
    pub(super) fn recall(&mut self, keep: usize) -> Option<Box<Job>> {
        (self.jobs.len() > keep && self.ring.recall()).then(|| self.jobs.pop_back())?
    }

    pub(super) fn set_watched(&self, is_watched: bool) {
        self.ring.set_watched(is_watched);
    }

    /// Stops the process, wherever it is.
    pub(super) fn hold(&mut self, now: Duration) {
        self.held.set(true, now);
        self.is_stopped = true;
        self.process.signal(Signal::SIGSTOP);
    }

    /// True once for each time that the call wakes and stops itself to ask for a core.
    pub(super) fn take_request(&mut self, now: Duration) -> bool {
        let is_new = !self.has_asked && !self.jobs.is_empty() && self.ring.is_asking();
        if is_new {
            self.has_asked = true;
            self.held.set(true, now);
            self.found_asleep.set(false, now);
        }
        is_new
    }

    pub(super) fn release(&mut self, now: Duration) {
        self.held.set(false, now);
        if std::mem::take(&mut self.has_asked) {
            self.ring.grant();
        }
        if std::mem::take(&mut self.is_stopped) {
            self.process.signal(Signal::SIGCONT);
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.held.is_on()
    }

    /// For how long the call in progress has been held in all.
    pub(super) fn time_held(&self, now: Duration) -> Duration {
        self.held.read(now)
    }

    pub(super) fn is_blocked(&self) -> bool {
        !self.jobs.is_empty() && (self.ring.is_blocked() || self.found_asleep.is_on())
    }

    pub(super) fn blocks(&self) -> u32 {
        self.ring.blocks()
    }

    pub(super) fn take_core(&mut self) -> Option<CoreId> {
        let core = self.front().and_then(|_| self.ring.take_core());
        self.steering.waiting_on = core.or(self.steering.waiting_on).filter(|_| self.has_asked);
        core
    }

    /// Where the oldest finished call last ran.
    pub(super) fn take_finished_core(&self) -> Option<CoreId> {
        (self.ring.finished() > 0).then(|| self.ring.take_core())?
    }

    /// Notes whether /proc shows the process asleep. That counts only for an unannounced wait.
    pub(super) fn set_asleep(&mut self, is_asleep: bool, now: Duration) {
        self.found_asleep.set(is_asleep && self.is_unexplained(), now);
    }

    /// True if the handler has a call and the server knows of no reason for it to be asleep.
    pub(super) fn is_unexplained(&self) -> bool {
        !(self.jobs.is_empty() || self.is_held() || self.ring.is_blocked())
    }

    /// How long the call in progress has had, not counting time held for other calls.
    pub(super) fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(self.front_since).saturating_sub(self.held.read(now))
    }

    /// Registers for the next reply, block or wake. Follow this, and [`Self::poll_process`], with
    /// [`Self::take_finished`] until that returns nothing.
    pub(super) fn poll_bell(&self, context: &mut Context<'_>) {
        while let Poll::Ready(Ok(mut guard)) = self.bell.poll_read_ready(context) {
            guard.clear_ready();
        }
        self.ring.arm_bell();
    }

    /// Registers for output and for the process's end, and reads a chunk of output if there is any.
    pub(super) fn poll_process(&mut self, context: &mut Context<'_>) -> Option<Exit> {
        let exit = self.process.poll_exit(context);
        self.output_splitter.poll(&mut self.ring, context);
        self.detached.iter_mut().for_each(|detached| detached.poll(context));
        match exit {
            Poll::Ready(exit) => Some(exit),
            Poll::Pending => None,
        }
    }

    pub(super) fn take_finished(&mut self, now: Duration, epoch_ms: u64) -> Option<Finished> {
        let Some(reply) = self.ring.take_reply() else {
            // No reply has appeared since these bytes were read, so they are the current call's.
            self.assign_output(self.output_splitter.read_so_far());
            return None;
        };
        self.assign_output(reply.log_end);
        let is_detached = reply.status == reply::DETACHED && self.detached.is_some();
        let (status, result) = match is_detached {
            true => (Status::Success, faas_types::json::EMPTY),
            false => reply::judge(reply.status, reply.body),
        };
        // The reply may be newer than `now`.
        let latest = if reply.finished > now { clock::monotonic() } else { now };
        let finished = reply.finished.min(latest);
        let outcome = Outcome::at(epoch_ms + clock::millis(latest - now), status, result);
        let (job, outcome) = self.conclude(outcome, reply.started, finished, reply.blocked)?;
        let Times { running, blocked, .. } = outcome.times;
        let (call, sample) = (job.key, Sample { running, blocked, stretches: reply.stretches });
        if let Some(detached) = self.detached.as_mut().filter(|_| is_detached) {
            detached.add(job, outcome, finished);
            return Some(Finished::Detached(call, sample));
        }
        self.leftovers.iter_mut().for_each(|it| it.note(reply::ending(reply.status, status)));
        Some(Finished::Call(job, outcome, sample))
    }

    /// Kills the process, and fails the calls that it has.
    pub(super) fn abort(
        mut self,
        failure: &Failure,
        now: Duration,
        epoch_ms: u64,
    ) -> Vec<(Box<Job>, Outcome)> {
        self.process.signal(Signal::SIGKILL);
        self.assign_output([u64::MAX; STREAMS]);
        let blocked = self.ring.blocked_so_far(now);
        let next = || self.conclude(failure.outcome(), self.front_since, now, blocked);
        let mut ended = Vec::from_iter(std::iter::from_fn(next));
        ended.extend(self.detached.into_iter().flat_map(|it| it.abort(failure, now, epoch_ms)));
        ended
    }

    /// The times are the handler's claims, and are bounded by what the server saw.
    fn conclude(
        &mut self,
        mut outcome: Outcome,
        started: Duration,
        finished: Duration,
        blocked: Duration,
    ) -> Option<(Box<Job>, Outcome)> {
        let job = self.jobs.pop_front()?;
        let started = started.min(finished).max(self.front_since);
        let finished = finished.max(started);
        let elapsed = finished - started;
        self.front_since = finished;
        self.found_asleep.set(false, finished);
        let held = self.held.lap(finished).min(elapsed);
        let blocked = blocked.saturating_add(self.found_asleep.lap(finished)).min(elapsed - held);
        let queued = started.saturating_sub(job.submitted) + held;
        outcome.times = Times { queued, running: elapsed - held - blocked, blocked };
        outcome.duration = elapsed;
        outcome.logs = self.log.finish();
        if let Some(import) = self.import.take() {
            outcome.logs.splice(..0, import.logs);
            // Only a call that arrived before the handler was ready has waited for the import.
            if job.submitted < self.ready_at {
                outcome.init = Some(import.duration);
                outcome.duration += import.duration;
                outcome.times.queued = queued.saturating_sub(import.duration);
            }
        }
        outcome.start_epoch_ms =
            outcome.start_epoch_ms.saturating_sub(clock::millis(outcome.duration));
        Some((job, outcome))
    }

    fn assign_output(&mut self, ends: [u64; STREAMS]) {
        let log = match self.detached.as_mut().and_then(DetachedCalls::oldest_log) {
            None => Some(&mut self.log).filter(|_| !self.jobs.is_empty()),
            log => log,
        };
        self.output_splitter.assign(&mut self.ring, ends, log);
    }
}
