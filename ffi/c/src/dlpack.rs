//! DLPack tensors as views and as tables.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use hostgather::dlpack::{self, READ_ONLY, Tensor, Versioned};
use hostgather::{Device, Layout};

use crate::arguments::{self, borrow, fill, give_handle, present, static_name};
use crate::codes;
use crate::open::wrap;
use crate::status::{Failure, HG_WRONG_DTYPE, Outcome, call, hg_status};
use crate::table::hg_table;
use crate::view::hg_view;

/// As dlpack.h defines it.
pub struct DLManagedTensorVersioned;

/// A producer's tensor, given back on drop.
struct Imported(NonNull<Versioned>);

// SAFETY: DLPack lets a deleter run on any thread, and nothing else is done with the tensor.
unsafe impl Send for Imported {}
// SAFETY: as above.
unsafe impl Sync for Imported {}

impl Drop for Imported {
    fn drop(&mut self) {
        let tensor = self.0.as_ptr();
        // SAFETY: the tensor is ours, and every major version has the deleter here.
        unsafe { (*tensor).deleter.inspect(|delete| delete(tensor)) };
    }
}

fn device_of(tensor: &Tensor) -> Outcome<*const c_char> {
    let index = tensor.device_id as u32;
    match tensor.device_type {
        dlpack::CPU | dlpack::CUDA_HOST | dlpack::ROCM_HOST => Ok(ptr::null()),
        dlpack::CUDA | dlpack::CUDA_MANAGED => Ok(static_name(Device::cuda(index))),
        dlpack::OPENCL => Ok(static_name(Device::opencl(index))),
        other => Err(Failure::invalid(format!("DLPack device type {other} is not supported"))),
    }
}

/// # Safety
/// The shape and the strides must be as `dlpack.h` says.
unsafe fn view_of(tensor: &Tensor) -> Outcome<hg_view> {
    let dtype = tensor.dtype().map_err(|why| Failure::new(HG_WRONG_DTYPE, why))?;
    let ndim = tensor.ndim as u32 as usize;
    // SAFETY: the caller vouches for both. Strides may be null, for no gaps.
    let (axes, strides) = unsafe {
        let strides = (!tensor.strides.is_null()).then(|| arguments::axes(tensor.strides, ndim));
        (arguments::axes(tensor.shape, ndim)?, strides.transpose()?)
    };
    let shape = arguments::shape(axes)?;
    let mut layout = Layout::new(if ndim == 0 { &[1] } else { &shape }, dtype)?;
    if let Some(strides) = strides.filter(|_| ndim > 0 && layout.nbytes() > 0) {
        let refused = || {
            Failure::invalid(format!(
                "shape {axes:?} with strides {strides:?} is not contiguous rows in order"
            ))
        };
        // The stride of an axis of length 1 means nothing, and producers put anything there.
        let packed = |axis: usize| axes[axis + 1..].iter().product::<i64>();
        if (1..ndim).any(|axis| axes[axis] > 1 && strides[axis] != packed(axis)) {
            return Err(refused());
        }
        if axes[0] > 1 {
            let stride = usize::try_from(strides[0]).map_err(|_| refused())?;
            layout = layout.with_row_stride(stride.saturating_mul(dtype.size()))?;
        }
    }
    let offset = if layout.nbytes() == 0 { 0 } else { tensor.byte_offset as usize };
    Ok(hg_view {
        size: 0,
        data: tensor.data.cast(),
        bytes: offset.saturating_add(layout.extent()),
        offset,
        device: device_of(tensor)?,
        dtype: codes::of_dtype(dtype),
        ndim: ndim as u32,
        // Not null even for a scalar, since that would mean a flat view.
        shape: axes.as_ptr(),
        row_stride: layout.row_stride(),
        array: ptr::null_mut(),
    })
}

/// Describes `tensor`, a `const DLTensor *`, as a view, for ids, rows, an output or a table. The
/// view borrows the tensor's memory and its shape. An OpenCL tensor's device_id is taken for the N
/// of "opencl:N"; set `view->device` afterwards if it is not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_view_from_dlpack(
    tensor: *const c_void,
    view: *mut hg_view,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(view, || view_of(borrow(tensor.cast(), "tensor")?)) })
}

/// Like hg_table_wrap, for a host tensor. The table is read-only if the tensor's flags say so.
/// The library takes the tensor over, and calls its deleter once, even if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_from_dlpack(
    tensor: *mut DLManagedTensorVersioned,
    device: *const c_char,
    table: *mut *mut hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms. Only the version is read until it is known.
    call(|| unsafe {
        let owner = Imported(present(tensor.cast::<Versioned>(), "tensor")?);
        let major = (*owner.0.as_ptr()).major;
        if major != 1 {
            return Err(Failure::invalid(format!("DLPack {major}.x is not supported")));
        }
        let Versioned { flags, tensor, .. } = owner.0.as_ref();
        let (view, writable) = (view_of(tensor)?, flags & READ_ONLY == 0);
        give_handle(table, || wrap(&view, writable, owner, device))
    })
}
