//! The ways to make a table.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use hostgather::{Device, HostTensor, ImportOptions, Layout, UnifiedTensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{detached, exception, interruptible, parse};
use crate::options::{Given, Options, numa_of};
use crate::store::Store;
use crate::table::Table;

/// Wraps `array` in place. `storage` is the allocation that it is part of, and is what gets pinned.
#[pyfunction]
pub fn borrow(array: &Array, storage: Bound<'_, Array>, device: &str) -> PyResult<Table> {
    let (py, whole, device) = (storage.py(), storage.get(), parse::<Device>(device)?);
    if !array.device.is_cpu() || !whole.device.is_cpu() {
        return Err(PyValueError::new_err("the input must be on the CPU"));
    }
    let ((layout, _), (_, len)) = (array.rows()?, whole.rows()?);
    // `view` refuses an array that does not lie within the storage.
    let offset = match layout.nbytes() {
        0 => 0,
        _ => array.start.addr().wrapping_sub(whole.start.addr()),
    };
    let (start, writable) = (whole.start, whole.writable);
    // SAFETY: the owner keeps those bytes. For a torch tensor, `_torch_storage.py` sees to that where
    // they are used between calls, and otherwise each call first looks whether the tensor has moved.
    // The manual makes the program synchronise any other access.
    let bytes = unsafe { HostTensor::from_raw_parts(start, len, writable, storage.unbind()) };
    let host = bytes.and_then(|bytes| bytes.view(offset, layout)).map_err(exception)?;
    Ok(Table::new(detached(py, || UnifiedTensor::new(host, device))?, array.writable))
}

#[pyfunction]
pub fn zeros(py: Python<'_>, shape: Vec<usize>, dtype: &str, node: Option<u32>) -> PyResult<Table> {
    let dtype = parse(dtype)?;
    let host = interruptible(py, || HostTensor::build(&shape, dtype, numa_of(node), |_| Ok(())))?;
    Ok(Table::new(host.into(), true))
}

#[pyfunction]
pub fn create_npy(
    py: Python<'_>,
    path: PathBuf,
    shape: Vec<usize>,
    dtype: &str,
) -> PyResult<Table> {
    let dtype = parse(dtype)?;
    Ok(Table::new(interruptible(py, || hostgather::create_npy(path, &shape, dtype))?.into(), true))
}

/// Maps the table that another process described. The caller keeps `descriptor`.
#[pyfunction]
pub fn map_descriptor(
    descriptor: u32,
    offset: u64,
    row_stride: usize,
    shape: Vec<usize>,
    dtype: &str,
    writable: bool,
) -> PyResult<Table> {
    // SAFETY: the caller holds the descriptor open during the call, and it is only duplicated.
    let file =
        File::from(unsafe { BorrowedFd::borrow_raw(descriptor.try_into()?) }.try_clone_to_owned()?);
    let host = Layout::new(&shape, parse(dtype)?)
        .and_then(|layout| layout.with_row_stride(row_stride))
        .and_then(|layout| HostTensor::map_file(file, offset, layout, writable));
    Ok(Table::new(host.map_err(exception)?.into(), writable))
}

#[pyfunction]
pub fn open(py: Python<'_>, paths: Vec<PathBuf>, options: Options) -> PyResult<Table> {
    let options = options.build()?;
    Ok(Table::new(interruptible(py, || hostgather::open_shards(&paths, &options))?, true))
}

/// `storage` is the name of a type or of an encoding.
#[pyfunction]
pub fn import_all(
    store: &Bound<'_, Store>,
    sources: Vec<PathBuf>,
    reading: Options,
    name: Option<String>,
    keys: Vec<String>,
    storage: Option<&str>,
    flags: (bool, bool, bool),
) -> PyResult<Vec<String>> {
    let (skip_unreadable, replace, partial) = flags;
    let options = ImportOptions::new().given(name, ImportOptions::name).keys(keys);
    let options = match storage.map(str::parse) {
        Some(Ok(encoding)) => options.quantize(encoding),
        _ => options.given(storage.map(parse).transpose()?, ImportOptions::convert_to),
    };
    let (reading, options) = (
        reading.build()?,
        options.skip_unreadable(skip_unreadable).replace(replace).partial(partial),
    );
    store.get().write(store.py(), |store| store.import_all(&sources, &reading, &options))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(borrow, module)?)?;
    module.add_function(wrap_pyfunction!(create_npy, module)?)?;
    module.add_function(wrap_pyfunction!(import_all, module)?)?;
    module.add_function(wrap_pyfunction!(map_descriptor, module)?)?;
    module.add_function(wrap_pyfunction!(open, module)?)?;
    module.add_function(wrap_pyfunction!(zeros, module)?)?;
    Ok(())
}
