//! The tables of activation records and of accepted invocations, and all writes to them.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use faas_config::Records as Retention;
use faas_types::activation::{ActivationId, Status};
use faas_types::source::{Instance, Source};
use faas_types::{clock, json};
use rusqlite::{Connection, OptionalExtension};
use rustc_hash::FxHashMap;

use super::StoreError;
use super::database::{self, Migration, Schema};
use super::progress::{self, Progress};
use super::record_log::{Accepted, Log, Write};
use super::runs::{self, Entry, RunWriter};

/// What all records of one version of an action share is stored once, as their source.
/// `accepted.resumes` is the payload of a workflow that goes on after a crash.
const FORMAT_2: &str = "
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

pub(super) const MIGRATIONS: Schema = Schema {
    first_format: 2,
    migrations: &[Migration::Sql(FORMAT_2), Migration::Code(runs::migrate_rows)],
};

const NO_LOGS: &[u8] = b"[]";
const MAX_REMEMBERED_SOURCES: usize = 65_536;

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
    /// Those of the stored records, with no gaps. Records leave in the order that they were
    /// written, so a slow call's stays as long as any other.
    positions: Range<i64>,
}

impl RecordTable {
    pub(super) fn open(path: &Path, retention: Retention) -> Result<Self, StoreError> {
        let connection = database::open(path, &MIGRATIONS)?;
        let sql =
            "SELECT ifnull((SELECT min(position) FROM runs), 0), ifnull(max(last_position) + 1, 0)
                   FROM runs WHERE position > (SELECT max(position) FROM runs) - ?";
        let positions =
            connection.query_row(sql, [runs::WINDOW], |it| Ok(it.get(0)?..it.get(1)?))?;
        Ok(Self { connection, retention, sources: FxHashMap::default(), positions })
    }

    pub(super) fn last_serial(&self) -> rusqlite::Result<i64> {
        let sql =
            "SELECT max(ifnull(max(last_serial), 0), ifnull((SELECT max(serial) FROM accepted), 0))
                   FROM runs WHERE first_serial > (SELECT max(first_serial) FROM runs) - ?";
        self.connection.query_row(sql, [runs::WINDOW], |row| row.get(0))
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

    /// Stores all of `logs` or none.
    pub(super) fn commit(&mut self, logs: &[Log]) -> rusqlite::Result<()> {
        let committed = self.try_commit(logs);
        if committed.is_err() || self.sources.len() > MAX_REMEMBERED_SOURCES {
            self.sources.clear();
        }
        committed
    }

    fn try_commit(&mut self, logs: &[Log]) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction()?;
        let (mut writer, mut positions) = (RunWriter::new(&transaction), self.positions.clone());
        let mut add = |source, entry, body: &[u8]| {
            positions.end += 1;
            writer.add(source, Entry { position: positions.end - 1, ..entry }, body)
        };
        let mut source = |of| source_id(&transaction, &mut self.sources, of);
        let records = logs.iter().flat_map(|log| log.records.iter().map(move |it| (log, it)));
        let mut records = Vec::from_iter(records);
        records.sort_by_key(|(_, record)| record.at);
        for (log, record) in records {
            let body = &log.bodies[record.body_start..][..record.entry.body_bytes()];
            add(source(&log.sources[record.source])?, record.entry, body)?;
        }
        for write in logs.iter().flat_map(|log| &log.writes) {
            match write {
                Write::Accept(accepted) | Write::Begin(accepted) => {
                    insert_accepted(&transaction, accepted, source(&accepted.of)?)?;
                }
                Write::Progress(serial, step) => progress::insert(&transaction, *serial, step)?,
                Write::Close(id, _) => forget_accepted(&transaction, *id)?,
                Write::Abandon(id, reason) => {
                    let body = [&json::error_object(reason)[..], NO_LOGS].concat();
                    if let Some((source, entry)) = abandon(&transaction, *id, body.len())? {
                        add(source, entry, &body)?;
                    }
                }
            }
        }
        writer.finish()?;
        trim_to_size(&transaction, &self.retention, &mut positions)?;
        transaction.commit().map(|()| self.positions = positions)
    }

    /// Removes records that are too old, and the sources that no record has any more.
    pub(super) fn expire(&mut self) -> rusqlite::Result<()> {
        let age_ms = u64::from(self.retention.max_age_hours.get()) * 3_600_000;
        self.sources.clear();
        let transaction = self.connection.transaction()?;
        let sql = "SELECT position FROM runs WHERE last_start_ms >= ? ORDER BY position LIMIT 1";
        let oldest =
            transaction.query_row(sql, [clock::epoch_ms().saturating_sub(age_ms)], |it| it.get(0));
        let floor = oldest.optional()?.unwrap_or(self.positions.end);
        runs::remove_below(&transaction, floor)?;
        let sql =
            "DELETE FROM sources WHERE records = 0 AND id NOT IN (SELECT source FROM accepted)";
        transaction.execute(sql, [])?;
        transaction.commit().map(|()| self.positions.start = floor)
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

/// Forgets an accepted invocation, and returns the source and the entry of its error record.
fn abandon(
    transaction: &Connection,
    id: ActivationId,
    body_bytes: usize,
) -> rusqlite::Result<Option<(i64, Entry)>> {
    let sql = "SELECT source, accepted_epoch_ms FROM accepted WHERE serial = ?";
    let found = transaction.prepare_cached(sql)?.query_row([id.serial], |row| row.try_into());
    forget_accepted(transaction, id)?;
    Ok(found.optional()?.map(|(source, start_epoch_ms)| {
        let entry = Entry {
            position: 0,
            id,
            cause: None,
            status: Status::InternalError,
            start_epoch_ms,
            duration_ms: 0,
            wait_ms: 0,
            init_ms: None,
            timed_out: false,
            result_bytes: body_bytes - NO_LOGS.len(),
            log_bytes: NO_LOGS.len(),
        };
        (source, entry)
    }))
}

/// Removes the oldest records until the rest are within bounds.
fn trim_to_size(
    transaction: &Connection,
    retention: &Retention,
    positions: &mut Range<i64>,
) -> rusqlite::Result<()> {
    let mut used_bytes = transaction.prepare_cached(
        "SELECT (page_count - freelist_count) * page_size
         FROM pragma_page_count, pragma_freelist_count, pragma_page_size",
    )?;
    let max_bytes = u64::from(retention.max_mib.get()) << 20;
    let mut floor = positions.end.saturating_sub_unsigned(retention.max_count.get());
    loop {
        if floor > positions.start {
            runs::remove_below(transaction, floor)?;
            positions.start = floor;
        }
        let left = positions.end - positions.start;
        if left <= 1 || used_bytes.query_row([], |row| row.get::<_, u64>(0))? <= max_bytes {
            return Ok(());
        }
        floor = positions.start + (left + 99) / 100;
    }
}
