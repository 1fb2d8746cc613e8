//! Which queue a new task goes to, and which of its idle cores.

use manx_policy::tiles::packing;
use manx_policy::tiles::placing::{CoreCandidate, Rank, RunTimes};
use manx_policy::tiles::states::WarmthEstimate;
use manx_types::masks;
use rand::Rng;

use super::Server;
use super::task::TaskId;
use crate::cpu::{TileSizes, profiling};
use crate::numbers::{from_duration, to_duration};
use crate::scenario::Scenario;
use crate::scenario::settings::{Partitioning, Placement};

/// One instance of a service, with an address space of its own.
#[derive(Clone, Debug)]
pub(super) struct Function {
    pub(super) service: usize,
    pub(super) queues: Vec<usize>,
    pub(super) tiles: TileSizes,
    pub(super) started: usize,
    pub(super) last_core: Option<usize>,
    pub(super) times: RunTimes,
}

/// Also returns each service's first instance.
pub(super) fn functions(scenario: &Scenario) -> (Vec<Function>, Vec<usize>) {
    let settings = &scenario.settings;
    let (mut functions, mut firsts, mut loads) = (Vec::new(), Vec::new(), Vec::new());
    for (service, (own, program)) in settings.service.values().zip(&scenario.programs).enumerate() {
        let tiles = profiling::size_tiles(settings, program);
        let function = Function {
            service,
            queues: Vec::new(),
            tiles,
            started: 0,
            last_core: None,
            times: RunTimes::default(),
        };
        firsts.push(functions.len());
        functions.resize(functions.len() + own.instances as usize, function);
        loads.resize(
            functions.len(),
            program.visits * program.instructions / f64::from(own.instances),
        );
    }
    let queues = settings.queues() as usize;
    if !settings.scheduler.dedicated {
        functions.iter_mut().for_each(|function| function.queues = (0..queues).collect());
        return (functions, firsts);
    }
    // Each gets one queue. Any further one goes to whichever has the most load for each of its own.
    functions
        .iter_mut()
        .enumerate()
        .for_each(|(index, function)| function.queues.push(index % queues));
    for queue in functions.len()..queues {
        let pressure = |index: usize| loads[index] / functions[index].queues.len() as f64;
        let neediest =
            (0..functions.len()).max_by(|&one, &other| pressure(one).total_cmp(&pressure(other)));
        functions[neediest.unwrap_or(0)].queues.push(queue);
    }
    (functions, firsts)
}

/// Each function's masks where resctrl has a class for some. The root group takes one class, and
/// those without their own share another. All are in use, so the most called keep theirs.
pub(super) fn classes(scenario: &Scenario, functions: &[Function]) -> Vec<[u32; 2]> {
    let (settings, machine) = (&scenario.settings, &scenario.settings.machine);
    if settings.tiles.mode != Partitioning::Cat || settings.tiles.switched {
        return Vec::new();
    }
    let rate = |index: usize| {
        let service = functions[index].service;
        scenario.programs[service].visits / f64::from(settings.service[service].instances)
    };
    let mut order = Vec::from_iter(0..functions.len());
    order.sort_by(|&one, &other| rate(other).total_cmp(&rate(one)));
    let own = (settings.tiles.classes as usize).saturating_sub(2).min(order.len());
    let mut classes = vec![[0; 2]; functions.len()];
    for (level, ways) in [machine.l2.ways, machine.l3.ways].into_iter().enumerate() {
        let widths = Vec::from_iter(order.iter().map(|&index| functions[index].tiles[level]));
        let packed = packing::pack(masks::low(ways), 1, &widths[..own], &widths[own..]);
        for (place, &index) in order.iter().enumerate() {
            classes[index][level] = packed.tiles.get(place).copied().unwrap_or(packed.shared);
        }
    }
    classes
}

impl Server<'_> {
    pub(super) fn place(&mut self, index: usize) -> usize {
        let function = &self.functions[index];
        let (queues, width) = (&function.queues, self.settings.cores_per_queue() as usize);
        let drawn = self.random.random_range(0..queues.len());
        // From a random one on, so that ties favour none.
        let rotated = || queues[drawn..].iter().chain(&queues[..drawn]).copied();
        let least_loaded = || rotated().min_by_key(|&queue| self.queues[queue].load()).unwrap_or(0);
        match self.settings.scheduler.placement {
            Placement::RoundRobin => queues[(index + function.started) % queues.len()],
            Placement::Random => queues[drawn],
            Placement::LeastLoaded => least_loaded(),
            Placement::Affinity => {
                let last = function.last_core.map(|core| core / width);
                last.filter(|&queue| self.queues[queue].load() < width).unwrap_or_else(least_loaded)
            }
            Placement::StateAware => {
                rotated().min_by_key(|&queue| self.rank(index, queue)).unwrap_or(0)
            }
        }
    }

    /// As in the dispatcher, a task that wakes is placed afresh.
    pub(super) fn place_by_state(&mut self, task: TaskId) {
        let index = self.tasks[task].function;
        if !self.settings.scheduler.dedicated {
            self.tasks[task].queue = self.place(index);
        }
        let (queue, times) = (self.tasks[task].queue, self.functions[index].times);
        let warmth = self.best_estimate(index, queue).warmth;
        self.tasks[task].expected = from_duration(times.expected(warmth));
        self.tasks[task].patient_until =
            self.now.saturating_add(from_duration(times.max_wait(warmth)));
    }

    pub(super) fn estimate(&self, index: usize, core: usize) -> WarmthEstimate {
        self.processor.estimate(core, index, &self.functions[index].tiles)
    }

    pub(super) fn rank_if_idle(&self, index: usize, core: usize) -> Rank {
        self.functions[index]
            .times
            .rank(CoreCandidate { wait: None, estimate: self.estimate(index, core) })
    }

    fn best_estimate(&self, index: usize, queue: usize) -> WarmthEstimate {
        let width = self.settings.cores_per_queue() as usize;
        let estimates = (queue * width..(queue + 1) * width).map(|core| self.estimate(index, core));
        estimates.max_by(|one, other| one.warmth.total_cmp(&other.warmth)).unwrap_or_default()
    }

    fn rank(&self, index: usize, number: usize) -> Rank {
        let (queue, width) = (&self.queues[number], self.settings.cores_per_queue());
        let wait = (queue.load() >= width as usize).then(|| {
            let ahead: u64 = queue.ready.iter().map(|&task| self.tasks[task].expected).sum();
            to_duration(queue.expected_free.saturating_sub(self.now) + ahead / u64::from(width))
        });
        self.functions[index]
            .times
            .rank(CoreCandidate { wait, estimate: self.best_estimate(index, number) })
    }

    /// The most recently used one, unless the placement knows better.
    pub(super) fn take_idle_core(&mut self, queue: usize, index: usize) -> Option<usize> {
        let (idle, function) = (&self.queues[queue].idle, &self.functions[index]);
        let places = (0..idle.len()).rev();
        let chosen = match self.settings.scheduler.placement {
            Placement::Affinity => {
                places.min_by_key(|&place| Some(idle[place]) != function.last_core)
            }
            Placement::StateAware => {
                places.min_by_key(|&place| self.rank_if_idle(index, idle[place]))
            }
            _ => idle.len().checked_sub(1),
        };
        self.queues[queue].idle.remove(chosen?)
    }
}
