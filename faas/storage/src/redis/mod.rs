//! The Redis behind the service: the operator's, or a private one that the node runs.

pub mod anonymous;
pub(crate) mod channels;
pub(crate) mod durability;
pub(crate) mod fence;
pub(crate) mod import;
pub(crate) mod isolation;
mod private;
pub(crate) mod upstream;

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use faas_config::redis_url::RedisUrl;
use faas_config::storage::Settings;

use self::isolation::{Grant, Isolation};
use self::private::PrivateRedis;
use self::upstream::{Fault, Upstream, within};
use crate::peers::OwnIncarnation;
use crate::resp::{self, Protocol};

pub(crate) const NO_SHARED_REDIS: &str =
    "functions have no storage in a cluster unless every node is given the same --redis";
/// How often a Redis that is loading its data is asked again.
const LOADING_RETRY: Duration = Duration::from_millis(20);
/// How long a stopping node tries to delete its users.
const CLEAN_UP_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Backend {
    pub(crate) url: RedisUrl,
    private: Option<PrivateRedis>,
    isolation: Isolation,
    pub(crate) settings: Settings,
    pub(crate) is_clustered: bool,
    /// The cluster's id and this node's incarnation, if the cluster's nodes cache.
    fence: Option<(String, Rc<OwnIncarnation>)>,
    has_been_reached: Cell<bool>,
}

impl Backend {
    pub(crate) fn new(
        settings: &Settings,
        folder: PathBuf,
        node_id: String,
        is_clustered: bool,
        fence: Option<(String, Rc<OwnIncarnation>)>,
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
            settings: settings.clone(),
            has_been_reached: Cell::new(false),
        }
    }

    /// Opens a namespace's shared link. It stays logged in as the operator's user, so it may carry
    /// only commands that the service knows to stay within their database.
    pub(crate) async fn open_link(&self, namespace: &str) -> Result<(Upstream, Grant), Fault> {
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
            if let Some((cluster, own)) = &self.fence {
                let incarnation = own.when_member().await;
                fence::pass(&mut link, &self.url, cluster, incarnation).await?;
                self.isolation.node_id.replace(fence::label(cluster, incarnation));
            }
            let grant = self.isolation.grant(&mut link, namespace).await?;
            if self.fence.is_some() && grant.user.is_none() {
                let problem = "a cluster's cache needs ACL SETUSER; see storage.cache";
                return Err(Fault::Private(problem.into()));
            }
            Ok((link, grant))
        };
        within(self.settings.timeout(), open).await.map_err(|fault| loading.unwrap_or(fault))
    }

    /// Opens a connection for one client, logged in as its namespace's user.
    pub(crate) async fn open_dedicated(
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
            commands.iter().for_each(|words| upstream.outbox.push_request(&resp::request(words)));
            for words in &commands {
                upstream.reply_to(words[0]).await?;
            }
            Ok(upstream)
        };
        within(self.settings.timeout(), open).await
    }

    /// Keeps a private Redis running. Returns after [`Self::stop`], once its process has ended.
    pub(crate) async fn supervise(&self) {
        if let Some(private) = &self.private {
            private.supervise().await;
        }
    }

    pub(crate) async fn stop(&self) {
        if let Some(private) = &self.private {
            private.stop();
        } else if self.has_been_reached.get() {
            let delete = async {
                self.isolation.delete_users(&mut Upstream::log_in(&self.url).await?).await
            };
            // Users left behind have a password that nobody knows, and the next start reuses them.
            let _ = within(CLEAN_UP_TIME, delete).await;
        }
    }
}
