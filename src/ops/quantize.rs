//! Quantising a table.

use crate::error::invalid;
use crate::os::{stop, threads};
use crate::table::UnifiedTensor;
use crate::tensor::{DType, Encoding, HostTensor, SCALE_BYTES};
use crate::{GatherOptions, Numa, Result};

/// Of `f32`, widened at a time.
const BATCH_BYTES: usize = 16 << 20;
const TASK_BYTES: usize = 64 << 10;

impl UnifiedTensor {
    /// A new, narrower table with nearly the same values, mapped for the same device.
    ///
    /// It reports `float32`, and gathers as that or as any other float. It takes no writes and has
    /// no [`host`](Self::host) view.
    ///
    /// ```
    /// use hostgather::{Device, Encoding, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![127f32, 2.2], &[1, 2])?);
    /// let narrow = table.quantize(Encoding::Int8Rowwise)?;
    /// assert_eq!(narrow.gather(&[0])?.as_slice::<f32>()?, [127., 2.]);
    ///
    /// let (encoding, bytes) = narrow.encoded().unwrap();
    /// let again = UnifiedTensor::from_encoded(bytes.clone(), encoding, &[2], Device::CPU)?;
    /// assert_eq!(again.gather(&[0])?.as_slice::<f32>()?, [127., 2.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the table holds real floats, all
    /// finite and within the range of `float32`. Reading a table on disk can fail as in
    /// [`gather`](Self::gather).
    pub fn quantize(&self, encoding: Encoding) -> Result<Self> {
        let encoded = encoding.encoded_layout(self.shape())?;
        let (elements, row_bytes) = (self.layout.row_elements(), encoded.row_bytes());
        let batch = (BATCH_BYTES / 4 / row_bytes).max(1);
        let as_f32 = GatherOptions::new().dtype(DType::F32);
        self.conversion(&as_f32)
            .map_err(|_| invalid!("only floats can be quantised, not {}", self.dtype()))?;
        self.verify_checksums()?;
        let stored = HostTensor::build(encoded.shape(), DType::U8, Numa::default(), |bytes| {
            for (out, first) in bytes.chunks_mut(batch * row_bytes).zip((0..).step_by(batch)) {
                stop::check()?;
                let ids: Vec<usize> = (first..first + out.len() / row_bytes).collect();
                encode_rows(self.gather_with(&ids, &as_f32)?.as_slice()?, elements, first, out)?;
            }
            Ok(())
        })?;
        Self::from_encoded(stored, encoding, self.layout.row_shape(), self.device())?
            .with_id_maps(self.id_maps().clone())
    }
}

/// Encodes rows of `elements` values as `int8-rowwise`. `first_row` numbers them for errors.
pub(crate) fn encode_rows(
    values: &[f32],
    elements: usize,
    first_row: usize,
    out: &mut [u8],
) -> Result<()> {
    if let Some(at) = values.iter().position(|value| !value.is_finite()) {
        let (row, element) = (first_row + at / elements, at % elements);
        return Err(invalid!(
            "cannot quantise element {element} of row {row}: as float32 it is {}",
            values[at]
        ));
    }
    let row_bytes = SCALE_BYTES + elements.next_multiple_of(SCALE_BYTES);
    let task_rows = TASK_BYTES.div_ceil(row_bytes);
    threads::for_each_chunk(out, task_rows * row_bytes, |task, out| {
        for (out, row) in out.chunks_mut(row_bytes).zip(task * task_rows..) {
            encode_row(&values[row * elements..][..elements], out);
        }
    });
    Ok(())
}

fn encode_row(values: &[f32], out: &mut [u8]) {
    let largest = values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    let mut scale = (largest / 127.0).max(f32::MIN_POSITIVE);
    if (scale * 127.0).is_infinite() {
        scale = scale.next_down();
    }
    let (header, codes) = out.split_at_mut(SCALE_BYTES);
    header.copy_from_slice(&scale.to_le_bytes());
    codes[values.len()..].fill(0);
    for (code, value) in codes.iter_mut().zip(values) {
        // Adding this rounds to a whole number, which lands in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        *code = (value / scale + ROUNDER).to_bits() as u8;
    }
}
