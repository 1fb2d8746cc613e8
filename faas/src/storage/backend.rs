//! The Redis behind the service, whoever runs it.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use super::cache::{Cache, fence};
use super::isolation::{Grant, Isolation};
use super::private::PrivateRedis;
use super::resp::Protocol;
use super::upstream::{Fault, Upstream, within};
use crate::config::redis_url::RedisUrl;
use crate::config::storage::Settings;

pub(super) const NO_SHARED_REDIS: &str =
    "functions have no storage in a cluster unless every node is given the same --redis";
const LOADING_RETRY: Duration = Duration::from_millis(20);
const FAREWELL: Duration = Duration::from_secs(1);

pub(super) struct Backend {
    pub(super) url: RedisUrl,
    private: Option<PrivateRedis>,
    isolation: Isolation,
    timeout: Duration,
    pub(super) is_clustered: bool,
    /// The cluster's id, if its nodes cache.
    fence: Option<(String, Rc<Cache>)>,
    has_been_reached: Cell<bool>,
}

impl Backend {
    pub(super) fn new(
        settings: &Settings,
        folder: PathBuf,
        node_id: String,
        is_clustered: bool,
        fence: Option<(String, Rc<Cache>)>,
    ) -> Self {
        let (url, private) = match &settings.redis {
            Some(url) => (url.clone(), None),
            None => {
                let private = PrivateRedis::new(folder, settings);
                (private.url(), Some(private))
            }
        };
        Self {
            isolation: Isolation::new(node_id, url.database),
            url,
            private,
            is_clustered,
            fence,
            timeout: settings.timeout(),
            has_been_reached: Cell::new(false),
        }
    }

    /// A namespace's shared link. It stays the operator's, and carries only commands that the
    /// service knows to keep to their database.
    pub(super) async fn open_link(&self, namespace: &str) -> Result<(Upstream, Grant), Fault> {
        let mut loading = None;
        let open = async {
            let mut link = match &self.private {
                Some(_) if self.is_clustered => return Err(Fault::Private(NO_SHARED_REDIS.into())),
                Some(private) => private.log_in().await?,
                None => Upstream::log_in(&self.url).await?,
            };
            loop {
                match link.ask(&[b"PING"]).await {
                    Err(fault) if fault.is_refusal("LOADING") => loading = Some(fault),
                    Err(fault) if !fault.is_refusal("NOPERM") => return Err(fault),
                    _ => break,
                }
                tokio::time::sleep(LOADING_RETRY).await;
            }
            loading = None;
            self.has_been_reached.set(true);
            if let Some((cluster, cache)) = &self.fence {
                let incarnation = cache.awaited_incarnation().await;
                fence::pass(&mut link, &self.url, cluster, incarnation).await?;
                self.isolation.node_id.replace(fence::label(cluster, incarnation));
            }
            let grant = self.isolation.grant(&mut link, namespace).await?;
            if self.fence.is_some() && grant.user.is_none() {
                return Err(Fault::Private(
                    "a cluster's cache needs ACL SETUSER; see storage.cache".into(),
                ));
            }
            Ok((link, grant))
        };
        within(self.timeout, open).await.map_err(|fault| loading.unwrap_or(fault))
    }

    /// A connection for one client, as its namespace's user.
    pub(super) async fn open_dedicated(
        &self,
        grant: &Grant,
        protocol: Protocol,
        name: &[u8],
    ) -> Result<Upstream, Fault> {
        let database = grant.database.to_string();
        let mut commands: Vec<Vec<&[u8]>> = Vec::new();
        if grant.database != 0 {
            commands.push(vec![b"SELECT", database.as_bytes()]);
        }
        if let Some((user, password)) = &grant.user {
            commands.push(vec![b"AUTH", user.as_bytes(), password.as_bytes()]);
        }
        if protocol != Protocol::Resp2 {
            commands.push(vec![b"HELLO", protocol.number()]);
        }
        if !name.is_empty() {
            commands.push(vec![b"CLIENT", b"SETNAME", name]);
        }
        let open = async {
            let mut upstream = Upstream::log_in(&self.url).await?;
            upstream.ask_all(&commands).await?;
            Ok(upstream)
        };
        within(self.timeout, open).await
    }

    /// Returns after [`Self::stop`], once no process is left.
    pub(super) async fn supervise(&self) {
        if let Some(private) = &self.private {
            private.supervise().await;
        }
    }

    pub(super) async fn stop(&self) {
        if let Some(private) = &self.private {
            private.stop();
        } else if self.has_been_reached.get() {
            let delete = async {
                self.isolation.delete_users(&mut Upstream::log_in(&self.url).await?).await
            };
            // Users left behind have a password that nobody knows, and the next start reuses them.
            let _ = within(FAREWELL, delete).await;
        }
    }
}
