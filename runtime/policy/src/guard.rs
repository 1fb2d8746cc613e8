//! Protects one Primary's tail latency, by throttling Harvest work while the Primary is delayed.

use std::time::Duration;

use manx_types::lending::MAX_THRESHOLD_US;

use crate::tiles::region;

/// A window of measurement closes once the Primary has been scheduled this many times, or after
/// `LONGEST_WINDOW`. The mean is always divided by at least this many, so that one late wake of a
/// mostly idle Primary does not look like a trend.
const WINDOW_TURNS: u64 = 50;
const LONGEST_WINDOW: Duration = Duration::from_secs(2);
/// A Primary's own reports replace the run-queue delay, until none has come for this long.
const REPORT_LIFE: Duration = Duration::from_secs(10);
/// A delay of this many times the limit skips levels: first to the smallest cache region, and then
/// to lending nothing.
const SEVERE: f64 = 4.0;
/// A delay within this many windows of relaxing is blamed on relaxing, however long they took.
const RELAPSE_WINDOWS: u32 = 4;
const MAX_RELAX_FACTOR: u32 = 16;

/// How far harvesting is held back.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Throttle {
    /// How often the harvest region is halved.
    pub region_step: u32,
    pub threshold_us: u32,
    pub buffer_cores: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub configured: Throttle,
    pub cores: usize,
    /// Whether an idle threshold can be enforced, which only the manx_lend module does.
    pub has_threshold: bool,
    pub has_region: bool,
    pub max_delay: Duration,
    pub latency_target: Option<Duration>,
    pub relax_after: Duration,
}

/// What happened since the last observation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub waited: Duration,
    pub turns: u64,
    pub worst_report: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Guard {
    level: usize,
    window: Observation,
    window_began: Duration,
    reported_at: Option<Duration>,
    bad_windows: u32,
    calm_since: Duration,
    /// When it last relaxed by a level, and how many windows have closed since.
    relaxed: Option<(Duration, u32)>,
    /// How often relaxing has brought the delay back. Each time doubles the wait before relaxing.
    relapses: u32,
    /// The pressure that remained while nothing was lent, and which Harvest work thus did not
    /// cause.
    floor: f64,
}

impl Limits {
    fn region_steps(&self) -> usize {
        if self.has_region { region::STEPS as usize } else { 0 }
    }

    /// The levels of throttling, from what is configured to lending nothing, mildest first.
    fn levels(&self) -> Vec<Throttle> {
        let mut step = self.configured;
        step.buffer_cores = step.buffer_cores.min(self.cores);
        let lendable = self.cores - step.buffer_cores;
        let mut levels = vec![step];
        for _ in 0..self.region_steps() {
            step.region_step += 1;
            levels.push(step);
        }
        for least_us in [200, 2000].into_iter().filter(|_| self.has_threshold && lendable > 0) {
            step.threshold_us = (step.threshold_us * 4).clamp(least_us, MAX_THRESHOLD_US);
            levels.push(step);
        }
        for still_lent in [lendable * 3 / 4, lendable / 2, 0] {
            levels.push(Throttle { buffer_cores: self.cores - still_lent, ..step });
        }
        levels.dedup();
        levels
    }
}

impl Guard {
    pub fn level(&self) -> usize {
        self.level
    }

    pub fn throttle(&self, limits: &Limits) -> Throttle {
        let levels = limits.levels();
        levels[self.level.min(levels.len() - 1)]
    }

    /// `now` counts from any fixed moment.
    pub fn observe(&mut self, limits: &Limits, now: Duration, seen: Observation) {
        let Some(pressure) = self.close_window(limits, now, seen) else { return };
        self.relaxed = self.relaxed.map(|(at, windows)| (at, windows.saturating_add(1)));
        let paused = limits.levels().len() - 1;
        self.level = self.level.min(paused);
        let tolerated = (self.floor * 1.25).max(1.0);
        if pressure <= tolerated {
            self.bad_windows = 0;
            // The floor decays, so that a past overload does not leave the guard insensitive.
            self.floor *= if pressure < self.floor / 2.0 { 0.8 } else { 0.998 };
            return self.relax(limits, now);
        }

        self.calm_since = now;
        self.bad_windows += 1;
        if self.bad_windows < 2 {
            return;
        }
        self.bad_windows = 0;
        if self.level == paused {
            (self.floor, self.relapses) = (pressure, 0);
            return;
        }
        let has_relapsed = self.relaxed.take().is_some_and(|(at, windows)| {
            windows <= RELAPSE_WINDOWS || now - at < limits.relax_after * 2
        });
        self.relapses = if has_relapsed {
            (self.relapses + 1).min(MAX_RELAX_FACTOR.ilog2())
        } else {
            self.relapses
        };
        self.level = match pressure >= SEVERE * tolerated {
            true if self.level < limits.region_steps() => limits.region_steps(),
            true => paused,
            false => self.level + 1,
        };
    }

    fn relax(&mut self, limits: &Limits, now: Duration) {
        if now - self.calm_since < limits.relax_after * (1 << self.relapses) {
            return;
        }
        self.calm_since = now;
        if self.level == 0 {
            self.relapses = self.relapses.saturating_sub(1);
        } else {
            self.level -= 1;
            self.relaxed = Some((now, 0));
        }
    }

