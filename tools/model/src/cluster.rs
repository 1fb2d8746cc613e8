//! Many nodes, each with the placer that real nodes use and its own stale knowledge of the others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use manx_policy::placement::{
    MAX_TRIES, OVERLOADED, Placer, REPORT_INTERVAL, REPORTS_PER_ROUND, Ring, hash,
};
use rand::{Rng, SeedableRng};
use rand_distr::{Distribution, Exp, Exp1, Zipf};
use rand_pcg::Pcg64Mcg;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

const CORES: usize = 8;
const MEAN_CALL: Duration = Duration::from_millis(100);
const ACTIONS_PER_NODE: usize = 10;
/// An action's inputs, which are as skewed as the actions are.
const INPUTS: f64 = 1000.0;
const SKEW: f64 = 1.0;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub nodes: usize,
    /// The share of all cores' time that calls need.
    pub load: f64,
    /// Only the second half is measured.
    pub length: Duration,
    pub seed: u64,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub placement: &'static str,
    pub calls: u64,
    pub mean_wait_ms: f64,
    pub p99_wait_ms: f64,
    /// Actions that a node has run, and so would have loaded.
    pub actions_per_node: f64,
    /// Of calls whose input has been seen, those that ran where it last did.
    pub same_node_percent: f64,
    /// Times that a busy node sent a call back, for each call.
    pub refusals_per_call: f64,
}

#[derive(Default)]
struct Node {
    cores_free_at: BinaryHeap<Reverse<Duration>>,
    ends: BinaryHeap<Reverse<Duration>>,
    /// As of its last report.
    load: f32,
}

impl Node {
    /// Returns how long the call waits.
    fn run(&mut self, now: Duration, length: Duration) -> Duration {
        let is_full = self.cores_free_at.len() == CORES;
        let start =
            is_full.then(|| self.cores_free_at.pop()).flatten().map_or(now, |it| it.0.max(now));
        self.cores_free_at.push(Reverse(start + length));
        self.ends.push(Reverse(start + length));
        start - now
    }

    fn report(&mut self, now: Duration) {
        while self.ends.peek().is_some_and(|end| end.0 <= now) {
            self.ends.pop();
        }
        self.load = self.ends.len() as f32 / CORES as f32;
    }
}

struct Cluster {
    nodes: Vec<Node>,
    placers: Vec<Placer>,
    rounds: usize,
}

impl Cluster {
    fn new(count: usize) -> Self {
        let names: Vec<_> = (0..count).map(|number| format!("node-{number}")).collect();
        let ring = Arc::new(Ring::new(names.iter().map(String::as_str)));
        let placer = |_| {
            let mut placer = Placer::default();
            placer.set_nodes(Arc::clone(&ring), names.iter().map(String::as_str));
            (0..count).for_each(|node| placer.set_load(node, Some(0.0)));
            placer
        };
        Self {
            nodes: (0..count).map(|_| Node::default()).collect(),
            placers: (0..count).map(placer).collect(),
            rounds: 0,
        }
    }

    fn exchange_reports(&mut self, now: Duration) {
        self.nodes.iter_mut().for_each(|node| node.report(now));
        for (own, placer) in self.placers.iter_mut().enumerate() {
            let asked = (0..REPORTS_PER_ROUND)
                .map(|it| (own + self.rounds * REPORTS_PER_ROUND + it) % self.nodes.len());
            asked.chain([own]).for_each(|node| placer.set_load(node, Some(self.nodes[node].load)));
            placer.relax(now);
        }
        self.rounds += 1;
    }

    /// The node, and how many refused it first.
    fn place(&mut self, entry: usize, action: u64, input: u64, now: Duration) -> (usize, u32) {
        let placer = &mut self.placers[entry];
        for refusals in 0.. {
            let node = placer.choose(action, || input, now).unwrap_or(entry);
            let load = self.nodes[node].load;
            if load < OVERLOADED || node == entry || placer.must_insist(node, refusals) {
                return (node, refusals);
            }
            placer.set_load(node, Some(load));
        }
        (entry, MAX_TRIES)
    }
}

/// With `is_placed` false, a call runs on the node that it arrives at, which is any.
pub fn simulate(settings: Settings, is_placed: bool) -> Outcome {
    let (mut random, mut cluster) =
        (Pcg64Mcg::seed_from_u64(settings.seed), Cluster::new(settings.nodes));
    let rate = settings.load * (settings.nodes * CORES) as f64 / MEAN_CALL.as_secs_f64();
    let gaps = Exp::new(rate).expect("the load is above 0");
    let [actions, inputs] = [(settings.nodes * ACTIONS_PER_NODE) as f64, INPUTS]
        .map(|it| Zipf::new(it, SKEW).expect("there are some"));
    let mut waits_us = Histogram::<u64>::new(3).expect("3 digits are allowed");
    let (mut loaded, mut last_nodes) = (FxHashSet::default(), FxHashMap::default());
    let (mut now, mut next_round, mut repeats, mut same, mut refused) =
        (Duration::ZERO, Duration::ZERO, 0_u64, 0_u64, 0_u64);
    while now < settings.length {
        now += Duration::from_secs_f64(gaps.sample(&mut random));
        while now >= next_round {
            cluster.exchange_reports(next_round);
            next_round += REPORT_INTERVAL;
        }
        let [action, input] =
            [actions, inputs].map(|it| hash(0, &it.sample(&mut random).to_le_bytes()));
        let entry = random.random_range(0..settings.nodes);
        let (node, refusals) =
            if is_placed { cluster.place(entry, action, input, now) } else { (entry, 0) };
        let wait = cluster.nodes[node].run(now, MEAN_CALL.mul_f64(Exp1.sample(&mut random)));
        let last = last_nodes.insert((action, input), node);
        if now >= settings.length / 2 {
            waits_us += u64::try_from(wait.as_micros()).unwrap_or(u64::MAX);
            loaded.insert((node, action));
            (repeats, same) =
                (repeats + u64::from(last.is_some()), same + u64::from(last == Some(node)));
            refused += u64::from(refusals);
        }
    }
    Outcome {
        placement: if is_placed { "manx" } else { "random" },
        calls: waits_us.len(),
        mean_wait_ms: waits_us.mean() / 1000.0,
        p99_wait_ms: waits_us.value_at_quantile(0.99) as f64 / 1000.0,
        actions_per_node: loaded.len() as f64 / settings.nodes as f64,
        same_node_percent: 100.0 * same as f64 / repeats.max(1) as f64,
        refusals_per_call: refused as f64 / waits_us.len().max(1) as f64,
    }
}
