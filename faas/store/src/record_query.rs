//! Reads activation records, on a connection that never holds up the writer.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use faas_types::activation::{ActivationId, Record};
use parking_lot::Mutex;
use rusqlite::{Connection, ToSql};
use serde::{Deserialize, Serialize};

use super::StoreError;
use super::database::{self, blocking};
use super::record_table::MIGRATIONS;
use super::runs::{self, Entry, damaged};

const SOURCES: &str =
    "SELECT id FROM sources WHERE namespace = :namespace AND (:name IS NULL OR name = :name)";
/// The runs that may have a record in a span of time. The index alone has these columns.
const OVERLAPS: &str = "last_start_ms >= :since AND first_start_ms <= :upto";

type Parameters<'a> = [(&'a str, &'a dyn ToSql)];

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

/// An entry, and where its body is.
struct Found {
    entry: Entry,
    run: i64,
    body_start: usize,
}

impl Filter {
    fn span(&self) -> (i64, i64) {
        (self.since_epoch_ms.unwrap_or(i64::MIN), self.upto_epoch_ms.unwrap_or(i64::MAX))
    }

    fn has(&self, entry: &Entry) -> bool {
        let (since, upto) = self.span();
        i64::try_from(entry.start_epoch_ms).is_ok_and(|start| (since..=upto).contains(&start))
    }
}

