//! The base class of the package's `Source`, which finds the table for each call.
//!
//! A wrapped torch tensor can move between calls, and a source then gets another table. The package
//! does that. This only has to notice, quickly, when the package must be asked.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use hostgather::Device;
use hostgather::binding::Strided;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::entry;
use crate::framework::Framework;
use crate::lent::lock;
use crate::table::{InUse, Table};

#[pyclass(frozen, subclass, module = "hostgather._native")]
#[derive(Default)]
pub struct Source {
    /// The framework of the rows for NumPy's ids and Python's.
    home: OnceLock<Py<Framework>>,
    bound: Mutex<Option<Arc<Binding>>>,
}

struct Binding {
    table: Py<Table>,
    /// The tensor that the table borrows, and where its elements were then, if that can be seen.
    wrapped: Option<(Py<PyAny>, Option<Strided>)>,
    /// The source's `torch_version` when its `lasting_table` was last called, or [`NEVER`].
    lasting_version: AtomicI64,
}

const NEVER: i64 = -1;

/// A source's table during one call.
pub struct Open<'py> {
    pub table: Bound<'py, Table>,
    pub tensor: InUse,
}

impl Source {
    #[inline]
    pub fn home<'a, 'py>(this: &'a Bound<'py, Self>) -> PyResult<&'a Bound<'py, Framework>> {
        let home = this.get().home.get().map(|home| home.bind(this.py()));
        home.ok_or_else(|| PyValueError::new_err("the source has no table"))
    }

    #[inline]
    fn peek(&self, tensor: &Bound<'_, PyAny>) -> Option<Strided> {
        self.home.get()?.get().exchange()?.peek(tensor)
    }

    /// Whether it may get another table, as one that wraps a torch tensor does.
    pub fn may_move(&self, py: Python<'_>) -> bool {
        lock(py, &self.bound).as_ref().is_none_or(|bound| bound.wrapped.is_some())
    }

    /// The table as it was last bound, unless it is closed or its tensor may have moved.
    #[inline]
    fn unchanged<'py>(&self, py: Python<'py>) -> Option<Open<'py>> {
        let bound = lock(py, &self.bound).clone()?;
        if let Some((tensor, elements)) = &bound.wrapped
            && self.peek(tensor.bind(py))? != *elements.as_ref()?
        {
            return None;
        }
        Some(Open { tensor: bound.table.get().if_open(py)?, table: bound.table.bind(py).clone() })
    }

    /// The table, up to date, for work on `device`.
    #[inline]
    pub fn open<'py>(this: &Bound<'py, Self>, device: Device) -> PyResult<Open<'py>> {
        if !device.is_cpu() {
            return Self::open_for_device(this);
        }
        let py = this.py();
        this.get().unchanged(py).map_or_else(|| Self::ask(this, intern!(py, "table")), Ok)
    }

    /// A device keeps the memory pinned and may cache it, so torch's writes must be noticed too.
    #[inline(never)]
    fn open_for_device<'py>(this: &Bound<'py, Self>) -> PyResult<Open<'py>> {
        let (py, source) = (this.py(), this.get());
        let version: i64 = this.call_method0(intern!(py, "torch_version"))?.extract()?;
        let binding = || lock(py, &source.bound).clone();
        if binding().is_some_and(|bound| bound.lasting_version.load(Relaxed) == version)
            && let Some(open) = source.unchanged(py)
        {
            return Ok(open);
        }
        let open = Self::ask(this, intern!(py, "lasting_table"))?;
        if let Some(bound) = binding().filter(|bound| bound.table.is(&open.table)) {
            bound.lasting_version.store(version, Relaxed);
        }
        Ok(open)
    }

    /// The table that one of the package's methods returns.
    #[cold]
    fn ask<'py>(this: &Bound<'py, Self>, method: &Bound<'py, PyString>) -> PyResult<Open<'py>> {
        let table = this.call_method0(method)?.cast_into::<Table>()?;
        Ok(Open { tensor: table.get().tensor(this.py())?, table })
    }
}

type Any<'a, 'py> = &'a Bound<'py, PyAny>;
type Tuple<'a, 'py> = &'a Bound<'py, PyTuple>;

/// The operations are those of [`entry`].
#[pymethods]
impl Source {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: Tuple<'_, '_>) -> Self {
        Self::default()
    }

    /// Has later calls use `table`, for as long as the tensor that it wraps stays where it is now.
    fn bind(
        &self,
        py: Python<'_>,
        table: Py<Table>,
        home: Py<Framework>,
        wrapped: Option<Any<'_, '_>>,
    ) {
        _ = self.home.set(home);
        let wrapped = wrapped.map(|tensor| (tensor.clone().unbind(), self.peek(tensor)));
        let old = lock(py, &self.bound).replace(Arc::new(Binding {
            table,
            wrapped,
            lasting_version: NEVER.into(),
        }));
        // Not under the lock, since freeing a tensor can run Python code.
        drop(old);
    }

    #[pyo3(signature = (key, /))]
    fn index<'py>(
        this: &Bound<'py, Self>,
        key: Any<'_, 'py>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        entry::index(this, key)
    }

    #[pyo3(signature = (ids, out = None, options = None, /))]
    fn gather<'py>(
        this: &Bound<'py, Self>,
        ids: Any<'_, 'py>,
        out: Option<Any<'_, 'py>>,
        options: Option<Tuple<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        entry::gather(this, ids, out, options)
    }

    #[pyo3(signature = (ids, pooling, out, options, /))]
    fn gather_pooled<'py>(
        this: &Bound<'py, Self>,
        ids: Any<'_, 'py>,
        pooling: Tuple<'_, 'py>,
        out: Option<Any<'_, 'py>>,
        options: Option<Tuple<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        entry::gather_pooled(this, ids, pooling, out, options)
    }

    #[pyo3(signature = (ids, rows, convert, /))]
    fn write<'py>(
        this: &Bound<'py, Self>,
        ids: Any<'_, 'py>,
        rows: Any<'_, 'py>,
        convert: Any<'_, 'py>,
    ) -> PyResult<()> {
        entry::write(this, ids, rows, convert)
    }

    #[pyo3(signature = (ids, rows, options, /))]
    fn index_add<'py>(
        this: &Bound<'py, Self>,
        ids: Any<'_, 'py>,
        rows: Any<'_, 'py>,
        options: Option<Tuple<'_, 'py>>,
    ) -> PyResult<()> {
        entry::index_add(this, ids, rows, options)
    }

    /// A tensor may refer to its own table.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(bound) = self.bound.try_lock() else { return Ok(()) };
        visit
            .call(bound.as_ref().and_then(|bound| bound.wrapped.as_ref()).map(|(tensor, _)| tensor))
    }
}
