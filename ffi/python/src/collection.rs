//! A model's tables, looked up and trained in one call.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use hostgather::binding::Shape;
use hostgather::{CollectionTable, Device, Layout, Pooling};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::Argument;
use crate::bags::Bags;
use crate::call::{Disposed, detached, exception, parse};
use crate::lent::{Loans, lock};
use crate::request::{CallOptions, Reading};
use crate::source::{Open, Source};
use crate::table::{Keeper, Table};
use crate::training::{Optimizer, Stepping};

/// The crate's collection, for batches with one order of keys.
#[pyclass(frozen, module = "hostgather._native")]
pub struct Collection {
    members: Vec<Member>,
    keys: Option<Vec<String>>,
    latest: Arc<Latest>,
}

#[derive(Default)]
struct Latest(Mutex<Option<Arc<Built>>>);

impl Latest {
    fn replace(&self, py: Python<'_>, built: Option<Arc<Built>>) {
        // The old one is not freed under the lock, since that can run Python code.
        let _old = std::mem::replace(&mut *lock(py, &self.0), built);
    }
}

impl Keeper for Latest {
    fn let_go(&self, py: Python<'_>) {
        self.replace(py, None);
    }
}

struct Member {
    source: Py<Source>,
    features: Vec<String>,
    mode: Pooling,
}

/// The collection of the tables that the sources had at some time. A source gets another table when
/// the tensor that it wraps moves.
struct Built {
    core: Disposed<hostgather::Collection>,
    tables: Vec<Py<Table>>,
    /// If not, it is current until a table is closed.
    may_move: bool,
    /// What one row of every table costs.
    row_cost: usize,
}

impl Built {
    /// Those that keep a call's arrays alive.
    fn loans(&self) -> &Loans {
        &self.tables[0].get().loans
    }

    /// What that many ids cost, if the tables have equal shares of them.
    fn cost(&self, ids: usize) -> usize {
        ids.div_ceil(self.tables.len()).saturating_mul(self.row_cost)
    }
}

fn shape_and_type(layout: hostgather::Result<Layout>) -> PyResult<(Shape, hostgather::DType)> {
    layout.map(|layout| (Shape::from_slice(layout.shape()), layout.dtype())).map_err(exception)
}

impl Collection {
    /// The collection, up to date, for work on `device`.
    fn open(&self, py: Python<'_>, device: Device) -> PyResult<Arc<Built>> {
        let latest = lock(py, &self.latest.0).clone();
        if let Some(built) = latest.filter(|built| device.is_cpu() && !built.may_move) {
            return Ok(built);
        }
        let mut tables = Vec::with_capacity(self.members.len());
        for member in &self.members {
            tables.push(Source::open(member.source.bind(py), device)?);
        }
        let is_current = |built: &Arc<Built>| {
            built.tables.iter().zip(&tables).all(|(old, now)| old.is(&now.table))
        };
        let latest = lock(py, &self.latest.0).clone();
        if let Some(built) = latest.filter(is_current) {
            return Ok(built);
        }
        let member = |(member, open): (&Member, &Open<'_>)| {
            CollectionTable::new(&open.tensor, &member.features).mode(member.mode)
        };
        let core = hostgather::Collection::new(self.members.iter().zip(&tables).map(member))
            .and_then(|core| {
                self.keys.as_ref().map_or(Ok(core.clone()), |keys| core.with_keys(keys))
            });
        let built = Arc::new(Built {
            core: Disposed::new(core.map_err(exception)?),
            tables: tables.iter().map(|open| open.table.clone().unbind()).collect(),
            may_move: self.members.iter().any(|member| member.source.get().may_move(py)),
            row_cost: tables
                .iter()
                .map(|open| open.table.get().cost(1))
                .fold(0, usize::saturating_add),
        });
        for open in &tables {
            open.table.get().add_keeper(py, Arc::downgrade(&self.latest) as _);
        }
        self.latest.replace(py, Some(Arc::clone(&built)));
        Ok(built)
    }

    fn settle<'py>(
        &self,
        ids: &Argument<'py>,
        options: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<(Reading<'py>, &Bound<'py, Source>)> {
        let first = self.members[0].source.bind(ids.object.py());
        Ok((Reading::settle(Source::home(first)?, ids, None, CallOptions::read(options)?)?, first))
    }
}

#[pymethods]
impl Collection {
    /// Each of `tables` is a source, its features and its mode.
    #[new]
    fn new(
        py: Python<'_>,
        tables: Vec<(Py<Source>, Vec<String>, String)>,
        keys: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let member = |(source, features, mode): (_, _, String)| {
            Ok(Member { source, features, mode: parse(&mode)? })
        };
        let members = tables.into_iter().map(member).collect::<PyResult<_>>()?;
        let collection = Self { members, keys, latest: Arc::default() };
        collection.open(py, Device::CPU)?;
        Ok(collection)
    }