impl RecordReader {
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        Ok(Self(Arc::new(Mutex::new(database::open(path, &MIGRATIONS)?))))
    }

    /// The work sees the records as of one moment.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        blocking(&self.0, move |connection| Ok(work(&*connection.transaction()?)?)).await
    }

    pub async fn get<T: Send + 'static>(
        &self,
        namespace: String,
        id: ActivationId,
        show: impl FnOnce(Record<'_>) -> T + Send + 'static,
    ) -> Result<Option<T>, StoreError> {
        self.read(move |connection| {
            let found = find(connection, &namespace, id)?;
            found.map(|found| with_record(connection, &found, true, show)).transpose()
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
        self.read(move |connection| {
            let runs = format!(
                "SELECT position, -last_serial FROM runs WHERE source IN ({SOURCES}) AND {OVERLAPS}
                 ORDER BY last_serial DESC"
            );
            let (since, upto) = filter.span();
            let parameters: &Parameters<'_> = &[
                (":namespace", &filter.namespace),
                (":name", &filter.name),
                (":since", &since),
                (":upto", &upto),
            ];
            let rank = |entry: &Entry| filter.has(entry).then_some(-entry.id.serial);
            let (skip, limit) = (filter.skip as usize, filter.limit as usize);
            let records = Merge::new(connection, &runs, parameters, skip + limit, rank);
            for (index, found) in records.take(skip + limit).enumerate() {
                let (found, add) = (found?, |record: Record<'_>| show(&mut page, record));
                if index >= skip && !with_record(connection, &found, filter.in_full, add)? {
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
        self.read(move |connection| {
            let whose: &Parameters<'_> = &[(":namespace", &tail.namespace), (":name", &tail.name)];
            // Records leave in order, so if the reader's last has gone, all that remain are new.
            let mut after = -1;
            for &id in tail.after.iter().flatten() {
                let found = find(connection, &tail.namespace, id)?;
                after = after.max(found.map_or(-1, |it| it.entry.position));
            }
            if tail.after.is_none() {
                let sql = format!("SELECT max(last_position) FROM sources WHERE id IN ({SOURCES})");
                let latest: Option<i64> = connection.query_row(&sql, whose, |row| row.get(0))?;
                after = latest.unwrap_or(0) - 1;
            }
            // The plus signs keep SQLite on the index, and off other namespaces' rows.
            let runs = format!(
                "SELECT position, position FROM runs
                 WHERE source IN ({SOURCES} AND last_position > :after) AND +position >= :window
                 ORDER BY +position"
            );
            let window = runs::window_start(after);
            let parameters = [whose, &[(":after", &after), (":window", &window)]].concat();
            let rank = |entry: &Entry| Some(entry.position).filter(|&position| position > after);
            let limit = if tail.after.is_some() { tail.limit as usize } else { 1 };
            for found in Merge::new(connection, &runs, &parameters, limit, rank).take(limit) {
                if !with_record(connection, &found?, true, |record| show(&mut page, record))? {
                    break;
                }
            }
            Ok(page)
        })
        .await
    }

    /// Ignores the filter's `limit`. It reads only the runs that lie across an end of its span.
    pub async fn count(&self, filter: Filter) -> Result<u64, StoreError> {
        self.read(move |connection| {
            let whose: &Parameters<'_> =
                &[(":namespace", &filter.namespace), (":name", &filter.name)];
            if filter.since_epoch_ms.or(filter.upto_epoch_ms).is_none() {
                let sql =
                    format!("SELECT ifnull(sum(records), 0) FROM sources WHERE id IN ({SOURCES})");
                let count: u64 =
                    connection.prepare_cached(&sql)?.query_row(whose, |it| it.get(0))?;
                return Ok(count.saturating_sub(filter.skip.into()));
            }
            let mut runs = connection.prepare_cached(&format!(
                "SELECT position, count, first_start_ms >= :since AND last_start_ms <= :upto
                 FROM runs WHERE source IN ({SOURCES}) AND {OVERLAPS}"
            ))?;
            let ((since, upto), mut count) = (filter.span(), 0);
            let mut rows =
                runs.query(&*[whose, &[(":since", &since), (":upto", &upto)]].concat())?;
            while let Some(row) = rows.next()? {
                count += match row.get(2)? {
                    true => row.get(1)?,
                    false => entries_of(connection, row.get(0)?)?
                        .filter(|it| filter.has(&it.entry))
                        .count(),
                };
            }
            Ok((count as u64).saturating_sub(filter.skip.into()))
        })
        .await
    }
}

fn entries_of(
    connection: &Connection,
    run: i64,
) -> rusqlite::Result<impl Iterator<Item = Found> + use<>> {
    let mut query = connection.prepare_cached("SELECT entries FROM runs WHERE position = ?")?;
    let entries = query.query_row([run], |row| runs::entries(row, 0))?;
    Ok(entries.map(move |(entry, body_start)| Found { entry, run, body_start }))
}

fn find(
    connection: &Connection,
    namespace: &str,
    id: ActivationId,
) -> rusqlite::Result<Option<Found>> {
    let mut query = connection.prepare_cached(
        "SELECT position FROM runs INDEXED BY runs_by_serial JOIN sources ON source = id
         WHERE first_serial BETWEEN ?1 AND ?2 AND last_serial >= ?2 AND namespace = ?3
         ORDER BY first_serial DESC",
    )?;
    let key = (runs::window_start(id.serial), id.serial, namespace);
    for run in query.query_map(key, |row| row.get(0))? {
        if let found @ Some(_) = entries_of(connection, run?)?.find(|it| it.entry.id == id) {
            return Ok(found);
        }
    }
    Ok(None)
}

/// Without `in_full`, the result and the log are left empty.
fn with_record<T>(
    connection: &Connection,
    &Found { entry, run, body_start }: &Found,
    in_full: bool,
    show: impl FnOnce(Record<'_>) -> T,
) -> rusqlite::Result<T> {
    let mut query = connection.prepare_cached(
        "SELECT namespace, name, version, annotations, iif(?2, bodies, x'')
         FROM runs JOIN sources ON source = id WHERE position = ?1",
    )?;
    query.query_row((run, in_full), |row| {
        let text = |column| Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str()?);
        let body = row.get_ref(4)?.as_blob()?.get(body_start..);
        let parts =
            body.and_then(|it| it.get(..entry.body_bytes())?.split_at_checked(entry.result_bytes));
        let (result, logs) = if in_full { parts.ok_or_else(damaged)? } else { Default::default() };
        Ok(show(Record {
            id: entry.id,
            namespace: text(0)?,
            name: text(1)?,
            version: text(2)?,
            annotations: text(3)?,
            cause: entry.cause,
            status: entry.status,
            start_epoch_ms: entry.start_epoch_ms,
            duration_ms: entry.duration_ms,
            wait_ms: entry.wait_ms,
            init_ms: entry.init_ms,
            timed_out: entry.timed_out,
            result,
            logs: std::str::from_utf8(logs).map_err(|_| damaged())?,
        }))
    })
}

/// The records of many runs, least rank first. It opens a run only when its turn may have come.
struct Merge<'a, Rank> {
    connection: &'a Connection,
    /// Selects runs in order, each with the least rank that a record of its could have.
    sql: String,
    parameters: &'a Parameters<'a>,
    /// It is `None` for a record that is not wanted.
    rank: Rank,
    /// How many runs have been listed, and how many to list next, unless there are no more.
    listed: usize,
    next_page: Option<usize>,
    /// The last is the next.
    unopened: Vec<(i64, i64)>,
    opened: BTreeMap<(i64, i64), Found>,
}

impl<'a, Rank: Fn(&Entry) -> Option<i64>> Merge<'a, Rank> {
    fn new(
        connection: &'a Connection,
        runs: &str,
        parameters: &'a Parameters<'a>,
        expected: usize,
        rank: Rank,
    ) -> Self {
        let (sql, next_page) = (format!("{runs} LIMIT :limit OFFSET :skip"), Some(expected + 1));
        let (unopened, opened) = Default::default();
        Self { connection, sql, parameters, rank, listed: 0, next_page, unopened, opened }
    }

    fn advance(&mut self) -> rusqlite::Result<Option<Found>> {
        loop {
            if let Some(limit) = self.next_page.filter(|_| self.unopened.is_empty()) {
                let parameters =
                    [self.parameters, &[(":limit", &limit), (":skip", &self.listed)]].concat();
                let mut query = self.connection.prepare_cached(&self.sql)?;
                self.unopened = query
                    .query_map(&*parameters, |row| row.try_into())?
                    .collect::<Result<_, _>>()?;
                self.unopened.reverse();
                self.listed += self.unopened.len();
                self.next_page = (self.unopened.len() == limit).then_some(2 * limit);
            }
            let best = self.opened.first_key_value().map_or(i64::MAX, |(&(rank, _), _)| rank);
            let Some(&(run, _)) = self.unopened.last().filter(|&&(_, least)| least <= best) else {
                return Ok(self.opened.pop_first().map(|(_, found)| found));
            };
            self.unopened.pop();
            let ranked = |it: Found| Some((((self.rank)(&it.entry)?, it.entry.position), it));
            self.opened.extend(entries_of(self.connection, run)?.filter_map(ranked));
        }
    }
}

impl<Rank: Fn(&Entry) -> Option<i64>> Iterator for Merge<'_, Rank> {
    type Item = rusqlite::Result<Found>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
