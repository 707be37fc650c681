//! Quantising a table on its way into a store.

use std::collections::HashMap;
use std::sync::Mutex;

use super::convert;
use crate::format::{Decode, Sink, Source, Writer};
use crate::memory::fallible;
use crate::ops::encode_rows;
use crate::os::lock;
use crate::{DType, Encoding, Layout, Result};

/// The rows of `source`, encoded as they are decoded.
pub(crate) fn quantized(source: Source, encoding: Encoding) -> Result<Source> {
    if source.quantized.as_ref().is_some_and(|(already, _)| *already == encoding) {
        return Ok(source);
    }
    let floats = convert::converted(source, DType::F32)?;
    let (path, layout) = (floats.path.clone(), floats.layout.clone());
    let encoded = encoding.encoded_layout(layout.shape())?;
    let (columns, details) = (floats.columns.clone(), floats.details.clone());
    let decoder = Quantized { floats, encoded: encoded.clone() };
    let source = Source::encoded(&path, encoded, "it is quantised on the way", decoder);
    Ok(Source { quantized: Some((encoding, layout)), columns, details, ..source })
}

struct Quantized {
    floats: Source,
    encoded: Layout,
}

impl Decode for Quantized {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        if self.floats.layout.row_bytes() == 0 {
            // No values will come, but each row still has its scale.
            return sink.fill(0, self.encoded.nbytes(), &mut |out| encode_rows(&[], 0, 0, out));
        }
        self.floats.decode(&Encoder { table: self, sink, unfinished: Mutex::default() })
    }
}

struct Encoder<'a> {
    table: &'a Quantized,
    sink: &'a dyn Sink,
    /// A scale needs the whole row, and batches may end anywhere. For each row that has come only
    /// in part: its values, and how many of them are there.
    unfinished: Mutex<HashMap<usize, (Vec<f32>, usize)>>,
}

impl Encoder<'_> {
    fn encode(&self, first_row: usize, values: &[f32]) -> Result<()> {
        let Quantized { floats, encoded } = self.table;
        let (elements, row_bytes) = (floats.layout.row_elements(), encoded.row_bytes());
        self.sink.fill(first_row * row_bytes, values.len() / elements * row_bytes, &mut |out| {
            encode_rows(values, elements, first_row, out).map_err(|error| floats.damaged(error))
        })
    }

    fn add_part(&self, first: usize, values: &[f32]) -> Result<()> {
        let elements = self.table.floats.layout.row_elements();
        let (row, column) = (first / elements, first % elements);
        let mut unfinished = lock(&self.unfinished);
        let (whole, arrived) = unfinished.entry(row).or_default();
        if whole.is_empty() {
            *whole = fallible::zeroed(elements)?;
        }
        whole[column..][..values.len()].copy_from_slice(values);
        *arrived += values.len();
        let finished = (*arrived == elements).then(|| unfinished.remove(&row)).flatten();
        drop(unfinished);
        finished.map_or(Ok(()), |(whole, _)| self.encode(row, &whole))
    }
}

impl Sink for Encoder<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        let (first, elements) = (at / size_of::<f32>(), self.table.floats.layout.row_elements());
        let mut values = fallible::zeroed::<f32>(len / size_of::<f32>())?;
        write(bytemuck::cast_slice_mut(&mut values))?;
        let (head, rest) =
            values.split_at(values.len().min(first.next_multiple_of(elements) - first));
        let (rows, tail) = rest.split_at(rest.len() / elements * elements);
        for (first, part) in [(first, head), (first + head.len() + rows.len(), tail)] {
            if !part.is_empty() {
                self.add_part(first, part)?;
            }
        }
        match rows.is_empty() {
            true => self.sink.poll(),
            false => self.encode((first + head.len()) / elements, rows),
        }
    }
}
