//! When to take a step up a ladder of restraints, and when to take one down.

use std::time::Duration;

/// A pressure of this much skips steps.
pub(super) const SEVERE: f64 = 4.0;
/// A step is given this long to work, before the next is taken.
const SETTLING: Duration = Duration::from_millis(200);
/// The steps for severe pressure wait longer, since a disk may still be flushing what it was sent.
const SEVERE_SETTLING: Duration = Duration::from_secs(1);
/// Pressure within this many windows of relaxing is blamed on relaxing, however long they took.
const RELAPSE_WINDOWS: u32 = 4;
const MAX_RELAPSES: u32 = 4;

/// A ladder's steps are numbered from zero, which restrains nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// The steps below this one would change nothing at present.
    pub first: usize,
    /// Severe pressure goes straight to the next of these.
    pub stops: [usize; 2],
    /// Only severe pressure goes beyond this step.
    pub mild_end: usize,
    /// Whether any step up to `mild_end` would hold the jobs back at present.
    pub do_mild_steps_bind: bool,
    pub last: usize,
    /// Whether one step too few hurts so much that the first bad window after relaxing undoes it.
    pub is_steep: bool,
    /// Each relapse multiplies the wait before the next try by this.
    pub backoff: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Ladder {
    pub step: usize,
    climbed_at: Option<Duration>,
    bad_windows: u32,
    calm_since: Duration,
    /// When it last relaxed by a step, and how many windows have closed since.
    relaxed: Option<(Duration, u32)>,
    /// How often relaxing has brought the pressure back, and the step that it then went back to.
    /// Each time lengthens the wait before relaxing from that step.
    relapses: u32,
    relapse_step: usize,
    /// The pressure that remained at the last step, and which Harvest work thus did not cause.
    floor: f64,
}

impl Ladder {
    pub fn has_seen_trouble(&self) -> bool {
        self.bad_windows > 0
    }

    /// Takes one window's pressure. Unless it `is_certain`, it takes two bad windows to climb.
    pub fn observe(
        &mut self,
        shape: &Shape,
        relax_after: Duration,
        now: Duration,
        (pressure, is_certain): (f64, bool),
    ) {
        self.relaxed = self.relaxed.map(|(at, windows)| (at, windows.saturating_add(1)));
        self.step = self.step.min(shape.last);
        let tolerated = (self.floor * 1.25).max(1.0);
        if pressure <= tolerated {
            self.bad_windows = 0;
            // The floor decays, so that a past overload does not leave the guard insensitive.
            self.floor *= if pressure < self.floor / 2.0 { 0.8 } else { 0.998 };
            return self.relax(shape, relax_after, now);
        }

        let is_severe = pressure >= SEVERE * tolerated;
        if !is_severe && self.step > shape.mild_end {
            return self.relax(shape, relax_after, now);
        }
        self.calm_since = now;
        let settling = if self.step >= shape.mild_end && shape.mild_end < shape.last {
            SEVERE_SETTLING
        } else {
            SETTLING
        };
        if self.climbed_at.is_some_and(|at| now - at < settling) {
            return;
        }
        let has_relapsed = self
            .relaxed
            .is_some_and(|(at, windows)| windows <= RELAPSE_WINDOWS || now - at < relax_after * 2);
        let steps_back = has_relapsed && shape.is_steep;
        self.bad_windows += 1;
        if self.bad_windows < 2 && !is_certain && !steps_back {
            return;
        }
        self.bad_windows = 0;
        if self.step == shape.last {
            (self.floor, self.relapses) = (pressure, 0);
            return;
        }
        if !is_severe && (self.step == shape.mild_end || !shape.do_mild_steps_bind) {
            return;
        }
        self.relaxed = None;
        self.relapses = (self.relapses + u32::from(has_relapsed)).min(MAX_RELAPSES);
        let next = (self.step + 1).max(shape.first);
        let stop = shape.stops.into_iter().find(|&stop| stop >= next);
        self.step = stop.filter(|_| is_severe && !steps_back).unwrap_or(next);
        self.climbed_at = Some(now);
        if has_relapsed {
            self.relapse_step = self.step;
        }
    }

    fn relax(&mut self, shape: &Shape, relax_after: Duration, now: Duration) {
        // The steps for severe pressure cost the job the most, so they are left the soonest.
        let wait = if self.step > shape.mild_end { relax_after / 4 } else { relax_after };
        let is_wary = self.step == self.relapse_step || self.step == 0;
        if now - self.calm_since < wait * if is_wary { shape.backoff.pow(self.relapses) } else { 1 }
        {
            return;
        }
        self.calm_since = now;
        if self.step == 0 {
            self.relapses = self.relapses.saturating_sub(1);
            return;
        }
        self.step -= 1;
        self.relaxed = Some((now, 0));
        // The job stayed well under the cap that it had, so it needs none.
        if self.step + 2 < shape.first {
            self.step = 0;
        }
    }
}
