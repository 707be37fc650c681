//! Delimited text as a table of numbers, with its raw ids.

use std::sync::Arc;

use super::columns::Column;
use super::dialect::{Content, Dialect};
use super::fields::quote;
use super::parse::Parser;
use super::rows::Rows;
use crate::error::list;
use crate::format::source::CHANGED;
use crate::format::{BATCH_BYTES, Container, Decode, IdValues, Ids, Input, ReadOptions};
use crate::format::{Sink, Source, Typing, word_as_text};
use crate::tensor::number::Number;
use crate::{DType, Error, Layout, Result, TextIds};

pub(in crate::format) struct Csv {
    input: Input,
    dialect: Arc<Dialect>,
}

impl Csv {
    pub(in crate::format) fn open(input: Input, options: &ReadOptions) -> Result<Self> {
        let dialect = Arc::new(Dialect::of(&input, options, Content::Numbers)?);
        match dialect.columns.is_empty() {
            true => Err(input.damaged("it has no rows, only comments, titles or skipped lines")),
            false => Ok(Self { input, dialect }),
        }
    }

    /// The columns that could be in a table, each with its place.
    fn data(&self, options: &ReadOptions) -> impl Iterator<Item = (usize, &Column)> {
        let find = |name: &String| self.dialect.column(self.input.path(), name).ok();
        let ids = options.id_column.as_ref().and_then(find);
        let columns = self.dialect.columns.iter().enumerate();
        columns.filter(move |(at, column)| column.is_data() && Some(*at) != ids)
    }

    /// The columns that make the table when none is named, if that is beyond doubt.
    fn obvious(&self, options: &ReadOptions) -> Option<Vec<usize>> {
        let numbers = self.data(options).filter(|(_, column)| !column.is_labels);
        let (places, columns): (Vec<_>, Vec<_>) = numbers.unzip();
        let is_all = places.len() == self.data(options).count() && !places.is_empty();
        let is_read =
            |column: &&Column| column.text.is_none() || self.dialect.syntax.vectors.is_some();
        ((places.len() == 1 || is_all) && columns.iter().all(is_read)).then_some(places)
    }

    fn ask_for_columns(&self, options: &ReadOptions) -> Error {
        let columns = || self.data(options).map(|(_, column)| column);
        let texts = columns().filter_map(|column| Some((column.is_labels, column.text.as_ref()?)));
        let cause =
            texts.min_by_key(|text| text.0).map_or("no column holds numbers", |text| text.1);
        let clean = columns().filter(|column| column.text.is_none());
        self.input.damaged(match clean.map(|column| column.name.clone()).collect::<Vec<_>>() {
            names if names.is_empty() => cause.into(),
            names => format!(
                "{cause}; give id_column if it holds raw ids, or else a key, or the columns of a \
                 row, from {}",
                list(&names)
            ),
        })
    }
}

/// A column with both numbers and text counts as numbers, so that damage is an error.
fn is_numbers(column: &Column) -> bool {
    column.has_numbers || column.text.is_none()
}

