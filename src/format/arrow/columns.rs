//! Which columns of a schema make up the table.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use arrow_schema::{DataType, Field, FieldRef, SchemaRef};
use serde_json::Value;

use super::kinds::{Kind, Meaning, item, levels, why_unreadable};
use crate::error::list;
use crate::format::{Details, Names, ReadOptions, Source, Typing};
use crate::tensor::number::Number;
use crate::{DType, Error, IdMap, Layout, Result};

pub(super) struct Columns {
    pub path: PathBuf,
    pub schema: SchemaRef,
    pub names: Names,
    kinds: Vec<Option<Kind>>,
    /// If pandas wrote the data: the columns of its index, which are no features.
    pandas_index: Option<HashSet<String>>,
}

impl Columns {
    pub(super) fn new(path: &Path, schema: SchemaRef) -> Self {
        let pandas = schema.metadata().get("pandas").and_then(|text| text.parse::<Value>().ok());
        let index = |pandas: Value| {
            let names = pandas["index_columns"].as_array().into_iter().flatten();
            names.filter_map(Value::as_str).map(Into::into).collect()
        };
        Self {
            path: path.into(),
            names: schema.fields().iter().map(|field| field.name()).collect(),
            kinds: schema.fields().iter().map(|field| Kind::of(field.data_type())).collect(),
            pandas_index: pandas.map(index),
            schema,
        }
    }

    /// The place of the column of raw ids.
    pub(super) fn of_ids(&self, name: &str) -> Result<usize> {
        let pandas = self.schema.metadata().get("pandas").and_then(|text| text.parse().ok());
        let is_range = pandas.is_some_and(|own: Value| own["index_columns"][0]["name"] == name);
        if is_range && self.names.place(name).is_none() {
            let reason = format!(
                "pandas kept the evenly spaced index {name:?} as a range, with no column; \
                 call reset_index() on the frame first"
            );
            return Err(Error::format(&self.path, reason));
        }
        self.names.column(&self.path, name)
    }

