//! Tables that grow, and their optimisers.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use hostgather::binding::Strided;
use hostgather::{ArrayRef, DType, DynamicOptions, Init, NamedArrays, RawIds, Wanted};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::Argument;
use crate::array::Array;
use crate::bags::Bags;
use crate::call::{Disposed, detached, exception, interruptible, parse, sized};
use crate::ids::{Raw, into_python};
use crate::lent::Loans;
use crate::options::Given;
use crate::request::{CallOptions, Reading};
use crate::source::Source;
use crate::training::Settings;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<DynamicTable>()?;
    module.add_class::<DynamicOptimizer>()?;
    module.add_class::<Found>()
}

type Arrays<'py> = BTreeMap<String, Bound<'py, Array>>;

fn give(arrays: NamedArrays) -> BTreeMap<&'static str, Array> {
    arrays.into_iter().map(|(name, array)| (name, array.into())).collect()
}

/// Runs `work` on arrays that are on the host.
fn with_arrays(
    py: Python<'_>,
    arrays: &Arrays<'_>,
    work: impl FnOnce(Vec<(&String, ArrayRef<'_>)>) -> hostgather::Result<()> + Send,
) -> PyResult<()> {
    // SAFETY: the call has read them when it returns.
    let inputs = arrays.iter().map(|(name, array)| Ok((name, unsafe { array.get().as_input() }?)));
    let inputs = inputs.collect::<PyResult<_>>()?;
    interruptible(py, || work(inputs))
}

/// Raw ids: a plain array on the host, or whatever the package has made a [`Raw`] of.
enum HostIds<'a> {
    Plain(Strided),
    Converted(&'a Raw),
}

impl<'a> HostIds<'a> {
    fn read(ids: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        let elements = Argument::peek(ids, false).and_then(|plain| plain.elements);
        match elements.filter(|elements| elements.device.is_cpu() && elements.is_compact()) {
            Some(elements) => Ok(Self::Plain(elements)),
            None => Ok(Self::Converted(ids.cast::<Raw>()?.get())),
        }
    }

    fn ids(&self) -> PyResult<RawIds<'_>> {
        match self {
            // SAFETY: `'a` keeps the array, and it is on the host, so it is read within the call.
            Self::Plain(elements) => Ok(unsafe { elements.as_input() }.map_err(exception)?.into()),
            Self::Converted(raw) => raw.ids(),
        }
    }
}

/// The crate's `Lookup`, renamed because the Python package has its own `Lookup`.
#[pyclass(frozen, module = "hostgather._native")]
pub struct Found(hostgather::Lookup);

#[pymethods]
impl Found {
    fn rows(&self) -> PyResult<Array> {
        let rows = self.0.rows();
        hostgather::Array::copy_of(rows, rows.device()).map(Array::from).map_err(exception)
    }
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct DynamicTable {
    core: Disposed<hostgather::DynamicTable>,
    /// Dropped after `core`, which waits for the work that uses the lent arrays.
    loans: Disposed<Loans>,
    /// An empty table's source, which sets the rows' framework.
    source: Py<Source>,
}

/// [`DynamicOptions`] as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    max_rows: Option<usize>,
    evict: Option<String>,
    admit_after: u32,
    max_waiting: Option<usize>,
    init: Option<GivenInit>,
    seed: u64,
}

#[derive(FromPyObject)]
enum GivenInit {
    Deviation(f32),
    Bounds([f32; 2]),
}

impl DynamicTable {
    fn cost(&self, ids: usize) -> usize {
        ids.saturating_mul(self.core.dim() * size_of::<f32>())
    }
}

#[pymethods]
impl DynamicTable {
    #[new]
    fn new(py: Python<'_>, source: Py<Source>, dim: usize, given: Options) -> PyResult<Self> {
        let init = given.init.map(|init| match init {
            GivenInit::Deviation(std) => Init::Normal { std },
            GivenInit::Bounds([low, high]) => Init::Uniform { low, high },
        });
        let options = DynamicOptions::new()
            .admit_after(given.admit_after)
            .seed(given.seed)
            .given(given.max_rows, DynamicOptions::max_rows)
            .given(given.evict.as_deref().map(parse).transpose()?, DynamicOptions::evict)
            .given(given.max_waiting, DynamicOptions::max_waiting)
            .given(init, DynamicOptions::init);
        let core = Disposed::new(detached(py, || hostgather::DynamicTable::new(dim, options))?);
        Ok(Self { core, source, loans: Disposed::new(Loans::default()) })
    }

    fn look_up(&self, ids: &Bound<'_, PyAny>, admits: bool) -> PyResult<Found> {
        let given = HostIds::read(ids)?;
        let raw = given.ids()?;
        let found = sized(ids.py(), self.cost(raw.len()), || match admits {
            true => self.core.admit(raw, None),
            false => self.core.find(raw, None),
        });
        found.map(Found)
    }

    /// `wanted` is a [`Found`] or raw ids, and `shape` is the result's. `no_ids` is an empty array
    /// of NumPy's, which takes their place in the choice of a framework and a stream.
    fn gather<'py>(
        &self,
        wanted: &Bound<'py, PyAny>,
        no_ids: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
        shape: Vec<usize>,
        options: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, no_ids) = (wanted.py(), Argument::integers(no_ids)?);
        let (source, options, given) =
            (self.source.bind(py), CallOptions::read(Some(options))?, wanted);
        let raw;
        let (count, wanted) = match given.cast::<Found>() {
            Ok(found) => (found.get().0.rows().shape().iter().product(), (&found.get().0).into()),
            Err(_) => {
                raw = HostIds::read(given)?;
                raw.ids().map(|ids| (ids.len(), Wanted::Raw(ids)))?
            }
        };
        let reading = Reading::settle(Source::home(source)?, &no_ids, None, options)?;
        let bags = Bags::read(&reading.lane, no_ids, pooling)?;
        let (options, stream) = reading.options(&bags.ids);
        let output = reading.output(None, || Ok((shape, reading.dtype().unwrap_or(DType::F32))))?;
        // SAFETY: they are all lent below.
        let (input, out) = unsafe { (bags.as_input()?, output.as_output()?) };
        let (core, is_pooled) = (&*self.core, bags.mode.is_some());
        let lent = bags.arrays().chain(&output.memory);
        let made =
            self.loans.lend(py, stream, lent, self.cost(count), || match (out, is_pooled) {
                (None, false) => core.gather(wanted, &options).map(Some),
                (None, true) => core.gather_pooled(wanted, &input, &options).map(Some),
                (Some(out), false) => core.gather_into(wanted, out, &options).map(|()| None),
                (Some(out), true) => {
                    core.gather_pooled_into(wanted, &input, out, &options).map(|()| None)
                }
            })?;
        reading.deliver(source, output, made)
    }

    fn distinct(&self, ids: &Bound<'_, PyAny>) -> PyResult<BTreeMap<&'static str, Array>> {
        let given = HostIds::read(ids)?;
        let raw = given.ids()?;
        sized(ids.py(), self.cost(raw.len()), || hostgather::DynamicTable::distinct(raw)).map(give)
    }

    fn set_max_rows(&self, py: Python<'_>, max_rows: usize) -> PyResult<()> {
        detached(py, || self.core.set_max_rows(max_rows))
    }

    fn len(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.core.len())
    }

    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.core.nbytes())
    }

    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        into_python(py, interruptible(py, || self.core.ids())?)
    }

    fn remove(&self, ids: &Bound<'_, PyAny>) -> PyResult<usize> {
        let given = HostIds::read(ids)?;
        let raw = given.ids()?;
        sized(ids.py(), self.cost(raw.len()), || self.core.remove(raw))
    }

    fn save(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, Array>> {
        interruptible(py, || self.core.save()).map(give)
    }

    fn load(&self, py: Python<'_>, checkpoint: Arrays<'_>) -> PyResult<()> {
        with_arrays(py, &checkpoint, |arrays| self.core.load(arrays))
    }

    /// Ctrl-C does not stop it, since changes that were taken and then dropped would be lost.
    fn take_changes(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, Array>> {
        detached(py, || self.core.take_changes()).map(give)
    }

    fn apply_changes(&self, py: Python<'_>, changes: Arrays<'_>) -> PyResult<()> {
        with_arrays(py, &changes, |arrays| self.core.apply_changes(arrays))
    }
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct DynamicOptimizer {
    core: Disposed<hostgather::DynamicOptimizer>,
    table: Py<DynamicTable>,
}

#[pymethods]
impl DynamicOptimizer {
    #[new]
    fn new(table: Bound<'_, DynamicTable>, algorithm: &str, first: f32) -> PyResult<Self> {
        let (core, algorithm) = (&*table.get().core, parse(algorithm)?);
        let settings = hostgather::Hyperparameters::new(0.0);
        let core = detached(table.py(), || {
            hostgather::DynamicOptimizer::with_first_state(core, algorithm, settings, first)
        });
        Ok(Self { core: Disposed::new(core?), table: table.unbind() })
    }

    fn configure(&self, settings: Settings) -> PyResult<()> {
        self.core.set_hyperparameters(settings.into()).map_err(exception)
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.core.steps()
    }

    /// `rows` are numbers of rows that were `found`.
    fn step<'py>(
        &self,
        found: Vec<Bound<'py, Found>>,
        rows: &Bound<'py, PyAny>,
        gradients: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
    ) -> PyResult<()> {
        let (py, options) = (rows.py(), CallOptions::default());
        let (rows, gradients) = (Argument::integers(rows)?, Argument::floats(gradients)?);
        let lane = options.lane_to_write(&rows, &gradients)?;
        let (bags, gradients) = (Bags::read(&lane, rows, pooling)?, lane.input(gradients)?);
        let stream = lane.stream(gradients.device, bags.ids.device);
        let (options, lent) =
            (options.to_write(stream.as_ref()), bags.arrays().chain([&gradients]));
        let lookups: Vec<_> = found.iter().map(|found| &found.get().0).collect();
        // SAFETY: they are all lent below.
        let (input, gradients) = unsafe { (bags.as_input()?, gradients.as_input()?) };
        let step = || self.core.step_joined(&lookups, &input, gradients, &options);
        self.table.get().loans.lend(py, stream, lent, 0, step)
    }

    fn save(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, Array>> {
        interruptible(py, || self.core.save()).map(give)
    }

    fn load(&self, py: Python<'_>, state: Arrays<'_>) -> PyResult<()> {
        with_arrays(py, &state, |arrays| self.core.load(arrays))
    }
}
