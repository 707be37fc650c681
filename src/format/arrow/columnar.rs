//! The tables of anything that comes in Arrow batches, with their raw ids and category labels.

use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, SchemaRef};

use super::columns::{Columns, Selection};
use super::kinds::{Kind, Meaning, UNKNOWN_TYPE, is_text, why_unreadable};
use super::lists::{NULL, Nulls, first_lengths, flatten};
use super::values::{number_bytes, texts};
use crate::format::{Container, IdValues, Ids, Monitor, ReadOptions, Source, holds_unread_numbers};
use crate::memory::fallible;
use crate::os::stop;
use crate::tensor::number::Number;
use crate::{DType, Error, IdMap, Result, TextIds};

/// Rows of ids or labels that are read at a time.
const SCAN_ROWS: usize = 1 << 16;

/// Gets one array after another, and says whether it wants more.
pub(super) type Visit<'a> = dyn FnMut(&ArrayRef) -> Result<bool> + 'a;

/// Record batches, in a file or in memory.
pub(super) trait Batches: Send + Sync + 'static {
    const FORMAT: &'static str;

    /// Reads one column in order. Where it has the choice, it decodes `step` rows at a time.
    fn scan(&self, column: usize, step: usize, visit: &mut Visit<'_>) -> Result<()>;

    /// The table that the selected columns make.
    fn rows(self: &Arc<Self>, selection: &Selection) -> Result<Source>;

    /// The lengths of the lists in the table's first row, which all others must match. Where
    /// nulls are filled, it is the first row that has lists.
    fn measure(&self, selection: &Selection) -> Result<Vec<usize>> {
        let (mut found, mut has_rows) = (None, false);
        if selection.columns[0].kind.depth > 0 {
            self.scan(selection.columns[0].index, 1, &mut |array| {
                (found, has_rows) = (first_lengths(array), true);
                if selection.fill.is_none() {
                    let lengths = found.as_ref().ok_or_else(|| selection.fault(0, 0, NULL))?;
                    // Views can make one row larger than any memory.
                    flatten(&array.slice(0, 1), lengths, Nulls::InValues)
                        .map_err(|(row, cause)| selection.fault(0, row, &cause))?;
                }
                stop::check().map(|()| found.is_none())
            })?;
        }
        let declared: Vec<_> = selection.declared_lengths().collect();
        let Some(found) = found else {
            if has_rows && declared.contains(&None) {
                return Err(selection.fault(0, 0, "every list is null, so rows have no length"));
            }
            return Ok(declared.into_iter().map(Option::unwrap_or_default).collect());
        };
        // Under an empty list there is nothing to measure.
        let (mut lengths, mut is_measured) = (Vec::new(), true);
        for (declared, found) in declared.into_iter().zip(found) {
            if let Some(declared) = declared.filter(|&declared| is_measured && declared != found) {
                let cause = format!("a list of {found} values, where its type has {declared}");
                return Err(selection.fault(0, 0, &cause));
            }
            lengths.push(declared.unwrap_or(found));
            is_measured &= found > 0;
        }
        Ok(lengths)
    }
}

/// Reads through a table that seems to declare more values than its file has, to find the row at
/// fault before memory is allocated for them all.
pub(super) fn checked_by_reading(source: Source) -> Result<Source> {
    source.decode(&Monitor::new(None, 0)).map(|()| source)
}

pub(super) struct Columnar<B> {
    pub columns: Columns,
    pub batches: Arc<B>,
}

impl<B: Batches> Columnar<B> {
    pub(super) fn new(path: &Path, schema: SchemaRef, batches: B) -> Self {
        Self { columns: Columns::new(path, schema), batches: Arc::new(batches) }
    }

    /// Each batch may have a dictionary of its own, so codes come from all of them together.
    fn labels(&self, column: usize) -> Result<IdMap> {
        let (mut labels, mut last) = (IdMap::default(), None::<ArrayRef>);
        self.batches.scan(column, SCAN_ROWS, &mut |array| {
            let values = array.as_any_dictionary().values();
            if last.as_ref().is_none_or(|last| !last.to_data().ptr_eq(&values.to_data())) {
                labels.add_values(&texts(
                    values,
                    (0..values.len()).filter(|&at| values.is_valid(at)),
                )?)?;
                last = Some(values.clone());
            }
            stop::check().map(|()| true)
        })?;
        Ok(labels)
    }

    /// If unreadable columns hold numbers, the one readable column is more likely their ids than
    /// the table. Names, notes and times are left out without that doubt.
    fn doubt_left_out(&self, selection: &Selection) -> Result<()> {
        let picked = &selection.columns[0];
        for name in selection.left_out.iter().filter(|_| picked.kind.depth == 0) {
            let column = self.columns.names.place(name).expect("it is in the schema");
            let field = self.columns.schema.field(column);
            if self.holds_numbers(column, picked.kind.dtype.is_integer())? {
                let (cause, key) = (why_unreadable(field), picked.field.name());
                let reason = format!("column {name:?} {cause}; to read {key:?} alone, give a key");
                return Err(Error::format(&self.columns.path, reason));
            }
        }
        Ok(())
    }

