//! Gathers and pooling on the CPU.

use std::ops::Range;

use smallvec::SmallVec;

use super::batches::batches;
use super::host_arguments::HostArguments;
use super::{NewArrays, Output, Part, RowSlice, Submission};
use crate::backend::cpu::HostRows;
use crate::backend::cpu_form::{self, HostOperands, RunReader};
use crate::backend::{Array, Place};
use crate::os::threads;
use crate::tensor::{HostIds, Shape};
use crate::{Error, Result};

/// A part this large keeps every thread busy, and its own loops know how best to write so much.
const LARGE_PART_BYTES: usize = 16 << 20;
/// Enough to hide the start of a piece, when nothing has been prefetched yet.
const MOST_PIECE_BYTES: usize = 512 << 10;
const LEAST_PIECE_BYTES: usize = 32 << 10;
/// So that the threads' shares can be about equal.
const PIECES_PER_THREAD: usize = 4;

/// A part, ready for any thread to run.
struct Read<'a> {
    part: &'a Part<'a>,
    operands: HostOperands<'a>,
    out: HostRows,
    /// About how many bytes it fetches.
    cost: usize,
}

/// Some of a read's output rows.
struct Piece<'a> {
    read: &'a Read<'a>,
    rows: Range<usize>,
    cost: usize,
}

impl RowSlice {
    #[inline]
    fn on_host(&self, outputs: &[*mut u8]) -> HostRows {
        let start = outputs[self.output].wrapping_add(self.offset);
        HostRows { start, row_bytes: self.row_bytes, row_stride: self.row_stride }
    }
}

impl Submission<'_> {
    #[inline]
    pub(super) fn read_on_cpu(&self) -> Result<NewArrays> {
        let is_on_a_device = self.parts.iter().any(|part| part.table.is_on_a_device());
        // Looking for a device's bad id takes a lock that a launch may hold.
        if is_on_a_device && self.options.never_waits {
            return Err(Error::WouldWait);
        }
        let arguments = self.arguments_on_host()?;
        let (mut new, mut starts) = (NewArrays::new(), SmallVec::<[_; 1]>::new());
        for output in self.outputs {
            starts.push(match output {
                Output::New { shape, dtype } => {
                    new.push(Array::on_host(Shape::from_slice(shape), *dtype)?);
                    new[new.len() - 1].as_ptr()
                }
                Output::Given(view) => {
                    let Place::Host(start) = view.place else { unreachable!("it would be staged") };
                    start
                }
            });
        }
        // A bad id must leave the caller's memory as it was.
        if new.is_empty() {
            for part in self.parts {
                let checked = self.host_operands(part, &arguments).check(&part.work);
                checked.map_err(|error| part.name_in(error))?;
            }
        }
        // SAFETY: the outputs are new or borrowed mutably, have passed `check_outputs_are_apart`,
        // and hold each part's rows as `Submission` says.
        unsafe {
            match self.parts {
                [part] => self.read_part(part, &arguments, part.rows.on_host(&starts)),
                _ => self.read_parts(&arguments, &starts),
            }
        }?;
        // Raise a device's pending bad id: it cancelled a write, which these rows would then lack.
        if is_on_a_device {
            self.parts.iter().try_for_each(|part| part.table.raise_unseen())?;
        }
        Ok(new)
    }

    /// Runs one part under guards of its own, on as many threads as it is worth.
    ///
    /// # Safety
    /// `out` must have the part's rows, lie outside the tables, and be touched by nothing else.
    #[inline]
    pub(super) unsafe fn read_part(
        &self,
        part: &Part<'_>,
        arguments: &HostArguments<'_>,
        out: HostRows,
    ) -> Result<()> {
        let for_each_run = |ids: &HostIds<'_>, reader: &mut RunReader<'_>| {
            part.table.stored.for_each_run(ids, |rows, ids, first| {
                self.while_reading([rows.span()], || reader(rows.into(), ids, first))
            })
        };
        let operands = self.host_operands(part, arguments);
        // SAFETY: each run is guarded while it is read, and the sizes are checked as `Submission` says.
        unsafe { cpu_form::read(&part.work, &operands, for_each_run, out) }
            .map_err(|error| part.name_in(error))
    }

    /// Runs the parts whose tables are in memory under one guard, and then the others in turn.
    ///
    /// # Safety
    /// As for [`read_part`](Self::read_part), for each part's rows in `outputs`.
    #[inline(never)]
    unsafe fn read_parts(&self, arguments: &HostArguments<'_>, outputs: &[*mut u8]) -> Result<()> {
        let count = self.parts.len();
        let (mut reads, mut spans) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let mut elsewhere = Vec::new();
        for part in self.parts {
            let Some(table) = part.table.stored.in_memory() else {
                elsewhere.push(part);
                continue;
            };
            let operands = self.host_operands(part, arguments);
            let cost = operands.cost(&part.work, table.layout().row_bytes());
            reads.push(Read { part, operands, out: part.rows.on_host(outputs), cost });
            spans.push(table.span());
        }
        // SAFETY: the tables are guarded, and the caller answers for the outputs.
        self.while_reading(spans, || unsafe {
            run_as_one_job(reads.iter().filter(|read| read.cost < LARGE_PART_BYTES))?;
            for read in reads.iter().filter(|read| read.cost >= LARGE_PART_BYTES) {
                read.run(0..read.part.rows.count)?;
            }
            Ok(())
        })?;
        // SAFETY: the caller answers for the outputs.
        let read = |part| unsafe { self.read_part(part, arguments, part.rows.on_host(outputs)) };
        elsewhere.into_iter().try_for_each(read)
    }
}

