//! CSV and TSV, plain or gzipped: one pass to count the rows, and one to parse them in place.

mod dialect;
mod fields;
mod header;
mod parse;
mod text;

use std::sync::Mutex;

use self::dialect::Dialect;
use self::parse::{Mode, Parser};
use self::text::{Text, records};
use super::source::CHANGED;
use super::{Container, Decode, Input, Monitor, ReadOptions, Sink, Source, Typing, choose};
use crate::error::list;
use crate::os::lock;
use crate::{DType, Layout, Result};

pub(super) struct Csv {
    text: Text,
    dialect: Dialect,
}

impl Csv {
    pub(super) fn open(input: Input, options: &ReadOptions) -> Result<Self> {
        let text = Text::new(input)?;
        let (sample, is_all) = text.sample()?;
        let dialect =
            Dialect::sniff(&sample, is_all, options).map_err(|e| text.input.damaged(e))?;
        Ok(Self { text, dialect })
    }

    fn select(&self, options: &ReadOptions) -> Result<Vec<usize>> {
        let (input, columns) = (&self.text.input, &self.dialect.columns);
        let names: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        let find = |name: &String| match names.iter().filter(|&known| known == name).count() {
            0 | 1 => choose(input.path(), &names, Some(name)),
            count => Err(input.damaged(format!("{count} columns are named {name:?}"))),
        };
        let picked = match (&options.columns, &options.key) {
            (Some(names), _) => names.iter().map(find).collect::<Result<_>>()?,
            (None, Some(key)) => vec![find(key)?],
            (None, None) => self.dialect.obvious().unwrap_or_default(),
        };
        if !picked.is_empty() {
            return Ok(picked);
        }
        let cause = columns.iter().find_map(|column| column.text.clone()).unwrap_or_default();
        Err(input.damaged(format!(
            "{cause}; give a key, or the columns of a row, from {}",
            list(&self.keys())
        )))
    }

    /// Counts the rows of each block, and sees whether every value is an integer.
    fn survey(
        &self,
        parser: &Parser,
        options: &ReadOptions,
        integers: bool,
    ) -> Result<Vec<Survey>> {
        let monitor = Monitor::new(options.progress.as_ref(), self.text.size_hint());
        let surveys = Mutex::new(Vec::new());
        self.text.for_each_block(self.dialect.start, |index, block| {
            let mut survey = Survey { integers, ..Survey::default() };
            let mut lines = records(block);
            for (line, record) in lines.by_ref() {
                if self.dialect.is_empty(record) {
                    let has_cells = !record.iter().all(|byte| self.dialect.is_padding(*byte));
                    survey.pending = survey.pending.or(has_cells.then_some(line));
                    // In one column, Polars and pyarrow write a missing value as a blank line.
                    if has_cells || record.is_empty() && self.dialect.columns.len() == 1 {
                        survey.empty_rows += 1;
                        survey.first_empty.get_or_insert(line);
                    }
                } else {
                    survey.rows += 1;
                    survey.gap = survey.gap.or(survey.pending);
                    survey.integers = survey.integers && parser.has_only_integers(record);
                }
            }
            survey.lines = lines.line;
            lock(&surveys).push((index, survey));
            monitor.advance(block.len())
        })?;
        let mut surveys = std::mem::take(&mut *lock(&surveys));
        surveys.sort_by_key(|(index, _)| *index);
        Ok(surveys.into_iter().map(|(_, survey)| survey).collect())
    }
}

/// What one block holds. Lines count from its start.
#[derive(Default)]
struct Survey {
    rows: usize,
    lines: usize,
    integers: bool,
    /// The first row of empty cells, and the same if data follows it within the block.
    pending: Option<usize>,
    gap: Option<usize>,
    /// Lines that are skipped though they could be rows of missing values, and the first of them.
    empty_rows: usize,
    first_empty: Option<usize>,
}

