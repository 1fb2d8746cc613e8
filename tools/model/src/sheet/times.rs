//! A column of times. What `45443.5` or `01/02/2024` means shows only in the column as a whole.

use std::ops::Range;

use super::Row;
use super::date::{self, ORDERS, Order, Written};
use super::heading::{self, Unit};
use super::number::{self, Number, Reading};
use crate::ModelError;

pub(crate) const DAY_SECONDS: f64 = 86_400.0;
/// From 1990 to 2100, in seconds since 1970.
const EPOCH_SECONDS: Range<f64> = 631_152_000.0..4_102_444_800.0;
/// From 2000 to 2050, in a spreadsheet's days since 1899.
const DATE_SERIALS: Range<f64> = 36_526.0..54_789.0;
const SERIAL_OF_1970: f64 = 25_569.0;
const WANTED: &str = "a time, in seconds or as in 2024-05-31 12:00:00";

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Number,
    /// A number that could be a date without its punctuation.
    Compact,
    Date,
    TimeOfDay,
    /// With its own unit, as in `250 ms`.
    Duration,
}

pub(crate) struct Times<'a> {
    column: usize,
    /// The column that has the dates, if this one may have only times of day.
    date_column: Option<usize>,
    /// That column differs between rows.
    has_several_dates: bool,
    unit: Option<Unit>,
    order: Option<Order>,
    /// The first row, which an error about the whole column names, and its form.
    first: Option<(Row<'a>, Form)>,
    zone: String,
    numbers: Vec<f64>,
    /// The least `last_digit` of those.
    last_digit: i32,
    /// For each of `ORDERS` that has suited every row: midnights, and the seconds after them.
    dates: [Option<Vec<(i64, f64)>>; 3],
}

/// Times as seconds after `origin`, which keeps digits that one float would round away.
pub(crate) struct Timeline {
    /// Since 1970, if the times are dates.
    pub(crate) origin: f64,
    pub(crate) seconds: Vec<f64>,
}

fn span(values: &[f64]) -> Range<f64> {
    let each = || values.iter().copied();
    each().reduce(f64::min).unwrap_or(0.0)..each().reduce(f64::max).unwrap_or(0.0)
}

impl Timeline {
    fn of_dates(dates: &[(i64, f64)]) -> Self {
        let origin = dates.first().map_or(0, |&(midnight, _)| midnight);
        let seconds = dates.iter().map(|&(midnight, rest)| (midnight - origin) as f64 + rest);
        Self { origin: origin as f64, seconds: seconds.collect() }
    }

    fn days(&self) -> f64 {
        let span = span(&self.seconds);
        (span.end - span.start) / DAY_SECONDS
    }
}

impl<'a> Times<'a> {
    pub(crate) fn new(
        headings: Option<&Row<'_>>,
        column: usize,
        date_column: Option<usize>,
    ) -> Self {
        let order = |column| heading::order_in(headings?.text(column));
        Self {
            column,
            date_column,
            has_several_dates: false,
            unit: headings.and_then(|it| it.unit(column)),
            order: date_column.and_then(order).or(order(column)),
            first: None,
            zone: String::new(),
            numbers: Vec::new(),
            last_digit: i32::MAX,
            dates: ORDERS.map(|_| Some(Vec::new())),
        }
    }

    /// The column that has the dates for the times in `column`, by its heading or its first cell.
    pub(crate) fn date_column(headings: &Row<'a>, column: usize) -> Option<usize> {
        let others = || (0..headings.width()).filter(|&it| it != column);
        let named = |name| others().find(|&it| heading::is_named(headings.text(it), name));
        let worded = || others().find(|&it| heading::has_word(headings.text(it), "date"));
        let shown = || {
            let first = headings.below().next()?.ok()?;
            others().find(|&it| {
                Self::is_time_of_day(first.text(column)) && Self::is_date(first.text(it))
            })
        };
        ["date", "start date"]
            .into_iter()
            .find_map(named)
            .or_else(worded)
            .or_else(shown)
            .or_else(|| named("day"))
    }

    /// Whether a cell is a time in any form, and so is not a heading.
    pub(crate) fn is_time(cell: &str) -> bool {
        number::read(cell) != Reading::None
            || date::read(cell).is_some()
            || date::duration(cell).is_some()
    }

