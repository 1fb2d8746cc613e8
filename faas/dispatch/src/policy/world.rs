//! A simulated node that obeys the policy, for its tests. It refuses what handlers could not do.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::fairness::SLICE;
use super::*;

pub(super) const STEP: Duration = Duration::from_micros(100);
pub(super) const SPAWN_STEPS: u32 = 10;
const SHARE_STEPS: u32 = 2000;
const CALLER: [u32; 3] = [1, 1, 1];
pub(super) const SINGLE_USE_POOL: u64 = 4;

/// Steps of running and of being blocked, in turn. It starts and ends with running.
pub(super) type Script = Vec<u32>;

/// For each level of nested calls, their pool and how many each caller makes.
pub(super) type Tree = Vec<(u64, usize)>;

#[derive(Debug)]
struct Progress {
    script: Script,
    phase: usize,
    spent: u32,
    ticket: Ticket,
    /// It makes these calls when it first blocks, and stays blocked until they have ended.
    below: Tree,
    awaited: Vec<CallId>,
}

#[derive(Debug, Default)]
struct Process {
    calls: VecDeque<CallId>,
    may_run: bool,
    calls_ended: usize,
}

pub(super) struct World {
    pub(super) policy: Policy,
    pub(super) step: u32,
    /// The step at which each call ended.
    pub(super) ended: BTreeMap<CallId, u32>,
    pub(super) most_handlers: usize,
    calls: BTreeMap<CallId, Progress>,
    processes: BTreeMap<HandlerId, Process>,
    spawns: VecDeque<(u32, PoolId)>,
    last_id: u64,
    deepest: usize,
    max_handlers: usize,
}

pub(super) fn settings() -> Settings {
    Settings {
        shard: 0,
        max_handlers_per_pool: 1000,
        handler_idle: Duration::from_secs(1),
        reserve_cores: None,
        handler_depth: 8,
    }
}

pub(super) fn core_ids(count: usize) -> CoreSet {
    (0..count).map(CoreId).collect()
}

/// The policy of a node's only shard.
pub(super) fn lone_policy(cores: usize, settings: Settings, max_handlers: usize) -> Policy {
    let mut policy = Policy::new(settings, HandlerLimit::new(max_handlers).into(), core_ids(cores));
    policy.set_cores(core_ids(cores), core_ids(cores));
    policy
}

impl World {
    pub(super) fn new(cores: usize, settings: Settings) -> Self {
        Self::limited(cores, settings, 1000)
    }

    pub(super) fn limited(cores: usize, settings: Settings, max_handlers: usize) -> Self {
        Self {
            policy: lone_policy(cores, settings, max_handlers),
            max_handlers,
            step: 0,
            ended: BTreeMap::new(),
            most_handlers: 0,
            calls: BTreeMap::new(),
            processes: BTreeMap::new(),
            spawns: VecDeque::new(),
            last_id: 0,
            deepest: 0,
        }
    }

    pub(super) fn submit(&mut self, pool: u64, script: &[u32]) -> CallId {
        self.submit_due(pool, script, STEP * self.step)
    }

    pub(super) fn submit_due(&mut self, pool: u64, script: &[u32], deadline: Duration) -> CallId {
        self.enter(pool, script, 0, deadline, &[])
    }

    pub(super) fn submit_tree(&mut self, pool: u64, below: &[(u64, usize)]) -> CallId {
        self.enter(pool, &CALLER, 0, STEP * self.step, below)
    }

    fn enter(
        &mut self,
        pool: u64,
        script: &[u32],
        depth: u16,
        deadline: Duration,
        below: &[(u64, usize)],
    ) -> CallId {
        self.last_id += 1;
        let ticket = Ticket { depth: Reverse(depth), deadline, call: CallId(self.last_id) };
        let (script, below) = (script.to_vec(), below.to_vec());
        let progress = Progress { script, phase: 0, spent: 0, ticket, below, awaited: Vec::new() };
        self.calls.insert(ticket.call, progress);
        self.deepest = self.deepest.max(depth.into());
        if pool == SINGLE_USE_POOL && !self.policy.roster.pools.contains_key(&PoolId(pool)) {
            let rules = PoolRules { is_single_use: true, is_exclusive: true, ..Default::default() };
            self.policy.open(PoolId(pool), rules);
        }
        self.policy.submit(PoolId(pool), ticket);
        ticket.call
    }