impl Container for Csv {
    fn format(&self) -> &'static str {
        "csv"
    }

    fn keys(&self) -> Vec<String> {
        let numbers = self.dialect.columns.iter().filter(|column| column.is_data());
        numbers.map(|column| column.name.clone()).collect()
    }

    fn has_columns(&self) -> bool {
        true
    }

    #[cfg(feature = "cli")]
    fn is_ambiguous(&self) -> bool {
        self.dialect.obvious().is_none()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let (input, picked) = (&self.text.input, self.select(options)?);
        let columns = || picked.iter().map(|&index| &self.dialect.columns[index]);
        let mut parser = Parser::new(self.dialect.clone(), &picked)
            .ok_or_else(|| input.damaged("a column is named twice in columns"))?;
        let undecided = options.dtype.is_none() && columns().all(|column| !column.has_floats);
        let surveys = self.survey(&parser, options, undecided)?;

        let (mut blocks, mut row, mut line) = (Vec::new(), 0, self.dialect.first_line);
        let (mut pending, mut first_empty) = (None, None);
        for survey in &surveys {
            let gap = pending.filter(|_| survey.rows > 0).or(survey.gap.map(|at| line + at));
            if let Some(gap) = gap.filter(|_| !options.skip_empty_rows) {
                return Err(input.damaged(format!(
                    "line {gap} has only empty cells. If it is a row, its values are missing; \
                     if it is a spacer, set skip_empty_rows"
                )));
            }
            pending = pending.or(survey.pending.map(|at| line + at));
            first_empty = first_empty.or(survey.first_empty.map(|at| line + at));
            blocks.push(Block { first_row: row, rows: survey.rows, first_line: line });
            (row, line) = (row + survey.rows, line + survey.lines);
        }
        if let Some(first) = first_empty.filter(|_| !options.skip_empty_rows) {
            log::warn!(
                "{}: {} empty row(s) skipped, the first in line {first}. If they are rows of \
                 missing values, fill them; if not, set skip_empty_rows to silence this",
                input.path().display(),
                surveys.iter().map(|survey| survey.empty_rows).sum::<usize>()
            );
        }
        let integers = undecided && surveys.iter().all(|survey| survey.integers);
        let dtype;
        (parser.mode, dtype) = match options.dtype {
            Some(DType::U64) => (Mode::Unsigned, DType::U64),
            Some(dtype) if dtype.is_integer() => (Mode::Signed, DType::I64),
            None if integers && columns().all(|column| column.is_bool) => (Mode::Bool, DType::Bool),
            None if integers => (Mode::Signed, DType::I64),
            _ => (Mode::Float, DType::F64),
        };
        let side_by_side = picked.len() > 1 || options.columns.is_some();
        let layout = Layout::new(&[row, picked.len()][..1 + usize::from(side_by_side)], dtype)?;
        let columns = columns().map(|column| column.name.clone()).collect();
        let (text, row_bytes) = (self.text.clone(), layout.row_bytes());
        let table = Table { text, parser, blocks, row_bytes };
        let source = Source::encoded(input.path(), layout, "it is text", table);
        Ok(Source { typing: Typing::Inferred, columns, ..source })
    }
}

struct Block {
    first_row: usize,
    rows: usize,
    first_line: usize,
}

struct Table {
    text: Text,
    parser: Parser,
    blocks: Vec<Block>,
    row_bytes: usize,
}

impl Decode for Table {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let Self { text, parser, blocks, row_bytes } = self;
        let changed = || text.input.damaged(CHANGED);
        text.for_each_block(parser.dialect.start, |index, bytes| {
            let block = blocks.get(index).ok_or_else(changed)?;
            let mut lines = records(bytes).filter(|(_, record)| !parser.dialect.is_empty(record));
            // Short lines could stand for far more bytes than the block has, so go in steps.
            let step = (super::BATCH_BYTES / row_bytes).max(1);
            for start in (0..block.rows).step_by(step) {
                let (at, count) = (block.first_row + start, step.min(block.rows - start));
                sink.fill(at * row_bytes, count * row_bytes, &mut |out| {
                    out.chunks_mut(*row_bytes).try_for_each(|row| {
                        let (line, record) = lines.next().ok_or_else(changed)?;
                        parser.row(record, row).map_err(|cause| {
                            text.input.damaged(format!("line {}{cause}", block.first_line + line))
                        })
                    })
                })?;
            }
            lines.next().map_or(Ok(()), |_| Err(changed()))
        })
    }
}
