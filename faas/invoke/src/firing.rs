//! Firing a trigger: an invocation for each active rule, and a record of what became of them.

use std::sync::Arc;

use bytes::Bytes;
use faas_store::StoreError;
use faas_store::catalog::{Catalog, Stored};
use faas_types::activation::{Activation, ActivationId, Outcome, Status};
use faas_types::json;
use faas_types::namespace::Namespace;
use faas_types::source::Source;
use faas_types::trigger::{Rule, RuleStatus, Trigger};
use serde::Serialize;
use tokio::task::JoinSet;

use super::invoker::{InvokeError, Invoker};
use super::request::Request;

/// Why a rule's action was not invoked.
#[derive(Debug, thiserror::Error)]
enum RuleFailure {
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Failed(InvokeError),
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

fn line(rule: &Rule, outcome: &Result<ActivationId, RuleFailure>) -> String {
    let status = match outcome {
        Ok(_) => Status::Success,
        Err(RuleFailure::Failed(_)) => Status::InternalError,
        Err(RuleFailure::Invalid(_)) => Status::ApplicationError,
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

/// Returns once the invocations and the record are stored. `None` means that no rule is active.
/// Unless the node can take all of the invocations, it refuses the firing and starts none.
pub async fn fire(
    invoker: &Arc<Invoker>,
    namespace: Arc<Namespace>,
    trigger: Arc<Stored<Trigger>>,
    payload: Bytes,
) -> Result<Option<ActivationId>, InvokeError> {
    invoker.admission.count_firing(&namespace)?;
    // In a task, so that a client that hangs up cannot leave some rules out.
    let firing = tokio::spawn(apply_rules(Arc::clone(invoker), namespace, trigger, payload));
    firing.await.map_err(|error| StoreError::Failed(error.to_string()))?
}

async fn apply_rules(
    invoker: Arc<Invoker>,
    namespace: Arc<Namespace>,
    trigger: Arc<Stored<Trigger>>,
    payload: Bytes,
) -> Result<Option<ActivationId>, InvokeError> {
    let name = trigger.header.full_name();
    let rules = invoker.parts.catalog.rules_of(&name);
    if rules.iter().all(|rule| rule.status == RuleStatus::Inactive) {
        return Ok(None);
    }
    let (id, mut outcome) = (invoker.parts.ids.next(), Outcome::new(Status::Success, payload));
    let input = json::merge(&trigger.parameters.to_payload(), outcome.result.clone());
    let mut admitted = Vec::new();
    for rule in rules {
        let call =
            match request_for(&invoker.parts.catalog, &rule, Arc::clone(&namespace), input.clone())
            {
                Ok(request) => Ok((invoker.admission.admit(&request)?, request)),
                Err(problem) => Err(RuleFailure::Invalid(problem)),
            };
        admitted.push((call, rule));
        // Checking the payload for up to a thousand rules is slow, so let other tasks run.
        tokio::task::yield_now().await;
    }
    let mut applying = JoinSet::new();
    for (call, rule) in admitted {
        let invoker = Arc::clone(&invoker);
        let invocation = async move {
            let (permit, request) = call?;
            invoker.invoke_admitted(request, permit).await.map_err(RuleFailure::Failed)
        };
        applying.spawn(async move { (invocation.await, rule) });
    }
    let mut applied = applying.join_all().await;
    applied.sort_by(|(_, one), (_, other)| one.header.name.cmp(&other.header.name));
    outcome.logs = applied.iter().map(|(outcome, rule)| line(rule, outcome)).collect();
    let source = Source::new(&name.namespace, &name.name, &trigger.header.version, &name, &[]);
    let of = source.with_instance(trigger.instance).into();
    invoker.parts.records.add(&Activation { id, of, cause: None, outcome }, None);
    invoker.parts.records.flush().await;
    for (outcome, _) in applied {
        if let Err(RuleFailure::Failed(error)) = outcome {
            return Err(error);
        }
    }
    Ok(Some(id))
}

fn request_for(
    catalog: &Catalog,
    rule: &Rule,
    namespace: Arc<Namespace>,
    payload: Bytes,
) -> Result<Request, String> {
    if rule.status == RuleStatus::Inactive {
        let (rule, action) = (rule.header.full_name().path(), rule.action.path());
        return Err(format!("Rule '{rule}' is inactive, action '{action}' was not activated."));
    }
    let action = catalog.resolve(&namespace.name, &rule.action);
    let action = action.map_err(|error| error.to_string())?;
    Request::checked(namespace, action, payload).map_err(|error| error.to_string())
}
