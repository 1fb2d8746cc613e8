//! Numbers and tables for a terminal.

/// With three significant digits, or all of the whole part.
pub fn number(value: f64) -> String {
    let decimals =
        [100.0, 10.0, 1.0].iter().filter(|&&limit| value.abs() < limit && value != 0.0).count();
    format!("{value:.decimals$}")
}

/// The first `text_columns` are set to the left.
pub fn aligned(rows: &[Vec<String>], text_columns: usize) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let cell = |(column, text): (usize, &String)| match width(column).unwrap_or(0) {
        width if column < text_columns => format!("{text:<width$}  "),
        width => format!("{text:>width$}  "),
    };
    rows.iter()
        .map(|row| String::from_iter(row.iter().enumerate().map(cell)).trim_end().to_owned())
        .collect()
}
