//! The finished steps of workflows that resume. Each is stored with its record, and after the steps
//! that it followed, so what survives a crash is always a state that the workflow was in.

use std::time::Duration;

use bytes::Bytes;
use faas_types::activation::{ActivationId, Status};
use faas_types::clock;
use rusqlite::Connection;

#[derive(Debug)]
pub struct Progress {
    /// The step's number, prefixed with those of the branches that it is in.
    pub position: String,
    pub fingerprint: i64,
    pub id: ActivationId,
    pub status: Status,
    pub result: Bytes,
    pub duration: Duration,
    /// The step has an activation record, which the workflow's log lists.
    pub is_listed: bool,
}

pub(super) fn insert(
    connection: &Connection,
    serial: i64,
    step: &Progress,
) -> rusqlite::Result<()> {
    let Progress { position, fingerprint, id, status, result, duration, is_listed } = step;
    let (id, status, duration_ms) = (id.to_string(), *status as u8, clock::millis(*duration));
    let row = (serial, position, fingerprint, id, status, &result[..], duration_ms, is_listed);
    let sql = "INSERT OR IGNORE INTO progress VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    connection.prepare_cached(sql)?.execute(row).map(drop)
}

pub(super) fn of(connection: &Connection, serial: i64) -> rusqlite::Result<Vec<Progress>> {
    let mut query = connection.prepare_cached(
        "SELECT position, fingerprint, id, status, result, duration_ms, is_listed
         FROM progress WHERE serial = ?",
    )?;
    let rows = query.query_map([serial], |row| {
        let id = row.get::<_, String>(2)?.parse().ok();
        let status = Status::ALL.get(row.get::<_, usize>(3)?);
        let (id, &status) = id.zip(status).ok_or(rusqlite::Error::InvalidQuery)?;
        Ok(Progress {
            position: row.get(0)?,
            fingerprint: row.get(1)?,
            id,
            status,
            result: row.get::<_, Vec<u8>>(4)?.into(),
            duration: Duration::from_millis(row.get(5)?),
            is_listed: row.get(6)?,
        })
    })?;
    rows.collect()
}

pub(super) fn forget(connection: &Connection, serial: i64) -> rusqlite::Result<()> {
    connection.prepare_cached("DELETE FROM progress WHERE serial = ?")?.execute([serial]).map(drop)
}
