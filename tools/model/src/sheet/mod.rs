//! A table of text, as people and spreadsheets save one.

mod date;
mod heading;
mod number;
mod separator;
mod times;

use std::cell::OnceCell;
use std::path::Path;

pub(crate) use self::heading::Unit;
use self::number::{Mark, Number};
pub(crate) use self::times::{DAY_SECONDS, Times};
use crate::ModelError;

/// A day of the Azure trace is 140 MB, and its fortnight of 2021 is 300 MB.
const MAX_BYTES: u64 = 512 << 20;
/// Titles and notes may come before the headings.
const MAX_PREAMBLE_ROWS: usize = 10;

pub(crate) struct Sheet {
    name: String,
    text: String,
    separator: u8,
    /// The decimal marks that its unambiguous numbers have. Found when one like `1,234` needs them.
    marks: OnceCell<Vec<Mark>>,
}

#[derive(Clone)]
pub(crate) struct Row<'a> {
    sheet: &'a Sheet,
    pub(crate) cells: csv::StringRecord,
}

/// `#DIV/0!`, `#N/A` and their translations, or the `####` of a column that was too narrow.
fn is_error_value(cell: &str) -> bool {
    let Some(rest) = cell.strip_prefix('#') else { return false };
    let is_code = rest.contains(char::is_uppercase)
        && !rest.contains(|it: char| it.is_lowercase() || it.is_whitespace());
    is_code || (rest.len() > 1 && rest.bytes().all(|it| it == b'#'))
}

impl Sheet {
    pub(crate) fn read(path: &Path) -> Result<Self, ModelError> {
        let text = crate::read_text(path, MAX_BYTES)?;
        if text.contains('\0') {
            let problem = "it is not text; unpack it, or save it as CSV in UTF-8";
            return Err(ModelError::invalid(path.display(), problem));
        }
        let (text, separator) = separator::find(text);
        Ok(Self { name: path.display().to_string(), text, separator, marks: OnceCell::new() })
    }

    pub(crate) fn invalid(&self, line: u64, problem: impl Into<String>) -> ModelError {
        ModelError::invalid(format!("{}, line {line}", self.name), problem)
    }

    /// With comments, and without blank rows.
    fn all_rows(&self) -> impl Iterator<Item = Result<Row<'_>, ModelError>> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let mut records = builder.from_reader(self.text.as_bytes()).into_records();
        let next = move || {
            let row = match records.next()? {
                Ok(cells) => Row { sheet: self, cells },
                Err(error) => {
                    let line = error.position().map_or(1, |it| it.line());
                    return Some(Err(self.invalid(line, error.to_string())));
                }
            };
            let is_open = row.has_open_quote(records.reader().position());
            Some(if is_open { Err(row.invalid("a quote is not closed")) } else { Ok(row) })
        };
        std::iter::from_fn(next).filter(|row| !row.as_ref().is_ok_and(|it| it.width() == 0))
    }

    /// Leaves out those that are blank, and comments.
    pub(crate) fn rows(&self) -> impl Iterator<Item = Result<Row<'_>, ModelError>> {
        self.all_rows().filter(|row| !row.as_ref().is_ok_and(Row::is_comment))
    }

    /// The first row that has one of these headings. Some programs write it as a comment.
    pub(crate) fn headings(&self, names: &[&str]) -> Option<Row<'_>> {
        let fits = |row: &Row<'_>| row.column(names).is_some();
        let opening = self.all_rows().take(2 * MAX_PREAMBLE_ROWS).flatten().filter(fits);
        // A title may be one of the names too.
        opening.min_by_key(|row| (row.is_comment(), row.width() == 1))
    }

    fn marks(&self) -> &[Mark] {
        self.marks.get_or_init(|| {
            let mut marks = Vec::new();
            for row in self.rows().flatten() {
                marks.extend(row.cells.iter().filter_map(number::mark_shown_by));
                marks.sort_unstable();
                marks.dedup();
            }
            marks
        })
    }
}

impl<'a> Row<'a> {
    /// The rows under these headings.
    pub(crate) fn below(&self) -> impl Iterator<Item = Result<Row<'a>, ModelError>> + use<'a> {
        let headings = self.clone();
        let start = self.cells.position().map(csv::Position::byte);
        let is_above = move |row: &Row<'_>| row.cells.position().map(csv::Position::byte) <= start;
        let rows = self.sheet.rows().skip_while(move |row| row.as_ref().is_ok_and(is_above));
        rows.filter_map(move |row| match row {
            // Files that have been joined repeat their headings.
            Ok(row) if row.cells == headings.cells => None,
            Ok(row) if row.width() > headings.cells.len() => Some(Err(row.invalid(
                "it has more cells than there are headings; put quotes around a cell that has \
                 the separator in it",
            ))),
            row => Some(row),
        })
    }

    /// Up to its last cell that is not empty.
    pub(crate) fn width(&self) -> usize {
        self.cells.len() - self.cells.iter().rev().take_while(|cell| cell.is_empty()).count()
    }

    /// Whether its cells may be the parts of one cell, such as `0,5`, `1,234.5` or `12:00:00,250`.
    pub(crate) fn may_be_one_cell(&self) -> bool {
        let joined =
            Vec::from_iter(self.cells.iter()).join(&char::from(self.sheet.separator).to_string());
        let has_milliseconds = self.text(1).len() == 3 && date::read(&joined).is_some();
        has_milliseconds || number::read(&joined) != number::Reading::None
    }