    /// With no time of day.
    pub(crate) fn is_date(cell: &str) -> bool {
        date::read(cell).is_some_and(|it| it.seconds.is_none())
    }

    pub(crate) fn is_time_of_day(cell: &str) -> bool {
        date::read(&format!("2000-01-01 {cell}")).is_some_and(|_| cell.contains(':'))
    }

    pub(crate) fn add(&mut self, row: &Row<'a>) -> Result<(), ModelError> {
        let cell = row.text(self.column);
        let form = if let Some(number) = row.any_number(self.column, false)? {
            self.add_number(row, number)?
        } else if let Some(written) = self.written(row)? {
            self.add_date(row, written)?
        } else if let Some(seconds) = date::duration(cell) {
            self.add_date(row, Written { seconds: Some(seconds), ..Written::default() })?;
            Form::Duration
        } else if cell.matches(':').count() == 1 && !cell.contains(['/', '-', ' ']) {
            let reason = ", which could be hours and minutes or minutes and seconds; save it as in \
                          2024-05-31 12:00:00.000";
            return Err(row.explain(self.column, reason));
        } else {
            return Err(row.refuse(self.column, WANTED));
        };
        let (first, usual) = self.first.get_or_insert_with(|| (row.clone(), form));
        self.has_several_dates |= self.date_column.is_some_and(|it| row.text(it) != first.text(it));
        match (*usual, form) {
            (Form::Number | Form::Compact, Form::Number) => *usual = Form::Number,
            (Form::Number, Form::Compact) => {}
            _ if *usual == form => {}
            _ => {
                let reason = format!(
                    ", where an earlier row has {:?}; write them alike",
                    first.text(self.column)
                );
                return Err(row.explain(self.column, reason));
            }
        }
        Ok(())
    }

    fn written(&self, row: &Row<'_>) -> Result<Option<Written>, ModelError> {
        let cell = row.text(self.column);
        match self.date_column.filter(|_| Self::is_time_of_day(cell)) {
            Some(dates) => date::read(&format!("{} {cell}", row.text(dates)))
                .filter(|it| it.midnights.is_some())
                .map(Some)
                .ok_or_else(|| row.refuse(dates, "a date")),
            None => Ok(date::read(cell)),
        }
    }

    fn add_number(&mut self, row: &Row<'_>, number: Number) -> Result<Form, ModelError> {
        self.numbers.push(number.value);
        self.last_digit = self.last_digit.min(number.last_digit);
        match date::read_compact(row.text(self.column)).filter(|_| self.unit.is_none()) {
            Some(written) => self.add_date(row, written).map(|_| Form::Compact),
            None => Ok(Form::Number),
        }
    }

    fn add_date(&mut self, row: &Row<'_>, written: Written) -> Result<Form, ModelError> {
        if self.first.is_none() {
            self.zone.clone_from(&written.zone);
        }
        if written.zone != self.zone {
            let reason =
                ", in another zone than the first row; write zones as offsets, like +02:00";
            return Err(row.explain(self.column, reason));
        }
        let midnights = written.midnights.unwrap_or([Some(0); 3]);
        for ((dates, midnight), order) in self.dates.iter_mut().zip(midnights).zip(ORDERS) {
            match (&mut *dates, midnight.filter(|_| self.order.is_none_or(|it| it == order))) {
                (Some(dates), Some(at)) => dates.push((at, written.seconds.unwrap_or(0.0))),
                _ => *dates = None,
            }
        }
        if self.dates.iter().all(Option::is_none) {
            let reason = ", whose day and month are not in the order of the rows or heading above";
            return Err(row.explain(self.date_column.unwrap_or(self.column), reason));
        }
        Ok(if written.midnights.is_some() { Form::Date } else { Form::TimeOfDay })
    }

    /// In the order in which they were added.
    pub(crate) fn finish(mut self) -> Result<Timeline, ModelError> {
        let column = self.column;
        let Some((first, form)) = self.first.take() else {
            return Ok(Timeline::of_dates(&[]));
        };
        // Beside a date, 120000 or 0.5 could be noon, or count from midnight or from the start.
        let has_unit = self.unit.is_some() || form == Form::Duration;
        let dates = self
            .date_column
            .filter(|&it| self.has_several_dates || !(has_unit || first.text(it).is_empty()));
        let timeline = if form == Form::Number { self.of_numbers() } else { self.of_dates(form) };
        let timeline = timeline.map_err(|reason| first.explain(column, reason))?;
        let is_dated =
            matches!(form, Form::Date | Form::Compact) || EPOCH_SECONDS.contains(&timeline.origin);
        if let Some(dates) = dates.filter(|_| !is_dated) {
            let reason = format!(
                ", which is not clearly a time of day for the date in column {}; write it as in \
                 12:00:00, or remove that column if the times count from the start",
                dates + 1
            );
            return Err(first.explain(column, reason));
        }
        Ok(timeline)
    }

