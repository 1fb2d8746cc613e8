//! Records as they are stored: in runs, each of which is one row.
//!
//! A run has records of one source that were written together. Its `entries` are the fixed parts of
//! those records, in postcard's encoding, and its `bodies` each one's result and then its log.
//! Every record has a position, which counts records in the order that they were stored. A run
//! stays within one window of positions and one of serials, so a short search finds any record.

use std::collections::hash_map;

use faas_types::activation::{ActivationId, Status};
use rusqlite::{Connection, Row, params};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub(crate) const WINDOW: i64 = 1024;
/// A run is closed at this size, so that reading one record reads little else.
const FULL_BYTES: usize = 32 * 1024;

/// Triggers keep each source's count, so that counting reads no run.
pub(crate) const TABLES: &str = "
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY, last_position INTEGER NOT NULL, source INTEGER NOT NULL,
        count INTEGER NOT NULL, first_serial INTEGER NOT NULL, last_serial INTEGER NOT NULL,
        first_start_ms INTEGER NOT NULL, last_start_ms INTEGER NOT NULL,
        entries BLOB NOT NULL, bodies BLOB NOT NULL
    );
    CREATE INDEX runs_by_serial ON runs (first_serial);
    CREATE INDEX runs_by_source ON runs (source, last_serial, first_start_ms, last_start_ms, count);
    ALTER TABLE sources ADD records INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE sources ADD last_position INTEGER NOT NULL DEFAULT 0;
    CREATE TRIGGER run_added AFTER INSERT ON runs BEGIN
        UPDATE sources
        SET records = records + new.count, last_position = max(last_position, new.last_position)
        WHERE id = new.source;
    END;
    CREATE TRIGGER run_removed AFTER DELETE ON runs BEGIN
        UPDATE sources SET records = records - old.count WHERE id = old.source;
    END;
";

/// The order of these fields is part of the stored format.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Entry {
    pub(crate) position: i64,
    pub(crate) id: ActivationId,
    pub(crate) cause: Option<ActivationId>,
    pub(crate) status: Status,
    pub(crate) start_epoch_ms: u64,
    pub(crate) duration_ms: u64,
    pub(crate) wait_ms: u64,
    pub(crate) init_ms: Option<u64>,
    pub(crate) timed_out: bool,
    pub(crate) result_bytes: usize,
    pub(crate) log_bytes: usize,
}

impl Entry {
    pub(crate) fn body_bytes(&self) -> usize {
        self.result_bytes.saturating_add(self.log_bytes)
    }
}

pub(crate) fn window_start(number: i64) -> i64 {
    number - number.rem_euclid(WINDOW)
}

pub(crate) fn damaged() -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure("a run of records is damaged".into())
}

/// The entries in a row's column, each with where its body begins.
pub(crate) fn entries(
    row: &Row<'_>,
    column: usize,
) -> rusqlite::Result<impl Iterator<Item = (Entry, usize)> + use<>> {
    let entries: Vec<Entry> =
        postcard::from_bytes(row.get_ref(column)?.as_blob()?).map_err(|_| damaged())?;
    Ok(entries.into_iter().scan(0_usize, |end, entry| {
        Some((entry, std::mem::replace(end, end.saturating_add(entry.body_bytes()))))
    }))
}

#[derive(Debug, Default)]
struct Run {
    entries: Vec<Entry>,
    bodies: Vec<u8>,
}

/// Gathers records into runs, and inserts those. Give it records in the order of their positions.
pub(crate) struct RunWriter<'a> {
    connection: &'a Connection,
    /// By source and window of serials.
    open: FxHashMap<(i64, i64), Run>,
    position_window: i64,
}

impl<'a> RunWriter<'a> {
    pub(crate) fn new(connection: &'a Connection) -> Self {
        Self { connection, open: FxHashMap::default(), position_window: 0 }
    }

    pub(crate) fn add(&mut self, source: i64, entry: Entry, body: &[u8]) -> rusqlite::Result<()> {
        let window = window_start(entry.position);
        if std::mem::replace(&mut self.position_window, window) != window {
            self.finish()?;
        }
        let open = match self.open.entry((source, window_start(entry.id.serial))) {
            hash_map::Entry::Vacant(_) if body.len() >= FULL_BYTES => {
                return insert(self.connection, source, &[entry], body);
            }
            open => open.or_default(),
        };
        open.entries.push(entry);
        open.bodies.extend_from_slice(body);
        if open.bodies.len() >= FULL_BYTES {
            let Run { entries, bodies } = std::mem::take(open);
            insert(self.connection, source, &entries, &bodies)?;
        }
        Ok(())
    }

