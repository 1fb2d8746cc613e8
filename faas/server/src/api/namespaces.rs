//! Listing and creating namespaces.

use faas_http::response;
use faas_store::StoreError;
use faas_types::name::OWN_NAMESPACE;
use faas_types::namespace::{Key, Namespace};
use http::Method;
use serde::Serialize;

use super::alarms::SYSTEM_NAMESPACE;
use super::error::{ApiError, ApiResult};
use super::request::ApiRequest;

const MAX_NAMESPACES: usize = 10_000;

#[derive(Serialize)]
struct NewNamespace<'a> {
    name: &'a str,
    key: String,
}

pub(super) fn list_own(request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    Ok(response::ok(&[&request.caller.name]))
}

pub(super) fn list_all(request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    request.must_be_operator()?;
    let mut names = request.catalog().namespace_names();
    names.sort_unstable();
    Ok(response::ok(&names))
}

pub(super) async fn create(request: &ApiRequest<'_>, name: &str) -> ApiResult {
    request.must_be(&Method::PUT)?;
    request.must_be_operator()?;
    let catalog = request.catalog();
    if name == OWN_NAMESPACE {
        return Err(ApiError::bad_request(
            "The name '_' is reserved: it means the caller's namespace.",
        ));
    }
    if name == SYSTEM_NAMESPACE {
        return Err(ApiError::bad_request(format!("The name '{name}' is reserved for feeds.")));
    }
    if catalog.namespace_names().len() >= MAX_NAMESPACES {
        return Err(ApiError::bad_request(format_args!(
            "The node is at its limit of {MAX_NAMESPACES} namespaces."
        )));
    }
    let exposure = &request.invoker.parts.exposure;
    exposure.probe().await;
    if let Some(gap) = exposure.gap() {
        return Err(ApiError::unavailable(gap));
    }
    let (stored, key) = Key::generate(false);
    let namespace = Namespace { name: name.to_owned(), keys: vec![stored] };
    match catalog.create_namespace(&namespace).await {
        Ok(()) => Ok(response::ok(&NewNamespace { name, key })),
        Err(StoreError::Conflict) => Err(ApiError::conflict("resource already exists")),
        Err(error) => Err(error.into()),
    }
}
