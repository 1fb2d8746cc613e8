//! When functions were called: an Azure Functions trace of 2019 or 2021, or a list of times.

use std::cmp::Reverse;
use std::path::Path;

use indexmap::IndexMap;

use crate::sheet::{Row, Sheet, Times, Unit};
use crate::{ModelError, azure};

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
const MAX_DAYS: f64 = 62.0;
const DAY_SECONDS: f64 = 86_400.0;

#[derive(Debug)]
pub struct Trace {
    pub functions: Vec<Function>,
    /// From a midnight to its start.
    pub start_seconds: u64,
    pub seconds: f64,
}

#[derive(Debug)]
pub struct Function {
    pub app: String,
    pub name: String,
    /// As Azure names it, or empty.
    pub trigger: String,
    pub mib: Option<f64>,
    /// A call's mean duration.
    pub seconds: f64,
    pub calls: Calls,
}

/// In order, from the trace's start.
#[derive(Debug)]
pub enum Calls {
    /// Minutes, each with how many it had.
    Counted(Vec<(u32, u32)>),
    /// Seconds, each with the call's duration.
    Timed(Vec<(f64, f64)>),
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "spans are bounded")]
fn whole(number: f64) -> u32 {
    number as u32
}

impl Function {
    pub(crate) fn new(app: String, name: String, calls: Calls) -> Self {
        Self { app, name, trigger: String::new(), mib: None, seconds: 0.0, calls }
    }

    pub fn total(&self) -> u64 {
        match &self.calls {
            Calls::Counted(counts) => counts.iter().map(|&(_, count)| u64::from(count)).sum(),
            Calls::Timed(times) => times.len() as u64,
        }
    }

    /// Each call's start and duration, in seconds. A minute's calls are evenly spaced, and `phase`
    /// is how far into its space each comes.
    pub fn times(&self, phase: f64) -> Box<dyn Iterator<Item = (f64, f64)> + '_> {
        let spread = move |&(minute, count): &(u32, u32)| {
            let place = move |index| (f64::from(index) + phase) / f64::from(count);
            (0..count).map(move |index| ((f64::from(minute) + place(index)) * 60.0, self.seconds))
        };
        match &self.calls {
            Calls::Counted(counts) => Box::new(counts.iter().flat_map(spread)),
            Calls::Timed(times) => Box::new(times.iter().copied()),
        }
    }

    /// The windows that had calls, each with how many. Counts need windows of whole minutes.
    pub fn by_window(&self, seconds: u32) -> impl Iterator<Item = (u32, u32)> + '_ {
        let window = move |at: f64| whole(at / f64::from(seconds));
        let each: Box<dyn Iterator<Item = (u32, u32)>> = match &self.calls {
            Calls::Counted(counts) => Box::new(
                counts.iter().map(move |&(at, count)| (window(f64::from(at) * 60.0), count)),
            ),
            Calls::Timed(times) => Box::new(times.iter().map(move |&(at, _)| (window(at), 1))),
        };
        let mut each = each.peekable();
        std::iter::from_fn(move || {
            let (window, mut count) = each.next()?;
            while let Some((_, more)) = each.next_if(|&(other, _)| other == window) {
                count = count.saturating_add(more);
            }
            Some((window, count))
        })
    }
}

impl Trace {
    /// A folder has the files of 2019, or one file of times.
    pub fn read(path: &Path) -> Result<Self, ModelError> {
        if !path.is_dir() {
            let sheet = Sheet::read(path)?;
            let is_counted = sheet.headings(&[azure::FUNCTION, azure::APP]).is_some();
            return if is_counted { azure::counted([Ok(sheet)]) } else { timed(&sheet) };
        }
        let days = azure::days(path)?;
        if !days.is_empty() {
            let mut trace = azure::counted(days.iter().map(|day| Sheet::read(day)))?;
            azure::add_sizes(path, &mut trace.functions)?;
            return Ok(trace);
        }
        match &azure::files(path, azure::is_table)?[..] {
            [only] if only.is_file() => Self::read(only),
            _ => Err(ModelError::Invalid {
                place: path.display().to_string(),
                problem: "it has no file whose name begins with `invocations`; name one file"
                    .into(),
            }),
        }
    }

    pub fn is_counted(&self) -> bool {
        self.functions.iter().any(|it| matches!(it.calls, Calls::Counted(_)))
    }

    pub fn windows(&self, seconds: u32) -> u32 {
        let windows = self.seconds / f64::from(seconds);
        // A last call may come at the very end.
        if self.is_counted() { whole(windows.ceil()) } else { whole(windows) + 1 }
    }

    /// Busiest first.
    pub fn keep_busiest(&mut self, count: usize) {
        self.functions.sort_by_cached_key(|function| Reverse(function.total()));
        self.functions.truncate(count);
    }

    pub fn keep_minutes(&mut self, minutes: u32) {
        self.seconds = self.seconds.min(f64::from(minutes) * 60.0);
        for function in &mut self.functions {
            match &mut function.calls {
                Calls::Counted(counts) => counts.retain(|&(minute, _)| minute < minutes),
                Calls::Timed(times) => times.retain(|&(at, _)| at < f64::from(minutes) * 60.0),
            }
        }
        self.functions.retain(|function| function.total() > 0);
    }
}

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

fn timed(sheet: &Sheet) -> Result<Trace, ModelError> {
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
        return Err(
            sheet.invalid(1, format!("it spans over {MAX_DAYS} days; are its times in seconds? If not, put their unit in the heading, as in `time (ms)`"))
        );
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_traces_that_pass_span_a_bounded_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let seeds = [
            "HashOwner,HashApp,HashFunction,Trigger,1,2,3\no,a,f,http,0,4,1\no,a,g,timer,1,1,1\n",
            "app;func;end_timestamp;duration\r\na;f;10,5;0,25\r\n\r\na;g;70;1\r\n",
            "2024-05-31 12:00:00\n2024-05-31T12:00:01.5Z\n",
            "date;time;duration (ms)\n5/31/24;1:02:03 PM GMT+2;1.234,5\n6/1/24;01:00;2 s\n",
            "time\n[31/May/2024:12:00:00 +0000]\nFri May 31 12:00:01 UTC 2024\n",
            "45443.50001157\n4.54435E+04\n\"45,443.6\"\n",
        ];
        manx_mutate::bytes(&seeds, |bytes| {
            std::fs::write(&file, bytes).unwrap();
            let Ok(mut trace) = Trace::read(file.path()) else { return false };
            assert!((0.0..=MAX_DAYS * DAY_SECONDS).contains(&trace.seconds));
            trace.keep_busiest(1);
            trace.keep_minutes(2);
            true
        });
    }
}
