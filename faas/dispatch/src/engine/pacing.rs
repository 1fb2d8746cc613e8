//! Puts the pacer in front of the policy, for calls that have a deadline and slack before it.
//!
//! The policy hears of such a call only once the pacer gives it a core, and takes one that the
//! pacer holds for blocked. Every other call goes straight to the policy, and runs at full speed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use manx_policy::pacing::{Boosts, JobId, Pace, Pacer, Step};
use manx_protocol::cores::PowerInfo;
use manx_types::{CoreId, CoreSet};
use rustc_hash::FxHashMap;

use super::shard::Shard;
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

    /// A steered handler whose core is due to be checked.
    pub(super) fn next_look(&mut self, now: Duration) -> Option<HandlerId> {
        self.looks.front().filter(|&&(at, _)| at <= now)?;
        self.looks.pop_front().map(|(_, handler)| handler)
    }

    pub(super) fn seen_on(&mut self, shard: &mut Shard, id: HandlerId, core: CoreId) {
        shard.policy.seen_on(id, core);
        let call = self.has_calls().then(|| shard.handlers.get(id)?.front()).flatten();
        if let Some((pacer, job)) = call.and_then(|job| self.of(job.key)) {
            pacer.seen_on(job, core);
        }
    }

    /// Tells the pacer which cores have unpaced calls. True if that has changed.
    fn report_ordinary_calls(&mut self, shard: &Shard) -> bool {
        let Self { pacer: Some(pacer), calls, .. } = self else { return false };
        let is_ordinary = |&(id, _): &(HandlerId, CoreId)| {
            let front = shard.handlers.get(id).and_then(|handler| handler.front());
            front.is_some_and(|job| !calls.contains_key(&job.key))
        };
        let taken: CoreSet =
            shard.policy.occupants().filter(is_ordinary).map(|(_, core)| core).collect();
        pacer.set_taken(taken)
    }

    /// Carries out the pacer's plan, as far as that is not the policy's to do.
    pub(super) fn pace(&mut self, shard: &mut Shard) {
        self.report_ordinary_calls(shard);
        let Some(pacer) = &mut self.pacer else { return };
        let mut steps = std::mem::take(&mut self.steps);
        pacer.plan(&mut steps);
        for step in steps.drain(..) {
            match step {
                Step::Run { job, core } => self.run(shard, CallId(job.0), core),
                Step::Hold { job } => self.hold(shard, CallId(job.0)),
                Step::Dismiss { job } => self.dismiss(shard, CallId(job.0)),
            }
        }
        self.steps = steps;
    }

    /// Tells the pacer what came of the policy's plan. True if the pacer must plan again.
    pub(super) fn follow_plan(&mut self, shard: &mut Shard) -> bool {
        self.pacer.is_some()
            && self.dismiss_stuck(shard)
                | self.report_ordinary_calls(shard)
                | self.hurry_for_waiting(shard)
    }

    /// The handler that is running this call. A call that is queued behind another has none.
    fn handler_running(&self, shard: &Shard, call: CallId) -> Option<HandlerId> {
        let &Stage::Posted(id) = self.calls.get(&call)? else { return None };
        (shard.handlers.get(id)?.front()?.key == call).then_some(id)
    }

    fn run(&mut self, shard: &mut Shard, call: CallId, core: CoreId) {
        if self.calls.get(&call) == Some(&Stage::Gated) {
            self.calls.insert(call, Stage::Released);
            return release(shard, call);
        }
        let Some(id) = self.handler_running(shard, call) else { return };
        let handler = &mut shard.handlers.entry(id).handler;
        if handler.is_held() {
            return shard.policy.asked(id, handler.blocks());
        }
        handler.steering.pin(core);
        if !shard.node.config.dispatch.pin_handlers {
            handler.steering.unpin(&shard.cores);
        }
        shard.policy.seen_on(id, core);
    }

    fn hold(&mut self, shard: &mut Shard, call: CallId) {
        if let Some(id) = self.handler_running(shard, call) {
            shard.handlers.entry(id).handler.hold(shard.now);
            shard.policy.blocked(id);
        } else if self.calls.get(&call) == Some(&Stage::Released) {
            self.calls.insert(call, Stage::Gated);
            let job = &shard.waiting[&call];
            shard.policy.withdraw(job.pool, job.ticket());
        }
    }

    /// Takes a call from the pacer, so that it runs at full speed like any other.
    fn dismiss(&mut self, shard: &mut Shard, call: CallId) {
        let (handler, stage) = (self.handler_running(shard, call), self.calls.get(&call).copied());
        self.end(call);
        if stage == Some(Stage::Gated) {
            release(shard, call);
        } else if let Some(id) = handler {
            let handler = &mut shard.handlers.entry(id).handler;
            // The call has run at several speeds for unknown times, so nothing can be learnt from
            // it.
            handler.front_mut().into_iter().for_each(|job| job.is_sampled = false);
            if handler.is_held() {
                shard.policy.asked(id, handler.blocks());
            }
        }
    }

    fn dismiss_where(
        &mut self,
        shard: &mut Shard,
        is_due: impl Fn(&Self, &Shard, CallId, Stage) -> bool,
    ) -> bool {
        let due = self.calls.iter().filter(|&(&call, &stage)| is_due(self, shard, call, stage));
        let mut due = Vec::from_iter(due.map(|(&call, _)| call));
        due.sort_unstable();
        due.iter().for_each(|&call| self.dismiss(shard, call));
        !due.is_empty()
    }

    /// Passes expired and cancelled calls to the policy's queue, where the engine refuses them.
    pub(super) fn dismiss_expired(&mut self, shard: &mut Shard) {
        self.dismiss_where(shard, |_, shard, call, stage| {
            let context = || &shard.waiting[&call].call.context;
            stage == Stage::Gated && (context().is_cancelled() || shard.now >= context().deadline)
        });
    }

    /// Ends long holds. A started call may own a lock, however much slack it has.
    pub(super) fn dismiss_overheld(&mut self, shard: &mut Shard) {
        self.dismiss_where(shard, |pacing, shard, call, _| {
            let handler = pacing.handler_running(shard, call).and_then(|id| shard.handlers.get(id));
            handler.is_some_and(|it| it.is_held() && it.time_held(shard.now) >= MAX_DELAY)
        });
    }

    /// Dismisses calls that have a core but no handler: the call that they displaced may have it.
    /// True if there were any.
    fn dismiss_stuck(&mut self, shard: &mut Shard) -> bool {
        !shard.waiting.is_empty()
            && self.dismiss_where(shard, |_, shard, call, stage| {
                stage == Stage::Released
                    && shard.policy.counts(shard.waiting[&call].pool).starting == 0
            })
    }

    /// The core for a handler that the policy would run on `core`. The pacer may choose another.
    pub(super) fn core_for(
        &mut self,
        shard: &mut Shard,
        id: HandlerId,
        call: Option<CallId>,
        core: CoreId,
    ) -> CoreId {
        if !self.has_calls() {
            return core;
        }
        let call = call.or_else(|| Some(shard.handlers.get(id)?.front()?.key));
        let paced = call.and_then(|call| self.of(call));
        let placement = paced.and_then(|(pacer, job)| pacer.prefer(job, core)).unwrap_or(core);
        if placement != core {
            shard.policy.seen_on(id, placement);
        }
        placement
    }

    /// Speeds the cores up if unpaced calls still wait after a plan. True if the pacer must replan.
    fn hurry_for_waiting(&mut self, shard: &Shard) -> bool {
        let Self { pacer: Some(pacer), calls, .. } = self else { return false };
        let is_unposted = |stage: &&Stage| !matches!(stage, Stage::Posted(_));
        !shard.waiting.is_empty()
            && shard.waiting.len() > calls.values().filter(is_unposted).count()
            && pacer.force_top(WAITING_HURRY)
    }

    pub(super) fn set_frequencies(&mut self, shard: &Shard) {
        if let Some(settings) = self.pacer.as_mut().and_then(Pacer::take_settings) {
            shard.node.services.allocator.pace(settings);
        }
    }

    /// Takes the agent's latest offer.
    pub(super) fn renew(&mut self, shard: &mut Shard) {
        let power_info = shard.node.services.allocator.power_info();
        shard.node.is_paced.store(power_info.frequencies.is_some(), Relaxed);
        let [old, new] =
            [&self.power_info, &power_info].map(|it| it.frequencies.as_ref().map(Arc::as_ptr));
        self.power_info = power_info;
        let span = shard.now - std::mem::replace(&mut self.renewed_at, shard.now);
        let brief_load = std::mem::take(&mut self.brief_running).div_duration_f64(span);
        let is_disused = !self.has_calls() && shard.now >= self.last_wanted + DISUSE;
        let Some(pacer) = &mut self.pacer else { return };
        self.boosts += pacer.take_boosts();
        if old != new || is_disused {
            self.stop(shard);
        } else if brief_load > BRIEF_LOAD {
            pacer.force_top(BRIEF_HURRY);
        }
    }

    /// Gives the cores back to their governors, until the next call that has a deadline.
    pub(super) fn stop(&mut self, shard: &mut Shard) {
        self.dismiss_where(shard, |_, _, _, _| true);
        if let Some(mut pacer) = self.pacer.take() {
            self.boosts += pacer.take_boosts();
            shard.node.services.allocator.pace(Vec::new());
        }
    }
}

/// Lets the policy know of a call that was gated. Its pool may have been unloaded meanwhile.
fn release(shard: &mut Shard, call: CallId) {
    let mut job = shard.waiting.remove(&call).expect("a gated call is waiting");
    job.pool = shard.pool_for(&job.call).0;
    shard.policy.submit(job.pool, job.ticket());
    shard.waiting.insert(call, job);
}
