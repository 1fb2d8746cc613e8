//! What a Primary's measure is when Harvest work leaves it alone.
//!
//! Nothing is calibrated beforehand. The baseline is learned whenever Harvest work is quiet on the
//! resource. If Harvest never is, the guard freezes it for long enough to take one measurement.

use std::time::Duration;

use super::window::Window;

/// How long after Harvest's last use its requests may still be queued.
const DRAINING: Duration = Duration::from_millis(150);
const LONGEST_PROBE: Duration = Duration::from_secs(3);
/// Pressure that has lasted this long may come from a change in the Primary's own work.
const DOUBT_AFTER: Duration = Duration::from_secs(30);
const SMOOTHING: f64 = 0.2;

#[derive(Clone, Debug, Default)]
pub(super) struct Baseline {
    pub value: Option<f64>,
    /// When Harvest work last used the resource.
    pub busy_at: Option<Duration>,
    /// When Harvest work was frozen for a measurement, and the window that called for one.
    probe: Option<(Duration, Window)>,
    pressed_since: Option<Duration>,
}

impl Baseline {
    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    pub fn stop_probing(&mut self) {
        self.probe = None;
    }

    /// Learns from a window that has events. If that ends a probe, it returns the window from
    /// before the probe, which can now be judged.
    pub fn learn(&mut self, window: &Window, now: Duration) -> Option<Window> {
        let mean = window.mean();
        let is_quiet = self.busy_at.is_none_or(|at| at + DRAINING <= window.began);
        if let Some((since, before)) = self.probe {
            if is_quiet || now - since >= LONGEST_PROBE {
                *self = Self { value: Some(mean), busy_at: self.busy_at, ..Self::default() };
                return Some(before);
            }
        } else if is_quiet {
            self.value = Some(self.value.map_or(mean, |old| old + SMOOTHING * (mean - old)));
        } else {
            // Harvest work cannot make the Primary twice as fast, so that baseline is too high.
            self.value = self.value.map(|old| if mean < old / 2.0 { old * 0.7 } else { old });
        }
        None
    }

    /// Starts a probe, if the baseline is needed and is missing or in doubt.
    pub fn note(&mut self, window: Window, is_pressed: bool, now: Duration) {
        self.pressed_since = is_pressed.then(|| self.pressed_since.unwrap_or(now));
        let is_due = |since| self.value.is_none() || now - since >= DOUBT_AFTER;
        if self.probe.is_none() && self.pressed_since.is_some_and(is_due) {
            self.probe = Some((now, window));
        }
    }
}
