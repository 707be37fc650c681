//! The ways to make a table.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use hostgather::{Device, HostTensor, Layout, Numa, OpenOptions, UnifiedTensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::{detached, exception, parse};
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
    // SAFETY: the owner keeps those bytes. Torch can move them all the same, so the package compares
    // the address before each call. Access by other ways is the program's to order, as documented.
    let bytes = unsafe { HostTensor::from_raw_parts(start, len, writable, storage.unbind()) };
    let host = bytes.and_then(|bytes| bytes.view(offset, layout)).map_err(exception)?;
    Ok(Table::new(detached(py, || UnifiedTensor::new(host, device))?, array.writable))
}

fn numa_of(node: Option<u32>) -> Numa {
    node.map_or(Numa::Interleave, Numa::Node)
}

#[pyfunction]
pub fn zeros(py: Python<'_>, shape: Vec<usize>, dtype: &str, node: Option<u32>) -> PyResult<Table> {
    let dtype = parse(dtype)?;
    let host = detached(py, || HostTensor::build(&shape, dtype, numa_of(node), |_| Ok(())))?;
    Ok(Table::new(host.into(), true))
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
#[allow(clippy::too_many_arguments)]
pub fn open(
    py: Python<'_>,
    path: PathBuf,
    device: &str,
    key: Option<String>,
    dtype: Option<&str>,
    shape: Option<Vec<i64>>,
    offset: Option<u64>,
    residency: &str,
    writable: bool,
    node: Option<u32>,
) -> PyResult<Table> {
    let signalled = Arc::new(OnceLock::new());
    let seen = Arc::clone(&signalled);
    let check_signals = move |_| match Python::attach(|py| py.check_signals()) {
        Ok(()) => ControlFlow::Continue(()),
        Err(raised) => {
            seen.get_or_init(|| raised);
            ControlFlow::Break(())
        }
    };
    let mut options = OpenOptions::new()
        .device(parse(device)?)
        .residency(parse(residency)?)
        .writable(writable)
        .numa(numa_of(node))
        .progress(check_signals);
    if let Some(key) = key {
        options = options.key(key);
    }
    if let Some(dtype) = dtype {
        options = options.dtype(parse(dtype)?);
    }
    if let Some(shape) = shape {
        options = options.shape(&shape);
    }
    if let Some(offset) = offset {
        options = options.offset(offset);
    }
    let opened = detached(py, || hostgather::open(path, &options));
    match signalled.get() {
        Some(raised) => Err(raised.clone_ref(py)),
        None => Ok(Table::new(opened?, true)),
    }
}
