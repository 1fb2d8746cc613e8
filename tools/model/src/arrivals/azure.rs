//! The Azure Functions trace of 2019: how often each function was invoked in each minute.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::trace::{Calls, Function, Trace};
use crate::ModelError;
use crate::sheet::{Row, Sheet, Unit};

const PREFIX: &str = "invocations";
/// The published files have a day each.
const DAILY_PREFIX: &str = "invocations_per_function";
pub(super) const FUNCTION: &str = "HashFunction";
pub(super) const APP: &str = "HashApp";
const BAD_HEADINGS: &str = "the headings must be HashFunction and numbered minutes";
const NO_CALLS: &str = "it has no invocations";
/// Minutes in which a function was called, over all functions.
const MAX_COUNTS: usize = 100_000_000;

/// By application and function.
type Functions = IndexMap<(String, String), Counts>;
/// A trigger, and minutes with their calls.
type Counts = (String, Vec<(u32, u32)>);

/// In order of their names.
pub(super) fn files(
    folder: &Path,
    fits: impl Fn(&str) -> bool,
) -> Result<Vec<PathBuf>, ModelError> {
    let entries = std::fs::read_dir(folder).map_err(ModelError::reading(folder))?.flatten();
    let named = entries.filter(|entry| fits(&entry.file_name().to_string_lossy().to_lowercase()));
    let mut paths = Vec::from_iter(named.map(|entry| entry.path()));
    paths.sort();
    Ok(paths)
}

pub(super) fn is_table(name: &str) -> bool {
    !name.starts_with(['.', '~']) && [".csv", ".tsv", ".txt"].iter().any(|it| name.ends_with(it))
}

