//! What `GET /manx/v1/power` answers.

use manx_policy::pacing::Boosts;
use manx_policy::pacing::history::Record;
use manx_protocol::messages::power::PowerStatus;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct PowerReport {
    /// These two are only for the operator.
    pub machine: Option<PowerStatus>,
    pub boosts: Option<Boosts>,
    pub actions: Vec<ActionPower>,
}

/// Counts run from the server's start.
#[derive(Debug, Deserialize, Serialize)]
pub struct ActionPower {
    pub name: String,
    /// An estimate.
    pub joules_per_invocation: Option<f64>,
    pub slo_ms: Option<f64>,
    pub met: u64,
    pub missed: u64,
    /// The least target that it could meet. This and the rest need frequency control.
    pub best_ms: Option<f64>,
    pub is_unreachable: bool,
    pub predictor: Option<Predictor>,
    pub frequencies: Vec<Record>,
    /// How long a sequence's deadlines last took to work out.
    pub split_us: Option<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Predictor {
    Average,
    Input,
}
