//! The first lines of a file, and what its rows look like.

use std::collections::HashSet;

use super::fields::{Notation, integer, is_overflow, is_text, quote};
use super::split::{BYTE_ORDER_MARK, Splitter, Syntax, has_comment_mark};
use super::text::FEWEST_SAMPLED_LINES;

const MOST_SAMPLED_LINES: usize = 1000;
const MOST_SAMPLED_BYTES: usize = 128 << 10;
pub(super) const MOST_COLUMNS: usize = 1 << 18;

/// The start of a file's text, past the lines that are skipped.
#[derive(Clone, Copy)]
pub(super) struct Sample<'a> {
    pub text: &'a [u8],
    /// The bytes and the lines that come before it.
    pub start: usize,
    pub skipped: usize,
    /// Whether its last line is the file's footer, and so no guide to the rows.
    pub ends_with_footer: bool,
}

impl<'a> Sample<'a> {
    /// The rest, after line `number` of the file.
    pub(super) fn after(self, number: usize) -> Self {
        let splitter = Splitter::new(Syntax::BLANKS);
        let mut lines = splitter.records(self.text);
        lines.by_ref().take(number.saturating_sub(self.skipped)).for_each(drop);
        let start = self.start + self.text.len() - lines.rest.len();
        Self { text: lines.rest, start, skipped: self.skipped + lines.line, ..self }
    }

    /// The first lines that are not blank. Only the `last` of them are given.
    pub(super) fn lines(self, syntax: Syntax, last: usize) -> Vec<Line<'a>> {
        let splitter = Splitter::new(syntax);
        let (mut records, mut lines) = (splitter.records(self.text), Vec::new());
        let (mut count, mut size) = (0, 0);
        while count < MOST_SAMPLED_LINES
            && (size < MOST_SAMPLED_BYTES || count < FEWEST_SAMPLED_LINES && size < 4 << 20)
            && let Some((before, bytes)) = records.next()
        {
            let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
            if !matches!(bytes.trim_ascii(), [] | [0x1a]) {
                let (number, last) = (self.skipped + before + 1, self.skipped + records.line);
                lines.push(Line { number, last, bytes, cells: Vec::new() });
                if !has_comment_mark(bytes) {
                    (count, size) = (count + 1, size + bytes.len());
                }
            }
        }
        if self.ends_with_footer && records.rest.trim_ascii().is_empty() {
            lines.pop();
        }
        lines.drain(..lines.len().saturating_sub(last));
        lines.iter_mut().for_each(|line| line.cells = Line::new(line.bytes, &splitter).cells);
        lines
    }
}

pub(super) struct Line<'a> {
    /// Counted from 1. A quoted cell may carry it on to the line `last`.
    pub number: usize,
    pub last: usize,
    pub bytes: &'a [u8],
    pub cells: Vec<&'a [u8]>,
}

impl<'a> Line<'a> {
    pub(super) fn new(bytes: &'a [u8], splitter: &Splitter) -> Self {
        let cells = splitter.cells(bytes).take(MOST_COLUMNS + 1).collect();
        Self { number: 0, last: 0, bytes, cells }
    }

    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of its cells, without empty ones at the end.
    pub(super) fn used(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |at| at + 1)
    }

    pub(super) fn has_text(&self) -> bool {
        self.cells.iter().any(|cell| is_text(cell))
    }

    pub(super) fn has_number(&self) -> bool {
        self.cells.iter().any(|cell| Notation::any_reads(cell))
    }

    /// Its cells, if all are whole numbers and none is negative.
    pub(super) fn counts(&self) -> Vec<usize> {
        let counts = self.cells.iter().map(|cell| usize::try_from(integer(cell)?).ok());
        counts.collect::<Option<_>>().unwrap_or_default()
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.cells.iter().map(|cell| String::from_utf8_lossy(cell).replace("\"\"", "\"")).collect()
    }

    pub(super) fn doubt(&self, readings: &str) -> String {
        format!("line {}, {}, could be {readings}", self.number, quote(self.bytes))
    }
}

/// Titles come first, so the later half of the lines is the surest to be rows. A header that is
/// repeated there is left out.
pub(super) fn likely_rows<'l, 'a>(lines: &'l [Line<'a>]) -> Vec<&'l Line<'a>> {
    let mut seen = HashSet::new();
    let mut rows: Vec<_> = lines.iter().filter(|line| !has_comment_mark(line.bytes)).collect();
    rows.retain(|line| seen.insert(line.bytes) || line.cells.iter().any(|cell| !is_text(cell)));
    rows.split_off(rows.len() / 2)
}

pub(super) fn median(values: impl IntoIterator<Item = usize>) -> usize {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or(0)
}

/// What rows look like.
pub(super) struct Shape {
    /// Their usual number of cells, with and without empty ones at the end.
    pub width: usize,
    pub used: usize,
    /// The most cells that one fills.
    pub filled: usize,
    /// Whether each column holds numbers.
    pub numeric: Vec<bool>,
}

impl Shape {
    /// A word among numbers is damage, unless the cells are ids.
    pub(super) fn of(lines: &[Line<'_>], holds_ids: bool) -> Self {
        let rows = likely_rows(lines);
        let width = median(rows.iter().map(|row| row.cells.len()));
        let is_numeric = |column: usize| {
            let cells = || rows.iter().filter_map(|row| row.cells.get(column));
            let numbers = cells().filter(|cell| Notation::any_reads(cell)).count();
            let words = cells().filter(|cell| is_text(cell)).count();
            numbers > 0 && (words == 0 || words <= numbers && !holds_ids)
        };
        Self {
            width,
            used: median(rows.iter().map(|row| row.used())),
            filled: rows.iter().map(|row| row.filled()).max().unwrap_or(0),
            numeric: (0..width).map(is_numeric).collect(),
        }
    }

    pub(super) fn has_numbers(&self) -> bool {
        self.numeric.contains(&true)
    }

    /// Whether any cell that should be a number passes `test`.
    pub(super) fn any(&self, line: &Line<'_>, test: fn(&[u8]) -> bool) -> bool {
        line.cells.iter().zip(&self.numeric).any(|(cell, &numeric)| numeric && test(cell))
    }

    pub(super) fn fits(&self, line: &Line<'_>) -> bool {
        line.used() <= self.width && line.cells.len() >= self.used
    }

    /// Whether it fills as many cells as a row. pandas gives its index no name.
    pub(super) fn is_full(&self, line: &Line<'_>) -> bool {
        self.fits(line) && line.filled() + usize::from(line.cells[0].is_empty()) >= self.filled
    }

    /// A row may start with a label such as #7, or with a spreadsheet's #DIV/0! or ######.
    pub(super) fn is_comment(&self, line: &Line<'_>) -> bool {
        let bytes = line.bytes.trim_ascii_start();
        let (has_number, has_text) = (self.any(line, Notation::any_reads), self.any(line, is_text));
        let is_row = match has_comment_mark(bytes) {
            true => (has_number || self.any(line, is_overflow)) && !has_text,
            false => has_number || !has_text,
        };
        matches!(bytes, [b'#' | b'%', ..]) && !(self.fits(line) && is_row)
    }
}
