//! Firing a trigger: an invocation for each active rule, and a record of what became of them.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use tokio::task::JoinSet;

use super::{InvokeError, Invoker, Request};
use crate::clock;
use crate::entity::activation::{Activation, ActivationId, Outcome, Status};
use crate::entity::namespace::Namespace;
use crate::entity::source::Source;
use crate::entity::trigger::{Rule, RuleStatus, Trigger};
use crate::json;
use crate::store::StoreError;
use crate::store::catalog::Stored;

/// Why a rule's action was not invoked.
#[derive(Debug, thiserror::Error)]
enum Miss {
    #[error("{0}")]
    Unfit(String),
    #[error(transparent)]
    Refused(#[from] InvokeError),
}

/// A line of a trigger's log. The field names are OpenWhisk's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    rule: String,
    action: String,
    status_code: u8,
    success: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    activation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

fn line(rule: &Rule, outcome: &Result<ActivationId, Miss>) -> String {
    let status = match outcome {
        Ok(_) => Status::Success,
        Err(Miss::Refused(InvokeError::Store(_))) => Status::InternalError,
        Err(_) => Status::ApplicationError,
    };
    let line = Line {
        rule: rule.header.full_name().path(),
        action: rule.action.path(),
        status_code: status as u8,
        success: outcome.is_ok(),
        activation_id: outcome.as_ref().ok().map(ToString::to_string),
        error: outcome.as_ref().err().map(ToString::to_string),
    };
    serde_json::to_string(&line).expect("a line is JSON")
}

impl Invoker {
    /// Returns once the invocations and the record are stored. `None` means that no rule is active.
    /// If the node could take none of the invocations, that is an error and there is no record.
    pub async fn fire(
        self: &Arc<Self>,
        namespace: Arc<Namespace>,
        trigger: Arc<Stored<Trigger>>,
        payload: Bytes,
    ) -> Result<Option<ActivationId>, InvokeError> {
        let counted = self.admission.count_firing(&namespace, clock::monotonic());
        counted.inspect_err(|refusal| self.parts.metrics.count_refusal(refusal.label()))?;
        // In a task, so that a client that hangs up cannot leave some rules out.
        let firing = tokio::spawn(Arc::clone(self).apply_rules(namespace, trigger, payload));
        firing.await.map_err(|error| StoreError::Failed(error.to_string()))?
    }

    async fn apply_rules(
        self: Arc<Self>,
        namespace: Arc<Namespace>,
        trigger: Arc<Stored<Trigger>>,
        payload: Bytes,
    ) -> Result<Option<ActivationId>, InvokeError> {
        let name = trigger.header.full_name();
        let rules = self.parts.catalog.rules_of(&name);
        if rules.iter().all(|rule| rule.status == RuleStatus::Inactive) {
            return Ok(None);
        }
        let (id, mut outcome) = (self.parts.ids.next(), Outcome::new(Status::Success, payload));
        let input = json::merge(&trigger.parameters.to_payload(), outcome.result.clone());
        let mut applying = JoinSet::new();
        for rule in rules {
            let (invoker, namespace) = (Arc::clone(&self), Arc::clone(&namespace));
            let input = input.clone();
            applying.spawn(async move { (invoker.apply(&rule, namespace, input).await, rule) });
        }
        let mut applied = applying.join_all().await;
        applied.sort_by(|(_, one), (_, other)| one.header.name.cmp(&other.header.name));
        outcome.logs = applied.iter().map(|(outcome, rule)| line(rule, outcome)).collect();
        if applied.iter().all(|(outcome, _)| outcome.is_err()) {
            for (outcome, _) in applied {
                if let Err(Miss::Refused(error)) = outcome {
                    return Err(error);
                }
            }
        }
        let source = Source::new(&name.namespace, &name.name, &trigger.header.version, &name, &[]);
        let of = source.with_instance(trigger.instance).into();
        self.parts.records.add(Activation { id, of, cause: None, outcome }, None);
        self.parts.records.flush().await;
        Ok(Some(id))
    }

    async fn apply(
        self: &Arc<Self>,
        rule: &Rule,
        namespace: Arc<Namespace>,
        payload: Bytes,
    ) -> Result<ActivationId, Miss> {
        if rule.status == RuleStatus::Inactive {
            let (rule, action) = (rule.header.full_name().path(), rule.action.path());
            let message =
                format!("Rule '{rule}' is inactive, action '{action}' was not activated.");
            return Err(Miss::Unfit(message));
        }
        let action = self.parts.catalog.resolve(&namespace.name, &rule.action);
        let action = action.map_err(|error| Miss::Unfit(error.to_string()))?;
        let request = Request::checked(namespace, action, payload);
        Ok(self.invoke_later(request.map_err(|error| Miss::Unfit(error.to_string()))?).await?)
    }
}
