//! The CPU's side of a split read: filling one segment of pinned memory.
//!
//! This may run as a host function, so it touches nothing but memory. A bad id or offset then gives
//! zeros, as it does in a kernel, and its error is kept for a later call to raise.

use std::io;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::pieces::{Cargo, Segment};
use crate::backend::cpu::HostRows;
use crate::backend::cpu_form::{self, HostOperands, RunReader};
use crate::backend::runtime::{LateErrors, Piece};
use crate::backend::work::Work;
use crate::memory::{Watch, fallible};
use crate::os::threads;
use crate::table::hot_rows::{self, Index};
use crate::table::stats::CpuReads;
use crate::tensor::{Bounds, DType, HostIds, NO_ROW};
use crate::{Error, Result};

/// Ids are looked up in the cache's index this many at a time.
const BLOCK_IDS: usize = 2048;

/// A part, with all its arrays where the CPU reads them.
pub(super) struct CpuPart {
    pub work: Work,
    pub cargo: Cargo,
    pub table: HostRows,
    /// For a mapped file. It is not owned, since this may be dropped long after the table.
    pub watch: Option<NonNull<Watch>>,
    /// They last only for as long as [`fill`](Self::fill) may be called.
    pub operands: HostOperands<'static>,
    pub cache_index: Option<Arc<Index>>,
    pub feature: Option<Arc<str>>,
    pub reads: Arc<CpuReads>,
    /// For a host function, which has no caller to return an error to.
    pub late_errors: Option<LateErrors>,
}

// SAFETY: its addresses are only read, and only by `fill`, whose caller answers for them.
unsafe impl Send for CpuPart {}
// SAFETY: as above.
unsafe impl Sync for CpuPart {}

impl CpuPart {
    /// Fills a segment of the piece at `piece`, and returns how many rows it put there. With
    /// [`late_errors`](Self::late_errors) it neither fails nor unwinds.
    ///
    /// # Safety
    /// The part's arrays must be readable, and nothing may write or drop its table. `piece` must be aligned,
    /// and have room for the segment, which nothing else touches.
    pub(super) unsafe fn fill(&self, segment: &Segment, piece: *mut u8) -> Result<usize> {
        // SAFETY: the same conditions.
        let try_fill = || unsafe { self.try_fill(segment, piece) };
        let fill = || {
            // SAFETY: the watch lives as long as the table.
            let watch = self.watch.map(|watch| unsafe { watch.as_ref() });
            let outcome = watch.map_or_else(try_fill, |watch| watch.while_intact(try_fill));
            outcome.map_err(|error| error.in_feature(self.feature.as_ref()))
        };
        let Some(late_errors) = &self.late_errors else { return fill() };
        let panicked = |_| Err(Error::io("gather for a stream", io::Error::other("it panicked")));
        let outcome = panic::catch_unwind(AssertUnwindSafe(fill)).unwrap_or_else(panicked);
        Ok(outcome.map_err(|error| late_errors.report(error)).unwrap_or(segment.room))
    }

