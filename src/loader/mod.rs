//! Turning seeds into batches of rows, ahead of the code that consumes them.

mod batch;
mod epoch;
mod options;
mod schedule;
mod source;
mod upload;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub use batch::Batch;
pub use epoch::Epoch;
pub use options::LoaderOptions;

use self::schedule::Schedule;
use self::source::Source;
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
    nodes: Source,
    edges: Source,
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
        let tables = tables.into_iter().map(|(name, table)| (name.into(), table)).collect();
        Self::over(Source::Tables(tables), seeds.into(), options)
    }

    /// Like [`new`](Self::new), for the tables of `store` that have these names.
    pub fn from_store<'a>(
        store: impl Into<Arc<FeatureStore>>,
        names: &[impl AsRef<str>],
        seeds: impl Into<ArrayRef<'a>>,
        options: &LoaderOptions,
    ) -> Result<Self> {
        let names = names.iter().map(|name| name.as_ref().into()).collect();
        Self::over(Source::Store(store.into(), names), seeds.into(), options)
    }

    fn over(nodes: Source, seeds: ArrayRef<'_>, options: &LoaderOptions) -> Result<Self> {
        options.check()?;
        let seeds = Integers::new(seeds, "seeds")?.to_vec()?;
        let job = Job {
            nodes,
            edges: Source::Tables(options.edge_tables.clone()),
            schedule: Schedule::new(seeds.len(), options),
            seeds,
            options: options.clone(),
            side_stream: PerProcess::new(),
        };
        job.check_tables()?;
        // Pinning the tables, and any error or warning that it gives, belongs to this call.
        let gather = job.gather_options()?;
        job.nodes.gather(&[], &gather)?;
        job.edges.gather(&[], &gather)?;
        Ok(Self(Arc::new(job)))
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
        let mut seen = HashSet::new();
        let mut names = self.nodes.names().into_iter().chain(self.edges.names());
        if let Some(name) = names.find(|&name| !seen.insert(name)) {
            return Err(invalid!("two tables are named {name:?}"));
        }
        match (self.options.sampler.as_ref().map(NeighborSampler::graph), &self.edges.names()[..]) {
            (Some(graph), _) => {
                self.nodes.expect_rows(graph.num_nodes(), "nodes")?;
                self.edges.expect_rows(graph.num_edges(), "edges")
            }
            (None, [name, ..]) => Err(invalid!("the edge table {name:?} needs a sampler")),
            (None, []) => Ok(()),
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.nodes.names();
        write!(f, "Loader({names:?}, {} batches, {})", self.len(), self.0.options.device)
    }
}
