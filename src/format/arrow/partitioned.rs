//! A file's own columns, followed by those of its partition, which are the same in every row.

use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float64Array, Int32DictionaryArray, Int64Array};
use arrow_schema::{Field, Schema, SchemaRef};

use super::columnar::{Batches, Columnar, Visit};
use super::columns::Selection;
use super::rows::Rows;
use crate::format::{Container, Decode, ReadOptions, Sink, Source};
use crate::{DType, Result};

/// A file of batches, which can read several of its columns side by side.
pub(super) trait File: Batches {
    /// The number of rows.
    fn len(&self) -> usize;

    /// Like [`scan`](Batches::scan), for several columns.
    fn read(&self, columns: &[usize], step: usize, visit: &mut VisitMany<'_>) -> Result<()>;
}

pub(super) type VisitMany<'a> = dyn FnMut(Vec<ArrayRef>) -> Result<bool> + 'a;

struct Partitioned<F> {
    file: Arc<F>,
    own_columns: usize,
    /// The type and the value of each of the other columns.
    constants: Vec<(Option<DType>, Option<String>)>,
}

/// Some writers keep a partition's column in the files too, and then that is the one that is read.
pub(super) fn with_partitions<F: File>(
    path: &Path,
    schema: SchemaRef,
    file: F,
    options: &ReadOptions,
) -> impl Container + use<F> {
    let (mut fields, mut constants) = (schema.fields().to_vec(), Vec::new());
    if let Some(partitions) = &options.partitions {
        for (name, dtype) in partitions.columns.iter().filter(|c| schema.index_of(&c.0).is_err()) {
            fields
                .push(Field::new(name, constant(*dtype, None, 0).data_type().clone(), true).into());
            constants.push((*dtype, partitions.value(path, name).map(String::from)));
        }
    }
    let whole = Schema::new(fields).with_metadata(schema.metadata().clone());
    let own_columns = schema.fields().len();
    Columnar::new(path, whole.into(), Partitioned { file: Arc::new(file), own_columns, constants })
}

fn constant(dtype: Option<DType>, value: Option<&str>, len: usize) -> ArrayRef {
    use std::iter::repeat_n;
    match dtype {
        Some(DType::I64) => Arc::new(Int64Array::from_iter(repeat_n(
            value.and_then(|v| v.parse::<i64>().ok()),
            len,
        ))),
        Some(DType::Bool) => {
            let value = value.map(|text| text.eq_ignore_ascii_case("true"));
            Arc::new(BooleanArray::from_iter(repeat_n(value, len)))
        }
        Some(_) => Arc::new(Float64Array::from_iter(repeat_n(
            value.and_then(|v| v.parse::<f64>().ok()),
            len,
        ))),
        None => Arc::new(Int32DictionaryArray::from_iter(repeat_n(value, len))),
    }
}

impl<F: File> Partitioned<F> {
    fn read(&self, columns: &[usize], step: usize, visit: &mut VisitMany<'_>) -> Result<()> {
        let mut complete = |own: Vec<ArrayRef>, len: usize| {
            let mut own = own.into_iter();
            let column = |&at: &usize| match at.checked_sub(self.own_columns) {
                Some(at) => {
                    Some(constant(self.constants[at].0, self.constants[at].1.as_deref(), len))
                }
                None => own.next(),
            };
            visit(columns.iter().filter_map(column).collect())
        };
        let own: Vec<_> = columns.iter().copied().filter(|&at| at < self.own_columns).collect();
        if !own.is_empty() {
            return self.file.read(&own, step, &mut |own| complete(own.clone(), own[0].len()));
        }
        for first in (0..self.file.len()).step_by(step) {
            if !complete(Vec::new(), step.min(self.file.len() - first))? {
                break;
            }
        }
        Ok(())
    }
}

impl<F: File> Batches for Partitioned<F> {
    const FORMAT: &'static str = F::FORMAT;

    fn scan(&self, column: usize, step: usize, visit: &mut Visit<'_>) -> Result<()> {
        self.read(&[column], step, &mut |arrays| visit(&arrays[0]))
    }

    fn rows(self: &Arc<Self>, selection: &Selection) -> Result<Source> {
        if selection.indices().iter().all(|&at| at < self.own_columns) {
            return self.file.rows(selection);
        }
        let rows = Rows::new(selection, self.file.len(), Vec::new())?;
        let (layout, reason) = (rows.layout.clone(), "it has a partition's column");
        Ok(Source::encoded(&selection.path, layout, reason, (Arc::clone(self), rows)))
    }
}

impl<F: File> Decode for (Arc<Partitioned<F>>, Rows) {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let ((file, rows), mut end) = (self, 0);
        file.read(&rows.selection.indices(), rows.step(), &mut |columns| {
            let first = end;
            end += columns[0].len();
            let is_declared = end <= rows.layout.rows();
            if is_declared { rows.write(&columns, first, sink).map(|()| true) } else { Ok(false) }
        })?;
        match end == rows.layout.rows() {
            true => Ok(()),
            false => {
                Err(crate::Error::format(&rows.selection.path, crate::format::source::CHANGED))
            }
        }
    }
}
