//! Follows a handoff, and steps in when it is given back, lost or late.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use faas_cluster::Cluster;
use faas_cluster::message::{Handoff, Manifest, Reply, Request as Message, StageReport};
use faas_dispatch::Context;
use faas_types::activation::{ActivationId, Outcome, Status};
use faas_types::clock;
use faas_types::source::Instance;
use faas_workflow::machine::Machine;
use faas_workflow::site::Site;
use faas_workflow::task::Task;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Relays;
use super::carrying::{can_travel, tell};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a handoff, or a report about it, can be in transit.
const TRANSIT: Duration = Duration::from_secs(1);

/// What a workflow's run allows the other nodes to do.
#[derive(Clone, Copy)]
pub(crate) struct RelayLimits {
    /// The run's stages may be run twice.
    pub(crate) may_repeat: bool,
    pub(crate) steps_left: usize,
}

struct Relay<'a> {
    relays: &'a Relays,
    id: ActivationId,
    number: usize,
    holder: Arc<str>,
    mailbox: mpsc::UnboundedReceiver<StageReport>,
    /// Reports from different nodes can arrive out of order, so they wait here by number.
    reports: BTreeMap<usize, StageReport>,
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        self.relays.mailboxes.lock().remove(&self.id);
    }
}

impl Relay<'_> {
    /// None if the handoff is lost, or `max_wait` has run out.
    async fn next_report(
        &mut self,
        cluster: &Cluster,
        max_wait: Option<Duration>,
    ) -> Option<StageReport> {
        let began = clock::monotonic();
        let mut seen = began;
        loop {
            if let Some(report) = self.reports.remove(&self.number) {
                return Some(report);
            }
            if let Ok(report) = timeout(CHECK_INTERVAL, self.mailbox.recv()).await {
                self.reports.extend(report.map(|report| (report.number, report)));
                continue;
            }
            let (view, question) = (cluster.membership.view(), Message::Holds(self.id));
            let answer =
                timeout(CHECK_INTERVAL, cluster.mesh.ask(view.find(&self.holder)?, &question))
                    .await;
            let now = clock::monotonic();
            seen = if matches!(answer, Ok(Ok(Reply::Done))) { now } else { seen };
            let limit =
                if matches!(answer, Ok(Ok(_))) { TRANSIT } else { cluster.settings.lease() };
            if self.mailbox.is_empty()
                && (now > seen + limit || max_wait.is_some_and(|it| now > began + it))
            {
                return None;
            }
        }
    }
}

/// Sends one branch's stages to other nodes, and collects their outcomes.
#[derive(Default)]
pub(crate) struct Supervisor<'a> {
    /// Cached for the workflow that the branch was last in.
    manifest: Option<(Instance, Manifest)>,
    relay: Option<Relay<'a>>,
}

impl<'a> Supervisor<'a> {
    fn manifest(&mut self, relays: &Relays, cluster: &Cluster, task: &Task) -> &Manifest {
        let of = &task.workflow.of;
        self.manifest.take_if(|(instance, _)| *instance != of.instance());
        let place = |site: &Site| {
            let action = relays.parts.catalog.resolve(&of.source.namespace, site.action()?).ok()?;
            cluster.placement.place_stage(&action, &task.input).map(Arc::from)
        };
        let make = || {
            let nodes = task.workflow.table.sites.iter().map(place).collect();
            (
                of.instance(),
                Manifest { workflow: of.source.name.clone(), revision: of.revision.0, nodes },
            )
        };
        &self.manifest.get_or_insert_with(make).1
    }

    async fn send(
        &mut self,
        relays: &'a Relays,
        cluster: &Cluster,
        (machine, task): (&Machine, &Task),
        context: &Context,
        relay_limits: RelayLimits,
    ) -> Option<Relay<'a>> {
        let manifest = self.manifest(relays, cluster, task);
        let holder = manifest.nodes[task.site]
            .clone()
            .filter(|node| **node != *cluster.name && can_travel(task))?;
        context.start_mark.as_ref().is_none_or(|mark| mark.set()).then_some(())?;
        let (id, (sender, mailbox)) = (relays.parts.ids.next(), mpsc::unbounded_channel());
        let handoff = Handoff {
            id,
            supervisor: cluster.name.clone(),
            namespace: context.namespace.name.clone(),
            manifest: manifest.clone(),
            cause: context.parent,
            call_depth: context.depth,
            number: 0,
            max_number: relay_limits.steps_left,
            position: machine.position(),
            site: task.site,
            action: task.action.source.name.clone(),
            input: task.input.clone(),
        };
        relays.mailboxes.lock().insert(id, sender);
        let relay = Relay { relays, id, number: 0, holder, mailbox, reports: BTreeMap::new() };
        tell(cluster, &relay.holder, &Message::HandOver(handoff.into())).await.then_some(relay)
    }

    /// The stage's outcome, with the id of its record on another node unless it was lost. None if
    /// the stage is to run here.
    pub(crate) async fn follow(
        &mut self,
        relays: &'a Relays,
        cluster: &Cluster,
        (machine, task): (&Machine, &Task),
        context: &Context,
        relay_limits: RelayLimits,
    ) -> Option<(Option<ActivationId>, Outcome)> {
        let mut relay = match self.relay.take() {
            Some(relay) => relay,
            None => self.send(relays, cluster, (machine, task), context, relay_limits).await?,
        };
        let least = Duration::from_millis(cluster.settings.straggler_ms.into());
        let longest =
            task.workflow.predictor.lock().longest(task.site).filter(|_| relay_limits.may_repeat);
        let report =
            relay.next_report(cluster, longest.map(|longest| least.max(2 * longest))).await;
        let Some(StageReport { done, next, .. }) = report.filter(|report| report.site == task.site)
        else {
            tell(cluster, &relay.holder, &Message::Recall(relay.id)).await;
            relays.parts.metrics.relays_taken_back.inc();
            self.manifest = None;
            let problem = format!(
                "The node {} was lost with the stage at {}, which may have run.",
                relay.holder,
                task.site().place
            );
            return (!relay_limits.may_repeat)
                .then(|| (None, Outcome::error(Status::InternalError, &problem)));
        };
        let Some((id, outcome)) = done else {
            relays.parts.metrics.relays_taken_back.inc();
            return None;
        };
        task.workflow.predictor.lock().note_length(task.site, outcome.duration);
        if let Some(next) = next {
            (relay.holder, relay.number) = (next, relay.number + 1);
            self.relay = Some(relay);
        }
        Some((Some(id), outcome))
    }
}
