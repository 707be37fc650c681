//! Telling one column with decimal commas from two columns of integers.

use super::fields::{Notation, integer, quote};
use super::sample::Line;
use crate::format::ReadOptions;

/// With fewer rows, integers would too often show a sign by chance.
const FEWEST_ROWS: usize = 8;
/// More rows may be only the start of the file, such as the first node's edges.
const MOST_ROWS_OF_WHOLE_FILE: usize = 500;
/// Halves, quarters and the ends of prices.
const USUAL_FRACTIONS: [&[u8]; 10] =
    [b"0", b"5", b"00", b"25", b"50", b"75", b"49", b"90", b"95", b"99"];

/// Fails if the rows, which have been split at commas, may each be one number. `above` is the header
/// or the last title.
pub(super) fn doubt(
    above: Option<&Line<'_>>,
    comment: Option<&Line<'_>>,
    rows: &[Line<'_>],
    options: &ReadOptions,
) -> Result<(), String> {
    let pairs: Vec<_> = rows.iter().filter(|row| row.cells.len() == 2).collect();
    let Some(Line { number, bytes, .. }) = pairs.first() else { return Ok(()) };
    // Nobody writes an integer as -0, 05 or 25e-3.
    let no_integer = |row: &Line<'_>| {
        let (whole, fraction) = (row.cells[0], row.cells[1]);
        whole == b"-0"
            || matches!(fraction, [b'0', _, ..])
            || fraction.len() > 2 && fraction[2..].iter().any(|byte| b"eE".contains(byte))
    };
    let ends_with_number = |row: &Line<'_>| {
        let mut words = row.bytes.trim_ascii().rsplit(|&byte| byte == b' ');
        words.next().is_some_and(|last| Notation::COMMA.with_groups().read(last).is_number())
            && words.all(|word| !word.contains(&b','))
    };
    let names = above.map(|line| line.cells.len());
    let has_label = |row: &Line<'_>| row.cells[0].contains(&b' ') && names != Some(2);
    // A header, a data set's layout or the columns asked for may say that there are two.
    let commented_names = comment.map(|line| line.cells.len());
    let may_be_prose = |line: &Line<'_>| line.cells.last().is_some_and(|name| name.contains(&b' '));
    let has_two = names == Some(2)
        || commented_names == Some(2) && !comment.is_some_and(may_be_prose)
        || options.is_from_pandas
        || options.id_column.is_some()
        || options.columns.as_ref().is_some_and(|columns| columns.len() > 1);
    let is_doubtful = rows.iter().all(ends_with_number)
        && (names == Some(1)
            || pairs.iter().any(|row| no_integer(row) || has_label(row))
            || pairs.len() < rows.len()
            || !has_two
                && are_spelt_as_fractions(&pairs)
                && (commented_names == Some(1) || look_like_decimals(&pairs)));
    match is_doubtful {
        true => Err(format!(
            "line {number}, {}, could hold one number or two; set decimal or separator to \",\"",
            quote(bytes)
        )),
        false => Ok(()),
    }
}

/// A writer gives every fraction as many digits, or else drops the zeros at its end.
fn are_spelt_as_fractions(pairs: &[&Line<'_>]) -> bool {
    let fractions = || pairs.iter().map(|row| row.cells[1]);
    fractions().all(|fraction| fraction.len() == pairs[0].cells[1].len())
        || fractions().all(|fraction| !matches!(fraction, [_, .., b'0']))
}

/// Whether the values themselves are more like decimals than like ids, counts or labels.
fn look_like_decimals(pairs: &[&Line<'_>]) -> bool {
    let column = |at: usize| pairs.iter().map(move |row| row.cells[at]);
    let are_ordinals = column(1).filter_map(integer).is_sorted();
    let are_two_classes = column(1).all(|cell| matches!(cell, b"0" | b"1"));
    let are_below_one =
        column(0).all(|whole| whole == b"0") && pairs.len() <= MOST_ROWS_OF_WHOLE_FILE;
    let are_usual = column(1).all(|fraction| USUAL_FRACTIONS.contains(&fraction));
    pairs.len() >= FEWEST_ROWS && !are_ordinals && !are_two_classes && (are_below_one || are_usual)
}
