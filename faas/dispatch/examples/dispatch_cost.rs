//! Times the policy on simulated cores, for `make bench`. Calls take a fixed time, and each that
//! ends is replaced by a new one.
//!
//! Usage: dispatch_cost CORES ACTIONS WAITING CALL_MICROSECONDS. It prints nanoseconds for a call.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use faas_dispatch::policy::{
    BRIEF_STRETCH, CallId, Decision, HandlerId, HandlerLimit, Policy, PoolId, Sample, Settings,
    Stretches, Ticket,
};
use manx_types::{CoreId, CoreSet};

const CALLS: u32 = 200_000;
const HOUSEKEEPING: Duration = Duration::from_millis(200);

struct Handler {
    pool: PoolId,
    core: CoreId,
    calls: usize,
    /// Set while its call is running.
    ends_at: Option<Duration>,
}

struct Node {
    policy: Policy,
    call_time: Duration,
    now: Duration,
    handlers: Vec<Handler>,
    /// Every call takes as long, so the order of their starts is that of their ends.
    ends: VecDeque<(Duration, HandlerId)>,
    last_call: u64,
    decisions: Vec<Decision>,
}

impl Node {
    fn handler(&mut self, id: HandlerId) -> &mut Handler {
        &mut self.handlers[usize::try_from(id.0).expect("it is an index")]
    }

    fn submit(&mut self, pool: PoolId) {
        self.last_call += 1;
        let call = CallId(self.last_call);
        self.policy.submit(pool, Ticket { depth: Reverse(0), deadline: self.now, call });
    }

    fn begin_call(&mut self, id: HandlerId) {
        let end = self.now + self.call_time;
        if self.handler(id).ends_at.is_none() {
            self.handler(id).ends_at = Some(end);
            self.ends.push_back((end, id));
        }
    }

    /// Handlers start at once, and a held call begins again.
    fn settle(&mut self) {
        let mut decisions = std::mem::take(&mut self.decisions);
        let mut has_spawned = true;
        while std::mem::take(&mut has_spawned) {
            self.policy.plan(&mut decisions);
            for decision in decisions.drain(..) {
                match decision {
                    Decision::Post { handler, .. } => self.handler(handler).calls += 1,
                    Decision::Run { handler, core, .. } => {
                        self.handler(handler).core = core;
                        self.begin_call(handler);
                    }
                    Decision::Hold { handler } => self.handler(handler).ends_at = None,
                    Decision::Spawn { pool } => {
                        self.policy.spawned(pool, HandlerId(self.handlers.len() as u64));
                        self.handlers.push(Handler {
                            pool,
                            core: CoreId(0),
                            calls: 0,
                            ends_at: None,
                        });
                        has_spawned = true;
                    }
                    Decision::Recall { .. } | Decision::Retire { .. } => {}
                }
            }
        }
        self.decisions = decisions;
    }

    fn finish_next_call(&mut self) {
        let id = loop {
            let (end, id) = self.ends.pop_front().expect("some call is running");
            if self.handler(id).ends_at.take_if(|it| *it == end).is_some() {
                let is_due = end.as_millis() / HOUSEKEEPING.as_millis()
                    > self.now.as_millis() / HOUSEKEEPING.as_millis();
                self.now = end;
                self.policy.set_time(end);
                is_due.then(|| self.policy.set_shares());
                break id;
            }
        };
        self.handler(id).calls -= 1;
        let Handler { pool, core, calls, .. } = *self.handler(id);
        let stretches = Stretches { blocks: 0, long: (self.call_time > BRIEF_STRETCH).into() };
        self.policy.seen_on(id, core);
        self.policy
            .finished(id, Sample { running: self.call_time, blocked: Duration::ZERO, stretches });
        if calls > 0 {
            self.begin_call(id);
        }
        self.submit(pool);
        self.settle();
    }
}

fn main() {
    let numbers = std::env::args().skip(1).map(|word| word.parse().expect("a whole number"));
    let [cores, actions, waiting, call_us] = Vec::<usize>::from_iter(numbers)[..] else {
        panic!("usage: dispatch_cost CORES ACTIONS WAITING CALL_MICROSECONDS");
    };
    let settings = Settings {
        shard: 0,
        max_handlers_per_pool: 512,
        handler_idle: Duration::from_secs(60),
        reserve_cores: None,
        handler_depth: 24,
    };
    let all = CoreSet::from_iter((0..cores).map(CoreId));
    let mut policy = Policy::new(settings, HandlerLimit::new(2048).into(), all);
    policy.set_cores(all, all);
    policy.follow_warmth(all.iter().collect(), 16);
    let (call_time, now) = (Duration::from_micros(call_us as u64), Duration::ZERO);
    let (handlers, ends, decisions) = Default::default();
    let mut node = Node { policy, call_time, now, handlers, ends, last_call: 0, decisions };
    (0..cores + waiting).for_each(|call| node.submit(PoolId((call % actions) as u64)));
    node.settle();
    (0..CALLS).for_each(|_| node.finish_next_call());
    let started = Instant::now();
    (0..CALLS).for_each(|_| node.finish_next_call());
    println!("{}", (started.elapsed() / CALLS).as_nanos());
}
