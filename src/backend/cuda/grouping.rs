//! Merging and ordering a batch's ids on the GPU. `kernels/group.cu` says how.

use cudarc::driver::sys::CUstream;

use super::driver::{Driver, Outcome};
use super::launch::{GroupParams, GroupingParams, IdParams};
use super::module::Kernels;
use crate::backend::interface::{DeviceAddress, DeviceIds};

const THREADS: u32 = 512;
/// On a 64 GiB table, one for each 2 MiB: the unit of the translation caches that order helps.
const MOST_BUCKETS: u64 = 1 << 15;
const IDS_PER_BUCKET: u64 = 8;
const ENTRY: u64 = size_of::<u32>() as u64;
const SUMMARY_BYTES: u64 = 16;

/// A grouping's memory: the summary, the buckets, the slots, the order and the leaders.
pub(super) struct Scratch {
    ids: u64,
    buckets: u64,
    slots: u64,
}

impl Scratch {
    pub(super) fn for_ids(ids: usize) -> Self {
        let ids = ids as u64;
        Self {
            ids,
            buckets: (ids / IDS_PER_BUCKET).next_power_of_two().clamp(THREADS.into(), MOST_BUCKETS),
            slots: (2 * ids).next_power_of_two(),
        }
    }

    /// The part that must start as zeros.
    fn cleared_bytes(&self) -> u64 {
        SUMMARY_BYTES + ENTRY * (self.buckets + self.slots)
    }

    pub(super) fn bytes(&self) -> usize {
        (self.cleared_bytes() + 2 * ENTRY * self.ids) as usize
    }

    pub(super) fn at(&self, memory: DeviceAddress) -> GroupingParams {
        let (summary, order) = (memory.pointer(), memory.pointer() + self.cleared_bytes());
        GroupingParams { summary, order, leaders: order + ENTRY * self.ids }
    }
}

/// One grouping to queue.
pub(super) struct Job<'a> {
    pub ids: &'a DeviceIds,
    pub table_rows: usize,
    pub memory: DeviceAddress,
    /// Where to report a bad id, or 0 to leave that to a gather.
    pub fault: u64,
    pub sms: u32,
}

impl Job<'_> {
    /// # Safety
    /// The kernels' context must be current, and the memory as large as [`Scratch::bytes`]. It, the
    /// ids and the fault record must stay valid until `stream` has run the work.
    pub(super) unsafe fn queue(
        &self,
        cuda: &Driver,
        kernels: &Kernels,
        stream: CUstream,
    ) -> Outcome {
        let (scratch, start) = (Scratch::for_ids(self.ids.count), self.memory.pointer());
        let row_bits = self.table_rows.next_power_of_two().ilog2();
        let parameter = GroupParams {
            ids: IdParams::new(self.ids, self.table_rows, self.fault),
            grouping: scratch.at(self.memory),
            slots: start + SUMMARY_BYTES + ENTRY * scratch.buckets,
            buckets: start + SUMMARY_BYTES,
            slots_log2: scratch.slots.ilog2(),
            bucket_count: scratch.buckets as u32,
            bucket_shift: row_bits.saturating_sub(scratch.buckets.ilog2()),
            padding: 0,
        };
        let blocks = scratch.ids.div_ceil(THREADS.into()).min(self.sms.into()) as u32;
        // SAFETY: the caller's promises; all three kernels take this parameter.
        unsafe {
            cuda.cuMemsetD8Async(start, 0, scratch.cleared_bytes() as usize, stream)?;
            kernels.group_count.launch(cuda, blocks, THREADS, &parameter, stream)?;
            kernels.group_scan.launch(cuda, 1, THREADS, &parameter, stream)?;
            kernels.group_place.launch(cuda, blocks, THREADS, &parameter, stream)
        }
    }
}
