//! Entities and code in one SQLite file.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use faas_io::codec::{self, Coding};
use faas_types::action::{CodeDigest, Revision};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, params};
use tokio::sync::mpsc;

use super::database::{self, Migration, Schema, blocking};
use super::{Change, CodeStore, EntityStore, StoreError, Swap, Watch};

const MIGRATIONS: Schema = Schema { first_format: 3, migrations: &[Migration::Sql(TABLES)] };

/// In `code`, the content is compressed unless `coding` is null. The digest is of the plain code.
const TABLES: &str = "
    CREATE TABLE revision (latest INTEGER NOT NULL);
    INSERT INTO revision VALUES (0);
    CREATE TABLE entities (
        key TEXT PRIMARY KEY, revision INTEGER NOT NULL, code TEXT, value BLOB NOT NULL
    );
    CREATE INDEX entities_by_code ON entities (code);
    CREATE TABLE code (digest TEXT PRIMARY KEY, content BLOB NOT NULL, coding TEXT);
    CREATE TABLE unused_code (digest TEXT PRIMARY KEY, since_epoch_s INTEGER NOT NULL);
";

/// Calls that were accepted just before an update may still need the old code.
const UNUSED_CODE_GRACE_S: i64 = 600;
const WATCH_BACKLOG: usize = 1024;

#[derive(Debug)]
pub struct SqliteStore(Arc<Mutex<Inner>>);

#[derive(Debug)]
struct Inner {
    connection: Connection,
    watchers: Vec<mpsc::Sender<Change>>,
}

impl SqliteStore {
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        let connection = database::open(path, &MIGRATIONS)?;
        Ok(Self(Arc::new(Mutex::new(Inner { connection, watchers: Vec::new() }))))
    }

    /// Makes all the writes in one transaction, whatever revisions they expect, and tells no watch.
    pub async fn overwrite(&self, swaps: Vec<Swap>) -> Result<(), StoreError> {
        blocking(&self.0, move |inner| {
            let transaction = inner.connection.transaction()?;
            for swap in &swaps {
                write(&transaction, swap, current(&transaction, &swap.key)?)?;
            }
            sweep_code(&transaction, UNUSED_CODE_GRACE_S)?;
            Ok(transaction.commit()?)
        })
        .await
    }

    pub async fn has_code(&self, digest: &CodeDigest) -> Result<bool, StoreError> {
        let (digest, sql) = (digest.clone(), "SELECT 1 FROM code WHERE digest = ?");
        blocking(&self.0, move |inner| {
            Ok(inner.connection.prepare_cached(sql)?.exists([digest.as_str()])?)
        })
        .await
    }
}

#[async_trait]
impl EntityStore for SqliteStore {
    async fn swap(&self, swap: Swap) -> Result<Revision, StoreError> {
        blocking(&self.0, move |inner| {
            let revision = apply(&mut inner.connection, &swap)?;
            let change = Change { key: swap.key, value: swap.value, revision };
            inner.watchers.retain(|watcher| watcher.blocking_send(change.clone()).is_ok());
            Ok(revision)
        })
        .await
    }

    async fn watch(&self) -> Result<Watch, StoreError> {
        blocking(&self.0, |inner| {
            let mut query =
                inner.connection.prepare("SELECT key, value, revision FROM entities")?;
            let rows = query.query_map([], |row| {
                let value = Some(row.get::<_, Vec<u8>>(1)?.into());
                Ok(Change { key: row.get(0)?, value, revision: Revision(row.get(2)?) })
            })?;
            let snapshot = rows.collect::<Result<_, _>>()?;
            let (sender, changes) = mpsc::channel(WATCH_BACKLOG);
            inner.watchers.push(sender);
            Ok(Watch { snapshot, changes })
        })
        .await
    }
}

/// A key's revision, and its code's digest.
type Current = Option<(i64, Option<String>)>;

fn current(connection: &Connection, key: &str) -> rusqlite::Result<Current> {
    connection
        .prepare_cached("SELECT revision, code FROM entities WHERE key = ?")?
        .query_row([key], |row| Ok((row.get(0)?, row.get(1)?)))
        .optional()
}

fn apply(connection: &mut Connection, swap: &Swap) -> Result<Revision, StoreError> {
    let transaction = connection.transaction()?;
    let current = current(&transaction, &swap.key)?;
    if current.as_ref().map(|(revision, _)| Revision(*revision)) != swap.expected {
        return Err(StoreError::Conflict);
    }
    let revision = write(&transaction, swap, current)?;
    sweep_code(&transaction, UNUSED_CODE_GRACE_S)?;
    transaction.commit()?;
    Ok(revision)
}

fn write(transaction: &Connection, swap: &Swap, current: Current) -> rusqlite::Result<Revision> {
    let revision = transaction
        .prepare_cached("UPDATE revision SET latest = latest + 1 RETURNING latest")?
        .query_row([], |row| row.get(0))?;
    let code = swap.code.as_ref().map(CodeDigest::as_str);
    match &swap.value {
        Some(value) => transaction
            .prepare_cached("INSERT OR REPLACE INTO entities VALUES (?, ?, ?, ?)")?
            .execute(params![swap.key, revision, code, &value[..]])?,
        None => transaction.execute("DELETE FROM entities WHERE key = ?", [&swap.key])?,
    };
    if let Some((_, Some(previous))) = current {
        mark_unused(transaction, &previous)?;
    }
    Ok(Revision(revision))
}

