//! Dates, times of day and durations, as locales, logs and spreadsheets write them.
//!
//! Parsing libraries settle `01/02/2024` by a preference. This gives every reading, so that the
//! rest of the column can settle it.

use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// Words in a date that say nothing.
const FILLERS: [&str; 9] = ["t", "at", "st", "nd", "rd", "th", "年", "月", "日"];

/// Of a date's parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Order {
    DayMonthYear,
    MonthDayYear,
    YearMonthDay,
}

pub(super) const ORDERS: [Order; 3] =
    [Order::DayMonthYear, Order::MonthDayYear, Order::YearMonthDay];

#[derive(Debug, Default)]
pub(super) struct Written {
    /// Its midnight, in seconds since 1970, for each of [`ORDERS`] that makes a date of it.
    /// There is none of these for a time alone.
    pub(super) midnights: Option<[Option<i64>; 3]>,
    /// From that midnight, in UTC. There is none for a date alone.
    pub(super) seconds: Option<f64>,
    /// A zone's abbreviation, such as CST, which does not tell its offset. Empty for UTC.
    pub(super) zone: String,
}

fn take_digits<'a>(text: &mut &'a str) -> &'a str {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    *text = rest;
    digits
}

fn take<'a>(text: &mut &str, prefixes: &[&'a str]) -> Option<&'a str> {
    let prefix = prefixes.iter().find(|&prefix| text.starts_with(prefix))?;
    *text = &text[prefix.len()..];
    Some(prefix)
}

fn take_sixtieths(text: &mut &str) -> Option<f64> {
    Some(take_digits(text)).filter(|it| it.len() == 2)?.parse().ok().filter(|&it| it <= 60.0)
}

/// `H:MM[:SS[.F]] [AM|PM]`, in seconds. Without a date, `12:30` could be minutes and seconds.
fn take_clock(text: &mut &str, has_date: bool) -> Option<f64> {
    let mut hours: f64 = take_digits(text).parse().ok()?;
    take(text, &[":"])?;
    let minutes = take_sixtieths(text)?;
    let has_seconds = take(text, &[":"]).is_some();
    let mut seconds = if has_seconds { take_sixtieths(text)? } else { 0.0 };
    if has_seconds && take(text, &[".", ",", ":"]).is_some() {
        seconds += format!("0.{}", take_digits(text)).parse::<f64>().ok()?;
    }
    *text = text.trim_start();
    let half = take(text, &["am", "a.m.", "pm", "p.m."]);
    if let Some(half) = half {
        let is_on_dial = (1.0..=12.0).contains(&hours);
        hours =
            is_on_dial.then_some(hours % 12.0 + if half.starts_with('p') { 12.0 } else { 0.0 })?;
    }
    let is_clear = if has_date { hours <= 24.0 } else { has_seconds || half.is_some() };
    is_clear.then_some((hours * 60.0 + minutes) * 60.0 + seconds)
}

/// An abbreviation, an offset, or both, as in `GMT+0200`. An offset is in seconds.
fn take_zone(text: &mut &str) -> Option<(String, f64)> {
    *text = text.trim_start();
    let (name, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_alphabetic).count());
    *text = rest.trim_start();
    let Some(sign) = take(text, &["+", "-", "−"]) else {
        let name = if ["z", "utc", "gmt"].contains(&name) { "" } else { name };
        return (name.is_empty() || (3..=5).contains(&name.len()))
            .then(|| (name.to_uppercase(), 0.0));
    };
    let digits = take_digits(text);
    let (hours, minutes) = match take(text, &[":"]) {
        Some(_) => (digits, take_digits(text)),
        None if digits.len() == 4 => digits.split_at(2),
        None => (digits, "0"),
    };
    let (hours, minutes): (f64, f64) = (hours.parse().ok()?, minutes.parse().ok()?);
    // Go and JavaScript then name the zone too.
    *text = text.trim_start_matches(|it: char| it.is_alphabetic() || " ()".contains(it));
    let offset = (hours * 60.0 + minutes) * if sign == "+" { 60.0 } else { -60.0 };
    (hours <= 14.0 && minutes < 60.0).then_some((String::new(), offset))
}

fn midnight(year: &str, month: &str, day: &str) -> Option<i64> {
    let year = match (year.len(), year.parse::<i16>().ok()?) {
        (4, year) => year,
        (2, year) => year + if year < 70 { 2000 } else { 1900 },
        _ => return None,
    };
    let date = Date::new(year, month.parse().ok()?, day.parse().ok().filter(|_| day.len() <= 2)?);
    Some(Offset::UTC.to_timestamp(date.ok()?.into()).ok()?.as_second())
}

