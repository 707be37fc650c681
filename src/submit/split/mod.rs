//! The split route: the kernel makes the first rows of the output, and the CPU the rest.
//!
//! The CPU's rows go through pinned memory on a [`Branch`] of the caller's stream, piece by piece.
//! The calling thread fills the pieces if it can read the ids and the tables now. Otherwise host
//! functions fill them, in the stream's order.

mod fill;
mod pieces;
mod send;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use smallvec::SmallVec;

use self::fill::CpuPart;
use self::pieces::{Cargo, Segment, WIDEST_ROW};
use self::send::Sender;
use super::direct::{distinct, order_after_conflicts};
use super::kernel_arguments::{KernelArguments, KernelArray};
use super::on_device::Planned;
use super::{Part, Submission};
use crate::backend::cpu_form::HostOperands;
use crate::backend::runtime::{Branch, DeviceMemory, Queue, Timestamp};
use crate::backend::work::Work;
use crate::backend::{ArrayRef, DevicePlace, Place};
use crate::memory::access::{self, Access};
use crate::tensor::HostIds;
use crate::{Error, Result};

/// When the kernel and the CPU finished, if the call was timed and they had rows.
pub(super) struct Ends {
    pub kernel: Option<Timestamp>,
    pub cpu: Option<Timestamp>,
}

/// The rows of one part's output that the CPU makes, and what it sends for them.
struct Share {
    /// The part's number.
    part: usize,
    rows: Range<usize>,
    cargo: Cargo,
}

/// The CPU's side of a call, with all the memory that it needs.
struct CpuSide<'a> {
    shares: Vec<Share>,
    pieces: Vec<Vec<Segment>>,
    branch: Branch<'a>,
    /// For pieces that a kernel has to finish.
    landing: Option<DeviceMemory>,
}

impl Planned<'_> {
    pub(super) fn can_be_split(&self) -> bool {
        self.part.rows.row_bytes.max(self.part.table.stored.layout().row_bytes()) <= WIDEST_ROW
    }

    fn cargo(&self) -> Cargo {
        let row_bytes = self.part.table.stored.layout().row_bytes();
        match (self.part.work, self.mapped_table().cache_allotment()) {
            (Work::Pool(..), _) | (Work::Gather(None), None) => {
                Cargo::Finished { row_bytes: self.part.rows.row_bytes }
            }
            (_, None) => Cargo::Stored { row_bytes, miss_rate: 1.0 },
            (_, Some(_)) => {
                Cargo::Stored { row_bytes, miss_rate: self.states[0].cpu_reads().miss_rate() }
            }
        }
    }
}

