//! Estimates what the whole server draws now, from a fast partial sensor and a slow whole one.
//!
//! RAPL is up to date, but leaves out fans, disks and the supply's losses. The BMC's meter sees all
//! of those, but is seconds late, and may show a mean of several minutes. So the estimate is RAPL
//! plus an offset, and the meter only corrects the offset. Each of its figures is compared with
//! what RAPL counted over the same span, so a change that RAPL has already shown is not counted
//! twice.

use std::collections::VecDeque;

use super::governor::Reading;

/// The supply and the voltage regulators lose about a tenth more of each watt that RAPL counts.
const WALL_WATTS_PER_WATT: f64 = 1.1;
/// A figure's span may have ended up to this many seconds before the figure is first seen.
const LONGEST_DELAY_SECONDS: u32 = 5;
const USUAL_DELAY_SECONDS: f64 = 2.0;
const RAPL_LAG_SECONDS: f64 = 1.5;
/// The averaging intervals that are tried beside the one that the meter names, if it names any.
const USUAL_INTERVALS_SECONDS: [f64; 4] = [1.0, 10.0, 60.0, 300.0];
/// The time constant with which the offset follows the meter.
const OFFSET_SECONDS: f64 = 2.5;
/// A meter's noise and rounding, as a part of its figure.
const METER_NOISE: f64 = 0.015;
/// One figure closes this part of a gap that noise could explain.
const NOISE_WEIGHT: f64 = 0.3;
const MISFIT_MEMORY_SECONDS: f64 = 1800.0;
/// A figure may be recorded this long after it was read.
const LATE_SECONDS: f64 = 10.0;
/// The offset is used for this long after the meter's last figure.
pub const OFFSET_KEPT_SECONDS: f64 = 600.0;

/// A figure of the whole server's draw. Times are seconds on a steady clock.
#[derive(Clone, Copy, Debug)]
pub struct MeterReading {
    pub watts: f64,
    /// What the meter says that it averages over.
    pub interval_seconds: Option<f64>,
    pub read_at: f64,
    /// Without RAPL, the figure stands for the draw until then.
    pub expires_at: f64,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Basis {
    /// The meter, with RAPL or alone.
    Meter,
    /// RAPL and the operator's margin.
    Margin,
}

#[derive(Clone, Debug, Default)]
pub struct DrawEstimator {
    log: EnergyLog,
    rapl_watts: Option<f64>,
    meter: Option<MeterReading>,
    /// Empty until both sensors have given a figure.
    fits: Vec<Fit>,
    /// The index of the fit in use.
    chosen: usize,
}

/// RAPL's recent energy.
#[derive(Clone, Debug, Default)]
struct EnergyLog {
    /// Times, each with the joules counted until then.
    points: VecDeque<(f64, f64)>,
    /// The first sample. The draw before it is unknown, and is taken to have been the same.
    first_watts: f64,
}

/// The offset as it would be if the meter averaged over one particular interval.
#[derive(Clone, Copy, Debug)]
struct Fit {
    interval_seconds: f64,
    /// RAPL's mean over the latest figure's span.
    rapl_watts: f64,
    offset_watts: f64,
    /// The offset by the latest figure, which `offset_watts` approaches.
    latest_watts: f64,
    /// Follows `latest_watts`, but only where that moves by more than the meter's noise.
    steady_watts: f64,
    /// How far `steady_watts` has moved lately. With the wrong interval, every change of load moves
    /// it.
    misfit_watts: f64,
}

impl EnergyLog {
    fn record(&mut self, now: f64, watts: f64, kept_seconds: f64) {
        match self.points.back() {
            None => {
                self.first_watts = watts;
                self.points.push_back((now, 0.0));
            }
            Some(&(then, joules)) if now > then => {
                self.points.push_back((now, joules + watts * (now - then)));
            }
            Some(_) => {}
        }
        while self.points.get(1).is_some_and(|&(then, _)| then < now - kept_seconds) {
            self.points.pop_front();
        }
    }

    fn seconds(&self) -> f64 {
        self.points.back().zip(self.points.front()).map_or(0.0, |(last, first)| last.0 - first.0)
    }

    fn joules_at(&self, time: f64) -> f64 {
        let next = self.points.partition_point(|&(then, _)| then < time);
        let (end, joules) = self.points[next];
        let watts = match next.checked_sub(1).map(|previous| self.points[previous]) {
            Some((start, before)) => (joules - before) / (end - start),
            None => self.first_watts,
        };
        joules - watts * (end - time)
    }

    /// The mean over `seconds` until `end`, or until the last sample if that is earlier.
    fn mean_watts(&self, end: f64, seconds: f64) -> f64 {
        let end = self.points.back().map_or(end, |last| last.0.min(end));
        (self.joules_at(end) - self.joules_at(end - seconds)) / seconds
    }

    /// The offset that a figure implies, if its span ended `delay` seconds before it was read.
    fn offset_watts(&self, meter: &MeterReading, interval_seconds: f64, delay: f64) -> f64 {
        meter.watts - WALL_WATTS_PER_WATT * self.mean_watts(meter.read_at - delay, interval_seconds)
    }
}

impl Fit {
    fn new(log: &EnergyLog, meter: &MeterReading, interval_seconds: f64) -> Self {
        let watts = log.offset_watts(meter, interval_seconds, USUAL_DELAY_SECONDS);
        Self {
            interval_seconds,
            rapl_watts: (meter.watts - watts) / WALL_WATTS_PER_WATT,
            offset_watts: watts,
            latest_watts: watts,
            steady_watts: watts,
            misfit_watts: 0.0,
        }
    }

