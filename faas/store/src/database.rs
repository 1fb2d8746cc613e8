//! Opens a SQLite file, brings its format up to date, and runs work on it off the I/O threads.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;

use super::StoreError;

/// Every format of one database that this release can open. Released entries never change.
pub(super) struct Schema {
    /// The number of the oldest format. Those before it were never released.
    pub(super) first_format: usize,
    /// The first makes the oldest format in an empty file, and each later one makes the next.
    pub(super) migrations: &'static [Migration],
}

pub(super) enum Migration {
    Sql(&'static str),
    Code(fn(&Connection) -> rusqlite::Result<()>),
}

pub(super) fn open(path: &Path, schema: &Schema) -> Result<Connection, StoreError> {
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
    let Schema { first_format, migrations } = *schema;
    let latest = first_format + migrations.len() - 1;
    let steps = match found {
        // An empty file.
        0 => migrations,
        _ if found < first_format => {
            return Err(StoreError::TooOld { path: path.to_owned(), found, oldest: first_format });
        }
        _ if found > latest => {
            return Err(StoreError::TooNew { path: path.to_owned(), found, known: latest });
        }
        _ => &migrations[found - first_format + 1..],
    };
    prepare(&mut connection, steps, latest).map_err(|error| failed(&error))?;
    Ok(connection)
}

fn prepare(
    connection: &mut Connection,
    steps: &[Migration],
    format: usize,
) -> rusqlite::Result<()> {
    connection.busy_timeout(Duration::from_secs(5))?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         PRAGMA journal_size_limit = 16777216;",
    )?;
    if steps.is_empty() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    steps.iter().try_for_each(|step| match step {
        Migration::Sql(sql) => transaction.execute_batch(sql),
        Migration::Code(convert) => convert(&transaction),
    })?;
    transaction.pragma_update(None, "user_version", format)?;
    transaction.commit()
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
    fn a_known_format_is_migrated_and_any_other_is_refused() {
        const STEPS: &[Migration] = &[
            Migration::Sql("CREATE TABLE t (a); INSERT INTO t VALUES (1)"),
            Migration::Code(|it| it.execute_batch("ALTER TABLE t ADD b DEFAULT 2")),
        ];
        let folder = tempfile::tempdir().unwrap();
        let open = |first_format, migrations| {
            open(&folder.path().join("test.db"), &Schema { first_format, migrations })
        };
        drop(open(3, &STEPS[..1]).unwrap());
        assert!(matches!(open(4, STEPS), Err(StoreError::TooOld { found: 3, .. })));
        let migrated = open(3, STEPS).unwrap();
        assert_eq!(migrated.query_row("SELECT a + b FROM t", [], |row| row.get(0)), Ok(3));
        assert!(matches!(open(3, &STEPS[..1]), Err(StoreError::TooNew { found: 4, .. })));
    }
}
