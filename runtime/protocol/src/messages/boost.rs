//! The commands about boosts. The reply to each is a [`BoostStatus`].

use std::collections::BTreeMap;

use manx_policy::boost::explorer::Alert;
use manx_policy::boost::governor::{Priority, Reason};
use manx_policy::boost::request::{BoostRequest, Metric};
use manx_policy::boost::shares::Forecast;
use manx_types::{CoreSet, Khz};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    Status {},
    /// Adds a request, which lapses after `seconds` unless it is made again under the same name.
    Ask {
        ask: BoostRequest,
        #[serde(default = "default_lease_seconds")]
        seconds: f64,
    },
    Release {
        name: String,
    },
    Report {
        workload: String,
        metric: Metric,
        value: f64,
    },
    /// The whole server's draw, from a BMC that the kernel does not show.
    Power {
        watts: f64,
    },
    Warning {},
    Capping {},
    /// From a function server, about itself.
    Serving {
        is_at_risk: bool,
        readings: Vec<ActionReading>,
    },
    /// From the agent's own link to its rack.
    Rack {
        news: RackUpdate,
    },
}

pub fn default_lease_seconds() -> f64 {
    60.0
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ActionReading {
    /// `None` for the whole server.
    pub action: Option<String>,
    pub metric: Metric,
    pub value: f64,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct RackUpdate {
    pub status: RackStatus,
    /// This server's share in watts, and the uptime just before that was read from etcd.
    pub offer: Option<(u32, f64)>,
    /// An alert that the rack's manager sent to another server.
    pub alert: Option<Alert>,
    /// The metrics of the other servers' instances.
    pub deployments: Deployments,
}

/// By request: the sum of its metric over some instances, and their number.
pub type Deployments = BTreeMap<String, (f64, u32)>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct RackStatus {
    pub name: String,
    pub coordinator: Option<String>,
    pub servers: usize,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BoostStatus {
    pub sustained_khz: Khz,
    /// The same as the sustained one where there is no range.
    pub max_khz: Khz,
    pub draw: Option<(f64, Sensor)>,
    pub share: Option<(u32, ShareSource)>,
    /// The power above the share that the explorer has found to be safe.
    pub extra_watts: f64,
    pub forecast: Option<Forecast>,
    pub rack: Option<RackStatus>,
    pub requests: Vec<RequestStatus>,
    pub grants: Vec<BoostGrant>,
    /// The refusals in force come first, and then the latest that have ended.
    pub refusals: Vec<Refusal>,
    /// Workloads that should scale out.
    pub signals: Vec<Signal>,
    pub lifetime: Option<Lifetime>,
    pub deployments: Deployments,
    pub totals: Totals,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sensor {
    Fed,
    Bmc,
    Rapl,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareSource {
    Configured,
    Coordinator,
    Safe,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RequestStatus {
    pub ask: BoostRequest,
    /// Null for one from the configuration.
    pub lapses_in_seconds: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BoostGrant {
    pub workload: String,
    pub request: String,
    pub priority: Priority,
    pub cores: CoreSet,
    pub khz: Khz,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Refusal {
    pub workload: String,
    pub request: String,
    pub reason: Reason,
    pub why: String,
    /// Null while the refusal is in force.
    pub ended_seconds_ago: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Signal {
    pub workload: String,
    pub reason: Reason,
    /// Zero if a boost is being refused already.
    pub in_seconds: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Lifetime {
    pub weekly_seconds: f64,
    pub renews_in_seconds: f64,
    /// Cores with equal figures are together, and the most worn come first.
    pub budgets: Vec<Budget>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Budget {
    pub cores: CoreSet,
    pub left_seconds: f64,
    /// The part of that which schedules will need.
    pub reserved_seconds: f64,
}

/// Since the agent started.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Totals {
    pub grants: u64,
    pub refusals: BTreeMap<Reason, u64>,
    pub signals: u64,
    /// `warnings` and `cappings` count the alerts sent to this server, and not to others.
    pub warnings: u64,
    pub cappings: u64,
}
