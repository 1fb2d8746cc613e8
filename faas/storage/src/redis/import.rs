//! Copies a private Redis's data to the Redis that a new cluster shares.
//!
//! Nothing there is overwritten, and what is there already with the same content is passed over.
//! So a copy that was cut short can be run again.

use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use faas_config::storage::Settings;
use faas_types::namespace::FIRST_NAMESPACE;

use super::LOADING_RETRY;
use super::isolation::{Isolation, registry_database};
use super::private::PrivateRedis;
use super::upstream::{Fault, Upstream, within};
use crate::resp::{self, Request};

/// Namespaces claim their databases afresh in the cluster's Redis, so this is not copied.
const CLAIMS: &[u8] = b"manx:databases";
const PAGE_KEYS: &[u8] = b"100";
/// For one reply, which may be a value of hundreds of megabytes.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum ImportError {
    #[error("the cluster has no Redis to take it; pass --redis")]
    NoTarget,
    #[error("the cluster's Redis has {0} already, with other content; delete it there")]
    Clash(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// `folder` is the private Redis's. Its data stays as it is.
pub async fn import(settings: &Settings, folder: PathBuf) -> Result<(), String> {
    if !folder.join("appendonlydir").exists() {
        return Ok(());
    }
    let (settings, shown) = (settings.clone(), folder.display().to_string());
    // The private Redis ends with the thread that started it.
    let work = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let private = PrivateRedis::new(folder, &settings);
        let copy = async {
            let copied = copy_all(&private, &settings).await;
            private.stop();
            copied
        };
        runtime.map_err(Fault::from)?.block_on(async { tokio::join!(copy, private.supervise()).0 })
    };
    let copied = tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?;
    copied.map_err(|error| {
        format!(
            "cannot import functions' data from {shown}: {error}. To go on without that data, \
             move the folder away"
        )
    })
}

async fn copy_all(private: &PrivateRedis, settings: &Settings) -> Result<(), ImportError> {
    let mut source = private.log_in().await?;
    while source.ask(&[b"PING"]).await.is_err_and(|fault| fault.is_refusal("LOADING")) {
        tokio::time::sleep(LOADING_RETRY).await;
    }
    let (databases, libraries) = (databases(&mut source).await?, libraries(&mut source).await?);
    if databases.is_empty() && libraries.is_empty() {
        return Ok(());
    }
    let url = settings.redis.as_ref().ok_or(ImportError::NoTarget)?;
    let target = within(settings.timeout(), Upstream::log_in(url)).await?;
    let isolation = Isolation::new("import".into(), url.database);
    let registry = registry_database(url.database);
    let mut transfer = Transfer { source, target, isolation, registry };
    let copied = transfer.run(&databases, libraries).await;
    let _ = within(settings.timeout(), transfer.isolation.delete_users(&mut transfer.target)).await;
    copied
}

fn text(frame: &Bytes) -> Bytes {
    resp::bulk_text(frame).map(|text| frame.slice_ref(text)).unwrap_or_default()
}

fn shown(name: &[u8]) -> String {
    format!("\"{}\"", name.escape_ascii())
}

/// A database of the private Redis.
struct Database {
    number: Bytes,
    /// `None` for the registry's, where the node keeps records of its own beside the claims.
    namespace: Option<String>,
}

impl Database {
    fn owner(&self) -> &str {
        self.namespace.as_deref().unwrap_or("the node")
    }
}

/// The databases that have keys to copy.
async fn databases(source: &mut Upstream) -> Result<Vec<Database>, Fault> {
    let registry = Bytes::from(registry_database(0).to_string());
    source.ask(&[b"SELECT", &registry]).await?;
    let claims = resp::elements(&source.ask(&[b"HGETALL", CLAIMS]).await?);
    let claimed = claims.chunks_exact(2).filter_map(|claim| {
        let name = text(&claim[0]).strip_prefix(b"namespace:0/")?.to_vec();
        Some(Database { number: text(&claim[1]), namespace: Some(String::from_utf8(name).ok()?) })
    });
    let fixed = [
        Database { number: "0".into(), namespace: Some(FIRST_NAMESPACE.into()) },
        Database { number: registry, namespace: None },
    ];
    let mut used = Vec::new();
    for database in fixed.into_iter().chain(claimed) {
        source.ask(&[b"SELECT", &database.number]).await?;
        let left_out = i64::from(database.namespace.is_none() && !claims.is_empty());
        if resp::integer(&source.ask(&[b"DBSIZE"]).await?) != Some(left_out) {
            used.push(database);
        }
    }
    Ok(used)
}

