//! Which queue a new task goes to, and which of its idle cores.

use std::collections::VecDeque;

use manx_policy::tiles::packing;
use manx_policy::tiles::placing::{CoreCandidate, Rank, RunTimes};
use manx_policy::tiles::states::WarmthEstimate;
use manx_types::masks;
use rand::Rng;

use super::queue::Queue;
use super::state::State;
use super::task::TaskId;
use crate::cpu::{Processor, TileSizes, profiling};
use crate::numbers::{from_duration, to_duration};
use crate::scenario::Scenario;
use crate::settings::{Partitioning, Placement};

/// One instance of a service, with an address space of its own.
#[derive(Debug, Default)]
pub(super) struct Function {
    number: usize,
    pub(super) service: usize,
    pub(super) queues: Vec<usize>,
    pub(super) tiles: TileSizes,
    pub(super) started: usize,
    pub(super) last_core: Option<usize>,
    pub(super) times: RunTimes,
}

pub(super) struct Placer {
    /// Each service's instances are next to each other.
    pub(super) functions: Vec<Function>,
    /// Each service's first instance.
    pub(super) firsts: Vec<usize>,
}

impl Function {
    pub(super) fn estimate(&self, processor: &Processor<'_>, core: usize) -> WarmthEstimate {
        processor.estimate(core, self.number, &self.tiles)
    }

    pub(super) fn rank_if_idle(&self, processor: &Processor<'_>, core: usize) -> Rank {
        self.times.rank(CoreCandidate { wait: None, estimate: self.estimate(processor, core) })
    }

    fn best_estimate(&self, state: &State<'_>, queue: usize) -> WarmthEstimate {
        let width = state.settings.cores_per_queue() as usize;
        let cores = queue * width..(queue + 1) * width;
        let estimates = cores.map(|core| self.estimate(&state.processor, core));
        estimates.max_by(|one, other| one.warmth.total_cmp(&other.warmth)).unwrap_or_default()
    }

    fn rank(&self, state: &State<'_>, number: usize, queue: &Queue) -> Rank {
        let width = state.settings.cores_per_queue();
        let wait = (queue.load() >= width as usize).then(|| {
            let ahead: u64 = queue.ready.iter().map(|&task| state.tasks[task].expected).sum();
            to_duration(queue.expected_free.saturating_sub(state.now) + ahead / u64::from(width))
        });
        self.times.rank(CoreCandidate { wait, estimate: self.best_estimate(state, number) })
    }
}

