//! Puts calls on cores, and sets the cores' frequencies by each policy.
//!
//! Ordinary calls, which under the other policies is all of them, run earliest deadline first.

use manx_policy::pacing::Step;
use manx_types::CoreId;

use super::Policy;
use super::simulation::{Call, Simulation};

/// schedutil runs at every tick and switch, and asks for this much more than is being used.
const TICK_SECONDS: f64 = 0.004;
const HEADROOM: f64 = 1.25;

impl Simulation<'_> {
    pub(super) fn take_off_core(&mut self, id: u64) {
        if let Some(core) = self.calls.get_mut(&id).and_then(|call| call.core.take()) {
            (self.cores.all[core].call, self.cores.all[core].idle_since) = (None, self.now);
        }
    }

    fn put_on_core(&mut self, id: u64, core: usize) {
        self.take_off_core(id);
        self.cores.all[core].call.into_iter().for_each(|other| self.take_off_core(other));
        let call = self.calls.get_mut(&id).expect("it is ready");
        if call.last_core.replace(core).is_some_and(|last| last != core) {
            call.work_left += self.settings.machine.move_us / 1e6;
        }
        (call.core, self.cores.all[core].call) = (Some(core), Some(id));
    }

    fn place_ordinary(&mut self) {
        let count = self.cores.all.len();
        let is_running = |id: &u64| self.calls[id].core.is_some();
        let ids = || self.ordinary.iter().map(|&(_, id)| id);
        let coming = Vec::from_iter(ids().take(count).filter(|id| !is_running(id)));
        let going = Vec::from_iter(ids().skip(count).filter(is_running).take(coming.len()));
        going.into_iter().for_each(|id| self.take_off_core(id));
        for id in coming {
            let (cores, last) = (&self.cores.all, self.calls[&id].last_core);
            let open = (0..count)
                .filter(|&core| cores[core].call.is_none_or(|it| self.calls[&it].is_paced));
            let cost = |&core: &usize| {
                (cores[core].call.is_some(), Some(core) != last, cores[core].idle_since.to_bits())
            };
            open.min_by_key(cost).into_iter().for_each(|core| self.put_on_core(id, core));
        }
    }

    pub(super) fn schedule(&mut self) {
        self.place_ordinary();
        match self.policy {
            Policy::FullSpeed => {}
            Policy::Schedutil => self.follow_utilisation(),
            Policy::PerRequest => self.follow_deadlines(),
            Policy::Shipped => self.follow_pacer(),
        }
    }

    fn follow_utilisation(&mut self) {
        if self.now >= self.next_tick {
            self.next_tick = self.now + TICK_SECONDS;
        }
        for core in 0..self.cores.all.len() {
            let wanted = HEADROOM * self.cores.all[core].utilisation;
            let level = self.slowness.iter().position(|slowness| wanted * (1.0 + slowness) <= 1.0);
            self.cores.set_level(core, level.unwrap_or(self.frequencies.top()), self.now);
        }
    }

    /// Each call gets the lowest frequency that ends it in time, knowing its length exactly. They
    /// all go faster if a call that waits for a core needs them to.
    fn follow_deadlines(&mut self) {
        let (count, top) = (self.cores.all.len(), self.frequencies.top());
        let switch = f64::from(self.frequencies.switch_us) / 1e6;
        let lowest = |call: &Call, [ahead, sensitive]: [f64; 2]| {
            let (work, blocked) = call.left();
            let room = call.due - self.now - blocked - switch;
            let fits = |slowness: &f64| {
                ahead + work + (sensitive + work * call.sensitivity) * slowness <= room
            };
            self.slowness.iter().position(fits).unwrap_or(top)
        };
        let (mut ahead, mut floor, mut levels) = ([0.0; 2], 0, Vec::new());
        for call in self.ordinary.iter().map(|(_, id)| &self.calls[id]) {
            match call.core {
                Some(core) => levels.push((core, lowest(call, [0.0; 2]))),
                None => floor = lowest(call, ahead).max(floor),
            }
            let share = call.left().0 / count as f64;
            ahead = [ahead[0] + share, ahead[1] + share * call.sensitivity];
        }
        for (core, level) in levels {
            self.cores.set_level(core, level.max(floor), self.now);
        }
    }

    fn follow_pacer(&mut self) {
        let (Some(mut pacer), mut steps) = (self.pacer.take(), Vec::new()) else { return };
        loop {
            let taken = self.ordinary.iter().filter_map(|(_, id)| self.calls[id].core);
            pacer.set_taken(taken.map(CoreId).collect());
            pacer.plan(&mut steps);
            let waiting = self.ordinary.len();
            for step in steps.drain(..) {
                match step {
                    Step::Run { job, core } => self.put_on_core(job.0, core.0),
                    Step::Hold { job } => self.take_off_core(job.0),
                    Step::Dismiss { job } => {
                        let call = self.calls.get_mut(&job.0).expect("it is ready");
                        (call.is_paced, call.updates_history) = (false, false);
                        self.ordinary.insert(call.key(job.0));
                        self.take_off_core(job.0);
                    }
                }
            }
            if self.ordinary.len() == waiting {
                break;
            }
            self.place_ordinary();
        }
        for setting in pacer.take_settings().into_iter().flatten() {
            let level = self.frequencies.levels.partition_point(|level| level.khz < setting.khz);
            setting.cores.iter().for_each(|core| self.cores.set_level(core.0, level, self.now));
        }
        self.pacer = Some(pacer);
    }
}