/// The name and the code of each library that `FUNCTION LOAD` has stored.
async fn libraries(redis: &mut Upstream) -> Result<Vec<(Bytes, Bytes)>, Fault> {
    let listed = resp::elements(&redis.ask(&[b"FUNCTION", b"LIST", b"WITHCODE"]).await?);
    let describe = |library: &Bytes| {
        let fields = resp::elements(library);
        let field = |name: &str| fields.chunks_exact(2).find(|field| text(&field[0]) == name);
        Some((text(&field("library_name")?[1]), text(&field("library_code")?[1])))
    };
    Ok(listed.iter().filter_map(describe).collect())
}

/// Sends the commands together. An error reply is a fault.
async fn pipeline(redis: &mut Upstream, commands: &[Request]) -> Result<Vec<Bytes>, Fault> {
    commands.iter().for_each(|command| redis.outbox.push_request(command));
    let mut replies = Vec::new();
    for command in commands {
        replies.push(within(REPLY_TIMEOUT, redis.reply_to(&command[0])).await?);
    }
    Ok(replies)
}

async fn for_each_key(
    redis: &mut Upstream,
    command: &[u8],
    keys: &[Bytes],
) -> Result<Vec<Bytes>, Fault> {
    pipeline(redis, &Vec::from_iter(keys.iter().map(|key| resp::request(&[command, key])))).await
}

/// A key's type and value, in a form that is the same on any server. `DUMP`'s is not.
async fn content(redis: &mut Upstream, key: &[u8]) -> Result<(String, Vec<Vec<Bytes>>), Fault> {
    let kind = resp::line_text(&within(REPLY_TIMEOUT, redis.ask(&[b"TYPE", key])).await?);
    let (command, unordered_by): (&[&[u8]], _) = match kind.as_str() {
        "set" => (&[b"SMEMBERS", key], Some(1)),
        "hash" => (&[b"HGETALL", key], Some(2)),
        "list" => (&[b"LRANGE", key, b"0", b"-1"], None),
        "zset" => (&[b"ZRANGE", key, b"0", b"-1", b"WITHSCORES"], None),
        "stream" => (&[b"XRANGE", key, b"-", b"+"], None),
        "string" => (&[b"GET", key], None),
        _ => (&[b"DUMP", key], None),
    };
    let reply = within(REPLY_TIMEOUT, redis.ask(command)).await?;
    let mut items = match unordered_by {
        Some(width) => resp::elements(&reply).chunks(width).map(Vec::from).collect(),
        None => vec![vec![reply]],
    };
    items.sort_unstable();
    Ok((kind, items))
}

struct Transfer {
    source: Upstream,
    target: Upstream,
    isolation: Isolation,
    /// The number of the registry's database in the target.
    registry: u32,
}

impl Transfer {
    /// Every clash is looked for before anything is copied.
    async fn run(
        &mut self,
        databases: &[Database],
        mut new_libraries: Vec<(Bytes, Bytes)>,
    ) -> Result<(), ImportError> {
        if !new_libraries.is_empty() {
            let present = within(REPLY_TIMEOUT, libraries(&mut self.target)).await?;
            new_libraries.retain(|library| !present.contains(library));
            let is_taken = |name: &&Bytes| present.iter().any(|(other, _)| other == *name);
            if let Some(name) = new_libraries.iter().map(|(name, _)| name).find(is_taken) {
                return Err(ImportError::Clash(format!("the library {}", shown(name))));
            }
        }
        for database in databases {
            let mut cursor = self.enter(database).await?;
            while let Some(keys) = self.next_page(database, &mut cursor).await? {
                if let Some(key) = self.find_clash(&keys).await? {
                    let key = format!("{}'s key {}", database.owner(), shown(&key));
                    return Err(ImportError::Clash(key));
                }
            }
        }
        for database in databases {
            tracing::info!("importing {}'s data from the private Redis", database.owner());
            let mut cursor = self.enter(database).await?;
            while let Some(keys) = self.next_page(database, &mut cursor).await? {
                self.copy(keys).await?;
            }
        }
        for (_, code) in &new_libraries {
            within(REPLY_TIMEOUT, self.target.ask(&[b"FUNCTION", b"LOAD", code])).await?;
        }
        Ok(())
    }

