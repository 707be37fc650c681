//! Which columns of a schema make up the table.

use std::path::{Path, PathBuf};

use arrow_schema::{DataType, Field, FieldRef, Schema};
use serde_json::Value;

use crate::error::list;
use crate::format::{Decode, ReadOptions, Source, Typing, choose};
use crate::{DType, Error, Layout, Result};

const MOST_LIST_DEPTH: usize = 32;

/// The types that Arrow and we both have.
pub(super) const NUMBERS: [(DataType, DType); 12] = [
    (DataType::Boolean, DType::Bool),
    (DataType::Int8, DType::I8),
    (DataType::Int16, DType::I16),
    (DataType::Int32, DType::I32),
    (DataType::Int64, DType::I64),
    (DataType::UInt8, DType::U8),
    (DataType::UInt16, DType::U16),
    (DataType::UInt32, DType::U32),
    (DataType::UInt64, DType::U64),
    (DataType::Float16, DType::F16),
    (DataType::Float32, DType::F32),
    (DataType::Float64, DType::F64),
];

/// The element of a list of any kind.
pub(super) fn item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::FixedSizeList(item, _)
        | DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => Some(item),
        _ => None,
    }
}

/// The number type at the bottom of a column, and how many lists it is in.
pub(super) fn element(mut data_type: &DataType) -> Option<(DType, usize)> {
    for depth in 0..=MOST_LIST_DEPTH {
        match item(data_type) {
            Some(item) => data_type = item.data_type(),
            None => return NUMBERS.iter().find(|n| n.0 == *data_type).map(|n| (n.1, depth)),
        }
    }
    None
}

/// The names of the columns that can be read.
pub(super) fn keys(schema: &Schema) -> Vec<String> {
    let readable = schema.fields().iter().filter(|field| element(field.data_type()).is_some());
    readable.map(|field| field.name().clone()).collect()
}

/// The columns that make the table when none is named, if that is beyond doubt.
pub(super) fn obvious(schema: &Schema) -> Option<Vec<usize>> {
    let pandas = schema.metadata().get("pandas").and_then(|text| text.parse::<Value>().ok());
    let index = pandas.as_ref().and_then(|pandas| pandas["index_columns"].as_array());
    let is_index = |name: &str| index.is_some_and(|names| names.iter().any(|known| known == name));
    let fields = schema.fields().iter().enumerate().filter(|(_, field)| !is_index(field.name()));
    let kinds: Vec<_> = fields.map(|(at, field)| (at, element(field.data_type()))).collect();
    let readable: Vec<_> =
        kinds.iter().filter(|kind| kind.1.is_some()).map(|kind| kind.0).collect();
    let all_numbers = !kinds.is_empty() && kinds.iter().all(|kind| matches!(kind.1, Some((_, 0))));
    (readable.len() == 1 || all_numbers).then_some(readable)
}

/// One column of numbers or lists, or several of numbers.
#[derive(Clone)]
pub(super) struct Selection {
    pub path: PathBuf,
    /// Places in the schema, in the row's order.
    pub indices: Vec<usize>,
    pub fields: Vec<FieldRef>,
    pub dtype: DType,
    /// Whether the columns have different types, of which `dtype` holds them all.
    pub mixed: bool,
    /// Whether the columns count as an axis.
    side_by_side: bool,
}