impl Placer {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let settings = &scenario.settings;
        let (mut functions, mut firsts, mut loads) = (Vec::new(), Vec::new(), Vec::new());
        for (service, (own, program)) in
            settings.service.values().zip(&scenario.programs).enumerate()
        {
            let tiles = profiling::size_tiles(settings, program);
            firsts.push(functions.len());
            for _ in 0..own.instances {
                functions.push(Function {
                    number: functions.len(),
                    service,
                    tiles,
                    ..Function::default()
                });
            }
            loads.resize(
                functions.len(),
                program.visits * program.instructions / f64::from(own.instances),
            );
        }
        let queues = settings.queues() as usize;
        if !settings.scheduler.dedicated {
            functions.iter_mut().for_each(|function| function.queues = (0..queues).collect());
            return Self { functions, firsts };
        }
        // Each gets one queue. Any further one goes to whichever has the most load for each of its own.
        functions.iter_mut().for_each(|function| function.queues.push(function.number % queues));
        for queue in functions.len()..queues {
            let pressure = |index: usize| loads[index] / functions[index].queues.len() as f64;
            let neediest = (0..functions.len())
                .max_by(|&one, &other| pressure(one).total_cmp(&pressure(other)));
            functions[neediest.unwrap_or(0)].queues.push(queue);
        }
        Self { functions, firsts }
    }

    /// Each function's masks where resctrl has a class for some. The root group takes one class, and
    /// those without their own share another. All are in use, so the most called keep theirs.
    pub(super) fn classes(&self, scenario: &Scenario) -> Vec<[u32; 2]> {
        let (settings, machine) = (&scenario.settings, &scenario.settings.machine);
        if settings.tiles.mode != Partitioning::Cat || settings.tiles.switched {
            return Vec::new();
        }
        let rate = |index: usize| {
            let service = self.functions[index].service;
            scenario.programs[service].visits / f64::from(settings.service[service].instances)
        };
        let mut order = Vec::from_iter(0..self.functions.len());
        order.sort_by(|&one, &other| rate(other).total_cmp(&rate(one)));
        let own = (settings.tiles.classes as usize).saturating_sub(2).min(order.len());
        let mut classes = vec![[0; 2]; self.functions.len()];
        for (level, ways) in [machine.l2.ways, machine.l3.ways].into_iter().enumerate() {
            let widths =
                Vec::from_iter(order.iter().map(|&index| self.functions[index].tiles[level]));
            let packed = packing::pack(masks::low(ways), 1, &widths[..own], &widths[own..]);
            for (place, &index) in order.iter().enumerate() {
                classes[index][level] = packed.tiles.get(place).copied().unwrap_or(packed.shared);
            }
        }
        classes
    }

    pub(super) fn tiles_by_service(&self) -> Vec<TileSizes> {
        self.firsts.iter().map(|&first| self.functions[first].tiles).collect()
    }

    pub(super) fn place(&self, state: &mut State<'_>, all: &[Queue], index: usize) -> usize {
        let function = &self.functions[index];
        let (queues, width) = (&function.queues, state.settings.cores_per_queue() as usize);
        let drawn = state.random.random_range(0..queues.len());
        // From a random one on, so that ties favour none.
        let rotated = || queues[drawn..].iter().chain(&queues[..drawn]).copied();
        let least_loaded = || rotated().min_by_key(|&queue| all[queue].load()).unwrap_or(0);
        match state.settings.scheduler.placement {
            Placement::RoundRobin => queues[(index + function.started) % queues.len()],
            Placement::Random => queues[drawn],
            Placement::LeastLoaded => least_loaded(),
            Placement::Affinity => {
                let last = function.last_core.map(|core| core / width);
                last.filter(|&queue| all[queue].load() < width).unwrap_or_else(least_loaded)
            }
            Placement::StateAware => {
                rotated().min_by_key(|&queue| function.rank(state, queue, &all[queue])).unwrap_or(0)
            }
        }
    }

    /// As in the dispatcher, a task that wakes is placed afresh.
    pub(super) fn place_by_state(&self, state: &mut State<'_>, all: &[Queue], task: TaskId) {
        let index = state.tasks[task].function;
        if !state.settings.scheduler.dedicated {
            state.tasks[task].queue = self.place(state, all, index);
        }
        let (queue, times) = (state.tasks[task].queue, self.functions[index].times);
        let warmth = self.functions[index].best_estimate(state, queue).warmth;
        state.tasks[task].expected = from_duration(times.expected(warmth));
        state.tasks[task].stealable_at =
            state.now.saturating_add(from_duration(times.max_wait(warmth)));
    }

    /// The most recently used one, unless the placement knows better.
    pub(super) fn take_idle_core(
        &self,
        state: &State<'_>,
        idle: &mut VecDeque<usize>,
        index: usize,
    ) -> Option<usize> {
        let function = &self.functions[index];
        let places = (0..idle.len()).rev();
        let chosen = match state.settings.scheduler.placement {
            Placement::Affinity => {
                places.min_by_key(|&place| Some(idle[place]) != function.last_core)
            }
            Placement::StateAware => {
                places.min_by_key(|&place| function.rank_if_idle(&state.processor, idle[place]))
            }
            _ => idle.len().checked_sub(1),
        };
        idle.remove(chosen?)
    }
}
