//! Arrow's C Data and C Stream interfaces, in and out.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi, to_ffi};
use arrow_array::ffi_stream::ArrayStreamReader;
use arrow_array::{ArrayReader, ArrayRef, BooleanArray, make_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, Schema};

use super::columns::{self, NUMBERS, Selection};
use super::guarded;
use super::rows::Rows;
use crate::error::invalid;
use crate::format::{Container, Decode, ReadOptions, Sink, Source, for_each_part};
use crate::{Array, DType, HostTensor, Result};

/// What messages call data that has no file.
fn origin() -> &'static Path {
    Path::new("Arrow data")
}

/// Arrow data in memory. A struct's fields are its columns; any other array is one column.
pub(crate) struct Chunks {
    schema: Schema,
    /// The columns of each chunk that has rows.
    chunks: Vec<Vec<ArrayRef>>,
}

impl Chunks {
    /// # Safety
    /// As for [`from_arrow`](crate::from_arrow).
    pub(crate) unsafe fn of_array(array: *mut c_void, schema: *const c_void) -> Result<Self> {
        if array.is_null() || schema.is_null() {
            return Err(invalid!("the Arrow array and its schema cannot be null"));
        }
        // SAFETY: the caller gives a valid `ArrowArray`, which this moves out of.
        let array = unsafe { FFI_ArrowArray::from_raw(array.cast()) };
        // SAFETY: the caller gives a valid `ArrowSchema` for the length of this call.
        let schema = unsafe { &*schema.cast::<FFI_ArrowSchema>() };
        if array.is_released() || schema.release().is_none() {
            return Err(invalid!("the Arrow array or its schema has been released"));
        }
        let field = guarded(origin(), || Field::try_from(schema))?;
        // SAFETY: the caller promises that the schema describes the array.
        let data = guarded(origin(), || unsafe { from_ffi(array, schema) }.map(make_array))?;
        Self::new(&field, vec![data])
    }

    /// # Safety
    /// As for [`from_arrow_stream`](crate::from_arrow_stream).
    pub(crate) unsafe fn of_stream(stream: *mut c_void) -> Result<Self> {
        if stream.is_null() {
            return Err(invalid!("the Arrow stream cannot be null"));
        }
        // SAFETY: the caller gives a valid `ArrowArrayStream`, which this moves out of.
        let reader = guarded(origin(), || unsafe { ArrayStreamReader::from_raw(stream.cast()) })?;
        let field = reader.field().clone();
        Self::new(&field, guarded(origin(), || reader.collect::<Result<_, ArrowError>>())?)
    }

    fn new(field: &Field, mut arrays: Vec<ArrayRef>) -> Result<Self> {
        arrays.retain(|array| !array.is_empty());
        let DataType::Struct(fields) = field.data_type() else {
            let chunks = arrays.into_iter().map(|array| vec![array]).collect();
            return Ok(Self { schema: Schema::new(vec![field.clone()]), chunks });
        };
        if arrays.iter().any(|array| array.null_count() > 0) {
            return Err(crate::Error::format(origin(), "a whole row is null; drop it first"));
        }
        let schema = Schema::new(fields.clone()).with_metadata(field.metadata().clone());
        Ok(Self { schema, chunks: arrays.iter().map(|a| a.as_struct().columns().into()).collect() })
    }

    fn selected(&self, options: &ReadOptions) -> Result<(Selected, crate::Layout)> {
        let selection = Selection::new(origin(), &self.schema, options)?;
        let pick =
            |all: &Vec<ArrayRef>| selection.indices.iter().map(|&i| all[i].clone()).collect();
        let chunks: Vec<Vec<_>> = self.chunks.iter().map(pick).collect();
        let lengths = match chunks.first() {
            Some(first) => selection.measure(first)?,
            None => selection.declared_lengths(),
        };
        let layout = selection.layout(chunks.iter().map(|chunk| chunk[0].len()).sum(), &lengths)?;
        let rows = Rows { selection, lengths, row_bytes: layout.row_bytes() };
        Ok((Selected { rows, chunks }, layout))
    }

    /// The table's bytes where they are, if it is one column in one chunk, and not of bits.
    pub(crate) fn borrow(&self, options: &ReadOptions) -> Result<Option<HostTensor>> {
        let (Selected { rows, chunks }, _) = self.selected(options)?;
        let ([chunk], false) = (&chunks[..], rows.selection.dtype == DType::Bool) else {
            return Ok(None);
        };
        let [column] = &chunk[..] else { return Ok(None) };
        let bytes = rows.bytes(0, column, 0)?;
        // SAFETY: Arrow's buffers are immutable, and this one stays put while its owner lives.
        unsafe { HostTensor::from_raw_parts(bytes.as_ptr().cast_mut(), bytes.len(), false, bytes) }
            .map(Some)
    }
}

