//! What a file says of itself, which wins over any guess.

use super::fields::{Notation, integer, is_text};
use super::header::Top;
use super::sample::{Line, Shape, median};
use super::split::{Vectors, has_comment_mark};
use crate::format::ReadOptions;

/// The banner and the size line of a sparse Matrix Market file.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub is_square: bool,
    /// Whether each entry off the diagonal also stands for its mirror image.
    pub is_symmetric: bool,
    pub(super) entries: usize,
    pub(super) size_line: usize,
}

/// The cells of a line that holds only counts.
pub(super) fn counts(line: &Line<'_>) -> Vec<usize> {
    let counts = line.cells.iter().map(|cell| usize::try_from(integer(cell)?).ok());
    counts.collect::<Option<_>>().unwrap_or_default()
}

/// Like all here, it takes `lines` that are parted at blanks.
pub(super) fn matrix(lines: &[Line<'_>]) -> Result<Option<Matrix>, String> {
    let Some(banner) = lines.first().filter(|line| line.number == 1) else { return Ok(None) };
    let says = |word: &str| banner.cells.iter().any(|own| own.eq_ignore_ascii_case(word.as_ref()));
    if !says("%%MatrixMarket") && !says("%MatrixMarket") {
        return Ok(None);
    } else if !says("coordinate") {
        return Err("this is a dense Matrix Market file, which is not read; load it with \
                    scipy.io.mmread, and save it as .npy"
            .into());
    }
    let size = lines.iter().find(|line| !line.bytes.starts_with(b"%"));
    let (Some(size), &[rows, columns, entries]) = (size, &size.map(counts).unwrap_or_default()[..])
    else {
        return Err("its Matrix Market banner is not followed by the three sizes".into());
    };
    let is_symmetric = ["symmetric", "skew-symmetric", "hermitian"].into_iter().any(says);
    Ok(Some(Matrix { is_square: rows == columns, is_symmetric, entries, size_line: size.number }))
}

/// Whether the lines are RDF statements, which end in a dot.
pub(super) fn is_rdf(lines: &[Line<'_>], holds_ids: bool) -> bool {
    let mut lines = lines.iter().filter(|line| !has_comment_mark(line.bytes)).peekable();
    let is_statement = |line: &Line<'_>| match line.cells[..] {
        [[b'<', .., b'>'] | [b'_', b':', ..], [b'<', .., b'>'], .., last] => last.ends_with(b"."),
        [_, _, _, .., b"."] => holds_ids,
        _ => false,
    };
    lines.peek().is_some_and(|first| first.cells[0] == b"@prefix")
        || lines.peek().is_some() && lines.all(is_statement)
}

/// How many numbers end a line, after at least one other cell.
fn last_numbers(line: &Line<'_>) -> usize {
    line.cells[1..].iter().rev().take_while(|cell| Notation::POINT.read(cell).is_number()).count()
}

/// Word vectors under a first line of counts, and their number.
pub(super) fn counted_vectors(
    lines: &[Line<'_>],
    options: &ReadOptions,
) -> Option<(Vectors, usize)> {
    let (first, below) = lines.split_first()?;
    let [rows, width @ (1..)] = counts(first)[..] else { return None };
    // Two columns of numbers are a table whose first row happens to end in 1.
    let is_vector = |line: &&Line<'_>| match is_text(line.cells[0]) {
        true => last_numbers(line) >= width && (width > 1 || options.header.is_none()),
        false => last_numbers(line) == width && width > 1,
    };
    let vectors = Vectors { width, is_declared: true };
    (2 * below.iter().filter(is_vector).count() >= below.len().max(1)).then_some((vectors, rows))
}

/// Without counts, most lines must be a word and as many numbers, which are parted by spaces.
pub(super) fn bare_vectors(lines: &[Line<'_>], options: &ReadOptions) -> Option<Vectors> {
    let numbers = |line: &Line<'_>| {
        let mut parts = line.bytes.trim_ascii_end().split(|&byte| byte == b'\t');
        let (word, count) = match (parts.next(), parts.next(), parts.next()) {
            (Some(word), Some(rest), None) => {
                (word, rest.split(|&byte| byte == b' ').filter(|cell| !cell.is_empty()).count())
            }
            (_, None, _) => (line.cells[0], line.cells.len() - 1),
            _ => return 0,
        };
        // Some writers put quotes around numbers.
        let bare = word.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        if is_text(bare.unwrap_or(word)) && last_numbers(line) >= count { count } else { 0 }
    };
    let (first, width) = (lines.first()?, median(lines.iter().map(numbers)));
    let has_header = || {
        let top = Top { lines, shape: &Shape::of(lines, false), holds_ids: false, options };
        options.header.unwrap_or_else(|| top.numbers_are_names(0) != Ok(false))
    };
    let is_usual = width > 1
        && last_numbers(first) + usize::from(first.bytes.starts_with(b" ")) >= width
        && 2 * lines.iter().filter(|line| numbers(line) == width).count() > lines.len();
    (is_usual && !has_header()).then_some(Vectors { width, is_declared: false })
}
