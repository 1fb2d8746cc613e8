//! Tells the agent how the functions are doing, so that it can decide on frequency boosts.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use faas_dispatch::Snapshot;
use faas_invoke::Invoker;
use faas_types::clock;
use faas_types::name::FullName;
use faas_types::namespace::FIRST_NAMESPACE;
use manx_policy::boost::request::{BoostRequest, Metric};
use manx_protocol::messages::boost::{ActionReading, Command};
use tokio::task::spawn_blocking;

use crate::api::MachineInfo;

/// The server's name among its agent's workloads.
pub const TENANT_NAME: &str = "functions";
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// The value of the metric that a boost request follows. If the request names no action, that is
/// the length of all queues together, or the worst action's latency.
fn measure(invoker: &Invoker, ask: &BoostRequest, snapshot: &Snapshot) -> Option<ActionReading> {
    let named = ask.action.as_deref().map(|name| FullName::resolve(name, FIRST_NAMESPACE));
    let (named, history) = (named.transpose().ok()?, &invoker.parts.metrics.history);
    let value = match ask.metric? {
        Metric::LatencyUs => history.recent_p99_us(named.as_ref(), clock::epoch_ms()),
        Metric::Queue => {
            let pools = snapshot.pools.iter().filter(|(deployed, _)| {
                named.as_ref().is_none_or(|name| *name == deployed.action.full_name())
            });
            pools.map(|(_, counts)| counts.waiting + counts.held).sum::<usize>() as f64
        }
        Metric::Utilisation => return None,
    };
    Some(ActionReading { action: ask.action.clone(), metric: ask.metric?, value })
}

/// Reports those metrics, and whether deadlines are at risk. Runs until it is dropped.
pub(super) async fn run(invoker: Arc<Invoker>, machine: Arc<MachineInfo>) {
    let parts = &invoker.parts;
    let mut asks = Vec::new();
    let mut last_count = None;
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        let mut status = None;
        if parts.profiles.has_boost() {
            let snapshot = parts.dispatcher.snapshot().await;
            // Calls that needed the top frequency, and calls that missed their targets.
            let count = snapshot.boosts.top + parts.metrics.history.missed();
            let is_at_risk = last_count.replace(count).is_some_and(|before| count > before);
            let readings =
                asks.iter().filter_map(|ask| measure(&invoker, ask, &snapshot)).collect();
            let machine = Arc::clone(&machine);
            let report = move || machine.boost(Command::Serving { is_at_risk, readings });
            status = spawn_blocking(report).await.ok().flatten().and_then(Result::ok);
        }
        let (requests, signals) = status.map(|it| (it.requests, it.signals)).unwrap_or_default();
        asks = requests.into_iter().map(|it| it.ask).filter(|it| it.matches(TENANT_NAME)).collect();
        if let Some(cluster) = &parts.cluster {
            let has_signal = signals.iter().any(|signal| signal.workload == TENANT_NAME);
            cluster.should_scale_out.store(has_signal, Ordering::Relaxed);
        }
    }
}