    /// The delay is unknown, so a figure gives a range of offsets. The offset takes a small step
    /// towards the middle of that, and moves further only if no delay would explain the figure.
    fn learn(&mut self, log: &EnergyLog, meter: &MeterReading) {
        let delays = (0..=2 * LONGEST_DELAY_SECONDS).map(|halves| f64::from(halves) / 2.0);
        let offsets = delays.map(|delay| log.offset_watts(meter, self.interval_seconds, delay));
        let mut offsets = Vec::from_iter(offsets);
        offsets.sort_by(f64::total_cmp);
        let [least, middle, most] = [0, offsets.len() / 2, offsets.len() - 1].map(|it| offsets[it]);
        let noise = METER_NOISE * meter.watts;
        // Too low an offset takes the server over its share, so steps down are the smaller.
        let step = NOISE_WEIGHT * (middle - self.latest_watts).clamp(-noise / 3.0, noise);
        let slack = (1.0 - NOISE_WEIGHT) * noise;
        self.latest_watts = (self.latest_watts + step).clamp(least - slack, most + slack);
        self.rapl_watts = (meter.watts - self.latest_watts) / WALL_WATTS_PER_WATT;
        let steady = self.steady_watts.clamp(least - noise, most + noise);
        self.misfit_watts += (steady - std::mem::replace(&mut self.steady_watts, steady)).abs();
    }

    /// The losses are only a guess, so no saving in them is counted until the meter shows it.
    fn draw_watts(&self, rapl_watts: f64) -> f64 {
        let losses = (WALL_WATTS_PER_WATT - 1.0) * rapl_watts.max(self.rapl_watts);
        rapl_watts + losses + self.offset_watts
    }

    fn pass(&mut self, seconds: f64) {
        let gap = self.offset_watts - self.latest_watts;
        self.offset_watts = self.latest_watts + gap * (-seconds / OFFSET_SECONDS).exp();
        self.misfit_watts *= (-seconds / MISFIT_MEMORY_SECONDS).exp();
    }
}

impl DrawEstimator {
    /// `watts` is RAPL's mean since the last call, or `None` if it cannot be read.
    pub fn record_rapl(&mut self, now: f64, watts: Option<f64>) {
        self.rapl_watts = watts;
        let Some(watts) = watts else { return };
        let seconds = self.log.points.back().map_or(0.0, |last| now - last.0);
        let longest = self.intervals().fold(0.0, f64::max);
        self.log.record(now, watts, longest + f64::from(LONGEST_DELAY_SECONDS) + LATE_SECONDS);
        self.start_fits();
        self.fits.iter_mut().for_each(|fit| fit.pass(seconds));
    }

    /// A meter repeats its figure until it has another, and for ever if its BMC has hung. So only a
    /// figure that differs from the last is learnt from.
    pub fn record_meter(&mut self, meter: MeterReading) {
        let last = self.meter.replace(meter);
        if last.is_some_and(|last| last.interval_seconds != meter.interval_seconds) {
            self.fits.clear();
        }
        self.start_fits();
        if self.rapl_watts.is_none() || last.is_some_and(|last| last.watts == meter.watts) {
            return;
        }
        self.fits.iter_mut().for_each(|fit| fit.learn(&self.log, &meter));
        for (index, fit) in self.fits.iter().enumerate() {
            if fit.misfit_watts + METER_NOISE * meter.watts < self.fits[self.chosen].misfit_watts {
                self.chosen = index;
            }
        }
    }

    fn intervals(&self) -> impl Iterator<Item = f64> + use<> {
        let named = self.meter.and_then(|meter| meter.interval_seconds);
        named.into_iter().chain(USUAL_INTERVALS_SECONDS)
    }

    fn start_fits(&mut self) {
        let Some(meter) = self.meter.filter(|_| self.fits.is_empty() && self.rapl_watts.is_some())
        else {
            return;
        };
        self.fits = self.intervals().map(|seconds| Fit::new(&self.log, &meter, seconds)).collect();
        self.chosen = 0;
    }

    /// How long ago the meter last gave a figure.
    pub fn meter_age_seconds(&self, now: f64) -> Option<f64> {
        self.meter.map(|meter| now - meter.read_at)
    }

    /// `margin_watts` is the operator's figure for what RAPL leaves out.
    pub fn estimate(&self, now: f64, margin_watts: Option<f64>) -> Option<(Reading, Basis)> {
        let age = self.meter_age_seconds(now).unwrap_or(f64::INFINITY);
        let Some(rapl) = self.rapl_watts else {
            let meter = self.meter.filter(|meter| now < meter.expires_at)?;
            let lag_seconds = age + USUAL_DELAY_SECONDS + meter.interval_seconds.unwrap_or(0.0);
            return Some((Reading { watts: meter.watts, lag_seconds }, Basis::Meter));
        };
        let fit = self.fits.get(self.chosen).filter(|_| age < OFFSET_KEPT_SECONDS);
        // Until the log covers the meter's interval, the offset rests on a guess.
        let is_sure = fit.is_some_and(|fit| self.log.seconds() >= fit.interval_seconds);
        let least = if is_sure { rapl } else { WALL_WATTS_PER_WATT * rapl };
        let by_meter = fit.map(|fit| fit.draw_watts(rapl).max(least));
        let by_margin = margin_watts.filter(|_| !is_sure).map(|margin| rapl + margin);
        let both = [by_margin.zip(Some(Basis::Margin)), by_meter.zip(Some(Basis::Meter))];
        let (watts, basis) = both.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((Reading { watts, lag_seconds: RAPL_LAG_SECONDS }, basis))
    }
}
