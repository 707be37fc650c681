//! Telling titles and the header from the first row. A line that may be a row is never passed over.

use std::collections::HashSet;

use super::fields::{Notation, integer, is_text};
use super::names;
use super::sample::{Line, Shape};
use super::split::{Splitter, Syntax, has_comment_mark};
use crate::format::ReadOptions;

/// The fewest names `0,1,2,...` that count as a header. Rows of data often start with `0` or `0,1`.
const FEWEST_COUNTED_NAMES: usize = 3;
const MOST_TITLE_LINES: usize = 8;
/// Where nodes are numbered as they come, so many first edges have no id above `MOST_EARLY_ID`.
const EARLY_EDGES: usize = 3;
const MOST_EARLY_ID: i128 = 20;

/// The first lines of a file, without its comments and empty lines.
pub(super) struct Top<'a> {
    pub lines: &'a [Line<'a>],
    pub shape: &'a Shape,
    pub holds_ids: bool,
    pub options: &'a ReadOptions,
}

/// Where the rows start.
pub(super) struct Start {
    /// A place among the top's lines. Any header is just before it.
    pub first_row: usize,
    pub has_header: bool,
    /// The names in a comment above the first row, as NumPy and SNAP write them.
    pub commented_names: Vec<String>,
    /// The number on a line of its own above the rows, as OpenKE writes it.
    pub stated_rows: Option<usize>,
    /// The lines of the file that come before the rows.
    pub skipped: usize,
}

