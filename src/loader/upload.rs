//! Putting a batch's indices where its rows are.
#![allow(unsafe_code)]

use crate::Result;
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{Piece, Queue};
use crate::backend::{Array, ArrayRef, Device, Stream, registry};
use crate::tensor::DType;

/// A copy of `values` on the host or, queued on `stream`, on its device.
///
/// [`Array::copy_of`] would use the default stream, and so wait for the consumer's work.
pub(super) fn place(values: &[i64], shape: &[usize], stream: Option<&Stream>) -> Result<Array> {
    let values_in_shape = ArrayRef::from(values).reshape(shape)?;
    let Some(stream) = stream else {
        return Array::copy_of(values_in_shape, Device::CPU);
    };
    let context = registry::context(stream.device())?;
    let queue = Queue::new(&context, Some(stream))?;
    let array = Array::on_device(shape.into(), DType::I64, &queue)?;
    let place = ArrayRef::from(&array).view.place.on_device().expect("made on the device");
    let to = DeviceRows { start: place.address, rows: values.len(), row_bytes: 8, row_stride: 8 };
    let fill = |Piece { rows, .. }, pinned: *mut u8| {
        let bytes: &[u8] = bytemuck::cast_slice(&values[rows]);
        // SAFETY: `pinned` has room for the piece, and is not `values`.
        unsafe { pinned.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    };
    // SAFETY: `to` is the new array's memory: `reshape` checked that the sizes agree.
    unsafe { queue.upload(to, place.memory()?, fill) }?;
    Ok(array)
}
