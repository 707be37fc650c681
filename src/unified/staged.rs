//! The staged route: the CPU gathers into pinned chunks, and the device copies them.
#![allow(unsafe_code)]

use super::gather::DeviceOutput;
use crate::Result;
use crate::backend::cpu::{self, HostRows, Source};
use crate::backend::runtime::{Piece, Queue};
use crate::memory::access;
use crate::tensor::{Conversion, HostIds, HostTensor};

/// Returns when the table has been read; the last copies are still queued.
pub(super) fn gather(
    table: &HostTensor,
    conversion: Option<Conversion>,
    queue: &Queue<'_>,
    ids: &HostIds<'_>,
    out: &DeviceOutput<'_>,
) -> Result<()> {
    // A bad id must leave the output alone, and the first chunks leave before the last ids are read.
    ids.check()?;
    let _reading = access::read(&table.span());
    let fill = |Piece { rows, columns }, pinned| {
        let source = Source { table: table.into(), conversion, first_byte: columns.start };
        let chunk = HostRows { start: pinned, row_bytes: columns.len(), row_stride: columns.len() };
        // SAFETY: the guard keeps the table from changing, the columns are whole elements of a
        // result row, and `pinned` has room for the piece and is lent to this call alone.
        unsafe { cpu::gather(source, ids, rows, chunk) }
    };
    // SAFETY: a `DeviceOutput` is writable memory of the queue's device.
    unsafe { queue.upload(out.rows, out.memory, fill) }
}
