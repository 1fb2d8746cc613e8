//! The `[boost]` section of the configuration.

use std::num::NonZeroU32;

use manx_policy::boost::calendar::WEEK_SECONDS;
use manx_policy::boost::request::{BoostRequest, MAX_REQUESTS};
use manx_policy::boost::shares::RackLimits;
use manx_types::{Khz, Watts};
use schemars::JsonSchema;
use serde::Deserialize;

const MHZ: std::ops::RangeInclusive<u32> = 100..=10_000;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The frequency that every core is held to outside a boost. It turns boosting on.
    pub sustained_mhz: Option<u32>,
    /// The highest frequency of a boost. If not set, the highest that is allowed.
    pub max_mhz: Option<u32>,
    /// The most that the server may draw with boosts. It is required without a `[rack]`. With one,
    /// it caps the server's share.
    pub share_watts: Option<NonZeroU32>,
    /// What the server draws beyond RAPL's total. It stands in for a meter that has no figure.
    pub margin_watts: Option<u32>,
    /// A first guess of what a full boost adds to a busy physical core.
    pub core_watts: Watts,
    /// How much of a week each core may be boosted.
    pub lifetime_percent: f64,
    /// How early a coming shortage is signalled, up to 1440.
    pub lookahead_minutes: u16,
    /// Whether to try for power above the server's share.
    pub explore: bool,
    /// Whether to put boosted cores in Speed Select's first class, where that is enabled.
    pub speed_select: bool,
    /// Whether to boost a function server whose deadlines are at risk.
    pub deadlines: bool,
    /// A standing request for a boost. It needs a `metric` or a `schedule`.
    pub request: Vec<ConfiguredRequest>,
    /// From the `[rack]` section.
    #[serde(skip)]
    pub rack: Option<RackLimits>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "BoostRequest")]
#[schemars(with = "BoostRequest")]
pub struct ConfiguredRequest(pub BoostRequest);

impl TryFrom<BoostRequest> for ConfiguredRequest {
    type Error = String;

    fn try_from(request: BoostRequest) -> Result<Self, String> {
        if request.metric.is_none() && request.schedule.is_none() {
            return Err("a request needs a `metric` or a `schedule`".into());
        }
        request.check().map(|()| Self(request))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sustained_mhz: None,
            max_mhz: None,
            share_watts: None,
            margin_watts: None,
            core_watts: Watts(4.0),
            lifetime_percent: 10.0,
            lookahead_minutes: 15,
            explore: false,
            speed_select: true,
            deadlines: true,
            request: Vec::new(),
            rack: None,
        }
    }
}

impl Settings {
    pub fn is_on(&self) -> bool {
        self.sustained_mhz.is_some()
    }

    pub fn sustained(&self) -> Option<Khz> {
        self.sustained_mhz.map(|mhz| Khz(mhz * 1000))
    }

    pub fn most(&self) -> Khz {
        Khz(self.max_mhz.unwrap_or(*MHZ.end()) * 1000)
    }

    /// How long a core may be boosted in a week.
    pub fn allowance_seconds(&self) -> f64 {
        f64::from(WEEK_SECONDS) * self.lifetime_percent / 100.0
    }

    pub fn requests(&self) -> impl Iterator<Item = &BoostRequest> + Clone {
        self.request.iter().map(|request| &request.0)
    }

    pub fn check(&self) -> Result<(), String> {
        let Some(sustained) = self.sustained_mhz else {
            let is_meant = !self.request.is_empty() || self.rack.is_some();
            let problem = "`[[boost.request]]` and `[rack]` need `boost.sustained_mhz`";
            return if is_meant { Err(problem.into()) } else { Ok(()) };
        };
        let problem = match () {
            () if !MHZ.contains(&sustained)
                || self.max_mhz.is_some_and(|it| !MHZ.contains(&it)) =>
            {
                "`boost.sustained_mhz` and `boost.max_mhz` are in MHz, from 100 to 10000"
            }
            () if self.max_mhz.is_some_and(|most| most <= sustained) => {
                "`boost.max_mhz` must be above `boost.sustained_mhz`"
            }
            () if self.share_watts.is_none() && self.rack.is_none() => {
                "a boost needs power to spend; set `boost.share_watts`, or join a `[rack]`"
            }
            () if !(self.lifetime_percent > 0.0 && self.lifetime_percent <= 100.0) => {
                "`boost.lifetime_percent` is above 0, and at most 100"
            }
            () if self.lookahead_minutes > 1440 => "`boost.lookahead_minutes` is from 0 to 1440",
            () => return self.check_requests(),
        };
        Err(problem.into())
    }

    fn check_requests(&self) -> Result<(), String> {
        if self.request.len() > MAX_REQUESTS {
            return Err(format!("there may be {MAX_REQUESTS} boost requests at most"));
        }
        for (index, request) in self.requests().enumerate() {
            let mut earlier = self.requests().take(index);
            request.check_among(earlier.clone(), self.allowance_seconds())?;
            if earlier.any(|other| other.label() == request.label()) {
                let name = request.label();
                return Err(format!("two boost requests are named {name:?}; give each a `name`"));
            }
        }
        Ok(())
    }
}
