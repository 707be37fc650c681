//! Arrow's PyCapsule interface, in both directions.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_void};

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::call::{exception, interruptible};
use crate::entry;
use crate::options::Options;
use crate::source::Source;
use crate::table::Table;

const SCHEMA: &CStr = c"arrow_schema";
const ARRAY: &CStr = c"arrow_array";
const STREAM: &CStr = c"arrow_array_stream";

/// The address in a capsule of that name, as a number, which may cross to code without the GIL.
fn address_in(capsule: &Bound<'_, PyCapsule>, name: &CStr) -> PyResult<usize> {
    Ok(capsule.pointer_checked(Some(name))?.as_ptr() as usize)
}

#[pyfunction]
pub fn from_arrow(
    schema: &Bound<'_, PyCapsule>,
    array: &Bound<'_, PyCapsule>,
    options: Options,
) -> PyResult<Table> {
    let (py, options) = (array.py(), options.build()?);
    let (schema, array) = (address_in(schema, SCHEMA)?, address_in(array, ARRAY)?);
    // SAFETY: capsules of those names hold those structs, and outlive the call.
    let import = || unsafe { hostgather::from_arrow(array as _, schema as _, &options) };
    Ok(Table::new(interruptible(py, import)?, true))
}

#[pyfunction]
pub fn from_arrow_stream(stream: &Bound<'_, PyCapsule>, options: Options) -> PyResult<Table> {
    let (py, options, stream) = (stream.py(), options.build()?, address_in(stream, STREAM)?);
    // SAFETY: a capsule of that name holds that struct, and outlives the call.
    let import = || unsafe { hostgather::from_arrow_stream(stream as _, &options) };
    Ok(Table::new(interruptible(py, import)?, true))
}

/// An `ArrowSchema` or an `ArrowArray`, which differ in the number of words before `release`.
#[repr(C)]
struct Fields<const WORDS: usize> {
    words: [u64; WORDS],
    release: Option<unsafe extern "C" fn(*mut c_void)>,
    private_data: usize,
}

/// Releases the struct, unless a consumer has moved it out.
#[repr(transparent)]
struct Exported<const WORDS: usize>(UnsafeCell<Fields<WORDS>>);

impl<const WORDS: usize> Exported<WORDS> {
    fn released() -> Self {
        Self(UnsafeCell::new(Fields { words: [0; WORDS], release: None, private_data: 0 }))
    }
}

impl<const WORDS: usize> Drop for Exported<WORDS> {
    fn drop(&mut self) {
        if let Some(release) = self.0.get_mut().release {
            // SAFETY: a struct with a callback is live, and Arrow lets it have been moved.
            unsafe { release(self.0.get().cast()) };
        }
    }
}

/// Gathers on the host, and returns the capsules of the rows' schema and of the rows.
#[pyfunction]
pub fn gather_arrow<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    options: &Bound<'py, PyTuple>,
) -> PyResult<(Bound<'py, PyCapsule>, Bound<'py, PyCapsule>)> {
    let py = source.py();
    let (_, rows) = entry::with_ids(source, ids, options, |tensor, ids, options| {
        tensor.gather_with(ids, options)
    })?;
    let (schema, array) = (Exported::<7>::released(), Exported::<8>::released());
    // SAFETY: each has the size and the alignment of its struct, and its drop releases that.
    unsafe { rows.into_arrow(array.0.get().cast(), schema.0.get().cast()) }.map_err(exception)?;
    Ok((
        PyCapsule::new_with_value(py, schema, SCHEMA)?,
        PyCapsule::new_with_value(py, array, ARRAY)?,
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(from_arrow, module)?)?;
    module.add_function(wrap_pyfunction!(from_arrow_stream, module)?)?;
    module.add_function(wrap_pyfunction!(gather_arrow, module)?)?;
    Ok(())
}
