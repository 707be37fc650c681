//! How one batch is made: its sample first, and then each table's rows.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::LoaderOptions;
use super::schedule::Schedule;
use super::stats::{Counters, LoaderStats};
use super::tables::Tables;
use super::upload::upload;
use crate::backend::{Array, Device, Stream};
use crate::error::invalid;
use crate::graph::Random;
use crate::os::fork::PerProcess;
use crate::{
    Backing, GatherOptions, HostTensor, Result, Seeds, TypedBatch, TypedGraph, TypedTables,
};

/// Handing a batch of up to this size from one thread to another takes longer than gathering it.
const LARGEST_SMALL_BATCH: usize = 64 << 10;
const BYTES_A_REQUEST: usize = 1 << 20;
const MOST_BATCHES_A_REQUEST: usize = 64;
/// This much takes under a millisecond, and on busy cores a new thread waits longer than that to run.
const LARGEST_BRIEF_EPOCH: usize = 4 << 20;

/// The part of a loader that all its threads and epochs share. It does not include the tables.
pub(super) struct Maker {
    seeds: Seeds,
    pub schedule: Schedule,
    pub options: LoaderOptions,
    /// Kept between epochs, and with it the device's pool of buffers.
    pub side_stream: PerProcess<OnceLock<Stream>>,
    pub counters: Counters,
}

/// A batch that has not been handed over, and can still have its rows gathered again.
pub(super) struct Draft {
    /// On the host, and without rows.
    sample: TypedBatch,
    /// For a device, a copy of each of the sample's arrays.
    uploaded: Vec<Array>,
    /// By table. `None` where they have yet to be gathered.
    pub rows: Vec<Option<Rows>>,
}

pub(super) struct Rows {
    pub array: Array,
    pub cache_hits: usize,
}

impl Maker {
    pub(super) fn new(seeds: Seeds, options: LoaderOptions) -> Result<Self> {
        options.check()?;
        match (&options.sampler, &seeds) {
            (Some(sampler), _) => sampler.check(&seeds)?,
            (None, Seeds::Nodes(nodes)) if !nodes.needs_sampler() => {}
            (None, _) => {
                return Err(invalid!("links, types and times in the seeds need a sampler"));
            }
        }
        let schedule = match (options.max_edges, &options.sampler) {
            (None, _) => Schedule::new(seeds.len(), &options),
            (Some(most), Some(sampler)) => {
                Schedule::within(most, &sampler.most_edges(&seeds)?, &options)?
            }
            (Some(_), None) => return Err(invalid!("max_edges needs a sampler")),
        };
        let (side_stream, counters) = (PerProcess::new(), Counters::default());
        Ok(Self { seeds, schedule, options, side_stream, counters })
    }

    pub(super) fn graph(&self) -> Option<&TypedGraph> {
        self.options.sampler.as_ref().map(|sampler| sampler.typed_graph())
    }

    /// Checks tables against the graph and the seeds, and pins them.
    pub(super) fn accept(&self, tables: &TypedTables) -> Result<Arc<Tables>> {
        let tables = Tables::new(tables, self.graph(), self.options.dtype)?;
        if let (None, Seeds::Nodes(nodes)) = (self.graph(), &self.seeds) {
            let lengths = tables.all.iter().map(|table| table.rows.len());
            nodes.check_mask(&lengths.collect::<Vec<_>>())?;
        }
        // Gather an empty batch, so that this call pins the tables and gives any error or warning
        // from that.
        let mut rows: Vec<_> = tables.all.iter().map(|_| None).collect();
        tables.gather(&self.sample(&[], 0)?, &self.gather_options()?, |_| true, &mut rows)?;
        Ok(tables.into())
    }

    /// The bytes of a batch, if it is small, on the host and not sampled.
    fn small_batch_bytes(&self, tables: &Tables) -> Option<usize> {
        let LoaderOptions { sampler, device, batch_size, .. } = &self.options;
        let row_bytes = tables.all.iter().map(|table| table.rows.layout().row_bytes());
        let bytes =
            row_bytes.fold(size_of::<i64>(), usize::saturating_add).saturating_mul(*batch_size);
        (sampler.is_none() && device.is_cpu() && bytes <= LARGEST_SMALL_BATCH).then_some(bytes)
    }

