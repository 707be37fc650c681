//! Tables, arrays and assertions that the cases share with the library's other tests.

use hostgather::{Array, ArrayRef, DType, Device, Error, HostTensor, Layout};

/// Bytes in which neighbours and rows differ, and none is zero.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut block = vec![0; len.min(1_000_003)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    block.iter_mut().for_each(|byte| *byte = (*byte).max(1));
    let mut bytes = block.repeat(len.div_ceil(block.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// A borrowed table of bytes.
pub fn byte_table(rows: usize, row_bytes: usize) -> HostTensor {
    HostTensor::from_vec(pattern(rows * row_bytes, 7), &[rows, row_bytes]).unwrap()
}

/// A table whose row `i` is `[i; width]`.
pub fn counting_table(rows: u32, width: usize) -> HostTensor {
    let values = (0..rows).flat_map(|row| std::iter::repeat_n(row, width));
    HostTensor::from_vec(values.collect(), &[rows as usize, width]).unwrap()
}

/// What a gather of valid `ids` should give.
pub fn rows_of(table: &HostTensor, ids: &[usize]) -> Vec<u8> {
    ids.iter().flat_map(|&id| table.slice_rows(id..id + 1).unwrap().to_bytes()).collect()
}

pub fn on<'a>(device: Device, data: impl Into<ArrayRef<'a>>) -> Array {
    Array::copy_of(data, device).unwrap()
}

pub fn bytes_of(array: &Array) -> Vec<u8> {
    on(Device::CPU, array).as_bytes().unwrap().to_vec()
}

pub fn layout(shape: &[usize], dtype: DType) -> Layout {
    Layout::new(shape, dtype).unwrap()
}

/// The id, its position and the table's rows, from an error that must be about a bad id.
#[track_caller]
pub fn bad_id<T>(outcome: hostgather::Result<T>) -> (i128, usize, usize) {
    match outcome.map(drop) {
        Err(Error::IdOutOfRange { id, position, rows, .. }) => (id, position, rows),
        other => panic!("expected a bad id, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_refused<T>(outcome: hostgather::Result<T>, words: &str) {
    let message = outcome.map(drop).expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
