//! DLPack tensors as views and as tables. The structs are `dlpack.h`'s.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use hostgather::{DType, Device, Layout};

use crate::arguments::{self, borrow, fill, give_handle, present, static_name};
use crate::codes;
use crate::open::wrap;
use crate::status::{Failure, HG_WRONG_DTYPE, Outcome, call, hg_status};
use crate::table::hg_table;
use crate::view::{extent, hg_view};

const READ_ONLY: u64 = 1;

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: u32,
    ndim: u32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: DLTensor,
}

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

impl DLTensor {
    fn dtype(&self) -> Outcome<DType> {
        use DType::*;
        let Self { code, bits, lanes, .. } = *self;
        let family: &[DType] = match code {
            0 => &[I8, I16, I32, I64],
            1 => &[U8, U16, U32, U64],
            2 => &[F16, F32, F64],
            4 => &[BF16],
            5 => &[Complex64, Complex128],
            6 => &[Bool],
            10 => &[F8E4M3Fn],
            12 => &[F8E5M2],
            _ => &[],
        };
        let found = family.iter().find(|dtype| dtype.size() * 8 == usize::from(bits) && lanes == 1);
        found.copied().ok_or_else(|| {
            let message = format!("DLPack type {code} of {bits} bits x {lanes} is not supported");
            Failure::new(HG_WRONG_DTYPE, message)
        })
    }

    fn device(&self) -> Outcome<*const c_char> {
        match self.device_type {
            // kDLCPU, and memory that CUDA or ROCm has pinned.
            1 | 3 | 11 => Ok(ptr::null()),
            // kDLCUDA and kDLCUDAManaged.
            2 | 13 => Ok(static_name(Device::cuda(self.device_id))),
            4 => Ok(static_name(Device::opencl(self.device_id))),
            other => Err(Failure::invalid(format!("DLPack device type {other} is not supported"))),
        }
    }

    /// # Safety
    /// The shape and the strides must be as `dlpack.h` says.
    unsafe fn view(&self) -> Outcome<hg_view> {
        let (dtype, ndim) = (self.dtype()?, self.ndim as usize);
        // SAFETY: the caller vouches for both. Strides may be null, for no gaps.
        let (axes, strides) = unsafe {
            let strides = (!self.strides.is_null()).then(|| arguments::axes(self.strides, ndim));
            (arguments::axes(self.shape, ndim)?, strides.transpose()?)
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
        let offset = if layout.nbytes() == 0 { 0 } else { self.byte_offset };
        Ok(hg_view {
            size: 0,
            data: self.data,
            bytes: offset.saturating_add(extent(&layout)),
            offset,
            device: self.device()?,
            dtype: codes::of_dtype(dtype),
            ndim: self.ndim,
            // Not null even for a scalar, since that would mean a flat view.
            shape: axes.as_ptr(),
            row_stride: layout.row_stride(),
            array: ptr::null_mut(),
        })
    }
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
    call(|| unsafe { fill(view, || borrow(tensor.cast::<DLTensor>(), "tensor")?.view()) })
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
        let [major, _] = (*owner.0.as_ptr()).version;
        if major != 1 {
            return Err(Failure::invalid(format!("DLPack {major}.x is not supported")));
        }
        let Versioned { flags, tensor, .. } = owner.0.as_ref();
        let (view, writable) = (tensor.view()?, flags & READ_ONLY == 0);
        give_handle(table, || wrap(&view, writable, owner, device))
    })
}
