//! Converting rows as they are gathered. As in PyTorch, every value goes through `f32`.

use super::ahead::{LINES_AHEAD, for_each_row};
use super::arithmetic::{Arithmetic, Real, RowLoop, WIDE, inlined};
use super::lanes::Lanes;
use super::line::{InstructionSet, LINE, Prefetcher, prefetch_near};
use crate::tensor::{Conversion, Float, SCALE_BYTES, Stored};

/// Rows whose addresses are known.
pub(super) struct Block<'a> {
    /// Each row's address, or null for zeros, and then [`PADDING`](super::ahead::PADDING).
    pub sources: &'a [*const u8],
    pub conversion: Conversion,
    /// How many of a row's elements to skip before the `conversion.elements` that are wanted.
    pub skip: usize,
    pub out: *mut u8,
    pub out_stride: usize,
}

/// # Safety
/// Each source must be null or readable for its elements, and `out` writable for as many rows.
pub(super) unsafe fn convert_block(block: Block<'_>, instructions: InstructionSet) {
    let elements = block.conversion.elements;
    if elements > 0 {
        // SAFETY: `Block` as a `RowLoop` needs what this function requires of its caller.
        unsafe { Arithmetic { elements, double: false, instructions }.run_in_f32(block) }
    }
}

impl RowLoop for Block<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    ) {
        // The usual conversions get loops of their own, in which no chunk has to choose its types.
        macro_rules! with_loops_for {
            ($($from:ident $(($float:path))? => $to:ident),*) => {
                match (self.conversion.from, self.conversion.to) {
                    $((Stored::$from $(($float))?, Float::$to) if N == WIDE => {
                        Prefetcher::new().chosen_once(#[inline(always)] |prefetcher| {
                            self.convert(lanes, Stored::$from $(($float))?, Float::$to, prefetcher)
                        })
                    })*
                    (from, to) => self.convert(lanes, from, to, Prefetcher::new()),
                }
            };
        }
        // SAFETY: the block is as `convert_block` requires, and the types are the conversion's.
        unsafe {
            with_loops_for!(
                Float(Float::F16) => F32, Float(Float::BF16) => F32, Float(Float::F64) => F32,
                Float(Float::F32) => F16, Float(Float::F32) => BF16,
                Int8Rowwise => F32, Int8Rowwise => F16, Int8Rowwise => BF16,
                E4M3 => F32, E4M3 => BF16
            )
        }
    }
}

impl Block<'_> {
    /// # Safety
    /// As for [`convert_block`], and `from` and `to` must be the conversion's types.
    #[inline(always)]
    unsafe fn convert<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
        from: Stored,
        to: Float,
        prefetcher: Prefetcher,
    ) {
        let Self { sources, skip, out: mut next, out_stride, .. } = self;
        let (size, elements, last) = (from.size(), lanes.elements(), lanes.elements() - N);
        let start = if from == Stored::Int8Rowwise { SCALE_BYTES } else { 0 } + skip * size;
        for_each_row(
            sources,
            start + elements * size,
            prefetcher,
            #[inline(always)]
            |source, ahead| {
                let (out, ahead) = (next, ahead.wrapping_add(start));
                next = next.wrapping_add(out_stride);
                if source.is_null() {
                    // SAFETY: `out` is the next output row.
                    return unsafe { out.write_bytes(0, elements * to.size()) };
                }
                prefetcher.ask(ahead);
                let convert_chunk = inlined(
                    #[inline(always)]
                    |column: usize| {
                        prefetcher.ask(ahead.wrapping_add((column + N) * size - 1));
                        if !prefetcher.is_deep() {
                            prefetch_near(
                                out.wrapping_add(LINES_AHEAD * LINE + column * to.size()),
                            );
                        }
                        // SAFETY: a chunk starts at or before `last`, so both rows have all of it.
                        unsafe {
                            let values = lanes.read_chunk(from, source, skip + column);
                            lanes.store_chunk(to, out, column, values, None);
                        }
                    },
                );
                let mut column = 0;
                while column < last {
                    convert_chunk(column);
                    column += N;
                }
                convert_chunk(last);
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The conformance suite sees only this CPU's best instructions.
    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        let floats = [Float::F64, Float::F32, Float::F16, Float::BF16];
        // No top byte with a full exponent, as NaNs may differ in their payloads.
        let row: Vec<u8> = (0..4000u32).map(|at| (at * 37 % 251) as u8 & 0xBF).collect();
        for from in floats.map(Stored::Float).into_iter().chain([
            Stored::E4M3,
            Stored::E5M2,
            Stored::Int8Rowwise,
        ]) {
            for (to, elements) in
                floats.into_iter().flat_map(|to| [301, 32, 5, 3].map(|elements| (to, elements)))
            {
                let convert = |instructions| {
                    let mut out = vec![0xEE; 2 * elements * to.size() + 1];
                    let conversion = Conversion { from, to, elements };
                    let mut sources = [std::ptr::null(); 2 + super::super::ahead::PADDING];
                    sources[0] = row[1..].as_ptr();
                    let block = Block {
                        sources: &sources,
                        conversion,
                        skip: 3,
                        out: out.as_mut_ptr(),
                        out_stride: elements * to.size(),
                    };
                    // SAFETY: the row is longer than any of these, and the output has two rows.
                    unsafe { convert_block(block, instructions) };
                    out
                };
                let best = convert(InstructionSet::best());
                assert!(
                    InstructionSet::available().all(|other| convert(other) == best),
                    "{from:?} to {to:?}"
                );
            }
        }
    }
}
