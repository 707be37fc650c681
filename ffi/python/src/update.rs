//! What changes how a table is read: the cache, plans and encodings.
#![allow(unsafe_code)]

use hostgather::{ArrayRef, Device, Plan, Stats, UnifiedTensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Array;
use crate::call::{detached, interruptible, parse};
use crate::entry;
use crate::source::Source;
use crate::table::Table;

#[pyfunction]
pub fn cache(
    py: Python<'_>,
    table: &Table,
    device: &str,
    nbytes: usize,
    scores: Option<&Array>,
) -> PyResult<usize> {
    let (tensor, device) = (table.tensor(py)?, parse(device)?);
    // SAFETY: the scores have been read when the call returns.
    let scores = scores.map(|scores| unsafe { scores.as_input() }).transpose()?;
    interruptible(py, || tensor.cache(device, nbytes, scores))
}

#[pyfunction]
pub fn refresh(py: Python<'_>, table: &Table) -> PyResult<()> {
    let tensor = table.tensor(py)?;
    detached(py, || tensor.refresh())
}

/// The sum over `tables`.
#[pyfunction]
pub fn stats<'py>(
    py: Python<'py>,
    tables: Vec<Bound<'py, Table>>,
    reset: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let mut stats = Stats::default();
    for table in tables {
        let tensor = table.get().tensor(py)?;
        let part = detached(py, || if reset { tensor.reset_stats() } else { tensor.stats() })?;
        stats.rows += part.rows;
        stats.merged_rows += part.merged_rows;
        stats.cache_hits += part.cache_hits;
        stats.cpu_rows += part.cpu_rows;
        stats.link_bytes += part.link_bytes;
    }
    let entries = PyDict::new(py);
    entries.set_item("rows", stats.rows)?;
    entries.set_item("merged_rows", stats.merged_rows)?;
    entries.set_item("cache_hits", stats.cache_hits)?;
    entries.set_item("hit_rate", stats.hit_rate())?;
    entries.set_item("cpu_rows", stats.cpu_rows)?;
    entries.set_item("link_bytes", stats.link_bytes)?;
    Ok(entries)
}

/// The device, its fastest plan, and every plan with its seconds.
#[pyfunction]
pub fn tune<'py>(
    source: &Bound<'py, Source>,
    ids: &Bound<'py, PyAny>,
    options: &Bound<'py, PyTuple>,
) -> PyResult<(String, String, Trials)> {
    let tune = |tensor: &UnifiedTensor, ids: ArrayRef<'_>, options: &_| tensor.tune(ids, options);
    let (device, tuning) = entry::with_ids(source, ids, options, tune)?;
    let trials = tuning.trials.iter().map(|(plan, time)| (plan.to_string(), time.as_secs_f64()));
    Ok((device.to_string(), tuning.plan.to_string(), trials.collect()))
}

type Trials = Vec<(String, f64)>;

#[pyfunction]
pub fn plan(py: Python<'_>, table: &Table, device: &str) -> PyResult<String> {
    let (tensor, device) = (table.tensor(py)?, parse(device)?);
    Ok(py.detach(|| tensor.plan(device)).to_string())
}

/// The host has no plans, so for it the text is only checked.
#[pyfunction]
pub fn set_plan(py: Python<'_>, table: &Table, device: &str, plan: &str) -> PyResult<()> {
    let (tensor, device, plan) =
        (table.tensor(py)?, parse::<Device>(device)?, parse::<Plan>(plan)?);
    detached(py, || if device.is_cpu() { Ok(()) } else { tensor.set_plan(device, plan) })
}

#[pyfunction]
pub fn quantize(py: Python<'_>, table: &Table, encoding: &str) -> PyResult<Table> {
    let (tensor, encoding) = (table.tensor(py)?, parse(encoding)?);
    Ok(Table::new(interruptible(py, || tensor.quantize(encoding))?, false))
}

/// A quantised table from its rows as they are stored, mapped for no device.
#[pyfunction]
pub fn from_encoded(
    py: Python<'_>,
    bytes: &Table,
    encoding: &str,
    row_shape: Vec<usize>,
) -> PyResult<Table> {
    let (bytes, encoding) = (bytes.tensor(py)?, parse(encoding)?);
    let wrap =
        || UnifiedTensor::from_encoded(bytes.host()?.clone(), encoding, &row_shape, Device::CPU);
    Ok(Table::new(detached(py, wrap)?, false))
}
