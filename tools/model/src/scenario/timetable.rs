//! Recorded arrivals: a table's column of times.

use std::path::Path;

use crate::ModelError;
use crate::arrivals::TIMES;
use crate::sheet::{Row, Sheet, Times};

/// Headings that surely mean the arrivals, so that their column goes before the first.
const SURE: [&str; 8] =
    ["timestamp", "time", "arrival", "arrival time", "start time", "datetime", "ts", "at"];
const MAX_GAP_SECONDS: f64 = 86_400.0;

#[derive(Debug)]
pub(crate) struct Timetable {
    /// The seconds before each arrival. The first gets the mean, so that the list can repeat.
    pub(crate) gaps: Vec<f64>,
}

/// The first row, unless it is a time. A row that names a column of times may come after titles.
fn headings_of(sheet: &Sheet) -> Option<Row<'_>> {
    // A cell that starts with a digit or `#` is a time that has gone wrong, and is to be named.
    let is_heading = |row: &Row<'_>| {
        let cell = row.text(0);
        !Times::is_time(cell) && !cell.starts_with(|it: char| it.is_ascii_digit() || it == '#')
    };
    sheet.headings(&TIMES).or_else(|| sheet.rows().next()?.ok().filter(is_heading))
}

/// The column of times, and that of their dates if those are apart.
fn columns_of(headings: Option<&Row<'_>>, first: &Row<'_>) -> (usize, Option<usize>) {
    let cell = first.text(0);
    let named = |headings: &Row<'_>| {
        let is_time_first =
            TIMES.iter().chain(&SURE).any(|&name| headings.column(&[name]) == Some(0));
        let names: &[&str] = match (Times::is_time(cell), is_time_first) {
            (true, true) if !Times::is_date(cell) && headings.column(&["date"]) != Some(0) => {
                return Some((0, Times::date_column(headings, 0)));
            }
            (true, _) => &SURE,
            (false, _) => &TIMES,
        };
        headings.column(names).map(|column| (column, Times::date_column(headings, column)))
    };
    let is_split = Times::is_date(cell) && Times::is_time_of_day(first.text(1));
    headings.and_then(named).unwrap_or(if is_split { (1, Some(0)) } else { (0, None) })
}

fn times_in(sheet: &Sheet) -> Result<Vec<f64>, ModelError> {
    let headings = headings_of(sheet);
    let rows = || -> Box<dyn Iterator<Item = Result<Row<'_>, ModelError>>> {
        headings
            .as_ref()
            .map_or_else(|| Box::new(sheet.rows()) as _, |it| Box::new(it.below()) as _)
    };
    let Some(first) = rows().next().transpose()? else { return Ok(Vec::new()) };
    if headings.is_none()
        && rows().flatten().all(|row| row.may_be_one_cell())
        && rows().flatten().any(|row| row.width() > 1)
    {
        let problem = "its commas could be in numbers or between them; give its columns a heading";
        return Err(first.invalid(problem));
    }
    let (column, dates) = columns_of(headings.as_ref(), &first);
    let mut times = Times::new(headings.as_ref(), column, dates);
    rows().try_for_each(|row| times.add(&row?))?;
    Ok(times.finish()?.seconds)
}

impl Timetable {
    pub(super) fn load(path: &Path) -> Result<Self, ModelError> {
        let mut times = times_in(&Sheet::read(path)?)?;
        times.sort_unstable_by(f64::total_cmp);
        let mut gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let mean = gaps.iter().sum::<f64>() / gaps.len().max(1) as f64;
        if mean <= 0.0 || gaps.iter().any(|gap| !(..=MAX_GAP_SECONDS).contains(gap)) {
            let problem = "it needs two different times, and no gap of more than a day";
            return Err(ModelError::invalid(path.display(), problem));
        }
        gaps.insert(0, mean);
        Ok(Self { gaps })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_files_that_pass_have_usable_gaps() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let seeds =
            ["time;n\r\n0,5;1\r\n\r\n2;1\r\n", "\"2024-05-31 12:00:00\"\n2024-05-31T12:00:01.5Z\n"];
        manx_mutate::bytes(&seeds, |bytes| {
            std::fs::write(&file, bytes).unwrap();
            let found = Timetable::load(file.path());
            let mut gaps = found.iter().flat_map(|it| &it.gaps);
            assert!(gaps.all(|gap| (0.0..=MAX_GAP_SECONDS).contains(gap)));
            found.is_ok()
        });
    }
}
