//! What a file says of itself, which wins over any guess.

use super::fields::{Notation, is_text};
use super::header::Top;
use super::sample::{Line, Sample, Shape, median};
use super::split::{Syntax, Vectors, has_comment_mark};
use crate::format::ReadOptions;
use crate::format::recognise::is_json;

/// The banner and the size line of a sparse Matrix Market file.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub is_square: bool,
    /// Whether each entry off the diagonal also stands for its mirror image.
    pub is_symmetric: bool,
    entries: usize,
    size_line: usize,
}

/// What is known of a file before any guess.
pub(super) struct Declared<'a> {
    /// The text below the lines that declare something.
    pub rest: Sample<'a>,
    /// The caller's, with what the file adds to them.
    pub options: ReadOptions,
    pub syntax: Option<Syntax>,
    pub matrix: Option<Matrix>,
    pub stated_rows: Option<usize>,
}

impl<'a> Declared<'a> {
    /// Formats that are not read are refused here, by name.
    pub(super) fn by(
        whole: Sample<'a>,
        options: &ReadOptions,
        holds_ids: bool,
    ) -> Result<Self, String> {
        let rest = whole.after(options.skip_lines.unwrap_or(0));
        let (lines, mut options) = (rest.lines(Syntax::BLANKS, usize::MAX), options.clone());
        let matrix = matrix(&lines)?;
        let found = match matrix {
            Some(matrix) if holds_ids => Some((matrix.size_line, None, Some(matrix.entries))),
            Some(Matrix { size_line, .. }) => {
                return Err(format!(
                    "this is a sparse Matrix Market file, which `hostgather import --edges` reads; \
                     for the entries as they are listed, set skip_lines to {size_line}"
                ));
            }
            None if holds_ids => None,
            None => {
                vectors(whole, &lines, &options).map(|(above, own, rows)| (above, Some(own), rows))
            }
        };
        if let Some((above, vectors, stated_rows)) = found {
            (options.skip_lines, options.header) = (Some(above), Some(false));
            let syntax = Some(Syntax { vectors, ..Syntax::BLANKS });
            return Ok(Self { rest: rest.after(above), options, syntax, matrix, stated_rows });
        }
        let mut this = Self { rest, options, syntax: None, matrix, stated_rows: None };
        if rest.text.iter().take(4096).any(|&byte| byte < b'\t') {
            return Err("it is not text; unpack it if it is a compressed binary file".into());
        } else if is_json(rest.text) {
            return Err("this is JSON, which is not read; save the table as Parquet or .npy".into());
        } else if let [b's', b'e', b'p', b'=', mark, b'\r' | b'\n', ..] = *rest.text {
            this.options.separator.get_or_insert(char::from(mark).into());
            this.rest = rest.after(rest.skipped + 1);
        } else if is_rdf(&lines, holds_ids) {
            // Where blanks set the dots apart, columns can pick the terms.
            let is_apart = lines.iter().any(|line| matches!(line.cells[..], [.., b"."]));
            if this.options.columns.is_none() || !is_apart {
                let remedy = "load it with rdflib, and save its triples as TSV";
                return Err(format!("this is N-Triples or other RDF, which is not read; {remedy}"));
            }
            this.options.separator = Some(" ".into());
        }
        Ok(this)
    }
}

/// Like all here, it takes `lines` that are split at blanks.
fn matrix(lines: &[Line<'_>]) -> Result<Option<Matrix>, String> {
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
    let (Some(size), &[rows, columns, entries]) =
        (size, &size.map(Line::counts).unwrap_or_default()[..])
    else {
        return Err("its Matrix Market banner is not followed by the three sizes".into());
    };
    let is_symmetric = ["symmetric", "skew-symmetric", "hermitian"].into_iter().any(says);
    Ok(Some(Matrix { is_square: rows == columns, is_symmetric, entries, size_line: size.number }))
}

/// Whether the lines are RDF statements, which end in a dot.
fn is_rdf(lines: &[Line<'_>], holds_ids: bool) -> bool {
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

/// If the lines are word vectors: the lines above them, their width, and their stated number.
fn vectors(
    whole: Sample<'_>,
    lines: &[Line<'_>],
    options: &ReadOptions,
) -> Option<(usize, Vectors, Option<usize>)> {
    let skipped = options.skip_lines.unwrap_or(0);
    if options.separator.as_ref().is_some_and(|given| given != " ") || options.decimal == Some(',')
    {
        return None;
    } else if let Some((vectors, rows)) = counted_vectors(lines, options) {
        return Some((lines[0].number, vectors, Some(rows)));
    }
    // A skipped line of counts, as in a shortened file, still gives the width.
    let all = (skipped == 1).then(|| whole.lines(Syntax::BLANKS, usize::MAX));
    let counted = all.and_then(|all| Some(counted_vectors(&all, options)?.0));
    Some((skipped, counted.or_else(|| bare_vectors(lines, options))?, None))
}

/// Word vectors under a first line of counts, and their number.
fn counted_vectors(lines: &[Line<'_>], options: &ReadOptions) -> Option<(Vectors, usize)> {
    let (first, below) = lines.split_first()?;
    let [rows, width @ (1..)] = first.counts()[..] else { return None };
    // Two columns of numbers are a table whose first row happens to end in 1.
    let is_vector = |line: &&Line<'_>| match is_text(line.cells[0]) {
        true => last_numbers(line) >= width && (width > 1 || options.header.is_none()),
        false => last_numbers(line) == width && width > 1,
    };
    let vectors = Vectors { width, is_declared: true };
    (2 * below.iter().filter(is_vector).count() >= below.len().max(1)).then_some((vectors, rows))
}

/// Without counts, most lines must be a word and as many numbers, separated by spaces.
fn bare_vectors(lines: &[Line<'_>], options: &ReadOptions) -> Option<Vectors> {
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
