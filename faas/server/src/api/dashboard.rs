//! The dashboard: a page that holds no data, and the overview that it fetches with a key.

use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use faas_dispatch::power::report::ActionPower;
use faas_http::response::{self, Response};
use faas_invoke::history::{self, Point};
use faas_types::clock;
use http::header::{CONTENT_SECURITY_POLICY, HeaderValue};
use http::{Method, StatusCode};
use manx_host::doctor::Diagnosis;
use manx_protocol::messages::Status;
use rustc_hash::FxHashMap;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::error::ApiResult;
use super::request::{ApiRequest, offload};
use super::{Api, power};

const MARKUP: &str = include_str!("../../../dashboard/page.html");
const STYLE: &str = include_str!("../../../dashboard/style.css");
const SCRIPT: &str = concat!(
    include_str!("../../../dashboard/elements.js"),
    include_str!("../../../dashboard/chart.js"),
    include_str!("../../../dashboard/panels.js"),
    include_str!("../../../dashboard/power.js"),
    include_str!("../../../dashboard/boost.js"),
    include_str!("../../../dashboard/workflows.js"),
    include_str!("../../../dashboard/main.js"),
);
const MAX_ACTIONS: usize = 100;

#[derive(Serialize)]
struct Overview<'a> {
    node: String,
    release: &'static str,
    namespace: String,
    now: u64,
    slot_ms: u64,
    span_ms: u64,
    action_count: usize,
    actions: Vec<ActionRow>,
    power: Vec<ActionPower>,
    /// Only for the operator.
    machine: Option<MachineReport<'a>>,
}

#[derive(Serialize)]
struct ActionRow {
    name: String,
    kind: String,
    handlers: usize,
    history: Vec<Point>,
}

#[derive(Serialize)]
struct MachineReport<'a> {
    agent: Option<Box<Status>>,
    mechanisms: &'a Diagnosis,
    sandbox: Vec<(&'static str, bool)>,
}

/// Web actions are served from the same address. `sandbox` gives this page an origin of its own, so
/// that their scripts cannot read the key that is typed into it.
pub(super) fn page() -> Response {
    static PAGE: LazyLock<(String, HeaderValue)> = LazyLock::new(|| {
        let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text));
        let policy = format!(
            "sandbox allow-scripts allow-forms; default-src 'none'; script-src 'sha256-{}'; \
             style-src 'sha256-{}'; connect-src 'self'; img-src data:; form-action 'none'; \
             frame-ancestors 'none'",
            hash(SCRIPT),
            hash(STYLE)
        );
        let page = MARKUP.replace("/* style */", STYLE).replace("/* script */", SCRIPT);
        (page, policy.try_into().expect("base64 is a valid header value"))
    });
    let html = "text/html; charset=UTF-8";
    let mut response = response::typed(StatusCode::OK, html, PAGE.0.as_str());
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, PAGE.1.clone());
    response
}

/// The most recently called actions come first, and then the most recently changed.
pub(super) async fn overview(api: &Api, request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    let (invoker, machine) = (Arc::clone(&api.invoker), Arc::clone(&api.machine));
    invoker.parts.records.flush().await;
    let pools = invoker.parts.dispatcher.snapshot().await.pools;
    let sandbox = request.must_be_operator().ok().map(|()| api.launcher.protection().parts());
    let (node, namespace) = (api.node_name.clone(), request.caller.name.clone());
    offload(move || {
        let mut handlers = FxHashMap::default();
        for (deployed, counts) in pools {
            *handlers.entry(deployed.revision).or_default() += counts.handlers();
        }
        let (history, now) = (&invoker.parts.metrics.history, clock::epoch_ms());
        let mut actions = invoker.parts.catalog.actions(&namespace);
        actions.sort_by_cached_key(|deployed| {
            let called = history.last_slot(&deployed.action.full_name());
            std::cmp::Reverse((called, deployed.revision))
        });
        let rows = actions.iter().take(MAX_ACTIONS).map(|deployed| ActionRow {
            name: deployed.action.name.clone(),
            kind: deployed.action.exec.kind().to_owned(),
            handlers: handlers.get(&deployed.revision).copied().unwrap_or(0),
            history: history.points(&deployed.action.full_name(), now),
        });
        response::ok(&Overview {
            power: power::actions(&invoker, &namespace),
            node,
            release: env!("CARGO_PKG_VERSION"),
            namespace,
            now,
            slot_ms: history::SLOT_MS,
            span_ms: history::SPAN_MS,
            action_count: actions.len(),
            actions: rows.collect(),
            machine: sandbox.map(|parts| MachineReport {
                agent: machine.agent_status(),
                mechanisms: machine.diagnosis(),
                sandbox: parts.into(),
            }),
        })
    })
    .await
}
