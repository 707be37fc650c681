//! Turning seeds into batches of rows, ahead of the code that consumes them.

mod arguments;
mod batch;
mod cache;
mod epoch;
mod maker;
mod options;
mod requests;
mod schedule;
mod stats;
mod tables;
mod upload;
mod workers;
mod writes;

use std::fmt;
use std::sync::Arc;

pub use arguments::{IntoSeeds, IntoTables};
pub use batch::Batch;
pub use epoch::{Epoch, TypedEpoch};
pub use options::LoaderOptions;
pub use stats::LoaderStats;
pub use tables::TypedTables;

use self::maker::Maker;
use self::tables::Tables;
use crate::error::invalid;
use crate::{EdgeType, FeatureStore, Result, TypedBatch};

/// Batches of several tables' rows, sampled and gathered on background threads and a side stream.
///
/// ```
/// use std::sync::Arc;
///
/// use hostgather::{Device, HostTensor, Loader, LoaderOptions};
///
/// let x = HostTensor::from_vec((0..20).map(|x| x as f32).collect(), &[10, 2])?;
/// let options = LoaderOptions::new(2).shuffle(true).device(Device::auto());
/// let loader = Loader::new([("x", Arc::new(x.into()))], &[1, 3, 5, 7, 9], &options)?;
/// assert_eq!(loader.len(), 3);
/// for batch in loader.epoch(0)? {
///     let batch = batch?;
///     assert_eq!(batch["x"].shape(), [batch.batch_size, 2]);
/// }
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// With [`TypedTables`], the batches have a part for each type:
///
/// ```
/// use std::sync::Arc;
///
/// use hostgather::*;
///
/// let (rates, users, films) = (("user", "rates", "film"), [0, 0, 1], [2, 0, 1]);
/// let graph = TypedGraph::from_edges([("film", 3)], [(rates, &users, &films)])?;
/// let years = HostTensor::from_vec(vec![1957, 1982, 2001], &[3])?;
/// let tables = TypedTables::new().nodes("film", "year", Arc::new(years.into()));
/// let links = LinkSeeds::new(&users, &films)?.negatives(Negatives::binary(1.0)?)?;
/// let options = LoaderOptions::new(3).sampler(&NeighborSampler::new(&graph, &[10])?);
/// for batch in Loader::new(&tables, links, &options)?.epoch(0)? {
///     assert_eq!(batch?.labels.unwrap().as_slice::<f32>()?, [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]);
/// }
/// # Ok::<(), Error>(())
/// ```
///
/// The batches depend on the seeds, the options and the epoch, and not on the number of threads or
/// how far they run ahead: if this process writes to a table through the library after a batch was
/// made, those rows are gathered again when the batch is handed over. Clones share everything.
pub struct Loader<B = Batch> {
    maker: Arc<Maker>,
    tables: Arc<Tables>,
    present: fn(TypedBatch) -> B,
}

/// A [`Loader`] of [`TypedTables`].
pub type TypedLoader = Loader<TypedBatch>;

impl<B> Loader<B> {
    /// A loader of the rows of `tables` that `seeds` name or, with a sampler, that it reaches from
    /// them. The seeds are copied, and each is checked when its batch is made.
    ///
    /// See the examples on [`Loader`].
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if a count in `options` is 0, the rank
    ///   is not below the world size, or an option's own page says so.
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if the sampler
    ///   [refuses](crate::Sampler::check) the seeds, or there is no sampler and they are anything
    ///   but plain nodes.
    /// - Those of [`IntoSeeds::into_seeds`] and [`with_tables`](Self::with_tables).
    pub fn new<T: IntoTables<Batch = B>>(
        tables: T,
        seeds: impl IntoSeeds,
        options: &LoaderOptions,
    ) -> Result<Self> {
        let mut options = options.clone();
        let add = |all: TypedTables, (name, table)| all.edges(EdgeType::default(), name, table);
        let tables = options.edge_tables.drain(..).fold(tables.into_tables(), add);
        let types = options.sampler.as_ref().map(|sampler| sampler.typed_graph());
        let types = types.map(|graph| [graph.node_types().len(), graph.edge_types().len()]);
        if !T::HAS_TYPES && types.is_some_and(|counts| counts != [1, 1]) {
            return Err(invalid!("a graph with several types needs TypedTables"));
        }
        let maker = Arc::new(Maker::new(seeds.into_seeds()?, options)?);
        Ok(Self { tables: maker.accept(&tables)?, maker, present: T::present })
    }

    /// The same loader for other tables. It shares this one's seeds, stream, buffers and statistics.
    ///
    /// See the example on [`make_batch`](Self::make_batch).
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if a table does not fit the graph or a
    ///   mask of seeds, two tables of one type have one name, or a table of edges or of a named
    ///   type has no sampler. Also for an edge table whose type [has no
    ///   ids](crate::EdgeBatch::edge_ids) in a bidirectional sample.
    /// - [`DeviceUnavailable`](crate::Error::DeviceUnavailable) if the loader's device is not
    ///   present.
    pub fn with_tables(&self, tables: impl IntoTables<Batch = B>) -> Result<Self> {
        Ok(Self { tables: self.maker.accept(&tables.into_tables())?, ..self.clone() })
    }

