//! The tables of activation records and of accepted invocations, and all writes to them.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use faas_config::Records as Retention;
use faas_types::activation::{Activation, ActivationId, Status};
use faas_types::source::{Instance, Source};
use faas_types::{clock, json};
use rusqlite::{Connection, params};
use rustc_hash::FxHashMap;

use super::StoreError;
use super::database::{self, Schema};
use super::progress::{self, Progress};
use super::start_marks::StartMark;

/// What all records of one version of an action share is stored once, as their source.
/// Records leave in the order that they were written, so a slow call's stays as long as any other.
/// `accepted.resumes` is the payload of a workflow that goes on after a crash.
const TABLES: &str = "
    CREATE TABLE sources (
        id INTEGER PRIMARY KEY, namespace TEXT NOT NULL, name TEXT NOT NULL,
        version TEXT NOT NULL, annotations TEXT NOT NULL,
        UNIQUE (namespace, name, version, annotations)
    );
    CREATE TABLE records (
        position INTEGER PRIMARY KEY,
        serial INTEGER NOT NULL UNIQUE, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, cause TEXT, status INTEGER NOT NULL,
        start_epoch_ms INTEGER NOT NULL, duration_ms INTEGER NOT NULL, wait_ms INTEGER NOT NULL,
        init_ms INTEGER, timed_out INTEGER NOT NULL, result BLOB NOT NULL, logs TEXT NOT NULL
    );
    CREATE INDEX records_by_source ON records (source, serial);
    CREATE TABLE accepted (
        serial INTEGER PRIMARY KEY, node INTEGER NOT NULL, salt INTEGER NOT NULL,
        source INTEGER NOT NULL, accepted_epoch_ms INTEGER NOT NULL,
        mark_slot INTEGER, payload BLOB, resumes BLOB
    );
    CREATE TABLE progress (
        serial INTEGER NOT NULL, position TEXT NOT NULL, fingerprint INTEGER NOT NULL,
        id TEXT NOT NULL, status INTEGER NOT NULL, result BLOB NOT NULL,
        duration_ms INTEGER NOT NULL, is_listed INTEGER NOT NULL,
        PRIMARY KEY (serial, position)
    );
";

pub(super) const MIGRATIONS: Schema = Schema { first_format: 2, migrations: &[TABLES] };

const INSERT_RECORD: &str =
    "INSERT OR IGNORE INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
const MAX_REMEMBERED_SOURCES: usize = 65_536;

/// An invocation that is about to be acknowledged with a 202.
#[derive(Debug)]
pub struct Accepted {
    pub id: ActivationId,
    pub of: Arc<Source>,
    /// Its start mark's slot and its payload, unless it is already running.
    pub restart: Option<(u32, Bytes)>,
    /// The payload of a workflow that resumes.
    pub resumes: Option<Bytes>,
}

/// Shows that an invocation is stored as accepted, so that its record must replace that entry.
#[derive(Debug)]
pub struct Receipt {
    /// Keeps the start mark's slot from being reused until the record is stored.
    pub _mark: Arc<StartMark>,
}

#[derive(Debug)]
pub(super) enum Write {
    Record {
        activation: Activation,
        closes: Option<Receipt>,
    },
    Accept(Accepted),
    /// As `Accept`, with nobody waiting.
    Begin(Accepted),
    Progress(i64, Progress),
    Abandon {
        id: ActivationId,
        reason: &'static str,
    },
}

/// An invocation that was acknowledged and has no record yet.
#[derive(Debug)]
pub struct Unfinished {
    pub id: ActivationId,
    pub namespace: String,
    pub name: String,
    /// Absent for one that was already running when it was stored.
    pub restart: Option<(u32, Bytes)>,
    /// For a workflow that resumes: its payload, and the steps that it has done.
    pub resumes: Option<(Bytes, Vec<Progress>)>,
}

