//! Recorded arrivals: a text file whose first column is seconds, or dates with times.

use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::ModelError;

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_GAP_SECONDS: f64 = 86_400.0;

#[derive(Debug)]
pub(crate) struct Timetable {
    /// The seconds before each arrival. The first gets the mean, so that the list can repeat.
    pub(crate) gaps: Vec<f64>,
}

/// Where columns are not separated by commas, a comma is a decimal point.
fn first_column(row: &str, has_other_separator: bool) -> String {
    let cell = match row.trim_start().strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None if has_other_separator => row.split([';', '\t', '|']).next(),
        None => row.split(',').next(),
    };
    cell.unwrap_or_default().trim().replace(',', ".")
}

/// Whole seconds and the rest, which one float would round for a date.
fn time_in(cell: &str) -> Option<(i64, f64)> {
    if let Ok(seconds) = cell.split(' ').next()?.parse::<f64>() {
        return seconds.is_finite().then_some((0, seconds));
    }
    let time: Timestamp =
        cell.parse().or_else(|_| TimeZone::UTC.to_timestamp(cell.parse()?)).ok()?;
    Some((time.as_second(), f64::from(time.subsec_nanosecond()) / 1e9))
}

impl Timetable {
    pub(super) fn load(path: &Path) -> Result<Self, ModelError> {
        let text = crate::read_text(path, MAX_FILE_BYTES)?;
        let invalid = |place, problem| ModelError::Invalid {
            place: format!("{}{place}", path.display()),
            problem,
        };
        let is_blank = |row: &str| row.chars().all(|it| it.is_whitespace() || ",;|\"".contains(it));
        let is_remark = |row: &str| row.starts_with('#') || row.starts_with("sep=");
        let mut rows =
            text.lines().zip(1..).filter(|(row, _)| !is_blank(row) && !is_remark(row)).peekable();
        let first = rows.peek().map_or("", |(row, _)| *row);
        let is_lone_heading = !first.contains(',') && time_in(&first_column(first, true)).is_none();
        let has_other_separator = is_lone_heading || first.contains([';', '\t', '|']);
        let is_two_numbers =
            |(row, _): (&str, _)| row.trim().replacen(',', "", 1).parse::<u64>().is_ok();
        if first.contains(',') && rows.clone().all(is_two_numbers) {
            let problem =
                "its commas could be decimal points or separators; give its columns a heading";
            return Err(invalid(String::new(), problem.into()));
        }
        let time_of = |row: &str| time_in(&first_column(row, has_other_separator));
        rows.next_if(|(heading, _)| time_of(heading).is_none());
        let mut times = Vec::new();
        let mut origin = None;
        for (row, line) in rows {
            let problem = || format!("{row:.40?} does not start with seconds or a date");
            let (whole, rest) =
                time_of(row).ok_or_else(|| invalid(format!(", line {line}"), problem()))?;
            times.push((whole - *origin.get_or_insert(whole)) as f64 + rest);
        }
        times.sort_unstable_by(f64::total_cmp);
        let mut gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let mean = gaps.iter().sum::<f64>() / gaps.len().max(1) as f64;
        if mean <= 0.0 || gaps.iter().any(|&gap| gap > MAX_GAP_SECONDS) {
            let problem = "it needs two different times, and no gap of more than a day".into();
            return Err(invalid(String::new(), problem));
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
