//! The crate's `FeatureStore`, which Python's threads share.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock};

use hostgather::{Device, FeatureStore, Result};
use pyo3::prelude::*;

use crate::call::{detached, dispose, interruptible, sized};
use crate::ids::IdMap;
use crate::options::Options;
use crate::table::Table;

#[pyclass(frozen, module = "hostgather._native")]
pub struct Store {
    /// Waited for without the GIL only. `None` while it is dropped.
    store: RwLock<Option<FeatureStore>>,
    writes: AtomicU64,
}

impl Store {
    /// Runs short `work` without the GIL.
    pub fn read<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&FeatureStore) -> Result<T> + Send,
    ) -> PyResult<T> {
        sized(py, 0, || self.reading(work))
    }

    /// Like [`read`](Self::read), for long work, which Ctrl-C can stop.
    pub fn read_at_length<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&FeatureStore) -> Result<T> + Send,
    ) -> PyResult<T> {
        interruptible(py, || self.reading(work))
    }

    fn reading<T>(&self, work: impl FnOnce(&FeatureStore) -> T) -> T {
        let store = self.store.read().unwrap_or_else(PoisonError::into_inner);
        work(store.as_ref().expect("taken only by drop"))
    }

    /// Runs `work` without the GIL, and with the store to itself. Ctrl-C can stop it.
    pub fn write<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut FeatureStore) -> Result<T> + Send,
    ) -> PyResult<T> {
        interruptible(py, || {
            let mut store = self.store.write().unwrap_or_else(PoisonError::into_inner);
            let outcome = work(store.as_mut().expect("taken only by drop"));
            self.writes.fetch_add(1, Ordering::Relaxed);
            outcome
        })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let store = self.store.get_mut().ok().and_then(Option::take);
        dispose(store);
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: Options, create: bool) -> PyResult<Self> {
        let options = options.build()?;
        let store = interruptible(py, || match create {
            true => FeatureStore::create(path, &options),
            false => FeatureStore::open(path, &options),
        })?;
        Ok(Self { store: Some(store).into(), writes: 0.into() })
    }

    /// Counts this handle's writes. While it stays the same, so do the entries.
    #[getter]
    fn writes(&self) -> u64 {
        self.writes.load(Ordering::Relaxed)
    }

    /// Whether a thread is in a call. In a forked child, that call never ends.
    fn is_busy(&self) -> bool {
        self.store.try_write().is_err()
    }

    fn keys(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.read(py, |store| Ok(store.keys()))
    }

    fn table_names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.read(py, |store| {
            Ok(store.keys().into_iter().filter(|name| store.has_table(name)).collect())
        })
    }

    fn has_table(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.read(py, |store| Ok(store.has_table(name)))
    }

    /// For each name, text that changes whenever its entry does, and whether its table is open.
    fn revisions(
        &self,
        py: Python<'_>,
        names: Vec<String>,
    ) -> PyResult<Vec<(Option<String>, bool)>> {
        self.read(py, |store| {
            Ok(names.iter().map(|name| (store.revision(name), store.is_serving(name))).collect())
        })
    }

    /// The table, and its revision.
    fn get(&self, py: Python<'_>, name: &str) -> PyResult<(Table, Option<String>)> {
        // If a writer has the store, the call may be long.
        let store = self.store.try_read().ok();
        let cost = store.and_then(|store| store.as_ref()?.opening_cost(name)).unwrap_or(usize::MAX);
        let get = |store: &FeatureStore| Ok((store.get(name)?, store.revision(name)));
        let (table, revision) = sized(py, cost, || self.reading(get))?;
        Ok((Table::new(table, true), revision))
    }

    fn get_saved(&self, py: Python<'_>, name: &str) -> PyResult<Table> {
        Ok(Table::new(self.read_at_length(py, |store| store.get_saved(name))?, true))
    }

    fn update(
        &self,
        py: Python<'_>,
        tables: Vec<(String, Bound<'_, Table>)>,
        removed: Vec<String>,
    ) -> PyResult<()> {
        let in_use = tables.iter().map(|(_, table)| table.get().tensor(py));
        let in_use = in_use.collect::<PyResult<Vec<_>>>()?;
        let named: Vec<_> =
            tables.iter().zip(&in_use).map(|((name, _), table)| (name, &**table)).collect();
        self.write(py, |store| store.update_and_remove(&named, &removed))
    }

    fn append(
        &self,
        py: Python<'_>,
        name: &str,
        rows: &Table,
        ids: Option<&IdMap>,
    ) -> PyResult<()> {
        let (rows, ids) = (rows.tensor(py)?, ids.map(|ids| ids.current(py)).transpose()?);
        self.write(py, |store| match ids {
            Some(ids) => {
                rows.synchronize()?;
                store.append(name, &rows.to(Device::CPU)?.with_id_map(ids)?)
            }
            None => store.append(name, &rows),
        })
    }

    fn remove(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.write(py, |store| store.remove(name))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.write(py, FeatureStore::clear)
    }

    fn verify(&self, py: Python<'_>, name: Option<String>) -> PyResult<()> {
        self.read_at_length(py, |store| {
            let names = name.map_or_else(|| store.keys(), |name| vec![name]);
            names.iter().try_for_each(|name| store.verify(name))
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.read(py, FeatureStore::synchronize)
    }
}

/// A table's rows as they are stored: the bytes of a quantised one.
#[pyfunction]
fn as_stored(py: Python<'_>, table: &Table) -> PyResult<Table> {
    let tensor = table.tensor(py)?;
    Ok(Table::new(detached(py, || Ok(tensor.as_stored()))?, false))
}

/// Checks a table against its files' checksums, before all of its rows are copied.
#[pyfunction]
fn verify_checksums(py: Python<'_>, table: &Table) -> PyResult<()> {
    let tensor = table.tensor(py)?;
    sized(py, tensor.layout().nbytes(), || tensor.verify_checksums())
}

/// Counts rows that are read through a view, towards checking the table against its checksums.
#[pyfunction]
fn count_rows_read(py: Python<'_>, table: &Table, rows: usize) -> PyResult<()> {
    let tensor = table.tensor(py)?;
    sized(py, rows.saturating_mul(tensor.layout().row_bytes()), || tensor.count_rows_read(rows))
}

type NamesAndUnit = (Vec<String>, Option<String>);

/// The names of a table's columns, and its unit of time.
#[pyfunction]
fn names_and_unit(py: Python<'_>, table: &Table) -> PyResult<NamesAndUnit> {
    let tensor = table.tensor(py)?;
    let (names, unit) = tensor.names_and_unit();
    Ok((names.to_vec(), unit.map(String::from)))
}

/// Another table over the same bytes, with these names for its columns and this unit of time.
#[pyfunction]
fn with_names_and_unit(
    py: Python<'_>,
    table: &Table,
    names: Vec<String>,
    unit: Option<String>,
) -> PyResult<Table> {
    let tensor = table.tensor(py)?;
    let named = detached(py, || Ok(tensor.to(tensor.device())?.with_names_and_unit(names, unit)))?;
    Ok(Table::new(named, table.writable))
}

/// Fails if rows that are about to be written have other columns or another unit than their place.
#[pyfunction]
fn check_same_meaning(own: NamesAndUnit, given: NamesAndUnit) -> PyResult<()> {
    let [own, given] = [&own, &given].map(|(names, unit)| (&names[..], unit.as_deref()));
    hostgather::UnifiedTensor::check_same_meaning("the table", own, given)
        .map_err(crate::call::exception)
}

/// The checksum that a table has yet to pass, for a process that gets its descriptor.
#[pyfunction]
fn pending_checksum(py: Python<'_>, table: &Table) -> PyResult<Option<(PathBuf, u32, u32)>> {
    Ok(table.tensor(py)?.pending_checksum())
}

#[pyfunction]
fn expect_checksum(py: Python<'_>, table: &Table, checksum: (PathBuf, u32, u32)) -> PyResult<()> {
    table.tensor(py).map(|tensor| tensor.expect_checksum(checksum))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Store>()?;
    module.add_function(wrap_pyfunction!(count_rows_read, module)?)?;
    module.add_function(wrap_pyfunction!(names_and_unit, module)?)?;
    module.add_function(wrap_pyfunction!(with_names_and_unit, module)?)?;
    module.add_function(wrap_pyfunction!(check_same_meaning, module)?)?;
    module.add_function(wrap_pyfunction!(pending_checksum, module)?)?;
    module.add_function(wrap_pyfunction!(expect_checksum, module)?)?;
    module.add_function(wrap_pyfunction!(as_stored, module)?)?;
    module.add_function(wrap_pyfunction!(verify_checksums, module)?)
}
