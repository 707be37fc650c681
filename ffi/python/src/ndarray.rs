//! NumPy's arrays, through its C API: several times cheaper than DLPack, and open to more types.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;

use hostgather::{ArrayRef, DType, Device};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::{Array, Owner};

fn check_size(descriptor: &Bound<'_, PyArrayDescr>, dtype: DType) -> PyResult<()> {
    match descriptor.itemsize() == dtype.size() && !descriptor.has_object() {
        true => Ok(()),
        false => Err(PyValueError::new_err(format!("{descriptor} cannot stand for {dtype}"))),
    }
}

pub fn import(array: &Bound<'_, PyUntypedArray>, dtype: DType) -> PyResult<Array> {
    check_size(&array.dtype(), dtype)?;
    // SAFETY: it is a live array, and the GIL is held.
    let fields = unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    Ok(Array {
        start: fields.data.cast(),
        shape: array.shape().into(),
        strides: array.strides().into(),
        dtype,
        device: Device::CPU,
        writable: fields.flags & NPY_ARRAY_WRITEABLE != 0,
        owner: Owner::Python { _object: array.clone().into_any().unbind() },
    })
}

/// The array as ids, if it is contiguous native integers with at least one axis.
#[inline]
pub fn as_plain_ids<'a>(array: &'a Bound<'_, PyUntypedArray>) -> Option<ArrayRef<'a>> {
    let descriptor = array.dtype();
    let dtype = match (descriptor.kind(), descriptor.itemsize()) {
        (b'i', 8) => DType::I64,
        (b'i', 4) => DType::I32,
        _ => return None,
    };
    if array.ndim() == 0 || !array.is_c_contiguous() || !descriptor.is_native_byteorder()? {
        return None;
    }
    // SAFETY: the borrow keeps the array alive, and its elements are as just checked.
    unsafe {
        let start = (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast();
        ArrayRef::from_raw_parts(Device::CPU, start, array.shape(), dtype).ok()
    }
}

/// A view of `array` that keeps it alive.
#[inline]
pub fn export<'py>(
    array: Bound<'py, Array>,
    descriptor: &Bound<'py, PyArrayDescr>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, fields) = (array.py(), array.get());
    check_size(descriptor, fields.dtype)?;
    if !fields.device.is_cpu() {
        return Err(PyValueError::new_err(format!(
            "NumPy cannot view memory on {}",
            fields.device
        )));
    }
    // SAFETY: the fields describe host memory that `array` keeps, and `array` becomes the view's
    // base. NumPy only reads the shape and the strides, and takes over both references given to it.
    unsafe {
        let view = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.clone().into_dtype_ptr(),
            fields.shape.len() as c_int,
            fields.shape.as_ptr().cast_mut().cast(),
            fields.strides.as_ptr().cast_mut(),
            fields.start.cast(),
            if fields.writable { NPY_ARRAY_WRITEABLE } else { 0 },
            null_mut(),
        );
        let view = Bound::from_owned_ptr_or_err(py, view)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, view.as_ptr().cast(), array.into_ptr()) {
            0 => Ok(view),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
