//! Pooling bags of rows. One thread adds up a bag, in the order of its ids, so the result does not
//! depend on the number of threads.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::HostRows;
use super::ahead::PADDING;
use super::arithmetic::Arithmetic;
use super::line::LINE;
use super::pool_block::{Block, LEFT_OUT, OpenBag, ZERO_ROW};
use crate::Result;
use crate::backend::bags::HostBags;
use crate::os::{stop, threads};
use crate::tensor::{Conversion, HostIds, NO_ROW};

/// A block's addresses are kept on the stack.
const BLOCK_IDS: usize = 1024;
/// Less than this is read before another thread has joined in.
const LEAST_SHARE_BYTES: usize = 32 << 10;
/// Enough to hide the start of a share, when nothing has been prefetched yet.
const MOST_SHARE_BYTES: usize = 512 << 10;
/// So that threads that join at different times finish together.
const LEAST_SHARES: usize = 16;

/// Pools bags whose rows arrive in one or more runs, as those of a table on disk do.
pub(crate) struct Pooler<'a> {
    job: Job<'a>,
    /// A bag may go on in the next run.
    open: OpenBag,
}

struct Job<'a> {
    bags: &'a HostBags<'a>,
    conversion: Conversion,
    arithmetic: Arithmetic,
    out: HostRows,
}

/// Some of the bags' ids, from position `first` on, as ids into `table`.
struct Run<'a> {
    table: HostRows,
    ids: &'a HostIds<'a>,
    first: usize,
}

impl<'a> Pooler<'a> {
    /// # Safety
    /// `out` must have a row of `conversion.to` for each bag, which nothing else touches while this
    /// lives. A row must have at least one element.
    pub(crate) unsafe fn new(
        bags: &'a HostBags<'a>,
        conversion: Conversion,
        out: HostRows,
    ) -> Result<Self> {
        let arithmetic = Arithmetic::new(conversion.from, conversion.elements);
        let job = Job { bags, conversion, arithmetic, out };
        Ok(Self { open: OpenBag::new(0, arithmetic)?, job })
    }

    /// Takes the next `ids` of the bags, which start at position `first`. An id that names no row
    /// reads as zeros, so the caller checks them beforehand.
    ///
    /// # Safety
    /// `table` must have as many rows as `ids` was told, stored as `conversion.from`, and nothing
    /// may write them meanwhile.
    pub(crate) unsafe fn add_run(
        &mut self,
        table: HostRows,
        ids: &HostIds<'_>,
        first: usize,
    ) -> Result<()> {
        let Self { job, open } = self;
        let (run, offsets) = (Run { table, ids, first }, &job.bags.offsets);
        let end = offsets.ids().min(first + ids.len());
        if first > end {
            return Ok(());
        }
        let ended = offsets.ended_by(end);
        // SAFETY: the caller answers for the table, and `new`'s for the output. The bags go to
        // `open` and to the shares without overlap, so each output row has one writer.
        unsafe {
            if open.number < ended && offsets.start(open.number) < first {
                let bag = offsets.positions(open.number);
                job.add(open, &run, first..bag.end, open.number + 1)?;
            }
            let whole = open.number..ended;
            let (bytes, shares) = job.divide(&whole);
            let add_share = |share| {
                let bags = offsets.share(&whole, share, shares);
                let positions = offsets.start(bags.start)..offsets.start(bags.end);
                job.add(&mut OpenBag::new(bags.start, job.arithmetic)?, &run, positions, bags.end)
            };
            threads::for_bytes(bytes, |threads| {
                threads::try_for_each_on(shares, threads, add_share)
            })?;
            open.number = ended;
            job.add(open, &run, offsets.start(ended).max(first)..end, ended)
        }
    }

    /// Ends the work. Bags are left for this to fill only if there were no ids, and so no run.
    pub(crate) fn finish(self) {
        for bag in self.open.number..self.job.bags.offsets.bags() {
            // SAFETY: `new` was promised an output row for each bag.
            unsafe { self.job.out.row(bag).write_bytes(0, self.job.out.row_bytes) };
        }
    }
}

impl Job<'_> {
    /// The bytes that `bags` read and write, and the number of shares to cut them into.
    fn divide(&self, bags: &Range<usize>) -> (usize, usize) {
        let ids = self.bags.offsets.start(bags.end) - self.bags.offsets.start(bags.start);
        let row_cost = (self.conversion.elements * self.conversion.from.size()).max(LINE);
        let bytes = (ids + bags.len()).saturating_mul(row_cost);
        let share_bytes = (bytes / LEAST_SHARES).clamp(LEAST_SHARE_BYTES, MOST_SHARE_BYTES);
        (bytes, (bytes / share_bytes).max(1).min(bags.len()))
    }

    /// Adds the rows at `positions` to `open` and to the bags after it, and writes out those before
    /// bag number `until`, all of which end within `positions`.
    ///
    /// # Safety
    /// As for [`Pooler::add_run`], and no other thread may have those bags.
    unsafe fn add(
        &self,
        open: &mut OpenBag,
        run: &Run<'_>,
        mut positions: Range<usize>,
        until: usize,
    ) -> Result<()> {
        let mut rows = [MaybeUninit::uninit(); BLOCK_IDS];
        let mut sources = [LEFT_OUT; BLOCK_IDS + PADDING];
        loop {
            stop::check()?;
            let (first, count) = (positions.start, positions.len().min(BLOCK_IDS));
            // A share of empty bags may lie before the run.
            let in_run = first.saturating_sub(run.first);
            let (found, _) = run.ids.resolve_leniently(in_run, &mut rows[..count]);
            for (source, &row) in sources.iter_mut().zip(&*found) {
                *source = match row {
                    NO_ROW => ZERO_ROW,
                    row => run.table.row(row as usize),
                };
            }
            if let Some(padding_row) = self.bags.padding_row {
                let (named, _) = self.bags.ids.resolve_leniently(first, &mut rows[..count]);
                for (source, &row) in sources.iter_mut().zip(&*named) {
                    *source = if row == padding_row { LEFT_OUT } else { *source };
                }
            }
            let (&Self { bags, conversion, out, .. }, sources) =
                (self, &sources[..count + PADDING]);
            // SAFETY: each source is a marker or a row of the table, and the bags are this thread's.
            unsafe {
                self.arithmetic.run(Block { bags, conversion, out, open, sources, first, until })
            };
            positions.start += count;
            if positions.is_empty() {
                return Ok(());
            }
        }
    }
}