    /// A row of data may start with `#` too, in a name or an error value.
    fn is_comment(&self) -> bool {
        let first = self.text(0);
        let is_remark = first.starts_with("# ") || (first.starts_with('#') && self.width() == 1);
        (is_remark && !is_error_value(first)) || first.starts_with("sep=")
    }

    /// Such a quote would take in all of the rows after it.
    fn has_open_quote(&self, end: &csv::Position) -> bool {
        let written = || {
            let [start, end] = [self.cells.position()?, end].map(|it| usize::try_from(it.byte()));
            self.sheet.text.get(start.ok()?..end.ok()?)
        };
        self.cells.as_slice().contains('\n')
            && written().is_some_and(|text| text.matches('"').count() % 2 == 1)
    }

    pub(crate) fn invalid(&self, problem: impl Into<String>) -> ModelError {
        // The reader gives the place where the blank lines before a row began.
        let Some(at) = self.cells.position() else { return self.sheet.invalid(1, problem) };
        let rest = usize::try_from(at.byte()).ok().and_then(|start| self.sheet.text.get(start..));
        let skipped = rest.unwrap_or_default().lines().take_while(|it| it.is_empty()).count();
        self.sheet.invalid(at.line() + skipped as u64, problem)
    }

    /// Of a row of headings. Earlier names are preferred.
    pub(crate) fn column(&self, names: &[&str]) -> Option<usize> {
        let named = |name: &&str| self.cells.iter().position(|cell| heading::is_named(cell, name));
        names.iter().find_map(named)
    }

    pub(crate) fn required(&self, name: &str) -> Result<usize, ModelError> {
        self.column(&[name]).ok_or_else(|| self.invalid(format!("the column {name} is missing")))
    }

    /// Of a row of headings, as in `duration_ms`.
    pub(crate) fn unit(&self, column: usize) -> Option<Unit> {
        heading::unit_in(self.text(column))
    }

    /// Without the `="…"` or `'` that keeps a spreadsheet from changing it.
    pub(crate) fn text(&self, column: usize) -> &str {
        let cell = self.cells.get(column).unwrap_or_default();
        let formula = cell.strip_prefix("=\"").and_then(|rest| rest.strip_suffix('"'));
        formula.unwrap_or(cell).trim_matches(['\'', '"'])
    }

    /// `reason` follows the cell's text.
    fn explain(&self, column: usize, reason: impl std::fmt::Display) -> ModelError {
        let cell = String::from_iter(self.text(column).chars().take(40));
        self.invalid(format!("column {} has {cell:?}{reason}", column + 1))
    }

    pub(crate) fn refuse(&self, column: usize, wanted: &str) -> ModelError {
        let cause = match self.text(column) {
            cell if cell.starts_with("###") => {
                "; widen the column in the spreadsheet, and save it again"
            }
            cell if is_error_value(cell) => "; that is a spreadsheet's error value",
            _ => "",
        };
        self.explain(column, format_args!(" for {wanted}{cause}"))
    }

    pub(crate) fn name(&self, column: usize) -> Result<&str, ModelError> {
        Some(self.text(column))
            .filter(|it| !it.is_empty() && !is_error_value(it))
            .ok_or_else(|| self.refuse(column, "a name"))
    }

    /// `None` if the cell is not written as a number. `is_count` says that it can have no fraction.
    fn any_number(&self, column: usize, is_count: bool) -> Result<Option<Number>, ModelError> {
        let (as_fraction, as_thousands, mark) = match number::read(self.text(column)) {
            number::Reading::Either { as_fraction, as_thousands, mark } => {
                (as_fraction, as_thousands, mark)
            }
            number::Reading::One(number) => return Ok(Some(number)),
            number::Reading::None => return Ok(None),
        };
        // Spreadsheets put semicolons between cells just where the decimal mark is a comma.
        let usual = if self.sheet.separator == b';' { Mark::Comma } else { Mark::Point };
        let is_fraction = match *self.sheet.marks() {
            [shown] => Some(shown == mark),
            [] if is_count => (mark != usual).then_some(false),
            [] => (mark == usual).then_some(true),
            _ => None,
        };
        let Some(is_fraction) = is_fraction else {
            let (small, large) = (as_fraction.value, as_thousands.value);
            let advice = "save it without thousands separators, or with another number of decimals";
            return Err(
                self.explain(column, format!(", which could be {small} or {large}; {advice}"))
            );
        };
        Ok(Some(if is_fraction { as_fraction } else { as_thousands }))
    }

    /// It is finite, and not negative.
    pub(crate) fn number(&self, column: usize, wanted: &str) -> Result<f64, ModelError> {
        let number = self.any_number(column, false)?.map(|it| it.value);
        number.filter(|&it| it >= 0.0).ok_or_else(|| self.refuse(column, wanted))
    }

    /// In seconds. It is a number of `unit`, or is as in `250 ms`, `0:00:01.5` or `PT1.5S`.
    pub(crate) fn duration(&self, column: usize, unit: Unit) -> Result<f64, ModelError> {
        let number = self.any_number(column, false)?.map(|it| unit.to_seconds(it.value));
        let seconds = number.or_else(|| date::duration(self.text(column)));
        seconds.ok_or_else(|| self.refuse(column, "a duration"))
    }

    pub(crate) fn count(&self, column: usize) -> Result<u32, ModelError> {
        if let Ok(count) = self.cells.get(column).unwrap_or_default().parse() {
            return Ok(count);
        }
        let whole = self.any_number(column, true)?.and_then(|it| it.value.to_string().parse().ok());
        whole.ok_or_else(|| self.refuse(column, "a count"))
    }
}
