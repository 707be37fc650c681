//! Converting rows as they are gathered. As in PyTorch, every value goes through `f32`.

use super::ahead::{LINES_AHEAD, for_each_row};
use super::arithmetic::{Arithmetic, Real, RowLoop};
use super::lanes::Lanes;
use super::line::{InstructionSet, LINE, Prefetcher, prefetch_near};
use crate::tensor::{Conversion, SCALE_BYTES, Stored};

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
        // SAFETY: the same duties.
        unsafe { Arithmetic { elements, double: false, instructions }.run_in_f32(block) }
    }
}

impl RowLoop for Block<'_> {
    #[inline(always)]
    unsafe fn run<T: Real, const N: usize, const F16C: bool>(self, lanes: Lanes<T, N, F16C>) {
        let Self { sources, conversion: Conversion { from, to, elements }, skip, .. } = self;
        let start = if from == Stored::Int8Rowwise { SCALE_BYTES } else { 0 } + skip * from.size();
        let (size, out_bytes) = (from.size(), elements * to.size());
        let (prefetcher, mut next) = (Prefetcher::new(), self.out);
        for_each_row(
            sources,
            start + elements * size,
            prefetcher,
            #[inline(always)]
            |source, ahead| {
                let out = next;
                next = next.wrapping_add(self.out_stride);
                // SAFETY: the source has these elements, and `out` is the next output row.
                unsafe {
                    if source.is_null() {
                        return out.write_bytes(0, out_bytes);
                    }
                    let (ahead, chunks) = (ahead.wrapping_add(start), 0..elements.div_ceil(N));
                    prefetcher.ask(ahead);
                    lanes.read_after(
                        skip,
                        from,
                        source,
                        chunks,
                        #[inline(always)]
                        |_, values, column| {
                            prefetcher.ask(ahead.wrapping_add((column + N) * size - 1));
                            if !prefetcher.is_deep() {
                                let lead = LINES_AHEAD * LINE + column * to.size();
                                prefetch_near(out.wrapping_add(lead));
                            }
                            lanes.store_chunk(to, out, column, values, None);
                        },
                    );
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Float;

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
            for (to, elements) in floats.into_iter().zip([301, 100, 5, 3]) {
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
