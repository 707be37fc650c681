//! Which records are rows: one pass counts them and notes what is doubtful, and others read them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::columns::Role;
use super::dialect::{Content, Dialect};
use super::fields::{Notation, is_text};
use super::sample::Line;
use super::split::{BYTE_ORDER_MARK, Splitter, Syntax};
use super::text::Blocks;
use crate::format::source::CHANGED;
use crate::format::{Input, Monitor, ReadOptions};
use crate::{Error, Result};

const TOTALS: [&str; 9] =
    ["total", "totals", "grand total", "subtotal", "sum", "average", "mean", "summe", "gesamt"];
pub(super) const PLAIN_QUOTES: &str = "; if quotes are plain characters here, set quotes to false";

/// The records of a block that are rows, each with its line.
pub(super) type Records<'a> = dyn Iterator<Item = (usize, &'a [u8])> + 'a;

pub(crate) struct Rows {
    pub(super) input: Input,
    dialect: Arc<Dialect>,
    /// What a line of empty cells is, and a blank line in a file of one column, which is how Polars
    /// and pyarrow write a null.
    empty: Kind,
    /// The first row and the first line of each block, and the end of the last.
    starts: Vec<(usize, usize)>,
    /// The line of the last row, and the line where the footer starts.
    last_line: usize,
    end_line: usize,
    pub(super) has_floats: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Row,
    /// A row that has only the fill.
    Filled,
    /// A row of missing values, or a spacer.
    Doubtful,
    Skipped,
}

/// What the first pass finds in a block. Rows and lines count from its start.
#[derive(Default)]
struct Survey {
    rows: usize,
    lines: usize,
    /// The line of the last row with a value, the rows before it, and whether it looks like a sum.
    last: Option<(usize, usize, bool)>,
    first_float: Option<usize>,
    first_doubtful: Option<usize>,
    stray_quote: Option<(usize, &'static str)>,
}

impl Rows {
    /// Fails if the file as a whole could be read in two ways. `has_float` looks at each row, until
    /// it finds one.
    pub(super) fn count(
        input: &Input,
        dialect: &Arc<Dialect>,
        options: &ReadOptions,
        has_float: impl Fn(&[u8], &Splitter) -> bool + Sync,
    ) -> Result<Self> {
        // An empty row has no id, so among ids it can only be a spacer.
        let has_ids = dialect.content == Content::Ids
            || options.id_column.is_some()
            || dialect.columns.iter().any(|column| column.role == Role::Index);
        let empty = match options.fill.is_some() || options.is_from_pandas {
            _ if options.skip_empty_rows || has_ids => Kind::Skipped,
            true => Kind::Filled,
            false => Kind::Doubtful,
        };
        let (input, dialect, starts) = (input.clone(), Arc::clone(dialect), Vec::new());
        let (last_line, end_line, has_floats) = (0, usize::MAX, false);
        let mut this = Self { input, dialect, empty, starts, last_line, end_line, has_floats };
        // This pass is not the whole of the work, so it claims no total.
        let monitor = Monitor::new(options.progress.as_ref(), 0);
        let surveys = this.blocks()?.map(|_, block, splitter| {
            monitor.advance(block.len()).map(|()| this.survey(block, splitter, &has_float))
        })?;
        let mut whole = Survey { lines: this.dialect.skipped + 1, ..Survey::default() };
        for next in surveys {
            let Survey { rows, lines, .. } = whole;
            this.starts.push((rows, lines));
            whole = Survey {
                rows: rows + next.rows,
                lines: lines + next.lines,
                last: next.last.map(|last| (lines + last.0, rows + last.1, last.2)).or(whole.last),
                first_float: whole.first_float.or(next.first_float.map(|at| lines + at)),
                first_doubtful: whole.first_doubtful.or(next.first_doubtful.map(|at| lines + at)),
                stray_quote: whole.stray_quote.or(next.stray_quote.map(|q| (lines + q.0, q.1))),
            };
        }
        if let Some((line, rows, _)) = whole.last.filter(|_| options.footer == Some(true)) {
            (this.end_line, whole.rows) = (line, rows);
        }
        this.starts.push((whole.rows, whole.lines));
        this.starts.iter_mut().for_each(|start| start.0 = start.0.min(whole.rows));
        this.last_line = whole.last.map_or(0, |last| last.0);
        this.has_floats = whole.first_float.is_some_and(|line| line < this.end_line);
        this.check(&whole, options).map_err(|doubt| this.input.damaged(doubt))?;
        Ok(this)
    }

