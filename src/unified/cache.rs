//! The hot-row cache: some of a table's rows in a device's memory, kept true across writes.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::UnifiedTensor;
use super::direct::Ids;
use super::hot_rows::{self, Allotment, Index, Scores};
use super::stored::Stored;
use super::traffic::Traffic;
use crate::Result;
use crate::backend::interface::{DeviceCache, Mapping};
use crate::backend::runtime::{Context, DeviceMemory, InFlight, Queue};
use crate::backend::{ArrayRef, Device, Operation, Stream};
use crate::memory::access;
use crate::tensor::HostTensor;

impl UnifiedTensor {
    /// Keeps the rows with the highest `scores` in `device`'s memory, in at most `nbytes`, and
    /// returns how many that is. Gathers then read only the other rows across the link.
    ///
    /// `scores` has a number for each row, such as its degree or its count in a sample epoch; of
    /// equals, and without scores, the first rows are kept. The cache's index takes a quarter of a
    /// byte for each row of the table out of the budget. Calling this again replaces the cache, so
    /// a budget of 0 removes it. The host's table is neither copied nor reordered.
    ///
    /// Writes through this library keep every cache of the same bytes true. After any other write,
    /// call [`refresh`](Self::refresh).
    ///
    /// The host has no cache, nor has a device that cannot read the table in place; for them this
    /// returns 0.
    pub fn cache(
        &self,
        device: Device,
        nbytes: usize,
        scores: Option<ArrayRef<'_>>,
    ) -> Result<usize> {
        let scores = scores.as_ref().map(|scores| Scores::new(scores, self.len())).transpose()?;
        if device.is_cpu() {
            return Ok(0);
        }
        let link = self.link(device)?;
        let Some(direct) = link.direct_for(Operation::Cache, None)? else {
            return Ok(0);
        };
        let allotment = Allotment::within(nbytes, self.len(), self.stored.layout().row_bytes());
        let choice = allotment
            .map(|space| (space, hot_rows::choose(self.len(), space.rows, scores.as_ref())));
        direct.replace_cache(choice)?;
        Ok(allotment.map_or(0, |space| space.rows))
    }

    /// Reads the cached rows again, on every device and for every tensor that wraps the same bytes.
    /// It is needed after a write that did not go through this library, or came from another process.
    /// A table on disk empties its cache.
    pub fn refresh(&self) -> Result<()> {
        let span = match &self.stored {
            Stored::Memory(table) => table.span(),
            Stored::Disk(table) => {
                table.refresh();
                return Ok(());
            }
        };
        let guard = access::write(&span)?;
        Traffic::of(guard.devices(&span)).iter().try_for_each(|traffic| {
            match &mut *traffic.cache.lock() {
                Some(cache) => {
                    // Its table may be wider than this one, and have writes queued to the rest.
                    let writers = guard.writing_devices(&traffic.span);
                    writers.iter().try_for_each(|writer| writer.wait_for_writes())?;
                    cache.refill_now(traffic)
                }
                None => Ok(()),
            }
        })
    }
}

/// Its work reads the table, so every function here needs a guard, and the fence goes into the
/// table's [`Traffic`].
pub(super) struct Cache {
    memory: DeviceMemory,
    pub allotment: Allotment,
    /// Which gathers wait for. They do not wait for one another.
    updates: InFlight,
    /// Whether every row must be read again before the next gather.
    stale: bool,
    /// For updates that have no stream of the caller's to go on.
    stream: Stream,
    mapping: Arc<dyn Mapping>,
    context: Arc<Context>,
}

/// The rows that a write changed.
#[derive(Clone, Copy)]
pub(super) enum Written<'a> {
    ByHost(&'a [u64]),
    /// The write is queued, after all other work on those bytes, and is in `work`.
    ByDevice {
        queue: &'a Queue<'a>,
        ids: &'a Ids<'a>,
        work: &'a InFlight,
    },
}

impl Cache {
    /// Returns once the rows are in place, so that the table may then be written in any way.
    pub(super) fn new(
        context: &Arc<Context>,
        mapping: &Arc<dyn Mapping>,
        traffic: &Traffic,
        allotment: Allotment,
        index: &Index,
    ) -> Result<Self> {
        let mut cache = Self {
            memory: DeviceMemory::allocate(context, allotment.bytes)?,
            allotment,
            updates: InFlight::default(),
            stale: true,
            stream: Stream::new(context.device())?,
            mapping: Arc::clone(mapping),
            context: Arc::clone(context),
        };
        let queue = Queue::new(context, Some(&cache.stream))?;
        queue.upload_bytes(bytemuck::cast_slice(index), &cache.memory, allotment.index_offset)?;
        cache.refill_now(traffic)?;
        Ok(cache)
    }

