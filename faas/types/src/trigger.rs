//! Triggers, and the rules that tie them to actions.

use serde::{Deserialize, Serialize};

use super::header::Header;
use super::name::FullName;
use super::pairs::Pairs;
use super::schedule::Schedule;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Trigger {
    pub header: Header,
    pub parameters: Pairs,
    pub schedule: Option<Schedule>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Rule {
    pub header: Header,
    /// In the rule's namespace.
    pub trigger: String,
    pub action: FullName,
    pub status: RuleStatus,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleStatus {
    Active,
    Inactive,
}
