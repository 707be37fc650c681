//! Optimisers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use hostgather::{Algorithm, Device, Error, HostTensor, Hyperparameters, UnifiedTensor};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use crate::argument::Argument;
use crate::bags::Bags;
use crate::call::{Disposed, detached, exception, interruptible, parse};
use crate::entry::finish_write;
use crate::lent::lock;
use crate::request::CallOptions;
use crate::source::{Open, Source};
use crate::table::{Keeper, Table};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Optimizer>()?;
    module.add_function(wrap_pyfunction!(prepare_steps, module)?)?;
    module.add_function(wrap_pyfunction!(state_names, module)?)
}

#[pyfunction]
fn state_names(algorithm: &str) -> PyResult<Vec<&'static str>> {
    Ok(parse::<Algorithm>(algorithm)?.state_names().to_vec())
}

/// Gives each of `optimizers` its count of steps so far, and the `settings` for that count.
#[pyfunction]
fn prepare_steps(
    py: Python<'_>,
    optimizers: Vec<Bound<'_, Optimizer>>,
    counts: Vec<u64>,
    settings: BTreeMap<u64, Settings>,
) -> PyResult<()> {
    for (optimizer, count) in optimizers.iter().zip(counts) {
        let core = &*optimizer.get().latest(py).core;
        if core.steps() != count {
            detached(py, || core.set_steps(count))?;
        }
        let settings = settings.get(&count).ok_or_else(|| PyKeyError::new_err(count))?;
        core.set_hyperparameters(settings.0).map_err(exception)?;
    }
    Ok(())
}

/// [`Hyperparameters`] as a dict. Those that it lacks have their defaults, and `lr` is then 0.
pub struct Settings(pub Hyperparameters);

impl FromPyObject<'_, '_> for Settings {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (py, given, mut all) = (given.py(), given.cast::<PyDict>()?, Hyperparameters::new(0.0));
        if let Some(lr) = given.get_item(intern!(py, "lr"))? {
            all.lr = lr.extract()?;
        }
        if let Some(eps) = given.get_item(intern!(py, "eps"))? {
            all.eps = eps.extract()?;
        }
        if let Some(betas) = given.get_item(intern!(py, "betas"))? {
            all.betas = betas.extract::<[f64; 2]>()?.into();
        }
        if let Some(weight_decay) = given.get_item(intern!(py, "weight_decay"))? {
            all.weight_decay = weight_decay.extract()?;
        }
        if let Some(seed) = given.get_item(intern!(py, "seed"))? {
            all.seed = seed.extract()?;
        }
        Ok(Self(all))
    }
}

impl From<Settings> for Hyperparameters {
    fn from(settings: Settings) -> Self {
        settings.0
    }
}

/// One value for the table, and one for each table of its state.
type ForEachTable<T> = SmallVec<[T; 3]>;

#[pyclass(frozen, module = "hostgather._native")]
pub struct Optimizer {
    sources: ForEachTable<Py<Source>>,
    latest: Arc<Latest>,
}

/// Closing any of the tables replaces it with one that has none, so that their pins go.
struct Latest(Mutex<Arc<Built>>);

impl Latest {
    fn new(py: Python<'_>, built: Arc<Built>) -> Arc<Self> {
        let latest = Arc::new(Self(Mutex::new(built)));
        latest.follow_tables(py);
        latest
    }

    fn get(&self, py: Python<'_>) -> Arc<Built> {
        lock(py, &self.0).clone()
    }

    fn replace(&self, py: Python<'_>, built: Arc<Built>) {
        // The old one is not freed under the lock, since that can run Python code.
        let _old = std::mem::replace(&mut *lock(py, &self.0), built);
    }

    fn follow_tables(self: &Arc<Self>, py: Python<'_>) {
        for table in &self.get(py).tables {
            table.get().add_keeper(py, Arc::downgrade(self) as _);
        }
    }
}

