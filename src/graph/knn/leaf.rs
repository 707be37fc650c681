//! Distances between two small sets of points.
#![allow(unsafe_code)]

use std::ops::{Add, Mul, Sub};

use crate::tensor::Element;

/// The number of points in a full leaf.
pub(super) const LEAF: usize = 32;

/// One coordinate of every point in a leaf, or one point's distance to them all.
pub(super) type Lanes<T> = [T; LEAF];

pub(super) trait Real:
    Element + PartialOrd + Into<f64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    fn from_f64(value: f64) -> Self;
}

impl Real for f32 {
    fn from_f64(value: f64) -> Self {
        value as Self
    }
}

impl Real for f64 {
    fn from_f64(value: f64) -> Self {
        value
    }
}

/// Sets `out[a][b]` to the squared distance from point `a` of `from` to point `b` of `to`.
///
/// It sums squared differences, axis by axis. Expanding the square would be faster, but cancels
/// for points that are close together and far from the origin. Every CPU gives the same bits.
pub(super) fn distances<T: Real>(from: &[Lanes<T>], to: &[Lanes<T>], out: &mut [Lanes<T>; LEAF]) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512<T: Real>(from: &[Lanes<T>], to: &[Lanes<T>], out: &mut [Lanes<T>; LEAF]) {
            in_registers::<T, 4>(from, to, out);
        }
        #[target_feature(enable = "avx2")]
        fn avx2<T: Real>(from: &[Lanes<T>], to: &[Lanes<T>], out: &mut [Lanes<T>; LEAF]) {
            in_registers::<T, 2>(from, to, out);
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the instructions.
            return unsafe { avx512(from, to, out) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the instructions.
            return unsafe { avx2(from, to, out) };
        }
    }
    in_registers::<T, 1>(from, to, out);
}

/// Works on `POINTS` of `from` at a time: as many as leave their sums in registers.
#[inline(always)]
fn in_registers<T: Real, const POINTS: usize>(
    from: &[Lanes<T>],
    to: &[Lanes<T>],
    out: &mut [Lanes<T>; LEAF],
) {
    for (block, out) in out.as_chunks_mut::<POINTS>().0.iter_mut().enumerate() {
        let mut sums = [[T::from_f64(0.0); LEAF]; POINTS];
        for (from, to) in from.iter().zip(to) {
            for (point, sums) in sums.iter_mut().enumerate() {
                let coordinate = from[block * POINTS + point];
                for lane in 0..LEAF {
                    let gap = coordinate - to[lane];
                    sums[lane] = sums[lane] + gap * gap;
                }
            }
        }
        *out = sums;
    }
}
