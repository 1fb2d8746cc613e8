//! Sends an invocation to the node that placement names. Its record stays there.

use std::sync::Arc;
use std::time::Duration;

use faas_cluster::message::{self, Invocation, Reply};
use faas_cluster::{Cluster, MeshError, Place};
use faas_store::StoreError;
use faas_types::activation::Activation;

use super::{Answer, InvokeError, Invoker};
use crate::request::Request;

impl Invoker {
    /// `None` means run it here: it belongs here, or the other node is known not to have begun it.
    pub(super) async fn forward(
        &self,
        cluster: &Cluster,
        request: &Request,
        max_wait: Option<Duration>,
    ) -> Result<Option<Answer<Activation>>, InvokeError> {
        let (of, _counted) = (Arc::clone(&request.action.source), Arc::clone(&self.forwarded));
        let mut refusals = 0;
        let reply = loop {
            let Place::There { view, node, must_accept } =
                cluster.placement.place(&request.action, &request.payload, refusals)
            else {
                return Ok(None);
            };
            let (namespace, action, payload) =
                (of.namespace.clone(), of.name.clone(), request.payload.clone());
            let invocation = Invocation { namespace, action, payload, max_wait, must_accept };
            match cluster.mesh.ask(&view.members[node], &message::Request::Invoke(invocation)).await
            {
                Ok(Reply::Busy(load)) => cluster.placement.note_load(&view.members[node], load),
                reply => break reply,
            }
            refusals += 1;
        };
        let problem = match reply {
            Ok(Reply::Finished(id, outcome)) => {
                let activation = Activation { id, of, cause: None, outcome: *outcome };
                return Ok(Some(Answer::Finished(activation)));
            }
            Ok(Reply::Accepted(id)) => return Ok(Some(Answer::Accepted(id))),
            Ok(Reply::Failed(problem)) => problem,
            Err(lost @ MeshError::InDoubt(_)) => {
                format!("{lost}, and the invocation may or may not have run")
            }
            Ok(_) | Err(MeshError::Unsent(..)) => return Ok(None),
        };
        Err(StoreError::Unavailable(problem).into())
    }

    /// Invocations that are running here, and not only waiting for another node.
    pub fn in_flight_here(&self) -> usize {
        self.admission.in_flight().saturating_sub(Arc::strong_count(&self.forwarded) - 1)
    }

    /// Runs an invocation that another node has checked and forwarded.
    pub async fn take_forwarded(
        self: &Arc<Self>,
        Invocation { namespace, action, payload, max_wait, .. }: Invocation,
    ) -> Reply {
        let action = self.parts.action_named(&namespace, &action);
        let found = self.parts.catalog.namespace(&namespace).zip(action);
        let Some((namespace, action)) = found else { return Reply::Declined };
        let request = Request::placed(namespace, action, payload);
        let show = |it: &Activation| Reply::Finished(it.id, it.outcome.clone().into());
        let answer = match max_wait {
            Some(max_wait) => self.invoke(request, max_wait, show).await,
            None => self.invoke_later(request).await.map(Answer::Accepted),
        };
        match answer {
            Ok(Answer::Finished(reply)) => reply,
            Ok(Answer::Accepted(id)) => Reply::Accepted(id),
            Err(InvokeError::Refused(_)) => Reply::Declined,
            Err(error) => Reply::Failed(error.to_string()),
        }
    }
}
