//! Pooling a block of ids that have been resolved, for any mode and type. The usual ones go on to
//! [`pool_tiles`](super::pool_tiles), which gives the same bits faster.

use std::ops::Range;

use super::ahead::{PADDING, rows_ahead};
use super::arithmetic::{Arithmetic, Real, RowLoop};
use super::lanes::{Lanes, update};
use super::line::{LINE, Prefetcher};
use super::{HostRows, pool_tiles};
use crate::Result;
use crate::backend::bags::{HostBags, Pooling};
use crate::memory::Pooled;
use crate::tensor::{Conversion, NO_ROW};

/// Stands for the padding row, as [`NO_ROW`] stands for a row of zeros. Real rows are below both.
pub(super) const LEFT_OUT: u64 = NO_ROW - 1;

/// How far ahead to prefetch the output, where the hardware cannot foresee it.
pub(super) const BAGS_AHEAD: usize = 12;

/// How far the adding has got.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub bag: usize,
    /// How many rows that bag has so far.
    pub members: usize,
}

/// The bag that is being added up.
pub(super) struct OpenBag {
    pub place: Place,
    /// The sums, where they fit. With no members, they mean nothing.
    narrow_sums: Lines,
    wide_sums: Option<Pooled>,
}

/// Allocating costs as much as pooling a dozen rows.
#[repr(align(64))]
struct Lines([u8; 8 * LINE]);

impl OpenBag {
    #[inline]
    pub(super) fn new(bag: usize) -> Self {
        Self {
            place: Place { bag, members: 0 },
            narrow_sums: Lines([0; 8 * LINE]),
            wide_sums: None,
        }
    }

    fn sums(&mut self, arithmetic: Arithmetic) -> Result<&mut [u8]> {
        let bytes = arithmetic.buffer_bytes();
        if bytes <= size_of::<Lines>() {
            return Ok(&mut self.narrow_sums.0);
        }
        let sums = self.wide_sums.take().map_or_else(|| Pooled::take(bytes), Ok)?;
        Ok(self.wide_sums.insert(sums).bytes_mut())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub bags: &'a HostBags<'a>,
    pub conversion: Conversion,
    pub table: HostRows,
    pub out: HostRows,
    /// Those of the positions from `first` on, and then [`PADDING`].
    pub rows: &'a [u64],
    pub first: usize,
    /// The bags before this one are written out as they end.
    pub until: usize,
    /// Whether this is the first block, so that no earlier one has prefetched its rows.
    pub is_cold: bool,
}

impl Block<'_> {
    /// Adds the rows to the open bag and to those after it.
    ///
    /// # Safety
    /// Each row must be a readable one of the table, [`LEFT_OUT`] or [`NO_ROW`]. The output rows of
    /// the bags before `until` must be writable.
    pub(super) unsafe fn add(self, open: &mut OpenBag, arithmetic: Arithmetic) -> Result<()> {
        let mut place = open.place;
        let (block, sums) = (&self, open.sums(arithmetic)?);
        // SAFETY: both loops need only what this function requires of its caller.
        unsafe {
            if !pool_tiles::try_add(block, &mut place, sums, arithmetic) {
                arithmetic.run(InMemory { block, place: &mut place, sums });
            }
        }
        open.place = place;
        Ok(())
    }

    /// The rows to prefetch before starting, given that the loop prefetches `lead` rows ahead.
    #[inline(always)]
    pub(super) fn rows_not_asked_for(&self, lead: usize) -> &[u64] {
        &self.rows[..if self.is_cold { lead.min(self.rows.len() - PADDING) } else { 0 }]
    }

    /// The indices in `rows` that `bag` has from `start` on, and whether it ends with them.
    #[inline(always)]
    pub(super) fn indices(&self, bag: usize, start: usize) -> (Range<usize>, bool) {
        let count = self.rows.len() - PADDING;
        let end = if bag < self.until { self.bags.offsets.start(bag + 1) - self.first } else { !0 };
        (start..end.min(count), end <= count)
    }

    /// What to divide the sums of a bag by, if anything.
    #[inline(always)]
    pub(super) fn divisor<T: Real>(&self, members: usize) -> Option<T> {
        (self.bags.mode == Pooling::Mean && members > 1).then(|| T::from_f64(members as f64))
    }
}

/// Keeps the sums in memory. Running it requires what [`Block::add`] does.
struct InMemory<'a> {
    block: &'a Block<'a>,
    place: &'a mut Place,
    sums: &'a mut [u8],
}

impl RowLoop for InMemory<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        let Self { block, place, sums } = self;
        let &Block { bags, conversion: Conversion { from, to, .. }, table, out, rows, .. } = block;
        let (sums, prefetcher) = (lanes.chunks(sums), Prefetcher::new());
        let ask = |row: u64| prefetcher.ask_for_row(table.row(row as usize), table.row_bytes);
        let (lead, is_max, mut start) = (rows_ahead(table.row_bytes), bags.mode == Pooling::Max, 0);
        block.rows_not_asked_for(lead).iter().for_each(|&row| ask(row));
        loop {
            if place.members == 0 {
                sums.fill([T::ZERO; N]);
            }
            let (indices, ends) = block.indices(place.bag, start);
            start = indices.end;
            for index in indices {
                ask(rows[index + lead]);
                let is_first = place.members == 0;
                let larger = |old: T, new: T| if is_first || new > old { new } else { old };
                let weight = bags.weights.as_ref().map_or(1.0, |all| all.get(block.first + index));
                let weight = T::from_f64(weight);
                match rows[index] {
                    LEFT_OUT => continue,
                    NO_ROW if is_max => {
                        sums.iter_mut().for_each(|sum| update(sum, |_, old| larger(old, T::ZERO)));
                    }
                    NO_ROW => {}
                    // SAFETY: it is no marker, so it is a row of the table.
                    row => unsafe {
                        lanes.read(
                            from,
                            table.row(row as usize),
                            sums,
                            #[inline(always)]
                            |sum, values, _| match is_max {
                                true => update(sum, |at, old| larger(old, values[at])),
                                false => update(sum, |at, old| old + weight * values[at]),
                            },
                        );
                    },
                }
                place.members += 1;
            }
            if !ends {
                return;
            }
            if let Some(divisor) = block.divisor::<T>(place.members) {
                sums.iter_mut().for_each(|sum| update(sum, |_, sum| sum / divisor));
            }
            // SAFETY: the bag is before `until`.
            unsafe { lanes.store(to, out.row(place.bag), sums, None) };
            prefetcher.ask_for_row(out.row(place.bag + BAGS_AHEAD), out.row_bytes);
            *place = Place { bag: place.bag + 1, members: 0 };
        }
    }
}
