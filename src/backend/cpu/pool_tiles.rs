//! Sums and means of the usual types, with a bag's sums in registers while its rows go by.
//!
//! The fewer instructions a row takes, the more rows a core keeps on their way from memory, and a
//! store for each row costs a third of the speed. Registers hold one *tile* of the columns, so the
//! block of a wide table is walked once for each tile. There is a loop for each type and tile width.
#![allow(clippy::needless_range_loop, reason = "constant indices keep a tile in registers")]

use super::ahead::{Stretch, rows_ahead};
use super::arithmetic::{Arithmetic, Real, RowLoop, WIDE};
use super::lanes::{Lanes, update};
use super::line::LINE;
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
        (_, Some(Weights::Single(weights))) => Some(&weights[block.first..]),
        (_, None) => None,
    };
    let Some(kind) = TYPES.iter().position(|&stored| stored == block.conversion.from) else {
        return false;
    };
    let (chunks, start, mut first_chunk) = (arithmetic.chunks(), *place, 0);
    for tiles_left in (1..=chunks.div_ceil(MOST_CHUNKS)).rev() {
        let width = (chunks - first_chunk).div_ceil(tiles_left);
        *place = start;
        let tile = Tile { block, place, sums, weights, first_chunk };
        // SAFETY: the same duties, and the tile's chunks are among the row's.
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

struct Tile<'a> {
    block: &'a Block<'a>,
    place: &'a mut Place,
    /// Of the whole row, for a bag that goes on from one block to the next.
    sums: &'a mut [u8],
    /// From the block's first position on.
    weights: Option<&'a [f32]>,
    first_chunk: usize,
}

impl Tile<'_> {
    /// # Safety
    /// As for [`TileLoop`], where `K` is `width`.
    unsafe fn add<const TYPE: usize>(self, width: usize, arithmetic: Arithmetic) {
        macro_rules! for_width {
            ($($k:literal)*) => {
                match width {
                    // SAFETY: the same duties.
                    $($k => unsafe { arithmetic.run_in_f32(TileLoop::<TYPE, $k>(self)) },)*
                    _ => unreachable!("a tile has 1 to {MOST_CHUNKS} chunks"),
                }
            };
        }
        for_width!(1 2 3 4 5 6 7 8)
    }
}

/// `K` of the chunks of rows that are stored as `TYPES[TYPE]`. Its duties are those of [`Block::add`].
struct TileLoop<'a, const TYPE: usize, const K: usize>(Tile<'a>);

