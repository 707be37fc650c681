//! Optimisers.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use hostgather::{Algorithm, Error, Hyperparameters, UnifiedTensor};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::Argument;
use crate::bags::Bags;
use crate::call::{detached, dispose, exception, interruptible, parse};
use crate::entry::finish_write;
use crate::request::CallOptions;
use crate::source::Source;
use crate::table::Table;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Optimizer>()?;
    module.add_function(wrap_pyfunction!(state_names, module)?)
}

#[pyfunction]
fn state_names(algorithm: &str) -> PyResult<Vec<&'static str>> {
    Ok(parse::<Algorithm>(algorithm)?.state_names().to_vec())
}

/// [`Hyperparameters`] as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    lr: f64,
    eps: Option<f64>,
    betas: [f64; 2],
    weight_decay: f64,
    seed: u64,
}

impl From<Settings> for Hyperparameters {
    fn from(Settings { lr, eps, betas, weight_decay, seed }: Settings) -> Self {
        let mut all = Self::new(lr);
        (all.eps, all.betas, all.weight_decay, all.seed) = (eps, betas.into(), weight_decay, seed);
        all
    }
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct Optimizer {
    core: ManuallyDrop<hostgather::Optimizer>,
    table: Py<Table>,
}

impl Optimizer {
    pub fn core(&self) -> &hostgather::Optimizer {
        &self.core
    }
}

impl Drop for Optimizer {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        dispose(unsafe { ManuallyDrop::take(&mut self.core) });
    }
}

#[pymethods]
impl Optimizer {
    #[new]
    fn new(
        table: Bound<'_, Table>,
        algorithm: &str,
        settings: Settings,
        state: Option<Vec<Bound<'_, Table>>>,
    ) -> PyResult<Self> {
        let (py, algorithm, settings) = (table.py(), parse(algorithm)?, settings.into());
        let tables = [&table].into_iter().chain(state.iter().flatten()).map(Bound::get);
        let tensors = tables.clone().map(|table| table.tensor(py)).collect::<PyResult<Vec<_>>>()?;
        if tables.into_iter().any(|table| !table.writable) {
            return Err(exception(Error::ReadOnly));
        }
        let tensors: Vec<&UnifiedTensor> = tensors.iter().map(|tensor| &**tensor).collect();
        let core = match state {
            Some(_) => detached(py, || {
                hostgather::Optimizer::with_state(tensors[0], algorithm, settings, &tensors[1..])
            }),
            None => {
                interruptible(py, || hostgather::Optimizer::new(tensors[0], algorithm, settings))
            }
        };
        Ok(Self { core: ManuallyDrop::new(core?), table: table.unbind() })
    }

    fn state(&self) -> Vec<Table> {
        self.core.state().into_iter().map(|(_, tensor)| Table::new(tensor, true)).collect()
    }

    fn configure(&self, settings: Settings) -> PyResult<()> {
        self.core.set_hyperparameters(settings.into()).map_err(exception)
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.core.steps()
    }

    #[setter]
    fn set_steps(&self, py: Python<'_>, steps: u64) -> PyResult<()> {
        detached(py, || self.core.set_steps(steps))
    }

    /// `sources` are those of the table and of its state.
    fn step<'py>(
        &self,
        sources: Vec<Bound<'py, Source>>,
        ids: &Bound<'py, PyAny>,
        gradients: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<()> {
        let (py, table, options) = (ids.py(), self.table.get(), CallOptions::read(options)?);
        let (ids, gradients) = (Argument::integers(ids)?, Argument::floats(gradients)?);
        let lane = options.lane_to_write(&ids, &gradients)?;
        let (bags, gradients) = (Bags::read(&lane, ids, pooling)?, lane.input(gradients)?);
        sources.iter().try_for_each(|source| Source::open(source, lane.device).map(drop))?;
        let (tensor, stream) = (table.tensor(py)?, lane.stream(gradients.device, bags.ids.device));
        let (options, lent) =
            (options.to_write(stream.as_ref()), bags.arrays().chain([&gradients]));
        // SAFETY: they are all lent below.
        let (input, rows) = unsafe { (bags.as_input()?, gradients.as_input()?) };
        table.loans.lend(py, stream, lent, 0, || self.core.step_pooled(&input, rows, &options))?;
        sources.iter().try_for_each(|source| finish_write(source, &tensor, gradients.device))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.core.flush())
    }
}
