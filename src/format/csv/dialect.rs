//! Working out from the first lines how a file was saved. A true doubt is an error, never a guess.

use std::collections::BTreeSet;
use std::path::Path;

use super::columns::{Column, Role, find_notation};
use super::declared::{self, Matrix};
use super::fields::{Notation, integer};
use super::header::Top;
use super::sample::{Line, MOST_COLUMNS, Sample, Shape};
use super::split::{Splitter, Syntax, has_comment_mark};
use super::text::Blocks;
use super::{names, separator};
use crate::Result;
use crate::format::recognise::is_json;
use crate::format::{Input, Names, ReadOptions};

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
        Self::sniff(sample, options.clone(), content).map_err(|doubt| input.damaged(doubt))
    }

    /// Whatever the file declares becomes an option, and the rest is guessed.
    fn sniff(
        whole: Sample<'_>,
        mut options: ReadOptions,
        content: Content,
    ) -> Result<Self, String> {
        let mut sample = whole.after(options.skip_lines.unwrap_or(0));
        let lines = sample.lines(Syntax::BLANKS, usize::MAX);
        let (matrix, holds_ids) = (declared::matrix(&lines)?, content == Content::Ids);
        let may_be_vectors = !holds_ids
            && options.separator.as_ref().is_none_or(|given| given == " ")
            && options.decimal != Some(',');
        let (mut vectors, mut stated_rows, mut declaring_lines) = (None, None, None);
        if let Some(Matrix { size_line, entries, .. }) = matrix {
            if !holds_ids {
                return Err(format!(
                    "this is a sparse Matrix Market file, which `hostgather import --edges` reads; \
                     for the entries as they are listed, set skip_lines to {size_line}"
                ));
            }
            (stated_rows, declaring_lines) = (Some(entries), Some(size_line));
        } else if let [b's', b'e', b'p', b'=', mark, b'\r' | b'\n', ..] = *sample.text {
            options.separator.get_or_insert(char::from(mark).into());
            sample = sample.after(sample.skipped + 1);
        } else if declared::is_rdf(&lines, holds_ids) {
            // Where blanks set the dots apart, columns can pick the terms.
            if options.columns.is_none()
                || lines.last().is_some_and(|l| l.cells.last() != Some(&&b"."[..]))
            {
                return Err("this is N-Triples or other RDF, which is not read; load it with \
                            rdflib, and save its triples as TSV"
                    .into());
            }
            options.separator = Some(" ".into());
        } else if may_be_vectors {
            if let Some((counted, rows)) = declared::counted_vectors(&lines, &options) {
                (vectors, stated_rows) = (Some(counted), Some(rows));
                declaring_lines = Some(lines[0].number);
            } else {
                // Counts that are skipped, in a file that was cut short, still give the width.
                let all = (sample.skipped == 1).then(|| whole.lines(Syntax::BLANKS, usize::MAX));
                let counted = all.and_then(|all| declared::counted_vectors(&all, &options));
                vectors = counted.map(|c| c.0).or_else(|| declared::bare_vectors(&lines, &options));
                declaring_lines = vectors.map(|_| sample.skipped);
            }
        }
        if let Some(last) = declaring_lines {
            (sample, options.skip_lines, options.header) =
                (sample.after(last), Some(last), Some(false));
        } else if sample.text.iter().take(4096).any(|&byte| byte < b'\t') {
            return Err("it is not text; unpack it if it is a compressed binary file".into());
        } else if is_json(sample.text) {
            return Err("this is JSON, which is not read; save the table as Parquet or .npy".into());
        }
        let syntax = match &options.separator {
            _ if declaring_lines.is_some() => Syntax { vectors, ..Syntax::BLANKS },
            Some(given) => separator::syntax(given, &options)?,
            None => separator::guess(sample, &options)?,
        };
        let found = Self::describe(sample, syntax, &options, content)?;
        Ok(Self { matrix, stated_rows: stated_rows.or(found.stated_rows), ..found })
    }

    fn describe(
        sample: Sample<'_>,
        syntax: Syntax,
        options: &ReadOptions,
        content: Content,
    ) -> Result<Self, String> {
        let (mut lines, holds_ids) = (sample.lines(syntax, usize::MAX), content == Content::Ids);
        if let Some(line) = lines.iter().find(|line| line.cells.len() > MOST_COLUMNS) {
            return Err(format!("line {} is over the limit of {MOST_COLUMNS} cells", line.number));
        }
        lines.retain(|line| line.filled() > 0 || options.is_from_pandas);
        let shape = Shape::of(&lines, holds_ids);
        let is_comment = |line: &mut Line<'_>| syntax.vectors.is_none() && shape.is_comment(line);
        let comments: Vec<_> = lines.extract_if(.., is_comment).collect();

        let top = Top { lines: &lines, shape: &shape, holds_ids, options };
        let is_settled = options.header == Some(false) && options.skip_lines.is_some();
        let (mut first, is_names) = if is_settled { (0, false) } else { top.past_titles()? };
        let lone_count = lines.get(first).map(declared::counts).filter(|counts| counts.len() == 1);
        let stated_rows = lone_count.map(|counts| counts[0]).filter(|_| {
            let is_decimal = lines.iter().all(|line| Notation::any_reads(line.bytes));
            shape.used > 1 && !is_decimal && options.skip_lines.is_none()
        });
        first += usize::from(stated_rows.is_some());
        let above = |line: &Line<'_>| comments.iter().rfind(|own| own.number < line.number);
        let comment =
            lines.get(first).and_then(|row| above(row).filter(|c| c.last + 1 == row.number));
        let commented = comment.and_then(|comment| names_in(comment, syntax, &top));
        let is_header = match (options.header, &commented) {
            (Some(false), _) => false,
            _ if is_names || first == lines.len() => is_names,
            (None, _) if stated_rows.is_some() => false,
            (Some(true), names) => names.is_none(),
            (None, Some(names)) if names::are_usual(names) => false,
            (None, _) => top.numbers_are_names(first)?,
        };
        let rows = lines.split_off(first + usize::from(is_header));
        let header = lines.last().filter(|_| is_header);
        let is_unlike_rows = |header: &&Line<'_>| {
            let is_integer = |cell: &&[u8]| integer(cell).is_some();
            !header.cells.iter().all(is_integer)
                || !rows
                    .iter()
                    .any(|row| row.bytes != header.bytes && row.cells.iter().all(is_integer))
        };
        let header_line = header.filter(is_unlike_rows).map(|header| header.bytes.to_vec());
        // Empty cells above the first row may be a row too, unless titles are padded with them.
        let skipped = match (header, rows.first()) {
            (Some(header), _) => header.last,
            (None, None) => usize::MAX,
            (None, Some(row)) => {
                match lines.last().into_iter().chain(above(row)).map(|l| l.last).max() {
                    Some(_) if shape.width == 1 || lines.iter().any(|l| shape.fits(l)) => {
                        row.number - 1
                    }
                    last => last.unwrap_or(0),
                }
            }
        };
        let rows: Vec<_> =
            rows.into_iter().filter(|r| Some(r.bytes) != header_line.as_deref()).collect();

        let has_numbers = !holds_ids && syntax.vectors.is_none();
        if has_numbers
            && syntax.separator == b','
            && options.separator.is_none()
            && options.decimal.is_none()
        {
            separator::doubt_commas(lines.last(), &rows)?;
        }
        let names = match header {
            Some(header) => names_of(header, &rows, &shape, holds_ids)?,
            None => {
                check_rows_alone(&rows, &shape, syntax, options)?;
                commented.filter(|_| options.header != Some(false)).unwrap_or_default()
            }
        };
        let notation = if has_numbers { find_notation(&rows, options)? } else { Notation::POINT };
        let width = match syntax.vectors {
            Some(vectors) => vectors.width + 1,
            None if rows.is_empty() => names.len(),
            None => shape.width.max(names.len()),
        };
        let mut columns: Vec<_> =
            (0..width).map(|at| Column::of(at, &names, &rows, notation, options)).collect();
        if syntax.vectors.is_some() {
            columns[0].role = Role::Index;
        }
        let Sample { start, skipped, .. } = sample.after(skipped);
        Ok(Self {
            matrix: None,
            has_header: !names.is_empty(),
            possible_count: possible_count(&rows)
                .filter(|_| !is_header && options.skip_lines.is_none()),
            names: columns.iter().map(|column| &column.name).collect(),
            folded: columns.iter().map(|column| column.name.to_lowercase()).collect(),
            columns,
            content,
            syntax,
            notation,
            shape,
            start,
            skipped,
            header_line,
            stated_rows,
        })
    }

    /// The place of the column of that name. People type headers, so failing that, it is the only
    /// one that differs in letter case alone, or else the one of that number.
    pub(crate) fn column(&self, path: &Path, name: &str) -> Result<usize> {
        let folded = name.to_lowercase();
        let is_numbered = || self.names.all().iter().any(|own| own.parse::<usize>().is_ok());
        match (self.names.place(name), self.folded.place(&folded), name.parse()) {
            (None, Some(_), _) => self.folded.column(path, &folded),
            (None, None, Ok(at)) if at < self.columns.len() && !is_numbered() => Ok(at),
            _ => self.names.column(path, name),
        }
    }

    /// The cells that a row must have.
    pub(super) fn width(&self) -> usize {
        self.columns.iter().rposition(|column| column.role != Role::Margin).map_or(0, |at| at + 1)
    }

    /// It goes on from "line N".
    pub(super) fn ragged(&self, record: &[u8], count: usize) -> String {
        let advice = match self.width() {
            _ if self.syntax.has_quotes && record.contains(&b'"') => super::rows::PLAIN_QUOTES,
            1 if Notation::any_reads(record) => "; if its comma is decimal, set decimal to \",\"",
            _ => "",
        };
        format!(": ragged: {count} cell(s), where other rows have {}{advice}", self.width())
    }
}

