//! Reads activation records, on a connection that never holds up the writer.

use std::path::Path;
use std::sync::Arc;

use faas_types::activation::{ActivationId, Record, Status};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Row, named_params};
use serde::{Deserialize, Serialize};

use super::StoreError;
use super::database::{self, blocking};
use super::record_table::MIGRATIONS;

const SUMMARY: &str = "serial, node, salt, namespace, name, version, annotations, cause, status,
                       start_epoch_ms, duration_ms, wait_ms, init_ms, timed_out";

/// Selects records by the index alone, so that a list never reads the rows it skips.
const MATCHING: &str = "FROM records
    WHERE source IN (
        SELECT id FROM sources WHERE namespace = :namespace AND (:name IS NULL OR name = :name))
    AND (:since IS NULL OR start_epoch_ms >= :since)
    AND (:upto IS NULL OR start_epoch_ms <= :upto)";

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Filter {
    pub namespace: String,
    pub name: Option<String>,
    pub since_epoch_ms: Option<i64>,
    pub upto_epoch_ms: Option<i64>,
    pub skip: u32,
    pub limit: u32,
    /// Without this, results and logs are left empty.
    pub in_full: bool,
}

/// Asks for records in the order in which they were stored, which is that of their ends.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Tail {
    pub namespace: String,
    pub name: Option<String>,
    /// The last that the reader has from each node. Without it, only the latest record is given.
    pub after: Option<Vec<ActivationId>>,
    pub limit: u32,
}

#[derive(Debug)]
pub struct RecordReader(Arc<Mutex<Connection>>);

impl RecordReader {
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        Ok(Self(Arc::new(Mutex::new(database::open(path, &MIGRATIONS)?))))
    }

    pub async fn get<T: Send + 'static>(
        &self,
        namespace: String,
        id: ActivationId,
        show: impl FnOnce(Record<'_>) -> T + Send + 'static,
    ) -> Result<Option<T>, StoreError> {
        blocking(&self.0, move |connection| {
            let mut query = connection.prepare_cached(&format!(
                "SELECT {SUMMARY}, result, logs FROM records JOIN sources ON source = id
                 WHERE serial = ? AND node = ? AND salt = ? AND namespace = ?"
            ))?;
            let key = (id.serial, id.node, id.salt, namespace);
            Ok(query.query_row(key, |row| read(row).map(show)).optional()?)
        })
        .await
    }

    /// Folds the matching records, newest first, until `show` returns false.
    pub async fn list<T: Send + 'static>(
        &self,
        filter: Filter,
        mut page: T,
        show: impl Fn(&mut T, Record<'_>) -> bool + Send + 'static,
    ) -> Result<T, StoreError> {
        blocking(&self.0, move |connection| {
            let bodies = if filter.in_full { "result, logs" } else { "x'', ''" };
            let mut query = connection.prepare_cached(&format!(
                "SELECT {SUMMARY}, {bodies} FROM records JOIN sources ON source = id
                 WHERE serial IN (
                     SELECT serial {MATCHING} ORDER BY serial DESC LIMIT :limit OFFSET :skip)
                 ORDER BY serial DESC"
            ))?;
            let mut rows = query.query(named_params! {
                ":namespace": filter.namespace, ":name": filter.name,
                ":since": filter.since_epoch_ms, ":upto": filter.upto_epoch_ms,
                ":limit": filter.limit, ":skip": filter.skip,
            })?;
            while let Some(row) = rows.next()? {
                if !show(&mut page, read(row)?) {
                    break;
                }
            }
            Ok(page)
        })
        .await
    }

    /// Folds the records after `tail`'s, oldest first, until `show` returns false.
    pub async fn tail<T: Send + 'static>(
        &self,
        tail: Tail,
        mut page: T,
        show: impl Fn(&mut T, Record<'_>) -> bool + Send + 'static,
    ) -> Result<T, StoreError> {
        blocking(&self.0, move |connection| {
            let mut find = connection.prepare_cached(
                "SELECT position FROM records WHERE serial = ? AND node = ? AND salt = ?",
            )?;
            // Records leave in order, so if the reader's last has gone, all that remain are new.
            let mut after = 0_i64;
            for id in tail.after.iter().flatten() {
                let found = find.query_row((id.serial, id.node, id.salt), |row| row.get(0));
                after = after.max(found.optional()?.unwrap_or(0));
            }
            let (order, limit) =
                if tail.after.is_some() { ("ASC", tail.limit) } else { ("DESC", 1) };
            // The plus signs keep SQLite on the index, and off other namespaces' rows.
            let mut query = connection.prepare_cached(&format!(
                "SELECT {SUMMARY}, result, logs FROM records JOIN sources ON source = id
                 WHERE position IN (
                     SELECT position FROM records WHERE source IN (
                         SELECT id FROM sources WHERE namespace = ?1 AND (?2 IS NULL OR name = ?2))
                     AND +position > ?3 ORDER BY +position {order} LIMIT ?4)
                 ORDER BY position"
            ))?;
            let mut rows = query.query((tail.namespace, tail.name, after, limit))?;
            while let Some(row) = rows.next()? {
                if !show(&mut page, read(row)?) {
                    break;
                }
            }
            Ok(page)
        })
        .await
    }

    /// Ignores the filter's `limit`.
    pub async fn count(&self, filter: Filter) -> Result<u64, StoreError> {
        blocking(&self.0, move |connection| {
            let mut query = connection.prepare_cached(&format!("SELECT count(*) {MATCHING}"))?;
            let parameters = named_params! {
                ":namespace": filter.namespace, ":name": filter.name,
                ":since": filter.since_epoch_ms, ":upto": filter.upto_epoch_ms,
            };
            let count: u64 = query.query_row(parameters, |row| row.get(0))?;
            Ok(count.saturating_sub(filter.skip.into()))
        })
        .await
    }
}

fn read<'a>(row: &'a Row<'_>) -> rusqlite::Result<Record<'a>> {
    let text = |column| Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str()?);
    let status = Status::ALL.get(row.get::<_, usize>(8)?).copied();
    Ok(Record {
        id: ActivationId { serial: row.get(0)?, node: row.get(1)?, salt: row.get(2)? },
        namespace: text(3)?,
        name: text(4)?,
        version: text(5)?,
        annotations: text(6)?,
        cause: row.get_ref(7)?.as_str_or_null()?.and_then(|cause| cause.parse().ok()),
        status: status.unwrap_or(Status::InternalError),
        start_epoch_ms: row.get(9)?,
        duration_ms: row.get(10)?,
        wait_ms: row.get(11)?,
        init_ms: row.get(12)?,
        timed_out: row.get(13)?,
        result: row.get_ref(14)?.as_blob()?,
        logs: text(15)?,
    })
}