/// Cuts the reads into tasks for the threads. Of several errors it returns the first task's.
///
/// # Safety
/// As for [`Read::run`], for all of their rows.
unsafe fn run_as_one_job<'a>(mut reads: impl Iterator<Item = &'a Read<'a>> + Clone) -> Result<()> {
    let bytes: usize = reads.clone().map(|read| read.cost).sum();
    threads::for_bytes(bytes, |worthwhile| {
        if worthwhile == 1 {
            // SAFETY: this function's own conditions.
            let run = |read: &Read<'_>| unsafe { read.run(0..read.part.rows.count) };
            return threads::alone(|| reads.try_for_each(run));
        }
        let threads = worthwhile.min(threads::count());
        let piece_bytes =
            (bytes / (threads * PIECES_PER_THREAD)).clamp(LEAST_PIECE_BYTES, MOST_PIECE_BYTES);
        let pieces: Vec<_> = reads.flat_map(|read| read.pieces(piece_bytes)).collect();
        let batches = batches(pieces.iter().map(|piece| piece.cost), threads);
        threads::try_for_each_on(batches.len(), threads, |batch| {
            // SAFETY: the caller answers for the memory, and no two pieces have the same rows.
            let run = |piece: &Piece<'_>| unsafe { piece.read.run(piece.rows.clone()) };
            threads::alone(|| pieces[batches[batch].clone()].iter().try_for_each(run))
        })
    })
}

impl Read<'_> {
    /// Pieces that cost at most about `bytes` each.
    fn pieces(&self, bytes: usize) -> impl Iterator<Item = Piece<'_>> {
        let (count, pieces) = (self.part.rows.count, self.cost.div_ceil(bytes).max(1));
        let (each, cost) = (count.div_ceil(pieces).max(1), self.cost / pieces);
        let piece = move |first| Piece { read: self, rows: first..count.min(first + each), cost };
        (0..count).step_by(each).map(piece)
    }

    /// Fills these of the part's output rows.
    ///
    /// # Safety
    /// The table must be guarded, and nothing else may touch those rows.
    unsafe fn run(&self, rows: Range<usize>) -> Result<()> {
        let Self { part, operands, out, .. } = self;
        let start = out.start.wrapping_add(rows.start * out.row_stride);
        let (work, operands) = operands.for_rows(&part.work, rows);
        let for_each_run = |ids: &HostIds<'_>, reader: &mut RunReader<'_>| {
            part.table.stored.for_each_run(ids, |rows, ids, first| reader(rows.into(), ids, first))
        };
        // SAFETY: this function's own conditions, and the sizes are checked as `Submission` says.
        unsafe { cpu_form::read(&work, &operands, for_each_run, HostRows { start, ..*out }) }
            .map_err(|error| part.name_in(error))
    }
}