/// Makes the code a candidate for removal. Whether it is really unused is checked then.
fn mark_unused(connection: &Connection, digest: &str) -> rusqlite::Result<()> {
    let sql = "INSERT OR REPLACE INTO unused_code VALUES (?, unixepoch())";
    connection.prepare_cached(sql)?.execute([digest]).map(drop)
}

fn sweep_code(connection: &Connection, grace_s: i64) -> rusqlite::Result<()> {
    let sql = "DELETE FROM unused_code WHERE since_epoch_s <= unixepoch() - ? RETURNING digest";
    let mut due = connection.prepare_cached(sql)?;
    let due: Vec<String> = due.query_map([grace_s], |row| row.get(0))?.collect::<Result<_, _>>()?;
    let sql = "DELETE FROM code WHERE digest = ?1
               AND NOT EXISTS (SELECT 1 FROM entities WHERE code = ?1)";
    due.iter().try_for_each(|digest| connection.prepare_cached(sql)?.execute([digest]).map(drop))
}

#[async_trait]
impl CodeStore for SqliteStore {
    async fn put_code(&self, code: Bytes) -> Result<CodeDigest, StoreError> {
        let packed = codec::compress(Coding::Zstd, code.clone()).await;
        blocking(&self.0, move |inner| {
            let digest = CodeDigest::of(&code);
            let coding = packed.is_some().then_some(Coding::Zstd.name());
            let transaction = inner.connection.transaction()?;
            transaction
                .prepare_cached("INSERT OR IGNORE INTO code VALUES (?, ?, ?)")?
                .execute(params![digest.as_str(), &packed.unwrap_or(code)[..], coding])?;
            mark_unused(&transaction, digest.as_str())?;
            transaction.commit()?;
            Ok(digest)
        })
        .await
    }

    async fn code(&self, digest: &CodeDigest) -> Result<Bytes, StoreError> {
        let digest = digest.clone();
        blocking(&self.0, move |inner| {
            let sql = "SELECT content, coding FROM code WHERE digest = ?";
            let stored: Option<(Vec<u8>, Option<String>)> = inner
                .connection
                .prepare_cached(sql)?
                .query_row([digest.as_str()], |row| Ok((row.get(0)?, row.get(1)?)))
                .optional()?;
            let failed = |why: &str| StoreError::Failed(format!("code {} {why}", digest.as_str()));
            let (content, coding) = stored.ok_or_else(|| failed("is gone"))?;
            let Some(coding) = coding else { return Ok(content.into()) };
            let coding = Coding::named(&coding).ok_or_else(|| failed("has an unknown coding"))?;
            codec::expand_stored(coding, &content)
                .map_err(|error| failed(&format!("cannot be read: {error}")))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn swap(key: &str, expected: Option<Revision>, value: Option<&'static str>) -> Swap {
        Swap { key: key.into(), expected, value: value.map(Bytes::from), code: None }
    }

    fn store() -> (SqliteStore, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        (SqliteStore::open(&folder.path().join("entities.db")).unwrap(), folder)
    }

    #[tokio::test]
    async fn a_swap_needs_the_current_revision() {
        let (store, _folder) = store();
        let first = store.swap(swap("k", None, Some("1"))).await.unwrap();
        assert!(matches!(store.swap(swap("k", None, Some("2"))).await, Err(StoreError::Conflict)));
        let second = store.swap(swap("k", Some(first), Some("2"))).await.unwrap();
        let stale = store.swap(swap("k", Some(first), None)).await;
        assert!(matches!(stale, Err(StoreError::Conflict)));
        let deleted = store.swap(swap("k", Some(second), None)).await.unwrap();
        assert!(store.swap(swap("k", None, Some("3"))).await.unwrap() > deleted);
    }

    #[tokio::test]
    async fn a_watch_sees_each_write_once() {
        let (store, _folder) = store();
        let before = store.swap(swap("k", None, Some("1"))).await.unwrap();
        let mut watch = store.watch().await.unwrap();
        let after = store.swap(swap("k", Some(before), None)).await.unwrap();
        let stored = Change { key: "k".into(), value: Some("1".into()), revision: before };
        assert_eq!(watch.snapshot, [stored]);
        let deleted = Change { key: "k".into(), value: None, revision: after };
        assert_eq!(watch.changes.try_recv(), Ok(deleted));
        assert!(watch.changes.is_empty());
    }

    #[tokio::test]
    async fn code_goes_only_when_nothing_refers_to_it() {
        let (store, _folder) = store();
        let code = store.put_code("text".into()).await.unwrap();
        let mut revisions = Vec::new();
        for key in ["a", "b"] {
            let write = Swap { code: Some(code.clone()), ..swap(key, None, Some("")) };
            revisions.push((key, store.swap(write).await.unwrap()));
        }
        for (key, revision) in revisions {
            sweep_code(&store.0.lock().connection, 0).unwrap();
            store.swap(swap(key, Some(revision), None)).await.unwrap();
            assert_eq!(store.code(&code).await.unwrap(), "text");
        }
        sweep_code(&store.0.lock().connection, 0).unwrap();
        assert!(store.code(&code).await.is_err());
    }
}
