//! Getting one piece of the CPU's share to the output.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::smallvec;

use super::fill::CpuPart;
use super::pieces::{Cargo, Segment};
use crate::Result;
use crate::backend::interface::{DeviceAddress, DeviceIds, DeviceOperands, DeviceRows};
use crate::backend::runtime::{Branch, DeviceMemory, Queue};
use crate::backend::work::Inputs;
use crate::memory::access::Access;
use crate::submit::on_device::Planned;
use crate::tensor::{Bounds, DType};

/// A part of which the CPU has a share.
pub(super) struct Sender<'a> {
    pub planned: &'a Planned<'a>,
    pub cpu_part: Arc<CpuPart>,
    /// All of the part's output.
    pub out: DeviceRows,
}

/// A segment, as its fill and its copy share it.
struct Load {
    segment: Segment,
    cpu_part: Arc<CpuPart>,
    /// The rows to copy: all that there is room for, until the fill has found how many there are.
    rows: AtomicUsize,
}

/// Queues the piece's fill or makes it now, and queues its copies and the kernels that finish it.
///
/// # Safety
/// As for [`send_shares`](crate::submit::Submission::send_shares). The piece was cut for the
/// senders' shares and for this branch, and `landing` has room for any of its stored segments.
pub(super) unsafe fn send(
    piece: Vec<Segment>,
    senders: &[Sender<'_>],
    branch: &mut Branch<'_>,
    landing: Option<&DeviceMemory>,
) -> Result<()> {
    let (bytes, copies) = (piece.last().map_or(0, |last| last.end), branch.copies());
    let load = |segment: Segment| Load {
        cpu_part: Arc::clone(&senders[segment.share].cpu_part),
        rows: segment.room.into(),
        segment,
    };
    let loads: Arc<[Load]> = piece.into_iter().map(load).collect();
    let to_fill = Arc::clone(&loads);
    let fill = move |pinned| {
        to_fill.iter().try_for_each(|Load { segment, cpu_part, rows }| {
            // SAFETY: the branch lends aligned memory of `bytes`, and the caller answers for the rest.
            unsafe { cpu_part.fill(segment, pinned) }.map(|filled| rows.store(filled, Relaxed))
        })
    };
    let landed = || landing.expect("stored rows have somewhere to land");
    let copy = |pinned: *const u8| {
        loads.iter().try_for_each(|Load { segment, cpu_part, rows }| {
            let to = match cpu_part.cargo {
                Cargo::Finished { .. } => senders[segment.share].out.slice(segment.rows.clone()),
                Cargo::Stored { row_bytes, .. } => {
                    let bytes =
                        segment.rows_offset - segment.offset + rows.load(Relaxed) * row_bytes;
                    let start = landed().address().plus(segment.offset);
                    DeviceRows { start, rows: 1, row_bytes: bytes, row_stride: bytes }
                }
            };
            // SAFETY: the segment holds as many bytes as `to`, and is kept until the copy has run.
            unsafe {
                copies.context().accelerator().upload(pinned.add(segment.offset), to, copies.raw())
            }
        })
    };
    landing.iter().try_for_each(|landing| copies.follow(landing))?;
    // SAFETY: a fill keeps the rules for a host function, and the caller answers for what it reads.
    unsafe { branch.send(bytes, fill, copy) }?;
    let mut stored =
        loads.iter().filter(|load| matches!(load.cpu_part.cargo, Cargo::Stored { .. }));
    // SAFETY: this function's own conditions, and the segment's copy has been queued.
    stored.try_for_each(|Load { segment, .. }| unsafe {
        senders[segment.share].finish(segment, landed(), &copies)
    })
}

impl Sender<'_> {
    /// Queues the gather that makes a segment's rows of the output, from the rows that the CPU has
    /// brought, from the cache, and from the table if there was no room for them.
    ///
    /// # Safety
    /// As for [`send`]. The segment is in `landing` for the next work on `copies`.
    unsafe fn finish(
        &self,
        segment: &Segment,
        landing: &DeviceMemory,
        copies: &Queue<'_>,
    ) -> Result<()> {
        let (table, count) = (self.planned.mapped_table(), segment.rows.len());
        let at = |offset| -> DeviceAddress { landing.address().plus(offset) };
        let row_bytes = table.host().layout().row_bytes();
        let mut reserved = table.reserve(copies, true)?;
        let operands = DeviceOperands {
            tables: smallvec![table.on_device()?],
            ids: DeviceIds {
                address: at(segment.offset),
                count,
                dtype: DType::U64,
                bounds: Bounds::Zero,
            },
            inputs: Inputs::NONE,
            out: Some(self.out.slice(segment.rows.clone())),
            scratch: None,
            fault: reserved.fault_record(copies, None)?,
            cache: reserved.cache,
            grouping: None,
            brought: Some(DeviceRows {
                start: at(segment.rows_offset),
                rows: segment.room,
                row_bytes,
                row_stride: row_bytes,
            }),
            counters: reserved.count_read(copies, count, false)?,
            plan: self.planned.plan.with_sms_shared_by(2),
        };
        let (accelerator, work) = (copies.context().accelerator(), &self.planned.part.work);
        // SAFETY: the table is guarded, the branch waits for conflicting work, and the output has a
        // row for each of the segment's ids.
        let launch = || unsafe { accelerator.launch(work, &operands, copies.raw()) };
        table.pending().add(&copies.fenced(&[Some(landing)], launch)?, Access::Read);
        Ok(())
    }
}