impl Top<'_> {
    pub(super) fn start(&self, comments: &[Line<'_>], syntax: Syntax) -> Result<Start, String> {
        let Self { lines, shape, options, .. } = *self;
        let is_settled = options.header == Some(false) && options.skip_lines.is_some();
        let (mut first, is_names) = if is_settled { (0, false) } else { self.past_titles()? };
        let is_one_column =
            shape.used < 2 || lines.iter().all(|line| Notation::any_reads(line.bytes));
        let stated_rows = match lines.get(first).map(Line::counts).as_deref() {
            Some(&[count]) if !is_one_column && options.skip_lines.is_none() => Some(count),
            _ => None,
        };
        first += usize::from(stated_rows.is_some());
        let number = lines.get(first).map_or(usize::MAX, |line| line.number);
        let comment = comments.iter().rfind(|comment| comment.number < number);
        let commented_names =
            comment.filter(|own| own.last + 1 == number && options.header != Some(false));
        let commented_names = commented_names.and_then(|own| self.names_in(own, syntax));
        // Above one column, a comment of one word is as likely its header.
        let is_one_word =
            |own: &&Line<'_>| own.bytes.trim_ascii().split(|&b| b == b' ').count() < 3;
        let lone_name =
            comment.filter(|own| shape.width == 1 && own.has_text()).filter(is_one_word);
        if is_names
            && options.header.is_none()
            && lone_name.is_some_and(|name| name.last + 1 == number)
            && lines[first].bytes.split(|&byte| byte == b' ').any(Notation::any_reads)
        {
            return Err(
                lines[first].doubt("a damaged row or a header; for a header, set header to true")
            );
        }
        let has_header = match (options.header, &commented_names) {
            (Some(false), _) => false,
            _ if is_names || first == lines.len() => is_names,
            (Some(true), names) => names.is_none(),
            (None, Some(names)) if names::are_usual(names) => false,
            (None, _) => stated_rows.is_none() && self.numbers_are_names(first)?,
        };
        // Empty cells above the first row may be a row too, unless titles are padded with them.
        let above = lines[..first].last().into_iter().chain(comment).map(|line| line.last).max();
        let is_padded = shape.width == 1 && lone_name.is_none()
            || lines[..first].iter().any(|title| shape.fits(title));
        let skipped = match above {
            _ if has_header => lines[first].last,
            Some(_) if is_padded => number - 1,
            last => last.unwrap_or(0),
        };
        let (first_row, commented_names) =
            (first + usize::from(has_header), commented_names.unwrap_or_default());
        Ok(Start { first_row, has_header, commented_names, stated_rows, skipped })
    }

    fn names_in(&self, comment: &Line<'_>, syntax: Syntax) -> Option<Vec<String>> {
        let marks = comment.bytes.iter().take_while(|byte| b"#% ".contains(byte)).count();
        let split_at = |separator| {
            let splitter = Splitter::new(Syntax { separator, ..syntax });
            let line = Line::new(&comment.bytes[marks..], &splitter);
            let names = Some(line.names()).filter(|names| names.len() == self.shape.width)?;
            // If blanks separate them, any few words of prose would pass for names.
            let may_be_prose = separator == b' ' && has_comment_mark(comment.bytes);
            let is_names = (!may_be_prose || self.asks_for(&names)) && self.is_names(&line);
            (is_names || names::are_usual(&names)).then_some(names)
        };
        // `np.savetxt` writes the header as it was typed, whatever separates the numbers.
        [syntax.separator, b',', b' '].into_iter().find_map(split_at)
    }

    /// Whether the caller says that there is a header, or picks a column by one of `names`.
    fn asks_for(&self, names: &[String]) -> bool {
        let ReadOptions { header, key, columns, id_column, .. } = self.options;
        let mut picked = key.iter().chain(columns.iter().flatten()).chain(id_column);
        let is_named = |picked: &String| names.iter().any(|own| own.eq_ignore_ascii_case(picked));
        *header == Some(true) || picked.any(is_named)
    }

    /// The place of the first line that is no title, and whether it is surely a line of names.
    fn past_titles(&self) -> Result<(usize, bool), String> {
        let Self { lines, shape, options, .. } = *self;
        let is_row = |line: &Line<'_>| shape.is_full(line) && !self.is_names(line);
        let mut end = lines.iter().position(is_row).unwrap_or(lines.len());
        if options.skip_lines.is_some() {
            end = lines[..end].iter().position(|line| shape.fits(line)).map_or(end, |at| at + 1);
        }
        // Among ids that are words, a title can look like a row.
        let is_foreign = |line: &Line<'_>| line.has_text() && !self.recurs(line);
        let set_apart = (end..MOST_TITLE_LINES).find(|&at| self.has_gap_after(at));
        let set_apart = set_apart.filter(|&at| {
            self.holds_ids && options.skip_lines.is_none() && lines[..=at].iter().all(is_foreign)
        });
        match set_apart.filter(|_| !lines[..end].iter().any(|line| shape.is_full(line))) {
            Some(at) if self.is_names(&lines[at + 1]) => return Ok((at + 1, true)),
            Some(at) if !self.has_gap_after(at + 1) => {
                return Err(title_or_row(&lines[end], lines[at + 1].number - 1));
            }
            _ => {}
        }
        let full = || (0..end).filter(|&at| shape.is_full(&lines[at]));
        let header = (full().find(|&at| !self.has_gap_after(at)).or(full().next()))
            .or_else(|| (0..end).rfind(|&at| self.lacks_or_adds_a_name(at)));
        let Some(at) = header else { return Ok((self.count_titles(end)?, false)) };
        let is_heading =
            |line: &&Line<'_>| shape.any(line, is_text) && !shape.any(line, |cell| !is_text(cell));
        match lines.get(at + 1).filter(is_heading).filter(|next| next.bytes != lines[at].bytes) {
            Some(next) if options.header != Some(false) => Err(next.doubt(&format!(
                "a damaged row under the header in line {}, or a heading; set skip_lines to {}",
                lines[at].number,
                next.number - usize::from(shape.is_full(next))
            ))),
            _ => Ok((at, true)),
        }
    }

    fn has_gap_after(&self, at: usize) -> bool {
        self.lines.get(at + 1).is_some_and(|next| next.number > self.lines[at].last + 1)
    }

    /// Whether it has words where rows have numbers, or else the usual names of an edge's columns.
    fn is_names(&self, line: &Line<'_>) -> bool {
        let is_words = match self.shape.has_numbers() {
            true => self.shape.any(line, is_text) && !self.shape.any(line, Notation::any_reads),
            false if self.holds_ids => names::are_usual(&line.names()),
            false => line.has_text(),
        };
        is_words && !(self.holds_ids && self.recurs(line))
    }

    /// Whether a different line has one of its cells.
    fn recurs(&self, line: &Line<'_>) -> bool {
        let others = self.lines.iter().filter(|other| other.bytes != line.bytes);
        let own: HashSet<_> = line.cells.iter().filter(|cell| !cell.is_empty()).collect();
        others.flat_map(|other| &other.cells).any(|cell| own.contains(cell))
    }

    /// R gives its row labels no name. Unless told not to, it quotes them, but not its numbers.
    fn lacks_or_adds_a_name(&self, at: usize) -> bool {
        let (line, shape) = (&self.lines[at], self.shape);
        let is_quoted = |line: &Line<'_>| line.bytes.starts_with(b"\"");
        let is_from_r = |next: &Line<'_>| is_quoted(next) && !next.bytes.ends_with(b"\"");
        let may_add = line.bytes.iter().any(|byte| b",;|\t".contains(byte));
        let is_label = |labels: &mut HashSet<_>, row: &Line<'_>| {
            row.cells.len() == 2 && integer(row.cells[0]).is_some_and(|label| labels.insert(label))
        };
        let (mut labels, below) = (HashSet::new(), &self.lines[at + 1..]);
        (line.filled() > 1
            || is_quoted(line) && below.first().is_some_and(is_from_r)
            || !self.holds_ids
                && line.cells.len() == 1
                && below.iter().all(|row| is_label(&mut labels, row)))
            && (shape.filled.saturating_sub(1)..=shape.width + usize::from(may_add))
                .contains(&line.filled())
            && (!self.has_gap_after(at) || self.has_gap_after(at + 1))
            && self.is_names(line)
    }

    /// The titles among the lines above the full row at `end`, where there is no header.
    fn count_titles(&self, end: usize) -> Result<usize, String> {
        let Self { lines, shape, options, .. } = *self;
        let is_settled = options.skip_lines.is_some();
        let worded = lines[..end].iter().take_while(|line| line.has_text()).count();
        let gap = (0..worded).rfind(|&at| self.has_gap_after(at) && !self.has_gap_after(at + 1));
        for (at, line) in lines[..worded].iter().enumerate() {
            // A title may hold a number, as in "Exported, 2024".
            let is_prose = match shape.has_numbers() {
                true if shape.numeric[0] && is_text(line.cells[0]) => true,
                true => !shape.any(line, Notation::any_reads),
                false => line.filled() == 1,
            };
            match [!shape.fits(line), is_prose, Some(at) <= gap].map(u8::from).iter().sum() {
                2u8.. if !(is_settled && shape.fits(line)) => {}
                1 if !is_settled && options.header != Some(true) => {
                    let last = gap.filter(|&gap| gap >= at).map(|gap| lines[gap + 1].number - 1);
                    return Err(title_or_row(line, last.unwrap_or(line.last)));
                }
                _ => return Ok(at),
            }
        }
        Ok(worded)
    }

    /// Whether the line at `at`, which has numbers in it, is a header. pandas names its columns 0,
    /// 1, 2 unless it is told otherwise.
    pub(super) fn numbers_are_names(&self, at: usize) -> Result<bool, String> {
        let (line, below, shape) = (&self.lines[at], &self.lines[at + 1..], self.shape);
        let places = || (0..line.cells.len()).filter(|&at| Notation::any_reads(line.cells[at]));
        let under = |at: usize| below.iter().filter_map(move |row| row.cells.get(at).copied());
        let is_at = |cell: &[u8], place: usize| cell == place.to_string().as_bytes();
        if below.is_empty() && !line.has_text() || !shape.fits(line) {
            return Ok(false);
        }
        let (count, has_text) = (places().count(), shape.any(line, is_text));
        let counts = count > 0 && places().enumerate().all(|(n, at)| is_at(line.cells[at], n));
        let is_over_words = places().any(|at| under(at).all(is_text)) && !below.is_empty();
        let mut others = below.iter().filter(|row| row.bytes != line.bytes).peekable();
        let has_integer = |row: &Line<'_>| row.cells.iter().any(|cell| integer(cell).is_some());
        let no_integers = others.peek().is_some() && !others.any(has_integer);
        let has_index = line.cells[0].is_empty() && under(0).any(|cell| !cell.is_empty());
        let is_clear = count >= FEWEST_COUNTED_NAMES && (no_integers || is_over_words)
            || is_over_words && !shape.has_numbers();
        if counts && (has_text || has_index || is_clear)
            || has_index && under(0).enumerate().all(|(row, cell)| is_at(cell, row))
        {
            return Ok(true);
        }
        // Rising integers above floats, such as years. Some writers leave the point out of a whole
        // float, so above those the integers must be a run.
        let values: Vec<_> = places().map(|at| integer(line.cells[at])).collect();
        let is_float = |cell| Notation::any_reads(cell) && integer(cell).is_none();
        let is_run = values.is_sorted_by(|a, b| a.zip(*b).is_some_and(|(a, b)| a.abs_diff(b) == 1));
        let rises = count > 1
            && values.is_sorted_by(|a, b| a.is_some() && a < b)
            && places().all(|at| under(at).any(is_float))
            && (is_run || no_integers);
        // Edges that are sorted, or numbered as they come, often start with 0,1. In a sorted list it
        // comes after any 0,0. In another, the next edges have low ids or share a node with it.
        let is_high = |at: usize| {
            under(at).next().and_then(integer).is_some_and(|id| id > line.cells.len() as i128)
        };
        let ids = |at: usize| under(at).filter_map(integer);
        let is_sorted_by =
            |at: usize| integer(line.cells[at]).into_iter().chain(ids(at)).is_sorted();
        let is_far = |row: &Line<'_>| {
            let ids = || places().filter_map(|at| integer(row.cells.get(at)?));
            ids().any(|id| id > MOST_EARLY_ID) && ids().all(|id| id > 1)
        };
        let is_odd_edge = below.first().is_some_and(|next| next.counts() == [0, 0])
            && is_sorted_by(0)
            || is_over_words
            || places().all(is_high)
            || below.iter().take(EARLY_EDGES).any(is_far) && !places().any(is_sorted_by);
        match has_text || rises || counts && !below.is_empty() && (is_odd_edge || !self.holds_ids) {
            true => Err(line.doubt("a header or data; set header to true or false")),
            false => Ok(false),
        }
    }
}

/// `last` is where the titles would end.
fn title_or_row(line: &Line<'_>, last: usize) -> String {
    line.doubt(&format!("a title or a row; set skip_lines to {last}, or to 0 for a row"))
}
