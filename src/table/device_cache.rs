//! A device's copy of a table's hot rows, kept up to date across writes.
//!
//! Filling a cache reads the table. So every function here needs a guard on the table, and leaves
//! its fence among the table's pending work.
#![allow(unsafe_code)]

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::hot_rows::{Allotment, Index};
use super::pending::PendingWork;
use crate::Result;
use crate::backend::Stream;
use crate::backend::interface::{DeviceCache, DeviceTable, Mapping};
use crate::backend::runtime::{Context, DeviceMemory, InFlight, KernelIds, Queue};
use crate::memory::access::{self, Access, DeviceWork, Span};
use crate::os::messages;
use crate::tensor::HostTensor;

/// Where one table's cache on one device is kept, if it has one.
#[derive(Default)]
pub(crate) struct CacheSlot(Mutex<Option<Cache>>);

pub(crate) type LockedCache<'a> = MutexGuard<'a, Option<Cache>>;

impl CacheSlot {
    /// Work that uses the cache keeps this until its fence is among the table's pending work.
    pub(crate) fn lock(&self) -> LockedCache<'_> {
        self.0.lock()
    }
}

pub(crate) struct Cache {
    memory: DeviceMemory,
    allotment: Allotment,
    /// The host's copy of the index.
    index: Arc<Index>,
    /// The fills that gathers must wait for. Fills do not wait for one another.
    fills: InFlight,
    /// Whether every row must be read again before the next gather.
    stale: bool,
    /// For fills that have no stream of the caller's to go on.
    stream: Stream,
    mapping: Arc<dyn Mapping>,
    table: HostTensor,
    context: Arc<Context>,
}

/// The rows that a write changed.
#[derive(Clone, Copy)]
pub(crate) enum Written<'a> {
    ByHost(&'a [u64]),
    /// The write is queued, after all other work on those bytes, and is in `work`.
    ByDevice {
        queue: &'a Queue<'a>,
        ids: &'a KernelIds<'a>,
        work: &'a InFlight,
        /// The owner of a cache that the write's own kernel has updated.
        updated: Option<&'a PendingWork>,
    },
}

impl Cache {
    /// Returns once the rows are in place, so that the table may then be written in any way.
    pub(crate) fn new(
        context: &Arc<Context>,
        table: &HostTensor,
        mapping: &Arc<dyn Mapping>,
        pending: &PendingWork,
        allotment: Allotment,
        index: Index,
    ) -> Result<Self> {
        let mut cache = Self {
            memory: DeviceMemory::allocate(context, allotment.bytes)?,
            allotment,
            index: Arc::new(index),
            fills: InFlight::default(),
            stale: true,
            stream: Stream::new(context.device())?,
            mapping: Arc::clone(mapping),
            table: table.clone(),
            context: Arc::clone(context),
        };
        let queue = Queue::new(context, Some(&cache.stream))?;
        queue.upload_bytes(
            bytemuck::cast_slice(&cache.index),
            &cache.memory,
            allotment.index_offset,
        )?;
        cache.refill_and_wait(pending)?;
        Ok(cache)
    }

    pub(crate) fn allotment(&self) -> Allotment {
        self.allotment
    }

    pub(crate) fn index(&self) -> Arc<Index> {
        Arc::clone(&self.index)
    }

    fn place(&self) -> DeviceCache {
        let rows = self.memory.address();
        DeviceCache { rows, index: rows.plus(self.allotment.index_offset) }
    }

    /// Brings the cache up to date for the next work on `queue`, which already waits for the
    /// table's writes.
    pub(crate) fn ready_for(
        &mut self,
        queue: &Queue<'_>,
        pending: &PendingWork,
    ) -> Result<DeviceCache> {
        if queue.is_capturing() {
            return self.catch_up_and_wait(pending).map(|()| self.place());
        }
        if self.stale {
            self.fill(queue, pending, None)?;
            self.stale = false;
        }
        queue.run_after(&self.fills, pending.device())?;
        Ok(self.place())
    }

    /// Brings the cache up to date and waits for that, since a graph can wait for nothing outside
    /// itself. The table's writes have run.
    fn catch_up_and_wait(&mut self, pending: &PendingWork) -> Result<()> {
        match self.stale {
            true => self.refill_and_wait(pending),
            false => self.fills.wait(),
        }
    }

    fn refill_and_wait(&mut self, pending: &PendingWork) -> Result<()> {
        self.stale = true;
        self.fill(&Queue::new(&self.context, Some(&self.stream))?, pending, None)?;
        self.fills.wait()?;
        self.stale = false;
        Ok(())
    }

