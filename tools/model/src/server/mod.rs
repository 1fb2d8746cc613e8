//! The request model: one server, as discrete events.
//!
//! A task walks its service's path. `paths` moves it from step to step, `scheduling` gives it cores,
//! `harvesting` lends those that are idle, and `offloading` takes it through the accelerators.

mod arrivals;
mod ensemble;
mod harvesting;
mod measuring;
mod network;
mod offloading;
mod paths;
mod placement;
mod scheduling;
mod task;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::SeedableRng;

use self::arrivals::Arrivals;
use self::ensemble::Ensemble;
use self::harvesting::Batch;
use self::measuring::Meter;
use self::network::Network;
pub(crate) use self::network::mean_trip_cycles;
use self::placement::Function;
use self::scheduling::{Core, Queue};
pub(crate) use self::task::PARTS;
use self::task::{Part, Task, TaskId};
use crate::cpu::pipeline::Penalties;
use crate::cpu::{Processor, Work};
use crate::figures::Results;
use crate::numbers::{Clock, Picos, Random};
use crate::scenario::Scenario;
use crate::scenario::settings::Settings;
use crate::stream::Cursor;

/// Past this the run ends as unstable. Each takes about 300 bytes.
const MAX_TASKS: usize = 200_000;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Event {
    Arrival,
    /// Its time since its last event was spent on this.
    Resume(TaskId, Part),
    /// A lent core is its owner's again.
    Reclaimed(usize),
    /// Idle cores look at this queue.
    Steal(usize),
    AtAccelerator(TaskId),
    StageDone(TaskId),
}

struct Server<'a> {
    scenario: &'a Scenario,
    settings: &'a Settings,
    clock: Clock,
    now: Picos,
    /// The number keeps simultaneous events in order.
    events: BinaryHeap<Reverse<(Picos, u64, Event)>>,
    scheduled: u64,
    /// For the machine's own choices. Requests have their own, so all variants get the same ones.
    random: Random,
    arrivals: Arrivals<'a>,
    tasks: Vec<Task>,
    free_tasks: Vec<TaskId>,
    /// Each service's instances are next to each other.
    functions: Vec<Function>,
    first_functions: Vec<usize>,
    queues: Vec<Queue>,
    /// Queues with work that no core was free to steal.
    starved: Vec<usize>,
    cores: Vec<Core>,
    processor: Processor<'a>,
    network: Network<'a>,
    ensemble: Ensemble<'a>,
    batch: Batch,
    meter: Meter,
}

/// The same scenario and seed always give the same results.
pub fn simulate(scenario: &Scenario, seed: u64) -> Results<f64> {
    let mut server = Server::new(scenario, seed);
    server.warm_caches();
    (0..server.queues.len()).for_each(|queue| server.balance(queue));
    let first = server.arrivals.next_after(0);
    server.schedule(first, Event::Arrival);
    while let Some(Reverse((time, _, event))) = server.events.pop() {
        server.meter.pass(time - server.now, server.batch.fed_cores());
        server.now = time;
        match event {
            Event::Arrival => server.arrive(),
            Event::Resume(task, part) => server.resume(task, part),
            Event::Reclaimed(core) => server.finish_reclaim(core),
            Event::Steal(queue) => server.steal_from(queue),
            Event::AtAccelerator(task) => server.reach_accelerator(task),
            Event::StageDone(task) => server.finish_stage(task),
        }
        if server.meter.is_done() || server.is_full() {
            break;
        }
    }
    server.results()
}

impl<'a> Server<'a> {
    fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let settings = &scenario.settings;
        let (functions, first_functions) = placement::functions(scenario);
        let meter = Meter::new(settings, functions.len());
        let penalties = Penalties::new(settings, mean_trip_cycles(settings));
        let mut processor = Processor::new(settings, penalties, settings.machine.cores);
        processor.classes = placement::classes(scenario, &functions);
        Self {
            scenario,
            settings,
            clock: Clock { ghz: settings.machine.ghz },
            now: 0,
            events: BinaryHeap::new(),
            scheduled: 0,
            random: Random::seed_from_u64(!seed),
            arrivals: Arrivals::new(scenario, seed),
            tasks: Vec::new(),
            free_tasks: Vec::new(),
            ensemble: Ensemble::new(settings, functions.len()),
            functions,
            first_functions,
            queues: scheduling::queues(settings),
            starved: Vec::new(),
            cores: vec![Core::default(); settings.primary_cores() as usize],
            processor,
            network: Network::new(settings),
            batch: Batch::new(scenario, seed),
            meter,
        }
    }

    fn is_full(&self) -> bool {
        self.tasks.len() > MAX_TASKS
    }

    fn schedule(&mut self, time: Picos, event: Event) {
        self.scheduled += 1;
        self.events.push(Reverse((time, self.scheduled, event)));
    }

    fn after(&mut self, span: Picos, event: Event) {
        self.schedule(self.now.saturating_add(span), event);
    }

    /// A server that has been up for long has run every function, and has used every core. That
    /// would take a large one far more requests than its warm-up has, so each gets its share of cores.
    fn warm_caches(&mut self) {
        let width = self.settings.cores_per_queue() as usize;
        let homes = self.functions.iter().enumerate().flat_map(|(index, function)| {
            let share = if self.settings.scheduler.dedicated { 1 } else { self.functions.len() };
            let cores =
                function.queues.iter().flat_map(move |queue| queue * width..(queue + 1) * width);
            let count = function.queues.len() * width;
            cores.skip(index % share % count).step_by(share).map(move |core| (index, core))
        });
        let homes = Vec::from_iter(homes);
        for (request, &(index, core)) in (0..).zip(homes.iter().chain(&homes)) {
            let Function { service, tiles, .. } = self.functions[index];
            let (program, cursor) =
                (&self.scenario.programs[service], &mut Cursor::new(index, request, request));
            self.processor.switch_to(core, index, &tiles);
            self.processor.run(
                core,
                Work { stream: &program.stream, cursor, instructions: program.instructions },
                0.0,
            );
        }
    }
}