    /// Like [`count`](Self::count), for rows that are read as text.
    pub(crate) fn of_ids(
        input: &Input,
        dialect: Arc<Dialect>,
        options: &ReadOptions,
    ) -> Result<Self> {
        Self::count(input, &dialect, options, |_, _| true)
    }

    pub(crate) fn len(&self) -> usize {
        self.starts.last().map_or(0, |end| end.0)
    }

    fn blocks(&self) -> Result<Blocks<'_>> {
        Blocks::new(&self.input, self.dialect.start, self.dialect.syntax)
    }

    #[inline]
    fn kind(&self, record: &[u8], splitter: &Splitter) -> Kind {
        match (record, self.dialect.header_line.as_deref()) {
            // Most records are told by their first byte.
            ([first @ (b'0'..=b'9' | b'-'), ..], header)
                if header.is_none_or(|own| own[0] != *first) =>
            {
                Kind::Row
            }
            _ => self.kind_of_any(record, splitter),
        }
    }

    fn kind_of_any(&self, record: &[u8], splitter: &Splitter) -> Kind {
        let Dialect { syntax, header_line, shape, columns, .. } = &*self.dialect;
        let mut marks = record.iter().filter(|&&byte| !syntax.is_padding(byte));
        let is_header = |header: &[u8]| {
            record == header || record.strip_prefix(BYTE_ORDER_MARK) == Some(header)
        };
        match marks.clone().next() {
            None if columns.len() == 1 && record.is_empty() => self.empty,
            None => Kind::Skipped,
            _ if marks.all(|&byte| byte == syntax.separator || byte == b'"') => self.empty,
            _ if header_line.as_deref().is_some_and(is_header) => Kind::Skipped,
            Some(b'#' | b'%')
                if syntax.vectors.is_none() && shape.is_comment(&Line::new(record, splitter)) =>
            {
                Kind::Skipped
            }
            _ => Kind::Row,
        }
    }

    fn survey(
        &self,
        block: &[u8],
        splitter: &Splitter,
        has_float: impl Fn(&[u8], &Splitter) -> bool,
    ) -> Survey {
        let (mut survey, mut records, mut last) =
            (Survey::default(), splitter.records(block), None);
        let unquoted = Splitter::new(Syntax { has_quotes: false, ..splitter.syntax });
        let is_like_row = |line: &[u8]| {
            let (line, shape) = (Line::new(line, &unquoted), &self.dialect.shape);
            shape.fits(&line) && !shape.any(&line, is_text) && shape.any(&line, Notation::any_reads)
        };
        while let Some((line, record)) = records.next() {
            match self.kind(record, splitter) {
                Kind::Row => last = Some((line, survey.rows, record)),
                Kind::Filled => {}
                Kind::Doubtful => {
                    survey.first_doubtful.get_or_insert(line);
                    continue;
                }
                Kind::Skipped => continue,
            }
            survey.rows += 1;
            if survey.first_float.is_none() && has_float(record, splitter) {
                survey.first_float = Some(line);
            }
            if records.has_open_quote || records.line > line + 1 {
                // An unclosed quote is harmless on the last line, where it can swallow no other
                // row.
                let mut lines = record.trim_ascii_end().split(|byte| b"\r\n".contains(byte));
                let fault = match records.has_open_quote {
                    true => lines.nth(1).map(|_| "a quote never closes"),
                    false => (lines.all(|line| line.is_empty() || is_like_row(line)))
                        .then_some("a quoted cell runs on over lines that look like rows"),
                };
                survey.stray_quote = survey.stray_quote.or(fault.map(|fault| (line, fault)));
            }
        }
        let last = last.map(|(line, rows, record)| (line, rows, self.is_total(record, splitter)));
        Survey { lines: records.line, last, ..survey }
    }

    fn is_total(&self, record: &[u8], splitter: &Splitter) -> bool {
        let mut words = splitter.cells(record).filter(|cell| is_text(cell));
        let label = words.next().map(|label| label.strip_suffix(b":").unwrap_or(label));
        let is_label =
            |word: &&str| label.is_some_and(|own| own.eq_ignore_ascii_case(word.as_ref()));
        TOTALS.iter().any(is_label)
            && self.dialect.syntax.vectors.is_none()
            && (self.dialect.content == Content::Numbers || words.next().is_none())
    }

