//! Id maps.

mod edges;
mod raw;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError, TryLockError};

use hostgather::{Error, GatherOptions, OwnedIds, Result};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

pub use self::raw::Raw;
use crate::array::Array;
use crate::call::{detached, exception, parse, sized};
use crate::store::Store;
use crate::table::Table;

/// What an id costs: the cache lines of its slot and of its place in the list.
const BYTES_AN_ID: usize = 128;

fn run<T: Send>(
    py: Python<'_>,
    ids: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    sized(py, ids.saturating_mul(BYTES_AN_ID), work)
}

/// An array of integers, or a flat list of text.
pub fn into_python(py: Python<'_>, ids: OwnedIds) -> PyResult<Bound<'_, PyAny>> {
    Ok(match ids {
        OwnedIds::Integers(ids) => Bound::new(py, Array::from(ids))?.into_any(),
        OwnedIds::Text(ids) => {
            // `PyList::new` and `PyString::new` panic when memory runs out.
            let list = PyList::empty(py);
            ids.iter().try_for_each(|id| list.append(PyString::from_bytes(py, id.as_bytes())?))?;
            list.into_any()
        }
    })
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct IdMap {
    /// Readers work on a clone. It is locked without the GIL only under a [`Visit`].
    map: Mutex<hostgather::IdMap>,
    /// The process whose threads are in a [`Visit`], and how many are.
    process: AtomicU32,
    visits: AtomicU32,
}

/// Counts a thread that may hold the lock, so that a forked child can tell that it would wait for
/// ever.
struct Visit<'a>(&'a IdMap);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.visits.fetch_sub(1, SeqCst);
    }
}

impl From<hostgather::IdMap> for IdMap {
    fn from(map: hostgather::IdMap) -> Self {
        Self { map: Mutex::new(map), process: AtomicU32::new(0), visits: AtomicU32::new(0) }
    }
}

impl IdMap {
    /// The map as it is now.
    pub fn current(&self, py: Python<'_>) -> PyResult<hostgather::IdMap> {
        match self.map.try_lock() {
            Ok(map) => Ok(map.clone()),
            Err(TryLockError::Poisoned(map)) => Ok(map.into_inner().clone()),
            Err(TryLockError::WouldBlock) => self.locked(py, 0, |map| Ok(map.clone())),
        }
    }

    fn locked<T: Send>(
        &self,
        py: Python<'_>,
        ids: usize,
        work: impl FnOnce(&mut hostgather::IdMap) -> Result<T> + Send,
    ) -> PyResult<T> {
        let own = std::process::id();
        if self.visits.load(SeqCst) > 0 && self.process.load(SeqCst) != own {
            let reason = "this process was forked while another thread was extending the id map";
            return Err(exception(Error::InvalidArgument(reason.into())));
        }
        self.process.store(own, SeqCst);
        self.visits.fetch_add(1, SeqCst);
        let _visit = Visit(self);
        run(py, ids, || work(&mut self.map.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

#[pymethods]
impl IdMap {
    #[new]
    fn new(py: Python<'_>, raw: &Raw) -> PyResult<Self> {
        let raw = raw.ids()?;
        run(py, raw.len(), || hostgather::IdMap::new(raw)).map(Self::from)
    }

    #[staticmethod]
    fn from_values(py: Python<'_>, values: &Raw) -> PyResult<Self> {
        let values = values.ids()?;
        run(py, values.len(), || hostgather::IdMap::from_values(values)).map(Self::from)
    }

    #[staticmethod]
    fn load(py: Python<'_>, store: &Store, name: &str) -> PyResult<Self> {
        store.read(py, |store| hostgather::IdMap::load(store, name)).map(Self::from)
    }

    #[staticmethod]
    fn names(py: Python<'_>, store: &Store) -> PyResult<Vec<String>> {
        store.read(py, |store| Ok(hostgather::IdMap::names(store)))
    }

    fn save(&self, py: Python<'_>, store: &Store, name: &str) -> PyResult<()> {
        let map = self.current(py)?;
        store.write(py, |store| map.save(store, name))
    }

    /// The number of ids, their integer type unless they are text, and the size in bytes.
    fn describe(&self, py: Python<'_>) -> PyResult<(usize, Option<&'static str>, usize)> {
        let map = self.current(py)?;
        Ok((map.len(), map.dtype().map(hostgather::DType::name), map.nbytes()))
    }

    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        self.current(py).map(Self::from)
    }

    fn to_rows(&self, py: Python<'_>, raw: &Raw, default: Option<i64>) -> PyResult<Array> {
        let (map, raw) = (self.current(py)?, raw.ids()?);
        let rows = run(py, raw.len(), || match default {
            Some(default) => map.to_rows_or(raw, default),
            None => map.to_rows(raw),
        });
        rows.map(Array::from)
    }

    fn to_ids<'py>(&self, py: Python<'py>, rows: &Array) -> PyResult<Bound<'py, PyAny>> {
        let (map, count) = (self.current(py)?, rows.shape.iter().product());
        // SAFETY: the call has read the rows when it returns.
        #[allow(unsafe_code)]
        let rows = unsafe { rows.as_input() }?;
        into_python(py, run(py, count, || map.to_ids(rows))?)
    }

    fn extend(&self, py: Python<'_>, raw: &Raw) -> PyResult<()> {
        let raw = raw.ids()?;
        self.locked(py, raw.len(), |map| map.extend(raw))
    }

    fn add_values(&self, py: Python<'_>, values: &Raw) -> PyResult<Array> {
        let values = values.ids()?;
        self.locked(py, values.len(), |map| map.add_values(values)).map(Array::from)
    }
}

/// The maps of a table's rows and of its categories.
#[pyfunction]
fn id_maps(py: Python<'_>, table: &Table) -> PyResult<(Option<IdMap>, Option<IdMap>)> {
    let tensor = table.tensor(py)?;
    let own = |map: Option<&hostgather::IdMap>| map.cloned().map(IdMap::from);
    Ok((own(tensor.id_map()), own(tensor.categories())))
}

/// Another table over the same bytes, with those of the maps that are given.
#[pyfunction]
fn with_id_maps(
    py: Python<'_>,
    table: &Table,
    ids: Option<&IdMap>,
    categories: Option<&IdMap>,
) -> PyResult<Table> {
    let current = |map: Option<&IdMap>| map.map(|map| map.current(py)).transpose();
    let (tensor, ids, categories) = (table.tensor(py)?, current(ids)?, current(categories)?);
    let attach = || {
        let mut copy = tensor.to(tensor.device())?;
        if let Some(labels) = categories {
            copy = copy.with_categories(labels);
        }
        match ids {
            Some(ids) => copy.with_id_map(ids),
            None => Ok(copy),
        }
    };
    Ok(Table::new(detached(py, attach)?, table.writable))
}

/// Turns raw ids into row numbers, as a lookup under `bounds` would.
#[pyfunction]
fn rows_of(py: Python<'_>, table: &Table, raw: &Raw, bounds: &str) -> PyResult<Array> {
    let (tensor, raw) = (table.tensor(py)?, raw.ids()?);
    let options = GatherOptions::new().bounds(parse(bounds)?);
    run(py, raw.len(), || tensor.rows_of(raw, &options)).map(Array::from)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<IdMap>()?;
    module.add_class::<Raw>()?;
    module.add_function(wrap_pyfunction!(edges::import_edges, module)?)?;
    module.add_function(wrap_pyfunction!(id_maps, module)?)?;
    module.add_function(wrap_pyfunction!(with_id_maps, module)?)?;
    module.add_function(wrap_pyfunction!(rows_of, module)?)?;
    Ok(())
}