    /// Selects the database and its counterpart, and returns the cursor for its first page.
    async fn enter(&mut self, database: &Database) -> Result<Option<Bytes>, Fault> {
        self.source.ask(&[b"SELECT", &database.number]).await?;
        let enter = async {
            let Some(namespace) = &database.namespace else {
                let registry = self.registry.to_string();
                return self.target.ask(&[b"SELECT", registry.as_bytes()]).await.map(drop);
            };
            // A grant takes a connection to be in database 0, as a new one is.
            self.target.ask(&[b"SELECT", b"0"]).await?;
            self.isolation.grant(&mut self.target, namespace).await.map(drop)
        };
        within(REPLY_TIMEOUT, enter).await.map(|()| Some("0".into()))
    }

    async fn next_page(
        &mut self,
        database: &Database,
        cursor: &mut Option<Bytes>,
    ) -> Result<Option<Vec<Bytes>>, Fault> {
        let Some(from) = cursor.take() else { return Ok(None) };
        let reply = resp::elements(&self.source.ask(&[b"SCAN", &from, b"COUNT", PAGE_KEYS]).await?);
        *cursor = reply.first().map(text).filter(|next| next != "0");
        let is_copied = |key: &Bytes| database.namespace.is_some() || key != CLAIMS;
        let keys = reply.get(1).map(resp::elements);
        Ok(keys.map(|keys| keys.iter().map(text).filter(is_copied).collect()))
    }

    /// The keys that the target has, and those that it lacks.
    async fn by_presence(&mut self, keys: &[Bytes]) -> Result<(Vec<Bytes>, Vec<Bytes>), Fault> {
        let mut counts = for_each_key(&mut self.target, b"EXISTS", keys).await?.into_iter();
        let is_present = |_: &Bytes| counts.next().and_then(|it| resp::integer(&it)) == Some(1);
        Ok(keys.iter().cloned().partition(is_present))
    }

    async fn find_clash(&mut self, keys: &[Bytes]) -> Result<Option<Bytes>, Fault> {
        for key in self.by_presence(keys).await?.0 {
            let theirs = content(&mut self.target, &key).await?;
            let ours = content(&mut self.source, &key).await?;
            // Either may have just expired.
            if ours != theirs && ours.0 != "none" && theirs.0 != "none" {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    async fn copy(&mut self, keys: Vec<Bytes>) -> Result<(), Fault> {
        let mut keys = self.by_presence(&keys).await?.1;
        // SCAN may give a key twice.
        keys.sort_unstable();
        keys.dedup();
        // In this order, a key that expires meanwhile has no dump, and is left out.
        let ends = for_each_key(&mut self.source, b"PEXPIRETIME", &keys).await?;
        let dumps = for_each_key(&mut self.source, b"DUMP", &keys).await?;
        let found = keys.into_iter().zip(ends).zip(dumps).filter(|(_, dump)| *dump != resp::NIL);
        let restore = |((key, end), dump): ((Bytes, Bytes), Bytes)| {
            let end_epoch_ms = resp::integer(&end).unwrap_or(0).max(0).to_string();
            vec!["RESTORE".into(), key, end_epoch_ms.into(), text(&dump), "ABSTTL".into()]
        };
        pipeline(&mut self.target, &Vec::from_iter(found.map(restore))).await.map(drop)
    }
}
