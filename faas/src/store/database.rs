//! Opens a SQLite file, brings its format up to date, and runs work on it off the I/O threads.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};
use sha2::{Digest, Sha256};

use super::StoreError;

/// `migrations[n]` takes format `n` to `n + 1`; an empty file has format 0. Released entries never
/// change.
pub(super) fn open(path: &Path, migrations: &[&str]) -> Result<Connection, StoreError> {
    let failed =
        |cause: &dyn ToString| StoreError::Open { path: path.to_owned(), cause: cause.to_string() };
    // SQLite gives its side files this file's mode. Closing a descriptor drops the process's locks
    // on that file, so one that exists is left alone.
    if !path.exists() {
        let created = File::options().write(true).create_new(true).mode(0o600).open(path);
        created.map_err(|error| failed(&error))?;
    }
    let mut connection = Connection::open(path).map_err(|error| failed(&error))?;
    let found = connection
        .pragma_query_value(None, "user_version", |row| row.get(0))
        .map_err(|error| failed(&error))?;
    let Some(steps) = migrations.get(found..) else {
        return Err(StoreError::TooNew { path: path.to_owned(), found, known: migrations.len() });
    };
    prepare(&mut connection, steps, migrations.len()).map_err(|error| failed(&error))?;
    Ok(connection)
}

fn prepare(connection: &mut Connection, steps: &[&str], format: usize) -> rusqlite::Result<()> {
    connection.busy_timeout(Duration::from_secs(5))?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         PRAGMA journal_size_limit = 16777216;",
    )?;
    if steps.is_empty() {
        return Ok(());
    }
    let sha256 = |call: &Context<'_>| Ok(hex::encode(Sha256::digest(call.get::<String>(0)?)));
    connection.create_scalar_function("sha256", 1, FunctionFlags::SQLITE_UTF8, sha256)?;
    let transaction = connection.transaction()?;
    steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
    transaction.pragma_update(None, "user_version", format)?;
    transaction.commit()?;
    if steps.len() < format {
        // What a migration removed, such as a secret, must not linger in free pages.
        if let Err(error) = connection.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);") {
            tracing::warn!("cannot compact a migrated database: {error}");
        }
    }
    Ok(())
}

/// Runs `work` on a thread that may block. It finishes even if the caller stops waiting.
pub(super) async fn blocking<S: Send + 'static, T: Send + 'static>(
    shared: &Arc<Mutex<S>>,
    work: impl FnOnce(&mut S) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    let shared = Arc::clone(shared);
    let task = tokio::task::spawn_blocking(move || work(&mut shared.lock()));
    task.await.map_err(|error| StoreError::Failed(error.to_string()))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_format_is_migrated_and_a_newer_one_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("test.db");
        let steps =
            ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "ALTER TABLE t ADD b DEFAULT 2"];
        drop(open(&path, &steps[..1]).unwrap());
        let migrated = open(&path, &steps).unwrap();
        assert_eq!(migrated.query_row("SELECT a + b FROM t", [], |row| row.get(0)), Ok(3));
        assert!(matches!(open(&path, &steps[..1]), Err(StoreError::TooNew { found: 2, .. })));
    }
}
