//! DLPack's C exchange table, through which a framework's arrays cross with no Python code between.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null, null_mut};

use hostgather::binding::{Managed, Strided};
use hostgather::dlpack::{Tensor, Versioned, type_code};
use hostgather::{DType, Device};
use pyo3::exceptions::{PyBufferError, PyMemoryError, PyRuntimeError};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple, PyType};

use crate::array::Array;
use crate::call::{exception, parse};
use crate::dlpack::{self, Kept, device_code, refused};

/// `DLPackExchangeAPIHeader`, which every version starts with.
#[repr(C)]
struct Header {
    major: u32,
    minor: u32,
    older: *const Header,
}

type SetError = unsafe extern "C" fn(*mut c_void, kind: *const c_char, message: *const c_char);

/// `DLPackExchangeAPI` of version 1. All but `allocate` fail with a Python exception set.
#[repr(C)]
struct Functions {
    header: Header,
    allocate:
        unsafe extern "C" fn(*mut Tensor, *mut *mut Versioned, *mut c_void, SetError) -> c_int,
    from_object: unsafe extern "C" fn(*mut PyObject, *mut *mut Versioned) -> c_int,
    to_object: unsafe extern "C" fn(*mut Versioned, *mut *mut PyObject) -> c_int,
    describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

// SAFETY: DLPack has the table stay as it is for the life of the process.
unsafe impl Sync for Functions {}

/// One framework's exchange table, with the facts about the framework that the table lacks.
#[pyclass(frozen, module = "hostgather._native")]
pub struct Exchange {
    functions: &'static Functions,
    /// The type that the functions take.
    kind: Py<PyType>,
    /// Whether rows on the host come back in this framework.
    pub serves_host: bool,
    /// Replaces the table's allocator. It takes a shape and the names of a type and a device.
    empty: Option<Py<PyAny>>,
    /// Predicates that are true of an array whose memory does not hold its values.
    unreadable: Vec<Py<PyAny>>,
    /// Predicates that are true of an array that must not be filled.
    unwritable: Vec<Py<PyAny>>,
}

fn check(py: Python<'_>, status: c_int) -> PyResult<()> {
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) }
}

fn present(tensor: *mut Versioned) -> PyResult<NonNull<Versioned>> {
    NonNull::new(tensor).ok_or_else(|| PyBufferError::new_err("the producer gave no tensor"))
}

/// Whether every one of `tests` is false of `array`.
#[inline]
fn passes(array: &Bound<'_, PyAny>, tests: &[Py<PyAny>]) -> bool {
    tests.iter().all(|test| {
        // SAFETY: both are live objects and null ends the list. Unlike `call1` it builds no tuple.
        let verdict = unsafe {
            let end = null_mut::<PyObject>();
            let verdict = ffi::PyObject_CallFunctionObjArgs(test.as_ptr(), array.as_ptr(), end);
            Bound::from_owned_ptr_or_err(array.py(), verdict)
        };
        matches!(verdict.and_then(|verdict| verdict.is_truthy()), Ok(false))
    })
}

/// # Safety
/// `error` must point to an `Option<PyErr>`, and the texts must end in NUL.
unsafe extern "C" fn keep_error(error: *mut c_void, kind: *const c_char, message: *const c_char) {
    // SAFETY: `allocate` passes such a pointer, and DLPack has the framework pass such texts.
    unsafe {
        let message = CStr::from_ptr(message).to_string_lossy().into_owned();
        *error.cast() = Some(match CStr::from_ptr(kind).to_bytes() {
            b"MemoryError" => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        });
    }
}

impl Exchange {
    /// Where the elements of `array` are, for as long as no Python code changes it. `None` if the
    /// framework cannot say.
    #[inline]
    pub fn peek(&self, array: &Bound<'_, PyAny>) -> Option<Strided> {
        let Some(describe) = self.functions.describe else {
            return self.borrow(array).ok().map(|array| Strided::clone(&array));
        };
        array.is_instance(self.kind.bind(array.py())).ok()?.then_some(())?;
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the array is of the table's type, and a call that succeeds fills `tensor`.
        unsafe {
            check(array.py(), describe(array.as_ptr(), tensor.as_mut_ptr())).ok()?;
            Strided::from_dlpack(tensor.assume_init_ref()).ok()
        }
    }

    /// [Peeks](Self::peek) at an array to read.
    #[inline]
    pub fn input(&self, array: &Bound<'_, PyAny>) -> Option<Strided> {
        passes(array, &self.unreadable).then(|| self.peek(array))?
    }

    /// [Peeks](Self::peek) at an array to fill.
    #[inline]
    pub fn output(&self, array: &Bound<'_, PyAny>) -> Option<Strided> {
        passes(array, &self.unwritable).then(|| self.input(array))?
    }

