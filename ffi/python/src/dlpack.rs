//! DLPack capsules, legacy and versioned, in both directions.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::{NonNull, null_mut};

use hostgather::Device;
use hostgather::dlpack::{CPU, CUDA, CUDA_HOST, CUDA_MANAGED, IS_COPIED, READ_ONLY, ROCM_HOST};
use hostgather::dlpack::{Legacy, Tensor, Versioned, type_code};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::array::{Array, Owner, Shape, compact_strides};

pub const HOST: (i32, i32) = (CPU, 0);

/// What the two kinds of managed tensor have in common.
trait Managed: Sized {
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(tensor: Tensor, flags: u64) -> Self;

    /// # Safety
    /// `this` must be live and ours, and is not used again.
    unsafe fn delete(this: *mut Self);
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(tensor: Tensor, _: u64) -> Self {
        Self { tensor, context: null_mut(), deleter: Some(delete_export) }
    }

    unsafe fn delete(this: *mut Self) {
        // SAFETY: the caller vouches for `this`.
        unsafe { (*this).deleter.inspect(|delete| delete(this)) };
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, flags: u64) -> Self {
        Self {
            major: 1,
            minor: 1,
            context: null_mut(),
            deleter: Some(delete_export),
            flags,
            tensor,
        }
    }

    unsafe fn delete(this: *mut Self) {
        // SAFETY: the caller vouches for `this`, and every major version has the deleter here.
        unsafe { (*this).deleter.inspect(|delete| delete(this)) };
    }
}

pub fn device_code(device: Device) -> PyResult<(i32, i32)> {
    match device.backend() {
        "cpu" => Ok(HOST),
        "cuda" => Ok((CUDA, device.index() as i32)),
        _ => Err(PyBufferError::new_err(format!("memory on {device} cannot cross by DLPack"))),
    }
}

/// A producer's tensor, given back on drop.
pub struct Imported(Kind);

enum Kind {
    Legacy(NonNull<Legacy>),
    Versioned(NonNull<Versioned>),
}

impl Drop for Imported {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            // A deleter may run Python code, which must not see an exception that is on its way up.
            let raised = PyErr::take(py);
            // SAFETY: `consume` made the tensor ours, and this is its only release.
            unsafe {
                match self.0 {
                    Kind::Legacy(tensor) => Legacy::delete(tensor.as_ptr()),
                    Kind::Versioned(tensor) => Versioned::delete(tensor.as_ptr()),
                }
            }
            if let Some(raised) = raised {
                raised.restore(py);
            }
        });
    }
}

/// Takes the tensor out of `capsule`, if that is an unused capsule of this kind.
fn consume<M: Managed>(capsule: &Bound<'_, PyAny>) -> Option<NonNull<M>> {
    let capsule = capsule.as_ptr();
    // SAFETY: the check takes any object, the other calls cannot fail after it, and the new name is
    // static.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1).then_some(())?;
        let tensor = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
        ffi::PyCapsule_SetName(capsule, M::USED_NAME.as_ptr());
        NonNull::new(tensor.cast())
    }
}

pub fn import(capsule: &Bound<'_, PyAny>) -> PyResult<Array> {
    if let Some(managed) = consume::<Legacy>(capsule) {
        // SAFETY: a capsule of that name holds such a struct, which is now ours.
        return unsafe {
            describe(&managed.as_ref().tensor, true, Imported(Kind::Legacy(managed)))
        };
    }
    let managed = consume::<Versioned>(capsule)
        .ok_or_else(|| PyTypeError::new_err("expected a DLPack capsule that has not been used"))?;
    let owner = Imported(Kind::Versioned(managed));
    // SAFETY: as above. Only the version is read until it is known to be ours.
    unsafe {
        match (*managed.as_ptr()).major {
            1 => describe(&managed.as_ref().tensor, managed.as_ref().flags & READ_ONLY == 0, owner),
            major => Err(PyBufferError::new_err(format!("DLPack {major}.x is not supported"))),
        }
    }
}