impl Submission<'_> {
    /// Queues a read. Each of `cuts` has a part's number, and how many rows of its output are left to
    /// the kernel. If there is no memory for the CPU's side, the kernel takes them all.
    pub(super) fn launch_split(
        &self,
        parts: &[Planned<'_>],
        cuts: &[(usize, usize)],
        is_timed: bool,
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<Ends> {
        let whole: SmallVec<[_; 1]> = parts.iter().collect();
        let mut cpu = match self.cpu_side(&whole, cuts, queue) {
            Err(Error::OutOfMemory { .. }) => None,
            cpu => cpu?,
        };
        let mut heads: SmallVec<[Part<'_>; 1]> =
            parts.iter().map(|whole| whole.part.clone()).collect();
        for share in cpu.iter().flat_map(|cpu| &cpu.shares) {
            heads[share.part] = parts[share.part].part.first_rows(share.rows.start);
        }
        // The kernels that finish pieces run beside the main one, and the budget is for both.
        let kernels = if cpu.as_ref().is_some_and(|cpu| cpu.landing.is_some()) { 2 } else { 1 };
        let heads = parts.iter().zip(&heads).filter(|(_, head)| !head.is_empty());
        let heads: SmallVec<[_; 1]> =
            heads.map(|(whole, head)| whole.cut_to(head, kernels)).collect();
        let heads: SmallVec<[_; 1]> = heads.iter().collect();

        let caller_fills = cpu.as_ref().is_some_and(|cpu| !cpu.branch.fills_in_stream());
        let last_needed = heads.iter().map(|head| head.part.ids.end).max().unwrap_or(0);
        let uploaded_ids = if caller_fills { last_needed } else { self.ids.view.len() };
        let arguments = self.arguments_on_device(&whole, uploaded_ids, queue)?;
        let prepared = self.prepare_launch(&heads, &arguments, queue)?;
        let memories = arguments.memories_with(outputs)?;

        let tables = distinct(whole.iter().map(|planned| planned.mapped_table()));
        let spans: SmallVec<[_; 3]> =
            tables.iter().map(|table| (table.host().span(), Access::Read)).collect();
        let guard = match caller_fills {
            true => access::for_host(&spans),
            false => order_after_conflicts(queue, &tables, Access::Read),
        }?;
        let mut ends = Ends { kernel: None, cpu: None };
        // After an error the branch is dropped in here, and so has finished before the guard goes.
        let both_movers = || {
            let mut cpu = cpu.take();
            cpu.iter_mut().try_for_each(|cpu| cpu.branch.fork())?;
            if !heads.is_empty() {
                // SAFETY: the guard is held, and conflicting work has run or the stream waits for
                // it. The parts only read, and the ids that were uploaded cover every head's.
                unsafe { self.queue_kernels(&heads, &arguments, &prepared, queue, outputs) }?;
            }
            ends.kernel = is_timed.then(|| queue.timestamp()).flatten();
            let Some(mut cpu) = cpu else { return Ok(()) };
            // SAFETY: the guard is held until the fence below is among the tables' pending work, and
            // that fence keeps `memories` from reuse. The branch waits for conflicting work.
            unsafe { self.send_shares(&mut cpu, parts, &arguments, queue, outputs) }?;
            ends.cpu = is_timed.then(|| cpu.branch.copies().timestamp()).flatten();
            cpu.branch.join()
        };
        let fence = queue.fenced(&memories, both_movers)?;
        tables.iter().for_each(|table| table.pending().add(&fence, Access::Read));
        drop(guard);
        self.check_if_asked(&whole, &fence, queue).map(|()| ends)
    }

    /// `None` if the cuts leave the CPU nothing.
    fn cpu_side<'a>(
        &self,
        parts: &[&Planned<'_>],
        cuts: &[(usize, usize)],
        queue: &Queue<'a>,
    ) -> Result<Option<CpuSide<'a>>> {
        let shares = cuts.iter().map(|&(at, kept)| (at, kept..parts[at].part.rows.count));
        let shares = shares.filter(|(_, rows)| !rows.is_empty());
        let shares: Vec<_> =
            shares.map(|(part, rows)| Share { part, rows, cargo: parts[part].cargo() }).collect();
        if shares.is_empty() {
            return Ok(None);
        }
        let downloads: Vec<_> = self.arrays_read().map(|array| array.extent).collect();
        let branch = Branch::new(queue, (!self.caller_can_read(parts)).then_some(&downloads))?;
        let pieces = pieces::cut(&shares, branch.most_piece_bytes());
        let segments = pieces.iter().flatten();
        let stored =
            segments.filter(|segment| matches!(shares[segment.share].cargo, Cargo::Stored { .. }));
        let landing = match stored.map(|segment| segment.end).max() {
            // A kernel reads whole aligned words.
            Some(bytes) => Some(DeviceMemory::take(&branch.copies(), bytes.next_multiple_of(16))?),
            None => None,
        };
        Ok(Some(CpuSide { shares, pieces, branch, landing }))
    }

    /// # Safety
    /// The branch has forked after all work that conflicts. Nothing may write the tables, or reuse the
    /// arguments and the outputs, until it has been joined and the caller's stream has got that far.
    unsafe fn send_shares(
        &self,
        CpuSide { shares, pieces, branch, landing }: &mut CpuSide<'_>,
        parts: &[Planned<'_>],
        arguments: &KernelArguments<'_>,
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<()> {
        let in_stream = branch.fills_in_stream();
        let mut on_host = |array: &ArrayRef<'_>, on_device: &KernelArray<'_>| match array.view.place
        {
            Place::Host(start) if !in_stream => Ok(start),
            // SAFETY: the array is that long on the device, and the caller keeps it so.
            _ => unsafe { branch.download(on_device.address(), array.view.extent) },
        };
        let ids_start = on_host(self.ids, &arguments.ids)?;
        let inputs = self.inputs.zip(&arguments.inputs);
        let input_starts = inputs.try_map(|&(array, on_device)| on_host(array, on_device))?;

        let mut senders = Vec::with_capacity(shares.len());
        for &Share { part: at, cargo, .. } in &*shares {
            let (planned @ Planned { part, states, .. }, view) = (&parts[at], &self.ids.view);
            let (table, start) = (
                planned.mapped_table(),
                ids_start.wrapping_add(part.ids.start * view.dtype.size()),
            );
            // SAFETY: the part's ids lie within the ids. They are borrowed for this call, in which the
            // caller's fills run, or downloaded for the branch's.
            let ids = unsafe {
                HostIds::new(
                    start,
                    part.ids.len(),
                    view.dtype,
                    part.table.len(),
                    self.options.bounds,
                )
            };
            let inputs = part.inputs_at(&self.inputs, input_starts, <*mut u8>::wrapping_add);
            let cpu_part = CpuPart {
                work: part.work,
                cargo,
                table: table.host().into(),
                watch: table.host().buffer().watch().map(NonNull::from),
                operands: HostOperands { ids, inputs },
                cache_index: table.cache_index(),
                feature: part.feature.cloned(),
                reads: Arc::clone(states[0].cpu_reads()),
                late_errors: in_stream.then(|| table.late_errors(queue)),
            };
            let out = part.rows.on_device(outputs)?.expect("a read has an output").rows;
            senders.push(Sender { planned, cpu_part: Arc::new(cpu_part), out });
        }
        // SAFETY: this function's own conditions, and the pieces were cut for these shares and this memory.
        pieces
            .drain(..)
            .try_for_each(|piece| unsafe { send::send(piece, &senders, branch, landing.as_ref()) })
    }
}
