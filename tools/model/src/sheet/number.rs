//! Numbers as locales write them: `1,234.5`, `1.234,5`, `1 234,5`, `1'234.5` and `1,2345E+03`.

/// Between thousands, these can be nothing else.
const GROUPERS: [char; 7] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’', '_'];

/// A decimal mark.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Mark {
    Point,
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Number {
    /// It is finite.
    pub(super) value: f64,
    /// The power of ten of its last digit, apart from zeros that end a fraction.
    pub(super) last_digit: i32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Reading {
    None,
    One(Number),
    /// As in `1,234`, where `mark` may be a decimal mark or may be between thousands.
    Either {
        as_fraction: Number,
        as_thousands: Number,
        mark: Mark,
    },
}

/// Groups have three digits, or in India two before the last.
fn is_grouped(whole: &str, other_mark: char) -> bool {
    let is_digits = |group: &str| group.bytes().all(|it| it.is_ascii_digit());
    let Some(grouper) = whole.chars().find(|it| !it.is_ascii_digit()) else { return true };
    let groups = Vec::from_iter(whole.split(grouper));
    let [first, middle @ .., last] = &groups[..] else { return false };
    (grouper == other_mark || GROUPERS.contains(&grouper))
        && groups.iter().all(|group| is_digits(group))
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && [2, 3].iter().any(|&size| middle.iter().all(|group| group.len() == size))
        && (last.len() == 3)
        && (grouper == ',' || middle.iter().all(|group| group.len() == 3))
}

fn read_with(cell: &str, mark: Mark) -> Option<Number> {
    let (mark, other_mark) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let (sign, unsigned) = match cell.strip_prefix(['-', '−']) {
        Some(rest) => ("-", rest),
        None => ("", cell.strip_prefix('+').unwrap_or(cell)),
    };
    let (digits, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
    let exponent: i16 = exponent.parse().ok()?;
    let has_exponent = digits.len() < unsigned.len();
    if !is_grouped(whole, other_mark)
        || (has_exponent && whole.contains(other_mark))
        || !fraction.bytes().all(|it| it.is_ascii_digit())
    {
        return None;
    }
    let whole = whole.replace(|it: char| !it.is_ascii_digit(), "");
    let value: f64 = format!("{sign}{whole}.{fraction}e{exponent}").parse().ok()?;
    let shown = if has_exponent { fraction } else { fraction.trim_end_matches('0') };
    let last_digit = i32::from(exponent) - i32::from(i16::try_from(shown.len()).ok()?);
    value.is_finite().then_some(Number { value, last_digit })
}

pub(super) fn read(cell: &str) -> Reading {
    match (read_with(cell, Mark::Point), read_with(cell, Mark::Comma)) {
        (Some(point), Some(comma)) if point.value != comma.value => {
            if cell.contains('.') {
                Reading::Either { as_fraction: point, as_thousands: comma, mark: Mark::Point }
            } else {
                Reading::Either { as_fraction: comma, as_thousands: point, mark: Mark::Comma }
            }
        }
        (point, comma) => point.or(comma).map_or(Reading::None, Reading::One),
    }
}

/// The decimal mark without which this cell would not be a number.
pub(super) fn mark_shown_by(cell: &str) -> Option<Mark> {
    if !cell.contains(['.', ',']) {
        return None;
    }
    match (read_with(cell, Mark::Point), read_with(cell, Mark::Comma)) {
        (Some(_), None) => Some(Mark::Point),
        (None, Some(_)) => Some(Mark::Comma),
        _ => None,
    }
}
