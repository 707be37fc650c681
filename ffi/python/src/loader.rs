//! The crate's `Loader`, and the batches of one epoch.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use hostgather::{LoaderOptions, TypedEpoch, TypedLoader, TypedTables};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::Array;
use crate::call::{detached, dispose, interruptible, parse, sized};
use crate::graph::{Names, Pace, Sampler, Seeds, batch_to_python, input};
use crate::table::Table;

/// How long Ctrl-C may go unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options<'py> {
    batch_size: usize,
    sampler: Option<Bound<'py, Sampler>>,
    shuffle: bool,
    seed: u64,
    drop_last: bool,
    rank: usize,
    world_size: usize,
    device: String,
    prefetch: usize,
    threads: Option<usize>,
    max_sms: Option<u32>,
    max_edges: Option<usize>,
    dtype: Option<String>,
}

impl Options<'_> {
    fn convert(self) -> PyResult<LoaderOptions> {
        let mut options = LoaderOptions::new(self.batch_size)
            .shuffle(self.shuffle)
            .seed(self.seed)
            .drop_last(self.drop_last)
            .shard(self.rank, self.world_size)
            .device(parse(&self.device)?)
            .prefetch(self.prefetch);
        if let Some(sampler) = self.sampler {
            options = options.sampler(&sampler.get().sampler);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        if let Some(max_sms) = self.max_sms {
            options = options.max_sms(max_sms);
        }
        if let Some(max_edges) = self.max_edges {
            options = options.max_edges(max_edges);
        }
        if let Some(dtype) = self.dtype {
            options = options.dtype(parse(&dtype)?);
        }
        Ok(options)
    }
}

#[derive(FromPyObject)]
enum Owner {
    Nodes(String),
    Edges(Names),
}

/// Each with the type that its rows are converted to, if it has one of its own.
type NamedTables<'py> = Vec<(Owner, String, Bound<'py, Table>, Option<String>)>;

fn open(py: Python<'_>, tables: NamedTables<'_>) -> PyResult<TypedTables> {
    let mut all = TypedTables::new();
    for (owner, name, table, dtype) in tables {
        let table = table.get().shared(py)?;
        all = match owner {
            Owner::Nodes(node_type) => all.nodes(node_type, name, table),
            Owner::Edges(edge_type) => all.edges(edge_type, name, table),
        };
        if let Some(dtype) = dtype {
            all = all.dtype(parse(&dtype)?);
        }
    }
    Ok(all)
}

/// It holds no tables: each call is given them. So between epochs they can be closed, or follow a
/// storage that torch has moved.
#[pyclass(frozen, module = "hostgather._native")]
pub struct Loader {
    /// `None` only while dropping.
    loader: Option<TypedLoader>,
    num_seeds: usize,
    pace: Pace,
}

impl Loader {
    fn without_tables(&self) -> &TypedLoader {
        self.loader.as_ref().expect("taken only while dropping")
    }

    fn with(&self, tables: TypedTables) -> hostgather::Result<TypedLoader> {
        self.without_tables().with_tables(&tables)
    }
}

#[pymethods]
impl Loader {
    /// The tables are only checked and pinned.
    #[new]
    fn new(
        py: Python<'_>,
        tables: NamedTables<'_>,
        seeds: &Seeds,
        options: Options<'_>,
    ) -> PyResult<Self> {
        let (options, tables) = (options.convert()?, open(py, tables)?);
        let loader = interruptible(py, move || {
            TypedLoader::new(&tables, seeds.seeds.clone(), &options)?
                .with_tables(&TypedTables::new())
        })?;
        Ok(Self { loader: Some(loader), num_seeds: seeds.seeds.len(), pace: Pace::default() })
    }

    fn __len__(&self) -> usize {
        self.without_tables().len()
    }

    /// An `is_open` epoch has only the batches that are pushed to it.
    fn epoch(
        &self,
        py: Python<'_>,
        tables: NamedTables<'_>,
        epoch: u64,
        is_open: bool,
    ) -> PyResult<Epoch> {
        let tables = open(py, tables)?;
        // A shuffle misses the cache once for each seed.
        let running = sized(py, self.num_seeds.saturating_mul(64), move || match is_open {
            true => self.with(tables)?.open_epoch(epoch),
            false => self.with(tables)?.epoch(epoch),
        })?;
        Ok(Epoch { running: Mutex::new(Some(running)), is_open, pace: Pace::default() })
    }

