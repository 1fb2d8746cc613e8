//! The Azure Functions trace of 2019: how often each function was invoked in each minute.

use std::path::{Path, PathBuf};

use crate::ModelError;

const PREFIX: &str = "invocations";
/// One of its days is 140 MB.
const MAX_BYTES: u64 = 512 << 20;

/// A folder stands for the first of its files of invocations.
fn locate(path: &Path) -> Result<PathBuf, ModelError> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    let entries = std::fs::read_dir(path).map_err(ModelError::reading(path))?.flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    named.map(|entry| entry.path()).min().ok_or_else(|| ModelError::Invalid {
        place: path.display().to_string(),
        problem: format!("it has no file whose name begins with `{PREFIX}`"),
    })
}

/// The minutes of the `count` busiest functions, busiest first. A minute's heading is its number.
pub fn busiest(path: &Path, count: usize) -> Result<Vec<Vec<u32>>, ModelError> {
    let path = locate(path)?;
    let text = crate::read_text(&path, MAX_BYTES)?;
    let invalid = |line: u64, problem: String| ModelError::Invalid {
        place: format!("{}, line {line}", path.display()),
        problem,
    };
    let opening = &text.as_bytes()[..text.len().min(4096)];
    let uses = |separator: &u8| opening.iter().filter(|&byte| byte == separator).count();
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(b"|\t;,".iter().copied().max_by_key(uses).unwrap_or(b','));
    let reader =
        builder.has_headers(false).flexible(true).trim(csv::Trim::All).from_reader(text.as_bytes());

    let (mut columns, mut functions) = (Vec::new(), Vec::<(u64, Vec<u32>)>::new());
    for record in reader.into_records() {
        let record = record.map_err(|error| {
            invalid(error.position().map_or(1, |it| it.line()), error.to_string())
        })?;
        let line = record.position().map_or(1, |it| it.line());
        // A spreadsheet may be told its separator in a line of its own.
        if record.iter().all(str::is_empty) || columns.is_empty() && record[0].starts_with("sep=") {
            continue;
        }
        if columns.is_empty() {
            let is_minute = |&column: &usize| record[column].parse::<u32>().is_ok();
            columns = (0..record.len()).filter(is_minute).collect();
            if columns.is_empty()
                || !record.iter().any(|it| it.eq_ignore_ascii_case("HashFunction"))
            {
                return Err(invalid(
                    line,
                    "the headings must be HashFunction and numbered minutes".into(),
                ));
            }
            continue;
        }
        let minute = |&column: &usize| {
            let cell = record.get(column).unwrap_or_default();
            let whole = cell.strip_suffix(".0").unwrap_or(cell).parse();
            whole.map_err(|_| {
                invalid(line, format!("column {} has {cell:.40?} for a count", column + 1))
            })
        };
        let minutes: Vec<u32> = columns.iter().map(minute).collect::<Result<_, _>>()?;
        let total = minutes.iter().map(|&count| u64::from(count)).sum();
        functions.insert(functions.partition_point(|&(other, _)| other >= total), (total, minutes));
        functions.truncate(count);
    }
    if functions.first().is_none_or(|&(total, _)| total == 0) {
        return Err(invalid(1, "it has no invocations".into()));
    }
    Ok(functions.into_iter().map(|(_, minutes)| minutes).collect())
}