    /// The number of batches in an epoch. It is the same on every rank.
    pub fn len(&self) -> usize {
        self.maker.schedule.batches()
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Starts on the batches of one epoch. Each `epoch` is shuffled and sampled differently.
    ///
    /// See the examples on [`Loader`].
    ///
    /// # Errors
    /// [`Io`](crate::Error::Io) if a thread cannot be started, and
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the shuffled order or the queue of batches
    /// does not fit. A batch's own error, as from [`make_batch`](Self::make_batch), comes from the
    /// iterator.
    pub fn epoch(&self, epoch: u64) -> Result<Epoch<B>> {
        Epoch::start(self, epoch, self.maker.order(epoch)?, self.len())
    }

    /// Starts an epoch that has only the batches that are then [pushed](Epoch::push) to it.
    ///
    /// ```
    /// use hostgather::{Loader, LoaderOptions, TypedTables};
    ///
    /// let loader = Loader::new(&TypedTables::new(), &[10, 20, 30], &LoaderOptions::new(2))?;
    /// let mut epoch = loader.open_epoch(0)?;
    /// epoch.push(&[2, 0])?;
    /// assert_eq!(epoch.next().unwrap()?.nodes[0].ids.as_slice::<i64>()?, [30, 10]);
    /// assert!(epoch.next().is_none());
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Io`](crate::Error::Io) or [`OutOfMemory`](crate::Error::OutOfMemory), as for
    /// [`epoch`](Self::epoch).
    pub fn open_epoch(&self, epoch: u64) -> Result<Epoch<B>> {
        Epoch::start(self, epoch, None, 0)
    }

    /// Makes the batch of the seeds at `positions`, on this thread. `seed` picks its sample.
    ///
    /// ```
    /// use hostgather::*;
    ///
    /// let bare = Loader::new(&TypedTables::new(), &[2, 0], &LoaderOptions::new(2))?;
    /// let y = UnifiedTensor::from(HostTensor::from_vec(vec![7i64, 8, 9], &[3])?);
    /// let loader = bare.with_tables(&TypedTables::new().nodes("", "y", y.into()))?;
    ///
    /// let batch = loader.make_batch(&[1], 0)?;
    /// batch.use_on(&Stream::default_of(Device::CPU))?;
    /// assert_eq!(batch.nodes[0].rows[0].1.as_slice::<i64>()?, [7]);
    /// assert_eq!((loader.reset_stats().bytes, loader.stats().bytes), (8, 0));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) for a position that names no seed, or a seed
    /// that names no node or row. Otherwise those of
    /// [`Sampler::sample_seeds`](crate::Sampler::sample_seeds) and
    /// [`UnifiedTensor::gather`](crate::UnifiedTensor::gather).
    pub fn make_batch(&self, positions: &[i64], seed: u64) -> Result<B> {
        self.maker.make(positions, seed, &self.tables).map(self.present)
    }

    /// Where the time has gone, and what the batches held. It waits for nothing.
    pub fn stats(&self) -> LoaderStats {
        self.maker.counters.read(false)
    }

    /// Like [`stats`](Self::stats), and starts again from zero.
    pub fn reset_stats(&self) -> LoaderStats {
        self.maker.counters.read(true)
    }
}

impl Loader {
    /// Like [`new`](Self::new), for the tables that have these names in `store` now.
    ///
    /// ```
    /// use hostgather::{Device, HostTensor, Loader, LoaderOptions, Stream};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let mut store = hostgather::FeatureStore::create(path, &hostgather::OpenOptions::new())?;
    /// store.insert("y", &HostTensor::from_vec(vec![7i64, 8, 9], &[3])?)?;
    /// let device = Device::CPU;
    /// let options = LoaderOptions::new(2).device(device);
    /// let loader = Loader::from_store(&store, &["y"], &[2, 0], &options)?;
    /// assert_eq!(loader.cache(1 << 20)?, [0]); // Only an accelerator has a cache.
    /// let batch = loader.epoch(0)?.next().unwrap()?;
    /// batch.use_on(&Stream::default_of(device))?;
    /// assert_eq!(batch["y"].to_vec::<i64>()?, [9, 7]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`FeatureStore::get`], such as [`MissingKey`](crate::Error::MissingKey), and of
    /// [`new`](Self::new).
    pub fn from_store(
        store: &FeatureStore,
        names: &[impl AsRef<str>],
        seeds: impl IntoSeeds,
        options: &LoaderOptions,
    ) -> Result<Self> {
        let tables = names.iter().map(|name| Ok((name.as_ref(), store.get(name.as_ref())?.into())));
        Self::new(tables.collect::<Result<Vec<_>>>()?, seeds, options)
    }
}

impl<B> Clone for Loader<B> {
    fn clone(&self) -> Self {
        Self { maker: Arc::clone(&self.maker), tables: Arc::clone(&self.tables), ..*self }
    }
}

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.tables.all.iter().map(|table| &table.name).collect();
        write!(f, "Loader({names:?}, {} batches, {})", self.len(), self.maker.options.device)
    }
}