    #[pyo3(signature = (ids, pooling, options = None, /))]
    fn gather_pooled<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, ids) = (ids.py(), Argument::integers(ids)?);
        let (reading, source) = self.settle(&ids, options)?;
        let (bags, built) =
            (Bags::read(&reading.lane, ids, pooling)?, self.open(py, reading.lane.device)?);
        let (core, (options, stream)) = (&*built.core, reading.options(&bags.ids));
        // SAFETY: they are all lent below.
        let input = unsafe { bags.as_input() }?;
        let output =
            reading.output(None, || shape_and_type(core.pooled_layout(&input, &options)))?;
        // SAFETY: so is this.
        let out = output.memory.as_ref().map(|out| unsafe { out.as_output() }).transpose()?;
        let (lent, cost) = (bags.arrays().chain(&output.memory), built.cost(bags.ids.count()));
        let made = built.loans().lend(py, stream, lent, cost, || match out {
            Some(out) => core.gather_pooled_into(&input, out, &options).map(|()| None),
            None => core.gather_pooled(&input, &options).map(Some),
        })?;
        reading.deliver(source, output, made)
    }

    #[pyo3(signature = (ids, ids_per_key, options = None, /))]
    fn gather<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        ids_per_key: Vec<usize>,
        options: Option<&Bound<'py, PyTuple>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, ids) = (ids.py(), Argument::integers(ids)?);
        let (reading, source) = self.settle(&ids, options)?;
        let (ids, built) = (reading.lane.input(ids)?, self.open(py, reading.lane.device)?);
        let (core, (options, stream)) = (&*built.core, reading.options(&ids));
        // SAFETY: they are lent below.
        let input = unsafe { ids.as_input() }?;
        let output = reading.output(None, || {
            shape_and_type(core.gathered_layout(&input, &ids_per_key, &options))
        })?;
        // SAFETY: so is this.
        let out = output.memory.as_ref().map(|out| unsafe { out.as_output() }).transpose()?;
        let (lent, cost) = ([&ids].into_iter().chain(&output.memory), built.cost(ids.count()));
        let made = built.loans().lend(py, stream, lent, cost, || match out {
            Some(out) => core.gather_into(input, &ids_per_key, out, &options).map(|()| None),
            None => core.gather(input, &ids_per_key, &options).map(Some),
        })?;
        reading.deliver(source, output, made)
    }

    /// With no `ids_per_key`, the gradients are of a pooled result.
    fn step<'py>(
        &self,
        optimizers: Vec<Option<Bound<'py, Optimizer>>>,
        ids: &Bound<'py, PyAny>,
        pooling: &Bound<'py, PyTuple>,
        ids_per_key: Option<Vec<usize>>,
        gradients: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        let (py, options) = (ids.py(), CallOptions::default());
        let (ids, gradients) = (Argument::integers(ids)?, Argument::floats(gradients)?);
        let lane = options.lane_to_write(&ids, &gradients)?;
        let (bags, gradients) = (Bags::read(&lane, ids, pooling)?, lane.input(gradients)?);
        if ids_per_key.is_some() && bags.mode.is_some() {
            return Err(PyValueError::new_err("a step takes offsets or ids_per_key, not both"));
        }
        let (built, mut steppings) =
            (self.open(py, lane.device)?, Vec::with_capacity(optimizers.len()));
        for optimizer in &optimizers {
            let stepping = optimizer.as_ref().map(|each| each.get().open(py, lane.device));
            steppings.push(stepping.transpose()?);
        }
        let optimizers: Vec<_> =
            steppings.iter().map(|each| each.as_ref().map(Stepping::core)).collect();
        let (core, stream) = (&*built.core, lane.stream(gradients.device, bags.ids.device));
        let (options, lent) =
            (options.to_write(stream.as_ref()), bags.arrays().chain([&gradients]));
        // SAFETY: they are all lent below.
        let (input, ids, rows) =
            unsafe { (bags.as_input()?, bags.ids.as_input()?, gradients.as_input()?) };
        built.loans().lend(py, stream, lent, 0, || match &ids_per_key {
            Some(per_key) => core.step(&optimizers, ids, per_key, rows, &options),
            None => core.step_pooled(&optimizers, &input, rows, &options),
        })?;
        steppings.iter().flatten().try_for_each(|stepping| stepping.finish(gradients.device))
    }

    fn cache(&self, py: Python<'_>, device: &str, nbytes: usize) -> PyResult<Vec<usize>> {
        let device = detached(py, || device.parse::<Device>())?;
        let built = self.open(py, device)?;
        let core = &*built.core;
        detached(py, || core.cache(device, nbytes))
    }
}
