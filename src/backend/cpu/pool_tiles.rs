//! Sums and means of the usual types, with a bag's sums in registers while its rows go by.
//!
//! The fewer instructions a row takes, the more rows a core keeps on their way from memory, and a
//! store for each row costs a third of the speed. Registers hold one *tile* of the columns, so the
//! block of a wide table is walked once for each tile. There is a loop for each type and tile width.
#![allow(clippy::needless_range_loop, reason = "constant indices keep a tile in registers")]

use super::HostRows;
use super::ahead::{PADDING, Stretch, rows_ahead};
use super::arithmetic::{Arithmetic, Real, RowLoop, WIDE};
use super::lanes::{Lanes, update};
use super::line::{LINE, Prefetcher};
use super::pool_block::{BAGS_AHEAD, Block, LEFT_OUT, Place};
use crate::backend::bags::{Pooling, Weights};
use crate::tensor::{Float, SCALE_BYTES, Stored};

const TYPES: [Stored; 4] = [
    Stored::Float(Float::F32),
    Stored::Float(Float::F16),
    Stored::Float(Float::BF16),
    Stored::Int8Rowwise,
];
const MOST_CHUNKS: usize = 8;
/// A row of fewer than [`WIDE`] elements has no more chunks than this.
const MOST_NARROW_CHUNKS: usize = 4;

/// Does what [`Block::add`] does, or returns false if there is no loop here for it.
///
/// # Safety
/// As for [`Block::add`].
pub(super) unsafe fn try_add(
    block: &Block<'_>,
    place: &mut Place,
    sums: &mut [u8],
    arithmetic: Arithmetic,
) -> bool {
    let weights = match (block.bags.mode, &block.bags.weights) {
        (Pooling::Max, _) | (_, Some(Weights::Double(_))) => return false,
        (_, Some(Weights::Single(weights))) => Some(&weights[..]),
        (_, None) => None,
    };
    let Some(kind) = TYPES.iter().position(|&stored| stored == block.conversion.from) else {
        return false;
    };
    let (chunks, start, mut first_chunk) = (arithmetic.chunks(), *place, 0);
    let ends = block.bags.offsets.ends(start.bag..block.until.max(start.bag));
    let is_plain = weights.is_none() && block.conversion.to == Float::F32 && start.members == 0;
    let singles = if is_plain { bags_of_one(block, ends) } else { 0 };
    for tiles_left in (1..=chunks.div_ceil(MOST_CHUNKS)).rev() {
        let width = (chunks - first_chunk).div_ceil(tiles_left);
        *place = start;
        let tile = Tile { block, place, sums, weights, ends, singles, first_chunk };
        // SAFETY: the caller meets the conditions of `Block::add`, `kind` is the rows' type, and the
        // tiles' widths add up to `chunks`.
        unsafe {
            match kind {
                0 => tile.add::<0>(width, arithmetic),
                1 => tile.add::<1>(width, arithmetic),
                2 => tile.add::<2>(width, arithmetic),
                _ => tile.add::<3>(width, arithmetic),
            }
        }
        first_chunk += width;
    }
    true
}

/// How many of the bags that have these `ends` lie in the block, if each has one id there; or else 0.
fn bags_of_one(block: &Block<'_>, ends: &[usize]) -> usize {
    let ends = &ends[..ends.len().min(block.rows.len() - PADDING)];
    let differences =
        || (block.first + 1..).zip(ends).fold(0, |bits, (one, end)| bits | (one ^ end));
    let may_be = ends.last() == Some(&(block.first + ends.len()));
    if may_be && differences() == 0 { ends.len() } else { 0 }
}

struct Tile<'a> {
    block: &'a Block<'a>,
    place: &'a mut Place,
    /// Of the whole row, for a bag that goes on from one block to the next.
    sums: &'a mut [u8],
    /// For each position.
    weights: Option<&'a [f32]>,
    /// The position after each bag that may be written out, from the open one on.
    ends: &'a [usize],
    /// How many bags at the block's start have one id each, no weights, and an output of `f32`.
    singles: usize,
    first_chunk: usize,
}

impl Tile<'_> {
    /// # Safety
    /// As for [`TileLoop`], where `K` is `width`.
    unsafe fn add<const TYPE: usize>(self, width: usize, arithmetic: Arithmetic) {
        macro_rules! for_width {
            ($($k:literal)*) => {
                match width {
                    // SAFETY: the caller meets the conditions of `TileLoop`, and `K` is `width`.
                    $($k => unsafe { arithmetic.run_in_f32(TileLoop::<TYPE, $k>(self)) },)*
                    _ => unreachable!("a tile has 1 to {MOST_CHUNKS} chunks"),
                }
            };
        }
        for_width!(1 2 3 4 5 6 7 8)
    }
}

/// `K` of the chunks of rows that are stored as `TYPES[TYPE]`. Running it requires what
/// [`Block::add`] does.
struct TileLoop<'a, const TYPE: usize, const K: usize>(Tile<'a>);

