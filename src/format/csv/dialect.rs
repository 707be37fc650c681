//! Working out from the first lines how a file was saved. An ambiguous file is an error.

use std::collections::BTreeSet;
use std::path::Path;

use super::columns::{Column, Role, find_notation};
use super::declared::{Declared, Matrix};
use super::fields::{Notation, integer, is_overflow};
use super::header::Top;
use super::sample::{Line, MOST_COLUMNS, Sample, Shape};
use super::separator;
use super::split::{Syntax, has_comment_mark};
use super::text::Blocks;
use crate::Result;
use crate::format::{Input, Names, ReadOptions};

/// The fewest rows for which a first line is taken for their count. With fewer it could match by
/// chance.
const FEWEST_COUNTED_ROWS: usize = 8;

/// What the caller wants of the cells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Numbers,
    /// The ids of edges, which may be any text and are never missing.
    Ids,
}

pub(crate) struct Dialect {
    pub columns: Vec<Column>,
    pub matrix: Option<Matrix>,
    pub has_header: bool,
    pub(super) content: Content,
    pub(super) syntax: Syntax,
    pub(super) notation: Notation,
    pub(super) shape: Shape,
    /// The bytes and the lines above the rows.
    pub(super) start: usize,
    pub(super) skipped: usize,
    /// The header as written, if no row could be the same. Joined files repeat it.
    pub(super) header_line: Option<Vec<u8>>,
    /// The number of rows that the file states.
    pub(super) stated_rows: Option<usize>,
    /// The last cell of a first row that could be the counts of nodes and edges.
    pub(super) possible_count: Option<usize>,
    names: Names,
    /// The same names in lower case.
    folded: Names,
}

impl Dialect {
    /// It has no columns if the file has only comments and titles.
    pub(crate) fn of(input: &Input, options: &ReadOptions, content: Content) -> Result<Self> {
        let (text, is_all) = Blocks::sample(input, options.skip_lines.unwrap_or(0))?;
        let ends_with_footer = is_all && options.footer == Some(true);
        let sample = Sample { text: &text, start: 0, skipped: 0, ends_with_footer };
        let declared = Declared::by(sample, options, content == Content::Ids);
        declared.and_then(|own| Self::guess(own, content)).map_err(|doubt| input.damaged(doubt))
    }

    /// Works out all that the file and the caller have left open.
    fn guess(declared: Declared<'_>, content: Content) -> Result<Self, String> {
        let Declared { rest: sample, ref options, syntax, matrix, stated_rows } = declared;
        let syntax = syntax.map_or_else(|| separator::find(sample, options), Ok)?;
        let (mut lines, holds_ids) = (sample.lines(syntax, usize::MAX), content == Content::Ids);
        if let Some(line) = lines.iter().find(|line| line.cells.len() > MOST_COLUMNS) {
            return Err(format!("line {} is over the limit of {MOST_COLUMNS} cells", line.number));
        }
        lines.retain(|line| line.filled() > 0 || options.is_from_pandas);
        let shape = Shape::of(&lines, holds_ids);
        let banner_end = banner_end(&lines, &shape);
        let is_comment = |line: &mut Line<'_>| {
            syntax.vectors.is_none() && (line.number <= banner_end || shape.is_comment(line))
        };
        let comments: Vec<_> = lines.extract_if(.., is_comment).collect();
        let start =
            Top { lines: &lines, shape: &shape, holds_ids, options }.start(&comments, syntax)?;
        let mut rows = lines.split_off(start.first_row);
        let header = lines.last().filter(|_| start.has_header);
        let is_repeat = |row: &Line<'_>| header.is_some_and(|header| row.bytes == header.bytes);
        // Among rows of integers, a line like a header of integers is one more row.
        let mut others = rows.iter().filter(|row| !is_repeat(row));
        let header_line = header
            .filter(|own| own.counts().is_empty() || others.all(|row| row.counts().is_empty()));
        rows.retain(|row| header_line.is_none() || !is_repeat(row));

