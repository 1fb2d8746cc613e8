//! An episode of interference: what a Primary suffered, who caused it, and what the guard did.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cores::Throttle;
use super::resource::Resource;

const MIB: f64 = 1_048_576.0;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    CoreWaitUs,
    ReportedLatencyUs,
    CyclesPerInstruction,
    MemoryStallPercent,
    MemoryUsedMib,
    DiskWaitUs,
    NetworkDelayUs,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Measurement {
    pub measure: Measure,
    pub value: f64,
    pub limit: f64,
}

/// What a step of a ladder does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    None,
    Lend { throttle: Throttle, cores: usize },
    Cap { bytes_per_second: u64 },
    ReclaimCache { active_too: bool },
    Freeze,
    Kill,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    /// The resource that was watched. With `began`, it identifies one Primary's episode.
    pub watched: Resource,
    pub began: Duration,
    pub ended: Option<Duration>,
    /// The resource at fault, which for a reported latency may be another.
    pub resource: Resource,
    pub worst: Measurement,
    pub culprit: Option<String>,
    /// The highest step that was reached, and what it did.
    pub step: usize,
    pub action: Action,
    /// The lowest value while the guard was acting.
    pub value_after: Option<f64>,
}

impl Measurement {
    pub fn pressure(&self) -> f64 {
        self.value / self.limit
    }
}

impl Episode {
    /// Whether the value came back within its limit, or at least halved. `None` if that is unknown.
    pub fn has_helped(&self) -> Option<bool> {
        self.value_after.map(|after| after <= self.worst.limit.max(self.worst.value / 2.0))
    }
}

impl Measure {
    /// A value of this measure, with its unit.
    pub fn show(self, value: f64) -> String {
        match self {
            Self::CyclesPerInstruction => format!("{value:.2}"),
            Self::MemoryStallPercent => format!("{value:.1}%"),
            Self::MemoryUsedMib => format!("{value:.0} MiB"),
            _ if value >= 1000.0 => format!("{:.1} ms", value / 1000.0),
            _ => format!("{value:.0} µs"),
        }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.measure {
            Measure::CoreWaitUs => "the wait for a core",
            Measure::ReportedLatencyUs => "the reported latency",
            Measure::CyclesPerInstruction => "the number of cycles an instruction",
            Measure::MemoryStallPercent => "the time stalled on memory",
            Measure::MemoryUsedMib => "the memory in use",
            Measure::DiskWaitUs => "the wait for each request to the disk",
            Measure::NetworkDelayUs => "the network's delay",
        };
        let [value, limit] = [self.value, self.limit].map(|it| self.measure.show(it));
        write!(out, "{name} was {value}, against a limit of {limit}")
    }
}

impl fmt::Display for Action {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::None => write!(out, "did nothing"),
            Self::Lend { throttle, cores } => {
                write!(out, "lent {} of {cores} cores", cores - throttle.buffer_cores)?;
                if throttle.threshold_us > 0 {
                    write!(out, " after {} µs idle", throttle.threshold_us)?;
                }
                if throttle.region_step > 0 {
                    write!(out, " and {}% of the cache region", 100 >> throttle.region_step)?;
                }
                Ok(())
            }
            Self::Cap { bytes_per_second } => {
                let mib = bytes_per_second as f64 / MIB;
                write!(out, "capped it at {mib:.0$} MiB/s", if mib < 10.0 { 2 } else { 0 })
            }
            Self::ReclaimCache { active_too: false } => {
                write!(out, "reclaimed its idle page cache")
            }
            Self::ReclaimCache { active_too: true } => write!(out, "reclaimed its page cache"),
            Self::Freeze => write!(out, "froze it"),
            Self::Kill => write!(out, "killed it"),
        }
    }
}
