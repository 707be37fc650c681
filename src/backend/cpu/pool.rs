//! Pooling bags of rows. One thread adds up a bag, in the order of its ids, so the result does not
//! depend on the number of threads.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::HostRows;
use super::ahead::{LEAST_SHARE_BYTES, MOST_BLOCK_IDS, for_each_block};
use super::arithmetic::Arithmetic;
use super::line::LINE;
use super::pool_block::{Block, LEFT_OUT, OpenBag};
use crate::Result;
use crate::backend::bags::HostBags;
use crate::os::threads::{self, Shares};
use crate::tensor::{Conversion, HostIds};

/// Pools bags whose rows arrive in one or more runs, as those of a table on disk do.
pub(crate) struct Pooler<'a> {
    adder: BagAdder<'a>,
    /// A bag may go on in the next run.
    open: OpenBag,
}

struct BagAdder<'a> {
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
    ) -> Self {
        let arithmetic = Arithmetic::new(conversion.from, conversion.elements);
        Self { open: OpenBag::new(0), adder: BagAdder { bags, conversion, arithmetic, out } }
    }

    /// Takes the next `ids` of the bags, which start at position `first`.
    ///
    /// An error names the lowest bad position, and leaves the output partly written.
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
        let Self { adder, open } = self;
        let (run, offsets) = (Run { table, ids, first }, &adder.bags.offsets);
        let end = first + ids.len();
        let ended = offsets.ended_by(end);
        // SAFETY: the caller answers for the table, and `new`'s for the output. The bags go to
        // `open` and to the shares without overlap, so each output row has one writer.
        unsafe {
            if open.place.bag < ended && offsets.start(open.place.bag) < first {
                let bag = open.place.bag;
                adder.add(open, &run, first..offsets.start(bag + 1), bag + 1)?;
            }
            adder.add_whole_bags(&run, open.place.bag..ended)?;
            open.place.bag = ended;
            match offsets.start(ended).max(first)..end {
                rest if rest.is_empty() => Ok(()),
                rest => adder.add(open, &run, rest, ended),
            }
        }
    }
}

impl BagAdder<'_> {
    /// # Safety
    /// As for [`Pooler::add_run`], and the ids of `bags` must lie within the run.
    unsafe fn add_whole_bags(&self, run: &Run<'_>, bags: Range<usize>) -> Result<()> {
        let (offsets, row_cost) = (&self.bags.offsets, run.table.row_bytes.max(LINE));
        let rows = offsets.rows_moved(&bags);
        threads::for_bytes(rows.saturating_mul(row_cost), |threads| {
            let shares = Shares::new(rows, LEAST_SHARE_BYTES / row_cost, threads);
            threads::try_for_each_on(shares.count(), threads, |share| {
                let bags = offsets.share(&bags, shares.get(share));
                if bags.is_empty() {
                    return Ok(());
                }
                let positions = offsets.start(bags.start)..offsets.start(bags.end);
                // SAFETY: the caller meets the conditions of `add_run`, and no two shares have
                // the same bag.
                unsafe { self.add(&mut OpenBag::new(bags.start), run, positions, bags.end) }
            })
        })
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
        positions: Range<usize>,
        until: usize,
    ) -> Result<()> {
        let &Self { bags, conversion, out, arithmetic } = self;
        let (table, in_run) = (run.table, positions.start - run.first..positions.end - run.first);
        for_each_block(run.ids, in_run, table.row_bytes, |block, rows| {
            let first = run.first + block.start;
            if let Some(padding_row) = bags.padding_row {
                // A run's own ids may be into a window of the table.
                let mut named = [MaybeUninit::uninit(); MOST_BLOCK_IDS];
                let (named, _) = bags.ids.resolve_leniently(first, &mut named[..block.len()]);
                for (row, &named) in rows.iter_mut().zip(&*named) {
                    *row = if named == padding_row { LEFT_OUT } else { *row };
                }
            }
            let is_cold = first == positions.start;
            // SAFETY: each row is the table's or a marker, and the bags are this thread's.
            unsafe {
                Block { bags, conversion, table, out, rows, first, until, is_cold }
                    .add(open, arithmetic)
            }
        })
    }
}
