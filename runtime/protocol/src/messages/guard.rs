//! What the guard sees and does, as `manx status` and `manx why` show it.

use std::collections::BTreeMap;
use std::fmt;

use manx_policy::guard::{self, Action, Measure, Measurement, Outlook, Resource, Restraint};
use serde::{Deserialize, Serialize};

/// What the guard sees of a Primary.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct GuardStatus {
    pub pressures: Vec<Pressure>,
    pub latency_target_us: Option<u32>,
    /// Its last report, unless that is more than ten seconds old.
    pub reported_latency_us: Option<u64>,
    /// How many episodes have begun since the agent started, by resource.
    pub episodes: BTreeMap<String, u64>,
}

/// A Primary's latest measurement on one resource.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Pressure {
    pub resource: String,
    pub disk: Option<String>,
    #[serde(flatten)]
    pub measured: Measurement,
    /// How far the guard has climbed this resource's ladder. At zero it restrains nothing.
    pub step: usize,
}

/// What the guard is doing to a Harvest workload, and what that has cost it so far.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RestraintStatus {
    /// By `manx job pause`.
    pub is_paused: bool,
    pub is_frozen: bool,
    pub is_lent_less: bool,
    pub is_losing_cache: bool,
    /// In bytes a second, by the disk's name.
    pub disk_caps: BTreeMap<String, u64>,
    pub network_cap: Option<u64>,
    pub memory_limit: Option<u64>,
    pub slowed_seconds: f64,
    pub frozen_seconds: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Episode {
    /// In milliseconds since 1970. An episode that is still going on has no end.
    pub start: u64,
    pub end: Option<u64>,
    pub primary: String,
    /// `cpu`, `cache`, `memory`, `disk` or `network`.
    pub resource: String,
    pub disk: Option<String>,
    /// The worst measurement.
    #[serde(flatten)]
    pub measured: Measurement,
    pub culprit: Option<String>,
    /// The strongest thing that the guard did.
    pub action: String,
    /// The lowest value while the guard was acting.
    pub value_after: Option<f64>,
    pub helped: Option<bool>,
}

impl GuardStatus {
    /// The reported latency against the target, if it is above that.
    pub fn missed_target(&self) -> Option<Measurement> {
        let (value, limit) = (self.reported_latency_us? as f64, self.latency_target_us?.into());
        (value > limit).then_some(Measurement { measure: Measure::ReportedLatencyUs, value, limit })
    }
}

impl Pressure {
    pub fn of(outlook: Outlook) -> Option<Self> {
        let Outlook { resource, latest, step } = outlook;
        let disk = resource.disk().map(Into::into);
        Some(Self { resource: resource.kind().into(), disk, measured: latest?, step })
    }
}

impl RestraintStatus {
    pub fn set(&mut self, restraint: &Restraint) {
        let on_disk = |(resource, cap): (&Resource, &u64)| Some((resource.disk()?.into(), *cap));
        self.disk_caps = restraint.caps.iter().filter_map(on_disk).collect();
        self.network_cap = restraint.caps.get(&Resource::Network).copied();
        self.is_frozen = restraint.is_frozen;
        self.is_lent_less = restraint.is_lent_less;
        self.is_losing_cache = restraint.reclaims_cache.is_some();
    }

    pub fn is_restrained(&self) -> bool {
        let is_capped = !self.disk_caps.is_empty() || self.network_cap.is_some();
        is_capped || self.is_frozen || self.is_lent_less || self.is_losing_cache
    }
}

impl Episode {
    pub fn new(primary: &str, episode: &guard::Episode, start: u64, end: Option<u64>) -> Self {
        Self {
            start,
            end,
            primary: primary.into(),
            resource: episode.resource.kind().into(),
            disk: episode.resource.disk().map(Into::into),
            measured: episode.worst,
            culprit: episode.culprit.clone(),
            action: episode.action.to_string(),
            value_after: episode.value_after,
            helped: episode.has_helped().or((episode.action == Action::Kill).then_some(true)),
        }
    }
}

/// The episode in words, without its time or its Primary.
impl fmt::Display for Episode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let disk = self.disk.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        write!(out, "{}{disk}: {}. ", self.resource, self.measured)?;
        let Some(culprit) = &self.culprit else {
            return match &self.action {
                action if *action == Action::None.to_string() => {
                    write!(out, "No Harvest work was to blame, so the guard did nothing.")
                }
                action => write!(out, "Harvest work seemed idle. To be safe, the guard {action}."),
            };
        };
        write!(out, "The likely culprit was {culprit}, and the guard {}.", self.action)?;
        match (self.helped, self.value_after.map(|it| self.measured.measure.show(it))) {
            (Some(true), Some(after)) => write!(out, " That helped: it fell to {after}."),
            (Some(false), Some(after)) => {
                write!(out, " That did not help: it stayed at {after} or more.")
            }
            _ => Ok(()),
        }
    }
}
