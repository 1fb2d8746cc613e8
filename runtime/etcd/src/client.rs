//! The few calls to etcd that a node makes, through etcd's JSON gateway. A gRPC client would add
//! protoc and minutes to everyone's first build.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::tls::{Stream, Tls};
use crate::urls::{EtcdUrl, EtcdUrls};

const CONNECT_TIME: Duration = Duration::from_secs(1);
const CALL_TIME: Duration = Duration::from_secs(5);
const PAGE_KEYS: u32 = 256;
/// Part of etcd's reply to a log-in while authentication is turned off.
const NO_PASSWORDS: &str = "authentication is not enabled";
/// Parts of the errors for a client that has no password, or no certificate.
const REFUSALS: [&str; 3] = ["user name is empty", "permission denied", "received fatal alert"];

/// A connection that has been cut off is given up, so that a new one works as soon as it can.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("the key was written by another client")]
    Conflict,
    #[error("{0}")]
    Unavailable(String),
}

type Failure = Box<dyn Error + Send + Sync>;

/// The gateway writes 64-bit numbers as strings, and leaves out what is zero or empty.
fn number<'de, D: Deserializer<'de>>(from: D) -> Result<i64, D::Error> {
    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
}

fn binary<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
    BASE64_STANDARD
        .decode(String::deserialize(from)?)
        .map(Bytes::from)
        .map_err(serde::de::Error::custom)
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    #[serde(deserialize_with = "binary")]
    pub key: Bytes,
    #[serde(deserialize_with = "binary")]
    pub value: Bytes,
    #[serde(deserialize_with = "number")]
    pub mod_revision: i64,
    #[serde(deserialize_with = "number")]
    pub lease: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Event {
    /// Set only for a deletion.
    #[serde(rename = "type")]
    pub deletion: Option<String>,
    pub kv: Entry,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    #[serde(deserialize_with = "number")]
    revision: i64,
}

/// What is used of every call's reply.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    header: Header,
    kvs: Vec<Entry>,
    more: bool,
    succeeded: bool,
    #[serde(rename = "ID", deserialize_with = "number")]
    id: i64,
    #[serde(rename = "TTL", deserialize_with = "number")]
    ttl: i64,
    token: String,
    events: Vec<Event>,
    canceled: bool,
    cancel_reason: String,
    #[serde(deserialize_with = "number")]
    compact_revision: i64,
}

/// One reply of a stream.
#[derive(Deserialize)]
struct Streamed {
    result: Reply,
}

#[derive(Deserialize)]
struct Refusal {
    message: String,
}

pub struct Etcd {
    urls: Vec<EtcdUrl>,
    tls: Option<Arc<Tls>>,
    /// Counts failovers. The member in use is this number, modulo the number of members.
    pub failovers: watch::Sender<usize>,
    token: Mutex<Option<String>>,
}

pub struct Events {
    body: Incoming,
    unread: BytesMut,
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T, Failure> {
    Ok(serde_json::from_slice(&body.collect().await?.to_bytes())?)
}

/// The end of the range of keys under `prefix`. That ends in a slash, and the next byte is `0`.
fn range_end(prefix: &str) -> String {
    encode(format!("{}0", prefix.trim_end_matches('/')))
}

/// Makes a connection fail soon after it is cut off, and send small writes at once.
pub fn tune_socket(socket: &TcpStream) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(SILENCE / 2).with_interval(Duration::from_secs(1));
    SockRef::from(socket).set_tcp_keepalive(&probes)?;
    SockRef::from(socket).set_tcp_user_timeout(Some(SILENCE))?;
    socket.set_nodelay(true)
}

impl Etcd {
    pub fn new(urls: &EtcdUrls, tls: Option<Arc<Tls>>) -> Self {
        Self {
            urls: urls.0.clone(),
            tls,
            failovers: watch::Sender::new(0),
            token: Mutex::default(),
        }
    }

    fn url(&self) -> &EtcdUrl {
        &self.urls[*self.failovers.borrow() % self.urls.len()]
    }

