//! Tables over Arrow data that another library holds in memory.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::{OpenOptions, Residency, describe, residency};
use crate::format::arrow::InMemory;
use crate::{Error, Result, UnifiedTensor};

/// Makes a table of an array or a record batch, given through Arrow's C Data Interface.
///
/// Columns are chosen as in a file. One column of numbers or of even lists is used where it lies,
/// read-only; several columns, or booleans, are copied. [`Residency::Map`] forbids the copy, and
/// [`Residency::Load`] demands it. A buffer that is not aligned to its elements is always copied.
///
/// ```
/// use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
/// use hostgather::{Array, Device, OpenOptions};
///
/// let (mut array, mut schema) = (FFI_ArrowArray::empty(), FFI_ArrowSchema::empty());
/// let (array, schema) = ((&raw mut array).cast(), (&raw mut schema).cast());
/// // SAFETY: both point to empty structures, which the first call fills for the second.
/// let table = unsafe {
///     Array::copy_of(&[1f32, 2., 3.], Device::CPU)?.into_arrow(array, schema)?;
///     hostgather::from_arrow(array, schema, &OpenOptions::new())?
/// };
/// assert_eq!(table.gather(&[2])?.as_slice::<f32>()?, [3.]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// - [`Error::InvalidArgument`] if a pointer is null, or what it points to has been released.
/// - [`Error::ReadOnly`] if `options` ask for `writable`.
/// - [`Error::Format`] if the columns make no table, hold nulls that nothing fills, or need a copy
///   that the residency forbids.
/// - [`Error::MissingKey`] for a key or a column that the data lacks.
/// - Otherwise those that [`open`](crate::open) gives for `options`.
///
/// # Safety
/// `array` must point to a valid `ArrowArray`, and `schema` to the `ArrowSchema` that describes it.
/// The array is moved from, even on failure, and may be released on any thread. The schema is only
/// read, and stays the caller's.
pub unsafe fn from_arrow(
    array: *mut c_void,
    schema: *const c_void,
    options: &OpenOptions,
) -> Result<UnifiedTensor> {
    // SAFETY: the caller gives a valid `ArrowArray` and its schema, as `of_array` requires.
    settle(&unsafe { InMemory::of_array(array, schema) }?, options)
}

/// Like [`from_arrow`], for a table or a chunked array given through Arrow's C Stream Interface.
/// More than one chunk is copied.
///
/// ```
/// use std::sync::Arc;
///
/// use arrow_array::ffi_stream::FFI_ArrowArrayStream;
/// use arrow_array::{ArrayRef, Float32Array, RecordBatch, RecordBatchIterator};
/// use hostgather::OpenOptions;
///
/// let prices: ArrayRef = Arc::new(Float32Array::from(vec![2.5, 4.0]));
/// let batch = RecordBatch::try_from_iter([("price", prices)]).unwrap();
/// let chunks = RecordBatchIterator::new([Ok(batch.clone()), Ok(batch.clone())], batch.schema());
/// let mut stream = FFI_ArrowArrayStream::new(Box::new(chunks));
/// let options = OpenOptions::new().key("price");
/// // SAFETY: Arrow's own crate made the stream.
/// let table = unsafe { hostgather::from_arrow_stream((&raw mut stream).cast(), &options) }?;
/// assert_eq!(table.gather(&[3])?.as_slice::<f32>()?, [4.0]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// Those of [`from_arrow`], except that a stream that has been released is an [`Error::Format`]. So
/// is a failure of its producer.
///
/// # Safety
/// `stream` must point to a valid `ArrowArrayStream`. It is moved from, even on failure, and its
/// arrays may be released on any thread.
pub unsafe fn from_arrow_stream(
    stream: *mut c_void,
    options: &OpenOptions,
) -> Result<UnifiedTensor> {
    // SAFETY: the caller gives a valid `ArrowArrayStream`, as `of_stream` requires.
    settle(&unsafe { InMemory::of_stream(stream) }?, options)
}

fn settle(chunks: &InMemory, options: &OpenOptions) -> Result<UnifiedTensor> {
    if options.read.writable {
        return Err(Error::ReadOnly);
    }
    let source = describe(chunks.container(), &options.read)?;
    let borrowed = match options.residency {
        Residency::Load => None,
        _ => chunks.borrow(&options.read)?,
    };
    let maps = source.id_maps()?;
    let table = match borrowed {
        Some(bytes) => UnifiedTensor::new(bytes.view(0, source.layout)?, options.device_or_host()),
        None => residency::settle(&source, options),
    };
    table?.with_id_maps(maps)
}
