//! Turning seeds into batches of rows, ahead of the code that consumes them.

mod batch;
mod epoch;
mod options;
mod schedule;
mod tables;
mod upload;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub use batch::Batch;
pub use epoch::Epoch;
pub use options::LoaderOptions;

use self::schedule::Schedule;
use self::tables::Tables;
use crate::backend::{ArrayRef, Stream};
use crate::error::invalid;
use crate::graph::Integers;
use crate::os::fork::PerProcess;
use crate::{FeatureStore, GatherOptions, NeighborSampler, Result, UnifiedTensor};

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
/// The batches depend on the seeds, the options and the epoch, and not on the number of threads or
/// how far they run ahead. Clones share everything.
#[derive(Clone)]
pub struct Loader(Arc<Job>);

/// What the threads of every epoch share.
struct Job {
    tables: Tables,
    seeds: Vec<i64>,
    schedule: Schedule,
    options: LoaderOptions,
    /// Kept between epochs, and with it the device's pool of buffers.
    side_stream: PerProcess<OnceLock<Stream>>,
}

impl Loader {
    /// A loader of the rows of `tables` that `seeds` name or, with a sampler, that it reaches from
    /// them. The seeds are copied, and each is checked when its batch is made.
    pub fn new<'a>(
        tables: impl IntoIterator<Item = (impl Into<String>, Arc<UnifiedTensor>)>,
        seeds: impl Into<ArrayRef<'a>>,
        options: &LoaderOptions,
    ) -> Result<Self> {
        options.check()?;
        let seeds = Integers::new(seeds.into(), "seeds")?.to_vec()?;
        let job = Job {
            tables: Tables(tables.into_iter().map(|(name, table)| (name.into(), table)).collect()),
            schedule: Schedule::new(seeds.len(), options),
            seeds,
            options: options.clone(),
            side_stream: PerProcess::new(),
        };
        job.check_tables()?;
        // Pinning the tables, and any error or warning that it gives, belongs to this call.
        let gather = job.gather_options()?;
        job.tables.gather(&[], &gather)?;
        options.edge_tables.gather(&[], &gather)?;
        Ok(Self(Arc::new(job)))
    }

    /// Like [`new`](Self::new), for the tables that have these names in `store` now.
    pub fn from_store<'a>(
        store: &FeatureStore,
        names: &[impl AsRef<str>],
        seeds: impl Into<ArrayRef<'a>>,
        options: &LoaderOptions,
    ) -> Result<Self> {
        let tables = names.iter().map(|name| Ok((name.as_ref(), store.get(name.as_ref())?.into())));
        Self::new(tables.collect::<Result<Vec<_>>>()?, seeds, options)
    }

    /// The number of batches in an epoch. It is the same on every rank.
    pub fn len(&self) -> usize {
        self.0.schedule.batches()
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Starts on the batches of one epoch. Each `epoch` is shuffled and sampled differently.
    pub fn epoch(&self, epoch: u64) -> Result<Epoch> {
        Epoch::start(Arc::clone(&self.0), epoch)
    }
}

impl Job {
    /// The stream that the gathers run on, or `None` for the host.
    fn side_stream(&self) -> Result<Option<&Stream>> {
        let (device, slot) = (self.options.device, self.side_stream.get());
        if !device.is_cpu() && slot.get().is_none() {
            let stream = Stream::new(device)?;
            slot.get_or_init(|| stream);
        }
        Ok(slot.get())
    }

    fn gather_options(&self) -> Result<GatherOptions> {
        let mut options = GatherOptions::new().device(self.options.device);
        if let Some(stream) = self.side_stream()? {
            options = options.stream(stream);
        }
        if let Some(max_sms) = self.options.max_sms {
            options = options.max_sms(max_sms);
        }
        Ok(options)
    }

    fn check_tables(&self) -> Result<()> {
        let LoaderOptions { sampler, edge_tables, .. } = &self.options;
        let mut seen = HashSet::new();
        let mut names = self.tables.names().chain(edge_tables.names());
        if let Some(name) = names.find(|&name| !seen.insert(name)) {
            return Err(invalid!("two tables are named {name:?}"));
        }
        match (sampler.as_ref().map(NeighborSampler::graph), edge_tables.names().next()) {
            (Some(graph), _) => {
                self.tables.expect_rows(graph.num_nodes(), "nodes")?;
                edge_tables.expect_rows(graph.num_edges(), "edges")
            }
            (None, Some(name)) => Err(invalid!("the edge table {name:?} needs a sampler")),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.tables.names().collect::<Vec<_>>();
        write!(f, "Loader({names:?}, {} batches, {})", self.len(), self.0.options.device)
    }
}