    /// Whether a column has numbers in a form that is not read. With `counts_unknown`, so has one
    /// of any other type that is not read.
    fn holds_numbers(&self, column: usize, counts_unknown: bool) -> Result<bool> {
        let (field, mut holds_numbers) = (self.columns.schema.field(column), false);
        match field.data_type() {
            text if is_text(text) => self.batches.scan(column, 1, &mut |array| {
                let first = texts(array, (0..array.len()).find(|&at| array.is_valid(at)))?;
                holds_numbers = first
                    .iter()
                    .any(|text| holds_unread_numbers(text) && text.parse::<i128>().is_err());
                Ok(false)
            })?,
            DataType::Null if !field.metadata().contains_key(UNKNOWN_TYPE) => {}
            other => {
                holds_numbers = Kind::of(other).is_none() && (counts_unknown || other.is_numeric());
            }
        }
        Ok(holds_numbers)
    }

    fn ids(&self, name: &str) -> Result<Ids> {
        let (path, batches) = (self.columns.path.clone(), Arc::clone(&self.batches));
        let column = self.columns.of_ids(name)?;
        let refuse = move |cause: String| Error::format(&path, cause);
        let (name, data_type) = (name.to_owned(), self.columns.schema.field(column).data_type());
        let integers = match Kind::of(data_type) {
            Some(Kind { meaning: Meaning::Code, .. }) => None,
            Some(Kind { dtype, depth: 0, .. }) if dtype.is_integer() => Some(dtype),
            _ if is_text(data_type) => None,
            _ => {
                let cause = format!("column {name:?} holds {data_type}; ids are integers or text");
                return Err(refuse(cause));
            }
        };
        Ok(Ids::new(move || {
            let mut row = 0;
            let mut ids = match integers {
                Some(DType::U64) => IdValues::Unsigned(Vec::new()),
                Some(_) => IdValues::Signed(Vec::new()),
                None => IdValues::Text(TextIds::new()),
            };
            batches.scan(column, SCAN_ROWS, &mut |array| {
                let nulls = array.logical_nulls();
                if let Some(at) = nulls.and_then(|nulls| nulls.iter().position(|valid| !valid)) {
                    return Err(refuse(format!(
                        "column {name:?}, row {}: the id is null",
                        row + at
                    )));
                }
                row += array.len();
                ids.append(ids_of(array, integers)?)?;
                stop::check().map(|()| true)
            })?;
            Ok(ids)
        }))
    }
}

/// The values of an array that has rows and no nulls: text, or else `integers`.
fn ids_of(array: &ArrayRef, integers: Option<DType>) -> Result<IdValues> {
    let Some(dtype) = integers else {
        return Ok(IdValues::Text(match array.data_type() {
            DataType::Dictionary(..) => {
                let dictionary = array.as_any_dictionary();
                texts(dictionary.values(), dictionary.normalized_keys())?
            }
            _ => texts(array, 0..array.len())?,
        }));
    };
    let bytes = number_bytes(array, std::slice::from_ref(&(0..array.len())), dtype.size())?;
    let ids = bytes.chunks(dtype.size()).map(|id| match Number::read(dtype, id) {
        Number::Integer(id) => id,
        Number::Float(_) => unreachable!("the type is an integer's"),
    });
    Ok(match dtype {
        DType::U64 => IdValues::Unsigned(fallible::collect(ids.map(|id| id as u64))?),
        _ => IdValues::Signed(fallible::collect(ids.map(|id| id as i64))?),
    })
}

impl<B: Batches> Container for Columnar<B> {
    fn format(&self) -> &'static str {
        B::FORMAT
    }

    fn keys(&self) -> Vec<String> {
        self.columns.keys()
    }

    fn has_columns(&self) -> bool {
        true
    }

    fn is_ambiguous(&self, options: &ReadOptions) -> bool {
        self.columns.obvious(options).is_none()
            || self.columns.select(options).is_ok_and(|own| self.doubt_left_out(&own).is_err())
    }

    fn has_unread_numbers(&self, column: &str) -> Result<bool> {
        self.columns.names.place(column).map_or(Ok(false), |at| self.holds_numbers(at, false))
    }

    fn unreadable(&self) -> Vec<(String, String)> {
        self.columns.unreadable()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let ids = options.id_column.as_deref().map(|name| self.ids(name)).transpose()?;
        let mut selection = self.columns.select(options)?;
        self.doubt_left_out(&selection)?;
        if selection.columns[0].kind.meaning == Meaning::Code {
            let labels = || self.labels(selection.columns[0].index);
            selection.categories = Some(options.categories.clone().map_or_else(labels, Ok)?);
        }
        let rows = self.batches.rows(&selection)?;
        let mut source = selection.label(rows);
        source.details.ids = ids;
        Ok(source)
    }
}
