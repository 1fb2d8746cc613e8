//! The frequencies that cores can be set to, and what each costs.

use manx_types::{CoreSet, Khz};
use serde::{Deserialize, Serialize};

/// A core's power, as a share of a busy one's at the top frequency.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PowerLaw {
    /// The part of that which is leakage, and so follows the voltage alone.
    pub leakage: f64,
    /// Voltage rises with frequency in a straight line, from this share of its highest.
    pub voltage_floor: f64,
    /// A halted core's, at any frequency.
    pub idle: f64,
}

impl Default for PowerLaw {
    /// The same as the model's, whose preset gives their sources.
    fn default() -> Self {
        Self { leakage: 0.3, voltage_floor: 0.25, idle: 0.1 }
    }
}

impl PowerLaw {
    /// What work adds to an idle core's power, as a share of what it adds at `top`.
    pub fn added(&self, khz: Khz, top: Khz) -> f64 {
        let speed = f64::from(khz.0) / f64::from(top.0);
        let voltage = self.voltage_floor + (1.0 - self.voltage_floor) * speed;
        let busy = self.leakage * voltage + (1.0 - self.leakage) * speed * voltage * voltage;
        ((busy - self.idle) / (1.0 - self.idle)).max(0.0)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct FrequencyLevel {
    pub khz: Khz,
    /// From [`PowerLaw::added`].
    pub power: f64,
}

/// What the agent lets one server do with frequencies.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FrequencyTable {
    /// Names the kind of machine, since times measured on one kind do not hold on another.
    pub machine: String,
    /// Slowest first, and never empty.
    pub levels: Vec<FrequencyLevel>,
    /// Each is a set of threads that share a clock. The server's other cores count as at the top.
    pub units: Vec<CoreSet>,
    /// How long a change takes to have effect.
    pub switch_us: u32,
}

/// Cores of one pool that are to run at one frequency, which is higher during a boost.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct FrequencySetting {
    pub cores: CoreSet,
    pub pool_khz: Khz,
    pub khz: Khz,
}

impl FrequencyTable {
    /// `frequencies` are in rising order.
    pub fn levels(frequencies: &[Khz], law: &PowerLaw) -> Vec<FrequencyLevel> {
        let Some(&top) = frequencies.last() else { return Vec::new() };
        frequencies.iter().map(|&khz| FrequencyLevel { khz, power: law.added(khz, top) }).collect()
    }

    pub fn top(&self) -> usize {
        self.levels.len() - 1
    }

    /// How much longer a cycle is than at the top: 0 there, and 1 at half of it.
    pub fn slowness(&self, level: usize) -> f64 {
        f64::from(self.levels[self.top()].khz.0) / f64::from(self.levels[level].khz.0) - 1.0
    }

    pub fn nearest(&self, slowness: f64) -> Khz {
        let gap = |level: &usize| (self.slowness(*level) - slowness).abs();
        let level = (0..self.levels.len()).min_by(|one, other| gap(one).total_cmp(&gap(other)));
        self.levels[level.unwrap_or(0)].khz
    }
}
