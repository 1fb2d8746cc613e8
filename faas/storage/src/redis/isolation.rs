//! Gives each namespace a database, and a Redis user that cannot leave it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use faas_types::namespace::FIRST_NAMESPACE;
use tokio::sync::watch;

use super::channels::Channels;
use super::upstream::{Fault, Upstream};
use crate::{resp, tokens};

const CLAIM: &str = include_str!("claim.lua");
const NO_DATABASE_LEFT: i64 = -1;
const MAY_EVICT: i64 = -3;
/// Holds the registry, which says whose each database is. It is the last of Redis's default 16.
const REGISTRY_DATABASE: u32 = 15;

/// Redis holds scripts to these rules too. RESET, AUTH and HELLO cannot be denied, but no script
/// can run them and the service never passes them on as they came.
const RULES: &str = "reset on ~* resetchannels +@all -@admin -select -swapdb -move -copy -migrate \
                     -flushall -acl -cluster -pubsub -script|kill -script|debug -info -memory \
                     +memory|usage +memory|help";
/// Libraries and the cache of scripts belong to the whole server.
const FIRST_NAMESPACE_ONLY: &str = "-function -fcall -fcall_ro -script|flush";
/// Redis would allow only patterns that a rule spells out. No script can subscribe, so the service
/// sees every subscription, and confines it.
const SUBSCRIBING: &str = "(+subscribe +psubscribe +ssubscribe allchannels)";

/// A namespace's database, user and channels. It is valid until the namespace's shared link is
/// lost.
#[derive(Clone)]
pub(crate) struct Grant {
    pub(crate) database: u32,
    /// A name and a password.
    pub(crate) user: Option<(String, String)>,
    pub(crate) channels: Channels,
}

impl Grant {
    /// Waits until the namespace's shared link is up.
    pub(crate) async fn when_given(
        grants: &mut watch::Receiver<Option<Self>>,
    ) -> Result<Self, Fault> {
        let grant = grants.wait_for(Option::is_some).await;
        grant.ok().and_then(|grant| grant.clone()).ok_or(Fault::Closed)
    }
}

pub(crate) struct Isolation {
    /// Tells this node's users from others', and is the same after a crash unless it is fenced.
    pub(crate) node_id: RefCell<String>,
    first_database: u32,
    password: String,
    databases: RefCell<BTreeMap<String, u32>>,
    has_warned: Cell<bool>,
}

impl Isolation {
    pub(crate) fn new(node_id: String, first_database: u32) -> Self {
        let (databases, has_warned) = Default::default();
        let password = tokens::secret();
        Self { node_id: node_id.into(), first_database, password, databases, has_warned }
    }

    /// Claims the namespace's database, creates its user, and selects the database on `link`.
    /// Redis may have restarted empty, so every new link does all of this again.
    pub(crate) async fn grant(&self, link: &mut Upstream, namespace: &str) -> Result<Grant, Fault> {
        let is_first = namespace == FIRST_NAMESPACE;
        let database = if is_first {
            self.first_database
        } else {
            // Nothing is claimed on a server that could not keep others out of it.
            let first = Channels::new(self.first_database, true);
            let user = self.create_user(link, self.first_database, &first).await?;
            user.ok_or_else(cannot_isolate)?;
            self.claim(link, namespace).await?
        };
        let channels = Channels::new(database, is_first);
        let user = self.create_user(link, database, &channels).await?;
        if user.is_none() && !is_first {
            return Err(cannot_isolate());
        }
        if database != 0 {
            link.ask(&[b"SELECT", database.to_string().as_bytes()]).await?;
        }
        Ok(Grant { database, user, channels })
    }

    pub(crate) async fn delete_users(&self, upstream: &mut Upstream) -> Result<(), Fault> {
        let mut databases: Vec<u32> = self.databases.borrow().values().copied().collect();
        databases.push(self.first_database);
        let names: Vec<String> = databases.iter().map(|&number| self.user(number)).collect();
        let mut words: Vec<&[u8]> = vec![b"ACL", b"DELUSER"];
        words.extend(names.iter().map(String::as_bytes));
        upstream.ask(&words).await.map(drop)
    }

    fn user(&self, database: u32) -> String {
        format!("manx-{}-{database}", self.node_id.borrow())
    }

    /// Returns the name and password, or `None` if Redis does not let the operator create users.
    async fn create_user(
        &self,
        link: &mut Upstream,
        database: u32,
        channels: &Channels,
    ) -> Result<Option<(String, String)>, Fault> {
        let name = self.user(database);
        let more = if database == self.first_database { "" } else { FIRST_NAMESPACE_ONLY };
        let (password, allowed) = (&self.password, channels.rules());
        let command = format!("ACL SETUSER {name} {RULES} {more} {allowed} >{password}");
        let words = command.split_ascii_whitespace().chain([SUBSCRIBING]);
        match link.ask(&words.map(str::as_bytes).collect::<Vec<_>>()).await {
            Ok(_) => Ok(Some((name, password.clone()))),
            Err(fault) if fault.is_refusal("ERR") || fault.is_refusal("NOPERM") => {
                if !self.has_warned.replace(true) {
                    tracing::warn!(
                        "{}; storage serves only the first namespace, and its scripts are not \
                         confined",
                        fault.to_string().replace(password, "")
                    );
                }
                Ok(None)
            }
            Err(fault) => Err(fault),
        }
    }

    async fn claim(&self, link: &mut Upstream, namespace: &str) -> Result<u32, Fault> {
        let first = self.first_database;
        let registry = registry_database(first);
        let mut arguments = vec![format!("{first}/{namespace}"), registry.to_string()];
        // If the registry has been lost, only this node knows whose the databases are.
        let in_use = self.databases.borrow().clone();
        arguments.push(in_use.get(namespace).map(u32::to_string).unwrap_or_default());
        let others = in_use.iter().filter(|(name, _)| *name != namespace).map(|(_, &used)| used);
        arguments.extend(others.chain([first]).map(|number| number.to_string()));
        let mut words: Vec<&[u8]> = vec![b"EVAL", CLAIM.as_bytes(), b"0"];
        words.extend(arguments.iter().map(String::as_bytes));
        let claimed = resp::integer(&link.ask(&words).await?);
        let Some(database) = claimed.and_then(|number| u32::try_from(number).ok()) else {
            return Err(Fault::Namespace(if claimed == Some(NO_DATABASE_LEFT) {
                format!(
                    "Redis has no empty database left for the namespace {namespace}; raise \
                     `databases` in its configuration"
                )
            } else if claimed == Some(MAY_EVICT) {
                format!(
                    "the namespace {namespace} gets no database, because Redis could evict the \
                     record of it; set Redis's maxmemory-policy to noeviction or a volatile policy"
                )
            } else {
                format!(
                    "manx:databases, in Redis's database {registry}, is from a later version of \
                     Manx or gives {namespace} a database that is in use"
                )
            }));
        };
        self.databases.borrow_mut().insert(namespace.to_owned(), database);
        Ok(database)
    }
}

pub(crate) fn registry_database(first: u32) -> u32 {
    REGISTRY_DATABASE - u32::from(first == REGISTRY_DATABASE)
}

fn cannot_isolate() -> Fault {
    Fault::Namespace(
        "only the first namespace is served, because keeping others apart needs Redis 7 or later \
         and a user that may run ACL SETUSER"
            .into(),
    )
}