    pub(crate) fn finish(&mut self) -> rusqlite::Result<()> {
        let mut runs = Vec::from_iter(self.open.drain().filter(|(_, run)| !run.entries.is_empty()));
        runs.sort_unstable_by_key(|(_, run)| run.entries[0].position);
        runs.iter().try_for_each(|((source, _), run)| {
            insert(self.connection, *source, &run.entries, &run.bodies)
        })
    }
}

fn insert(
    connection: &Connection,
    source: i64,
    entries: &[Entry],
    bodies: &[u8],
) -> rusqlite::Result<()> {
    let serials = || entries.iter().map(|entry| entry.id.serial);
    let starts = || entries.iter().map(|entry| entry.start_epoch_ms);
    let encoded = postcard::to_extend(entries, Vec::with_capacity(size_of_val(entries) / 2));
    let sql = "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let row = params![
        entries[0].position,
        entries[entries.len() - 1].position,
        source,
        entries.len(),
        serials().min(),
        serials().max(),
        starts().min(),
        starts().max(),
        encoded.expect("entries can be encoded"),
        bodies,
    ];
    connection.prepare_cached(sql)?.execute(row).map(drop)
}

/// Removes the records whose positions are below `floor`.
pub(crate) fn remove_below(connection: &Connection, floor: i64) -> rusqlite::Result<()> {
    let mut straddling = connection.prepare_cached(
        "SELECT source, entries, bodies FROM runs
         WHERE position >= ?1 AND position < ?2 AND last_position >= ?2",
    )?;
    let rest = |row: &Row<'_>| {
        let kept = Vec::from_iter(entries(row, 1)?.filter(|(entry, _)| entry.position >= floor));
        let bodies = row.get_ref(2)?.as_blob()?;
        let bodies =
            kept.first().and_then(|&(_, start)| bodies.get(start..)).ok_or_else(damaged)?;
        let entries = kept.into_iter().map(|(entry, _)| entry).collect();
        Ok((row.get(0)?, Run { entries, bodies: bodies.to_vec() }))
    };
    // A damaged run must not keep every later record from being stored.
    let rests = Vec::from_iter(straddling.query_map((window_start(floor), floor), rest)?.flatten());
    connection.prepare_cached("DELETE FROM runs WHERE position < ?")?.execute([floor])?;
    rests
        .iter()
        .try_for_each(|(source, run)| insert(connection, *source, &run.entries, &run.bodies))
}

/// Makes format 3 from format 2, which had a row for each record.
pub(crate) fn migrate_rows(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch(TABLES)?;
    let (mut writer, mut position) = (RunWriter::new(connection), 0);
    loop {
        let mut oldest = connection.prepare_cached(
            "SELECT position, source, serial, node, salt, cause, status, start_epoch_ms,
                    duration_ms, wait_ms, init_ms, timed_out, result, logs
             FROM records ORDER BY position LIMIT ?",
        )?;
        let (mut rows, mut last) = (oldest.query([WINDOW])?, None::<i64>);
        while let Some(row) = rows.next()? {
            let (result, logs) = (row.get_ref(12)?.as_bytes()?, row.get_ref(13)?.as_bytes()?);
            let status = Status::ALL.get(row.get::<_, usize>(6)?).copied();
            let entry = Entry {
                position,
                id: ActivationId { serial: row.get(2)?, node: row.get(3)?, salt: row.get(4)? },
                cause: row.get_ref(5)?.as_str_or_null()?.and_then(|cause| cause.parse().ok()),
                status: status.unwrap_or(Status::InternalError),
                start_epoch_ms: row.get(7)?,
                duration_ms: row.get(8)?,
                wait_ms: row.get(9)?,
                init_ms: row.get(10)?,
                timed_out: row.get(11)?,
                result_bytes: result.len(),
                log_bytes: logs.len(),
            };
            writer.add(row.get(1)?, entry, &[result, logs].concat())?;
            (position, last) = (position + 1, row.get(0)?);
        }
        writer.finish()?;
        // The runs reuse the rows' pages, so the file does not double.
        let Some(last) = last else { break };
        connection.execute("DELETE FROM records WHERE position <= ?", [last])?;
    }
    connection.execute_batch("DROP TABLE records")
}
