//! What is between a table's cells.

use super::number::{self, Reading};
use super::{MAX_PREAMBLE_ROWS, Times};

/// Stands for the separator of a file that has one column, in which a comma is part of a cell.
const NONE: u8 = 0x1f;

/// As in `0.5 200`, and not as in `1 200` or `31 May 2024 12:00`.
fn has_blanks_between_cells(opening: &[&str]) -> bool {
    let starts_with_number = |line: &&&str| {
        line.split_whitespace().next().is_some_and(|cell| number::read(cell) != Reading::None)
    };
    let is_several = |line: &&str| line.trim().contains(' ') && !Times::is_time(line.trim());
    !opening.iter().any(|line| line.contains([':', ',']))
        && opening.iter().filter(starts_with_number).any(is_several)
}

/// Blanks between cells become tabs in the text that it gives back.
pub(super) fn find(text: String) -> (String, u8) {
    let is_content = |line: &&str| !line.trim().is_empty() && !line.starts_with("# ");
    let opening = Vec::from_iter(text.lines().filter(is_content).take(2 * MAX_PREAMBLE_ROWS));
    let first = opening.first().copied().unwrap_or_default();
    let rows_with =
        |separator| opening.iter().filter(|it| it.as_bytes().contains(&separator)).count();
    // Commas are in numbers, dates and titles too, so another that is in as many rows wins.
    let commonest = b",|;\t".iter().copied().max_by_key(|&it| rows_with(it));
    let has_words = |line: &str| line.contains(|it: char| it.is_alphabetic() && !"Ee".contains(it));
    let separator = match (first.strip_prefix("sep=").map(str::as_bytes), commonest) {
        (Some(&[named]), _) => named,
        (_, Some(other)) if other != b',' && rows_with(other) > 0 => other,
        _ if has_blanks_between_cells(&opening) => {
            let tabbed = |line: &str| {
                let joint = if line.starts_with('#') { " " } else { "\t" };
                Vec::from_iter(line.split_whitespace()).join(joint) + "\n"
            };
            return (text.lines().map(tabbed).collect(), b'\t');
        }
        _ if opening.iter().any(|line| line.contains(',') && has_words(line)) => b',',
        _ if has_words(first) => NONE,
        _ => b',',
    };
    (text, separator)
}
