//! Namespaces, their keys and their limits.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use hyper::{Method, StatusCode};
use serde::Serialize;
use serde_json::json;

use super::action_document::{CONCURRENCY, LOGS_MIB, TIMEOUT_MS, listed_kinds};
use super::alarms::SYSTEM_NAMESPACE;
use super::{Api, Asking};
use crate::entity::action::MIN_MEMORY_MIB;
use crate::entity::action::{
    MAX_PAYLOAD_BYTES, MAX_SEQUENCE_ACTIONS, NATIVE_KIND, NODE_KIND, PYTHON_KIND, SEQUENCE_KIND,
};
use crate::entity::name::OWN_NAMESPACE;
use crate::entity::namespace::{Key, Namespace};
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::store::StoreError;

const MAX_NAMESPACES: usize = 10_000;

#[derive(Serialize)]
struct NewNamespace<'a> {
    name: &'a str,
    key: String,
}

pub(super) fn list_own(asking: &Asking<'_>) -> Result<Response, ApiError> {
    asking.must_be(&Method::GET)?;
    Ok(message::ok(&[&asking.caller.name]))
}

/// OpenWhisk has no word for "unlimited".
fn per_minute(limit: Option<NonZeroU32>) -> u32 {
    limit.map_or(i32::MAX.unsigned_abs(), u32::from)
}

impl Api {
    /// `wskdeploy` reads the runtimes here.
    pub(super) fn describe_api(&self) -> Response {
        let mut runtimes = BTreeMap::<_, Vec<_>>::new();
        for kind in listed_kinds() {
            let family = kind.split(':').next().unwrap_or_default().to_owned();
            runtimes.entry(family).or_default().push(json!({
                "kind": kind,
                "default": ([PYTHON_KIND, NODE_KIND, NATIVE_KIND].contains(&kind.as_str())),
                "deprecated": false,
                "attached": true,
                "requireMain": false,
                "image": "",
            }));
        }
        let limits = self.invoker.limits();
        message::ok(&json!({
            "description": "Manx",
            "api_paths": ["/api/v1"],
            "api_version": "1.0.0",
            "api_version_path": "v1",
            "build": env!("CARGO_PKG_VERSION"),
            "tls_port": self.tls_port,
            "runtimes": runtimes,
            "limits": {
                "actions_per_minute": per_minute(limits.invocations_per_minute),
                "triggers_per_minute": per_minute(limits.fires_per_minute),
                "concurrent_actions": limits.concurrent_invocations.unwrap_or(limits.max_in_flight),
                "sequence_length": MAX_SEQUENCE_ACTIONS,
            },
        }))
    }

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
        if name == SYSTEM_NAMESPACE {
            return Err(ApiError::bad_request(format!("The name '{name}' is reserved for feeds.")));
        }
        if catalog.namespace_names().len() >= MAX_NAMESPACES {
            return Err(ApiError::bad_request(format_args!(
                "The node is at its limit of {MAX_NAMESPACES} namespaces."
            )));
        }
        let exposure = &self.invoker.parts.exposure;
        exposure.probe().await;
        if let Some(gap) = exposure.gap() {
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, gap));
        }
        let (stored, key) = Key::generate(false);
        let namespace = Namespace { name: name.to_owned(), keys: vec![stored] };
        match catalog.create_namespace(&namespace).await {
            Ok(()) => Ok(message::ok(&NewNamespace { name, key })),
            Err(StoreError::Conflict) => {
                Err(ApiError::new(StatusCode::CONFLICT, "resource already exists"))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn describe_limits(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let limits = self.invoker.limits();
        let concurrent = limits.concurrent_invocations.unwrap_or(limits.max_in_flight);
        Ok(message::ok(&json!({
            "invocationsPerMinute": per_minute(limits.invocations_per_minute),
            "firesPerMinute": per_minute(limits.fires_per_minute),
            "allowedKinds": listed_kinds().into_iter().chain([SEQUENCE_KIND.into()]).collect::<Vec<_>>(),
            "maxActionInstances": self.max_handlers_per_action,
            "concurrentInvocations": concurrent,
            "storeActivations": true,
            "minActionMemory": MIN_MEMORY_MIB,
            "maxActionMemory": limits.max_action_memory_mib,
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