impl<const TYPE: usize, const K: usize> RowLoop for TileLoop<'_, TYPE, K> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        if const { N < WIDE && K > MOST_NARROW_CHUNKS } {
            unreachable!("narrow rows have few chunks");
        }
        Prefetcher::new().chosen_once(
            #[inline(always)]
            // SAFETY: the caller meets the conditions of `Block::add`.
            |prefetcher| unsafe { self.add_bags(lanes, prefetcher) },
        );
    }
}

impl<const TYPE: usize, const K: usize> TileLoop<'_, TYPE, K> {
    /// # Safety
    /// As for [`Block::add`].
    #[inline(always)]
    unsafe fn add_bags<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
        prefetcher: Prefetcher,
    ) {
        let Tile { block, place, sums, weights, ends, singles, first_chunk } = self.0;
        let (from, &Block { table, out, rows, .. }) = (TYPES[TYPE], block);
        let sums = &mut lanes.chunks(sums)[first_chunk..][..K];
        // Chunks lie `N` columns apart, except the last, which may overlap.
        let (first, last) = (first_chunk * N, lanes.first_column(first_chunk + K - 1));
        let column = |k: usize| if k + 1 == K { last } else { first + k * N };

        let scale_bytes = if from == Stored::Int8Rowwise { SCALE_BYTES } else { 0 };
        let bytes = K * N * from.size() + scale_bytes;
        let stretch =
            Stretch::new(table, first * from.size()..(last + N) * from.size() + scale_bytes);
        // A loop that only reads gains from half as much lead again, where the cache allows it.
        let lead = rows_ahead(if prefetcher.is_deep() { bytes * 2 / 3 } else { bytes });
        let lines = Some(bytes.div_ceil(LINE));
        for &row in block.rows_not_asked_for(lead) {
            stretch.ask(row as usize, lines, prefetcher);
        }

        let (to, is_mean) = (block.conversion.to, block.bags.mode == Pooling::Mean);
        let out_bytes = first * to.size()..(last + N) * to.size();
        let has_gaps = out_bytes.len() < out.row_stride;
        let mut out_row = out.row(place.bag);
        let out_stretch = Stretch::new(HostRows { start: out_row, ..out }, out_bytes);
        let out_lines = Some((K * N * size_of::<f32>()).div_ceil(LINE));
        let out_lines = out_lines.filter(|_| to == Float::F32);
        // The hardware foresees rows without gaps. Asking past the last bag would cost a page walk.
        let bags_to_ask_for = if has_gaps { ends.len() } else { 0 };
        if block.is_cold {
            for bag in 0..bags_to_ask_for.min(BAGS_AHEAD) {
                out_stretch.ask(bag, out_lines, prefetcher);
            }
        }

        // One id to a bag is usual for a model's features, and takes half the instructions this way.
        for (bag, window) in rows.windows(lead + 1).take(singles).enumerate() {
            stretch.ask(window[lead] as usize, lines, prefetcher);
            if bag + BAGS_AHEAD < bags_to_ask_for {
                out_stretch.ask(bag + BAGS_AHEAD, out_lines, prefetcher);
            }
            // SAFETY: a row that is no marker has the tile's chunks, and the bag is before `until`.
            unsafe {
                if window[0] < LEFT_OUT {
                    for k in 0..K {
                        let mut values =
                            lanes.read_chunk(from, table.row(window[0] as usize), column(k));
                        // As in any sum, -0 becomes 0.
                        update(&mut values, |_, value| T::ZERO + value);
                        lanes.store_chunk(Float::F32, out_row, column(k), values, None);
                    }
                } else {
                    out_row
                        .add(first * size_of::<f32>())
                        .write_bytes(0, (last + N - first) * size_of::<f32>());
                }
            }
            out_row = out_row.wrapping_add(out.row_stride);
        }

        let mut tile = [[T::ZERO; N]; K];
        if place.members > 0 {
            (0..K).for_each(|k| tile[k] = sums[k]);
        }
        let (mut position, block_end) = (block.first + singles, block.first + rows.len() - PADDING);
        // The open bag's rows so far number `position - origin`.
        let mut origin = position.wrapping_sub(place.members);
        // Indexed by position, without the bounds checks that would cost a short bag dearly.
        let rows = rows.as_ptr().wrapping_sub(block.first);
        assert!(weights.is_none_or(|weights| weights.len() >= block_end));
        let mut finished = singles;
        loop {
            let bag_end = ends.get(finished).copied().unwrap_or(usize::MAX);
            let end = bag_end.min(block_end);
            macro_rules! add_rows {
                ($weight:expr, $add:expr) => {
                    while position < end {
                        let row = *rows.wrapping_add(position);
                        stretch.ask(
                            *rows.wrapping_add(position + lead) as usize,
                            lines,
                            prefetcher,
                        );
                        if row < LEFT_OUT {
                            let (row, weight) = (table.row(row as usize), $weight);
                            for k in 0..K {
                                let values = lanes.read_chunk(from, row, column(k));
                                update(&mut tile[k], |at, sum| $add(sum, weight, values[at]));
                            }
                        } else {
                            origin = origin.wrapping_add(usize::from(row == LEFT_OUT));
                        }
                        position += 1;
                    }
                };
            }
            // SAFETY: `end` is within the block, so each position has a weight and a row,
            // and `lead` is within the padding. A row that is no marker has the tile's chunks.
            unsafe {
                match weights {
                    None => add_rows!((), |sum, (), value| sum + value),
                    Some(weights) => add_rows!(
                        T::from_f32(*weights.get_unchecked(position)),
                        |sum, weight: T, value| sum + weight * value
                    ),
                }
            }
            if bag_end > block_end {
                break;
            }
            if is_mean && let Some(divisor) = block.divisor::<T>(position.wrapping_sub(origin)) {
                (0..K).for_each(|k| update(&mut tile[k], |_, sum| sum / divisor));
            }
            if finished + BAGS_AHEAD < bags_to_ask_for {
                out_stretch.ask(finished + BAGS_AHEAD, out_lines, prefetcher);
            }
            // SAFETY: the bag is before `until`, and its row has the tile's chunks.
            unsafe {
                if to == Float::F32 {
                    for k in 0..K {
                        lanes.store_chunk(Float::F32, out_row, column(k), tile[k], None);
                    }
                } else {
                    (0..K).for_each(|k| sums[k] = tile[k]);
                    // Hiding `K` keeps this a loop, with one copy of the conversions.
                    for k in 0..std::hint::black_box(K) {
                        lanes.store_chunk(to, out_row, column(k), sums[k], None);
                    }
                }
            }
            (finished, origin, tile) = (finished + 1, position, [[T::ZERO; N]; K]);
            out_row = out_row.wrapping_add(out.row_stride);
        }
        (0..K).for_each(|k| sums[k] = tile[k]);
        *place = Place { bag: place.bag + finished, members: position.wrapping_sub(origin) };
    }
}

