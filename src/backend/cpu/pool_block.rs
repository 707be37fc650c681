//! The inner loop of pooling: a block of rows whose addresses are known.
//!
//! Sums stay in registers while a bag's rows go by, because the fewer instructions a row takes, the
//! more rows a core keeps on their way from memory. Registers hold one *tile* of the columns, so the
//! bags of a wide table are walked once for each tile.
#![allow(clippy::needless_range_loop, reason = "constant indices keep a tile in registers")]

use super::HostRows;
use super::ahead::PADDING;
use super::arithmetic::{Arithmetic, Real, RowLoop};
use super::lanes::{Lanes, update, with_constant};
use super::line::{LINE, Prefetcher};
use crate::Result;
use crate::backend::bags::{HostBags, Pooling};
use crate::memory::Pooled;
use crate::tensor::{Conversion, Float, SCALE_BYTES, Stored};

/// How far ahead of the additions a narrow row is asked for.
const BYTES_AHEAD: usize = 8 << 10;
const MOST_ROWS_AHEAD: usize = 32;

static MARKERS: [u8; 2] = [0; 2];
/// Stands for the padding row. It is never read.
pub(super) const LEFT_OUT: *const u8 = &raw const MARKERS[0];
/// Stands for a row of zeros. It is never read.
pub(super) const ZERO_ROW: *const u8 = &raw const MARKERS[1];

/// The bag that is being added up.
pub(super) struct OpenBag {
    pub number: usize,
    /// How many rows it has so far. With none, the sums mean nothing.
    members: usize,
    sums: Pooled,
}

impl OpenBag {
    pub(super) fn new(number: usize, arithmetic: Arithmetic) -> Result<Self> {
        Ok(Self { number, members: 0, sums: Pooled::take(arithmetic.buffer_bytes())? })
    }
}

/// Adds the rows from position `first` on to the open bag and to those after it, and writes out the
/// bags before number `until`. Each source must be readable or be one of the two markers, and those
/// bags' output rows must be writable.
pub(super) struct Block<'a> {
    pub bags: &'a HostBags<'a>,
    pub conversion: Conversion,
    pub out: HostRows,
    pub open: &'a mut OpenBag,
    /// They end with [`PADDING`].
    pub sources: &'a [*const u8],
    pub first: usize,
    pub until: usize,
}

impl RowLoop for Block<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        let Self {
            bags,
            conversion: Conversion { from, to, elements },
            out,
            open,
            sources,
            first,
            until,
        } = self;
        let (sums, prefetcher) = (lanes.chunks(open.sums.bytes_mut()), Prefetcher::new());
        let (count, row_bytes) = (sources.len() - PADDING, elements * from.size());
        // A wide row is asked for a tile at a time, so it needs as many rows' lead as a tile does.
        let lead = match row_bytes {
            ..=512 => (BYTES_AHEAD / row_bytes).min(MOST_ROWS_AHEAD),
            _ => (4 * BYTES_AHEAD / row_bytes).clamp(2, BYTES_AHEAD / 512),
        };
        sources[..lead.min(count)].iter().for_each(|&row| prefetcher.ask_for_row(row, row_bytes));

        let mut start = 0;
        loop {
            let ends_here =
                open.number < until && bags.offsets.start(open.number + 1) <= first + count;
            let end = if ends_here { bags.offsets.start(open.number + 1) - first } else { count };
            let rows = BagRows {
                from,
                rows: &sources[start..end],
                ahead: &sources[start + lead..end + lead],
                weights: bags.weights.as_ref().map(|weights| &weights[first + start..first + end]),
                members: open.members,
                prefetcher,
            };
            // SAFETY: each source is a marker or a row.
            open.members = unsafe { rows.add_to(lanes, bags.mode, sums) };
            if !ends_here {
                return;
            }
            if bags.mode == Pooling::Mean && open.members > 1 {
                let members = T::from_f64(open.members as f64);
                sums.iter_mut().for_each(|sum| update(sum, |_, sum| sum / members));
            }
            // SAFETY: the bag is before `until`.
            unsafe { lanes.store(to, out.row(open.number), sums, None) };
            prefetcher.ask_for_row(out.row(open.number + 2), out.row_bytes);
            (open.number, open.members, start) = (open.number + 1, 0, end);
        }
    }
}

/// Consecutive rows of one bag.
struct BagRows<'a> {
    from: Stored,
    rows: &'a [*const u8],
    /// For each, the row to ask for while it is added.
    ahead: &'a [*const u8],
    weights: Option<&'a [f64]>,
    /// How many rows the bag had before these.
    members: usize,
    prefetcher: Prefetcher,
}

