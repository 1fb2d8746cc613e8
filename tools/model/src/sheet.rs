//! A table of text, as people and spreadsheets save one.

use std::path::Path;

use crate::ModelError;

/// A day of the Azure trace is 140 MB, and its fortnight of 2021 is 300 MB.
const MAX_BYTES: u64 = 512 << 20;
/// Titles and notes may come before the headings.
const MAX_PREAMBLE_ROWS: usize = 10;

pub(crate) struct Sheet {
    name: String,
    text: String,
    separator: u8,
}

pub(crate) struct Row<'a> {
    sheet: &'a Sheet,
    pub(crate) cells: csv::StringRecord,
}

/// Headings match whatever their case, spaces and underscores.
fn is_named(cell: &str, name: &str) -> bool {
    let letters = |text| str::chars(text).filter(|it| it.is_alphanumeric());
    letters(cell).flat_map(char::to_lowercase).eq(letters(name).flat_map(char::to_lowercase))
}

impl Sheet {
    pub(crate) fn read(path: &Path) -> Result<Self, ModelError> {
        let text = crate::read_text(path, MAX_BYTES)?;
        let opening = || text.lines().take(2 * MAX_PREAMBLE_ROWS);
        // Decimal commas can outnumber the separators, but are not in the headings too.
        let uses = |&separator: &u8| {
            let counts = opening().map(|line| line.bytes().filter(|&it| it == separator).count());
            let (lines, all) =
                counts.fold((0, 0), |(lines, all), it| (lines + it.min(1), all + it));
            (lines, all)
        };
        let separator = b"|\t;,".iter().copied().max_by_key(uses).unwrap_or(b',');
        Ok(Self { name: path.display().to_string(), text, separator })
    }

    pub(crate) fn invalid(&self, line: u64, problem: impl Into<String>) -> ModelError {
        ModelError::Invalid {
            place: format!("{}, line {line}", self.name),
            problem: problem.into(),
        }
    }

    /// Leaves out those that are blank, and comments.
    pub(crate) fn rows(&self) -> impl Iterator<Item = Result<Row<'_>, ModelError>> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let records = builder.comment(Some(b'#')).from_reader(self.text.as_bytes()).into_records();
        let row = |record: csv::Result<_>| match record {
            Ok(cells) => Ok(Row { sheet: self, cells }),
            Err(error) => {
                Err(self.invalid(error.position().map_or(1, |it| it.line()), error.to_string()))
            }
        };
        records
            .map(row)
            .filter(|row| !row.as_ref().is_ok_and(|it| it.cells.iter().all(str::is_empty)))
    }

    /// The first row that has one of these headings, and the rows under it.
    pub(crate) fn under(
        &self,
        names: &[&str],
    ) -> Option<(Row<'_>, impl Iterator<Item = Result<Row<'_>, ModelError>> + use<'_>)> {
        let mut rows = self.rows();
        let mut opening = rows.by_ref().take(MAX_PREAMBLE_ROWS).flatten();
        let headings = opening.find(|row| row.column(names).is_some())?;
        // Files that have been joined repeat their headings.
        let repeated = headings.cells.clone();
        Some((headings, rows.filter(move |row| !row.as_ref().is_ok_and(|it| it.cells == repeated))))
    }
}

impl Row<'_> {
    pub(crate) fn invalid(&self, problem: impl Into<String>) -> ModelError {
        // The reader gives the place where the blank lines before a row began.
        let Some(at) = self.cells.position() else { return self.sheet.invalid(1, problem) };
        let rest = usize::try_from(at.byte()).ok().and_then(|start| self.sheet.text.get(start..));
        let is_skipped = |line: &&str| line.is_empty() || line.starts_with('#');
        let skipped = rest.unwrap_or_default().lines().take_while(is_skipped).count();
        self.sheet.invalid(at.line() + skipped as u64, problem)
    }

    /// Of a row of headings. Earlier names are preferred.
    pub(crate) fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.cells.iter().position(|cell| is_named(cell, name)))
    }

    pub(crate) fn required(&self, name: &str) -> Result<usize, ModelError> {
        self.column(&[name]).ok_or_else(|| self.invalid(format!("the column {name} is missing")))
    }

    pub(crate) fn text(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    pub(crate) fn refuse(&self, column: usize, wanted: &str) -> ModelError {
        let cell = String::from_iter(self.text(column).chars().take(40));
        self.invalid(format!("column {} has {cell:?} for {wanted}", column + 1))
    }

    pub(crate) fn name(&self, column: usize) -> Result<&str, ModelError> {
        Some(self.text(column))
            .filter(|it| !it.is_empty())
            .ok_or_else(|| self.refuse(column, "a name"))
    }

    /// It is finite, and not negative.
    pub(crate) fn number(&self, column: usize, wanted: &str) -> Result<f64, ModelError> {
        let cell = self.text(column);
        let with_point =
            || (self.sheet.separator != b',').then(|| cell.replace(',', ".").parse().ok());
        let number = cell.parse().ok().or_else(|| with_point()?);
        number
            .filter(|it: &f64| it.is_finite() && *it >= 0.0)
            .ok_or_else(|| self.refuse(column, wanted))
    }

    /// A count has no fraction, so any separator but a final `.0` would be a guess.
    pub(crate) fn count(&self, column: usize) -> Result<u32, ModelError> {
        let cell = self.text(column);
        cell.strip_suffix(".0").unwrap_or(cell).parse().map_err(|_| self.refuse(column, "a count"))
    }
}
