//! Quantising a table.

use crate::backend::cpu::{encode, encoded_bytes};
use crate::error::invalid;
use crate::os::{stop, threads};
use crate::table::UnifiedTensor;
use crate::tensor::{DType, Encoding, HostTensor};
use crate::{GatherOptions, Numa, Result};

/// Bytes of encoded rows in one task: few enough that their floats stay in a core's own cache.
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
        let task_rows = TASK_BYTES.div_ceil(row_bytes);
        let as_f32 = GatherOptions::new().dtype(DType::F32);
        self.conversion(&as_f32)
            .map_err(|_| invalid!("only floats can be quantised, not {}", self.dtype()))?;
        self.wait_until_readable()?;
        self.verify_checksums()?;
        let stored = HostTensor::build(encoded.shape(), DType::U8, Numa::default(), |bytes| {
            let in_place = self.stored.in_memory().filter(|_| self.encoding.is_none());
            let encode_all = |values: &[f32]| encode_rows(values, elements, 0, bytes);
            if let Some(outcome) = in_place.and_then(|table| table.with_elements(encode_all)) {
                return outcome;
            }
            threads::try_for_each_chunk(bytes, task_rows * row_bytes, |task, out| {
                stop::check()?;
                let ids: Vec<usize> = (task * task_rows..).take(out.len() / row_bytes).collect();
                let values = threads::alone(|| self.gather_with(&ids, &as_f32))?;
                encode_task(values.as_slice()?, elements, task * task_rows, out)
            })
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
    let row_bytes = encoded_bytes(elements);
    let task_rows = TASK_BYTES.div_ceil(row_bytes);
    threads::try_for_each_chunk(out, task_rows * row_bytes, |task, out| {
        stop::check()?;
        let first = task * task_rows;
        encode_task(&values[first * elements..], elements, first_row + first, out)
    })
}

/// Like [`encode_rows`], on this thread.
fn encode_task(values: &[f32], elements: usize, first_row: usize, out: &mut [u8]) -> Result<()> {
    encode(values, elements, out).map_err(|at| {
        let (row, element, value) = (first_row + at / elements, at % elements, values[at]);
        invalid!("cannot quantise element {element} of row {row}: as float32 it is {value}")
    })
}
