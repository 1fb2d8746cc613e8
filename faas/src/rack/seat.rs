//! One server's turn in its rack: read the offers, make them if it is elected, and confirm its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use manx_host::clock;
use manx_policy::boost::explorer::Alert;
use manx_policy::boost::shares::{Coordinator, Forecast, Member, RackLimits};
use manx_protocol::messages::boost::{BoostStatus, Command, Deployments, RackStatus, RackUpdate};
use serde::Serialize;

use super::layout::{Board, Card, Keys, Offers, VERSION};
use super::{Settings, tell};
use crate::cluster::etcd::Etcd;
use crate::cluster::tls::Tls;
use crate::store::StoreError;

/// Every write adds to etcd's history, so a smaller change of forecast is not passed on.
const NOTICEABLE_WATTS: u32 = 20;
const NOTICEABLE_SHARE: f64 = 0.05;

/// It is given up when the share lapses. From then on the others count on the safe share at most.
struct Tenure {
    lease: i64,
    /// When it began, or last brought an offer.
    fresh_at: f64,
    /// What etcd has, and its revision.
    card: (Card, i64),
    division: Coordinator,
}

pub(super) struct Seat {
    etcd: Etcd,
    keys: Keys,
    terms: RackLimits,
    agent: PathBuf,
    server: String,
    rack: String,
    tenure: Option<Tenure>,
    /// By lease, the other servers' warnings and capping events as last read.
    heard: BTreeMap<i64, (u64, u64)>,
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it has only strings and numbers")
}

fn is_near(one: Forecast, other: Forecast) -> bool {
    let gap = |part: fn(Forecast) -> u32| part(one).abs_diff(part(other));
    gap(|it| it.regular_watts).max(gap(|it| it.wanted_watts)) < NOTICEABLE_WATTS
        && (one.wanted_watts == 0) == (other.wanted_watts == 0)
}

fn are_near(one: &Deployments, other: &Deployments) -> bool {
    let is_near = |(&(sum, count), &(old, old_count)): (&(f64, u32), &(f64, u32))| {
        count == old_count && (sum - old).abs() <= NOTICEABLE_SHARE * old.abs()
    };
    one.keys().eq(other.keys()) && one.values().zip(other.values()).all(is_near)
}

impl Seat {
    pub fn new(settings: &Settings, server: &str, agent: PathBuf) -> Result<Self, String> {
        settings.check()?;
        Ok(Self {
            etcd: Etcd::new(&settings.etcd, Tls::load(&settings.access(), "rack")?),
            keys: Keys::of(&settings.name),
            terms: settings.terms(),
            agent,
            server: server.into(),
            rack: settings.name.clone(),
            tenure: None,
            heard: BTreeMap::new(),
        })
    }

    pub async fn take_turn(&mut self) {
        let asked_at = clock::uptime_seconds();
        if self.tenure.as_ref().is_some_and(|it| asked_at >= it.fresh_at + self.terms.lease_seconds)
        {
            self.leave().await;
        }
        if let Err(problem) = self.exchange(asked_at).await {
            let (name, problem) = (self.rack.clone(), Some(problem));
            let status = RackStatus { name, problem, ..RackStatus::default() };
            let _ = tell(
                &self.agent,
                Command::Rack { news: RackUpdate { status, ..Default::default() } },
            );
        }
    }

    pub async fn leave(&mut self) {
        if let Some(tenure) = self.tenure.take() {
            let _ = self.etcd.revoke_lease(tenure.lease).await;
        }
    }

