//! What the node tells clients about itself: its runtimes and its limits.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use faas_http::response::{self, Response};
use faas_types::action::{
    MAX_PAYLOAD_BYTES, MAX_SEQUENCE_ACTIONS, MIN_MEMORY_MIB, NATIVE_KIND, NODE_KIND, PYTHON_KIND,
    SEQUENCE_KIND,
};
use http::Method;
use serde_json::json;

use super::Api;
use super::action_document::{CONCURRENCY, LOGS_MIB, TIMEOUT_MS, listed_kinds};
use super::error::ApiResult;
use super::request::ApiRequest;

/// OpenWhisk has no word for "unlimited".
fn per_minute(limit: Option<NonZeroU32>) -> u32 {
    limit.map_or(i32::MAX.unsigned_abs(), u32::from)
}

/// `wskdeploy` reads the runtimes here.
pub(super) fn overview(api: &Api) -> Response {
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
    let limits = api.invoker.admission.limits();
    response::ok(&json!({
        "description": "Manx",
        "api_paths": ["/api/v1"],
        "api_version": "1.0.0",
        "api_version_path": "v1",
        "build": env!("CARGO_PKG_VERSION"),
        "tls_port": api.tls_port,
        "runtimes": runtimes,
        "limits": {
            "actions_per_minute": per_minute(limits.invocations_per_minute),
            "triggers_per_minute": per_minute(limits.fires_per_minute),
            "concurrent_actions": limits.concurrent_invocations.unwrap_or(limits.max_in_flight),
            "sequence_length": MAX_SEQUENCE_ACTIONS,
        },
    }))
}

pub(super) fn limits(api: &Api, request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    let limits = api.invoker.admission.limits();
    let concurrent = limits.concurrent_invocations.unwrap_or(limits.max_in_flight);
    Ok(response::ok(&json!({
        "invocationsPerMinute": per_minute(limits.invocations_per_minute),
        "firesPerMinute": per_minute(limits.fires_per_minute),
        "allowedKinds": Vec::from_iter(listed_kinds().into_iter().chain([SEQUENCE_KIND.into()])),
        "maxActionInstances": api.max_handlers_per_action,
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
