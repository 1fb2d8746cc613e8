//! Posts each signal to scale out to the operator's webhook.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use manx_protocol::client::Client;
use manx_protocol::config::rack::Webhook;
use manx_protocol::messages::boost::{Command, Signal};
use serde::Serialize;
use ureq::tls::TlsConfig;

const POLL: Duration = Duration::from_millis(500);
/// A signal is sent again this often while it lasts, and after `RETRY` if it did not arrive.
const REPEAT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Notice<'a> {
    version: u32,
    server: &'a str,
    #[serde(flatten)]
    signal: &'a Signal,
    why: String,
}

/// Starts a thread that polls the agent at the socket `agent`, until the process ends.
pub fn start(webhook: Webhook, tls: TlsConfig, server: &str, agent: PathBuf) -> io::Result<()> {
    let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let http = settings.tls_config(tls).timeout_global(Some(RETRY)).build().into();
    let sender = WebhookSender { http, webhook, server: server.into() };
    let thread = std::thread::Builder::new().name("agent-webhook".into());
    thread.spawn(move || sender.follow(&agent)).map(drop)
}

struct WebhookSender {
    http: ureq::Agent,
    webhook: Webhook,
    server: String,
}

impl WebhookSender {
    fn send(&self, signal: &Signal) -> Result<(), Box<dyn Error>> {
        let (server, why) = (&self.server, signal.reason.to_string());
        let body = serde_json::to_string(&Notice { version: 1, server, signal, why })?;
        let reply = self.http.post(&self.webhook.0).content_type("application/json").send(body)?;
        let status = reply.status();
        if status.is_success() { Ok(()) } else { Err(format!("it answered HTTP {status}").into()) }
    }

    fn follow(&self, agent: &Path) {
        let mut due = HashMap::<String, Instant>::new();
        loop {
            std::thread::sleep(POLL);
            let status = Client::connect(agent).and_then(|mut it| it.boost(Command::Status {}));
            let signals = status.map(|status| status.signals).unwrap_or_default();
            due.retain(|workload, _| signals.iter().any(|signal| signal.workload == *workload));
            for signal in &signals {
                if due.get(&signal.workload).is_some_and(|&then| Instant::now() < then) {
                    continue;
                }
                let sent = self.send(signal).inspect_err(|error| {
                    tracing::warn!("the webhook at {:?} took no signal: {error}", self.webhook);
                });
                let wait = if sent.is_ok() { REPEAT } else { RETRY };
                due.insert(signal.workload.clone(), Instant::now() + wait);
            }
        }
    }
}
