//! One server under one policy, as discrete events. Times are seconds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use manx_policy::pacing::frequencies::FrequencyTable;
use manx_policy::pacing::history::{FEATURES, Features, History, Observation};
use manx_policy::pacing::split::{self, Flow};
use manx_policy::pacing::{JobId, Pace, Pacer};
use manx_types::{CoreId, Khz};
use rustc_hash::FxHashMap;

use super::cores::Cores;
use super::settings::Settings;
use super::traffic::{self, Traffic, Workflow};
use super::{Outcome, Policy};
use crate::numbers::{Random, skewed};

/// How long a node uses a split for.
const SPLIT_SECONDS: f64 = 5.0;
/// Less work than this is rounding.
const NO_WORK: f64 = 1e-9;

/// Orders calls by a time, which as a positive number is in the order of its bits.
pub(super) type Key = (u64, u64);

struct Request {
    workflow: usize,
    arrived: f64,
    size: f64,
    random: Random,
    /// Each step's share of the target. Empty while any function is unknown.
    shares: Arc<[f64]>,
    stage: usize,
    unfinished: usize,
}

#[derive(Default)]
pub(super) struct Call {
    request: u64,
    function: usize,
    pub due: f64,
    pub sensitivity: f64,
    /// It runs in equal stretches, with equal waits between them.
    stretch: f64,
    wait: f64,
    blocks_left: u32,
    /// Of the present stretch.
    pub work_left: f64,
    ran: f64,
    blocked: f64,
    pub core: Option<usize>,
    pub last_core: Option<usize>,
    pub is_paced: bool,
    pub updates_history: bool,
}

pub(super) struct Simulation<'a> {
    pub settings: &'a Settings,
    pub policy: Policy,
    pub frequencies: &'a FrequencyTable,
    pub slowness: Vec<f64>,
    pub now: f64,
    pub cores: Cores<'a>,
    pub calls: FxHashMap<u64, Call>,
    /// Ready calls that the pacer does not have, by deadline.
    pub ordinary: BTreeSet<Key>,
    pub pacer: Option<Pacer>,
    pub next_tick: f64,
    workflows: &'a [Workflow],
    requests: FxHashMap<u64, Request>,
    wakes: BTreeSet<Key>,
    histories: BTreeMap<usize, History>,
    /// By workflow, each with when it expires.
    splits: Vec<(Arc<[f64]>, f64)>,
    last_id: u64,
    measured_from: f64,
    /// By workflow, each latency over its target.
    latencies: Vec<Vec<f64>>,
}

impl Call {
    pub fn key(&self, id: u64) -> Key {
        (self.due.to_bits(), id)
    }

    /// All its work and all its waits that are still to come.
    pub fn left(&self) -> (f64, f64) {
        let blocks = f64::from(self.blocks_left);
        (self.work_left + blocks * self.stretch, blocks * self.wait)
    }
}

fn features(size: f64) -> Features {
    let mut features = [0.0; FEATURES];
    features[0] = size.ln();
    features
}

pub(super) fn simulate(settings: &Settings, traffic: &Traffic, policy: Policy) -> Outcome {
    let (machine, workflows) = (&settings.machine, traffic::workflows(settings));
    let frequencies = Vec::from_iter(machine.mhz.iter().map(|mhz| Khz(mhz * 1000)));
    let cores = || (0..machine.cores).map(CoreId);
    let frequencies = Arc::new(FrequencyTable {
        machine: String::new(),
        levels: FrequencyTable::levels(&frequencies, &machine.law),
        units: cores().map(manx_types::CoreSet::of).collect(),
        switch_us: machine.switch_us,
    });
    let pacer = || Pacer::new(Arc::clone(&frequencies), cores().collect(), Duration::ZERO);
    let mut simulation = Simulation {
        settings,
        policy,
        frequencies: &frequencies,
        slowness: (0..=frequencies.top()).map(|level| frequencies.slowness(level)).collect(),
        now: 0.0,
        cores: Cores::new(machine, &frequencies),
        calls: FxHashMap::default(),
        ordinary: BTreeSet::new(),
        pacer: (policy == Policy::Shipped).then(pacer),
        next_tick: if policy == Policy::Schedutil { 0.0 } else { f64::INFINITY },
        workflows: &workflows,
        requests: FxHashMap::default(),
        wakes: BTreeSet::new(),
        histories: BTreeMap::new(),
        splits: vec![([].into(), 0.0); workflows.len()],
        last_id: 0,
        measured_from: traffic.warm_up_seconds,
        latencies: vec![Vec::new(); workflows.len()],
    };
    simulation.run(traffic);
    let seconds = simulation.now.max(traffic.end_seconds()) - traffic.warm_up_seconds;
    Outcome::of(traffic, policy, &simulation.cores, seconds, simulation.latencies)
}

