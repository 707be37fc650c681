//! Narrow floats as bits. No function here branches, so loops over them become vector code on any
//! CPU. `kernels/floats.cuh` and `kernels/step.cu` give the same results on CUDA.

const MAGNITUDE: u32 = 0x7FFF_FFFF;
const F32_INFINITY: u32 = 0x7F80_0000;
const F32_NAN: u32 = 0x7FC0_0000;
const F16_INFINITY: u32 = 0x7C00;
const F16_NAN: u32 = 0x7E00;
/// The bits of an `f32`'s fraction that an `f16` lacks.
const DROPPED_BITS: u32 = 13;
/// The difference between the exponent biases of `f32` and `f16`, in the place of the exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_LEAST_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
pub(super) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub(super) fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    bf16_unless_nan(value, bits.wrapping_add(0x7FFF + (bits >> 16 & 1)))
}

/// The top half of `rounded`. A mask and not an `if`, which the compiler would make a branch.
#[inline(always)]
fn bf16_unless_nan(value: f32, rounded: u32) -> u16 {
    let is_nan = (F32_INFINITY.wrapping_sub(value.to_bits() & MAGNITUDE) as i32 >> 31) as u32;
    ((rounded & !is_nan | F32_NAN & is_nan) >> 16) as u16
}

#[inline(always)]
pub(super) fn from_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7FFF));
    let fields = magnitude << DROPPED_BITS;
    let subnormal = f32::from_bits(F16_LEAST_NORMAL.to_bits() | fields) - F16_LEAST_NORMAL;
    let normal = if magnitude < F16_INFINITY { fields + REBIAS } else { fields | F32_INFINITY };
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

#[inline(always)]
pub(super) fn to_f16(value: f32) -> u16 {
    let magnitude = value.to_bits() & MAGNITUDE;
    // The last bit of 0.5 is worth the last bit of a subnormal `f16`, so adding it does the
    // rounding.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let to_even = 0xFFF + (magnitude >> DROPPED_BITS & 1);
    let normal = (magnitude + to_even).wrapping_sub(REBIAS) >> DROPPED_BITS;
    signed_f16(value, if value.abs() < F16_LEAST_NORMAL { subnormal } else { normal })
}

/// The `f16` that has the sign of `value` and, unless that is a NaN or too large, `magnitude`.
#[inline(always)]
fn signed_f16(value: f32, magnitude: u32) -> u16 {
    let magnitude = if value.is_nan() { F16_NAN } else { magnitude.min(F16_INFINITY) };
    (value.to_bits() >> 16 & 0x8000 | magnitude) as u16
}

/// The `f16` with the same fields, whose exponent bias is 8 more.
#[inline(always)]
pub(super) fn e4m3_over_256(bits: u8) -> u16 {
    let (sign, magnitude) = (u16::from(bits & 0x80) << 8, u16::from(bits & 0x7F));
    sign | if magnitude == 0x7F { F16_NAN as u16 } else { magnitude << 7 }
}

/// Random bits for one element of a row. The top ones are the best mixed.
#[inline(always)]
pub(super) fn noise(row_seed: u32, column: u32) -> u32 {
    let mut bits = row_seed.wrapping_add(column.wrapping_mul(0x9E37_79B9));
    bits = (bits ^ bits >> 16).wrapping_mul(0x85EB_CA6B);
    (bits ^ bits >> 13).wrapping_mul(0xC2B2_AE35)
}

/// Adds noise to the bits that will be dropped, and drops them. The nearer neighbour is the
/// likelier result, in just the proportion that makes `value` the mean.
#[inline(always)]
pub(super) fn to_bf16_stochastically(value: f32, noise: u32) -> u16 {
    bf16_unless_nan(value, value.to_bits().wrapping_add(noise >> 16))
}

/// As [`to_bf16_stochastically`].
#[inline(always)]
pub(super) fn to_f16_stochastically(value: f32, noise: u32) -> u16 {
    // Adding the least normal number lines a subnormal's bits up with those of a normal one.
    let lifted = value.abs() + F16_LEAST_NORMAL;
    let subnormal = lifted.to_bits().wrapping_sub(F16_LEAST_NORMAL.to_bits());
    let normal = (value.to_bits() & MAGNITUDE).wrapping_sub(REBIAS);
    let fields = if value.abs() < F16_LEAST_NORMAL { subnormal } else { normal };
    signed_f16(value, fields.wrapping_add(noise >> (32 - DROPPED_BITS)) >> DROPPED_BITS)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn every_f16_and_every_tie_converts_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (from_f16(bits), f16::from_bits(bits).to_f32());
            if theirs.is_nan() {
                assert!(ours.is_nan() && from_f16(to_f16(ours)).is_nan());
                continue;
            }
            assert_eq!(ours.to_bits(), theirs.to_bits());
            let tie = ours.midpoint(from_f16(bits + 1));
            for value in [ours, tie.next_down(), tie, tie.next_up(), ours * 1.5, ours * 1e9] {
                assert!(value.is_nan() || to_f16(value) == f16::from_f32(value).to_bits());
            }
        }
    }

    #[test]
    fn stochastic_rounding_keeps_exact_values_and_is_unbiased_between_them() {
        type Round = (fn(f32, u32) -> u16, fn(u16) -> f32, u16);
        let kinds: [Round; 2] = [
            (to_f16_stochastically, from_f16, 0x7C00),
            (to_bf16_stochastically, from_bf16, 0x7F80),
        ];
        for (narrow, widen, infinity) in kinds {
            assert_eq!(narrow(f32::INFINITY, u32::MAX), infinity);
            assert!(widen(narrow(f32::NAN, u32::MAX)).is_nan());
            for bits in (0..infinity - 1).step_by(31).chain([0x3FF, 0x8001, 0x83FF, 0xBC00]) {
                let (low, high) = (widen(bits), widen(bits + 1));
                assert_eq!([0, u32::MAX].map(|noise| narrow(low, noise)), [bits; 2]);
                let results = (0..64).map(|noise| narrow(low + (high - low) / 4.0, noise << 26));
                assert!(
                    results.eq((0..64).map(|noise| bits + u16::from(noise >= 48))),
                    "{bits:#x}"
                );
            }
            let just_under_normal = narrow(F16_LEAST_NORMAL.next_down(), u32::MAX);
            assert_eq!(widen(just_under_normal), F16_LEAST_NORMAL);
        }
    }
}
