//! Encoding rows of `f32` as `int8-rowwise`.

use super::InstructionSet;
use super::arithmetic::WIDE;
use super::lanes::update;
use super::line::Prefetcher;
use crate::tensor::SCALE_BYTES;

/// The hardware's own prefetcher stops at the end of each page.
const BYTES_AHEAD: usize = 8 << 10;

/// The size of an encoded row of that many elements.
pub(crate) fn encoded_bytes(elements: usize) -> usize {
    SCALE_BYTES + elements.next_multiple_of(SCALE_BYTES)
}

/// Fills `out` with the first rows of `values`, or stops at the index of a value that is not finite.
pub(crate) fn encode(values: &[f32], elements: usize, out: &mut [u8]) -> Result<(), usize> {
    let prefetcher = Prefetcher::new();
    InstructionSet::best().enable(
        #[inline(always)]
        move || {
            for (index, out) in out.chunks_exact_mut(encoded_bytes(elements)).enumerate() {
                let row = &values[index * elements..][..elements];
                let ahead = row.as_ptr().cast::<u8>().wrapping_add(BYTES_AHEAD);
                prefetcher.ask_for_row(ahead, size_of_val(row));
                let largest = largest_magnitude(row);
                if !largest.is_finite() {
                    let culprit = row.iter().position(|value| !value.is_finite());
                    return Err(index * elements + culprit.expect("one is not finite"));
                }
                encode_row(row, largest, out);
            }
            Ok(())
        },
    )
}

#[inline(always)]
fn largest_magnitude(row: &[f32]) -> f32 {
    // Magnitudes are ordered as their bits are, with NaN above all.
    let bits = |value: f32| value.abs().to_bits();
    let Some(last) = row.last_chunk::<WIDE>() else {
        return f32::from_bits(row.iter().fold(0, |largest, &value| largest.max(bits(value))));
    };
    let mut largest = [0; WIDE];
    update(&mut largest, |lane, _| bits(last[lane]));
    for chunk in row.as_chunks::<WIDE>().0 {
        update(&mut largest, |lane, old| old.max(bits(chunk[lane])));
    }
    f32::from_bits(largest.iter().fold(0, |largest, &lane| largest.max(lane)))
}

#[inline(always)]
fn encode_row(row: &[f32], largest: f32, out: &mut [u8]) {
    let mut scale = (largest / 127.0).max(f32::MIN_POSITIVE);
    if (scale * 127.0).is_infinite() {
        scale = scale.next_down();
    }
    // Adding this rounds to a whole number, which lands in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let code = |value: f32| (value / scale + ROUNDER).to_bits() as u8;

    let (header, codes) = out.split_at_mut(SCALE_BYTES);
    header.copy_from_slice(&scale.to_le_bytes());
    if let Some(padded_end) = codes.last_chunk_mut::<SCALE_BYTES>() {
        padded_end.fill(0);
    }
    let codes = &mut codes[..row.len()];
    let Some((last_codes, last)) = codes.last_chunk_mut::<WIDE>().zip(row.last_chunk::<WIDE>())
    else {
        return codes.iter_mut().zip(row).for_each(|(to, &value)| *to = code(value));
    };
    if !row.len().is_multiple_of(WIDE) {
        update(last_codes, |lane, _| code(last[lane]));
    }
    for (codes, &chunk) in codes.as_chunks_mut::<WIDE>().0.iter_mut().zip(row.as_chunks::<WIDE>().0)
    {
        update(codes, |lane, _| code(chunk[lane]));
    }
}
