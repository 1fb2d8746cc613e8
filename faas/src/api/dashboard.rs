//! The dashboard: a page that holds no data, and the overview that it fetches with a key.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{CONTENT_SECURITY_POLICY, HeaderValue};
use hyper::{Method, StatusCode};
use manx_host::doctor::Diagnosis;
use manx_protocol::client::Client;
use manx_protocol::messages::boost::{BoostStatus, Command};
use manx_protocol::messages::power::PowerStatus;
use manx_protocol::messages::{Reply, Request, Status};
use rustc_hash::FxHashMap;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::actions::offload;
use super::{Api, Asking, power};
use crate::clock;
use crate::history::{self, Point};
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::power::report::ActionPower;

const MARKUP: &str = include_str!("../../dashboard/page.html");
const STYLE: &str = include_str!("../../dashboard/style.css");
const SCRIPT: &str = concat!(
    include_str!("../../dashboard/elements.js"),
    include_str!("../../dashboard/chart.js"),
    include_str!("../../dashboard/panels.js"),
    include_str!("../../dashboard/power.js"),
    include_str!("../../dashboard/boost.js"),
    include_str!("../../dashboard/workflows.js"),
    include_str!("../../dashboard/main.js"),
);
const MAX_ACTIONS: usize = 100;

/// Where to learn about the machine that the node runs on.
#[derive(Debug)]
pub struct Machine {
    /// The first that answers is the node's agent.
    agent_sockets: Vec<PathBuf>,
    sysroot: PathBuf,
    diagnosis: OnceLock<Diagnosis>,
}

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

impl Machine {
    pub fn new(agent_sockets: Vec<PathBuf>, sysroot: PathBuf) -> Self {
        Self { agent_sockets, sysroot, diagnosis: OnceLock::new() }
    }

    /// This waits for the agent, so it belongs on a thread that may block.
    fn ask(&self, request: &Request) -> Option<Reply> {
        self.agent_sockets.iter().find_map(|it| Client::connect(it).ok()?.ask(request.clone()).ok())
    }

    pub(super) fn agent_status(&self) -> Option<Box<Status>> {
        let Reply::Status(status) = self.ask(&Request::Status)? else { return None };
        Some(status)
    }

    pub(super) fn power(&self) -> Option<Box<PowerStatus>> {
        let Reply::Power(power) = self.ask(&Request::Power)? else { return None };
        Some(power)
    }

    /// `None` if there is no agent.
    pub(super) fn boost(&self, command: Command) -> Option<std::io::Result<Box<BoostStatus>>> {
        Some(self.agent_sockets.iter().find_map(|it| Client::connect(it).ok())?.boost(command))
    }

    fn report(&self, sandbox: Vec<(&'static str, bool)>) -> MachineReport<'_> {
        let agent = self.agent_status();
        let mechanisms = self.diagnosis.get_or_init(|| Diagnosis::of(&self.sysroot));
        MachineReport { agent, mechanisms, sandbox }
    }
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
    let html = HeaderValue::from_static("text/html; charset=UTF-8");
    let mut response = message::typed(StatusCode::OK, html, PAGE.0.as_str());
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, PAGE.1.clone());
    response
}

impl Api {
    /// The most lately called actions come first, and then the most lately changed.
    pub(super) async fn overview(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let (invoker, machine) = (Arc::clone(&self.invoker), Arc::clone(&self.machine));
        invoker.parts.records.flush().await;
        let pools = invoker.parts.dispatcher.snapshot().await.pools;
        let sandbox = asking.must_be_operator().ok().map(|()| self.launcher.protection().parts());
        let (node, namespace) = (self.node_name.clone(), asking.caller.name.clone());
        offload(move || {
            let mut handlers = FxHashMap::default();
            for (deployed, census) in pools {
                *handlers.entry(deployed.revision).or_default() += census.handlers();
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
            message::ok(&Overview {
                power: power::actions(&invoker, &namespace),
                node,
                release: env!("CARGO_PKG_VERSION"),
                namespace,
                now,
                slot_ms: history::SLOT_MS,
                span_ms: history::SPAN_MS,
                action_count: actions.len(),
                actions: rows.collect(),
                machine: sandbox.map(|parts| machine.report(parts.into())),
            })
        })
        .await
    }
}
