//! Arrays that the library allocates, for callers with no allocator of their own on a device.

use std::ffi::{c_char, c_void};

use hostgather::{Array, Stream};

use crate::arguments::{self, borrow, fill, free, give_handle, static_name};
use crate::codes::{self, hg_dtype};
use crate::status::{Outcome, call, hg_status};
use crate::view::{self, hg_view};

/// A contiguous array on the host or on a device. The library orders its own uses of it across
/// streams. Several threads may read it at once; no other may use it while one fills or frees it.
pub struct hg_array {
    pub(crate) array: Array,
}

/// Makes an array whose elements have no particular values. Free it with hg_array_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_array_empty(
    dtype: hg_dtype,
    ndim: u32,
    shape: *const i64,
    device: *const c_char,
    array: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let shape = arguments::shape(arguments::axes(shape, ndim as usize)?)?;
        let (dtype, device) = (codes::dtype(dtype)?, arguments::device(device)?);
        give_handle(array, || Ok(hg_array { array: Array::empty(&shape, dtype, device)? }))
    })
}

/// Makes a copy of a contiguous view on `device`, on the default streams. A copy to the host waits
/// for its contents. Free it with hg_array_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_array_copy_of(
    data: *const hg_view,
    device: *const c_char,
    array: *mut *mut hg_array,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (data, device) = (view::input(data, "data")?.array, arguments::device(device)?);
        give_handle(array, || Ok(hg_array { array: Array::copy_of(data, device)? }))
    })
}

/// Fills in every field of a view of the whole array, which is valid until the array is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_array_view(array: *mut hg_array, view: *mut hg_view) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(view, || view_of(array)) })
}

/// # Safety
/// `array` must be null or live.
pub(crate) unsafe fn view_of(array: *mut hg_array) -> Outcome<hg_view> {
    // SAFETY: this function asks what `borrow` does.
    let owned = &unsafe { borrow(array, "array") }?.array;
    Ok(hg_view {
        size: 0,
        data: owned.as_ptr().cast(),
        bytes: owned.nbytes(),
        offset: 0,
        device: static_name(owned.device()),
        dtype: codes::of_dtype(owned.dtype()),
        ndim: owned.shape().len() as u32,
        // No length exceeds `isize::MAX`, so the bits are the same.
        shape: owned.shape().as_ptr().cast(),
        row_stride: 0,
        array,
    })
}

/// Prepares a device array for work that the caller queues on `stream`: the stream waits for the
/// contents, and the memory is not reused before that work has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_array_use_on(array: *const hg_array, stream: *mut c_void) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let array = &borrow(array, "array")?.array;
        Ok(array.use_on(&Stream::from_raw(array.device(), stream.expose_provenance()))?)
    })
}

/// Frees an array, even one that queued work still uses. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_array_free(array: *mut hg_array) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(array) }
}