    /// Connects to the first member that answers. Trying several is safe, as nothing has been sent
    /// yet.
    pub async fn connect(&self) -> Result<(&EtcdUrl, TcpStream), Failure> {
        for left in (0..self.urls.len()).rev() {
            let (failovers, url) = (*self.failovers.borrow(), self.url());
            match timeout(CONNECT_TIME, TcpStream::connect(&url.address))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(socket) => return Ok((url, socket)),
                Err(error) if left == 0 => return Err(error.into()),
                Err(_) => self.fail_over(failovers),
            }
        }
        Err("it has no address".into())
    }

    fn fail_over(&self, failed: usize) {
        self.failovers.send_if_modified(|failovers| {
            *failovers == failed && std::mem::replace(failovers, failed + 1) == failed
        });
    }

    async fn post(
        &self,
        path: &str,
        body: &Value,
        token: Option<String>,
    ) -> Result<Incoming, Failure> {
        let (url, socket) = self.connect().await?;
        tune_socket(&socket)?;
        let stream: Box<dyn Stream> = match self.tls.as_ref().filter(|_| url.is_secure) {
            Some(tls) => tls.secure(&url.address, socket).await?,
            None => Box::new(socket),
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        // With this header, a member that has lost its leader fails the request instead of hanging.
        let mut request = hyper::Request::post(format!("/v3/{path}"))
            .header(HOST, &url.address)
            .header("Grpc-Metadata-hasleader", "true");
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, token);
        }
        let response =
            sender.send_request(request.body(Full::new(Bytes::from(body.to_string())))?).await?;
        let (status, body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        Err(parse::<Refusal>(body)
            .await
            .map_or_else(|_| format!("HTTP {status}"), |it| it.message)
            .into())
    }

    async fn log_in(&self) -> Result<Option<String>, Failure> {
        let Some((name, password)) = self.urls.iter().find_map(|url| url.login.as_ref()) else {
            return Ok(None);
        };
        let body = json!({"name": name, "password": password});
        let token = match self.post("auth/authenticate", &body, None).await {
            // Accepting this lets nodes be given a password before etcd begins to ask for it.
            Err(error) if error.to_string().contains(NO_PASSWORDS) => None,
            answer => Some(parse::<Reply>(answer?).await?.token),
        };
        self.token.lock().clone_from(&token);
        Ok(token)
    }

    async fn open(&self, path: &str, body: &Value) -> Result<Incoming, Failure> {
        let known = self.token.lock().clone();
        if known.is_some() {
            match self.post(path, body, known).await {
                Err(error) if error.to_string().contains("auth") => {}
                answered => return answered,
            }
        }
        self.post(path, body, self.log_in().await?).await
    }

    async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, EtcdError> {
        let failovers = *self.failovers.borrow();
        timeout(limit, work).await.unwrap_or_else(|_| Err("it did not answer".into())).map_err(
            |error| {
                let problem = format!("etcd at {}: {error}", self.url().address);
                self.fail_over(failovers);
                EtcdError::Unavailable(problem)
            },
        )
    }

    async fn call(&self, path: &str, body: Value) -> Result<Reply, EtcdError> {
        self.within(CALL_TIME, async { parse(self.open(path, &body).await?).await }).await
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, EtcdError> {
        Ok(self.call("kv/range", json!({"key": encode(key)})).await?.kvs.pop())
    }

    /// Whether etcd answers a read that has no token. `None` if it could not be asked.
    pub async fn is_open_to_anyone(&self, key: &str) -> Option<bool> {
        let body = json!({"key": encode(key), "serializable": true});
        let Err(error) = self.post("kv/range", &body, None).await else { return Some(true) };
        let causes = std::iter::successors(Some(&*error as &dyn Error), |&error| error.source());
        let text: String = causes.map(ToString::to_string).collect();
        REFUSALS.iter().any(|refusal| text.contains(refusal)).then_some(false)
    }

    /// The revision at which the key was last written, or 0. One member answers, with no quorum.
    pub async fn revision_of(&self, key: &str, limit: Duration) -> Result<i64, EtcdError> {
        let body = json!({"key": encode(key), "serializable": true});
        let read = async { parse::<Reply>(self.open("kv/range", &body).await?).await };
        Ok(self.within(limit, read).await?.kvs.pop().map_or(0, |entry| entry.mod_revision))
    }

    /// The keys under a prefix as of one revision, and that revision.
    pub async fn list(&self, prefix: &str) -> Result<(Vec<Entry>, i64), EtcdError> {
        let (mut entries, mut revision) = (Vec::<Entry>::new(), 0);
        loop {
            let start = entries
                .last()
                .map_or_else(|| encode(prefix), |last| encode([&last.key[..], b"\0"].concat()));
            let query = json!({"key": start, "range_end": range_end(prefix), "limit": PAGE_KEYS, "revision": revision});
            let page = self.call("kv/range", query).await?;
            revision = if revision == 0 { page.header.revision } else { revision };
            entries.extend(page.kvs);
            if !page.more {
                return Ok((entries, revision));
            }
        }
    }

    /// Writes or deletes, if the key was last written at `expected`, or is absent and that is 0.
    pub async fn swap(
        &self,
        key: &str,
        expected: i64,
        value: Option<&[u8]>,
        lease: i64,
    ) -> Result<i64, EtcdError> {
        self.swap_and_touch(key, expected, value, lease, None).await
    }

    /// As [`Self::swap`], and `touched` is written next in the same revision, with no value.
    pub async fn swap_and_touch(
        &self,
        key: &str,
        expected: i64,
        value: Option<&[u8]>,
        lease: i64,
        touched: Option<&str>,
    ) -> Result<i64, EtcdError> {
        let key = encode(key);
        let change = match value {
            Some(value) => {
                json!({"request_put": {"key": key, "value": encode(value), "lease": lease.to_string()}})
            }
            None => json!({"request_delete_range": {"key": key}}),
        };
        let test = json!({"key": key, "target": "MOD", "mod_revision": expected.to_string()});
        let touch = touched.map(|key| json!({"request_put": {"key": encode(key)}}));
        let changes = Vec::from_iter([change].into_iter().chain(touch));
        let reply = self.call("kv/txn", json!({"compare": [test], "success": changes})).await?;
        reply.succeeded.then_some(reply.header.revision).ok_or(EtcdError::Conflict)
    }

    pub async fn grant_lease(&self, time: Duration) -> Result<i64, EtcdError> {
        Ok(self.call("lease/grant", json!({"TTL": time.as_secs()})).await?.id)
    }

    /// Renews a lease. False if it has already expired.
    pub async fn renew_lease(&self, lease: i64, limit: Duration) -> Result<bool, EtcdError> {
        let body = json!({"ID": lease.to_string()});
        let renew = async { parse::<Streamed>(self.open("lease/keepalive", &body).await?).await };
        Ok(self.within(limit, renew).await?.result.ttl > 0)
    }

    pub async fn revoke_lease(&self, lease: i64) -> Result<(), EtcdError> {
        self.call("lease/revoke", json!({"ID": lease.to_string()})).await.map(drop)
    }

    pub async fn watch(&self, prefix: &str, from: i64) -> Result<Events, EtcdError> {
        let request = json!({"key": encode(prefix), "range_end": range_end(prefix), "start_revision": from.to_string()});
        let body = json!({"create_request": request});
        // etcd takes a watch with a lapsed token, and then cancels it without naming that cause.
        let open = async { self.post("watch", &body, self.log_in().await?).await };
        Ok(Events { body: self.within(CALL_TIME, open).await?, unread: BytesMut::new() })
    }
}

impl Events {
    /// The next events, or `None` if etcd has compacted them away. This is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<Event>>, Failure> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                let line = self.unread.split_to(searched + end + 1);
                return match serde_json::from_slice::<Streamed>(&line)?.result {
                    Reply { compact_revision: 1.., .. } => Ok(None),
                    Reply { canceled: true, cancel_reason, .. } => {
                        Err(format!("it ended the watch: {cancel_reason}").into())
                    }
                    reply => Ok(Some(reply.events)),
                };
            }
            searched = self.unread.len();
            let frame = self.body.frame().await.ok_or("it closed the watch")??;
            self.unread.extend(frame.into_data().ok());
        }
    }
}