impl Keeper for Latest {
    /// An optimiser of no rows keeps the settings and the count, for a tensor that is only moving.
    fn let_go(&self, py: Python<'_>) {
        let old = &*self.get(py).core;
        let of_no_rows = HostTensor::from_vec(Vec::<f32>::new(), &[0]).and_then(|rows| {
            let core =
                hostgather::Optimizer::new(&rows.into(), old.algorithm(), old.hyperparameters())?;
            core.set_steps(old.steps()).map(|()| core)
        });
        if let Ok(core) = of_no_rows {
            self.replace(py, Built::new(core, &[], true));
        }
    }
}

/// The crate's optimiser for the tables that the sources had at some time. A source gets another
/// table when the tensor that it wraps moves.
struct Built {
    core: Disposed<hostgather::Optimizer>,
    tables: ForEachTable<Py<Table>>,
    /// If not, it is current until a table is closed.
    may_move: bool,
}

impl Built {
    fn new(core: hostgather::Optimizer, tables: &[Open<'_>], may_move: bool) -> Arc<Self> {
        let tables = tables.iter().map(|open| open.table.clone().unbind()).collect();
        Arc::new(Self { core: Disposed::new(core), tables, may_move })
    }
}

fn open_all<'py>(
    py: Python<'py>,
    sources: &[Py<Source>],
    device: Device,
) -> PyResult<ForEachTable<Open<'py>>> {
    let mut tables = ForEachTable::new();
    for source in sources {
        tables.push(Source::open(source.bind(py), device)?);
    }
    Ok(tables)
}

fn any_may_move(py: Python<'_>, sources: &[Py<Source>]) -> bool {
    sources.iter().any(|source| source.get().may_move(py))
}