impl Simulation<'_> {
    /// Every request runs to its end, so a policy cannot save by leaving work undone.
    fn run(&mut self, traffic: &Traffic) {
        let (mut arrivals, end) =
            (traffic.requests(self.settings.run.seed).peekable(), traffic.end_seconds());
        while self.now < end || !self.requests.is_empty() {
            let fixed = [self.measured_from, end].into_iter().filter(|&time| time > self.now);
            let next =
                fixed.chain(arrivals.peek().map(|it| it.0)).fold(self.next_event(), f64::min);
            self.advance(next.max(self.now));
            for core in 0..self.cores.all.len() {
                if let Some(id) =
                    self.cores.all[core].call.filter(|id| self.calls[id].work_left < NO_WORK)
                {
                    self.end_stretch(id);
                }
            }
            while let Some(&(_, id)) =
                self.wakes.first().filter(|(at, _)| f64::from_bits(*at) <= self.now)
            {
                self.wakes.pop_first();
                match self.pacer.as_mut().filter(|_| self.calls[&id].is_paced) {
                    Some(pacer) => pacer.woke(JobId(id), true),
                    None => _ = self.ordinary.insert(self.calls[&id].key(id)),
                }
            }
            while let Some((_, workflow, random)) = arrivals.next_if(|it| it.0 <= self.now) {
                self.arrive(workflow, random);
            }
            self.schedule();
        }
    }

    fn next_event(&self) -> f64 {
        let ends = self.cores.all.iter().filter_map(|core| {
            let call = &self.calls[&core.call?];
            Some(self.now + call.work_left * (1.0 + call.sensitivity * self.slowness[core.level]))
        });
        let wake = self.wakes.first().map(|&(at, _)| f64::from_bits(at));
        let review = self.pacer.as_ref().map(|pacer| pacer.next_review().as_secs_f64());
        ends.chain(wake).chain(review).fold(self.next_tick.min(self.cores.next_change()), f64::min)
    }

    fn advance(&mut self, to: f64) {
        let seconds = to - self.now;
        for core in &self.cores.all {
            if let Some(call) = core.call.and_then(|id| self.calls.get_mut(&id)) {
                call.work_left -= seconds / (1.0 + call.sensitivity * self.slowness[core.level]);
                call.ran += seconds;
            }
        }
        self.cores.advance(seconds, to, self.now >= self.measured_from);
        self.now = to;
        self.pacer.iter_mut().for_each(|pacer| pacer.set_time(Duration::from_secs_f64(to)));
    }

    /// The other policies divide a target in proportion to the stages' true lengths.
    fn shares(&self, workflow: &Workflow) -> Option<Arc<[f64]>> {
        if self.pacer.is_none() {
            let mut elapsed = 0.0;
            let ends = Vec::from_iter(workflow.stages.iter().flat_map(|stage| {
                elapsed +=
                    stage.iter().map(|(_, it)| it.running_ms + it.blocked_ms).fold(0.0, f64::max);
                vec![elapsed; stage.len()]
            }));
            return Some(ends.iter().map(|end| end / elapsed).collect());
        }
        let step =
            |(number, _): &(usize, _)| self.histories.get(number)?.forecast(None).map(Flow::Step);
        let stage =
            |stage: &Vec<_>| stage.iter().map(step).collect::<Option<_>>().map(Flow::Parallel);
        let flow = Flow::Series(workflow.stages.iter().map(stage).collect::<Option<_>>()?);
        Some(split::deadlines(&flow, self.frequencies, workflow.target_seconds).into())
    }

    fn arrive(&mut self, workflow: usize, mut random: Random) {
        if self.now >= self.splits[workflow].1 {
            let shares = self.shares(&self.workflows[workflow]);
            self.splits[workflow] =
                shares.map_or(([].into(), 0.0), |it| (it, self.now + SPLIT_SECONDS));
        }
        let (size, shares) = (
            skewed(self.settings.load.input_sigma, &mut random),
            Arc::clone(&self.splits[workflow].0),
        );
        self.last_id += 1;
        let request =
            Request { workflow, arrived: self.now, size, random, shares, stage: 0, unfinished: 0 };
        self.start_stage(self.last_id, request);
    }

    fn start_stage(&mut self, request_id: u64, mut request: Request) {
        let workflow = &self.workflows[request.workflow];
        let Some(stage) = workflow.stages.get(request.stage) else {
            let latency = (self.now - request.arrived) / workflow.target_seconds;
            return self.latencies[request.workflow]
                .extend((request.arrived >= self.measured_from).then_some(latency));
        };
        for &(number, function) in stage {
            let share =
                request.shares.get(number - workflow.stages[0][0].0).copied().unwrap_or(0.0);
            let mut draw = |ms| {
                ms / 1e3
                    * request.size
                    * skewed(self.settings.load.noise_sigma, &mut request.random)
            };
            let stretch = draw(function.running_ms) / (f64::from(function.blocks) + 1.0);
            let (wait, due) = (
                draw(function.blocked_ms) / f64::from(function.blocks.max(1)),
                request.arrived + share * workflow.target_seconds,
            );
            self.last_id += 1;
            let id = self.last_id;
            let forecast = self
                .histories
                .get(&number)
                .and_then(|it| it.forecast(Some(&features(request.size))));
            let is_paced = self.pacer.as_mut().zip(forecast).is_some_and(|(pacer, forecast)| {
                pacer.submit(JobId(id), Duration::from_secs_f64(due), forecast)
            });
            let call = Call {
                request: request_id,
                function: number,
                due,
                sensitivity: function.sensitivity,
                stretch,
                wait,
                blocks_left: function.blocks,
                work_left: stretch,
                is_paced,
                updates_history: self.pacer.is_some(),
                ..Call::default()
            };
            self.ordinary.extend((!is_paced).then_some(call.key(id)));
            self.calls.insert(id, call);
        }
        (request.stage, request.unfinished) = (request.stage + 1, stage.len());
        self.requests.insert(request_id, request);
    }

    fn end_stretch(&mut self, id: u64) {
        self.take_off_core(id);
        let call = self.calls.get_mut(&id).expect("it was on a core");
        self.ordinary.remove(&call.key(id));
        if let Some(left) = call.blocks_left.checked_sub(1) {
            (call.blocks_left, call.work_left, call.blocked) =
                (left, call.stretch, call.blocked + call.wait);
            self.wakes.insert(((self.now + call.wait).to_bits(), id));
            return self.pacer.iter_mut().for_each(|pacer| pacer.blocked(JobId(id)));
        }
        let call = self.calls.remove(&id).expect("it was on a core");
        let mut request = self.requests.remove(&call.request).expect("it outlives its calls");
        let pace =
            self.pacer.as_mut().and_then(|pacer| pacer.finished(JobId(id))).unwrap_or(Pace::FULL);
        if call.updates_history {
            self.histories.entry(call.function).or_default().learn(Observation {
                features: Some(&features(request.size)),
                running_seconds: call.ran,
                blocked_seconds: call.blocked,
                joules: call.ran * pace.power * self.settings.machine.core_watts,
                slowness: pace.slowness,
                khz: self.frequencies.nearest(pace.slowness),
            });
        }
        request.unfinished -= 1;
        match request.unfinished {
            0 => self.start_stage(call.request, request),
            _ => drop(self.requests.insert(call.request, request)),
        }
    }
}
