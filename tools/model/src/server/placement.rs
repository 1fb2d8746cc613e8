//! Which queue a new task goes to, and which of its idle cores.

use rand::Rng;

use super::Server;
use crate::cpu::{TileSizes, probes};
use crate::numbers::{Picos, whole};
use crate::scenario::Scenario;
use crate::scenario::settings::Placement;

/// The weight of the latest stretch in a function's profile.
const RECENCY: f64 = 0.1;

/// One instance of a service, with an address space of its own.
#[derive(Clone, Debug)]
pub(super) struct Function {
    pub(super) service: usize,
    pub(super) queues: Vec<usize>,
    pub(super) tiles: TileSizes,
    pub(super) started: usize,
    pub(super) last_core: Option<usize>,
    /// A stretch's mean length on a core without its state, and with it.
    profile: [f64; 2],
}

impl Function {
    pub(super) fn expected(&self, is_warm: bool) -> Picos {
        whole(self.profile[usize::from(is_warm)])
    }

    pub(super) fn observe(&mut self, is_warm: bool, span: Picos) {
        let mean = &mut self.profile[usize::from(is_warm)];
        *mean += (span as f64 - *mean) * if *mean == 0.0 { 1.0 } else { RECENCY };
    }
}

/// Also returns each service's first instance.
pub(super) fn functions(scenario: &Scenario) -> (Vec<Function>, Vec<usize>) {
    let settings = &scenario.settings;
    let (mut functions, mut firsts, mut loads) = (Vec::new(), Vec::new(), Vec::new());
    for (service, (own, program)) in settings.service.values().zip(&scenario.programs).enumerate() {
        let tiles = probes::size_tiles(settings, program);
        let function = Function {
            service,
            queues: Vec::new(),
            tiles,
            started: 0,
            last_core: None,
            profile: [0.0; 2],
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

impl Server<'_> {
    pub(super) fn place(&mut self, index: usize) -> usize {
        self.functions[index].started += 1;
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
                rotated().min_by_key(|&queue| self.prospect(index, queue)).unwrap_or(0)
            }
        }
    }

    /// When the first stretch would end there, and then what it would evict.
    fn prospect(&self, index: usize, number: usize) -> (Picos, u32) {
        let (function, queue) = (&self.functions[index], &self.queues[number]);
        let width = self.settings.cores_per_queue() as usize;
        let shortfall = |core| self.processor.shortfall(core, index, &function.tiles);
        let (lacks, evicts) =
            (number * width..(number + 1) * width).map(shortfall).min().unwrap_or_default();
        // Until a warm stretch has been seen, it is expected to be free, so that one is tried.
        let running = function.expected(lacks == 0).min(function.expected(false));
        let waiting = match queue.load().checked_sub(width) {
            None => 0,
            Some(ahead) => {
                queue.expected_free.saturating_sub(self.now)
                    + (ahead as u64 * running) / width as u64
                    + 1
            }
        };
        (waiting.saturating_add(running), evicts + u32::from(lacks > 0))
    }

    /// The most recently used one, unless the placement knows better.
    pub(super) fn take_idle_core(&mut self, queue: usize, index: usize) -> Option<usize> {
        let (idle, function) = (&mut self.queues[queue].idle, &self.functions[index]);
        let places = (0..idle.len()).rev();
        let chosen = match self.settings.scheduler.placement {
            Placement::Affinity => {
                places.min_by_key(|&place| Some(idle[place]) != function.last_core)
            }
            Placement::StateAware => places.min_by_key(|&place| {
                let (lacks, evicts) = self.processor.shortfall(idle[place], index, &function.tiles);
                (lacks > 0, evicts)
            }),
            _ => idle.len().checked_sub(1),
        };
        idle.remove(chosen?)
    }
}
