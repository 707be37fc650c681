//! What the C and Python bindings share. Not part of the public API.
#![allow(unsafe_code)]

mod assign;
mod export;
mod import;
mod strided;

pub use assign::assign;
pub use export::{ManagedTensor, device_code};
pub use import::{Managed, Refusal};
pub use strided::{Shape, Strided, Strides};

pub use crate::table::WriteWatch;
use crate::{Device, Stream, UnifiedTensor};

/// Another handle on `table`, with its caches, plans and pending errors.
pub fn share(table: &UnifiedTensor) -> UnifiedTensor {
    table.share()
}

/// The stream that a caller means by `handle`, or `None` if the call stays on the host.
///
/// It belongs to the device of the rows or, if those are on the host, to that of the ids.
///
/// # Safety
/// `handle` must be 0, for the default stream, or meet the terms of [`Stream::from_raw`] there.
pub unsafe fn stream_of_call(rows: Device, ids: Device, handle: usize) -> Option<Stream> {
    let device = [rows, ids].into_iter().find(|device| !device.is_cpu())?;
    // SAFETY: this function asks of its caller what `from_raw` does.
    Some(unsafe { Stream::from_raw(device, handle) })
}
