//! Counting what gathers have moved.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::UnifiedTensor;
use crate::Result;
use crate::backend::Stream;
use crate::backend::interface::DeviceAddress;
use crate::backend::runtime::{Context, DeviceMemory, Queue};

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
    pub fn stats(&self) -> Result<Stats> {
        self.count(false)
    }

    /// Like [`stats`](Self::stats), and starts again from zero.
    pub fn reset_stats(&self) -> Result<Stats> {
        self.count(true)
    }

    fn count(&self, reset: bool) -> Result<Stats> {
        let mut stats = Stats::default();
        self.links().iter().try_for_each(|link| link.count(&mut stats, reset))?;
        Ok(stats)
    }
}

/// As [`DeviceGather::counters`](crate::backend::interface::DeviceGather) has them.
type Counts = [u64; 3];

/// One device's counts of direct gathers. The host counts a plain one, and the kernel one that is
/// cached or ordered, in a graph's replays too.
#[derive(Default)]
pub(super) struct Counters {
    rows: u64,
    /// Kernels' atomic adds need no order, so only its clearing is tracked as work on it.
    on_device: Option<DeviceMemory>,
}

impl Counters {
    pub(super) fn prepare(&mut self, context: &Arc<Context>) -> Result<()> {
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

    /// Where a gather that is about to be queued should count, if the host has not done it.
    pub(super) fn for_gather(
        &mut self,
        queue: &Queue<'_>,
        rows: usize,
        only_it_knows: bool,
    ) -> Result<Option<DeviceAddress>> {
        if !only_it_knows {
            self.rows += rows as u64;
            return Ok(None);
        }
        let memory = self.on_device_or_new(queue)?;
        queue.follow(memory).map(|()| Some(memory.address()))
    }

    pub(super) fn for_graph(&self) -> Result<Option<DeviceAddress>> {
        self.on_device.as_ref().map(|memory| memory.wait().map(|()| memory.address())).transpose()
    }

    /// No gather may be in flight.
    pub(super) fn add_to(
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
            // SAFETY: the memory is as large as the counts.
            unsafe {
                queue.download(
                    memory.address(),
                    Some(memory),
                    bytemuck::cast_slice_mut(&mut counts),
                )
            }?;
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
