//! Ids as a kernel reads them, and the work on them that several operations can share.

use std::cell::OnceCell;
use std::mem::MaybeUninit;

use crate::GatherOptions;
use crate::Result;
use crate::backend::interface::{DeviceIds, DeviceRows, MOST_GROUPED_IDS};
use crate::backend::runtime::{DeviceMemory, KernelIds, Piece, Queue};
use crate::backend::{ArrayRef, OnHost, Plan};
use crate::tensor::{HostIds, Layout};

/// It holds for one array of ids, one number of table rows, one bounds rule and one device.
#[derive(Default)]
pub(crate) struct SharedIds {
    uploaded: OnceCell<DeviceMemory>,
    grouping: OnceCell<DeviceMemory>,
}

impl SharedIds {
    /// The ids where they are if that is the queue's device. Otherwise they are checked on the host
    /// and copied there, once.
    pub(super) fn on_device<'a>(
        &'a self,
        queue: &Queue<'_>,
        ids: &ArrayRef<'a>,
        table: &Layout,
        options: &GatherOptions,
    ) -> Result<KernelIds<'a>> {
        let (count, dtype, bounds) = (ids.view.len(), ids.view.dtype, options.bounds);
        let device = queue.context().device();
        if let Some(place) = ids.view.place.on_device().filter(|place| place.device == device) {
            ids.view.check_aligned("ids")?;
            let raw = DeviceIds { address: place.address, count, dtype, bounds };
            return Ok(KernelIds { raw, memory: place.memory()? });
        }
        if self.uploaded.get().is_none() {
            let on_host = OnHost::new(ids, options.stream.as_ref())?;
            _ = self.uploaded.set(upload(queue, &on_host.as_ids(table, bounds))?);
        }
        Ok(KernelIds::resolved(self.uploaded.get().expect("just set"), count))
    }

    /// The grouping that a gather from `table` should read through, if any.
    ///
    /// A gather gives the same rows without one, so it goes on unordered when the device is full.
    pub(super) fn grouping(
        &self,
        queue: &Queue<'_>,
        ids: &KernelIds<'_>,
        table: &Layout,
        plan: Plan,
    ) -> Result<Option<&DeviceMemory>> {
        let count = ids.raw.count;
        let is_allowed = plan.order != Some(false) && count <= MOST_GROUPED_IDS;
        let Some(grouper) = queue.context().accelerator().grouper().filter(|_| is_allowed) else {
            return Ok(None);
        };
        // A table that would not pay for a grouping still takes one that another has paid for.
        if self.grouping.get().is_none()
            && (plan.order == Some(true) || grouper.pays_off(table, count))
            && let Some(memory) = DeviceMemory::take_if_spare(queue, grouper.grouping_bytes(count))?
        {
            // SAFETY: the memory is as large as the grouper asked, and the count is within its
            // limit. `fenced` keeps it, and ids of our own, from reuse until the work has run.
            let group = || unsafe {
                grouper.group(&ids.raw, table.rows(), memory.address(), plan, queue.raw())
            };
            queue.fenced(&[ids.memory, Some(&memory)], group)?;
            _ = self.grouping.set(memory);
        }
        Ok(self.grouping.get())
    }
}

fn upload(queue: &Queue<'_>, ids: &HostIds<'_>) -> Result<DeviceMemory> {
    const ID: usize = size_of::<u64>();
    let memory = DeviceMemory::take(queue, ids.len().saturating_mul(ID))?;
    let to = DeviceRows { start: memory.address(), rows: ids.len(), row_bytes: ID, row_stride: ID };
    let resolve = |Piece { rows, .. }, chunk: *mut u8| {
        // SAFETY: the chunk is aligned, has room for the piece, and is lent to this call alone.
        let resolved =
            unsafe { std::slice::from_raw_parts_mut(chunk.cast::<MaybeUninit<u64>>(), rows.len()) };
        ids.resolve(rows.start, resolved).map(drop)
    };
    // SAFETY: `to` is within `memory`.
    unsafe { queue.upload(to, Some(&memory), resolve) }.map(|()| memory)
}
