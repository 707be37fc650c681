//! What separates a line's cells.

use super::fields::{Notation, is_text};
use super::sample::{Line, Sample, likely_rows, median};
use super::split::{Syntax, has_comment_mark};
use super::text::FEWEST_SAMPLED_LINES;
use crate::format::ReadOptions;

/// Each with its rank for breaking ties: the less likely it is to occur inside a cell, the higher.
const SEPARATORS: [(&str, u8); 6] = [("::", 0), (" ", 1), (",", 2), ("|", 2), (";", 2), ("\t", 3)];

fn syntax(separator: &str, options: &ReadOptions) -> Result<Syntax, String> {
    let (separator, is_doubled) = match *separator.as_bytes() {
        [b':', b':'] => (b':', true),
        [mark] if !mark.is_ascii_alphanumeric() && !b"\"\r\n.+-".contains(&mark) => (mark, false),
        _ => return Err(format!("{separator:?} cannot be a separator")),
    };
    let has_quotes = options.quotes != Some(false) && !is_doubled;
    Ok(Syntax { separator, is_doubled, has_quotes, vectors: None })
}

/// The best separator cuts most lines evenly, then leaves only numbers, then has the highest rank,
/// and then leaves the most text as numbers.
pub(super) fn find(sample: Sample<'_>, options: &ReadOptions) -> Result<Syntax, String> {
    if let Some(given) = &options.separator {
        return syntax(given, options);
    }
    let comma_is_decimal = options.decimal == Some(',') && !sample.text.contains(&b'"');
    let mut best = (None, syntax(if comma_is_decimal { "\t" } else { "," }, options)?);
    for (separator, rank) in SEPARATORS {
        let syntax = syntax(separator, options)?;
        let mut lines = sample.lines(syntax, 2 * FEWEST_SAMPLED_LINES);
        lines.retain(|line| line.filled() > 0 && !has_comment_mark(line.bytes));
        let mut rows = likely_rows(&lines);
        let width = median(rows.iter().map(|row| row.cells.len()));
        // In "1, 2" the space is only padding.
        let is_padded = |row: &Line<'_>| {
            let cells = &row.cells[..row.cells.len() - 1];
            rank != 2 && cells.iter().all(|cell| matches!(cell, [.., b',' | b';' | b'|']))
        };
        rows.retain(|row| row.cells.len() == width && !is_padded(row));
        if rows.is_empty() || width < 2 || separator == "," && comma_is_decimal {
            continue;
        }
        let is_numbers = |row: &&Line<'_>| {
            let has_label = width > 2 && !row.bytes.contains(&b'\t');
            !row.cells[usize::from(has_label)..].iter().take(1000).any(|cell| is_text(cell))
        };
        let cells = rows.iter().flat_map(|row| row.cells.iter().take(1000));
        let digits: usize = cells.filter(|cell| Notation::any_reads(cell)).map(|c| c.len()).sum();
        let even = lines.iter().filter(|line| line.cells.len() == width).count();
        let merit = Some((2 * even > lines.len(), rows.iter().all(is_numbers), rank, digits, even));
        if merit >= best.0 {
            best = (merit, syntax);
        }
    }
    Ok(best.1)
}