    fn place(&self) -> DeviceCache {
        let rows = self.memory.address();
        DeviceCache { rows, index: rows.plus(self.allotment.index_offset) }
    }

    /// Makes the cache true for work that is queued next on `queue`, after all writes to the table.
    pub(super) fn ready_for(
        &mut self,
        queue: &Queue<'_>,
        traffic: &Traffic,
    ) -> Result<DeviceCache> {
        if self.stale {
            self.fill(queue, traffic, None)?;
            self.stale = false;
        }
        queue.run_after(&self.updates, traffic.device)?;
        Ok(self.place())
    }

    /// Makes the cache true on the host's time, for a graph, which can wait for nothing outside
    /// itself. Writes to the table have run.
    pub(super) fn ready_now(&mut self, traffic: &Traffic) -> Result<DeviceCache> {
        match self.stale {
            true => self.refill_now(traffic)?,
            false => self.updates.wait()?,
        }
        Ok(self.place())
    }

    fn refill_now(&mut self, traffic: &Traffic) -> Result<()> {
        self.stale = true;
        self.fill(&Queue::new(&self.context, Some(&self.stream))?, traffic, None)?;
        self.updates.wait()?;
        self.stale = false;
        Ok(())
    }

    /// Queues the reading of `ids`' cached rows, or of all. The gathers that could still be reading
    /// the old ones were all ordered before the write that made this necessary.
    fn fill(&self, queue: &Queue<'_>, traffic: &Traffic, ids: Option<&Ids<'_>>) -> Result<()> {
        // SAFETY: the caller holds a guard. `submit` keeps the cache and the library's own ids from
        // reuse, others are vouched for by whoever lent them, and `traffic` keeps the table.
        let fill = || unsafe {
            self.mapping.fill_cache(self.place(), ids.map(|ids| &ids.raw), queue.raw())
        };
        let filled = queue.submit(&[Some(&self.memory), ids.and_then(|ids| ids.memory)], fill)?;
        self.updates.add(&filled);
        traffic.all.add(&filled);
        Ok(())
    }

    /// Reads just the written rows again, where they can be told. Returns whether they could.
    fn follow(&self, traffic: &Traffic, written: Written<'_>) -> Result<bool> {
        match written {
            Written::ByHost(rows) => {
                let queue = Queue::new(&self.context, Some(&self.stream))?;
                let memory = DeviceMemory::take(&queue, size_of_val(rows))?;
                queue.upload_bytes(bytemuck::cast_slice(rows), &memory, 0)?;
                self.fill(&queue, traffic, Some(&Ids::resolved(&memory, rows.len())))?;
            }
            Written::ByDevice { queue, ids, .. } if queue.context().device() == traffic.device => {
                self.fill(queue, traffic, Some(ids))?;
            }
            // This device cannot read another's ids, and fetching them would make the host wait.
            Written::ByDevice { .. } => return Ok(false),
        }
        Ok(true)
    }
}

/// Keeps the caches among `users` true after a write to `table`. The write guard is still held.
///
/// The write has happened, so a failure here is no error: it leaves the cache to be refilled whole.
pub(super) fn after_write(users: &[Arc<Traffic>], table: &HostTensor, written: Written<'_>) {
    for traffic in users {
        let Some(cache) = &mut *traffic.cache.lock() else { continue };
        cache.stale = cache.stale
            || !traffic.has_the_rows_of(table)
            || !cache.follow(traffic, written).unwrap_or(false);
        // A replay makes no call in which the cache could catch up.
        if traffic.is_captured() {
            let write = match written {
                Written::ByHost(_) => Ok(()),
                Written::ByDevice { work, .. } if cache.stale => work.wait(),
                Written::ByDevice { .. } => continue,
            };
            if let Err(error) = write.and_then(|()| cache.ready_now(traffic)) {
                log::warn!(
                    "the cache on {} is out of date until refresh(): {error}",
                    traffic.device
                );
            }
        }
    }
}
