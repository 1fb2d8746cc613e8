//! Moves a task along its path: arriving, running, waiting, calling, forking and replying.

use rand::{Rng, RngCore, SeedableRng};

use super::task::{Part, Phase, Role, Task, TaskId};
use super::{Event, Server};
use crate::cpu::Work;
use crate::numbers::{Picos, Random, from_us, skewed, to_duration, varied};
use crate::scenario::path::Step;
use crate::scenario::settings::Service;
use crate::stream::Cursor;

impl<'a> Server<'a> {
    pub(super) fn service_of(&self, task: TaskId) -> &'a Service {
        &self.settings.service[self.functions[self.tasks[task].function].service]
    }

    pub(super) fn arrive(&mut self) {
        let (function, random) = self.arrivals.request();
        let quarter = self.count_arrival();
        let task = self.create(Role::Request { quarter }, function, random);
        self.tasks[task].deadline =
            self.now.saturating_add(from_us(self.service_of(task).deadline_us));
        self.sleep(task, from_us(self.settings.network.remote_us / 2.0), Part::Network);
        if self.meter.wants_arrivals() {
            let next = self.arrivals.next_after(self.now);
            self.schedule(next, Event::Arrival);
        }
    }

    fn add(&mut self, task: Task) -> TaskId {
        let Some(free) = self.free_tasks.pop() else {
            self.tasks.push(task);
            return self.tasks.len() - 1;
        };
        self.tasks[free] = task;
        free
    }

    fn create(&mut self, role: Role, function: usize, mut random: Random) -> TaskId {
        let index = self.functions[function].service;
        let (service, program) = (&self.settings.service[index], &self.scenario.programs[index]);
        self.functions[function].started += 1;
        let queue = self.place(function);
        let task = Task {
            role,
            phase: Phase::Arriving,
            function,
            step: 0,
            end: program.steps.len(),
            children: 0,
            home: queue,
            queue,
            is_overflowed: false,
            is_refused: false,
            core: None,
            expected: 0,
            patient_until: 0,
            deadline: 0,
            spent: Default::default(),
            accounted: self.now,
            instructions: program.instructions_per_step * varied(service.spread, &mut random),
            message_bytes: service.message_kib
                * 1024.0
                * skewed(service.message_sigma, &mut random),
            is_compressed: random.random_bool(service.compressed),
            passage: Default::default(),
            cursor: Cursor::new(
                function,
                self.functions[function].started as u64,
                random.next_u64(),
            ),
            random,
        };
        self.add(task)
    }

    pub(super) fn sleep(&mut self, task: TaskId, span: Picos, part: Part) {
        self.after(span, Event::Resume(task, part));
    }

    pub(super) fn resume(&mut self, task: TaskId, part: Part) {
        self.tasks[task].charge(part, self.now);
        let phase = self.tasks[task].phase;
        match phase {
            Phase::Arriving if !self.admit(task) => {
                self.tasks[task].is_refused = true;
                self.reply(task);
            }
            Phase::Replying => self.finish(task),
            _ => {
                self.tasks[task].phase = Phase::Working;
                while self.take_step(task) {}
            }
        }
    }

    pub(super) fn step_of(&self, task: TaskId) -> Option<Step> {
        let Task { function, step, end, .. } = self.tasks[task];
        self.scenario.programs[self.functions[function].service].steps[..end].get(step).copied()
    }

    /// Returns whether the task can take another at once.
    fn take_step(&mut self, task: TaskId) -> bool {
        let Some(step) = self.step_of(task) else {
            self.leave_accelerators(task);
            self.vacate(task);
            self.reply(task);
            return false;
        };
        match step {
            Step::IfCompressed(_) if !self.tasks[task].is_compressed => {}
            Step::IfPlain(_) if self.tasks[task].is_compressed => {}
            Step::Branch | Step::Transform | Step::NextTrace => self.tasks[task].passage.note(step),
            Step::Stage(accelerator)
            | Step::IfCompressed(accelerator)
            | Step::IfPlain(accelerator) => {
                return self.stage(task, accelerator);
            }
            Step::Cpu if self.bring_to_core(task) => return self.compute(task),
            Step::Cpu => return false,
            Step::Wait | Step::Call(_) | Step::Fork { .. } => return self.block(task, step),
        }
        self.tasks[task].step += 1;
        true
    }

    fn compute(&mut self, id: TaskId) -> bool {
        let task = &mut self.tasks[id];
        let (core, function) = (task.core.expect("it has one"), &mut self.functions[task.function]);
        let warmth = self.processor.estimate(core, task.function, &function.tiles).warmth;
        let change =
            self.clock.span(self.processor.switch_to(core, task.function, &function.tiles));
        let stream = &self.scenario.programs[function.service].stream;
        let flushing = self.clock.cycles(self.cores[core].flushed_at.saturating_sub(self.now));
        let work = Work { stream, cursor: &mut task.cursor, instructions: task.instructions };
        let cost = self.processor.run(core, work, flushing);
        let stall = self.network.carry_misses(
            self.network.node_of(core),
            &cost,
            self.now,
            &mut self.random,
        );
        let crowding =
            self.network.wait_behind(self.batch.memory_load(self.meter.batch_cores), &cost);
        let (stall, running) = (stall.saturating_add(crowding), self.clock.span(cost.cycles));

        function.times.observe(warmth, to_duration(change.saturating_add(running)));
        self.meter.count_work(task.instructions, cost.cycles);
        task.step += 1;
        task.charge(Part::Switch, self.now.saturating_add(change));
        task.charge(Part::Network, task.accounted.saturating_add(stall));
        let end = task.accounted.saturating_add(running);
        self.schedule(end, Event::Resume(id, Part::Cpu));
        false
    }

    fn block(&mut self, task: TaskId, step: Step) -> bool {
        self.leave_accelerators(task);
        self.tasks[task].step += 1;
        match step {
            Step::Call(service) => {
                self.release_core(task);
                let mut random = Random::from_rng(&mut self.tasks[task].random);
                let instance = random.random_range(0..self.settings.service[service].instances);
                let function = self.first_functions[service] + instance as usize;
                let child = self.create(Role::Call { parent: task }, function, random);
                (self.tasks[task].children, self.tasks[child].deadline) =
                    (1, self.tasks[task].deadline);
                let span = self.send(task, child, self.tasks[child].message_bytes);
                self.sleep(child, span, Part::Network);
            }
            Step::Fork { width, end } => self.fork(task, width, end),
            _ => {
                self.release_core(task);
                let service = self.service_of(task);
                let wait_us =
                    service.wait_us * varied(service.wait_spread, &mut self.tasks[task].random);
                self.sleep(task, from_us(wait_us + self.settings.network.remote_us), Part::Backend);
            }
        }
        false
    }

    /// The first branch inherits the core.
    fn fork(&mut self, parent: TaskId, width: u32, end: usize) {
        for _ in 0..width {
            let task = &mut self.tasks[parent];
            let (random, core) = (Random::from_rng(&mut task.random), task.core.take());
            let (role, spent) = (Role::Branch { parent }, Default::default());
            let branch = Task { role, end, core, spent, random, ..task.clone() };
            let branch = self.add(branch);
            self.sleep(branch, 0, Part::Cpu);
        }
        (self.tasks[parent].step, self.tasks[parent].children) = (end, width);
    }

    fn send(&mut self, from: TaskId, to: TaskId, bytes: f64) -> Picos {
        let width = self.settings.cores_per_queue() as usize;
        let [from, to] =
            [from, to].map(|task| self.network.node_of(self.tasks[task].queue * width));
        self.network.send(from, to, bytes, self.now)
    }

    fn reply(&mut self, task: TaskId) {
        self.tasks[task].phase = Phase::Replying;
        let span = match self.tasks[task].role {
            Role::Request { .. } => from_us(self.settings.network.remote_us / 2.0),
            Role::Call { parent } => self.send(task, parent, self.tasks[task].message_bytes),
            Role::Branch { .. } => 0,
        };
        self.sleep(task, span, Part::Network);
    }

    /// A parent's time was spent as its last child's was.
    fn finish(&mut self, task: TaskId) {
        self.free_tasks.push(task);
        let Task { role, spent, is_refused, .. } = self.tasks[task];
        let (Role::Call { parent: id } | Role::Branch { parent: id }) = role else {
            return self.count_reply(task);
        };
        let parent = &mut self.tasks[id];
        parent.is_refused |= is_refused;
        parent.children -= 1;
        if parent.children == 0 {
            parent.spent.iter_mut().zip(spent).for_each(|(sum, more)| *sum += more);
            parent.accounted = self.now;
            self.sleep(id, 0, Part::Cpu);
        }
    }
}