        let notation = match holds_ids || syntax.vectors.is_some() {
            true => Notation::POINT,
            false => {
                let comment = comments.iter().rfind(|own| own.last <= start.skipped);
                find_notation(lines.last(), comment, &rows, syntax, options)?
            }
        };
        let names = match header {
            Some(header) => names_of(header, &rows, &shape, holds_ids)?,
            None if syntax.vectors.is_some() => Vec::new(),
            None => check_rows_alone(&rows, &shape, options).map(|()| start.commented_names)?,
        };
        let width = if rows.is_empty() { 0 } else { shape.width };
        let width = syntax.vectors.map_or(width.max(names.len()), |vectors| vectors.width + 1);
        let mut columns: Vec<_> =
            (0..width).map(|at| Column::of(at, &names, &rows, notation, options)).collect();
        if syntax.vectors.is_some() {
            columns[0].role = Role::Index;
        }
        let body = sample.after(start.skipped);
        let may_be_counts = header.is_none() && options.skip_lines.is_none();
        Ok(Self {
            has_header: !names.is_empty(),
            start: body.start,
            skipped: body.skipped,
            header_line: header_line.map(|header| header.bytes.into()),
            stated_rows: stated_rows.or(start.stated_rows),
            possible_count: possible_count(&rows).filter(|_| may_be_counts),
            names: columns.iter().map(|column| &column.name).collect(),
            folded: columns.iter().map(|column| column.name.to_lowercase()).collect(),
            columns,
            matrix,
            content,
            syntax,
            notation,
            shape,
        })
    }

    /// The place of the column of that name. People type headers, so failing that, it is the only
    /// one that differs in letter case alone, or else the one of that number.
    pub(crate) fn column(&self, path: &Path, name: &str) -> Result<usize> {
        let folded = name.to_lowercase();
        let is_numbered = || self.names.all().iter().any(|own| own.parse::<usize>().is_ok());
        // A header such as "# of items,price" is read as a comment, without its mark.
        let unmarked = name.trim_start_matches(['#', '%', ' ']);
        match (self.names.place(name), self.folded.place(&folded), name.parse()) {
            (None, None, _) if self.names.place(unmarked) == Some(0) => Ok(0),
            (None, Some(_), _) => self.folded.column(path, &folded),
            (None, None, Ok(at)) if at < self.columns.len() && !is_numbered() => Ok(at),
            _ => self.names.column(path, name),
        }
    }

    /// The cells that a row must have.
    pub(super) fn width(&self) -> usize {
        self.columns.iter().rposition(|column| column.role != Role::Margin).map_or(0, |at| at + 1)
    }

    /// The text after "line N".
    pub(super) fn ragged(&self, record: &[u8], count: usize) -> String {
        let advice = match self.width() {
            _ if self.syntax.has_quotes && record.contains(&b'"') => super::rows::PLAIN_QUOTES,
            1 if Notation::any_reads(record) => "; if its comma is decimal, set decimal to \",\"",
            _ => "",
        };
        format!(": ragged: {count} cell(s), where other rows have {}{advice}", self.width())
    }
}

/// The last line of the comments that start the file. Among them, a line of `#` is a rule if a
/// comment follows it or it closes an earlier rule. Anywhere else it may be a spreadsheet's cell.
fn banner_end(lines: &[Line<'_>], shape: &Shape) -> usize {
    let is_rule = |line: &Line<'_>| is_overflow(line.bytes.trim_ascii());
    let count = lines.iter().take_while(|line| is_rule(line) || shape.is_comment(line)).count();
    let Some(last) = lines[..count].iter().rposition(|line| !is_rule(line)) else { return 0 };
    let is_closed = last + 1 < count && lines[..last].iter().any(is_rule);
    lines[last + usize::from(is_closed)].number
}

/// R gives its row labels, which it quotes, no name at all.
fn names_of(
    header: &Line<'_>,
    rows: &[Line<'_>],
    shape: &Shape,
    holds_ids: bool,
) -> Result<Vec<String>, String> {
    let (mut names, title) = (header.names(), header.last);
    let Some(row) = rows.first() else { return Ok(names) };
    if shape.used == names.len() + 1 && row.bytes.starts_with(b"\"") {
        names.insert(0, String::new());
    } else if shape.used > names.len() || header.used() > shape.width && !holds_ids {
        let labels = match shape.used == names.len() + 1 {
            true => ". If rows start with a label, as R's do, also set id_column to \"0\"",
            false => "",
        };
        return Err(format!(
            "line {title} has {} names, but the rows have {} cells; if it is a title, set \
             skip_lines to {title}{labels}",
            header.used(),
            shape.used
        ));
    }
    Ok(names)
}

/// With no header to go by, the rows must agree with each other.
fn check_rows_alone(rows: &[Line<'_>], shape: &Shape, options: &ReadOptions) -> Result<(), String> {
    let Some(first) = rows.first() else { return Ok(()) };
    let widths: BTreeSet<_> = rows.iter().map(|row| row.cells.len()).collect();
    let (number, is_settled) = (first.last, options.skip_lines.is_some());
    if widths.len() > 2 && 4 * rows.iter().filter(|row| !shape.fits(row)).count() > rows.len() {
        Err("its lines differ in length like those of an adjacency list, which is not read; \
             write one edge, or one full row, on each line"
            .into())
    } else if !is_settled && !shape.fits(first) {
        Err(format!(
            "line {number}: ragged: {} cell(s), where other rows have {}; if it is no row, set \
             skip_lines to {number}",
            first.cells.len(),
            shape.used
        ))
    } else if !is_settled && has_comment_mark(first.bytes) && !is_overflow(first.cells[0]) {
        Err(first
            .doubt(&format!("a comment or a row; set skip_lines to {number}, or to 0 for a row")))
    } else {
        Ok(())
    }
}

/// Some lists of edges start with the counts of nodes and edges. No id is then above the first.
fn possible_count(rows: &[Line<'_>]) -> Option<usize> {
    let ([nodes, edges] | [nodes, _, edges]) = rows.first()?.counts()[..] else { return None };
    let is_node = |cell: &&[u8]| integer(cell).is_some_and(|id| id <= nodes as i128);
    (rows.len() > FEWEST_COUNTED_ROWS && rows[1..].iter().all(|row| is_node(&row.cells[0])))
        .then_some(edges)
}