    /// Queues the reading of `ids`' cached rows, or of all. The gathers that could still be reading
    /// the old ones were all ordered before the write that made this necessary.
    fn fill(
        &self,
        queue: &Queue<'_>,
        pending: &PendingWork,
        ids: Option<&KernelIds<'_>>,
    ) -> Result<()> {
        let table = DeviceTable { address: self.mapping.address()?, host: &self.table };
        let (accelerator, raw_ids) = (self.context.accelerator(), ids.map(|ids| &ids.raw));
        // SAFETY: the caller holds a guard, and the cache was laid out for this table. `fenced`
        // keeps the cache and ids of our own from reuse, other ids outlive the write that they came
        // with, and the table waits for its pending work before it goes.
        let fill = || unsafe { accelerator.fill_cache(table, self.place(), raw_ids, queue.raw()) };
        let filled = queue.fenced(&[Some(&self.memory), ids.and_then(|ids| ids.memory)], fill)?;
        self.fills.add(&filled);
        pending.add(&filled, Access::Read);
        Ok(())
    }

    /// Reads just the written rows again, if it can tell which they are. Returns whether it could.
    fn fill_written(
        &self,
        pending: &PendingWork,
        table: &HostTensor,
        written: Written<'_>,
    ) -> Result<bool> {
        match written {
            _ if !have_the_same_rows(&self.table, table) => return Ok(false),
            Written::ByHost(rows) => {
                let queue = Queue::new(&self.context, Some(&self.stream))?;
                let memory = queue.upload_new(bytemuck::cast_slice(rows))?;
                self.fill(&queue, pending, Some(&KernelIds::resolved(&memory, rows.len())))?;
            }
            Written::ByDevice { queue, ids, .. }
                if queue.context().device() == pending.device() =>
            {
                self.fill(queue, pending, Some(ids))?;
            }
            // This device cannot read another's ids, and fetching them would make the host wait.
            Written::ByDevice { .. } => return Ok(false),
        }
        Ok(true)
    }
}

/// Whether a row of one table shares bytes only with the other's row of the same number, as when
/// one is some columns of the other.
fn have_the_same_rows(a: &HostTensor, b: &HostTensor) -> bool {
    let first_row = |table: &HostTensor| {
        let start = table.as_ptr().addr();
        start..start + table.layout().row_bytes()
    };
    let (row_a, row_b, a, b) = (first_row(a), first_row(b), a.layout(), b.layout());
    let together = row_a.end.max(row_b.end) - row_a.start.min(row_b.start);
    a.rows() == b.rows() && a.row_stride() == b.row_stride() && together <= a.row_stride()
}

/// Keeps every cache of `table`'s bytes true after a write, and returns whether any needed
/// work. The writer's guard is still held.
///
/// A failure leaves the cache to be refilled whole by the next gather. It is an error only if a graph
/// has captured the cache, since a replay would read the old rows.
pub(crate) fn after_write(table: &HostTensor, written: Written<'_>) -> Result<bool> {
    let (mut any_cached, mut outcome) = (false, Ok(()));
    for pending in PendingWork::on(&table.span()) {
        if matches!(written, Written::ByDevice { updated: Some(own), .. } if std::ptr::eq(own, &*pending))
        {
            continue;
        }
        let Some(cache) = &mut *pending.cache().lock() else { continue };
        any_cached = true;
        cache.stale = cache.stale || !cache.fill_written(&pending, table, written).unwrap_or(false);
        // A graph's replay makes no call in which the cache could catch up.
        if pending.is_captured() {
            let write = match written {
                Written::ByHost(_) => Ok(()),
                Written::ByDevice { work, .. } if cache.stale => work.wait(),
                Written::ByDevice { .. } => continue,
            };
            outcome = outcome.and(write.and_then(|()| cache.catch_up_and_wait(&pending)));
        }
    }
    outcome.map(|()| any_cached)
}

/// Like [`after_write`], when the host has written bytes that are not a list of rows.
#[inline]
pub(crate) fn after_write_within(span: &Span) -> Result<()> {
    let mut outcome = Ok(());
    for pending in PendingWork::on(span) {
        let Some(cache) = &mut *pending.cache().lock() else { continue };
        cache.stale = true;
        if pending.is_captured() {
            outcome = outcome.and(cache.catch_up_and_wait(&pending));
        }
    }
    outcome
}

/// Reads every cache of these bytes again, and waits for that.
pub(crate) fn refill_caches(span: &Span) -> Result<()> {
    let _messages = messages::defer();
    let _guard = access::write(span)?;
    for pending in PendingWork::on(span) {
        let Some(cache) = &mut *pending.cache().lock() else { continue };
        // Its table may be wider than `span`, and have writes queued to the rest.
        PendingWork::on(pending.span())
            .iter()
            .try_for_each(|other| other.wait_before(Access::Read))?;
        cache.refill_and_wait(&pending)?;
    }
    Ok(())
}
