//! How a loader makes its batches.

use std::sync::Arc;

use crate::error::invalid;
use crate::{DType, Device, Result, Sampler, UnifiedTensor};

/// How a [`Loader`](crate::Loader) makes its batches.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(super) batch_size: usize,
    pub(super) sampler: Option<Arc<dyn Sampler>>,
    pub(super) edge_tables: Vec<(String, Arc<UnifiedTensor>)>,
    pub(super) shuffle: bool,
    pub(super) seed: u64,
    pub(super) drop_last: bool,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) device: Device,
    pub(super) prefetch: usize,
    pub(super) threads: Option<usize>,
    pub(super) max_sms: Option<u32>,
    pub(super) max_edges: Option<usize>,
    pub(super) dtype: Option<DType>,
}

impl LoaderOptions {
    /// Batches of `batch_size` seeds, in order and on the host, made up to two ahead.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            sampler: None,
            edge_tables: Vec::new(),
            shuffle: false,
            seed: 0,
            drop_last: false,
            rank: 0,
            world_size: 1,
            device: Device::CPU,
            prefetch: 2,
            threads: None,
            max_sms: None,
            max_edges: None,
            dtype: None,
        }
    }

    /// Adds each batch's sampled neighbourhood to its seeds.
    pub fn sampler(self, sampler: &(impl Sampler + Clone + 'static)) -> Self {
        self.typed_sampler(Arc::new(sampler.clone()))
    }

    /// The same for a sampler that is shared, or whose type is not known.
    pub fn typed_sampler(self, sampler: Arc<dyn Sampler>) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// Adds a table with a row for each edge of the sampler's graph, to be gathered by edge id.
    pub fn edge_table(mut self, name: impl Into<String>, table: Arc<UnifiedTensor>) -> Self {
        self.edge_tables.push((name.into(), table));
        self
    }

    /// Whether each epoch takes the seeds in a new order.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Picks the shuffles and the samples. All ranks must give the same one; the default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether to leave out the seeds that would not fill a batch on every rank.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Takes one of `world_size` shares of each epoch.
    ///
    /// Every seed goes to exactly one rank, and every rank gets the same number of batches, so that
    /// none waits for ever in a collective. A last batch is empty only if there are fewer seeds than
    /// batches on all ranks together.
    pub fn shard(self, rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..self }
    }

    /// Where the batches go.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The most batches that are ready or being made, besides those that the consumer has taken.
    /// With 0, each is made on the consumer's thread when it is asked for. Batches of up to 64 KiB
    /// on the host, without a sampler, are made up to 64 at a time, and those count as one.
    pub fn prefetch(self, prefetch: usize) -> Self {
        Self { prefetch, ..self }
    }

    /// The most batches that are made at once, each on its own thread. The default is
    /// [`prefetch`](Self::prefetch), or the size of the library's thread pool if that is less. By
    /// default, an epoch of small batches that total at most 4 MiB is made on the consumer's thread.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The most multiprocessors that a gather may occupy, leaving the rest to the model.
    pub fn max_sms(self, max_sms: u32) -> Self {
        Self { max_sms: Some(max_sms), ..self }
    }

    /// Ends a batch before the seed that could bring it above this many edges. No edge is left out,
    /// so a seed that alone has more gets a batch of its own.
    ///
    /// It needs a sampler that [has bounds](Sampler::most_edges), and combines with neither
    /// [`shuffle`](Self::shuffle) nor [`drop_last`](Self::drop_last).
    ///
    /// ```
    /// use hostgather::{Graph, Loader, LoaderOptions, NeighborSampler, TypedTables};
    ///
    /// let graph = Graph::from_edges(&[1, 2, 0, 0], &[0, 0, 1, 2], None)?;
    /// let every_edge = NeighborSampler::new(&graph, &[-1])?;
    /// let options = LoaderOptions::new(100).sampler(&every_edge).max_edges(2);
    /// let batches = Loader::new(&TypedTables::new(), &[0, 1, 2], &options)?.epoch(0)?;
    /// assert!(batches.map(|batch| batch.unwrap().batch_size).eq([1, 2]));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    pub fn max_edges(self, max_edges: usize) -> Self {
        Self { max_edges: Some(max_edges), ..self }
    }

    /// Converts the rows of every table of floats to this type of float, as they are gathered. Other
    /// tables, such as labels, keep their type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Some(dtype) = self.dtype.filter(|dtype| !dtype.is_real_float()) {
            return Err(invalid!("a loader's dtype must be a float, not {}", dtype.name()));
        }
        if self.max_edges.is_some() && (self.shuffle || self.drop_last) {
            let other = if self.shuffle { "shuffle" } else { "drop_last" };
            return Err(invalid!("max_edges does not combine with {other}"));
        }
        let counts = [
            ("batch_size", Some(self.batch_size)),
            ("world_size", Some(self.world_size)),
            ("threads", self.threads),
            ("max_edges", self.max_edges),
            ("max_sms", self.max_sms.map(|sms| sms as usize)),
        ];
        let Self { rank, world_size, .. } = self;
        match counts.into_iter().find(|&(_, count)| count == Some(0)) {
            Some((name, _)) => Err(invalid!("{name} must be at least 1")),
            None if rank >= world_size => {
                Err(invalid!("rank {rank} is not below world_size {world_size}"))
            }
            None => Ok(()),
        }
    }
}
