//! Divides a rack's power among its servers, so that the shares in force never add up to more.
//!
//! A share is raised only with watts that others have confirmed giving up. A server that is out of
//! touch falls to the safe share, which is an equal one, and whenever a server goes missing every
//! share is first cut to that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::history::PowerDraw;

/// How many leases after its last renewal a server may rise to the safe share. Its share lapses
/// after one, its entry after two and a dead coordinator's after three. What the others last read
/// from that coordinator lapses after four.
const HOLD_OFF_LEASES: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RackLimits {
    pub limit_watts: u32,
    pub servers: u32,
    pub lease_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Forecast {
    pub regular_watts: u32,
    pub wanted_watts: u32,
}

/// A server as the coordinator sees it. None may be listed twice, which would hide an absent one.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// A server gets a new id whenever it has been out of touch.
    pub id: i64,
    /// `None` if it has no reading.
    pub forecast: Option<Forecast>,
    /// The share that it last said was in force on it.
    pub watts: u32,
    /// Whether it has applied the latest offers.
    pub has_confirmed: bool,
}

/// One coordinator's state. A new coordinator starts afresh.
#[derive(Clone, Debug, Default)]
pub struct Coordinator {
    /// For each member: the watts that it is offered, and the most that it may still be using.
    allotments: BTreeMap<i64, (u32, u32)>,
}

/// A server's lease on its share. Times are seconds on a steady clock.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    limits: RackLimits,
    watts: Option<u32>,
    renewed_at: f64,
}

impl From<PowerDraw> for Forecast {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn from(PowerDraw { regular_watts, wanted_watts }: PowerDraw) -> Self {
        Self {
            regular_watts: regular_watts.ceil() as u32,
            wanted_watts: wanted_watts.ceil() as u32,
        }
    }
}

impl RackLimits {
    pub fn safe_watts(&self) -> u32 {
        self.limit_watts / self.servers.max(1)
    }
}

/// Each gets its regular draw, and the rest goes in proportion to what each wants for boosts.
pub fn divide(limit_watts: u32, forecasts: &[Forecast]) -> Vec<u32> {
    let sum = |part: fn(&Forecast) -> u32| forecasts.iter().map(|it| u64::from(part(it))).sum();
    let (regular, wanted): (u64, u64) = (sum(|it| it.regular_watts), sum(|it| it.wanted_watts));
    let limit = u64::from(limit_watts);
    let share = |it: &Forecast| {
        let own = u64::from(it.regular_watts);
        let watts = match limit.checked_sub(regular) {
            None => own * limit / regular,
            Some(spare) if wanted == 0 => own + spare / forecasts.len() as u64,
            Some(spare) => own + spare * u64::from(it.wanted_watts) / wanted,
        };
        u32::try_from(watts).expect("a share is within the limit")
    };
    forecasts.iter().map(share).collect()
}

impl Coordinator {
    /// Returns each member's offer. Those of the last call must have been published.
    pub fn advance(&mut self, limits: &RackLimits, members: &[Member]) -> BTreeMap<i64, u32> {
        let present = u32::try_from(members.len()).unwrap_or(u32::MAX);
        let safe = limits.limit_watts / limits.servers.max(present).max(1);
        let is_new = self.allotments.is_empty();
        let has_lost = self.allotments.keys().any(|&id| members.iter().all(|it| it.id != id));
        // Offers that changed at every turn would never be confirmed.
        let is_same = !has_lost && members.len() == self.allotments.len();
        if is_same && members.iter().any(|it| !it.has_confirmed) {
            return self.offers();
        }
        let earlier = std::mem::take(&mut self.allotments);
        for member in members {
            // A former coordinator may have offered anything, and a newcomer may take the safe share.
            let bound = if is_new { limits.limit_watts } else { limits.safe_watts() };
            let unknown = (member.watts.min(safe), bound);
            let known = earlier
                .get(&member.id)
                .map(|&(offer, bound)| (offer, if member.has_confirmed { offer } else { bound }));
            self.allotments.insert(member.id, known.unwrap_or(unknown));
        }

        let absent_watts = limits.servers.saturating_sub(present) * safe;
        let unread = Forecast { regular_watts: safe, wanted_watts: 0 };
        let forecasts = Vec::from_iter(members.iter().map(|it| it.forecast.unwrap_or(unread)));
        let targets = divide(limits.limit_watts - absent_watts, &forecasts);
        let mut bounds = self.allotments.values().map(|allotment| allotment.1);
        let mut free = bounds.try_fold(limits.limit_watts - absent_watts, u32::checked_sub);
        for (member, target) in members.iter().zip(targets) {
            let (offer, bound) = self.allotments.get_mut(&member.id).expect("it was just added");
            // While the bounds add up to too much, someone is yet to come down to the safe share.
            let most = free.map_or(*offer, |free| *bound + free);
            *offer = target.min(if has_lost { most.min(safe) } else { most });
            free = free.map(|free| free - offer.saturating_sub(*bound));
            *bound = (*bound).max(*offer);
        }
        self.offers()
    }

    fn offers(&self) -> BTreeMap<i64, u32> {
        self.allotments.iter().map(|(&id, &(offer, _))| (id, offer)).collect()
    }
}

impl Lease {
    /// It starts with no share, since before a restart the server may have had less than the safe
    /// one.
    pub fn new(limits: RackLimits, now: f64) -> Self {
        Self { limits, watts: None, renewed_at: now }
    }

    /// `asked_at` must be a time from before the offer was read, so that the lease never ends late.
    pub fn renew(&mut self, watts: u32, asked_at: f64) {
        (self.watts, self.renewed_at) = (Some(watts), asked_at);
    }

    pub fn is_current(&self, now: f64) -> bool {
        self.watts.is_some() && now < self.renewed_at + self.limits.lease_seconds
    }

    pub fn watts(&self, now: f64) -> Option<u32> {
        let safe = self.limits.safe_watts();
        match () {
            () if self.is_current(now) => self.watts,
            () if now < self.renewed_at + HOLD_OFF_LEASES * self.limits.lease_seconds => {
                self.watts.map(|watts| watts.min(safe))
            }
            () => Some(safe),
        }
    }
}