/// # Safety
/// `tensor` must be a valid `DLTensor` that `owner` keeps.
unsafe fn describe(tensor: *const Tensor, writable: bool, owner: Imported) -> PyResult<Array> {
    // SAFETY: the caller vouches for it. It is copied, since an error drops `owner`.
    let tensor = unsafe { tensor.read() };
    let dtype = tensor.dtype().map_err(PyTypeError::new_err)?;
    let device = match (tensor.device_type, u32::try_from(tensor.device_id)) {
        (CPU | CUDA_HOST | ROCM_HOST, _) => Device::CPU,
        (CUDA | CUDA_MANAGED, Ok(index)) => Device::cuda(index),
        (kind, _) => {
            return Err(PyBufferError::new_err(format!("unsupported DLPack device {kind}")));
        }
    };
    let malformed =
        || PyBufferError::new_err("the DLPack tensor has an impossible shape or stride");
    let ndim = usize::try_from(tensor.ndim).map_err(|_| malformed())?;
    let axes = |values: *const i64| match ndim {
        0 => Some(&[][..]),
        // SAFETY: a valid tensor has `ndim` values behind each pointer that is not null.
        _ => (!values.is_null()).then(|| unsafe { std::slice::from_raw_parts(values, ndim) }),
    };
    let lengths = axes(tensor.shape).ok_or_else(malformed)?.iter();
    let shape: Shape =
        lengths.map(|&n| n.try_into().map_err(|_| malformed())).collect::<PyResult<_>>()?;
    let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(dtype.size() as isize);
    let strides = match axes(tensor.strides) {
        Some(strides) => strides.iter().map(in_bytes).collect(),
        None => compact_strides(&shape, dtype),
    };
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    let owner = Owner::Producer { _tensor: owner };
    Ok(Array { start, shape, strides, dtype, device, writable, owner })
}

/// A managed tensor and all that it points to.
#[repr(C)]
struct Export<M> {
    /// First, so that a pointer to it is a pointer to the whole.
    managed: M,
    /// The shape, then the strides.
    _axes: Vec<i64>,
    _array: Py<Array>,
}

unsafe extern "C" fn delete_export<M>(managed: *mut M) {
    // Consumers call this on any thread. Once the interpreter has gone, the export is leaked.
    // SAFETY: it came from `Box::into_raw` in `capsule_of`, and a deleter is called once.
    Python::try_attach(|_| drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) }));
}

unsafe extern "C" fn destroy_capsule<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the dying capsule. While it has its first name, the tensor is its own.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            M::delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

pub fn export(
    array: Bound<'_, Array>,
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'_, PyAny>> {
    // Torch ignores the read-only flag, and its write to such memory would end the process.
    if !array.get().writable {
        return Err(PyBufferError::new_err(
            "read-only memory is exported by DLPack only as a copy: pass copy=True",
        ));
    }
    match versioned {
        true => capsule_of::<Versioned>(array, if copied { IS_COPIED } else { 0 }),
        false => capsule_of::<Legacy>(array, 0),
    }
}

fn capsule_of<M: Managed>(array: Bound<'_, Array>, flags: u64) -> PyResult<Bound<'_, PyAny>> {
    let (py, fields) = (array.py(), array.get());
    let (dtype, data, ndim) = (fields.dtype, fields.start, fields.shape.len());
    let size = dtype.size() as isize;
    let (device_type, device_id) = device_code(fields.device)?;
    if fields.strides.iter().any(|stride| stride % size != 0) {
        return Err(PyBufferError::new_err(format!(
            "DLPack cannot describe this array of {dtype}"
        )));
    }
    let strides = fields.strides.iter().map(|stride| (stride / size) as i64);
    let axes: Vec<i64> = fields.shape.iter().map(|&length| length as i64).chain(strides).collect();
    let tensor = Tensor {
        data,
        device_type,
        device_id,
        ndim: ndim as i32,
        code: type_code(dtype),
        bits: size as u8 * 8,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[ndim..].as_ptr(),
        byte_offset: 0,
    };
    let export = Export { managed: M::new(tensor, flags), _axes: axes, _array: array.unbind() };
    let managed = Box::into_raw(Box::new(export)).cast::<M>();
    // SAFETY: the name is static, and the capsule owns `managed` if it was made; otherwise we do.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(destroy_capsule::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| M::delete(managed))
    }
}
