//! Batches that are made ahead of their consumer.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use hostgather::{
    Device, LoaderOptions, TypedEpoch, TypedGraph, TypedLoader, TypedTables, binding,
};

use crate::arguments::{
    self, Growing, borrow, fill, free, give, give_handle, item, present, read_all, read_required,
    text,
};
use crate::batch::hg_batch;
use crate::codes::{self, hg_dtype};
use crate::sampler::hg_sampler;
use crate::seeds::{self, hg_seeds};
use crate::status::{Outcome, call, hg_status};
use crate::table::hg_table;

/// Shuffles seeds, samples around them and gathers their rows, on threads of its own. Any number of
/// threads may use it at once.
pub struct hg_loader {
    loader: TypedLoader,
    device: Device,
}

/// The batches of one epoch, in order. One thread at a time may use it.
pub struct hg_epoch {
    batches: TypedEpoch,
    device: Device,
}

/// A table that a loader gathers from. It has a row for each node, or each edge, of one type.
#[repr(C)]
pub struct hg_loader_table {
    pub size: usize,
    /// What its rows are called in a batch.
    pub name: *const c_char,
    pub table: *const hg_table,
    /// The number of its node type or edge type.
    pub type_index: usize,
    /// Not 0 if its rows are those of edges.
    pub of_edges: u64,
}

/// How a loader makes its batches.
#[repr(C)]
pub struct hg_loader_options {
    pub size: usize,
    /// The seeds in a batch. It has no default.
    pub batch_size: usize,
    /// With NULL, a batch is just its seeds and their rows.
    pub sampler: *const hg_sampler,
    /// Where the batches go.
    pub device: *const c_char,
    /// Not 0 to take the seeds in a new order in each epoch.
    pub shuffle: u32,
    /// Not 0 to leave out the seeds that would not fill a batch on every rank.
    pub drop_last: u32,
    /// Picks the shuffles and the samples. All ranks must give the same one.
    pub seed: u64,
    /// Which of `world_size` shares of each epoch to take. Every rank gets as many batches.
    pub rank: usize,
    pub world_size: usize,
    /// The most batches that are ready or being made. NULL is 2. With 0, hg_epoch_next makes each.
    pub prefetch: *const usize,
    /// The most batches that are made at once. 0 leaves it to the library.
    pub threads: usize,
    /// The most multiprocessors that a gather may occupy. 0 leaves it to the library.
    pub max_sms: u64,
    /// If not 0, a batch ends before the seed that could bring it above this many edges.
    pub max_edges: u32,
    /// If not 0, the type of float that the rows of every table of floats are converted to.
    pub dtype: hg_dtype,
}

/// What a loader has done, over all its epochs.
#[repr(C)]
pub struct hg_loader_stats {
    pub size: usize,
    /// Summed over the threads.
    pub sampling_seconds: f64,
    /// Likewise. A device's own work is only queued, so its time is not in here.
    pub gathering_seconds: f64,
    /// Spent in hg_epoch_next.
    pub waiting_seconds: f64,
    /// The batches that were handed over, their rows, and the size of those.
    pub batches: u64,
    pub rows: u64,
    pub bytes: u64,
    /// Those of the rows that were in their table's cache on the device.
    pub cache_hits: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_loader_table {}
// SAFETY: as above.
unsafe impl Growing for hg_loader_options {}
// SAFETY: as above.
unsafe impl Growing for hg_loader_stats {}

impl hg_loader_options {
    fn convert(&self, device: Device, prefetch: Option<&usize>) -> Outcome<LoaderOptions> {
        let mut options = LoaderOptions::new(self.batch_size)
            .device(device)
            .shuffle(self.shuffle != 0)
            .drop_last(self.drop_last != 0)
            .seed(self.seed)
            .shard(self.rank, self.world_size.max(1));
        if let Some(&batches) = prefetch {
            options = options.prefetch(batches);
        }
        if self.threads != 0 {
            options = options.threads(self.threads);
        }
        if self.max_sms != 0 {
            options = options.max_sms(self.max_sms.try_into().unwrap_or(u32::MAX));
        }
        if self.max_edges != 0 {
            options = options.max_edges(self.max_edges as usize);
        }
        Ok(codes::optional_dtype(self.dtype)?.into_iter().fold(options, LoaderOptions::dtype))
    }
}

/// # Safety
/// Each struct must be what the header says.
unsafe fn tables_of(given: &[hg_loader_table], graph: Option<&TypedGraph>) -> Outcome<TypedTables> {
    given.iter().try_fold(TypedTables::new(), |tables, given| {
        // SAFETY: the name is null or ends in NUL, and the table is null or live.
        let (name, table) = unsafe { (text(given.name, "name")?, borrow(given.table, "table")?) };
        let table = Arc::new(binding::share(&table.tensor));
        Ok(if given.of_edges == 0 {
            tables.nodes(seeds::node_type(graph, given.type_index)?, name, table)
        } else {
            let types = graph.map_or(&[][..], TypedGraph::edge_types);
            tables.edges(item(types, given.type_index, "edge type")?, name, table)
        })
    })
}

/// Makes a loader of the rows of `count` tables. Free it with hg_loader_free.
///
/// It keeps the tables and the sampler, whose handles may be closed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_new(
    tables: *const hg_loader_table,
    count: usize,
    seeds: *const hg_seeds,
    options: *const hg_loader_options,
    loader: *mut *mut hg_loader,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let given = read_required(options, "options")?;
        let (device, sampler) = (arguments::device(given.device)?, given.sampler.as_ref());
        let mut options = given.convert(device, given.prefetch.as_ref())?;
        if let Some(hg_sampler(sampler)) = sampler {
            options = options.typed_sampler(Arc::clone(sampler));
        }
        let graph = sampler.map(|sampler| sampler.0.typed_graph());
        let tables = tables_of(&read_all(tables, count, "tables")?, graph)?;
        let seeds = seeds::read(seeds, graph)?;
        give_handle(loader, || {
            Ok(hg_loader { loader: TypedLoader::new(&tables, seeds, &options)?, device })
        })
    })
}

