//! Puts the pacer in front of the policy, for calls that have a deadline and slack before it.
//!
//! The policy hears of such a call only once the pacer gives it a core, and takes one that the
//! pacer holds for blocked. Every other call goes straight to the policy, and runs at full speed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use faas_sandbox::procfs;
use manx_policy::pacing::{Boosts, JobId, Pace, Pacer, Step};
use manx_protocol::cores::PowerInfo;
use manx_types::{CoreId, CoreSet};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::policy::{CallId, HandlerId, MAX_DELAY};
use crate::power::Profiles;

/// The cores go back to their governors when no call has had a deadline for this long.
const DISUSE: Duration = Duration::from_secs(60);
/// While an unpaced call waits for an import or a core, all cores run at full speed for this long.
const WAITING_HURRY: Duration = Duration::from_millis(10);
/// When brief calls with no deadline use this share of one core, all cores run at full speed.
const BRIEF_LOAD: f64 = 0.01;
/// The kernel may move a handler just after it is steered, so its core is checked this much later.
const SECOND_LOOK: Duration = Duration::from_millis(1);
pub(super) const BRIEF_HURRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The pacer holds the call, and the policy does not know of it.
    Gated,
    /// The call is in the policy's queue.
    Released,
    Posted(HandlerId),
}

pub(super) struct Pacing {
    pub(super) profiles: Arc<Profiles>,
    pub(super) power_info: PowerInfo,
    /// Set while this server is deciding its cores' frequencies.
    pub(super) pacer: Option<Pacer>,
    pub(super) last_wanted: Duration,
    /// The running time of brief calls with no deadline, since the last renewal.
    pub(super) brief_running: Duration,
    pub(super) boosts: Boosts,
    renewed_at: Duration,
    calls: FxHashMap<CallId, Stage>,
    /// When to check each steered handler's core, soonest first.
    looks: VecDeque<(Duration, HandlerId)>,
    steps: Vec<Step>,
}

impl Pacing {
    pub(super) fn new(profiles: Arc<Profiles>) -> Self {
        Self {
            profiles,
            power_info: PowerInfo::default(),
            pacer: None,
            last_wanted: Duration::ZERO,
            brief_running: Duration::ZERO,
            boosts: Boosts::default(),
            renewed_at: Duration::ZERO,
            calls: FxHashMap::default(),
            looks: VecDeque::new(),
            steps: Vec::new(),
        }
    }

    /// When the passing of time could next change the pacer's plan.
    pub(super) fn next_review(&self) -> Option<Duration> {
        let review = self.pacer.as_ref()?.next_review();
        Some(self.looks.front().map_or(review, |&(at, _)| at.min(review)))
    }

    pub(super) fn steered(&mut self, handler: HandlerId, now: Duration) {
        self.looks.extend(self.pacer.is_some().then_some((now + SECOND_LOOK, handler)));
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// The pacer, if it has this call.
    pub(super) fn of(&mut self, call: CallId) -> Option<(&mut Pacer, JobId)> {
        let is_paced = self.has_calls() && self.calls.contains_key(&call);
        self.pacer.as_mut().filter(|_| is_paced).map(|pacer| (pacer, JobId(call.0)))
    }

    pub(super) fn gate(&mut self, call: CallId) {
        self.calls.insert(call, Stage::Gated);
    }

    pub(super) fn posted(&mut self, call: CallId, handler: HandlerId) {
        if let Some((pacer, job)) = self.of(call) {
            pacer.began(job);
            self.calls.insert(call, Stage::Posted(handler));
        }
    }

    pub(super) fn returned(&mut self, call: CallId) {
        self.calls.entry(call).and_modify(|stage| *stage = Stage::Released);
    }

    /// Forgets a call that has been answered. Returns its pace, if it was paced.
    pub(super) fn end(&mut self, call: CallId) -> Option<Pace> {
        let (pacer, job) = self.of(call)?;
        let pace = pacer.finished(job);
        self.calls.remove(&call);
        pace
    }
}

impl Engine {
    pub(super) fn seen_on(&mut self, id: HandlerId, core: CoreId) {
        self.policy.seen_on(id, core);
        let front = || self.handlers.get(&id)?.handler.front();
        let call = self.pacing.has_calls().then(front).flatten().map(|job| job.key);
        if let Some((pacer, job)) = call.and_then(|call| self.pacing.of(call)) {
            pacer.seen_on(job, core);
        }
    }

