//! Counting what gathers have moved.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::UnifiedTensor;
use crate::backend::Stream;
use crate::backend::interface::DeviceAddress;
use crate::backend::runtime::{Context, DeviceMemory, Queue};
use crate::{Error, Result};

/// What a tensor's gathers have brought to devices. Those on the CPU are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Ids gathered.
    pub rows: u64,
    /// Of those, repeats that an ordered gather copied on the device.
    pub merged_rows: u64,
    /// Of the others, those that a cache served.
    pub cache_hits: u64,
    /// Of the remaining rows, those that the CPU read, on the split and staged routes.
    pub cpu_rows: u64,
    /// The size of the remaining rows, in the form in which they crossed the link. It leaves out
    /// the link's own overhead and the filling of caches, and counts an id that names no row as if
    /// it did.
    pub link_bytes: u64,
}

impl Stats {
    /// The share of the rows that were looked up that a cache served; 0 if there were none.
    pub fn hit_rate(&self) -> f64 {
        self.cache_hits as f64 / self.rows.saturating_sub(self.merged_rows).max(1) as f64
    }
}

impl UnifiedTensor {
    /// What this tensor's gathers have brought to devices, all together. It waits for them.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`Error::Driver`] if a device's work has failed, or its counts cannot be read. Bad ids are
    /// not raised here.
    pub fn stats(&self) -> Result<Stats> {
        self.count(false)
    }

    /// Like [`stats`](Self::stats), and starts again from zero.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`Error::Driver`], as for [`stats`](Self::stats).
    pub fn reset_stats(&self) -> Result<Stats> {
        self.count(true)
    }

    fn count(&self, reset: bool) -> Result<Stats> {
        let mut stats = Stats::default();
        self.states().iter().try_for_each(|state| state.count(&mut stats, reset))?;
        Ok(stats)
    }
}

/// What the CPU has read of one table for one device. Host functions add to it, so it has no lock.
pub(crate) struct CpuReads {
    /// Ids that no kernel has seen, and the bytes that were sent for them.
    own_rows: AtomicU64,
    own_bytes: AtomicU64,
    /// Rows that a kernel also counts, as though it had read them across the link itself.
    brought_rows: AtomicU64,
    /// The bits of an `f64`.
    miss_rate: AtomicU64,
}

impl Default for CpuReads {
    fn default() -> Self {
        let (own_rows, own_bytes, brought_rows) = Default::default();
        Self { own_rows, own_bytes, brought_rows, miss_rate: 1f64.to_bits().into() }
    }
}

impl CpuReads {
    pub(crate) fn count(&self, ids: usize, sent_bytes: usize) {
        self.own_rows.fetch_add(ids as u64, Relaxed);
        self.own_bytes.fetch_add(sent_bytes as u64, Relaxed);
    }

    pub(crate) fn count_brought(&self, rows: usize) {
        self.brought_rows.fetch_add(rows as u64, Relaxed);
    }

    /// The part of the last ids that it looked up that the device's cache lacked.
    pub(crate) fn miss_rate(&self) -> f64 {
        f64::from_bits(self.miss_rate.load(Relaxed))
    }

    pub(crate) fn set_miss_rate(&self, rate: f64) {
        self.miss_rate.store(rate.to_bits(), Relaxed);
    }

    pub(super) fn add_to(&self, stats: &mut Stats, reset: bool) {
        let read =
            |count: &AtomicU64| if reset { count.swap(0, Relaxed) } else { count.load(Relaxed) };
        let own_rows = read(&self.own_rows);
        stats.rows += own_rows;
        stats.cpu_rows += own_rows + read(&self.brought_rows);
        stats.link_bytes += read(&self.own_bytes);
    }
}

/// As [`DeviceOperands::counters`](crate::backend::interface::DeviceOperands) has them.
type Counts = [u64; 3];

/// One device's counts of direct gathers. The host counts plain gathers. The kernel counts cached
/// and ordered ones, in a graph's replays too.
#[derive(Default)]
pub(crate) struct Counters {
    rows: u64,
    /// Kernels' atomic adds need no order, so only its clearing is tracked as work on it.
    on_device: Option<DeviceMemory>,
}

impl Counters {
    pub(crate) fn prepare(&mut self, context: &Arc<Context>) -> Result<()> {
        self.on_device_or_new(&Queue::new(context, Some(&Stream::new(context.device())?))?)?.wait()
    }

    fn on_device_or_new(&mut self, queue: &Queue<'_>) -> Result<&DeviceMemory> {
        match &mut self.on_device {
            Some(memory) => Ok(memory),
            none => {
                let memory = DeviceMemory::allocate(queue.context(), size_of::<Counts>())?;
                queue.upload_bytes(&[0; size_of::<Counts>()], &memory, 0)?;
                Ok(none.insert(memory))
            }
        }
    }

    /// The counters for the kernel of a read that is about to be queued, or `None` if the host has
    /// counted it. `only_it_knows` is for a cached or ordered read, which only the kernel can
    /// count.
    pub(crate) fn for_read(
        &mut self,
        queue: &Queue<'_>,
        ids: usize,
        only_it_knows: bool,
    ) -> Result<Option<DeviceAddress>> {
        if queue.is_capturing() {
            // Nothing can be allocated during capture, so replays count only if the counters exist
            // already.
            return self
                .on_device
                .as_ref()
                .map(|memory| memory.wait().map(|()| memory.address()))
                .transpose();
        }
        if only_it_knows {
            match self.on_device_or_new(queue) {
                Ok(memory) => return queue.follow(memory).map(|()| Some(memory.address())),
                // The count of merged rows is not worth failing a gather for.
                Err(Error::OutOfMemory { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.rows += ids as u64;
        Ok(None)
    }

    /// No gather may be in flight.
    pub(crate) fn add_to(
        &mut self,
        stats: &mut Stats,
        context: &Arc<Context>,
        row_bytes: usize,
        reset: bool,
    ) -> Result<()> {
        let mut counts: Counts = [0; 3];
        if let Some(memory) = &self.on_device {
            let stream = Stream::new(context.device())?;
            let queue = Queue::new(context, Some(&stream))?;
            queue.download_bytes(memory, bytemuck::cast_slice_mut(&mut counts))?;
            if reset {
                queue.upload_bytes(&[0; size_of::<Counts>()], memory, 0)?;
                memory.wait()?;
            }
        }
        let [rows, hits, merged] = counts;
        let rows = rows + if reset { std::mem::take(&mut self.rows) } else { self.rows };
        stats.rows += rows;
        stats.cache_hits += hits;
        stats.merged_rows += merged;
        stats.link_bytes += rows.saturating_sub(hits + merged) * row_bytes as u64;
        Ok(())
    }
}
