//! One server's exchange with its rack: it reads the offers, makes them if it is the coordinator,
//! and confirms its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use manx_etcd::{Etcd, EtcdError};
use manx_host::clock;
use manx_policy::boost::explorer::Alert;
use manx_policy::boost::shares::{Coordinator, Forecast, Member, RackLimits};
use manx_protocol::config::rack::Settings;
use manx_protocol::messages::boost::{BoostStatus, Command, Deployments, RackStatus, RackUpdate};
use serde::Serialize;

use super::layout::{Keys, Offers, RackState, ServerEntry, VERSION};
use super::send_to_agent;

/// Every write adds to etcd's history, so a smaller change of forecast is not passed on.
const NOTICEABLE_WATTS: u32 = 20;
const NOTICEABLE_SHARE: f64 = 0.05;

/// One etcd lease. It is revoked when the share lapses, after which the other servers assume that
/// this one draws no more than the safe share.
struct Session {
    lease: i64,
    /// When it began, or last brought an offer.
    fresh_at: f64,
    /// This server's entry as etcd has it, and that entry's revision.
    entry: (ServerEntry, i64),
    coordinator: Coordinator,
}

pub(super) struct RackMember {
    etcd: Etcd,
    keys: Keys,
    limits: RackLimits,
    agent: PathBuf,
    server: String,
    rack: String,
    session: Option<Session>,
    /// By lease, the other servers' warnings and capping events as last read.
    alert_counts: BTreeMap<i64, (u64, u64)>,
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

impl RackMember {
    pub fn new(settings: &Settings, server: &str, agent: PathBuf) -> Result<Self, String> {
        settings.check()?;
        Ok(Self {
            etcd: Etcd::new(&settings.etcd, settings.for_etcd().load_tls("rack")?),
            keys: Keys::of(&settings.name),
            limits: settings.limits(),
            agent,
            server: server.into(),
            rack: settings.name.clone(),
            session: None,
            alert_counts: BTreeMap::new(),
        })
    }

    pub async fn synchronize(&mut self) {
        let asked_at = clock::uptime_seconds();
        if self
            .session
            .as_ref()
            .is_some_and(|it| asked_at >= it.fresh_at + self.limits.lease_seconds)
        {
            self.leave().await;
        }
        if let Err(problem) = self.exchange(asked_at).await {
            let (name, problem) = (self.rack.clone(), Some(problem));
            let status = RackStatus { name, problem, ..RackStatus::default() };
            let _ = send_to_agent(
                &self.agent,
                Command::Rack { news: RackUpdate { status, ..Default::default() } },
            );
        }
    }

    pub async fn leave(&mut self) {
        if let Some(session) = self.session.take() {
            let _ = self.etcd.revoke_lease(session.lease).await;
        }
    }