    fn call_below(&mut self, caller: CallId) {
        let progress = self.calls.get_mut(&caller).unwrap();
        let (tree, Ticket { depth, deadline, .. }) =
            (std::mem::take(&mut progress.below), progress.ticket);
        if let [(pool, width), below @ ..] = &tree[..] {
            let enter = |_| self.enter(*pool, &CALLER, depth.0 + 1, deadline, below);
            let made = (0..*width).map(enter).collect();
            self.calls.get_mut(&caller).unwrap().awaited = made;
        }
    }

    pub(super) fn counts(&self, pool: u64) -> PoolCounts {
        self.policy.counts(PoolId(pool))
    }

    fn pick(&self, choice: usize) -> Option<HandlerId> {
        self.processes.keys().nth(choice % self.processes.len().max(1)).copied()
    }

    /// Kills one of the handlers, failing its call in progress.
    pub(super) fn kill(&mut self, choice: usize) {
        let Some(id) = self.pick(choice) else { return };
        self.recall(id);
        for call in self.processes.remove(&id).unwrap().calls {
            self.end(call);
        }
        self.policy.gone(id);
    }

    pub(super) fn replace(&mut self, choice: usize) {
        if let Some(id) = self.pick(choice) {
            self.policy.replace(id);
            self.settle();
        }
    }

    pub(super) fn run(&mut self, steps: u32) {
        (0..steps).for_each(|_| self.advance());
    }

    pub(super) fn run_until_done(&mut self) {
        let limit = self.step + 100_000;
        while !self.calls.is_empty() {
            assert!(self.step < limit, "calls are stuck: {:#?}", self.policy);
            self.advance();
        }
    }

    fn advance(&mut self) {
        self.settle();
        self.check();
        self.step += 1;
        self.policy.set_time(STEP * self.step);
        for id in self.processes.keys().copied().collect::<Vec<_>>() {
            self.progress(id);
        }
        while self.spawns.front().is_some_and(|&(due, _)| due <= self.step) {
            self.last_id += 1;
            self.processes.insert(HandlerId(self.last_id), Process::default());
            self.policy.spawned(self.spawns.pop_front().unwrap().1, HandlerId(self.last_id));
        }
        if self.step % SHARE_STEPS == 0 {
            self.policy.set_shares();
            self.policy.shrink(false);
        }
        self.most_handlers = self.most_handlers.max(self.processes.len());
    }

    fn settle(&mut self) {
        for _ in 0..10 {
            let mut decisions = Vec::new();
            self.policy.plan(&mut decisions);
            if decisions.is_empty() {
                return;
            }
            for decision in &decisions {
                self.apply(*decision);
            }
            for decision in decisions {
                if let Decision::Recall { handler } = decision {
                    self.recall(handler);
                }
            }
        }
        panic!("the plan never settles: {:#?}", self.policy);
    }

    fn apply(&mut self, decision: Decision) {
        match decision {
            Decision::Post { handler, call } => {
                let calls = &mut self.processes.get_mut(&handler).unwrap().calls;
                calls.push_back(call);
                assert!(calls.len() <= self.policy.sizer.settings.handler_depth);
            }
            Decision::Run { handler, .. } | Decision::Hold { handler } => {
                self.processes.get_mut(&handler).unwrap().may_run =
                    matches!(decision, Decision::Run { .. });
            }
            Decision::Recall { .. } => {}
            Decision::Spawn { pool } => self.spawns.push_back((self.step + SPAWN_STEPS, pool)),
            Decision::Retire { handler } => {
                assert!(self.processes.remove(&handler).unwrap().calls.is_empty())
            }
        }
    }

    fn recall(&mut self, id: HandlerId) {
        while self.processes.get(&id).is_some_and(|process| process.calls.len() > 1) {
            self.processes.get_mut(&id).unwrap().calls.pop_back();
            self.policy.returned(id);
        }
    }

