//! Converting rows as they are gathered.
//!
//! A row goes through `f32` a stretch at a time, so each type needs one loop in and one loop out.
//! They are plain code that the compiler turns into vectors, except for `f16`, which has
//! instructions of its own.

use half::f16;

use super::ahead::{LINES_AHEAD, for_each_row};
use super::line::{InstructionSet, LINE, Prefetcher, Vectors, prefetch_near};
use crate::tensor::{Conversion, Float, SCALE_BYTES, Stored};

/// Elements at a time: few, so that prefetches for the rows ahead go out at an even pace.
const STRETCH: usize = 128;
const BYTES_AHEAD: usize = LINES_AHEAD * LINE;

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
pub(super) unsafe fn convert_block(block: &Block<'_>, instructions: InstructionSet) {
    // SAFETY: the caller vouches for the memory, and an `InstructionSet` for the CPU.
    unsafe {
        match instructions.0 {
            Vectors::Portable => convert_rows::<false>(block),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2 | Vectors::Avx512 => convert_rows_avx2(block),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn convert_rows_avx2(block: &Block<'_>) {
    // SAFETY: the caller's promises, and F16C is enabled.
    unsafe { convert_rows::<true>(block) }
}

#[inline(always)]
unsafe fn convert_rows<const F16C: bool>(block: &Block<'_>) {
    let Conversion { from, to, elements } = block.conversion;
    let scaled = from == Stored::Int8Rowwise;
    let start = if scaled { SCALE_BYTES } else { 0 } + block.skip * from.size();
    let prefetcher = Prefetcher::new();
    let mut floats = [0f32; STRETCH];
    let floats = floats.as_mut_ptr();

    let (row_bytes, mut next) = (start + elements * from.size(), block.out);
    for_each_row(
        block.sources,
        row_bytes,
        prefetcher,
        #[inline(always)]
        |source, ahead| {
            let out = next;
            next = next.wrapping_add(block.out_stride);
            // SAFETY: every stretch lies within its row on both sides, and within `floats`.
            unsafe {
                if source.is_null() {
                    return out.write_bytes(0, elements * to.size());
                }
                let scale = if scaled { source.cast::<f32>().read_unaligned() } else { 1.0 };
                prefetcher.ask(ahead);
                for first in (0..elements).step_by(STRETCH) {
                    let (count, at) = (STRETCH.min(elements - first), start + first * from.size());
                    let bytes = count * from.size();
                    (1..=bytes.div_ceil(LINE)).for_each(|line| {
                        prefetcher.ask(ahead.wrapping_add(at + bytes.min(line * LINE) - 1))
                    });
                    let (input, output) = (source.add(at), out.add(first * to.size()));
                    let out_lines = (0..count * to.size()).step_by(LINE);
                    out_lines.for_each(|at| prefetch_near(output.wrapping_add(BYTES_AHEAD + at)));
                    match (from, to) {
                        (_, Float::F32) => widen::<F16C>(from, input, output.cast(), count, scale),
                        (Stored::Float(Float::F32), _) => {
                            narrow::<F16C>(to, input.cast(), output, count)
                        }
                        _ => {
                            widen::<F16C>(from, input, floats, count, scale);
                            narrow::<F16C>(to, floats, output, count);
                        }
                    }
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn widen<const F16C: bool>(
    from: Stored,
    input: *const u8,
    out: *mut f32,
    count: usize,
    scale: f32,
) {
    // SAFETY: the caller vouches for `count` elements on each side.
    unsafe {
        match from {
            Stored::Float(Float::F64) => map(input, out, count, |x: [f64; 8]| x.map(|x| x as f32)),
            Stored::Float(Float::F32) => map(input, out, count, |x: [f32; 8]| x),
            Stored::Float(Float::F16) => map(input, out, count, |x| from_f16::<F16C>(x)),
            Stored::Float(Float::BF16) => map(input, out, count, |x: [u16; 8]| x.map(from_bf16)),
            Stored::E5M2 => {
                map(input, out, count, |x: [u8; 8]| from_f16::<F16C>(x.map(|x| u16::from(x) << 8)))
            }
            Stored::E4M3 => map(input, out, count, |x: [u8; 8]| {
                from_f16::<F16C>(x.map(e4m3_over_256)).map(|x| x * 256.0)
            }),
            Stored::Int8Rowwise => {
                map(input, out, count, |x: [i8; 8]| x.map(|x| f32::from(x) * scale))
            }
        }
    }
}

#[inline(always)]
unsafe fn narrow<const F16C: bool>(to: Float, input: *const f32, out: *mut u8, count: usize) {
    let input = input.cast();
    // SAFETY: the caller vouches for `count` elements on each side.
    unsafe {
        match to {
            Float::F64 => map(input, out.cast(), count, |x: [f32; 8]| x.map(f64::from)),
            Float::F32 => map(input, out.cast(), count, |x: [f32; 8]| x),
            Float::F16 => map(input, out.cast(), count, |x| to_f16::<F16C>(x)),
            Float::BF16 => map(input, out.cast(), count, |x: [f32; 8]| x.map(to_bf16)),
        }
    }
}

/// Applies `convert` to `count` elements, eight at a time, at any alignment.
#[inline(always)]
unsafe fn map<A: Copy + Default, B: Copy>(
    input: *const u8,
    out: *mut B,
    count: usize,
    convert: impl Fn([A; 8]) -> [B; 8],
) {
    let input = input.cast::<A>();
    // SAFETY: every access is to elements below `count`, for which the caller vouches.
    unsafe {
        let Some(last) = count.checked_sub(8) else {
            let mut padded = [A::default(); 8];
            (0..count).for_each(|at| padded[at] = input.add(at).read_unaligned());
            let converted = convert(padded);
            return (0..count).for_each(|at| out.add(at).write_unaligned(converted[at]));
        };
        let mut at = 0;
        loop {
            out.add(at)
                .cast::<[B; 8]>()
                .write_unaligned(convert(input.add(at).cast::<[A; 8]>().read_unaligned()));
            if at == last {
                return;
            }
            // The last eight may overlap the eight before.
            at = last.min(at + 8);
        }
    }
}

/// # Safety
/// With `F16C`, the CPU must have those instructions.
#[inline(always)]
unsafe fn from_f16<const F16C: bool>(bits: [u16; 8]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    if F16C {
        // SAFETY: the caller vouches for the CPU, and arrays and vectors of one size are plain bytes.
        return unsafe {
            use std::arch::x86_64::*;
            std::mem::transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(std::mem::transmute::<
                [u16; 8],
                __m128i,
            >(bits)))
        };
    }
    bits.map(|bits| f16::from_bits(bits).to_f32())
}

/// # Safety
/// As for [`from_f16`].
#[inline(always)]
unsafe fn to_f16<const F16C: bool>(values: [f32; 8]) -> [u16; 8] {
    #[cfg(target_arch = "x86_64")]
    if F16C {
        // SAFETY: as in `from_f16`.
        return unsafe {
            use std::arch::x86_64::*;
            let values = std::mem::transmute::<[f32; 8], __m256>(values);
            std::mem::transmute::<__m128i, [u16; 8]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
                values,
            ))
        };
    }
    values.map(|value| f16::from_f32(value).to_bits())
}

#[inline(always)]
pub(super) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Without the branches of `half`'s, so that it becomes vector code.
#[inline(always)]
pub(super) fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16;
    if value.is_nan() { 0x7FC0 } else { rounded as u16 }
}

/// The `f16` with the same fields, whose exponent bias is 8 more.
#[inline(always)]
fn e4m3_over_256(bits: u8) -> u16 {
    let (sign, magnitude) = (u16::from(bits & 0x80) << 8, u16::from(bits & 0x7F));
    sign | if magnitude == 0x7F { 0x7E00 } else { magnitude << 7 }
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
            for (to, elements) in floats.into_iter().zip([301, 5, 130, 8]) {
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
                    unsafe { convert_block(&block, instructions) };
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
