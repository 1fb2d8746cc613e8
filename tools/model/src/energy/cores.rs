//! The cores: what each runs, how fast, and what that costs.

use manx_policy::pacing::frequencies::FrequencyTable;

use super::settings::Machine;

/// Linux's measure of a core's use halves in this long.
const UTILISATION_HALF_LIFE_SECONDS: f64 = 0.032;

#[derive(Clone, Debug, Default)]
pub(super) struct Core {
    pub call: Option<u64>,
    pub level: usize,
    /// A level that has been asked for, and when it takes effect.
    pending: Option<(usize, f64)>,
    pub idle_since: f64,
    /// The recent share of the top frequency's cycles that it has used.
    pub utilisation: f64,
}

#[derive(Debug)]
pub(super) struct Cores<'a> {
    machine: &'a Machine,
    frequencies: &'a FrequencyTable,
    pub all: Vec<Core>,
    pub joules: f64,
    pub busy_seconds: f64,
    /// Over the busy time.
    pub mhz_seconds: f64,
    pub changes: u64,
}

impl<'a> Cores<'a> {
    pub fn new(machine: &'a Machine, frequencies: &'a FrequencyTable) -> Self {
        let core = Core { level: frequencies.top(), ..Core::default() };
        Self {
            machine,
            frequencies,
            all: vec![core; machine.cores],
            joules: 0.0,
            busy_seconds: 0.0,
            mhz_seconds: 0.0,
            changes: 0,
        }
    }

    /// A change that is under way takes the newer level, and no longer.
    pub fn set_level(&mut self, core: usize, level: usize, now: f64) {
        let (core, delay) = (&mut self.all[core], f64::from(self.machine.switch_us) / 1e6);
        let at = core.pending.map_or(now + delay, |(_, at)| at);
        core.pending = (level != core.level).then_some((level, at));
    }

    pub fn next_change(&self) -> f64 {
        self.all
            .iter()
            .filter_map(|core| core.pending)
            .map(|(_, at)| at)
            .fold(f64::INFINITY, f64::min)
    }

    /// Takes them through `seconds`, which end at `now`.
    pub fn advance(&mut self, seconds: f64, now: f64, is_measured: bool) {
        let kept = (-seconds / UTILISATION_HALF_LIFE_SECONDS).exp2();
        let (measured, idle) = (if is_measured { seconds } else { 0.0 }, self.machine.law.idle);
        let top = f64::from(self.frequencies.levels[self.frequencies.top()].khz.0);
        for core in &mut self.all {
            let (level, busy) =
                (self.frequencies.levels[core.level], f64::from(core.call.is_some()));
            core.utilisation +=
                (busy * f64::from(level.khz.0) / top - core.utilisation) * (1.0 - kept);
            self.joules +=
                measured * self.machine.core_watts * (idle + busy * (1.0 - idle) * level.power);
            self.busy_seconds += measured * busy;
            self.mhz_seconds += measured * busy * f64::from(level.khz.0) / 1e3;
            if let Some((level, _)) = core.pending.take_if(|(_, at)| *at <= now) {
                core.level = level;
                self.changes += u64::from(is_measured);
            }
        }
    }
}
