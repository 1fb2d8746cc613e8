//! Probes for spare power above the server's share, since shares are based on predictions.

use serde::{Deserialize, Serialize};

const STEP_WATTS: f64 = 20.0;
/// A step that draws no warning in this long was safe.
const STEP_SECONDS: f64 = 30.0;
const EXPLOIT_SECONDS: f64 = 300.0;
const FIRST_WAIT_SECONDS: f64 = 60.0;
const LONGEST_WAIT_SECONDS: f64 = 3600.0;

/// An alert from the rack's power manager: the rack is near its limit, or has been capped.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Alert {
    Warning,
    Capping,
}

/// Times are seconds on a steady clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Explorer {
    extra_watts: f64,
    /// When the last step was taken, until it has proved safe.
    stepped_at: Option<f64>,
    /// The extra power is kept until this time.
    kept_until: f64,
    resumes_at: f64,
    wait_seconds: f64,
}

impl Explorer {
    pub fn extra_watts(&self) -> f64 {
        self.extra_watts
    }

    /// `is_short` says that more power would raise a frequency.
    pub fn advance(&mut self, now: f64, is_short: bool) {
        if let Some(then) = self.stepped_at {
            if now < then + STEP_SECONDS {
                return;
            }
            (self.stepped_at, self.kept_until) = (None, now + EXPLOIT_SECONDS);
            self.wait_seconds = 0.0;
        }
        if is_short && now >= self.resumes_at {
            (self.extra_watts, self.stepped_at) = (self.extra_watts + STEP_WATTS, Some(now));
        } else if now >= self.kept_until {
            self.extra_watts = 0.0;
        }
    }

    /// A warning takes one step back, even from power that was safe earlier, since the rack's load
    /// has changed. Capping gives up all the extra power. No probing starts while alerts keep
    /// coming.
    pub fn on_alert(&mut self, now: f64, alert: Alert) {
        if self.stepped_at.take().is_some() || alert == Alert::Capping {
            self.wait_seconds =
                (self.wait_seconds * 2.0).clamp(FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS);
            (self.resumes_at, self.kept_until) = (now + self.wait_seconds, now + EXPLOIT_SECONDS);
        }
        self.resumes_at = self.resumes_at.max(now + STEP_SECONDS);
        self.extra_watts = match alert {
            Alert::Warning => (self.extra_watts - STEP_WATTS).max(0.0),
            Alert::Capping => 0.0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_climbs_while_short_steps_back_on_a_warning_and_waits_twice_as_long_each_time() {
        let mut explorer = Explorer::default();
        let at = |explorer: &mut Explorer, now| {
            explorer.advance(now, true);
            explorer.extra_watts()
        };
        assert_eq!([0.0, 29.0, 30.0, 60.0].map(|now| at(&mut explorer, now)), [20., 20., 40., 60.]);
        explorer.on_alert(61.0, Alert::Warning);
        assert_eq!([120.0, 121.0].map(|now| at(&mut explorer, now)), [40.0, 60.0]);
        explorer.on_alert(122.0, Alert::Warning);
        assert_eq!([241.0, 242.0].map(|now| at(&mut explorer, now)), [40.0, 60.0]);
        explorer.on_alert(243.0, Alert::Capping);
        assert_eq!(at(&mut explorer, 300.0), 0.0);
    }

    #[test]
    fn what_it_found_is_given_up_once_it_has_not_been_short_for_a_while() {
        let mut explorer = Explorer::default();
        explorer.advance(0.0, true);
        [30.0, 329.0].into_iter().for_each(|now| explorer.advance(now, false));
        assert_eq!(explorer.extra_watts(), 20.0);
        explorer.advance(330.0, false);
        assert_eq!(explorer.extra_watts(), 0.0);
    }
}
