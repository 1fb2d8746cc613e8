//! The request model: one server, as discrete events.
//!
//! A task walks its service's path, and `paths` moves it from step to step. The `Offloader` takes it
//! through the accelerators. The `Scheduler` gives it cores: its `Placer` chooses which, and its
//! `Lender` lends those that are idle. Each part has its own fields, and all are passed the `State`.

mod arrivals;
mod ensemble;
mod harvesting;
mod measuring;
mod offloading;
mod paths;
mod placement;
mod queue;
mod scheduling;
mod state;
mod task;

use self::arrivals::Arrivals;
use self::harvesting::Lender;
use self::measuring::Meter;
use self::offloading::Offloader;
use self::placement::{Function, Placer};
use self::scheduling::Scheduler;
use self::state::{Event, State};
pub(crate) use self::task::PARTS;
use self::task::Part;
use crate::cpu::Work;
use crate::cpu::network::Network;
use crate::figures::Results;
use crate::scenario::Scenario;
use crate::stream::Cursor;

struct Server<'a> {
    state: State<'a>,
    arrivals: Arrivals<'a>,
    scheduler: Scheduler,
    offloader: Offloader<'a>,
    network: Network<'a>,
}

/// The same scenario and seed always give the same results.
pub(crate) fn simulate(scenario: &Scenario, seed: u64) -> Results<f64> {
    let mut server = Server::new(scenario, seed);
    server.warm_caches();
    server.scheduler.lend_idle_cores(&mut server.state);
    server.state.schedule(server.arrivals.next_after(0), Event::Arrival);
    while let Some(event) = server.state.next_event() {
        server.handle(event);
        if server.state.meter.is_done() || server.state.is_full() {
            break;
        }
    }
    let Server { mut state, mut scheduler, .. } = server;
    scheduler.lender.settle_loans(&mut state);
    let tiles = scheduler.placer.tiles_by_service();
    state.meter.results(&state.processor, &tiles, state.now, state.is_full())
}

impl<'a> Server<'a> {
    fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let settings = &scenario.settings;
        let (placer, lender) = (Placer::new(scenario), Lender::new(scenario, seed));
        let functions = placer.functions.len();
        let meter = Meter::new(settings, functions, lender.own_speed, lender.fed_cores());
        let mut state = State::new(scenario, meter, seed);
        state.processor.classes = placer.classes(scenario);
        Self {
            state,
            arrivals: Arrivals::new(scenario, seed),
            scheduler: Scheduler::new(settings, placer, lender),
            offloader: Offloader::new(settings, functions),
            network: Network::new(settings),
        }
    }

    fn handle(&mut self, event: Event) {
        let state = &mut self.state;
        match event {
            Event::Arrival => self.arrive(),
            Event::Resume(task, part) => self.resume(task, part),
            Event::Reclaimed(core) => self.scheduler.finish_reclaim(state, core),
            Event::Steal(queue) => self.scheduler.steal_from(state, queue),
            Event::AtAccelerator(task) => self.offloader.reach_accelerator(state, task),
            Event::StageDone(task) => {
                if self.offloader.finish_stage(state, task) {
                    self.resume(task, Part::Accelerator);
                }
            }
        }
    }

    /// A server that has been up for long has run every function, and has used every core. That
    /// would take a large one far more requests than its warm-up has, so each gets its share of cores.
    fn warm_caches(&mut self) {
        let (state, functions) = (&mut self.state, &self.scheduler.placer.functions);
        let width = state.settings.cores_per_queue() as usize;
        let homes = functions.iter().enumerate().flat_map(|(index, function)| {
            let share = if state.settings.scheduler.dedicated { 1 } else { functions.len() };
            let cores =
                function.queues.iter().flat_map(move |queue| queue * width..(queue + 1) * width);
            let count = function.queues.len() * width;
            cores.skip(index % share % count).step_by(share).map(move |core| (index, core))
        });
        let homes = Vec::from_iter(homes);
        for (request, &(index, core)) in (0..).zip(homes.iter().chain(&homes)) {
            let Function { service, tiles, .. } = functions[index];
            let (program, cursor) =
                (&state.scenario.programs[service], &mut Cursor::new(index, request, request));
            state.processor.switch_to(core, index, &tiles);
            state.processor.run(
                core,
                Work { stream: &program.stream, cursor, instructions: program.instructions },
                0.0,
            );
        }
    }
}
