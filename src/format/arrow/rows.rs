//! From Arrow arrays to rows, refusing nulls and ragged lists.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_buffer::Buffer;

use super::columns::{Selection, element};
use super::lists::{Fault, first_lengths, flatten};
use crate::format::fortran::interleave;
use crate::format::{BATCH_BYTES, Sink};
use crate::{DType, Error, Result};

/// Writes the selected columns of one batch after another.
pub(super) struct Rows {
    pub selection: Selection,
    /// Of the lists in each row, outermost first.
    pub lengths: Vec<usize>,
    pub row_bytes: usize,
}

impl Selection {
    /// The selected columns of a batch that was read with [`Selection::projection`].
    pub(super) fn arrange(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        let projection = self.projection();
        let column = |&index| batch.column(projection.partition_point(|&at| at < index)).clone();
        self.indices.iter().map(column).collect()
    }

    /// The lengths of the lists in the table's first row, which all others must match.
    pub(super) fn measure(&self, columns: &[ArrayRef]) -> Result<Vec<usize>> {
        let lengths = first_lengths(&columns[0]);
        flatten(&columns[0].slice(0, 1), &lengths).map_err(|fault| self.fault(0, 0, fault))?;
        Ok(lengths)
    }

    fn fault(&self, column: usize, first_row: usize, (row, cause): Fault) -> Error {
        let (name, row) = (self.fields[column].name(), first_row + row);
        Error::format(&self.path, format!("column {name:?}, row {row}: {cause}"))
    }
}

impl Rows {
    /// Rows that make one batch.
    pub(super) fn step(&self) -> usize {
        (BATCH_BYTES / self.row_bytes.max(1)).max(1)
    }

    /// The bytes of one column, without a copy unless Arrow holds them another way.
    pub(super) fn bytes(
        &self,
        column: usize,
        array: &ArrayRef,
        first_row: usize,
    ) -> Result<Buffer> {
        let Selection { dtype, mixed, .. } = self.selection;
        let bytes = flatten(array, &self.lengths).and_then(|numbers| {
            let own = element(array.data_type()).expect("the selection holds numbers").0;
            let bytes = numbers.bytes(own.size());
            if mixed && own != dtype { widen(array, &bytes, own, dtype) } else { Ok(bytes) }
        });
        bytes.map_err(|fault| self.selection.fault(column, first_row, fault))
    }

    pub(super) fn write(
        &self,
        columns: &[ArrayRef],
        first_row: usize,
        sink: &dyn Sink,
    ) -> Result<()> {
        let (rows, size) = (columns[0].len(), self.selection.dtype.size());
        for start in (0..rows).step_by(self.step()) {
            let (count, row) = (self.step().min(rows - start), first_row + start);
            let bytes =
                |(at, array): (_, &ArrayRef)| self.bytes(at, &array.slice(start, count), row);
            let parts = columns.iter().enumerate().map(bytes).collect::<Result<Vec<_>>>()?;
            let parts: Vec<&[u8]> = parts.iter().map(Buffer::as_slice).collect();
            self.put(&parts, size, row, sink)?;
        }
        Ok(())
    }

    /// Writes rows from `first_row` on, given the bytes of each column.
    pub(super) fn put(
        &self,
        parts: &[&[u8]],
        size: usize,
        first_row: usize,
        sink: &dyn Sink,
    ) -> Result<()> {
        let at = first_row * self.row_bytes;
        match parts {
            [only] => sink.put(at, only),
            _ => sink.fill(at, parts.len() * parts[0].len(), &mut |out| {
                interleave(parts, size, out, self.row_bytes);
                Ok(())
            }),
        }
    }
}

/// Brings a column to the 64-bit type that its neighbours share, exactly.
fn widen(values: &ArrayRef, bytes: &[u8], own: DType, to: DType) -> Result<Buffer, Fault> {
    use bytemuck::pod_read_unaligned as get;
    let floats = |floats: Vec<f64>| Ok(floats.into());
    let integer: fn(&[u8]) -> i128 = match own {
        DType::F16 => {
            let halves = values.as_primitive::<arrow_array::types::Float16Type>().values();
            return floats(halves.iter().map(|half| half.to_f64()).collect());
        }
        DType::F32 => return floats(bytes.chunks(4).map(|b| get::<f32>(b).into()).collect()),
        DType::I8 => |bytes| get::<i8>(bytes).into(),
        DType::I16 => |bytes| get::<i16>(bytes).into(),
        DType::I32 => |bytes| get::<i32>(bytes).into(),
        DType::I64 => |bytes| get::<i64>(bytes).into(),
        DType::U16 => |bytes| get::<u16>(bytes).into(),
        DType::U32 => |bytes| get::<u32>(bytes).into(),
        DType::U64 => |bytes| get::<u64>(bytes).into(),
        _ => |bytes| bytes[0].into(),
    };
    let exact = |(at, value): (usize, i128)| match to {
        DType::I64 if value == i128::from(value as i64) => Ok(value as u64),
        DType::F64 if value == value as f64 as i128 => Ok((value as f64).to_bits()),
        _ => Err((at, format!("{value} is not exact in {to}, which the columns share"))),
    };
    let bits = bytes.chunks(own.size()).map(integer).enumerate().map(exact);
    bits.collect::<Result<Vec<u64>, _>>().map(Buffer::from)
}
