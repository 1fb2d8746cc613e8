//! Runs a handoff's stages for as long as they belong on this node, and then passes it on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use faas_cluster::Cluster;
use faas_cluster::message::{Handoff, Request as Message, StageReport};
use faas_dispatch::{Call, Lineage};
use faas_types::activation::{Activation, ActivationId, Outcome};
use faas_types::clock;
use faas_workflow::answer::Answer;
use faas_workflow::machine::{Machine, Need};
use faas_workflow::task::Task;

use super::Relays;
use crate::request::Request;

/// True if it was sent.
pub(super) async fn tell(cluster: &Cluster, node: &str, message: &Message) -> bool {
    let view = cluster.membership.view();
    let Some(member) = view.find(node).filter(|member| cluster.placement.is_answering(member))
    else {
        return false;
    };
    cluster.mesh.tell(member, message).await.is_ok()
}

pub(super) fn can_travel(task: &Task) -> bool {
    !task.is_inline()
        && !task.speculates
        && task.action.is_function()
        && !task.action.is_transaction
}

impl Relays {
    pub async fn run_handoff(&self, cluster: &Cluster, mut handoff: Box<Handoff>) {
        let id = handoff.id;
        self.held.lock().entry(id).or_default().0 += 1;
        loop {
            let (supervisor, number, site) =
                (handoff.supervisor.clone(), handoff.number, handoff.site);
            let (done, next) = self.run_stage(cluster, &mut handoff).await.unzip();
            let is_recalled =
                self.held.lock().get(&id).is_some_and(|&(_, is_recalled)| is_recalled);
            let mut next = next.flatten().filter(|node| **node != *supervisor && !is_recalled);
            let mut kept = None;
            match &next {
                Some(node) if **node == *cluster.name => kept = Some(handoff),
                Some(node) if tell(cluster, node, &Message::HandOver(handoff)).await => {}
                _ => next = None,
            }
            let report = StageReport { handoff: id, number, site, done, next };
            tell(cluster, &supervisor, &Message::Tell(report.into())).await;
            let Some(kept) = kept else { break };
            handoff = kept;
        }
        // The handoff can return to this node before this task has finished sending it away.
        let mut held = self.held.lock();
        if held.get_mut(&id).is_some_and(|(count, _)| std::mem::replace(count, *count - 1) == 1) {
            held.remove(&id);
        }
    }

    /// Runs the handoff's stage and advances the handoff. Returns the outcome and the node for the
    /// next stage, if that can travel. `None` means that this node declined the stage.
    async fn run_stage(
        &self,
        cluster: &Cluster,
        handoff: &mut Handoff,
    ) -> Option<((ActivationId, Outcome), Option<Arc<str>>)> {
        let (parts, namespace) = (&self.parts, &handoff.namespace);
        let takes_work =
            cluster.membership.is_valid() && !cluster.is_draining.load(Ordering::Relaxed);
        let of =
            parts.action_named(namespace, &handoff.manifest.workflow).filter(|_| takes_work)?;
        let workflow =
            parts.workflows.of(&of).ok().filter(|_| of.revision.0 == handoff.manifest.revision)?;
        let action =
            parts.action_named(namespace, &handoff.action).filter(|it| it.is_function())?;
        let lineage = Some(Lineage { depth: handoff.call_depth, ..Lineage::UNKNOWN });
        let (namespace, payload) = (parts.catalog.namespace(namespace)?, handoff.input.clone());
        let request = Request { lineage, ..Request::placed(namespace, action, payload) };
        let _permit = self.admission.readmit(&request);

        let (id, mut context) = (parts.ids.next(), self.admission.context_for(&request));
        let due = request.action.target.map(|target| clock::monotonic() + target);
        (context.parent, context.due) = (handoff.cause, due);
        let source = Arc::clone(&request.action.source);
        let mut outcome =
            self.functions.run(Call::new(id, request.action, request.payload, context)).await;
        outcome.met_target = due.map(|due| clock::monotonic() <= due);
        let logs = std::mem::take(&mut outcome.logs);
        let logged = Outcome { logs, ..outcome.clone() };
        parts
            .records
            .add(&Activation { id, of: source, cause: handoff.cause, outcome: logged }, None);

        let mut machine = Machine::at(workflow, std::mem::take(&mut handoff.position));
        machine.take_answer(Answer { status: outcome.status, result: outcome.result.clone() });
        let next = match machine.advance(parts.lookup(&handoff.namespace)) {
            Need::Run(task) if can_travel(&task) && handoff.number < handoff.max_number => {
                (handoff.number, handoff.position, handoff.site) =
                    (handoff.number + 1, machine.position(), task.site);
                (handoff.action, handoff.input) = (task.action.source.name.clone(), task.input);
                let named = handoff.manifest.nodes.get(task.site).cloned().flatten();
                named.or_else(|| Some(cluster.name.as_str().into()))
            }
            _ => None,
        };
        Some(((id, outcome), next))
    }
}