#[derive(Debug)]
pub(super) struct RecordTable {
    connection: Connection,
    retention: Retention,
    sources: FxHashMap<Instance, i64>,
    count: u64,
}

impl RecordTable {
    pub(super) fn open(path: &Path, retention: Retention) -> Result<Self, StoreError> {
        let connection = database::open(path, &MIGRATIONS)?;
        let count = connection.query_row("SELECT count(*) FROM records", [], |row| row.get(0))?;
        Ok(Self { connection, retention, sources: FxHashMap::default(), count })
    }

    pub(super) fn last_serial(&self) -> rusqlite::Result<i64> {
        let sql = "SELECT max(ifnull((SELECT max(serial) FROM records), 0),
                              ifnull((SELECT max(serial) FROM accepted), 0))";
        self.connection.query_row(sql, [], |row| row.get(0))
    }

    pub(super) fn unfinished(&self) -> rusqlite::Result<Vec<Unfinished>> {
        let mut query = self.connection.prepare(
            "SELECT serial, node, salt, namespace, name, mark_slot, payload, resumes
             FROM accepted JOIN sources ON source = id ORDER BY serial",
        )?;
        let rows = query.query_map([], |row| {
            let payload = row.get::<_, Option<Vec<u8>>>(6)?.map(Bytes::from);
            let resumes = match row.get::<_, Option<Vec<u8>>>(7)? {
                Some(payload) => {
                    Some((payload.into(), progress::of(&self.connection, row.get(0)?)?))
                }
                None => None,
            };
            Ok(Unfinished {
                resumes,
                id: ActivationId { serial: row.get(0)?, node: row.get(1)?, salt: row.get(2)? },
                namespace: row.get(3)?,
                name: row.get(4)?,
                restart: row.get::<_, Option<u32>>(5)?.zip(payload),
            })
        })?;
        rows.collect()
    }

    /// Stores all of `writes` or none.
    pub(super) fn commit(&mut self, writes: &[Write]) -> rusqlite::Result<()> {
        let count = self.count;
        let committed = self.try_commit(writes);
        if committed.is_err() || self.sources.len() > MAX_REMEMBERED_SOURCES {
            self.sources.clear();
        }
        committed.inspect_err(|_| self.count = count)
    }

    fn try_commit(&mut self, writes: &[Write]) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction()?;
        let mut insert = transaction.prepare_cached(INSERT_RECORD)?;
        for write in writes {
            let mut source = |of| source_id(&transaction, &mut self.sources, of);
            self.count += match write {
                Write::Record { activation, closes } => {
                    if closes.is_some() {
                        forget_accepted(&transaction, activation.id)?;
                    }
                    insert_record(&mut insert, activation, source(&activation.of)?)?
                }
                Write::Accept(accepted) | Write::Begin(accepted) => {
                    insert_accepted(&transaction, accepted, source(&accepted.of)?).map(|()| 0)?
                }
                Write::Progress(serial, step) => {
                    progress::insert(&transaction, *serial, step).map(|()| 0)?
                }
                Write::Abandon { id, reason } => abandon(&transaction, *id, reason)?,
            } as u64;
        }
        drop(insert);
        self.count -= trim_to_size(&transaction, &self.retention, self.count)?;
        transaction.commit()
    }

    /// Removes records that are too old, and the sources that no record has any more.
    pub(super) fn expire(&mut self) -> rusqlite::Result<()> {
        let age_ms = u64::from(self.retention.max_age_hours.get()) * 3_600_000;
        self.count -= self.connection.execute(
            "DELETE FROM records WHERE position < ifnull(
                (SELECT position FROM records WHERE start_epoch_ms >= ? ORDER BY position LIMIT 1),
                9223372036854775807)",
            [clock::epoch_ms().saturating_sub(age_ms)],
        )? as u64;
        self.sources.clear();
        let sql = "DELETE FROM sources WHERE id NOT IN (SELECT source FROM accepted)
                   AND NOT EXISTS (SELECT 1 FROM records WHERE source = sources.id)";
        self.connection.execute(sql, []).map(drop)
    }
}