    fn check(&self, whole: &Survey, options: &ReadOptions) -> Result<(), String> {
        let (dialect, rows) = (&self.dialect, whole.rows);
        // Editors add blank lines at the end. Tools that write a null as one also write a header.
        let may_end_in_null = dialect.columns.len() > 1 || dialect.header_line.is_some();
        let is_doubtful =
            |&line: &usize| line < self.last_line || may_end_in_null && line < self.end_line;
        if let Some((line, fault)) = whole.stray_quote.filter(|_| options.quotes.is_none()) {
            Err(format!("line {line}: {fault}{PLAIN_QUOTES}"))
        } else if let (Some((line, _, true)), None) = (whole.last, options.footer) {
            Err(format!(
                "line {line} looks like a total; set footer to true to leave it out, or to false \
                 if it is a row"
            ))
        } else if let Some(line) = whole.first_doubtful.filter(is_doubtful) {
            Err(format!(
                "line {line} is empty. If it is a row, set fill= for its missing values; if it is \
                 a spacer, set skip_empty_rows"
            ))
        } else if let Some(stated) = dialect.stated_rows.filter(|&stated| stated != rows) {
            let line = dialect.skipped;
            Err(format!(
                "line {line} counts {stated} rows, but there are {rows}; if none is missing, set \
                 skip_lines to {line}"
            ))
        } else if dialect.possible_count.is_some_and(|count| count == rows.wrapping_sub(1)) {
            let line = dialect.skipped + 1;
            Err(format!(
                "line {line} could count the rows below it, or be one; set skip_lines to {line}, or \
                 to 0 for a row"
            ))
        } else {
            Ok(())
        }
    }

    /// Gives `visit` the rows of one block, all of which it must take.
    fn visit<T>(
        &self,
        index: usize,
        block: &[u8],
        splitter: &Splitter,
        visit: impl FnOnce(Range<usize>, &mut Records<'_>) -> Result<T>,
    ) -> Result<T> {
        let Some(&[(start, first), (end, _)]) = self.starts.get(index..index + 2) else {
            return Err(self.input.damaged(CHANGED));
        };
        let records = splitter.records(block).map(|(line, record)| (first + line, record));
        let mut rows = records.filter(|&(line, record)| {
            line < self.end_line && matches!(self.kind(record, splitter), Kind::Row | Kind::Filled)
        });
        let result = visit(start..end, &mut rows)?;
        rows.next().map_or(Ok(result), |_| Err(self.input.damaged(CHANGED)))
    }

    /// Visits the blocks on every thread, each with its range of rows.
    pub(super) fn map<T: Send>(
        &self,
        visit: impl Fn(Range<usize>, &mut Records<'_>, &Splitter) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.blocks()?.map(|index, block, splitter| {
            self.visit(index, block, splitter, |range, rows| visit(range, rows, splitter))
        })
    }

    /// Gives `visit` each row in order: its line, and the text in the `picked` columns.
    pub(crate) fn for_each(
        &self,
        picked: &[usize],
        mut visit: impl FnMut(usize, &[Cow<'_, [u8]>]) -> Result<()>,
    ) -> Result<()> {
        let (mut blocks, mut block, mut index) = (self.blocks()?, Vec::new(), 0);
        let (columns, splitter) = (&self.dialect.columns, Splitter::new(self.dialect.syntax));
        // Columns that are left out may be empty, and so missing from the end.
        let least = picked.iter().max().map_or(0, |last| last + 1);
        let is_stray = |(at, cell): (usize, &&[u8])| {
            !matches!(*cell, b"" | b"\"\"")
                && columns.get(at).is_none_or(|c| c.role == Role::Margin)
        };
        while blocks.next(&mut block)? {
            self.visit(index, &block, &splitter, |_, rows| {
                let (mut cells, mut texts) = (Vec::new(), Vec::new());
                for (line, record) in rows {
                    cells.clear();
                    cells.extend(splitter.cells_as_written(record));
                    if cells.len() < least || cells.iter().enumerate().any(is_stray) {
                        return Err(self.fault(
                            line,
                            record,
                            &self.dialect.ragged(record, cells.len()),
                        ));
                    }
                    texts.clear();
                    texts.extend(picked.iter().map(|&at| splitter.text(cells[at])));
                    visit(line, &texts)?;
                }
                Ok(())
            })?;
            index += 1;
        }
        Ok(())
    }

    /// `cause` follows "line N".
    pub(super) fn fault(&self, line: usize, record: &[u8], cause: &str) -> Error {
        let mut words = record.split(|&byte| self.dialect.syntax.parts_cells(byte));
        let is_note = line == self.last_line && !words.any(Notation::any_reads);
        let advice = if is_note { "; if the line is a note, set footer to true" } else { "" };
        self.input.damaged(format!("line {line}{cause}{advice}"))
    }
}