    fn make_batch<'py>(
        &self,
        tables: NamedTables<'py>,
        positions: Vec<i64>,
        seed: u64,
        convert: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let tables = open(convert.py(), tables)?;
        let make = || self.without_tables().with_tables(&tables)?.make_batch(&positions, seed);
        batch_to_python(self.pace.run(convert.py(), make)?, convert)
    }

    fn cache(
        &self,
        py: Python<'_>,
        tables: NamedTables<'_>,
        nbytes: usize,
    ) -> PyResult<Vec<usize>> {
        let tables = open(py, tables)?;
        interruptible(py, move || self.with(tables)?.cache(nbytes))
    }

    fn stats<'py>(&self, py: Python<'py>, reset: bool) -> PyResult<Bound<'py, PyDict>> {
        let (loader, entries) = (self.without_tables(), PyDict::new(py));
        let stats = if reset { loader.reset_stats() } else { loader.stats() };
        entries.set_item("sampling_seconds", stats.sampling.as_secs_f64())?;
        entries.set_item("gathering_seconds", stats.gathering.as_secs_f64())?;
        entries.set_item("waiting_seconds", stats.waiting.as_secs_f64())?;
        entries.set_item("batches", stats.batches)?;
        entries.set_item("rows", stats.rows)?;
        entries.set_item("bytes", stats.bytes)?;
        entries.set_item("cache_hits", stats.cache_hits)?;
        Ok(entries)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        dispose(self.loader.take());
    }
}

/// One epoch of a loader. Threads may share it, and each batch then goes to one of them.
#[pyclass(frozen, module = "hostgather._native")]
pub struct Epoch {
    /// `None` once it has ended, so that it lets go of its tables. Locked only without the GIL.
    running: Mutex<Option<TypedEpoch>>,
    is_open: bool,
    pace: Pace,
}

impl Epoch {
    fn running(&self) -> MutexGuard<'_, Option<TypedEpoch>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn poll(&self) -> hostgather::Result<Poll<Option<hostgather::TypedBatch>>> {
        let mut running = self.running();
        let Some(epoch) = running.as_mut() else { return Ok(Poll::Ready(None)) };
        if !epoch.wait(SIGNAL_INTERVAL) {
            return Ok(Poll::Pending);
        }
        let batch = epoch.next();
        running.take_if(|epoch| epoch.len() == 0 && !self.is_open);
        batch.transpose().map(Poll::Ready)
    }
}

#[pymethods]
impl Epoch {
    /// The next batch, or `None` if there is none.
    fn next_batch<'py>(
        &self,
        convert: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        loop {
            match self.pace.run(convert.py(), || self.poll())? {
                Poll::Ready(batch) => {
                    return batch.map(|it| batch_to_python(it, convert)).transpose();
                }
                Poll::Pending => convert.py().check_signals()?,
            }
        }
    }

    fn push(&self, py: Python<'_>, positions: &Array) -> PyResult<()> {
        let positions = input(positions)?;
        detached(py, || self.running().as_mut().map_or(Ok(()), |epoch| epoch.push(positions)))
    }

    fn set_tables(&self, py: Python<'_>, tables: NamedTables<'_>) -> PyResult<()> {
        let tables = open(py, tables)?;
        interruptible(py, move || {
            self.running().as_mut().map_or(Ok(()), |epoch| epoch.set_tables(&tables))
        })
    }

    fn mark_written(&self, py: Python<'_>, tables: Vec<usize>) -> PyResult<()> {
        detached(py, || {
            if let Some(epoch) = self.running().as_ref() {
                tables.into_iter().for_each(|table| epoch.mark_written(table));
            }
            Ok(())
        })
    }

    /// Ends it early.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || {
            *self.running() = None;
            Ok(())
        })
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        if let Some(running) = self.running.get_mut().ok().and_then(Option::take) {
            dispose(running);
        }
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Epoch>()?;
    module.add_class::<Loader>()
}