impl Selection {
    pub(super) fn new(path: &Path, schema: &Schema, options: &ReadOptions) -> Result<Self> {
        let names: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
        let find = |name: &String| match names.iter().filter(|&known| known == name).count() {
            0 | 1 => choose(path, &names, Some(name)),
            count => Err(Error::format(path, format!("{count} columns are named {name:?}"))),
        };
        let indices = match (&options.columns, &options.key) {
            (Some(columns), _) => columns.iter().map(find).collect::<Result<_>>()?,
            (None, Some(key)) => vec![find(key)?],
            (None, None) => obvious(schema).unwrap_or_default(),
        };
        if indices.is_empty() {
            let reason = match keys(schema) {
                keys if keys.is_empty() => format!("no column holds numbers: {}", list(&names)),
                keys => format!("give a key, or the columns of a row, from {}", list(&keys)),
            };
            return Err(Error::format(path, reason));
        }
        let fields: Vec<_> = indices.iter().map(|&at| schema.fields()[at].clone()).collect();
        let kind = |field: &FieldRef| match element(field.data_type()) {
            Some((dtype, depth)) if depth == 0 || fields.len() == 1 => Ok(dtype),
            _ => {
                let (name, found) = (field.name(), field.data_type());
                Err(Error::format(path, format!("column {name:?} holds {found}, not numbers")))
            }
        };
        let dtypes = fields.iter().map(kind).collect::<Result<Vec<_>>>()?;
        let mixed = dtypes.iter().any(|&dtype| dtype != dtypes[0]);
        let whole = dtypes.iter().all(|&dtype| dtype.is_integer() || dtype == DType::Bool);
        let dtype = if !mixed {
            dtypes[0]
        } else if whole {
            DType::I64
        } else {
            DType::F64
        };
        let listed = options.columns.is_some() && item(fields[0].data_type()).is_none();
        let side_by_side = listed || fields.len() > 1;
        Ok(Self { path: path.into(), indices, fields, dtype, mixed, side_by_side })
    }

    /// The lengths of the lists in a table with no rows to measure.
    pub(super) fn declared_lengths(&self) -> Vec<usize> {
        let levels = std::iter::successors(Some(&self.fields[0]), |field| item(field.data_type()));
        let length = |field: &FieldRef| match field.data_type() {
            DataType::FixedSizeList(_, length) => Some(usize::try_from(*length).unwrap_or(0)),
            other => item(other).map(|_| 0),
        };
        levels.filter_map(length).collect()
    }

    /// The table's layout, given the lengths of the lists in each row.
    pub(super) fn layout(&self, rows: usize, lengths: &[usize]) -> Result<Layout> {
        let row_shape = match self.side_by_side {
            true => vec![self.fields.len()],
            false => self.tensor_shape(&self.fields[0], lengths)?,
        };
        Layout::new(&[&[rows], &row_shape[..]].concat(), self.dtype)
            .map_err(|error| Error::format(&self.path, error))
    }

    /// Arrow's tensor type is a flat list, with its shape in the field's metadata.
    fn tensor_shape(&self, field: &Field, lengths: &[usize]) -> Result<Vec<usize>> {
        if field.extension_type_name() != Some("arrow.fixed_shape_tensor") {
            return Ok(lengths.into());
        }
        let details: Value =
            field.extension_type_metadata().unwrap_or("").parse().unwrap_or_default();
        let numbers = |name| serde_json::from_value::<Vec<usize>>(details[name].clone());
        let (shape, order) = (numbers("shape").unwrap_or_default(), numbers("permutation"));
        let size = shape.iter().try_fold(1usize, |size, &axis| size.checked_mul(axis));
        if size.as_slice() == lengths && order.unwrap_or_default().is_sorted() {
            return Ok(shape);
        }
        let reason = format!("column {:?} is a tensor that is permuted or malformed", field.name());
        Err(Error::format(&self.path, reason))
    }

    pub(super) fn source(
        &self,
        layout: Layout,
        reason: &'static str,
        decoder: impl Decode + 'static,
    ) -> Source {
        self.label(Source::encoded(&self.path, layout, reason, decoder))
    }

    pub(super) fn label(&self, source: Source) -> Source {
        let typing = if self.mixed { Typing::Inferred } else { Typing::Declared };
        let columns = self.fields.iter().map(|field| field.name().clone()).collect();
        Source { typing, columns, ..source }
    }

    /// The places in the schema in its own order, which is how readers give the columns back.
    pub(super) fn projection(&self) -> Vec<usize> {
        let mut sorted = self.indices.clone();
        sorted.sort_unstable();
        sorted.dedup();
        sorted
    }
}