/// The names in the comment just above the rows, as NumPy and SNAP write them.
fn names_in(comment: &Line<'_>, syntax: Syntax, top: &Top<'_>) -> Option<Vec<String>> {
    let marks = comment.bytes.iter().take_while(|byte| b"#% ".contains(byte)).count();
    let line = Line::new(&comment.bytes[marks..], &Splitter::new(syntax));
    // Any few words are cells where blanks part them.
    let is_plausible = syntax.separator != b' ' || !has_comment_mark(comment.bytes);
    let is_asked = top.options.header == Some(true);
    let is_names = (is_plausible || is_asked) && top.is_names(&line);
    let names = line.names();
    (names.len() == top.shape.width && (is_names || names::are_usual(&names))).then_some(names)
}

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
        return Err(format!(
            "line {title} has {} names, but the rows have {} cells; if it is a title, set \
             skip_lines to {title}",
            header.used(),
            shape.used
        ));
    }
    Ok(names)
}

/// With no header to go by, the rows must agree with each other.
fn check_rows_alone(
    rows: &[Line<'_>],
    shape: &Shape,
    syntax: Syntax,
    options: &ReadOptions,
) -> Result<(), String> {
    let Some(first) = rows.first().filter(|_| syntax.vectors.is_none()) else { return Ok(()) };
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
    } else if !is_settled && has_comment_mark(first.bytes) {
        Err(first
            .doubt(&format!("a comment or a row; set skip_lines to {number}, or to 0 for a row")))
    } else {
        Ok(())
    }
}

/// Some lists of edges start with the counts of nodes and edges. No id is then above the first.
fn possible_count(rows: &[Line<'_>]) -> Option<usize> {
    let counts = declared::counts(rows.first()?);
    let ([nodes, edges] | [nodes, _, edges]) = counts[..] else { return None };
    let is_node = |cell: &&[u8]| integer(cell).is_some_and(|id| id <= nodes as i128);
    (rows.len() > 8 && rows[1..].iter().all(|row| is_node(&row.cells[0]))).then_some(edges)
}
