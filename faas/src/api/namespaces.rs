//! Namespaces, their keys and their limits.

use std::collections::BTreeMap;

use hyper::{Method, StatusCode};
use serde::Serialize;
use serde_json::json;

use super::action_document::{CONCURRENCY, LOGS_MIB, MIN_MEMORY_MIB, TIMEOUT_MS};
use super::error::ApiError;
use super::message::{self, Response};
use super::{Api, Asking};
use crate::entity::action::{MAX_PAYLOAD_BYTES, MAX_SEQUENCE_ACTIONS};
use crate::entity::name::OWN_NAMESPACE;
use crate::entity::namespace::Namespace;
use crate::store::StoreError;

const MAX_NAMESPACES: usize = 10_000;

#[derive(Serialize)]
struct NewNamespace<'a> {
    name: &'a str,
    key: String,
}

pub(super) fn describe_api() -> Response {
    message::ok(&json!({
        "description": "Manx",
        "api_paths": ["/api/v1"],
        "api_version": "1.0.0",
        "api_version_path": "v1",
        "build": env!("CARGO_PKG_VERSION"),
    }))
}

pub(super) fn list_own(asking: &Asking<'_>) -> Result<Response, ApiError> {
    asking.must_be(&Method::GET)?;
    Ok(message::ok(&[&asking.caller.name]))
}

pub(super) fn list_nothing(asking: &Asking<'_>) -> Result<Response, ApiError> {
    asking.must_be(&Method::GET)?;
    Ok(message::json(StatusCode::OK, "[]"))
}

/// What a list answers with `?count=true`.
pub(super) fn count(collection: &str, count: u64) -> Response {
    message::ok(&BTreeMap::from([(collection, count)]))
}

impl Api {
    pub(super) fn list_namespaces(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        asking.must_be_operator()?;
        let mut names = self.invoker.parts.catalog.namespace_names();
        names.sort_unstable();
        Ok(message::ok(&names))
    }

    pub(super) async fn create_namespace(
        &self,
        asking: &Asking<'_>,
        name: &str,
    ) -> Result<Response, ApiError> {
        asking.must_be(&Method::PUT)?;
        asking.must_be_operator()?;
        let catalog = &self.invoker.parts.catalog;
        if name == OWN_NAMESPACE {
            return Err(ApiError::bad_request(
                "The name '_' is reserved: it means the caller's namespace.",
            ));
        }
        if catalog.namespace_names().len() >= MAX_NAMESPACES {
            return Err(ApiError::bad_request(format_args!(
                "The node is at its limit of {MAX_NAMESPACES} namespaces."
            )));
        }
        let namespace = Namespace::with_new_key(name);
        match catalog.create_namespace(&namespace).await {
            Ok(()) => Ok(message::ok(&NewNamespace { name, key: namespace.key() })),
            Err(StoreError::Conflict) => {
                Err(ApiError::new(StatusCode::CONFLICT, "resource already exists"))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn describe_limits(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let concurrent = self.limits.concurrent_invocations.unwrap_or(self.limits.max_in_flight);
        // OpenWhisk has no word for "unlimited".
        let most = i32::MAX.unsigned_abs();
        Ok(message::ok(&json!({
            "invocationsPerMinute": self.limits.invocations_per_minute.map_or(most, u32::from),
            "concurrentInvocations": concurrent,
            "storeActivations": true,
            "minActionMemory": MIN_MEMORY_MIB,
            "maxActionMemory": self.limits.max_action_memory_mib,
            "minActionLogs": LOGS_MIB.start(),
            "maxActionLogs": LOGS_MIB.end(),
            "minActionTimeout": TIMEOUT_MS.start(),
            "maxActionTimeout": TIMEOUT_MS.end(),
            "minActionConcurrency": CONCURRENCY.start(),
            "maxActionConcurrency": CONCURRENCY.end(),
            "maxParameterSize": format!("{MAX_PAYLOAD_BYTES} B"),
            "maxPayloadSize": format!("{MAX_PAYLOAD_BYTES} B"),
            "maxSequenceLength": MAX_SEQUENCE_ACTIONS,
        })))
    }
}