    /// # Safety
    /// `tensor` must be live, and is the framework's from now on.
    #[inline]
    unsafe fn object_of<'py>(
        &self,
        py: Python<'py>,
        tensor: NonNull<Versioned>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut object = null_mut();
        // SAFETY: the call takes the tensor over, and gives a new reference.
        unsafe {
            check(py, (self.functions.to_object)(tensor.as_ptr(), &mut object))?;
            Bound::from_owned_ptr_or_err(py, object)
        }
    }

    /// Host `rows` as the framework's array, which then needs no GIL to free them.
    #[inline]
    pub fn give<'py>(
        &self,
        py: Python<'py>,
        rows: hostgather::Array,
    ) -> PyResult<Bound<'py, PyAny>> {
        let tensor = rows.into_dlpack().map_err(exception)?;
        // SAFETY: the tensor is new.
        unsafe { self.object_of(py, tensor) }
    }

    /// A new array from the framework's allocator, for use on its current stream.
    pub fn allocate<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(empty) = &self.empty {
            let shape = PyTuple::new(py, shape)?;
            return empty.bind(py).call1((shape, dtype.name(), device.to_string()));
        }
        let (device_type, device_id) = device_code(device)?;
        let shape = shape.iter().map(|&n| i64::try_from(n)).collect::<Result<Vec<_>, _>>()?;
        let mut wanted = Tensor {
            data: null_mut(),
            device_type,
            device_id,
            ndim: shape.len() as i32,
            code: type_code(dtype),
            bits: dtype.size() as u8 * 8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: null(),
            byte_offset: 0,
        };
        let (mut tensor, mut error) = (null_mut(), None::<PyErr>);
        // SAFETY: the call reads only the type, the shape and the device, and gives a new tensor.
        unsafe {
            let place = (&raw mut error).cast();
            (self.functions.allocate)(&mut wanted, &mut tensor, place, keep_error);
            self.object_of(py, error.map_or_else(|| present(tensor), Err)?)
        }
    }

    /// The handle of the stream that the framework would put work for `device` on.
    pub fn stream(&self, py: Python<'_>, device: Device) -> PyResult<usize> {
        let ((kind, index), mut stream) = (device_code(device)?, null_mut());
        // SAFETY: the call only writes the handle.
        check(py, unsafe { (self.functions.current_stream)(kind, index, &mut stream) })?;
        // 0 and 1 both name the legacy default stream.
        Ok(Some(stream.expose_provenance()).filter(|&handle| handle != 1).unwrap_or(0))
    }
}

#[pymethods]
impl Exchange {
    /// The table of the arrays of type `kind`, if they have one in a version that is known.
    #[staticmethod]
    #[pyo3(signature = (
        kind, *, serves_host = false, empty = None, unreadable = Vec::new(), unwritable = Vec::new(),
    ))]
    fn of(
        kind: Bound<'_, PyType>,
        serves_host: bool,
        empty: Option<Py<PyAny>>,
        unreadable: Vec<Py<PyAny>>,
        unwritable: Vec<Py<PyAny>>,
    ) -> Option<Self> {
        let capsule = kind.getattr("__dlpack_c_exchange_api__").ok()?;
        let table = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api"));
        let mut header = table.ok()?.as_ptr().cast_const().cast::<Header>();
        // SAFETY: a capsule of that name holds a chain of tables, newest first, that are never freed.
        let functions = unsafe {
            while header.as_ref()?.major != 1 {
                header = (*header).older;
            }
            &*header.cast::<Functions>()
        };
        Some(Self { functions, kind: kind.unbind(), serves_host, empty, unreadable, unwritable })
    }

    /// The memory of `array`. On a device it is ready for work on the current stream.
    pub fn borrow(&self, array: &Bound<'_, PyAny>) -> PyResult<Array> {
        if !array.is_instance(self.kind.bind(array.py()))? {
            return Err(PyBufferError::new_err("the array is not of this framework"));
        }
        let mut tensor = null_mut();
        // SAFETY: the array is of the table's type, and a call that succeeds gives a new tensor.
        dlpack::array_of(unsafe {
            check(array.py(), (self.functions.from_object)(array.as_ptr(), &mut tensor))?;
            Managed::versioned(present(tensor)?)
        })
    }

    /// `memory` as the framework's array, without a copy, ready for work on the current stream.
    fn adopt<'py>(&self, memory: &Bound<'py, Array>) -> PyResult<Bound<'py, PyAny>> {
        let (py, array, kept) = (memory.py(), memory.get(), Kept::new(memory)?);
        if !array.device.is_cpu() {
            array.hand_over(py, Some(self.stream(py, array.device)?.max(1) as isize))?;
        }
        // SAFETY: the tensor is new.
        unsafe { self.object_of(py, array.to_dlpack(0, || kept).map_err(refused)?) }
    }

    fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<usize>,
        dtype: &str,
        device: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.allocate(py, &shape, parse(dtype)?, parse(device)?)
    }

    fn current_stream(&self, py: Python<'_>, device: &str) -> PyResult<usize> {
        self.stream(py, parse(device)?)
    }
}
