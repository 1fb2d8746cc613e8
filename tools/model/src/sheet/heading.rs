//! What a column's heading says: its name, and perhaps a unit or the order of a date's parts.

use super::date::Order;

/// Of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unit {
    Nanosecond,
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
}

impl Unit {
    fn named(word: &str) -> Option<Self> {
        Some(match word {
            "ns" | "nsec" | "nano" | "nanos" | "nanoseconds" => Self::Nanosecond,
            "us" | "µs" | "μs" | "usec" | "micros" | "microseconds" => Self::Microsecond,
            "ms" | "msec" | "millis" | "milliseconds" => Self::Millisecond,
            "s" | "sec" | "secs" | "seconds" => Self::Second,
            "min" | "mins" | "minutes" => Self::Minute,
            "h" | "hours" => Self::Hour,
            "days" => Self::Day,
            _ => return None,
        })
    }

    /// It divides for the small units, so that 1500 ms is just what 1.5 s is.
    pub(super) fn to_seconds(self, count: f64) -> f64 {
        match self {
            Self::Nanosecond => count / 1e9,
            Self::Microsecond => count / 1e6,
            Self::Millisecond => count / 1e3,
            Self::Second => count,
            Self::Minute => count * 60.0,
            Self::Hour => count * 3600.0,
            Self::Day => count * 86_400.0,
        }
    }
}

/// In lower case. A capital after a small letter starts a word, as in `durationMs`.
fn words(cell: &str) -> Vec<String> {
    let (mut spaced, mut was_small) = (String::new(), false);
    for letter in cell.chars().take(200) {
        spaced.extend((was_small && letter.is_uppercase()).then_some(' '));
        spaced.extend(letter.to_lowercase());
        was_small = letter.is_lowercase();
    }
    let words = spaced.split(|it: char| !it.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(Into::into).collect()
}

/// A word that says how the column is written, and not what it is.
fn is_form(word: &str) -> bool {
    const FORMS: [&str; 12] =
        ["in", "utc", "gmt", "unix", "epoch", "iso", "dd", "mm", "yy", "yyyy", "hh", "ss"];
    FORMS.contains(&word) || Unit::named(word).is_some()
}

/// Headings match whatever their case, spaces, underscores and unit.
pub(super) fn is_named(cell: &str, name: &str) -> bool {
    let (words, name) = (words(cell), words(name).concat());
    let bare = String::from_iter(words.iter().map(String::as_str).filter(|word| !is_form(word)));
    let is_only_form = bare.is_empty() && words.contains(&name);
    words.concat() == name || bare == name || is_only_form
}

pub(super) fn has_word(cell: &str, word: &str) -> bool {
    words(cell).iter().any(|it| it == word)
}

pub(super) fn unit_in(cell: &str) -> Option<Unit> {
    words(cell).iter().find_map(|word| Unit::named(word))
}

/// As in `time (dd/mm/yyyy)`.
pub(super) fn order_in(cell: &str) -> Option<Order> {
    let words = words(cell);
    let place = |part: &str| words.iter().position(|word| word.starts_with(part));
    let (day, month) = (place("dd")?, place("mm")?);
    Some(match place("yy") {
        Some(year) if year < day.min(month) => Order::YearMonthDay,
        _ if day < month => Order::DayMonthYear,
        _ => Order::MonthDayYear,
    })
}
