//! `hostgather._native`: converts arguments, calls the crate and converts errors.
//!
//! Operations on tables start in [`entry`]. It knows NumPy's arrays and DLPack. All that is
//! particular to a framework is in the Python package around it.
#![deny(unsafe_code)]

mod argument;
mod array;
mod arrow;
mod bags;
mod call;
mod collection;
mod create;
mod dlpack;
mod dynamic;
mod entry;
mod exchange;
mod exit;
mod framework;
mod graph;
mod ids;
mod lent;
mod loader;
mod ndarray;
mod options;
mod package;
mod request;
mod source;
mod store;
mod table;
mod training;
mod update;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use hostgather::{Bounds, DType, Device};
    use pyo3::prelude::*;
    use pyo3::types::PyDict;

    #[pymodule_export]
    use crate::array::Array;
    use crate::call::{self, parse};
    #[pymodule_export]
    use crate::update::{cache, from_encoded, plan, quantize, refresh, set_plan, stats, tune};
    #[pymodule_export]
    use crate::{
        call::forget_long_calls, entry::gather_each, exchange::Exchange, exit::fail_at_exit,
    };
    #[pymodule_export]
    use crate::{framework::Framework, request::destination_of, source::Source, table::Table};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        call::collect_warnings();
        crate::exit::register();
        crate::arrow::register(module)?;
        module.add_class::<crate::collection::Collection>()?;
        crate::create::register(module)?;
        crate::dynamic::register(module)?;
        crate::graph::register(module)?;
        crate::ids::register(module)?;
        crate::loader::register(module)?;
        crate::store::register(module)?;
        crate::training::register(module)?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }

    /// The full name of a device, such as `cuda:0` for `cuda`.
    #[pyfunction]
    fn device_name(py: Python<'_>, name: &str) -> PyResult<String> {
        call::detached(py, || name.parse::<Device>()).map(|device| device.to_string())
    }

    /// The full name of an element type, such as `float32` for `f32`.
    #[pyfunction]
    fn dtype_name(name: &str) -> PyResult<&'static str> {
        parse(name).map(DType::name)
    }

    /// The row that each id names in a table of that many `rows`, or -1 for none.
    #[pyfunction]
    #[allow(unsafe_code)]
    fn resolve_ids(py: Python<'_>, ids: &Array, rows: usize, bounds: &str) -> PyResult<Array> {
        // SAFETY: the ids have been read when the call returns.
        let (ids, bounds) = (unsafe { ids.as_input() }?, parse::<Bounds>(bounds)?);
        call::detached(py, || bounds.rows_of(ids, rows)).map(Array::from)
    }

    #[pyfunction]
    fn pinned_private_bytes() -> usize {
        hostgather::pinned_private_bytes()
    }

    #[pyfunction]
    fn devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
        let describe = |info: hostgather::DeviceInfo| {
            let entry = PyDict::new(py);
            entry.set_item("device", info.device.to_string())?;
            entry.set_item("name", info.name)?;
            entry.set_item("memory_bytes", info.memory_bytes)?;
            entry.set_item("maps_writable", info.maps_writable)?;
            entry.set_item("maps_read_only", info.maps_read_only)?;
            Ok(entry)
        };
        py.detach(hostgather::devices).into_iter().map(describe).collect()
    }

    #[pyfunction]
    #[allow(unsafe_code)]
    fn load_backend(py: Python<'_>, path: PathBuf) -> PyResult<String> {
        // SAFETY: loading a back end runs its code, which is what the user asked for.
        call::detached(py, || unsafe { hostgather::load_backend(path) })
    }

    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| hostgather::cli::run(arguments))
    }
}