impl<const TYPE: usize, const K: usize> RowLoop for TileLoop<'_, TYPE, K> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        if const { N < WIDE && K > MOST_NARROW_CHUNKS } {
            unreachable!("narrow rows have few chunks");
        }
        let Tile { block, place, sums, weights, first_chunk } = self.0;
        let (block, Place { mut bag, mut members }) = (*block, *place);
        let (from, Block { table, out, rows, .. }) = (TYPES[TYPE], block);
        let sums = &mut lanes.chunks(sums)[first_chunk..][..K];
        // Chunks lie `N` columns apart, except the last, which may overlap.
        let (first, last) = (first_chunk * N, lanes.first_column(first_chunk + K - 1));
        let column = |k: usize| if k + 1 == K { last } else { first + k * N };

        let scale_bytes = if from == Stored::Int8Rowwise { SCALE_BYTES } else { 0 };
        let bytes = K * N * from.size() + scale_bytes;
        let stretch =
            Stretch::new(table, first * from.size()..(last + N) * from.size() + scale_bytes);
        let (lines, lead, mut start) = (Some(bytes.div_ceil(LINE)), rows_ahead(bytes), 0);
        for &row in block.rows_not_asked_for(lead) {
            stretch.ask(row as usize, lines);
        }

        let to = block.conversion.to;
        let out_bytes = first * to.size()..(last + N) * to.size();
        let (has_gaps, out_stretch) =
            (out_bytes.len() < out.row_stride, Stretch::new(out, out_bytes));

        let mut tile = [[T::ZERO; N]; K];
        if members > 0 {
            (0..K).for_each(|k| tile[k] = sums[k]);
        }
        loop {
            let (indices, ends) = block.indices(bag, start);
            let ahead = &rows[start + lead..indices.end + lead];
            (start, members) = (indices.end, members + indices.len());
            for (index, (&row, &ahead)) in (indices.start..).zip(rows[indices].iter().zip(ahead)) {
                stretch.ask(ahead as usize, lines);
                if row >= LEFT_OUT {
                    members -= usize::from(row == LEFT_OUT);
                    continue;
                }
                let row = table.row(row as usize);
                // SAFETY: it is no marker, so it is a row, and it has the tile's chunks.
                unsafe {
                    if let Some(weights) = weights {
                        let weight = T::from_f32(weights[index]);
                        for k in 0..K {
                            let values = lanes.read_chunk(from, row, column(k));
                            update(&mut tile[k], |at, sum| sum + weight * values[at]);
                        }
                    } else {
                        for k in 0..K {
                            let values = lanes.read_chunk(from, row, column(k));
                            update(&mut tile[k], |at, sum| sum + values[at]);
                        }
                    }
                }
            }
            if !ends {
                (0..K).for_each(|k| sums[k] = tile[k]);
                *place = Place { bag, members };
                return;
            }
            if let Some(divisor) = block.divisor::<T>(members) {
                (0..K).for_each(|k| update(&mut tile[k], |_, sum| sum / divisor));
            }
            if has_gaps {
                let lines = (to == Float::F32).then_some((K * N * size_of::<f32>()).div_ceil(LINE));
                out_stretch.ask(bag + BAGS_AHEAD, lines);
            }
            let out = out.row(bag);
            // SAFETY: the bag is before `until`, and its row has the tile's chunks.
            unsafe {
                if to == Float::F32 {
                    for k in 0..K {
                        lanes.store_chunk(Float::F32, out, column(k), tile[k], None);
                    }
                } else {
                    (0..K).for_each(|k| sums[k] = tile[k]);
                    // One copy of the conversions, and not `K`.
                    for k in 0..std::hint::black_box(K) {
                        lanes.store_chunk(to, out, column(k), sums[k], None);
                    }
                }
            }
            (bag, members, tile) = (bag + 1, 0, [[T::ZERO; N]; K]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::ahead::PADDING;
    use super::super::{HostRows, InstructionSet, pool_block::OpenBag};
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
        let pool = |from, elements, weights, instructions| {
            let layout = BagLayout { even_length: Some(4), ..BagLayout::one_id_each(2) };
            // SAFETY: there are no ids to read.
            let ids = unsafe { HostIds::new(table.start, 0, DType::U8, 4, Bounds::Zero) };
            let (offsets, mode) = (Offsets::even(&layout).unwrap().0, Pooling::Sum);
            let bags = &HostBags { ids, offsets, weights: Some(weights), mode, padding_row: None };
            let (mut sums, mut open) = (vec![7u32; 2 * elements + 1], OpenBag::new(0));
            let (start, row_bytes) = (sums.as_mut_ptr().cast(), 4 * elements);
            let out = HostRows { start, row_bytes, row_stride: row_bytes };
            let conversion = Conversion { from, to: Float::F32, elements };
            // The second bag goes on from one block to the next.
            for (first, end) in [(0, 6), (6, 8)] {
                let rows = &rows[first..end + PADDING];
                let block =
                    Block { bags, conversion, table, out, rows, first, until: 2, is_cold: true };
                let arithmetic = Arithmetic { elements, double: false, instructions };
                // SAFETY: the table has four rows of more than `elements`, and the output has two.
                unsafe { block.add(&mut open, arithmetic) }.unwrap();
            }
            sums
        };
        for from in TYPES {
            for elements in (1..=16).chain((17..270).step_by(11)) {
                let double = Weights::Double(weights.map(f64::from).into());
                let expected = pool(from, elements, double, InstructionSet::best());
                for instructions in InstructionSet::available() {
                    let found =
                        pool(from, elements, Weights::Single(weights[..].into()), instructions);
                    assert!(found == expected, "{elements} of {from:?} with {instructions:?}");
                }
            }
        }
    }
}