impl Container for Chunks {
    fn format(&self) -> &'static str {
        "arrow"
    }

    fn keys(&self) -> Vec<String> {
        columns::keys(&self.schema)
    }

    fn has_columns(&self) -> bool {
        true
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let (selected, layout) = self.selected(options)?;
        let selection = selected.rows.selection.clone();
        Ok(selection.source(layout, "it is not one chunk of one number column", selected))
    }
}

struct Selected {
    rows: Rows,
    chunks: Vec<Vec<ArrayRef>>,
}

impl Decode for Selected {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let (step, mut parts, mut first_row) = (self.rows.step(), Vec::new(), 0);
        for chunk in &self.chunks {
            parts.extend((0..chunk[0].len()).step_by(step).map(|start| (chunk, start, first_row)));
            first_row += chunk[0].len();
        }
        for_each_part(parts.len(), |index| {
            let (chunk, start, first_row) = parts[index];
            let slice = |column: &ArrayRef| column.slice(start, step.min(column.len() - start));
            self.rows.write(&chunk.iter().map(slice).collect::<Vec<_>>(), first_row + start, sink)
        })
    }
}

impl Array {
    /// Hands an array on the host to an Arrow consumer, without a copy: numbers for one axis, and
    /// a fixed-size list for each further axis.
    ///
    /// Types that Arrow lacks go as their bits: `bfloat16` as `uint16`, 8-bit floats as `uint8`,
    /// and a complex number as a list of two floats. Only `bool` is copied, since Arrow packs it.
    ///
    /// # Safety
    /// `array` and `schema` must point to room for an `ArrowArray` and an `ArrowSchema`. They are
    /// written only on success, and the caller must then release both.
    pub unsafe fn into_arrow(self, array: *mut c_void, schema: *mut c_void) -> Result<()> {
        if array.is_null() || schema.is_null() {
            return Err(invalid!("the Arrow array and its schema cannot be null"));
        }
        let exported = to_ffi(&self.into_arrow_data()?).map_err(|error| invalid!("{error}"))?;
        // SAFETY: the caller gives room for both, and `write` drops nothing that was there.
        unsafe {
            array.cast::<FFI_ArrowArray>().write(exported.0);
            schema.cast::<FFI_ArrowSchema>().write(exported.1);
        }
        Ok(())
    }

    fn into_arrow_data(self) -> Result<ArrayData> {
        let (dtype, pair) = match self.dtype() {
            DType::BF16 => (DType::U16, None),
            DType::F8E4M3Fn | DType::F8E5M2 => (DType::U8, None),
            DType::Complex64 => (DType::F32, Some(2)),
            DType::Complex128 => (DType::F64, Some(2)),
            dtype => (dtype, None),
        };
        let shape: Vec<_> = self.shape().iter().copied().chain(pair).collect();
        let refused = |error: ArrowError| invalid!("Arrow cannot hold shape {shape:?}: {error}");
        let bytes = self.as_bytes()?;
        let mut data = if dtype == DType::Bool {
            BooleanArray::from(bytes.iter().map(|&byte| byte != 0).collect::<Vec<_>>()).into()
        } else {
            let (start, len) = (NonNull::from(bytes).cast(), bytes.len());
            let owner = Arc::new(AssertUnwindSafe(self));
            // SAFETY: moving the array leaves its bytes where they are, and nothing can write to
            // them once the buffer is its only owner.
            let buffer = unsafe { Buffer::from_custom_allocation(start, len, owner) };
            let data_type = NUMBERS.into_iter().find(|n| n.1 == dtype).expect("mapped above").0;
            let numbers = ArrayData::builder(data_type).len(len / dtype.size()).add_buffer(buffer);
            numbers.align_buffers(true).build().map_err(refused)?
        };
        for axis in (1..shape.len()).rev() {
            let length = i32::try_from(shape[axis]).unwrap_or(-1);
            let lists = DataType::new_fixed_size_list(data.data_type().clone(), length, true);
            let lists = ArrayData::builder(lists).len(shape[..axis].iter().product());
            data = lists.add_child_data(data).build().map_err(refused)?;
        }
        Ok(data)
    }
}