impl Container for Csv {
    fn format(&self) -> &'static str {
        "csv"
    }

    fn keys(&self) -> Vec<String> {
        let columns = self.dialect.columns.iter().filter(|c| c.is_data() && is_numbers(c));
        columns.map(|column| column.name.clone()).collect()
    }

    fn has_columns(&self) -> bool {
        true
    }

    fn is_ambiguous(&self, options: &ReadOptions) -> bool {
        let is_damaged = |(_, column): (_, &Column)| column.has_numbers && column.text.is_some();
        self.obvious(options).is_none()
            && !(self.data(options).any(is_damaged) && self.data(options).all(|c| is_numbers(c.1)))
    }

    fn has_unread_numbers(&self, column: &str) -> Result<bool> {
        Ok(self.dialect.columns.iter().any(|own| own.name == column && !own.is_labels))
    }

    fn unreadable(&self) -> Vec<(String, String)> {
        let columns = self.dialect.columns.iter().filter(|c| c.is_data() && !is_numbers(c));
        columns.filter_map(|column| Some((column.name.clone(), column.text.clone()?))).collect()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let Self { input, dialect } = self;
        let find = |name: &String| dialect.column(input.path(), name);
        let ids = options.id_column.as_ref().map(find).transpose()?;
        let is_unasked = options.columns.is_none() && options.key.is_none();
        let picked = match &options.columns {
            _ if is_unasked => self.obvious(options).unwrap_or_default(),
            Some(names) => names.iter().map(find).collect::<Result<_>>()?,
            None => options.key.iter().map(find).collect::<Result<_>>()?,
        };
        let mut slots = vec![None; dialect.columns.len()];
        if !(0..).zip(&picked).all(|(slot, &at)| slots[at].replace(slot).is_none()) {
            return Err(input.damaged("a column is named twice in columns"));
        }
        let columns = || picked.iter().map(|&at| &dialect.columns[at]);
        let is_vectors = dialect.syntax.vectors.is_some() && is_unasked;
        let is_decided = is_vectors || options.dtype.is_some() || columns().any(|c| c.has_floats);
        let fill = options.fill.or(options.is_from_pandas.then_some(Number::Float(f64::NAN)));
        let mut parser = Parser { dialect: Arc::clone(dialect), dtype: DType::F64, fill, slots };
        // A total or a stray quote may be why no column is obvious, so those come first.
        let rows = Rows::count(input, dialect, options, |record, splitter| {
            is_decided || !parser.has_only_integers(record, splitter)
        })?;
        if picked.is_empty() {
            return Err(self.ask_for_columns(options));
        }
        parser.dtype = match options.dtype {
            Some(DType::U64) => DType::U64,
            Some(dtype) if dtype.is_integer() => DType::I64,
            None if is_vectors => DType::F32,
            _ if is_decided || rows.has_floats => DType::F64,
            _ if columns().all(|column| column.is_bool) => DType::Bool,
            _ => DType::I64,
        };
        let side_by_side = picked.len() > 1 || options.columns.is_some() || is_vectors;
        let shape = &[rows.len(), picked.len()][..1 + usize::from(side_by_side)];
        let layout = Layout::new(shape, parser.dtype)?;
        let table = Arc::new(Table { rows, parser, row_bytes: layout.row_bytes() });
        let mut source = Source::encoded(input.path(), layout, "it is text", Arc::clone(&table));
        source.details.ids =
            ids.or(is_vectors.then_some(0)).map(|column| Ids::new(move || table.ids(column)));
        let labels = self.data(options).filter(|(_, column)| is_unasked && column.is_labels);
        source.details.left_out = labels.map(|(_, column)| column.name.clone()).collect();
        let columns = columns().map(|column| column.name.clone()).collect();
        Ok(Source { typing: Typing::Inferred, columns, ..source })
    }
}

struct Table {
    rows: Rows,
    parser: Parser,
    row_bytes: usize,
}

impl Table {
    fn ids(&self, column: usize) -> Result<IdValues> {
        let dialect = &self.parser.dialect;
        let are_words = dialect.syntax.vectors.is_some() && column == 0;
        let kind = if are_words { IdValues::Words } else { IdValues::Cells };
        let blocks = self.rows.map(|_, rows, splitter| {
            let mut ids = TextIds::new();
            for (line, record) in rows {
                let cell = splitter.cells_as_written(record).nth(column).unwrap_or_default();
                match str::from_utf8(&splitter.text(cell)) {
                    Ok(id) if !id.is_empty() => ids.push(id)?,
                    _ if are_words => ids.push(&word_as_text(cell))?,
                    _ => {
                        let (name, id) = (&dialect.columns[column].name, quote(cell));
                        let cause = format!(", column {name:?}: the id {id} is empty or not UTF-8");
                        return Err(self.rows.fault(line, record, &cause));
                    }
                }
            }
            Ok(kind(ids))
        })?;
        let mut all = kind(TextIds::new());
        blocks.into_iter().try_for_each(|ids| all.append(ids)).map(|()| all)
    }
}

impl Decode for Arc<Table> {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let Table { rows, parser, row_bytes } = &**self;
        // Short lines could stand for far more bytes than the block has, so go in steps.
        let step = (BATCH_BYTES / row_bytes).max(1);
        let blocks = rows.map(|range, records, splitter| {
            range.clone().step_by(step).try_for_each(|at| {
                sink.fill(at * row_bytes, step.min(range.end - at) * row_bytes, &mut |out| {
                    out.chunks_mut(*row_bytes).try_for_each(|row| {
                        let (line, record) =
                            records.next().ok_or_else(|| rows.input.damaged(CHANGED))?;
                        let parsed = parser.row(record, splitter, row);
                        parsed.map_err(|cause| rows.fault(line, record, &cause))
                    })
                })
            })
        });
        blocks.map(drop)
    }
}
