//! Triggers.

use std::collections::BTreeMap;
use std::sync::Arc;

use faas_http::response::{self, Response};
use faas_invoke::{InvokeError, Refusal, firing};
use faas_store::catalog::Catalog;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::header::Header;
use faas_types::json;
use faas_types::name::FullName;
use faas_types::pairs::Pairs;
use faas_types::trigger::{RuleStatus, Trigger};
use http::{Method, StatusCode};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::entities::{Put, find, read_put};
use super::error::{ApiError, ApiResult};
use super::invoke::{accepted, lineage_in_transaction};
use super::request::ApiRequest;
use super::rules::PathName;

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    header: &'a Header,
    parameters: &'a Pairs,
    limits: NoLimits,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    rules: BTreeMap<String, Link>,
}

#[derive(Serialize)]
struct NoLimits {}

#[derive(Serialize)]
struct Link {
    action: PathName,
    status: RuleStatus,
}

pub(super) async fn route(request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    match *request.method {
        Method::GET => Ok(show(catalog, &*find::<Trigger>(&request, name)?)),
        Method::PUT => put(request, name).await,
        Method::POST => fire(request, name).await,
        Method::DELETE => {
            let trigger = find::<Trigger>(&request, name)?;
            catalog.delete(&trigger.header.full_name(), trigger.revision).await?;
            Ok(show(catalog, &trigger))
        }
        _ => Err(ApiError::wrong_method()),
    }
}

pub(super) fn list(request: &ApiRequest<'_>) -> ApiResult {
    let triggers = request.catalog().list::<Trigger>(&request.caller.name);
    request.list("triggers", triggers, |it| it.revision, |it| it.header.clone())
}

fn show(catalog: &Catalog, Trigger { header, parameters, .. }: &Trigger) -> Response {
    let rules = catalog.rules_of(&header.full_name());
    let links = rules.iter().map(|rule| {
        let link = Link { action: PathName::from(&rule.action), status: rule.status };
        (rule.header.full_name().path(), link)
    });
    response::ok(&Document { header, parameters, limits: NoLimits {}, rules: links.collect() })
}

async fn put(mut request: ApiRequest<'_>, name: &str) -> ApiResult {
    let catalog = request.catalog();
    let Put { old, header, parameters, .. } =
        read_put::<Trigger, IgnoredAny>(&mut request, name).await?;
    let feed = header.annotations.get::<String>("feed").unwrap_or_default();
    if header.annotations.raw("feed").is_some() && FullName::resolve(&feed, name).is_err() {
        return Err(ApiError::bad_request("Feed name is not valid."));
    }
    let parameters = parameters.or_else(|| old.as_ref().map(|old| old.parameters.clone()));
    let schedule = old.as_ref().and_then(|old| old.schedule.clone());
    let trigger = Trigger { header, parameters: parameters.unwrap_or_default(), schedule };
    catalog.put(&trigger, old.map(|old| old.revision)).await?;
    Ok(show(catalog, &trigger))
}

async fn fire(request: ApiRequest<'_>, name: &str) -> ApiResult {
    let body = request.body.read("request", MAX_PAYLOAD_BYTES).await?;
    let trigger = find::<Trigger>(&request, name)?;
    let payload = json::object(body, |_| ()).map_err(ApiError::malformed)?;
    if lineage_in_transaction(request.invoker, request.handler, &request.caller).await.is_some() {
        return Err(InvokeError::from(Refusal::Irrevocable).into());
    }
    let fired =
        firing::fire(request.invoker, Arc::clone(&request.caller), trigger, payload).await?;
    Ok(fired.map_or_else(|| response::empty(StatusCode::NO_CONTENT), accepted))
}
