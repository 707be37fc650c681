//! Work on a batch's ids that several tables of one length can share.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::mem::MaybeUninit;

use super::direct::Ids;
use crate::Result;
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{DeviceMemory, Piece, Queue};
use crate::tensor::HostIds;

/// It holds for one array of ids, one number of rows, one bounds rule and one device.
#[derive(Default)]
pub(super) struct Batch {
    uploaded: OnceCell<DeviceMemory>,
    grouping: OnceCell<DeviceMemory>,
}

impl Batch {
    /// Checks host ids, at least one, and queues their copy to the device, unless that is done.
    pub(super) fn upload(&self, queue: &Queue<'_>, ids: &HostIds<'_>) -> Result<Ids<'_>> {
        const ID: usize = size_of::<u64>();
        let upload = || {
            let memory = DeviceMemory::take(queue, ids.len().saturating_mul(ID))?;
            let to = DeviceRows {
                start: memory.address(),
                rows: ids.len(),
                row_bytes: ID,
                row_stride: ID,
            };
            let resolve = |Piece { rows, .. }, pinned: *mut u8| {
                let pinned = pinned.cast::<MaybeUninit<u64>>();
                // SAFETY: `pinned` is aligned, has room for the piece, and is lent to this call alone.
                let resolved = unsafe { std::slice::from_raw_parts_mut(pinned, rows.len()) };
                ids.resolve(rows.start, resolved).map(drop)
            };
            // SAFETY: `to` is within `memory`.
            unsafe { queue.upload(to, Some(&memory), resolve) }?;
            Ok(memory)
        };
        Ok(Ids::resolved(get_or_make(&self.uploaded, upload)?, ids.len()))
    }

    /// The grouping for a table that wants one (`Some(true)`), would take one that another table
    /// has paid for (`Some(false)`), or can use none.
    pub(super) fn grouping(
        &self,
        wanted: Option<bool>,
        make: impl FnOnce() -> Result<DeviceMemory>,
    ) -> Result<Option<&DeviceMemory>> {
        match wanted {
            Some(true) => get_or_make(&self.grouping, make).map(Some),
            Some(false) => Ok(self.grouping.get()),
            None => Ok(None),
        }
    }
}

fn get_or_make<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
