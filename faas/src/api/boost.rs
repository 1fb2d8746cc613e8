//! The operator's way to the agent's boosts over HTTP, and what the server tells the agent itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hyper::{Method, StatusCode};
use manx_policy::boost::request::{BoostRequest, Metric};
use manx_protocol::messages::boost::{ActionReading, Command};

use super::actions::offload;
use super::{Api, Asking};
use crate::dispatch::Snapshot;
use crate::entity::name::FullName;
use crate::entity::namespace::FIRST_NAMESPACE;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::node::TENANT_NAME;
use crate::{clock, json};

const MAX_COMMAND_BYTES: usize = 16 << 10;
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

impl Api {
    pub(super) async fn boost(&self, asking: Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be_operator()?;
        let mut command = Command::Status {};
        if asking.method != Method::GET {
            asking.must_be(&Method::POST)?;
            let body = asking.body.read("command", MAX_COMMAND_BYTES).await?;
            command = serde_json::from_slice(json::trim(&body)).map_err(ApiError::malformed)?;
        }
        if matches!(command, Command::Serving { .. } | Command::Rack { .. }) {
            return Err(ApiError::bad_request("Only Manx itself gives that command."));
        }
        let machine = Arc::clone(&self.machine);
        match offload(move || machine.boost(command)).await? {
            Some(Ok(status)) => Ok(message::ok(&status)),
            Some(Err(why)) => Err(ApiError::bad_request(format!("The agent refused: {why}."))),
            None => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "No agent answers.")),
        }
    }

    /// With no action, it is the whole queue or the worst latency.
    fn measure(&self, ask: &BoostRequest, snapshot: &Snapshot) -> Option<ActionReading> {
        let named = ask.action.as_deref().map(|name| FullName::resolve(name, FIRST_NAMESPACE));
        let (named, history) = (named.transpose().ok()?, &self.invoker.parts.metrics.history);
        let value = match ask.metric? {
            Metric::LatencyUs => history.recent_p99_us(named.as_ref(), clock::epoch_ms()),
            Metric::Queue => {
                let pools = snapshot.pools.iter().filter(|(deployed, _)| {
                    named.as_ref().is_none_or(|name| *name == deployed.action.full_name())
                });
                pools.map(|(_, census)| census.waiting + census.held).sum::<usize>() as f64
            }
            Metric::Utilisation => return None,
        };
        Some(ActionReading { action: ask.action.clone(), metric: ask.metric?, value })
    }

    /// Reports the metrics that requests follow, and deadlines at risk. Runs until it is dropped.
    pub(crate) async fn ask_for_boosts(self: Arc<Self>) {
        let (parts, mut asks, mut risks) = (&self.invoker.parts, Vec::new(), None);
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            let mut status = None;
            if parts.profiles.has_boost() {
                let snapshot = parts.dispatcher.snapshot().await;
                let count = snapshot.boosts.top + parts.metrics.history.missed();
                let is_at_risk = risks.replace(count).is_some_and(|before| count > before);
                let readings = asks.iter().filter_map(|ask| self.measure(ask, &snapshot)).collect();
                let machine = Arc::clone(&self.machine);
                let report = move || machine.boost(Command::Serving { is_at_risk, readings });
                status = offload(report).await.ok().flatten().and_then(Result::ok);
            }
            let (requests, signals) =
                status.map(|it| (it.requests, it.signals)).unwrap_or_default();
            asks = requests
                .into_iter()
                .map(|it| it.ask)
                .filter(|it| it.matches(TENANT_NAME))
                .collect();
            if let Some(cluster) = &parts.cluster {
                let is_short = signals.iter().any(|signal| signal.workload == TENANT_NAME);
                cluster.is_short.store(is_short, Ordering::Relaxed);
            }
        }
    }
}
