//! A small client of the REST API.

pub mod output;
mod target;
mod trust;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Method, Request};
use ureq::tls::TlsConfig;

pub use self::target::Target;
pub use self::trust::Trust;

/// A blocking invocation may take a minute, and a large upload some more.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_IDLE: usize = 512;
const MAX_RESPONSE_BYTES: u64 = 512 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

#[derive(Debug)]
pub struct Client {
    agent: ureq::Agent,
    pub url: String,
    key: String,
    timeout: Option<Duration>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub activation_id: Option<String>,
    pub body: String,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
}

impl Reply {
    pub fn checked(self) -> Result<Self> {
        if self.status < 300 {
            return Ok(self);
        }
        match serde_json::from_str::<Refusal>(&self.body) {
            Ok(refusal) => bail!("{} (HTTP {})", refusal.error, self.status),
            Err(_) => bail!("the server answered HTTP {}", self.status),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.body)
            .context("the server's answer is not what OpenWhisk's API promises")
    }
}

impl Client {
    fn new(url: String, key: &str, tls: Option<TlsConfig>) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.tls_config(tls.unwrap_or_default());
        let config = config.max_idle_connections(MAX_IDLE).max_idle_connections_per_host(MAX_IDLE);
        Self { agent: config.build().into(), url, key: key.to_owned(), timeout: Some(TIMEOUT) }
    }

    /// Waits for any answer, however long it takes.
    pub fn without_timeout(self) -> Self {
        Self { timeout: None, ..self }
    }

    pub fn key_id(&self) -> &str {
        self.key.split(':').next().unwrap_or_default()
    }

    pub fn get(&self, path: &str) -> Result<Reply> {
        self.send(Method::GET, path, "")?.checked()
    }

    /// Any answer is a success here; see [`Reply::checked`].
    pub fn send(&self, method: Method, path: &str, body: &str) -> Result<Reply> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("authorization", format!("Basic {}", BASE64_STANDARD.encode(&self.key)))
            .header("content-type", "application/json")
            .body(body)
            .with_context(|| format!("{} is not a valid address", self.url))?;
        let unreachable = |error: ureq::Error| {
            let advice = match error.to_string().contains("certificate") {
                true => "Name the certificate's authority with --cacert",
                false => "Is `manx serve` running?",
            };
            anyhow!("cannot reach {}: {error}. {advice}", self.url)
        };
        let request = self.agent.configure_request(request).timeout_global(self.timeout).build();
        let mut response = self.agent.run(request).map_err(unreachable)?;
        let activation_id = response.headers().get("x-openwhisk-activation-id");
        Ok(Reply {
            status: response.status().as_u16(),
            activation_id: activation_id.and_then(|id| id.to_str().ok()).map(str::to_owned),
            body: response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_string()?,
        })
    }
}