    /// Finds a handler's core. Handlers are not pinned, so the frequency has to follow the call.
    pub(super) fn locate(&mut self, id: HandlerId) {
        let entry = self.handlers.get(&id).filter(|_| self.pacing.pacer.is_some());
        let entry = entry.filter(|it| it.handler.is_unexplained());
        if let Some(core) = entry.and_then(|entry| procfs::core(entry.handler.pid())) {
            self.seen_on(id, core);
        }
    }

    /// Tells the pacer which cores have unpaced calls. True if that has changed.
    pub(super) fn report_ordinary_calls(&mut self) -> bool {
        let Pacing { pacer: Some(pacer), calls, .. } = &mut self.pacing else { return false };
        let is_ordinary = |(id, _): &(HandlerId, CoreId)| {
            let front = self.handlers.get(id).and_then(|entry| entry.handler.front());
            front.is_some_and(|job| !calls.contains_key(&job.key))
        };
        let taken: CoreSet =
            self.policy.occupants().filter(is_ordinary).map(|(_, core)| core).collect();
        pacer.set_taken(taken)
    }

    /// Carries out the pacer's plan, as far as that is not the policy's to do.
    pub(super) fn pace(&mut self) {
        while let Some(&(_, id)) = self.pacing.looks.front().filter(|&&(at, _)| at <= self.now) {
            self.pacing.looks.pop_front();
            self.locate(id);
        }
        self.report_ordinary_calls();
        let Some(pacer) = &mut self.pacing.pacer else { return };
        let mut steps = std::mem::take(&mut self.pacing.steps);
        pacer.plan(&mut steps);
        for step in steps.drain(..) {
            match step {
                Step::Run { job, core } => self.run_paced(CallId(job.0), core),
                Step::Hold { job } => self.hold_paced(CallId(job.0)),
                Step::Dismiss { job } => self.dismiss(CallId(job.0)),
            }
        }
        self.pacing.steps = steps;
    }

    /// The handler that is running this call. A call that is queued behind another has none.
    fn handler_running(&self, call: CallId) -> Option<HandlerId> {
        let &Stage::Posted(id) = self.pacing.calls.get(&call)? else { return None };
        (self.handlers.get(&id)?.handler.front()?.key == call).then_some(id)
    }

    fn release(&mut self, call: CallId) {
        let job = self.waiting.remove(&call).expect("a gated call is waiting");
        let pool = self.pool_for(&job.call);
        self.enqueue(pool, job);
    }

    fn run_paced(&mut self, call: CallId, core: CoreId) {
        if self.pacing.calls.get(&call) == Some(&Stage::Gated) {
            self.pacing.calls.insert(call, Stage::Released);
            return self.release(call);
        }
        let Some(id) = self.handler_running(call) else { return };
        let handler = &mut self.handlers.get_mut(&id).expect("it was just found").handler;
        if handler.is_held() {
            return self.policy.asked(id, handler.blocks());
        }
        handler.pin(core);
        if !self.config.dispatch.pin_handlers {
            handler.unpin(&self.cores);
        }
        self.policy.seen_on(id, core);
    }

    fn hold_paced(&mut self, call: CallId) {
        if let Some(id) = self.handler_running(call) {
            self.handlers.get_mut(&id).expect("it was just found").handler.hold(self.now);
            self.policy.blocked(id);
        } else if self.pacing.calls.get(&call) == Some(&Stage::Released) {
            self.pacing.calls.insert(call, Stage::Gated);
            let pool = self.pools.of(&self.waiting[&call].call.action);
            self.policy.withdraw(pool.expect("it has a call waiting"), |other| other == call);
        }
    }

    /// Takes a call from the pacer, so that it runs at full speed like any other.
    fn dismiss(&mut self, call: CallId) {
        let (handler, stage) = (self.handler_running(call), self.pacing.calls.get(&call).copied());
        self.pacing.end(call);
        if stage == Some(Stage::Gated) {
            self.release(call);
        } else if let Some(id) = handler {
            let handler = &mut self.handlers.get_mut(&id).expect("it was just found").handler;
            // The call has run at several speeds for unknown times, so nothing can be learnt from
            // it.
            handler.front_mut().into_iter().for_each(|job| job.is_sampled = false);
            if handler.is_held() {
                self.policy.asked(id, handler.blocks());
            }
        }
    }