    /// How many batches a thread makes at once: several, if they are small.
    pub(super) fn batches_a_request(&self, tables: &Tables) -> usize {
        let bytes = self.small_batch_bytes(tables);
        bytes.map_or(1, |bytes| (BYTES_A_REQUEST / bytes).min(MOST_BATCHES_A_REQUEST))
    }

    /// Whether gathering all of `batches` takes less time than starting and ending threads for them.
    pub(super) fn is_brief(&self, batches: usize, tables: &Tables) -> bool {
        let is_in_ram = |rows: &HostTensor| rows.backing() != Backing::Mapped;
        let is_little = |bytes: usize| bytes.saturating_mul(batches) <= LARGEST_BRIEF_EPOCH;
        self.small_batch_bytes(tables).is_some_and(is_little)
            && tables.all.iter().all(|table| table.rows.stored.in_memory().is_some_and(is_in_ram))
    }

    /// Samples around the seeds at `positions`.
    pub(super) fn draft(&self, positions: &[i64], seed: u64, tables: &Tables) -> Result<Draft> {
        let started = Instant::now();
        let mut sample = self.sample(positions, seed)?;
        sample.input_ids = Array::copy_of(positions, Device::CPU)?;
        let uploaded = match self.side_stream()? {
            Some(stream) => sample.indices_mut().map(|array| upload(array, stream)).collect(),
            None => Ok(Vec::new()),
        }?;
        self.counters.add(&LoaderStats { sampling: started.elapsed(), ..LoaderStats::default() });
        Ok(Draft { sample, uploaded, rows: tables.all.iter().map(|_| None).collect() })
    }

    /// Gathers the rows that `draft` lacks, from the tables whose indices are wanted.
    pub(super) fn gather(
        &self,
        draft: &mut Draft,
        tables: &Tables,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<()> {
        if draft.rows.iter().all(Option::is_some) {
            return Ok(());
        }
        let started = Instant::now();
        tables.gather(&draft.sample, &self.gather_options()?, is_wanted, &mut draft.rows)?;
        self.counters.add(&LoaderStats { gathering: started.elapsed(), ..LoaderStats::default() });
        Ok(())
    }

    /// Turns a draft, which must have the rows of all `tables`, into the batch.
    pub(super) fn finish(&self, draft: Draft, tables: &Tables) -> TypedBatch {
        let Draft { sample: mut batch, uploaded, rows } = draft;
        batch.indices_mut().zip(uploaded).for_each(|(array, copy)| *array = copy);
        let mut stats = LoaderStats { batches: 1, ..LoaderStats::default() };
        for (table, rows) in tables.all.iter().zip(rows) {
            let Rows { array, cache_hits } = rows.expect("every table was gathered");
            stats.rows += array.shape()[0] as u64;
            stats.bytes += array.nbytes() as u64;
            stats.cache_hits += cache_hits as u64;
            let named = match table.type_index.checked_sub(batch.nodes.len()) {
                None => &mut batch.nodes[table.type_index].rows,
                Some(edge_type) => &mut batch.edges[edge_type].rows,
            };
            named.push((table.name.clone(), array));
        }
        self.counters.add(&stats);
        batch
    }

    /// Makes a whole batch on this thread.
    pub(super) fn make(&self, positions: &[i64], seed: u64, tables: &Tables) -> Result<TypedBatch> {
        let mut draft = self.draft(positions, seed, tables)?;
        self.gather(&mut draft, tables, |_| true)?;
        Ok(self.finish(draft, tables))
    }

    pub(super) fn sample(&self, positions: &[i64], seed: u64) -> Result<TypedBatch> {
        match (&self.options.sampler, self.seeds.select(positions)?) {
            (Some(sampler), seeds) => sampler.sample_seeds(&seeds, seed),
            (None, Seeds::Nodes(nodes)) => TypedBatch::of_nodes(nodes.ids()),
            (None, _) => unreachable!("`new` refuses links without a sampler"),
        }
    }

    /// The positions of this rank's seeds in an epoch, if they are shuffled.
    pub(super) fn order(&self, epoch: u64) -> Result<Option<Array>> {
        let Self { options, schedule, .. } = self;
        options.shuffle.then(|| schedule.shuffled(Random::new(&[options.seed, epoch]))).transpose()
    }

    /// The random seed for sampling one batch of an epoch.
    pub(super) fn seed_of(&self, epoch: u64, batch: usize) -> u64 {
        Random::new(&[self.options.seed, epoch, self.options.rank as u64, batch as u64]).next()
    }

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
}