    async fn exchange(&mut self, asked_at: f64) -> Result<(), String> {
        let failed = |error| match error {
            StoreError::Conflict => "another server, or this one's last run, has its name".into(),
            error => error.to_string(),
        };
        let status = tell(&self.agent, Command::Status {})?;
        let lease = self.hold_lease(asked_at).await.map_err(failed)?;
        self.publish(&status, None).await.map_err(failed)?;
        let mut board =
            Board::read(&self.keys, &self.etcd.list(&self.keys.0).await.map_err(failed)?.0)?;
        let terms = self.strictest(&board);
        if board.offers.is_none() || board.coordinator == lease {
            self.coordinate(&terms, &mut board).await.map_err(failed)?;
        }

        let offers = board.offers.as_ref();
        let watts = offers.and_then(|offers| offers.watts.get(&lease).copied());
        let status = RackStatus {
            name: self.rack.clone(),
            coordinator: offers.map(|offers| offers.coordinator.clone()),
            servers: board.cards.len(),
            problem: self.disagreement(&board),
        };
        board.cards.remove(&lease);
        let (alert, deployments) = self.hear(&board);
        let news = RackUpdate { status, offer: watts.map(|it| (it, asked_at)), alert, deployments };
        let status = tell(&self.agent, Command::Rack { news })?;
        if let Some(tenure) = self.tenure.as_mut().filter(|_| watts.is_some()) {
            tenure.fresh_at = asked_at;
            self.publish(&status, Some(board.revision)).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn hold_lease(&mut self, now: f64) -> Result<i64, StoreError> {
        let time = Duration::from_secs_f64(self.terms.lease_seconds);
        if let Some(Tenure { lease, .. }) = self.tenure {
            if self.etcd.renew_lease(lease, time / 2).await? {
                return Ok(lease);
            }
        }
        let lease = self.etcd.grant_lease(time).await?;
        let (card, division) = Default::default();
        self.tenure = Some(Tenure { lease, fresh_at: now, card, division });
        Ok(lease)
    }

    async fn publish(
        &mut self,
        status: &BoostStatus,
        confirmed: Option<i64>,
    ) -> Result<(), StoreError> {
        let Some(Tenure { lease, card: (old, revision), .. }) = &mut self.tenure else {
            return Ok(());
        };
        let kept = old.forecast.filter(|&it| status.forecast.is_some_and(|new| is_near(it, new)));
        let is_steady = are_near(&status.deployments, &old.deployments);
        let card = Card {
            version: VERSION,
            server: self.server.clone(),
            limit_watts: self.terms.limit_watts,
            servers: self.terms.servers,
            forecast: kept.or(status.forecast),
            share_watts: status.share.map_or(0, |share| share.0),
            confirmed: confirmed.unwrap_or(old.confirmed),
            warnings: status.totals.warnings,
            cappings: status.totals.cappings,
            deployments: if is_steady { &old.deployments } else { &status.deployments }.clone(),
        };
        if card != *old {
            let key = self.keys.card(&self.server);
            *revision = self.etcd.swap(&key, *revision, Some(&json(&card)), *lease).await?;
            *old = card;
        }
        Ok(())
    }

    /// While an operator changes the terms, server by server.
    fn strictest(&self, board: &Board) -> RackLimits {
        board.cards.values().fold(self.terms, |terms, card| RackLimits {
            limit_watts: terms.limit_watts.min(card.limit_watts),
            servers: terms.servers.max(card.servers),
            ..terms
        })
    }

    fn disagreement(&self, board: &Board) -> Option<String> {
        let RackLimits { limit_watts, servers, .. } = self.terms;
        let differs = |it: &&Card| (it.limit_watts, it.servers) != (limit_watts, servers);
        if let Some(Card { server, .. }) = board.cards.values().find(differs) {
            return Some(format!(
                "{server} has another `limit_watts` or `servers`; the stricter holds"
            ));
        }
        (board.cards.len() > servers as usize).then(|| {
            format!("more than `servers` have joined, so their safe shares pass {limit_watts} W")
        })
    }

    /// The election is the first write of the offers, which only one server can make.
    async fn coordinate(
        &mut self,
        terms: &RackLimits,
        board: &mut Board,
    ) -> Result<(), StoreError> {
        let Some(Tenure { lease, division, .. }) = &mut self.tenure else { return Ok(()) };
        let member = |(&id, card): (&i64, &Card)| Member {
            id,
            forecast: card.forecast,
            watts: card.share_watts,
            has_confirmed: card.confirmed == board.revision,
        };
        // If the write fails, or may have, the next division starts from nothing.
        let mut next = std::mem::take(division);
        let watts = next.advance(terms, &Vec::from_iter(board.cards.iter().map(member)));
        let offers = Offers { version: VERSION, coordinator: self.server.clone(), watts };
        if board.offers.as_ref() != Some(&offers) {
            let key = self.keys.offers();
            match self.etcd.swap(&key, board.revision, Some(&json(&offers)), *lease).await {
                Err(StoreError::Conflict) => return Ok(()),
                written => (board.revision, board.offers) = (written?, Some(offers)),
            }
        }
        *division = next;
        Ok(())
    }

    /// The worst that the other servers have been told since the last turn, and their metrics.
    fn hear(&mut self, others: &Board) -> (Option<Alert>, Deployments) {
        let earlier = std::mem::take(&mut self.heard);
        let (mut alert, mut deployments) = (None, Deployments::new());
        for (&lease, card) in &others.cards {
            self.heard.insert(lease, (card.warnings, card.cappings));
            if let Some(&(warnings, cappings)) = earlier.get(&lease) {
                alert = alert.max((card.warnings > warnings).then_some(Alert::Warning));
                alert = alert.max((card.cappings > cappings).then_some(Alert::Capping));
            }
            for (name, &(sum, count)) in &card.deployments {
                let total = deployments.entry(name.clone()).or_default();
                *total = (total.0 + sum, total.1.saturating_add(count));
            }
        }
        (alert, deployments)
    }
}
