//! A new row's values, as a function of the seed and the id alone.
//!
//! Only IEEE additions, multiplications, divisions and roots are used, and no function of the C
//! library. So every machine gives the same bits, and the loops become vector code.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2};

use super::Init;
use crate::backend::rule::split_seed;

/// Values are made in pairs, this many pairs at a time.
const LANES: usize = 16;

#[inline(always)]
pub(super) fn fill(row: &mut [f32], init: Init, seed: u64, fingerprint: u64) {
    let own_seed = split_seed(split_seed(seed, 0), fingerprint);
    for (number, values) in row.chunks_mut(2 * LANES).enumerate() {
        let (mut a, mut b, mut made) = ([0; LANES], [0; LANES], [0.0; 2 * LANES]);
        for lane in 0..LANES {
            let bits = split_seed(own_seed, (number * LANES + lane) as u64);
            (a[lane], b[lane]) = (bits as u32, (bits >> 32) as u32);
        }
        match init {
            Init::Normal { std } => {
                for lane in 0..LANES {
                    let (x, y) = normal_pair(a[lane], b[lane]);
                    // Adding zero turns the -0 of a deviation of 0 into 0.
                    (made[lane], made[LANES + lane]) = (x * std + 0.0, y * std + 0.0);
                }
            }
            Init::Uniform { low, high } => {
                let between = |bits| (low + (high - low) * fraction(bits)).min(high);
                for lane in 0..LANES {
                    (made[lane], made[LANES + lane]) = (between(a[lane]), between(b[lane]));
                }
            }
        }
        match <&mut [f32; 2 * LANES]>::try_from(&mut *values) {
            Ok(whole) => *whole = made,
            Err(_) => values.copy_from_slice(&made[..values.len()]),
        }
    }
}

/// In [0, 1), from the highest 24 bits.
#[inline(always)]
fn fraction(bits: u32) -> f32 {
    (bits >> 8) as i32 as f32 / (1 << 24) as f32
}

/// Box and Muller's transform. The angle lies in the right half-plane, and a spare bit mirrors it.
#[inline(always)]
fn normal_pair(a: u32, b: u32) -> (f32, f32) {
    let radius = (-2.0 * ln(1.0 - fraction(a))).sqrt();
    let (sine, cosine) = sine_and_cosine((2.0 * fraction(b) - 1.0) * FRAC_PI_2);
    (radius * f32::from_bits(cosine.to_bits() ^ b << 31), radius * sine)
}

/// For `x` in (0, 1]. It is 2^e m with m near 1, and ln m is 2 atanh((m - 1) / (m + 1)).
#[inline(always)]
fn ln(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let t = (m - 1.0) / (m + 1.0);
    exponent as f32 * LN_2 + 2.0 * t * series(t * t, [1.0, 1.0 / 3.0, 1.0 / 5.0, 1.0 / 7.0])
}

/// Taylor's series, for angles up to a quarter turn.
#[inline(always)]
fn sine_and_cosine(x: f32) -> (f32, f32) {
    let sine = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
    let cosine = [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3_628_800.0];
    (x * series(x * x, sine), series(x * x, cosine))
}

#[inline(always)]
fn series<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1].iter().rev().fold(coefficients[N - 1], |sum, next| sum * x + next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_are_close_to_the_c_librarys_functions() {
        for step in 1..=4096 {
            let x = step as f32 / 4096.0;
            assert!((ln(x) - x.ln()).abs() < 2e-6, "{x}");
            let angle = (2.0 * x - 1.0) * FRAC_PI_2;
            let (sine, cosine) = sine_and_cosine(angle);
            assert!((sine - angle.sin()).abs() + (cosine - angle.cos()).abs() < 1e-5, "{x}");
        }
    }

    #[test]
    fn the_extreme_bits_give_finite_values() {
        for (x, y) in [0, u32::MAX].map(|bits| normal_pair(bits, bits)) {
            assert!(x.hypot(y) < 6.0, "{x} {y}");
        }
    }
}