fn source_id(
    transaction: &Connection,
    known: &mut FxHashMap<Instance, i64>,
    of: &Source,
) -> rusqlite::Result<i64> {
    if let Some(&id) = known.get(&of.instance) {
        return Ok(id);
    }
    let id = transaction
        .prepare_cached(
            "INSERT INTO sources (namespace, name, version, annotations) VALUES (?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET version = version RETURNING id",
        )?
        .query_row([&of.namespace, &of.name, &of.version, &of.annotations], |row| row.get(0))?;
    known.insert(of.instance, id);
    Ok(id)
}

fn insert_record(
    insert: &mut rusqlite::Statement<'_>,
    activation: &Activation,
    source: i64,
) -> rusqlite::Result<usize> {
    let logs = json::string_array(&activation.outcome.logs);
    let record = activation.record(&logs);
    insert.execute(params![
        record.id.serial,
        record.id.node,
        record.id.salt,
        source,
        record.cause.map(|cause| cause.to_string()),
        record.status as u8,
        record.start_epoch_ms,
        record.duration_ms,
        record.wait_ms,
        record.init_ms,
        record.timed_out,
        record.result,
        record.logs,
    ])
}

fn insert_accepted(
    transaction: &Connection,
    accepted: &Accepted,
    source: i64,
) -> rusqlite::Result<()> {
    let Accepted { id, restart, resumes, .. } = accepted;
    let (slot, payload) = restart.as_ref().map(|(slot, payload)| (slot, &payload[..])).unzip();
    let resumes = resumes.as_deref();
    let row = (id.serial, id.node, id.salt, source, clock::epoch_ms(), slot, payload, resumes);
    let sql = "INSERT OR IGNORE INTO accepted VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    transaction.prepare_cached(sql)?.execute(row).map(drop)
}

fn forget_accepted(transaction: &Connection, id: ActivationId) -> rusqlite::Result<()> {
    progress::forget(transaction, id.serial)?;
    let sql = "DELETE FROM accepted WHERE serial = ?";
    transaction.prepare_cached(sql)?.execute([id.serial]).map(drop)
}

fn abandon(transaction: &Connection, id: ActivationId, reason: &str) -> rusqlite::Result<usize> {
    let status = Status::InternalError as u8;
    let added = transaction
        .prepare_cached(
            "INSERT OR IGNORE INTO records
             SELECT NULL, serial, node, salt, source, NULL, ?,
                    accepted_epoch_ms, 0, 0, NULL, 0, ?, '[]'
             FROM accepted WHERE serial = ?",
        )?
        .execute(params![status, &json::error_object(reason)[..], id.serial])?;
    forget_accepted(transaction, id).map(|()| added)
}

/// Removes the oldest records until the rest are within bounds. Returns how many went.
fn trim_to_size(
    transaction: &Connection,
    retention: &Retention,
    count: u64,
) -> rusqlite::Result<u64> {
    let mut remove_oldest = transaction.prepare_cached(
        "DELETE FROM records
         WHERE position <= (SELECT position FROM records ORDER BY position LIMIT 1 OFFSET ?)",
    )?;
    let mut used_bytes = transaction.prepare_cached(
        "SELECT (page_count - freelist_count) * page_size
         FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    )?;
    let max_bytes = u64::from(retention.max_mib.get()) << 20;
    let mut left = count;
    let mut excess = count.saturating_sub(retention.max_count.get());
    loop {
        if excess > 0 {
            left -= remove_oldest.execute([excess - 1])? as u64;
        }
        if left <= 1 || used_bytes.query_row([], |row| row.get::<_, u64>(0))? <= max_bytes {
            return Ok(count - left);
        }
        excess = left.div_ceil(100);
    }
}