    fn dismiss_where(&mut self, is_due: impl Fn(&Self, CallId, Stage) -> bool) -> bool {
        let due = self.pacing.calls.iter().filter(|&(&call, &stage)| is_due(self, call, stage));
        let mut due = Vec::from_iter(due.map(|(&call, _)| call));
        due.sort_unstable();
        due.iter().for_each(|&call| self.dismiss(call));
        !due.is_empty()
    }

    /// Passes expired and cancelled calls to the policy's queue, where the engine refuses them.
    pub(super) fn dismiss_expired(&mut self) {
        self.dismiss_where(|engine, call, stage| {
            let context = || &engine.waiting[&call].call.context;
            stage == Stage::Gated && (context().is_cancelled() || engine.now >= context().deadline)
        });
    }

    /// Ends long holds. A started call may own a lock, however much slack it has.
    pub(super) fn dismiss_overheld(&mut self) {
        self.dismiss_where(|engine, call, _| {
            let handler = engine.handler_running(call).map(|id| &engine.handlers[&id].handler);
            handler.is_some_and(|it| it.is_held() && it.time_held(engine.now) >= MAX_DELAY)
        });
    }

    /// Dismisses calls that have a core but no handler: the call that they displaced may have it.
    /// True if there were any.
    pub(super) fn dismiss_stuck(&mut self) -> bool {
        let is_starting = |engine: &Self, call| {
            let pool = engine.pools.of(&engine.waiting[&call].call.action);
            pool.is_some_and(|pool| engine.policy.counts(pool).starting > 0)
        };
        self.pacing.has_calls()
            && !self.waiting.is_empty()
            && self.dismiss_where(|engine, call, stage| {
                stage == Stage::Released && !is_starting(engine, call)
            })
    }

    /// The core for a handler that the policy would run on `core`. The pacer may choose another.
    pub(super) fn paced_core(
        &mut self,
        id: HandlerId,
        call: Option<CallId>,
        core: CoreId,
    ) -> CoreId {
        if !self.pacing.has_calls() {
            return core;
        }
        let call = call.or_else(|| Some(self.handlers.get(&id)?.handler.front()?.key));
        let paced = call.and_then(|call| self.pacing.of(call));
        let placement = paced.and_then(|(pacer, job)| pacer.prefer(job, core)).unwrap_or(core);
        if placement != core {
            self.policy.seen_on(id, placement);
        }
        placement
    }

    /// Speeds the cores up if unpaced calls still wait after a plan. True if the pacer must replan.
    pub(super) fn hurry_for_waiting(&mut self) -> bool {
        let Pacing { pacer: Some(pacer), calls, .. } = &mut self.pacing else { return false };
        let is_unposted = |stage: &&Stage| !matches!(stage, Stage::Posted(_));
        !self.waiting.is_empty()
            && self.waiting.len() > calls.values().filter(is_unposted).count()
            && pacer.force_top(WAITING_HURRY)
    }

    pub(super) fn set_frequencies(&mut self) {
        if let Some(settings) = self.pacing.pacer.as_mut().and_then(Pacer::take_settings) {
            self.services.allocator.pace(settings);
        }
    }

    /// Takes the agent's latest offer. `have_changed` says whether the node's cores have changed.
    pub(super) fn renew_pacing(&mut self, have_changed: bool) {
        let (power_info, pacing) = (self.services.allocator.power_info(), &mut self.pacing);
        let [old, new] =
            [&pacing.power_info, &power_info].map(|it| it.frequencies.as_ref().map(Arc::as_ptr));
        pacing.power_info = power_info;
        let span = self.now - std::mem::replace(&mut pacing.renewed_at, self.now);
        let brief_load = std::mem::take(&mut pacing.brief_running).div_duration_f64(span);
        let is_disused = !pacing.has_calls() && self.now >= pacing.last_wanted + DISUSE;
        let Some(pacer) = &mut pacing.pacer else { return };
        pacing.boosts += pacer.take_boosts();
        if have_changed || old != new || is_disused {
            self.dismiss_where(|_, _, _| true);
            self.pacing.pacer = None;
            self.services.allocator.pace(Vec::new());
        } else if brief_load > BRIEF_LOAD {
            pacer.force_top(BRIEF_HURRY);
        }
    }
}
