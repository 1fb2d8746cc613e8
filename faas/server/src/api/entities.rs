//! What the routes of actions, packages, triggers and rules have in common.

use std::sync::Arc;

use faas_store::catalog::{Kind, Stored};
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::annotations;
use faas_types::deployed::Deployed;
use faas_types::header::Header;
use faas_types::pairs::Pairs;
use faas_types::resolver::Unresolved;
use faas_types::{clock, json};
use http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{ApiError, ApiResult};
use super::request::ApiRequest;

/// Parameters and annotations, with room for their keys.
const MAX_PUT_BYTES: usize = 3 * MAX_PAYLOAD_BYTES;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct CommonPut {
    version: Option<String>,
    publish: Option<bool>,
    annotations: Option<Pairs>,
    parameters: Option<Pairs>,
}

/// A PUT, with its common fields applied to the entity that it replaces.
pub(super) struct Put<T, Own> {
    pub(super) old: Option<Arc<Stored<T>>>,
    pub(super) header: Header,
    pub(super) parameters: Option<Pairs>,
    pub(super) own: Own,
}

pub(super) fn parse<T: DeserializeOwned>(object: &[u8]) -> ApiResult<T> {
    serde_json::from_slice(object).map_err(ApiError::malformed)
}

pub(super) fn next_version(wanted: Option<String>, old: Option<&str>) -> ApiResult<String> {
    let wanted = wanted.filter(|version| !version.is_empty());
    let text = wanted.as_deref().or(old).unwrap_or("0.0.0");
    let parts: Option<Vec<u32>> = text.split('.').map(|part| part.parse().ok()).collect();
    let Some(mut parts) = parts.filter(|parts| parts.len() <= 3) else {
        return Err(ApiError::malformed(format_args!("the version {text:?} is not like 1.2.3")));
    };
    parts.resize(3, 0);
    let patch = parts[2].saturating_add(wanted.is_none().into());
    Ok(format!("{}.{}.{patch}", parts[0], parts[1]))
}

pub(super) fn check_parameters(parameters: &Pairs) -> ApiResult<()> {
    ApiError::check_size("parameters", parameters.size_bytes(), MAX_PAYLOAD_BYTES)?;
    let is_unfit = |(name, value): &(String, String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    match parameters.init_variables().into_iter().find(is_unfit) {
        Some((name, _)) => Err(ApiError::bad_request(format!(
            "The init parameter {name:?} cannot be an environment variable."
        ))),
        None => Ok(()),
    }
}

pub(super) fn find<T: Kind>(request: &ApiRequest<'_>, name: &str) -> ApiResult<Arc<Stored<T>>> {
    request.catalog().get(&request.caller.name, name).ok_or_else(ApiError::not_found)
}

/// The action as the caller reaches it, with the parameters that it inherits from its package.
pub(super) fn find_action(request: &ApiRequest<'_>, name: &str) -> ApiResult<Arc<Deployed>> {
    let found = request.catalog().resolve_in(&request.caller.name, request.namespace(), name);
    found.map_err(|error| match error {
        Unresolved::NoAction(_) => ApiError::not_found(),
        _ => error.into(),
    })
}

/// Refuses a name that an entity of another kind has, since all kinds share one space of names.
pub(super) fn check_noun(request: &ApiRequest<'_>, name: &str, noun: &str) -> ApiResult<()> {
    match request.catalog().noun_of(&request.caller.name, name).filter(|&other| other != noun) {
        Some(other) => Err(ApiError::conflict(format_args!(
            "Resource by this name exists but is not in this collection: {name:?} is the name \
             of some {other}."
        ))),
        None => Ok(()),
    }
}

/// Checks that a PUT may create or replace this name. `existing` counts the node's entities of this
/// kind.
pub(super) fn check_put(
    request: &ApiRequest<'_>,
    (noun, name): (&str, &str),
    existing: impl FnOnce() -> usize,
) -> ApiResult<()> {
    let overwrite = request.query.flag("overwrite", false)?;
    check_noun(request, name, noun)?;
    match request.catalog().noun_of(&request.caller.name, name) {
        Some(_) if !overwrite => Err(ApiError::conflict("resource already exists")),
        None if existing() >= request.invoker.admission.limits().max_actions.get() => {
            let message =
                format!("The node is at its max_actions, and can hold no further {noun}.");
            Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message))
        }
        _ => Ok(()),
    }
}

pub(super) async fn read_put<T: Kind, Own: DeserializeOwned>(
    request: &mut ApiRequest<'_>,
    name: &str,
) -> ApiResult<Put<T, Own>> {
    let catalog = request.catalog();
    let body = request.body.read("request", MAX_PUT_BYTES).await?;
    let old = find::<T>(request, name).ok();
    check_put(request, (T::NOUN, name), || catalog.count::<T>())?;
    let body = json::object(body, |_| ()).map_err(ApiError::malformed)?;
    let (put, before) = (parse::<CommonPut>(&body)?, old.as_deref().map(|old| old.header()));
    let mut written = put.annotations.iter();
    written.try_for_each(annotations::check_beside_actions).map_err(ApiError::bad_request)?;
    let annotations = put.annotations.or_else(|| before.map(|old| old.annotations.clone()));
    let header = Header {
        namespace: request.caller.name.clone(),
        name: name.to_owned(),
        version: next_version(put.version, before.map(|old| old.version.as_str()))?,
        publish: put.publish.or(before.map(|old| old.publish)).unwrap_or(false),
        annotations: annotations.unwrap_or_default(),
        updated_epoch_ms: clock::epoch_ms(),
    };
    ApiError::check_size("annotations", header.annotations.size_bytes(), MAX_PAYLOAD_BYTES)?;
    put.parameters.iter().try_for_each(check_parameters)?;
    Ok(Put { old, header, parameters: put.parameters, own: parse(&body)? })
}
