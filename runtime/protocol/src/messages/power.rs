//! What the agent reports of power.

use manx_types::{CoreSet, Khz, Tier};
use serde::{Deserialize, Serialize};

use super::Role;
use super::boost::BoostStatus;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Account {
    /// Over about the last second.
    pub watts: f64,
    pub joules: f64,
}

/// Only RAPL's zones are measured. The other accounts are estimated shares of the total.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PowerStatus {
    /// `hardware` if the total is RAPL's, and `model` if it is the power model's.
    pub tier: Tier,
    pub total: Account,
    /// What the machine would draw with no work.
    pub idle: Account,
    /// Work that is in no workload.
    pub other: Account,
    pub zones: Vec<ZoneStatus>,
    pub workloads: Vec<WorkloadEnergy>,
    /// Null unless a server may set frequencies.
    pub frequency: Option<FrequencyStatus>,
    /// Slowest first. There are none while no call has a target.
    pub pools: Vec<PoolStatus>,
    pub notes: Vec<String>,
    /// Null while boosting is off.
    pub boost: Option<BoostStatus>,
}

/// A figure that cannot be read is null.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ZoneStatus {
    pub name: String,
    pub is_in_total: bool,
    pub joules: Option<f64>,
    pub watts: Option<f64>,
    pub limit_watts: Option<f64>,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WorkloadEnergy {
    pub name: String,
    pub role: Role,
    #[serde(flatten)]
    pub account: Account,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FrequencyStatus {
    pub driver: String,
    pub method: String,
    pub cores: CoreSet,
    pub levels_khz: Vec<Khz>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PoolStatus {
    pub khz: Khz,
    pub cores: CoreSet,
    /// Those that are running faster at this moment.
    pub boosted: CoreSet,
    #[serde(flatten)]
    pub account: Account,
}