    async fn exchange(&mut self, asked_at: f64) -> Result<(), String> {
        let failed = |error| match error {
            EtcdError::Conflict => "another server, or this one's last run, has its name".into(),
            error => error.to_string(),
        };
        let status = send_to_agent(&self.agent, Command::Status {})?;
        let lease = self.hold_lease(asked_at).await.map_err(failed)?;
        self.publish(&status, None).await.map_err(failed)?;
        let mut state =
            RackState::read(&self.keys, &self.etcd.list(&self.keys.0).await.map_err(failed)?.0)?;
        let limits = self.strictest(&state);
        if state.offers.is_none() || state.coordinator == lease {
            self.coordinate(&limits, &mut state).await.map_err(failed)?;
        }

        let offers = state.offers.as_ref();
        let watts = offers.and_then(|offers| offers.watts.get(&lease).copied());
        let status = RackStatus {
            name: self.rack.clone(),
            coordinator: offers.map(|offers| offers.coordinator.clone()),
            servers: state.servers.len(),
            problem: self.disagreement(&state),
        };
        state.servers.remove(&lease);
        let (alert, deployments) = self.read_others(&state);
        let news = RackUpdate { status, offer: watts.map(|it| (it, asked_at)), alert, deployments };
        let status = send_to_agent(&self.agent, Command::Rack { news })?;
        if let Some(session) = self.session.as_mut().filter(|_| watts.is_some()) {
            session.fresh_at = asked_at;
            self.publish(&status, Some(state.revision)).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn hold_lease(&mut self, now: f64) -> Result<i64, EtcdError> {
        let time = Duration::from_secs_f64(self.limits.lease_seconds);
        if let Some(Session { lease, .. }) = self.session {
            if self.etcd.renew_lease(lease, time / 2).await? {
                return Ok(lease);
            }
        }
        let lease = self.etcd.grant_lease(time).await?;
        let (entry, coordinator) = Default::default();
        self.session = Some(Session { lease, fresh_at: now, entry, coordinator });
        Ok(lease)
    }

    async fn publish(
        &mut self,
        status: &BoostStatus,
        confirmed: Option<i64>,
    ) -> Result<(), EtcdError> {
        let Some(Session { lease, entry: (old, revision), .. }) = &mut self.session else {
            return Ok(());
        };
        let kept = old.forecast.filter(|&it| status.forecast.is_some_and(|new| is_near(it, new)));
        let is_steady = are_near(&status.deployments, &old.deployments);
        let entry = ServerEntry {
            version: VERSION,
            server: self.server.clone(),
            limit_watts: self.limits.limit_watts,
            servers: self.limits.servers,
            forecast: kept.or(status.forecast),
            share_watts: status.share.map_or(0, |share| share.0),
            confirmed: confirmed.unwrap_or(old.confirmed),
            warnings: status.totals.warnings,
            cappings: status.totals.cappings,
            deployments: if is_steady { &old.deployments } else { &status.deployments }.clone(),
        };
        if entry != *old {
            let key = self.keys.server_entry(&self.server);
            *revision = self.etcd.swap(&key, *revision, Some(&json(&entry)), *lease).await?;
            *old = entry;
        }
        Ok(())
    }

    /// The strictest limits of any server. They differ while an operator changes them one by one.
    fn strictest(&self, state: &RackState) -> RackLimits {
        state.servers.values().fold(self.limits, |limits, entry| RackLimits {
            limit_watts: limits.limit_watts.min(entry.limit_watts),
            servers: limits.servers.max(entry.servers),
            ..limits
        })
    }

    fn disagreement(&self, state: &RackState) -> Option<String> {
        let RackLimits { limit_watts, servers, .. } = self.limits;
        let differs = |it: &&ServerEntry| (it.limit_watts, it.servers) != (limit_watts, servers);
        if let Some(ServerEntry { server, .. }) = state.servers.values().find(differs) {
            return Some(format!(
                "{server} has another `limit_watts` or `servers`; the stricter holds"
            ));
        }
        (state.servers.len() > servers as usize).then(|| {
            format!("more than `servers` have joined, so their safe shares pass {limit_watts} W")
        })
    }

    /// The election is the first write of the offers, which only one server can make.
    async fn coordinate(
        &mut self,
        limits: &RackLimits,
        state: &mut RackState,
    ) -> Result<(), EtcdError> {
        let Some(Session { lease, coordinator, .. }) = &mut self.session else { return Ok(()) };
        let member = |(&id, entry): (&i64, &ServerEntry)| Member {
            id,
            forecast: entry.forecast,
            watts: entry.share_watts,
            has_confirmed: entry.confirmed == state.revision,
        };
        // If the write fails, or may have, the next division starts from nothing.
        let mut next = std::mem::take(coordinator);
        let watts = next.advance(limits, &Vec::from_iter(state.servers.iter().map(member)));
        let offers = Offers { version: VERSION, coordinator: self.server.clone(), watts };
        if state.offers.as_ref() != Some(&offers) {
            let key = self.keys.offers();
            match self.etcd.swap(&key, state.revision, Some(&json(&offers)), *lease).await {
                Err(EtcdError::Conflict) => return Ok(()),
                written => (state.revision, state.offers) = (written?, Some(offers)),
            }
        }
        *coordinator = next;
        Ok(())
    }

    /// The worst alert that the other servers have had since the last exchange, and their metrics.
    fn read_others(&mut self, others: &RackState) -> (Option<Alert>, Deployments) {
        let earlier = std::mem::take(&mut self.alert_counts);
        let (mut alert, mut deployments) = (None, Deployments::new());
        for (&lease, entry) in &others.servers {
            self.alert_counts.insert(lease, (entry.warnings, entry.cappings));
            if let Some(&(warnings, cappings)) = earlier.get(&lease) {
                alert = alert.max((entry.warnings > warnings).then_some(Alert::Warning));
                alert = alert.max((entry.cappings > cappings).then_some(Alert::Capping));
            }
            for (name, &(sum, count)) in &entry.deployments {
                let total = deployments.entry(name.clone()).or_default();
                *total = (total.0 + sum, total.1.saturating_add(count));
            }
        }
        (alert, deployments)
    }
}