    fn progress(&mut self, id: HandlerId) {
        let process = self.processes.get_mut(&id).unwrap();
        let Some(&call) = process.calls.front() else { return };
        let progress = self.calls.get_mut(&call).unwrap();
        let was_blocked = progress.phase % 2 == 1;
        if let (State::Running(core), 0) = (self.policy.roster.handlers[&id].state, progress.spent)
        {
            self.policy.seen_on(id, core);
        }
        progress.spent += u32::from(was_blocked || process.may_run);
        progress.awaited.retain(|call| !self.ended.contains_key(call));
        if progress.spent < progress.script[progress.phase] || !progress.awaited.is_empty() {
            return;
        }
        (progress.phase, progress.spent) = (progress.phase + 1, 0);
        let blocks = u32::try_from(progress.phase / 2).unwrap();
        if progress.phase == progress.script.len() {
            process.calls.pop_front();
            process.calls_ended += 1;
            let is_single_use = self.policy.roster.handlers[&id].pool == PoolId(SINGLE_USE_POOL);
            assert!(!is_single_use || process.calls_ended == 1, "a single-use handler was reused");
            self.policy.finished(id, sample(&progress.script));
            self.end(call);
        } else if was_blocked {
            process.may_run = self.policy.brief_stretches(self.policy.roster.handlers[&id].pool)
                & (1 << blocks)
                != 0;
            if process.may_run {
                self.policy.woke(id, blocks)
            } else {
                self.policy.asked(id, blocks)
            }
        } else {
            self.policy.blocked(id);
            self.call_below(call);
        }
    }

    fn end(&mut self, call: CallId) {
        self.calls.remove(&call);
        assert!(self.ended.insert(call, self.step).is_none(), "{call:?} ended twice");
    }

    /// What must hold after every plan.
    fn check(&self) {
        let Policy { roster, backlog, sizer, .. } = &self.policy;
        let (cores, totals) = (roster.cores.len(), &roster.totals);
        let sum = |count: fn(&Pool) -> usize| roster.pools.values().map(count).sum::<usize>();
        // Each pool may have one more handler for each level of nesting.
        assert!(sum(Pool::size) <= self.max_handlers + roster.pools.len() * self.deepest);
        assert_eq!(sizer.limit.room(), self.max_handlers.saturating_sub(sum(Pool::size)));
        assert!(sum(|pool| pool.share.owned) <= cores);
        assert_eq!(totals.running, sum(|pool| pool.members.running));
        assert_eq!(totals.long, sum(|pool| pool.members.long.len()));
        assert_eq!(totals.idle, sum(|pool| pool.members.idle.len()));
        assert_eq!(backlog.pools, sum(|pool| pool.next_ticket().is_some().into()));
        assert_eq!(backlog.wanted_cores, sum(Pool::wanted_cores));
        for handler in roster.handlers.values().filter(|it| it.is_overdue(roster.now)) {
            let is_running = matches!(handler.state, State::Running(_));
            assert_eq!(handler.listing.long.is_some(), is_running, "overdue work is not long");
        }
        for pool in roster.pools.values() {
            let members = &pool.members;
            assert!(pool.size() <= sizer.settings.max_handlers_per_pool + self.deepest);
            assert!(totals.long <= cores || members.long.len() <= pool.entitled());
            if !members.held.is_empty() || !pool.waiting.is_empty() && !members.idle.is_empty() {
                assert!(members.running > 0, "a pool with ready work runs nothing");
                assert!(totals.running >= cores, "a core idles while work waits");
            }
            let oldest_held = members.held.iter().map(|(_, id)| roster.handlers[id].calls[0]).min();
            let latest_held = members.held.iter().map(|&(_, id)| roster.delay(id)).max();
            for &(_, id) in &members.long {
                let allowed = MAX_DELAY.max(roster.delay(id) + SLICE);
                assert!(latest_held.is_none_or(|delay| delay < allowed), "a late call is held");
                let is_older = oldest_held.is_none_or(|held| roster.handlers[&id].calls[0] < held);
                assert!(is_older || roster.is_catching_up(id));
            }
        }
    }
}

fn sample(script: &[u32]) -> Sample {
    let stretches = || script.iter().step_by(2);
    let long = stretches()
        .enumerate()
        .map(|(index, &steps)| u32::from(STEP * steps > BRIEF_STRETCH) << index);
    Sample {
        // A single step stands for anything brief.
        running: stretches().map(|&steps| if steps == 1 { STEP / 10 } else { STEP * steps }).sum(),
        blocked: STEP * script.iter().skip(1).step_by(2).sum::<u32>(),
        stretches: Stretches { blocks: u32::try_from(script.len() / 2).unwrap(), long: long.sum() },
    }
}