    /// The pressure, which is the measured delay divided by its limit. `None` until a window
    /// closes.
    fn close_window(&mut self, limits: &Limits, now: Duration, seen: Observation) -> Option<f64> {
        if let Some((report, target)) = seen.worst_report.zip(limits.latency_target) {
            self.reported_at = Some(now);
            return Some(report.div_duration_f64(target));
        }
        if self.reported_at.is_some_and(|at| now - at < REPORT_LIFE) {
            return None;
        }
        self.window.waited += seen.waited;
        self.window.turns += seen.turns;
        if self.window.turns < WINDOW_TURNS && now - self.window_began < LONGEST_WINDOW {
            return None;
        }
        self.window_began = now;
        let window = std::mem::take(&mut self.window);
        Some(
            window.waited.div_duration_f64(limits.max_delay)
                / window.turns.max(WINDOW_TURNS) as f64,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(250);
    const LIMITS: Limits = Limits {
        configured: Throttle { region_step: 0, threshold_us: 0, buffer_cores: 0 },
        cores: 8,
        has_threshold: true,
        has_region: false,
        max_delay: Duration::from_micros(100),
        latency_target: Some(Duration::from_millis(1)),
        relax_after: Duration::from_secs(2),
    };

    #[derive(Default)]
    struct Trial {
        guard: Guard,
        now: Duration,
    }

    impl Trial {
        /// The throttle after each tick, for a Primary whose delay depends on the last throttle.
        fn run(&mut self, ticks: usize, state: impl Fn(Throttle) -> Observation) -> Vec<Throttle> {
            let tick = |_| {
                self.now += TICK;
                self.guard.observe(&LIMITS, self.now, state(self.guard.throttle(&LIMITS)));
                self.guard.throttle(&LIMITS)
            };
            (0..ticks).map(tick).collect()
        }
    }

    fn delay(us: u64) -> Observation {
        Observation { waited: Duration::from_micros(us * 100), turns: 100, worst_report: None }
    }

    #[test]
    fn it_raises_the_threshold_then_widens_the_buffer_then_pauses_and_relaxes_the_same_way() {
        let mut trial = Trial::default();
        let mut up = trial.run(10, |_| delay(150));
        up.dedup();
        let steps: Vec<_> = up.iter().map(|step| (step.threshold_us, step.buffer_cores)).collect();
        assert_eq!(steps, [(0, 0), (200, 0), (2000, 0), (2000, 2), (2000, 4), (2000, 8)]);
        let mut down = trial.run(60, |_| delay(10));
        down.dedup();
        down.reverse();
        assert_eq!(down, up);
    }

    #[test]
    fn the_region_shrinks_before_any_core_is_withheld_however_bad_the_trouble() {
        let limits = Limits { has_region: true, has_threshold: false, ..LIMITS };
        let steps = |us| {
            let mut guard = Guard::default();
            [1, 2, 3].map(|number| {
                for tick in 0..2 {
                    guard.observe(&limits, TICK * (2 * number + tick), delay(us));
                }
                (guard.throttle(&limits).region_step, guard.throttle(&limits).buffer_cores)
            })
        };
        assert_eq!(steps(150), [(1, 0), (2, 0), (2, 2)]);
        assert_eq!(steps(5000), [(2, 0), (2, 8), (2, 8)]);
    }

    #[test]
    fn one_bad_window_changes_nothing_and_two_severe_ones_pause() {
        let mut trial = Trial::default();
        trial.run(1, |_| delay(5000));
        assert_eq!(trial.run(1, |_| delay(10)), [LIMITS.configured]);
        assert_eq!(trial.run(2, |_| delay(5000))[1].buffer_cores, 8);
    }

    #[test]
    fn it_settles_at_the_step_that_helps_and_probes_below_ever_more_rarely() {
        let hurt = |throttle: Throttle| delay(if throttle.buffer_cores < 2 { 200 } else { 20 });
        let later = Trial::default().run(2000, hurt).split_off(1000);
        assert!(later.iter().all(|throttle| throttle.buffer_cores <= 2));
        assert!(
            (1..30).contains(&later.iter().filter(|throttle| throttle.buffer_cores < 2).count())
        );
    }

    #[test]
    fn delay_that_a_pause_does_not_cure_is_tolerated_until_it_passes() {
        let mut trial = Trial::default();
        let overloaded = trial.run(100, |_| delay(2000));
        assert_eq!((overloaded[1].buffer_cores, overloaded[99]), (8, LIMITS.configured));
        trial.run(20, |_| delay(10));
        assert_ne!(trial.run(2, |_| delay(150))[1], LIMITS.configured);
    }

    #[test]
    fn a_primary_that_reports_rarely_is_probed_ever_more_rarely_too() {
        let (mut guard, mut bad_reports) = (Guard::default(), 0);
        for report in 0..200 {
            let is_hurt = guard.throttle(&LIMITS) == LIMITS.configured;
            bad_reports += u32::from(is_hurt && report >= 100);
            let worst_report = Some(Duration::from_micros(if is_hurt { 1500 } else { 100 }));
            guard.observe(
                &LIMITS,
                Duration::from_secs(3 * report),
                Observation { worst_report, ..delay(0) },
            );
        }
        assert!((1..20).contains(&bad_reports));
    }

    #[test]
    fn reports_outrank_the_delay_until_they_stop() {
        let report = |us, queued_us| Observation {
            worst_report: Some(Duration::from_micros(us)),
            ..delay(queued_us)
        };
        let mut trial = Trial::default();
        assert_eq!(trial.run(4, |_| report(900, 5000))[3], LIMITS.configured);
        assert_eq!(trial.run(2, |_| report(1100, 0))[1].threshold_us, 200);
        assert_eq!(trial.run(30, |_| delay(0))[29].threshold_us, 200);
        assert_eq!(trial.run(20, |_| delay(0))[19], LIMITS.configured);
    }
}