#[cfg(test)]
mod tests {
    use super::super::{InstructionSet, pool_block::OpenBag};
    use super::*;
    use crate::backend::bags::{BagLayout, HostBags, Offsets};
    use crate::tensor::{Bounds, Conversion, DType, HostIds, NO_ROW};

    /// The conformance suite sees only this CPU's best instructions, and few widths.
    #[test]
    fn every_tile_gives_the_bits_of_the_general_loop_on_any_instruction_set() {
        const STRIDE: usize = 1100;
        // No byte with a full exponent, as NaNs may differ in their payloads.
        let mut bytes: Vec<_> = (0..4 * STRIDE).map(|at| (at * 37 % 251) as u8 & 0xBB).collect();
        let table = HostRows { start: bytes.as_mut_ptr(), row_bytes: STRIDE, row_stride: STRIDE };
        let rows = [&[3, NO_ROW, 0, 1, LEFT_OUT, 2, 2, 1][..], &[0; PADDING]].concat();
        let weights = [0.5, 2.0, -1.25, 3.0, 1.0, 0.75, 1.5, -2.0];
        let pool = |from, elements, length: usize, weights, instructions| {
            let until = 8 / length;
            let layout = BagLayout { even_length: Some(length), ..BagLayout::one_id_each(until) };
            // SAFETY: there are no ids to read.
            let ids = unsafe { HostIds::new(table.start, 0, DType::U8, 4, Bounds::Zero) };
            let (offsets, mode) = (Offsets::even(&layout).unwrap().0, Pooling::Sum);
            let bags = &HostBags { ids, offsets, weights, mode, padding_row: None };
            let (mut sums, mut open) = (vec![7u32; until * elements + 1], OpenBag::new(0));
            let (start, row_bytes) = (sums.as_mut_ptr().cast(), 4 * elements);
            let out = HostRows { start, row_bytes, row_stride: row_bytes };
            let conversion = Conversion { from, to: Float::F32, elements };
            // The second bag of four goes on from one block to the next.
            for (first, end) in [(0, 6), (6, 8)] {
                let rows = &rows[first..end + PADDING];
                let block =
                    Block { bags, conversion, table, out, rows, first, until, is_cold: true };
                let arithmetic = Arithmetic { elements, double: false, instructions };
                // SAFETY: the table has four rows of more than `elements`, and the output one for each bag.
                unsafe { block.add(&mut open, arithmetic) }.unwrap();
            }
            sums
        };
        for from in TYPES {
            for elements in (1..=16).chain((17..270).step_by(11)) {
                for (length, is_weighted) in [(4, true), (4, false), (1, true), (1, false)] {
                    // Only the general loop takes weights of `f64`.
                    let double =
                        weights.map(|weight| if is_weighted { weight.into() } else { 1.0 });
                    let double = Some(Weights::Double(double.into()));
                    let expected = pool(from, elements, length, double, InstructionSet::best());
                    for instructions in InstructionSet::available() {
                        let single = is_weighted.then(|| Weights::Single(weights[..].into()));
                        let found = pool(from, elements, length, single, instructions);
                        assert!(found == expected, "{elements} of {from:?} with {instructions:?}");
                    }
                }
            }
        }
    }
}