    /// The names of the columns that can be read.
    pub(super) fn keys(&self) -> Vec<String> {
        let named = self.names.all().iter().zip(&self.kinds);
        named.filter(|(_, kind)| kind.is_some()).map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn unreadable(&self) -> Vec<(String, String)> {
        let fields =
            self.schema.fields().iter().zip(&self.kinds).filter(|(_, kind)| kind.is_none());
        fields.map(|(field, _)| (field.name().clone(), why_unreadable(field))).collect()
    }

    /// The columns that make the table when none is named, if that is beyond doubt, and the names
    /// of those that it leaves out.
    pub(super) fn obvious(&self, options: &ReadOptions) -> Option<(Vec<usize>, Vec<String>)> {
        let name = |at: &usize| &self.names.all()[*at];
        let labels_rows = |at: &usize| {
            Some(name(at)) == options.id_column.as_ref()
                || self.pandas_index.as_ref().is_some_and(|index| index.contains(name(at)))
        };
        let those = |is_wanted: fn(Kind) -> bool| -> (Vec<_>, Vec<_>) {
            let candidates = (0..self.kinds.len()).filter(|at| !labels_rows(at));
            candidates.partition(|&at| self.kinds[at].is_some_and(is_wanted))
        };
        let (picked, others) = match those(|kind| kind.meaning == Meaning::Number) {
            (numbers, _) if numbers.is_empty() => {
                Some(those(|_| true)).filter(|(any, _)| any.len() == 1)?
            }
            numbers => numbers,
        };
        let is_flat = |&at: &usize| self.kinds[at].is_some_and(|kind| kind.depth == 0);
        (picked.len() == 1 || others.is_empty() && picked.iter().all(is_flat))
            .then(|| (picked, others.iter().map(name).cloned().collect()))
    }

    pub(super) fn select(&self, options: &ReadOptions) -> Result<Selection> {
        let find = |name: &String| self.names.column(&self.path, name);
        let (indices, left_out) = match (&options.columns, &options.key) {
            (Some(columns), _) => (columns.iter().map(find).collect::<Result<_>>()?, Vec::new()),
            (None, Some(key)) => (vec![find(key)?], Vec::new()),
            (None, None) => self.obvious(options).unwrap_or_default(),
        };
        if indices.is_empty() {
            let reason = match self.keys() {
                keys if keys.is_empty() => {
                    format!("no column holds numbers: {}", list(self.names.all()))
                }
                keys => format!("give a key, or the columns of a row, from {}", list(&keys)),
            };
            return Err(Error::format(&self.path, reason));
        }
        let column = |&index: &usize| {
            let field = self.schema.fields()[index].clone();
            let cause = match self.kinds[index] {
                None => why_unreadable(&field),
                Some(kind) if indices.len() > 1 && kind.depth > 0 => {
                    "holds lists, not numbers; read it alone, by key".into()
                }
                Some(kind) if indices.len() > 1 && kind.meaning == Meaning::Code => {
                    "is a category of text; read it alone, by key".into()
                }
                Some(kind) => return Ok(Column { index, field, kind }),
            };
            Err(Error::format(&self.path, format!("column {:?} {cause}", field.name())))
        };
        let columns = indices.iter().map(column).collect::<Result<Vec<_>>>()?;
        let (dtype, is_widened) = common_type(&columns, options);
        let is_listed = options.columns.is_some() && columns[0].kind.depth == 0;
        Ok(Selection {
            path: self.path.clone(),
            side_by_side: is_listed || columns.len() > 1,
            columns,
            dtype,
            is_widened,
            fill: options.fill,
            is_from_pandas: self.pandas_index.is_some(),
            categories: None,
            left_out,
        })
    }
}

/// The type of the table, and whether any column must be widened to it.
fn common_type(columns: &[Column], options: &ReadOptions) -> (DType, bool) {
    let first = columns[0].kind;
    let needs_floats = matches!(options.fill, Some(Number::Float(_)))
        && options.dtype.is_some_and(|dtype| !dtype.is_integer() && dtype != DType::Bool);
    let has_floats = columns.iter().any(|column| column.kind.is_float());
    let is_mixed = columns.iter().any(|column| column.kind.dtype != first.dtype);
    match (is_mixed, has_floats) {
        (_, false) if needs_floats => (DType::F64, true),
        (false, _) => (first.dtype, false),
        (true, true) => (DType::F64, true),
        (true, false) => (DType::I64, true),
    }
}

#[derive(Clone)]
pub(super) struct Column {
    /// Its place in the schema.
    pub index: usize,
    pub field: FieldRef,
    pub kind: Kind,
}

/// One column of numbers or lists, or several of numbers.
#[derive(Clone)]
pub(super) struct Selection {
    pub path: PathBuf,
    /// In the row's order.
    pub columns: Vec<Column>,
    pub dtype: DType,
    /// Whether `dtype` is a wider type that holds the values of all the columns.
    pub is_widened: bool,
    pub fill: Option<Number>,
    /// pandas saves each NaN as a null.
    pub is_from_pandas: bool,
    /// The labels, if the column is a category of text.
    pub categories: Option<IdMap>,
    /// Whether the columns count as an axis.
    side_by_side: bool,
    pub left_out: Vec<String>,
}

impl Selection {
    pub(super) fn indices(&self) -> Vec<usize> {
        self.columns.iter().map(|column| column.index).collect()
    }

    /// The length of the lists at each level, where the type fixes it.
    pub(super) fn declared_lengths(&self) -> impl Iterator<Item = Option<usize>> {
        let lists = levels(self.columns[0].field.data_type()).filter(|level| item(level).is_some());
        lists.map(|level| match level {
            DataType::FixedSizeList(_, length) => Some(usize::try_from(*length).unwrap_or(0)),
            _ => None,
        })
    }

    /// The table's layout, given the lengths of the lists in each row.
    pub(super) fn layout(&self, rows: usize, lengths: &[usize]) -> Result<Layout> {
        let row_shape = match self.side_by_side {
            true => vec![self.columns.len()],
            false => self.tensor_shape(&self.columns[0].field, lengths)?,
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

    /// Adds what the schema says about the rows of `source`.
    pub(super) fn label(self, source: Source) -> Source {
        let meaning = self.columns[0].kind.meaning;
        let is_shared = self.columns.iter().all(|column| column.kind.meaning == meaning);
        let unit = match meaning {
            Meaning::Time(unit) if is_shared => Some(unit.into()),
            _ => None,
        };
        let Self { categories, left_out, .. } = self;
        Source {
            typing: if self.is_widened { Typing::Inferred } else { Typing::Declared },
            columns: self.columns.iter().map(|column| column.field.name().clone()).collect(),
            details: Details { ids: None, categories, unit, left_out },
            ..source
        }
    }
}