fn midnights(date: &str) -> Option<[Option<i64>; 3]> {
    let place_in = |names: &[&str], word: &str| {
        names.iter().position(|name| word.len() >= 3 && name.starts_with(word))
    };
    let runs = |is_part: fn(char) -> bool| {
        date.split(move |it| !is_part(it)).filter(|run| !run.is_empty())
    };
    let says_something =
        |word: &&str| !FILLERS.contains(word) && place_in(&WEEKDAYS, word).is_none();
    let words = Vec::from_iter(runs(char::is_alphabetic).filter(says_something));
    let found = match (&words[..], &Vec::from_iter(runs(|it| it.is_ascii_digit()))[..]) {
        ([], [year, month, day]) if year.len() == 4 => [midnight(year, month, day); 3],
        // No locale has the month first between points.
        ([], [day, month, year]) if date.contains('.') => [midnight(year, month, day); 3],
        ([], [first, second, third]) => [
            midnight(third, second, first),
            midnight(third, first, second),
            midnight(first, second, third),
        ],
        ([month], [first, second]) => {
            let month = (place_in(&MONTHS, month)? + 1).to_string();
            let (year, day) = if first.len() == 4 { (first, second) } else { (second, first) };
            [midnight(year, &month, day); 3]
        }
        _ => return None,
    };
    found.iter().any(Option::is_some).then_some(found)
}

/// Where the hour starts. In `31/May/2024:12:00:00`, the first colon is the date's.
fn clock_start(cell: &str) -> Option<usize> {
    cell.match_indices(':').find_map(|(colon, _)| {
        let start = cell[..colon].trim_end_matches(|it: char| it.is_ascii_digit()).len();
        (colon - start < 4 || start == 0).then_some(start)
    })
}

/// The forms of ISO 8601 that have a time, of which one with no zone is taken as UTC.
fn read_iso(cell: &str) -> Option<Written> {
    let civil = || Offset::UTC.to_timestamp(cell.parse::<DateTime>().ok()?).ok();
    let time = cell.parse::<Timestamp>().ok().or_else(civil).filter(|_| cell.len() > 10)?;
    let seconds = Some(f64::from(time.subsec_nanosecond()) / 1e9);
    Some(Written { midnights: Some([Some(time.as_second()); 3]), seconds, zone: String::new() })
}

/// `20240531120000`, perhaps without its seconds or its time.
pub(super) fn read_compact(cell: &str) -> Option<Written> {
    let (date, time) = cell.split_at_checked(8)?;
    let is_compact =
        [0, 4, 6].contains(&time.len()) && (date.starts_with("20") || date.starts_with("19"));
    read_iso(&format!("{date}T{time:0<6}")).filter(|_| is_compact)
}

pub(super) fn read(cell: &str) -> Option<Written> {
    if let Some(written) = read_iso(cell) {
        return Some(written);
    }
    let cell = cell.trim_matches(['[', ']']).to_lowercase();
    let Some(start) = clock_start(&cell) else {
        return Some(Written { midnights: Some(midnights(&cell)?), ..Written::default() });
    };
    let (date, mut rest) = cell.split_at(start);
    let clock = take_clock(&mut rest, !date.is_empty())?;
    let (zone, offset) = take_zone(&mut rest)?;
    // What is left is a year, as `date` prints it, or the whole date.
    let date = format!("{date} {rest}");
    let midnights = if date.trim().is_empty() { None } else { Some(midnights(&date)?) };
    Some(Written { midnights, seconds: Some(clock - offset), zone })
}

/// In seconds: `250 ms`, `1m30s`, `0:00:01.5` or `PT1.5S`.
pub(super) fn duration(cell: &str) -> Option<f64> {
    let mut rest = cell;
    let clock = take_clock(&mut rest, false).filter(|_| rest.is_empty());
    // Before just three digits, a comma may be between thousands.
    let digits_after = |(_, mut rest): (&str, &str)| take_digits(&mut rest).len();
    let is_clear = cell.split_once(',').map(digits_after) != Some(3);
    let spelled = || cell.parse::<SignedDuration>().ok().filter(|_| is_clear);
    clock.or_else(|| Some(spelled()?.as_secs_f64()))
}