fn check_writable(tables: &[Open<'_>]) -> PyResult<()> {
    match tables.iter().all(|open| open.table.get().writable) {
        true => Ok(()),
        false => Err(exception(Error::ReadOnly)),
    }
}

/// An optimiser for the first of `tables`, with its state in the others.
fn with_state(
    py: Python<'_>,
    tables: &[Open<'_>],
    algorithm: Algorithm,
    settings: Hyperparameters,
) -> PyResult<hostgather::Optimizer> {
    check_writable(tables)?;
    let tensors: Vec<&UnifiedTensor> = tables.iter().map(|open| &*open.tensor).collect();
    detached(py, || {
        hostgather::Optimizer::with_state(tensors[0], algorithm, settings, &tensors[1..])
    })
}

/// An optimiser during one step.
pub struct Stepping<'a, 'py> {
    sources: &'a [Py<Source>],
    /// Empty for a step on the CPU of tables that cannot move.
    tables: ForEachTable<Open<'py>>,
    built: Arc<Built>,
}

impl Stepping<'_, '_> {
    pub fn core(&self) -> &hostgather::Optimizer {
        &self.built.core
    }

    /// [`finish_write`], for the table and its state.
    pub fn finish(&self, device: Device) -> PyResult<()> {
        self.sources.iter().zip(&self.tables).try_for_each(|(source, open)| {
            finish_write(source.bind(open.table.py()), &open.tensor, device)
        })
    }
}

impl Optimizer {
    /// `tables` are those that `sources` have now, and that `core` trains.
    fn over(
        py: Python<'_>,
        core: hostgather::Optimizer,
        sources: ForEachTable<Py<Source>>,
        tables: &[Open<'_>],
    ) -> Self {
        let built = Built::new(core, tables, any_may_move(py, &sources));
        Self { latest: Latest::new(py, built), sources }
    }

    fn latest(&self, py: Python<'_>) -> Arc<Built> {
        self.latest.get(py)
    }

    /// The optimiser, up to date, for a step on `device`.
    pub fn open<'py>(&self, py: Python<'py>, device: Device) -> PyResult<Stepping<'_, 'py>> {
        if let Some(built) =
            Some(self.latest(py)).filter(|built| device.is_cpu() && !built.may_move)
        {
            return Ok(Stepping { sources: &self.sources, tables: ForEachTable::new(), built });
        }
        let (tables, mut built) = (open_all(py, &self.sources, device)?, self.latest(py));
        let is_same = |(old, now): (&Py<Table>, &Open<'_>)| old.is(&now.table);
        if built.tables.is_empty() || !built.tables.iter().zip(&tables).all(is_same) {
            let old = built;
            let core = with_state(py, &tables, old.core.algorithm(), old.core.hyperparameters())?;
            core.set_steps(old.core.steps()).map_err(exception)?;
            built = Built::new(core, &tables, any_may_move(py, &self.sources));
            self.latest.replace(py, Arc::clone(&built));
            self.latest.follow_tables(py);
        }
        Ok(Stepping { sources: &self.sources, tables, built })
    }
}

#[pymethods]
impl Optimizer {
    /// An optimiser that keeps its state in the given tables.
    #[new]
    fn new(
        py: Python<'_>,
        table: Py<Source>,
        algorithm: &str,
        settings: Settings,
        state: Vec<Py<Source>>,
    ) -> PyResult<Self> {
        let sources: ForEachTable<_> = [table].into_iter().chain(state).collect();
        let tables = open_all(py, &sources, Device::CPU)?;
        let core = with_state(py, &tables, parse(algorithm)?, settings.0)?;
        Ok(Self::over(py, core, sources, &tables))
    }

    /// An optimiser that makes its own state. `source_of` is called for each table of that.
    #[staticmethod]
    fn start(
        table: Bound<'_, Source>,
        algorithm: &str,
        settings: Settings,
        source_of: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (py, algorithm) = (table.py(), parse(algorithm)?);
        let open = [Source::open(&table, Device::CPU)?];
        check_writable(&open)?;
        let tensor = &*open[0].tensor;
        let core = interruptible(py, || hostgather::Optimizer::new(tensor, algorithm, settings.0))?;
        let mut sources = ForEachTable::from_iter([table.unbind()]);
        for (_, state) in core.state() {
            sources.push(source_of.call1((Table::new(state, true),))?.cast_into()?.unbind());
        }
        let mut tables = open_all(py, &sources[1..], Device::CPU)?;
        tables.insert_many(0, open);
        Ok(Self::over(py, core, sources, &tables))
    }

    fn state(&self, py: Python<'_>) -> Vec<Py<Source>> {
        self.sources[1..].iter().map(|source| source.clone_ref(py)).collect()
    }

    #[getter]
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (all, settings) = (self.latest(py).core.hyperparameters(), PyDict::new(py));
        settings.set_item("lr", all.lr)?;
        settings.set_item("eps", all.eps)?;
        settings.set_item("betas", all.betas)?;
        settings.set_item("weight_decay", all.weight_decay)?;
        settings.set_item("seed", all.seed)?;
        Ok(settings)
    }

    #[setter]
    fn set_settings(&self, py: Python<'_>, settings: Settings) -> PyResult<()> {
        self.latest(py).core.set_hyperparameters(settings.0).map_err(exception)
    }

    #[getter]
    fn steps(&self, py: Python<'_>) -> u64 {
        self.latest(py).core.steps()
    }

    #[setter]
    fn set_steps(&self, py: Python<'_>, steps: u64) -> PyResult<()> {
        let core = &*self.latest(py).core;
        detached(py, || core.set_steps(steps))
    }

    fn step<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        gradients: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<()> {
        let (py, options) = (ids.py(), CallOptions::read(options)?);
        let (ids, gradients) = (Argument::integers(ids)?, Argument::floats(gradients)?);
        let lane = options.lane_to_write(&ids, &gradients)?;
        let (bags, gradients) = (Bags::read(&lane, ids, pooling)?, lane.input(gradients)?);
        let stepping = self.open(py, lane.device)?;
        let (core, stream) = (stepping.core(), lane.stream(gradients.device, bags.ids.device));
        let (options, lent) =
            (options.to_write(stream.as_ref()), bags.arrays().chain([&gradients]));
        // SAFETY: they are all lent below.
        let (input, rows) = unsafe { (bags.as_input()?, gradients.as_input()?) };
        let loans = &stepping.built.tables[0].get().loans;
        loans.lend(py, stream, lent, 0, || core.step_pooled(&input, rows, &options))?;
        stepping.finish(gradients.device)
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let core = &*self.open(py, Device::CPU)?.built.core;
        detached(py, || core.flush())
    }

    /// A wrapped tensor may refer to its own optimiser.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.sources.iter().try_for_each(|source| visit.call(source))
    }
}