/// Counts the batches in an epoch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_count(loader: *const hg_loader, count: *mut usize) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give(count, || Ok(borrow(loader, "loader")?.loader.len())) })
}

/// Keeps the rows that the loader will visit most in `bytes` of its device's memory, shared among
/// its tables, in place of their caches there. hg_table_get_mapping says what each got.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_cache(loader: *const hg_loader, bytes: usize) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { borrow(loader, "loader") }?.loader.cache(bytes).map(drop)?))
}

/// Says where the loader's time has gone. If `reset` is not 0, it then starts again from zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_get_stats(
    loader: *const hg_loader,
    reset: u32,
    stats: *mut hg_loader_stats,
) -> hg_status {
    let describe = |hg_loader { loader, .. }: &hg_loader| {
        let counts = if reset == 0 { loader.stats() } else { loader.reset_stats() };
        hg_loader_stats {
            size: 0,
            sampling_seconds: counts.sampling.as_secs_f64(),
            gathering_seconds: counts.gathering.as_secs_f64(),
            waiting_seconds: counts.waiting.as_secs_f64(),
            batches: counts.batches,
            rows: counts.rows,
            bytes: counts.bytes,
            cache_hits: counts.cache_hits,
        }
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(stats, || Ok(describe(borrow(loader, "loader")?))) })
}

/// Starts on the batches of one epoch. Each `number` is shuffled and sampled differently. Free it
/// with hg_epoch_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_epoch(
    loader: *const hg_loader,
    number: u64,
    epoch: *mut *mut hg_epoch,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let hg_loader { loader, device } = borrow(loader, "loader")?;
        give_handle(epoch, || Ok(hg_epoch { batches: loader.epoch(number)?, device: *device }))
    })
}

/// Frees the handle. Its epochs go on. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_loader_free(loader: *mut hg_loader) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(loader) }
}

/// Gives the next batch, or NULL after the last. Free it with hg_batch_free.
///
/// On a device its rows may still be on their way. Work that the caller then queues on `stream` waits
/// for them, and their memory is not reused before that work has run. A batch that fails gives its
/// status in its own place, and those after it still follow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_epoch_next(
    epoch: *mut hg_epoch,
    stream: *mut c_void,
    batch: *mut *mut hg_batch,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let hg_epoch { batches, device } = present(epoch, "epoch")?.as_mut();
        give(batch, || {
            let Some(next) = batches.next().transpose()? else { return Ok(ptr::null_mut()) };
            if let Some(stream) =
                binding::stream_of_call(*device, *device, stream.expose_provenance())
            {
                next.use_on(&stream)?;
            }
            Ok(Box::into_raw(Box::new(hg_batch::new(next)?)))
        })
    })
}

/// Stops the batches that threads have begun, and waits for those threads. The batches that it gave
/// stay. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_epoch_free(epoch: *mut hg_epoch) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(epoch) }
}