impl BagRows<'_> {
    /// Adds the rows to `sums`, tile by tile, and returns how many the bag then has.
    ///
    /// # Safety
    /// Each row must be readable, or be one of the two markers.
    #[inline(always)]
    unsafe fn add_to<T: Real, const N: usize, const F16C: bool>(
        &self,
        lanes: Lanes<T, N, F16C>,
        mode: Pooling,
        sums: &mut [[T; N]],
    ) -> usize {
        let (mut first, mut members) = (0, 0);
        macro_rules! tile {
            ($chunks:literal, $max:literal, $column_of:expr) => {{
                let columns: [usize; $chunks] = std::array::from_fn($column_of);
                // SAFETY: the same duty, and each column leaves a chunk of the row to read.
                members = unsafe {
                    self.add_tile::<T, N, F16C, $chunks, $max>(lanes, columns, &mut sums[first..])
                };
                first += $chunks;
            }};
        }
        // Columns at constant distances need the fewest instructions. Any other tile repeats the
        // row's last chunk where it would pass the end. Only long chunks are worth every size.
        while first < sums.len() {
            match (mode, lanes.elements() / N - first, sums.len() - first) {
                (Pooling::Max, ..) => tile!(4, true, |k| lanes.first_column(first + k)),
                (_, 8.., _) if N > 4 => tile!(8, false, |k| (first + k) * N),
                (_, 4.., _) if N > 4 => tile!(4, false, |k| (first + k) * N),
                (_, _, 1) if N > 4 => tile!(1, false, |_| lanes.first_column(first)),
                _ => tile!(4, false, |k| lanes.first_column(first + k)),
            }
        }
        members
    }

    /// Adds the chunks at `columns` to the first of `sums`, as far as those go.
    ///
    /// # Safety
    /// As for [`add_to`](Self::add_to), and each of `columns` must start a chunk within a row.
    #[inline(always)]
    unsafe fn add_tile<
        T: Real,
        const N: usize,
        const F16C: bool,
        const K: usize,
        const MAX: bool,
    >(
        &self,
        lanes: Lanes<T, N, F16C>,
        columns: [usize; K],
        sums: &mut [[T; N]],
    ) -> usize {
        let (from, mut tile) = (self.from, [[T::ZERO; N]; K]);
        for k in 0..K {
            if self.members > 0 && k < sums.len() {
                tile[k] = sums[k];
            }
        }
        // SAFETY: the same duties.
        let members = with_constant!(from => unsafe {
            self.add_rows::<T, N, F16C, K, MAX>(lanes, from, columns, &mut tile)
        });
        for k in 0..K {
            if k < sums.len() {
                sums[k] = tile[k];
            }
        }
        members
    }

    /// # Safety
    /// As for [`add_tile`](Self::add_tile).
    #[inline(always)]
    unsafe fn add_rows<
        T: Real,
        const N: usize,
        const F16C: bool,
        const K: usize,
        const MAX: bool,
    >(
        &self,
        lanes: Lanes<T, N, F16C>,
        from: Stored,
        columns: [usize; K],
        tile: &mut [[T; N]; K],
    ) -> usize {
        let (size, mut members) = (from.size(), self.members);
        let end =
            (columns[K - 1] + N) * size + if from == Stored::Int8Rowwise { SCALE_BYTES } else { 0 };
        for (index, (&row, &ahead)) in self.rows.iter().zip(self.ahead).enumerate() {
            self.prefetcher.chosen_once(
                #[inline(always)]
                |prefetcher| {
                    for k in 0..K {
                        if (k * N * size).is_multiple_of(LINE) {
                            prefetcher.ask(ahead.wrapping_add(columns[k] * size));
                        }
                    }
                    prefetcher.ask(ahead.wrapping_add(end - 1));
                },
            );
            let larger = |old: T, new: T| if members == 0 || new > old { new } else { old };
            if !MARKERS.as_ptr_range().contains(&row) {
                let weight =
                    self.weights.map_or(T::from_f32(1.0), |weights| T::from_f64(weights[index]));
                for k in 0..K {
                    // SAFETY: it is no marker, so it is a row, and it has this chunk.
                    let values = unsafe { lanes.read_chunk(from, row, columns[k]) };
                    update(&mut tile[k], |at, old| {
                        if MAX { larger(old, values[at]) } else { old + weight * values[at] }
                    });
                }
            } else if MAX && row == ZERO_ROW {
                (0..K).for_each(|k| update(&mut tile[k], |_, old| larger(old, T::ZERO)));
            }
            members += usize::from(row != LEFT_OUT);
        }
        members
    }
}
