//! Moves a task along its path: arriving, running, waiting, calling, forking and replying.

use rand::{Rng, RngCore, SeedableRng};

use super::Server;
use super::placement::Function;
use super::state::Event;
use super::task::{Part, Phase, Role, Task, TaskId};
use crate::cpu::Work;
use crate::numbers::{Picos, Random, from_us, skewed, to_duration, varied};
use crate::scenario::path::Step;
use crate::stream::Cursor;

impl Server<'_> {
    pub(super) fn arrive(&mut self) {
        let (function, random) = self.arrivals.request();
        if self.state.meter.is_at_edge() {
            self.scheduler.lender.settle_loans(&mut self.state);
        }
        let quarter = self.state.meter.count_arrival(&mut self.state.processor);
        let task = self.create(Role::Request { quarter }, function, random);
        let state = &mut self.state;
        state.sleep(task, from_us(state.settings.network.remote_us / 2.0), Part::Network);
        if state.meter.wants_arrivals() {
            state.schedule(self.arrivals.next_after(state.now), Event::Arrival);
        }
    }

    fn create(&mut self, role: Role, function: usize, mut random: Random) -> TaskId {
        let state = &mut self.state;
        let queue = self.scheduler.place(state, function);
        let Function { service: index, started, .. } = self.scheduler.placer.functions[function];
        let (service, program) = (&state.settings.service[index], &state.scenario.programs[index]);
        let task = Task {
            role,
            phase: Phase::Arriving,
            function,
            service: index,
            step: 0,
            end: program.steps.len(),
            children: 0,
            home: queue,
            queue,
            is_overflowed: false,
            is_refused: false,
            core: None,
            expected: 0,
            stealable_at: 0,
            deadline: state.now.saturating_add(from_us(service.deadline_us)),
            spent: Default::default(),
            accounted: state.now,
            instructions: program.instructions_per_step * varied(service.spread, &mut random),
            message_bytes: service.message_kib
                * 1024.0
                * skewed(service.message_sigma, &mut random),
            is_compressed: random.random_bool(service.compressed),
            passage: Default::default(),
            cursor: Cursor::new(function, started as u64, random.next_u64()),
            random,
        };
        state.add(task)
    }

    pub(super) fn resume(&mut self, task: TaskId, part: Part) {
        self.state.tasks[task].charge(part, self.state.now);
        let phase = self.state.tasks[task].phase;
        match phase {
            Phase::Arriving if !self.scheduler.admit(&mut self.state, task) => {
                self.state.tasks[task].is_refused = true;
                self.reply(task);
            }
            Phase::Replying => self.finish(task),
            _ => {
                self.state.tasks[task].phase = Phase::Working;
                while self.take_step(task) {}
            }
        }
    }

    /// Returns whether the task can take another at once.
    fn take_step(&mut self, task: TaskId) -> bool {
        let Self { state, scheduler, offloader, .. } = self;
        let Some(step) = state.step_of(task) else {
            offloader.leave_accelerators(state, task);
            scheduler.vacate(state, task);
            self.reply(task);
            return false;
        };
        if state.tasks[task].pass_if_instant(step) {
            return true;
        }
        match step {
            Step::Stage(next) | Step::IfCompressed(next) | Step::IfPlain(next) => {
                offloader.stage(state, scheduler, task, next);
            }
            Step::Cpu if offloader.bring_to_core(state, scheduler, task) => self.compute(task),
            Step::Wait | Step::Call(_) | Step::Fork { .. } => self.block(task, step),
            // It is on its way to a core.
            _ => {}
        }
        false
    }

    fn compute(&mut self, id: TaskId) {
        let Self { state, scheduler, network, .. } = self;
        let task = &mut state.tasks[id];
        let core = task.core.expect("it has one");
        let function = &mut scheduler.placer.functions[task.function];
        let warmth = function.estimate(&state.processor, core).warmth;
        let change =
            state.clock.span(state.processor.switch_to(core, task.function, &function.tiles));
        let stream = &state.scenario.programs[task.service].stream;
        let flushing = state.clock.cycles(scheduler.lender.flush_left(core, state.now));
        let work = Work { stream, cursor: &mut task.cursor, instructions: task.instructions };
        let cost = state.processor.run(core, work, flushing);
        let stall =
            network.carry_misses(network.node_of(core), &cost, state.now, &mut state.random);
        let crowding =
            network.wait_behind(scheduler.lender.memory_load(state.meter.batch_cores), &cost);
        let (stall, running) = (stall.saturating_add(crowding), state.clock.span(cost.cycles));

        function.times.observe(warmth, to_duration(change.saturating_add(running)));
        state.meter.count_work(task.instructions, cost.cycles);
        task.step += 1;
        task.charge(Part::Switch, state.now.saturating_add(change));
        task.charge(Part::Network, task.accounted.saturating_add(stall));
        let end = task.accounted.saturating_add(running);
        state.schedule(end, Event::Resume(id, Part::Cpu));
    }

    fn block(&mut self, id: TaskId, step: Step) {
        let state = &mut self.state;
        self.offloader.leave_accelerators(state, id);
        state.tasks[id].step += 1;
        if let Step::Fork { width, end } = step {
            return self.fork(id, width, end);
        }
        self.scheduler.release_core(state, id);
        if let Step::Call(service) = step {
            return self.call(id, service);
        }
        let task = &mut state.tasks[id];
        let service = &state.settings.service[task.service];
        let wait_us = service.wait_us * varied(service.wait_spread, &mut task.random);
        state.sleep(id, from_us(wait_us + state.settings.network.remote_us), Part::Backend);
    }

    fn call(&mut self, parent: TaskId, service: usize) {
        let mut random = Random::from_rng(&mut self.state.tasks[parent].random);
        let instance = random.random_range(0..self.state.settings.service[service].instances);
        let function = self.scheduler.placer.firsts[service] + instance as usize;
        let child = self.create(Role::Call { parent }, function, random);
        self.state.tasks[parent].children = 1;
        self.state.tasks[child].deadline = self.state.tasks[parent].deadline;
        let span = self.send(parent, child, self.state.tasks[child].message_bytes);
        self.state.sleep(child, span, Part::Network);
    }

    /// The first branch inherits the core.
    fn fork(&mut self, parent: TaskId, width: u32, end: usize) {
        for _ in 0..width {
            let task = &mut self.state.tasks[parent];
            let (random, core) = (Random::from_rng(&mut task.random), task.core.take());
            let (role, spent) = (Role::Branch { parent }, Default::default());
            let branch = Task { role, end, core, spent, random, ..task.clone() };
            let branch = self.state.add(branch);
            self.state.sleep(branch, 0, Part::Cpu);
        }
        (self.state.tasks[parent].step, self.state.tasks[parent].children) = (end, width);
    }

    fn send(&mut self, from: TaskId, to: TaskId, bytes: f64) -> Picos {
        let width = self.state.settings.cores_per_queue() as usize;
        let [from, to] =
            [from, to].map(|task| self.network.node_of(self.state.tasks[task].queue * width));
        self.network.send(from, to, bytes, self.state.now)
    }

    fn reply(&mut self, task: TaskId) {
        self.state.tasks[task].phase = Phase::Replying;
        let span = match self.state.tasks[task].role {
            Role::Request { .. } => from_us(self.state.settings.network.remote_us / 2.0),
            Role::Call { parent } => self.send(task, parent, self.state.tasks[task].message_bytes),
            Role::Branch { .. } => 0,
        };
        self.state.sleep(task, span, Part::Network);
    }

    /// A parent's time was spent as its last child's was.
    fn finish(&mut self, task: TaskId) {
        let state = &mut self.state;
        state.free_tasks.push(task);
        let Task { role, spent, is_refused, .. } = state.tasks[task];
        let (Role::Call { parent: id } | Role::Branch { parent: id }) = role else {
            return state.meter.count_reply(&state.tasks[task], state.now);
        };
        let parent = &mut state.tasks[id];
        parent.is_refused |= is_refused;
        parent.children -= 1;
        if parent.children == 0 {
            parent.spent.iter_mut().zip(spent).for_each(|(sum, more)| *sum += more);
            parent.accounted = state.now;
            state.sleep(id, 0, Part::Cpu);
        }
    }
}