    fn of_dates(self, form: Form) -> Result<Timeline, &'static str> {
        let readings = self.dates.iter().flatten().map(|dates| Timeline::of_dates(dates));
        let mut readings = Vec::from_iter(readings);
        // Days that are read as years make a trace longer than any that is accepted.
        readings.sort_by_key(|it| it.days() > 360.0);
        let mut readings = readings.into_iter();
        let chosen = readings.next().ok_or(", which is not a date")?;
        if readings.any(|other| other.days() <= 360.0 && other.seconds != chosen.seconds) {
            return Err(
                ", and no row shows whether the day or the month is first; put (dd/mm/yyyy) \
                        or (mm/dd/yyyy) in the heading, as in `time (dd/mm/yyyy)`",
            );
        }
        let is_leap = |pair: &[f64]| (pair[0] - pair[1]).abs() > DAY_SECONDS / 2.0;
        if form == Form::TimeOfDay && chosen.seconds.windows(2).any(is_leap) {
            return Err(", with no date, and the rows seem to pass midnight; add their dates");
        }
        Ok(chosen)
    }

    /// Dates from a spreadsheet fall on whole seconds or milliseconds, as far as their digits go.
    /// With few digits, or few rows, plain seconds could do that by chance.
    fn shows_serials(&self) -> bool {
        let last_place = 10_f64.powi(self.last_digit.max(-10));
        [DAY_SECONDS, DAY_SECONDS * 1e3].iter().any(|ticks_a_day| {
            let tolerance = ticks_a_day * last_place;
            let ticks = || self.numbers.iter().map(|serial| serial.fract() * ticks_a_day);
            self.numbers.len() >= 3
                && tolerance < 0.01
                && ticks().all(|it| (it - it.round()).abs() <= tolerance)
        })
    }

    fn guess_unit(&self) -> Result<Unit, &'static str> {
        let Range { start, end } = span(&self.numbers);
        if DATE_SERIALS.contains(&start) && DATE_SERIALS.contains(&end) && end - start < 1000.0 {
            return self.shows_serials().then_some(Unit::Day).ok_or(
                ", which could be seconds or a spreadsheet's date in days; head the column \
                 `time (seconds)` or `time (days)`",
            );
        }
        let since_1970 = |unit: &Unit| EPOCH_SECONDS.contains(&unit.to_seconds(start));
        let small = [Unit::Millisecond, Unit::Microsecond, Unit::Nanosecond];
        let seconds = (start < EPOCH_SECONDS.end).then_some(Unit::Second);
        seconds.or(small.into_iter().find(since_1970)).ok_or(
            ", which is not a time since 1970 in any unit; put its unit in the heading, as in \
             `time (ns)`",
        )
    }

    fn of_numbers(self) -> Result<Timeline, &'static str> {
        let unit = self.unit.map_or_else(|| self.guess_unit(), Ok)?;
        let first = self.numbers.first().copied().unwrap_or(0.0);
        let is_serial = unit == Unit::Day && DATE_SERIALS.contains(&first);
        let origin = unit.to_seconds(if is_serial { first - SERIAL_OF_1970 } else { first });
        let last_place = unit.to_seconds(10_f64.powi(self.last_digit));
        if !is_serial && EPOCH_SECONDS.contains(&origin) && self.last_digit > 0 && last_place > 1.0
        {
            return Err(", which has lost its last digits; save the column as plain numbers");
        }
        // A date serial has under a microsecond's precision, and a spreadsheet keeps milliseconds.
        let rounded =
            |seconds: f64| if is_serial { (seconds * 1e3).round() / 1e3 } else { seconds };
        let seconds = self.numbers.iter().map(|&it| rounded(unit.to_seconds(it - first)));
        Ok(Timeline { origin: rounded(origin), seconds: seconds.collect() })
    }
}
