//! Rules.

use faas_http::response;
use faas_store::catalog::Catalog;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::header::Header;
use faas_types::json;
use faas_types::name::FullName;
use faas_types::trigger::{Rule, RuleStatus, Trigger};
use http::Method;
use serde::{Deserialize, Serialize};

use super::entities::{Put, find, parse, read_put};
use super::error::{ApiError, ApiResult};
use super::request::ApiRequest;

/// One firing invokes at most this many actions.
const MAX_RULES_PER_TRIGGER: usize = 1000;

#[derive(Deserialize, Serialize)]
pub(super) struct PathName {
    path: String,
    name: String,
}

impl From<&FullName> for PathName {
    fn from(name: &FullName) -> Self {
        let (path, name) = name.path_and_leaf();
        Self { path, name }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a rule's trigger and action must be names")]
enum Reference {
    Text(String),
    Parts(PathName),
}

#[derive(Deserialize)]
struct OwnPut {
    trigger: Option<Reference>,
    action: Option<Reference>,
}

#[derive(Deserialize)]
struct StatusPost {
    status: RuleStatus,
}

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    header: Header,
    status: RuleStatus,
    trigger: PathName,
    action: PathName,
}

/// An empty name counts as none.
fn resolve(reference: Option<Reference>, caller: &str) -> ApiResult<Option<FullName>> {
    let text = reference.map(|reference| match reference {
        Reference::Text(text) => text,
        Reference::Parts(PathName { path, name }) => format!("/{path}/{name}"),
    });
    let text = text.filter(|text| !text.is_empty());
    Ok(text.map(|text| FullName::resolve(&text, caller)).transpose()?)
}

pub(super) async fn route(request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    match *request.method {
        Method::GET => Ok(response::ok(&describe(catalog, &*find::<Rule>(&request, name)?))),
        Method::PUT => put(request, name).await,
        Method::POST => set_status(request, name).await,
        Method::DELETE => {
            let rule = find::<Rule>(&request, name)?;
            catalog.delete(&rule.header.full_name(), rule.revision).await?;
            let status = RuleStatus::Inactive;
            Ok(response::ok(&Document { status, ..describe(catalog, &rule) }))
        }
        _ => Err(ApiError::wrong_method()),
    }
}

pub(super) fn list(request: &ApiRequest<'_>) -> ApiResult {
    let rules = request.catalog().list::<Rule>(&request.caller.name);
    request.list("rules", rules, |rule| rule.revision, |rule| describe(request.catalog(), &rule))
}

fn has_trigger(catalog: &Catalog, rule: &Rule) -> bool {
    catalog.get::<Trigger>(&rule.header.namespace, &rule.trigger).is_some()
}

fn describe(catalog: &Catalog, rule: &Rule) -> Document {
    Document {
        header: rule.header.clone(),
        status: if has_trigger(catalog, rule) { rule.status } else { RuleStatus::Inactive },
        trigger: PathName { path: rule.header.namespace.clone(), name: rule.trigger.clone() },
        action: PathName::from(&rule.action),
    }
}

async fn put(mut request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    let Put { old, header, own, .. } = read_put::<Rule, OwnPut>(&mut request, name).await?;
    let (caller, before) = (request.caller.name.as_str(), old.as_deref());
    let trigger = resolve(own.trigger, caller)?;
    let trigger = trigger.or_else(|| before.map(|old| FullName::new(caller, &old.trigger)));
    let action = resolve(own.action, caller)?.or_else(|| before.map(|old| old.action.clone()));
    let (trigger, action) = trigger.zip(action).ok_or_else(|| {
        ApiError::bad_request("A rule requires a valid trigger and a valid action.")
    })?;
    if trigger.namespace != caller {
        return Err(ApiError::forbidden(&trigger.to_string()));
    }
    if catalog.get::<Trigger>(caller, &trigger.name).is_none() {
        return Err(ApiError::missing(format!("The trigger {trigger} does not exist.")));
    }
    catalog.resolve(caller, &action)?;
    let siblings = catalog.rules_of(&trigger);
    if siblings.iter().filter(|rule| rule.header.name != name).count() >= MAX_RULES_PER_TRIGGER {
        let message = format!("A trigger may have at most {MAX_RULES_PER_TRIGGER} rules.");
        return Err(ApiError::bad_request(message));
    }
    let status = before.map_or(RuleStatus::Active, |old| old.status);
    let rule = Rule { header, trigger: trigger.name, action, status };
    catalog.put(&rule, before.map(|old| old.revision)).await?;
    Ok(response::ok(&describe(catalog, &rule)))
}

async fn set_status(request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    let body = request.body.read("request", MAX_PAYLOAD_BYTES).await?;
    let StatusPost { status } = parse(json::trim(&body))?;
    let old = find::<Rule>(&request, name)?;
    if status == RuleStatus::Active && !has_trigger(catalog, &old) {
        return Err(ApiError::missing("Only rules with existing triggers can be activated."));
    }
    let rule = Rule { status, ..Rule::clone(&old) };
    if status != old.status {
        catalog.put(&rule, Some(old.revision)).await?;
    }
    Ok(response::ok(&describe(catalog, &rule)))
}