    /// After an error for a bad id or offset, the segment is filled all the same.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    unsafe fn try_fill(&self, segment: &Segment, piece: *mut u8) -> Result<usize> {
        let (Cargo::Finished { row_bytes } | Cargo::Stored { row_bytes, .. }) = self.cargo;
        let start = piece.wrapping_add(segment.rows_offset);
        let out = HostRows { start, row_bytes, row_stride: row_bytes };
        let (work, operands) = self.operands.for_rows(&self.work, segment.rows.clone());
        if let Cargo::Stored { .. } = self.cargo {
            // SAFETY: such a segment starts with an aligned id for each of its rows, and then has `room`.
            return unsafe {
                let kernel_ids = piece.add(segment.offset).cast();
                let kernel_ids = std::slice::from_raw_parts_mut(kernel_ids, segment.rows.len());
                self.bring_misses(&operands.ids, kernel_ids, segment.room, out)
            };
        }
        self.reads.count(operands.id_count(&work), segment.room * row_bytes);
        // SAFETY: the same conditions, and `out` has the rows that `work` makes.
        let outcome = unsafe { self.read(&work, &operands, out) };
        if let Err(Error::IdOutOfRange { .. } | Error::BadOffset { .. }) = outcome {
            let count = operands.ids.len();
            let mut rows = fallible::with_capacity::<u64>(count)?;
            let (rows, _) =
                operands.ids.resolve_leniently(0, &mut rows.spare_capacity_mut()[..count]);
            // SAFETY: as above.
            unsafe {
                self.read_around_bad_offsets(
                    &work,
                    &HostOperands { ids: self.as_ids(rows), ..operands },
                    out,
                )
            }?;
        }
        outcome.map(|()| segment.room)
    }

    /// `rows` are 64-bit integers: rows of the table, or [`NO_ROW`].
    fn as_ids<'a, T>(&self, rows: &'a [T]) -> HostIds<'a> {
        const { assert!(size_of::<T>() == size_of::<u64>()) };
        let table_rows = self.operands.ids.table_rows();
        // SAFETY: the slice is that many integers, and outlives the result.
        unsafe {
            HostIds::new(rows.as_ptr().cast(), rows.len(), DType::U64, table_rows, Bounds::Zero)
        }
    }

    /// Pools, or gathers rows as they are stored.
    ///
    /// # Safety
    /// Nothing may write the table, and `out` must have the rows that `work` makes.
    unsafe fn read(&self, work: &Work, operands: &HostOperands<'_>, out: HostRows) -> Result<()> {
        let whole_table =
            |ids: &HostIds<'_>, reader: &mut RunReader<'_>| reader(self.table, ids, 0);
        // SAFETY: the same conditions.
        unsafe {
            match work {
                Work::Pool(..) => cpu_form::read(work, operands, whole_table, out),
                _ => self.gather(&operands.ids, out),
            }
        }
    }

    /// # Safety
    /// Nothing may write the table, and `out` must have a stored row for each id, without gaps.
    unsafe fn gather(&self, ids: &HostIds<'_>, out: HostRows) -> Result<()> {
        let all = Piece { rows: 0..ids.len(), columns: 0..out.row_bytes };
        // SAFETY: the same conditions.
        unsafe { cpu_form::gather_piece(self.table, None, ids, all, out.start) }
    }

    /// Like [`read`](Self::read), but a bag with a bad offset gives zeros. Halving finds those.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_around_bad_offsets(
        &self,
        work: &Work,
        operands: &HostOperands<'_>,
        out: HostRows,
    ) -> Result<()> {
        // SAFETY: the same conditions. Each half gets its own rows of `out`.
        unsafe {
            match (self.read(work, operands, out), work.bags().map_or(0, |bags| bags.count)) {
                (Err(Error::BadOffset { .. }), 1) => {
                    out.start.write_bytes(0, out.row_bytes);
                    Ok(())
                }
                (Err(Error::BadOffset { .. }), bags) => {
                    [0..bags / 2, bags / 2..bags].into_iter().try_for_each(|half| {
                        let start = out.start.add(half.start * out.row_stride);
                        let (work, operands) = operands.for_rows(work, half);
                        self.read_around_bad_offsets(&work, &operands, HostRows { start, ..out })
                    })
                }
                (outcome, _) => outcome,
            }
        }
    }

    /// Gathers into `out` up to `room` of the rows that `ids` name and the cache lacks, and returns how
    /// many. In `kernel_ids` those get numbers past the table's end, and the other ids their rows.
    ///
    /// # Safety
    /// Nothing may write the table, and `out` must have `room` stored rows, without gaps.
    unsafe fn bring_misses(
        &self,
        ids: &HostIds<'_>,
        kernel_ids: &mut [MaybeUninit<u64>],
        room: usize,
        out: HostRows,
    ) -> Result<usize> {
        let brought = fallible::collect((0..room).map(|_| AtomicU64::new(NO_ROW)))?;
        let (misses, all_named) = (AtomicUsize::new(0), AtomicBool::new(true));
        let index = self.cache_index.as_deref();
        let is_cached =
            |row: u64| index.is_some_and(|index| hot_rows::is_cached(index, row as usize));
        threads::for_each_chunk(kernel_ids, BLOCK_IDS, |block, kernel_ids| {
            let (rows, named) = ids.resolve_leniently(block * BLOCK_IDS, kernel_ids);
            all_named.fetch_and(named, Relaxed);
            // No branch depends on the index, so many reads of it are in flight at once.
            let (mut missed, mut count) = ([0; BLOCK_IDS], 0);
            for (position, &row) in rows.iter().enumerate() {
                missed[count] = position;
                count += usize::from(row != NO_ROW && !is_cached(row));
            }
            for (place, &position) in (misses.fetch_add(count, Relaxed)..room).zip(&missed[..count])
            {
                brought[place].store(rows[position], Relaxed);
                rows[position] = (ids.table_rows() + place) as u64;
            }
        });
        let misses = misses.into_inner();
        if index.is_some() {
            self.reads.set_miss_rate(misses as f64 / ids.len() as f64);
        }
        let brought = &brought[..misses.min(room)];
        self.reads.count_brought(brought.len());
        // SAFETY: the same conditions, and there are at most `room` ids.
        unsafe { self.gather(&self.as_ids(brought), out) }?;
        if !all_named.into_inner() {
            ids.check()?;
        }
        Ok(brought.len())
    }
}
