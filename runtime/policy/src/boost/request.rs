//! A request for a boost, as the configuration and the API give it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::calendar::Schedule;

pub const MAX_REQUESTS: usize = 256;
const MAX_NAME_BYTES: usize = 256;
const MAX_HOLD_SECONDS: f64 = 3600.0;

#[derive(
    Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    LatencyUs,
    Queue,
    /// Of the workload's cores, in percent. The agent measures it.
    #[serde(alias = "utilization")]
    Utilisation,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Across {
    #[default]
    Instance,
    /// The mean over every instance in the rack starts and stops the boosts of them all.
    Deployment,
}

/// A request with neither a metric nor a schedule is active for as long as it exists.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BoostRequest {
    /// The request's name, which must be unique. If not set, it is the workload's name.
    pub name: Option<String>,
    /// A Primary's name, which may have `*` and `?` in it.
    pub workload: String,
    /// For a function server: the action whose metric is followed.
    pub action: Option<String>,
    /// The metric to follow: `utilisation`, `latency_us` or `queue`.
    pub metric: Option<Metric>,
    /// The boost starts when the metric reaches this.
    pub start: Option<f64>,
    /// The boost ends when the metric has fallen to this.
    pub stop: Option<f64>,
    /// How long the metric must stay at or under `stop`.
    #[serde(default = "default_hold_seconds")]
    pub hold_seconds: f64,
    /// `instance`, or `deployment` to follow the mean of the rack's matching instances.
    #[serde(default)]
    pub across: Across,
    /// When to boost, in local time, such as `mon-fri 09:00-10:00`.
    #[schemars(with = "Option<String>")]
    pub schedule: Option<Schedule>,
}

pub fn default_hold_seconds() -> f64 {
    5.0
}

impl fmt::Display for Metric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::LatencyUs => "latency_us",
            Self::Queue => "queue",
            Self::Utilisation => "utilisation",
        })
    }
}

impl BoostRequest {
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.workload)
    }

    pub fn matches(&self, workload: &str) -> bool {
        WildMatch::new(&self.workload).matches(workload)
    }

    fn may_meet(&self, other: &Self) -> bool {
        self.matches(&other.workload) || other.matches(&self.workload)
    }

    pub fn check(&self) -> Result<(), String> {
        let mut names = [&self.name, &self.action].into_iter().flatten().chain([&self.workload]);
        if names
            .any(|it| it.is_empty() || it.len() > MAX_NAME_BYTES || it.contains(char::is_control))
        {
            return Err(format!("a name must be 1 to {MAX_NAME_BYTES} printable bytes"));
        }
        if !(0.0..=MAX_HOLD_SECONDS).contains(&self.hold_seconds) {
            return Err(format!("`hold_seconds` is from 0 to {MAX_HOLD_SECONDS}"));
        }
        let problem = match (self.metric, self.start, self.stop) {
            (None, None, None) if self.action.is_some() || self.across == Across::Deployment => {
                "`action` and `across` need a `metric`"
            }
            (None, None, None) => return Ok(()),
            (Some(_), Some(start), Some(stop)) if !(0.0..start).contains(&stop) => {
                "`stop` must be at least 0 and less than `start`"
            }
            (Some(_), Some(start), Some(_)) if start.is_infinite() => "`start` is never reached",
            (Some(Metric::Utilisation), Some(start), Some(_)) if start > 100.0 => {
                "utilisation is in percent, so a `start` above 100 is never reached"
            }
            (Some(Metric::Utilisation), ..) if self.action.is_some() => {
                "an action has a latency and a queue, but no utilisation"
            }
            (Some(_), Some(_), Some(_)) => return Ok(()),
            _ => "`metric`, `start` and `stop` go together",
        };
        Err(problem.into())
    }

    /// Checks that its schedule overlaps none of the others', and that together they fit the
    /// budget.
    pub fn check_among<'a>(
        &self,
        others: impl Iterator<Item = &'a Self>,
        allowance_seconds: f64,
    ) -> Result<(), String> {
        let Some(own) = &self.schedule else { return Ok(()) };
        let mut seconds = own.weekly_seconds();
        for other in others.filter(|other| self.may_meet(other)) {
            let Some(theirs) = &other.schedule else { continue };
            if let Some(at) = own.overlap(theirs) {
                let (first, second) = (other.label(), self.label());
                return Err(format!("the schedules of {first:?} and {second:?} overlap at {at}"));
            }
            seconds += theirs.weekly_seconds();
        }
        if f64::from(seconds) > allowance_seconds {
            return Err(format!(
                "with {:?}, {} is scheduled for {:.1} hours a week, and `lifetime_percent` allows \
                 a core {:.1}",
                self.label(),
                self.workload,
                f64::from(seconds) / 3600.0,
                allowance_seconds / 3600.0
            ));
        }
        Ok(())
    }

    /// Describes when the request is active.
    pub fn trigger(&self) -> String {
        let by_metric =
            self.metric.zip(self.start.zip(self.stop)).map(|(metric, (start, stop))| {
                let whose = self.action.as_ref().map(|it| format!("{it}'s ")).unwrap_or_default();
                let mean = if self.across == Across::Deployment { "mean " } else { "" };
                format!("{whose}{mean}{metric} from {start} down to {stop}")
            });
        let parts = by_metric.into_iter().chain(self.schedule.iter().map(Schedule::to_string));
        parts.reduce(|one, other| format!("{one}, and {other}")).unwrap_or("always".into())
    }
}