/// Those whose names fit. Beside tables, the others are archives and editors' copies.
fn tables(folder: &Path, fits: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>, ModelError> {
    let tables = files(folder, |name| fits(name) && is_table(name))?;
    if tables.is_empty() { files(folder, fits) } else { Ok(tables) }
}

pub(super) fn days(folder: &Path) -> Result<Vec<PathBuf>, ModelError> {
    let daily = tables(folder, |name| name.starts_with(DAILY_PREFIX))?;
    if !daily.is_empty() {
        return Ok(daily);
    }
    let found = tables(folder, |name| name.starts_with(PREFIX))?;
    if found.len() > 1 {
        let problem = format!(
            "it has several files of invocations; keep one, or name days `{DAILY_PREFIX}.d01.csv` \
             and so on to join them"
        );
        return Err(ModelError::invalid(folder.display(), problem));
    }
    Ok(found)
}

/// A minute's heading is its number. Gives the first number, and the columns in order.
fn minute_columns(headings: &Row<'_>) -> Result<(u32, Vec<usize>), ModelError> {
    let numbered = |column| Some((headings.count(column).ok()?, column));
    let mut minutes = Vec::from_iter((0..headings.cells.len()).filter_map(numbered));
    minutes.sort_unstable();
    let Some(&(first, _)) = minutes.first() else {
        return Err(headings.invalid(BAD_HEADINGS));
    };
    match minutes.windows(2).find(|pair| pair[1].0 - pair[0].0 != 1) {
        None => Ok((first, minutes.into_iter().map(|(_, column)| column).collect())),
        Some(&[(one, _), (other, _)]) if one == other => {
            Err(headings.invalid(format!("minute {one} has two columns")))
        }
        Some(pair) => Err(headings.invalid(format!("the column {} is missing", pair[0].0 + 1))),
    }
}

/// Adds a file's minutes after the `before` that are known. Gives its first minute and its length.
fn add_day(sheet: &Sheet, before: u32, all: &mut Functions) -> Result<(u32, u32), ModelError> {
    let Some(headings) = sheet.headings(&[FUNCTION, APP]) else {
        let is_empty = sheet.rows().next().is_none();
        return Err(sheet.invalid(1, if is_empty { NO_CALLS } else { BAD_HEADINGS }));
    };
    let (function, (first, minutes)) = (headings.required(FUNCTION)?, minute_columns(&headings)?);
    let (app, trigger) = (headings.column(&[APP]), headings.column(&["Trigger"]));
    // A damaged heading must not lose the first or last minute in silence.
    let named = [app, trigger, Some(function), headings.column(&["HashOwner"])];
    let beside = minutes.iter().flat_map(|&column| [column.saturating_sub(1), column + 1]);
    let strays =
        Vec::from_iter(beside.filter(|it| !(minutes.contains(it) || named.contains(&Some(*it)))));
    let mut total: usize = all.values().map(|(_, counts)| counts.len()).sum();
    for row in headings.below() {
        let row = row?;
        if let Some(&stray) = strays.iter().find(|&&column| row.count(column).is_ok()) {
            return Err(headings.refuse(stray, "a minute's number"));
        }
        let text = |column: Option<usize>| column.map_or("", |it| row.text(it));
        let key = (text(app).to_owned(), row.name(function)?.to_owned());
        let is_sum = ["total", "totals", "grand total"].contains(&&*key.1.to_lowercase());
        if is_sum && key.0.is_empty() && text(trigger).is_empty() {
            return Err(row.invalid("a row of totals would count every call twice; remove it"));
        }
        let (_, counts) =
            all.entry(key).or_insert_with(|| (text(trigger).to_lowercase(), Vec::new()));
        for (minute, &column) in (before..).zip(&minutes) {
            if let count @ 1.. = row.count(column)? {
                counts.push((minute, count));
                total += 1;
            }
        }
        if total > MAX_COUNTS {
            return Err(
                row.invalid(format!("the trace has over {MAX_COUNTS} counts; use fewer days"))
            );
        }
    }
    Ok((first, minutes.len().try_into().unwrap_or(u32::MAX)))
}

/// Reads `column` from each file with `word` in its name. The first day that has a function gives
/// its value. A value for a whole application is shared among its functions.
fn join(
    folder: &Path,
    (word, column): (&str, &str),
    functions: &mut [Function],
    read: impl Fn(&Row<'_>, usize, Option<Unit>) -> Result<f64, ModelError>,
    set: impl Fn(&mut Function, f64),
) -> Result<(), ModelError> {
    for path in tables(folder, |name| name.contains(word))?.iter().rev() {
        let sheet = Sheet::read(path)?;
        let missing = || sheet.invalid(1, format!("the column {FUNCTION} or {APP} is missing"));
        let headings = sheet.headings(&[FUNCTION, APP]).ok_or_else(missing)?;
        let (value, by_function) = (headings.required(column)?, headings.column(&[FUNCTION]));
        let (key, unit) =
            (by_function.map_or_else(|| headings.required(APP), Ok)?, headings.unit(value));
        let mut values = HashMap::new();
        for row in headings.below() {
            let row = row?;
            values.insert(row.name(key)?.to_owned(), read(&row, value, unit)?);
        }
        let mut sharers = HashMap::<String, f64>::new();
        let key =
            |it: &Function| if by_function.is_some() { it.name.clone() } else { it.app.clone() };
        functions.iter().for_each(|it| *sharers.entry(key(it)).or_default() += 1.0);
        for function in &mut *functions {
            let key = key(function);
            let sharers = if by_function.is_some() { 1.0 } else { sharers[&key] };
            values.get(&key).into_iter().for_each(|value| set(function, value / sharers));
        }
    }
    Ok(())
}

/// `sheets` are days, in order.
pub(super) fn counted(
    sheets: impl IntoIterator<Item = Result<Sheet, ModelError>>,
) -> Result<Trace, ModelError> {
    let (mut all, mut minutes, mut start) = (Functions::new(), 0_u32, None);
    for sheet in sheets {
        let sheet = sheet?;
        let (first, length) = add_day(&sheet, minutes, &mut all)?;
        (minutes, start) = (minutes.saturating_add(length), start.or(Some(first)));
        if all.values().all(|(_, counts)| counts.is_empty()) {
            return Err(sheet.invalid(1, NO_CALLS));
        }
    }
    let function = |((app, name), (trigger, mut counts)): (_, Counts)| {
        // A function with two triggers has two rows.
        counts.sort_unstable();
        counts.dedup_by(|later, earlier| {
            let is_same = later.0 == earlier.0;
            earlier.1 = earlier.1.saturating_add(if is_same { later.1 } else { 0 });
            is_same
        });
        Function { trigger, ..Function::new(app, name, Calls::Counted(counts)) }
    };
    Ok(Trace {
        functions: all.into_iter().map(function).collect(),
        start_seconds: u64::from(start.unwrap_or(0).saturating_sub(1)) * 60,
        seconds: f64::from(minutes) * 60.0,
    })
}

pub(super) fn add_sizes(folder: &Path, functions: &mut [Function]) -> Result<(), ModelError> {
    const MEMORY: &str = "AverageAllocatedMb";
    let mib = |row: &Row<'_>, column, _| row.number(column, MEMORY);
    join(folder, ("memory", MEMORY), functions, mib, |it, mib| it.mib = Some(mib))?;
    // The published durations have a few that are below zero.
    let seconds = |row: &Row<'_>, column, unit: Option<Unit>| {
        Ok(row.duration(column, unit.unwrap_or(Unit::Millisecond))?.max(0.0))
    };
    join(folder, ("duration", "Average"), functions, seconds, |it, seconds| it.seconds = seconds)
}

/// The minutes of the `count` busiest functions, busiest first. A folder stands for its first day.
pub(crate) fn busiest(path: &Path, count: usize) -> Result<Vec<Vec<u32>>, ModelError> {
    let day = if path.is_dir() { days(path)?.into_iter().next() } else { Some(path.into()) };
    let problem = format!("it has no file whose name begins with `{PREFIX}`");
    let day = day.ok_or_else(|| ModelError::invalid(path.display(), problem))?;
    let mut trace = counted([Sheet::read(&day)])?;
    trace.keep_busiest(count);
    let dense = |function: &Function| {
        let mut minutes = vec![0; trace.windows(60) as usize];
        function.by_window(60).for_each(|(minute, count)| minutes[minute as usize] = count);
        minutes
    };
    Ok(trace.functions.iter().map(dense).collect())
}
