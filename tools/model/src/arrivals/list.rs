//! A list with a row for each call, such as the Azure Functions trace of 2021.

use indexmap::IndexMap;

use super::trace::{Calls, Function, Trace, whole};
use crate::ModelError;
use crate::sheet::{DAY_SECONDS, Row, Sheet, Times, Unit};

const END: &str = "end_timestamp";
/// The headings of a column of times. Earlier ones are preferred.
pub(crate) const TIMES: [&str; 14] = [
    END,
    "time",
    "timestamp",
    "arrival",
    "seconds",
    "arrival time",
    "start time",
    "datetime",
    "date",
    "epoch",
    "milliseconds",
    "ms",
    "days",
    "ts",
];
const NAMES: [&str; 5] = ["func", "function", "action", "function name", "action name"];
pub(super) const MAX_DAYS: f64 = 62.0;

/// Where a list of arrivals has what.
#[derive(Default)]
struct Columns {
    time: usize,
    /// The times are of the calls' ends.
    is_end: bool,
    app: Option<usize>,
    name: Option<usize>,
    duration: Option<(usize, Unit)>,
}

impl Columns {
    fn under(headings: &Row<'_>) -> Result<Self, ModelError> {
        let (app, is_end) = (headings.column(&["app"]), headings.column(&[END]).is_some());
        let missing = if headings.column(&["func"]).is_some() { END } else { "time" };
        let time = headings.column(&TIMES).map_or_else(|| headings.required(missing), Ok)?;
        let (duration, name) = (headings.column(&["duration"]), headings.column(&NAMES));
        if is_end {
            headings.required("duration")?;
        }
        if is_end && app.is_some() && name.is_none() {
            headings.required("func")?;
        }
        let duration = duration.map(|it| (it, headings.unit(it).unwrap_or(Unit::Second)));
        Ok(Self { time, is_end, app, name, duration })
    }

    fn duration(&self, row: &Row<'_>) -> Result<f64, ModelError> {
        let Some((column, unit)) = self.duration else { return Ok(0.0) };
        let seconds = Some(row.duration(column, unit)?).filter(|&it| it >= 0.0);
        seconds.ok_or_else(|| row.refuse(column, "a duration"))
    }
}

/// A list with no headings.
fn bare_row(row: Result<Row<'_>, ModelError>) -> Result<Row<'_>, ModelError> {
    match row? {
        row if row.width() > 1 => Err(row.invalid(
            "the column HashFunction, end_timestamp or time is missing, and a bare list has one \
             time a line, with a decimal point",
        )),
        row => Ok(row),
    }
}

pub(super) fn read(sheet: &Sheet) -> Result<Trace, ModelError> {
    let headings = sheet.headings(&[&TIMES[..], &NAMES].concat());
    let columns = headings.as_ref().map(Columns::under).transpose()?.unwrap_or_default();
    let dates = headings.as_ref().and_then(|it| Times::date_column(it, columns.time));
    let mut times = Times::new(headings.as_ref(), columns.time, dates);
    let rows: Box<dyn Iterator<Item = _>> = match &headings {
        Some(headings) => Box::new(headings.below()),
        None => Box::new(sheet.rows().map(bare_row)),
    };
    let mut all = IndexMap::<(String, String), Vec<(f64, f64)>>::new();
    // Each row's function and duration.
    let mut calls = Vec::new();
    for row in rows {
        let row = row?;
        times.add(&row)?;
        let name = columns.name.map_or(Ok(""), |it| row.name(it))?;
        let function = all.entry((columns.app.map_or("", |it| row.text(it)).into(), name.into()));
        calls.push((function.index(), columns.duration(&row)?));
        function.or_default();
    }
    let timeline = times.finish()?;
    for ((function, seconds), time) in calls.into_iter().zip(timeline.seconds) {
        all[function].push((if columns.is_end { time - seconds } else { time }, seconds));
    }
    let starts = || all.values().flatten().map(|&(start, _)| start);
    let (Some(first), Some(last)) = (starts().reduce(f64::min), starts().reduce(f64::max)) else {
        return Err(sheet.invalid(1, "it has no invocations"));
    };
    if !(..=MAX_DAYS * DAY_SECONDS).contains(&(last - first)) {
        let problem = format!(
            "it spans over {MAX_DAYS} days; are its times in seconds? If not, put their unit in \
             the heading, as in `time (ms)`"
        );
        return Err(sheet.invalid(1, problem));
    }
    let function = |((app, name), mut times): ((String, String), Vec<(f64, f64)>)| {
        times.iter_mut().for_each(|(start, _)| *start -= first);
        times.sort_by(|one, other| one.0.total_cmp(&other.0));
        let seconds = times.iter().map(|&(_, seconds)| seconds).sum::<f64>() / times.len() as f64;
        Function { seconds, ..Function::new(app, name, Calls::Timed(times)) }
    };
    Ok(Trace {
        functions: all.into_iter().map(function).collect(),
        start_seconds: whole((timeline.origin + first).rem_euclid(7.0 * DAY_SECONDS)).into(),
        seconds: last - first,
    })
}
