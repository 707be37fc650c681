//! The staged route: the CPU gathers into pinned chunks, and the device copies them.
#![allow(unsafe_code)]

use super::arguments::rows_of;
use super::gather::DeviceOutput;
use crate::Result;
use crate::backend::cpu::{self, HostRows};
use crate::backend::runtime::{Piece, Queue};
use crate::memory::access;
use crate::tensor::{HostIds, HostTensor};

/// Returns when the table has been read; the last copies are still queued.
pub(super) fn gather(
    table: &HostTensor,
    queue: &Queue<'_>,
    ids: &HostIds<'_>,
    out: &DeviceOutput<'_>,
) -> Result<()> {
    // A bad id must leave the output alone, and the first chunks leave before the last ids are read.
    ids.check()?;
    let _reading = access::read(&table.span());
    let fill = |Piece { rows, columns }, pinned| {
        let (whole, row_bytes) = (rows_of(table), columns.len());
        let source =
            HostRows { start: whole.start.wrapping_add(columns.start), row_bytes, ..whole };
        let chunk = HostRows { start: pinned, row_bytes, row_stride: row_bytes };
        // SAFETY: the columns lie within the table's rows, which the guard keeps from changing, and
        // `pinned` has room for the piece and is lent to this call alone.
        unsafe { cpu::gather(source, ids, rows, chunk) }
    };
    // SAFETY: a `DeviceOutput` is writable memory of the queue's device.
    unsafe { queue.upload(out.rows, out.memory, fill) }
}
