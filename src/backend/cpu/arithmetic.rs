//! Loops that compute with rows are written once, and compiled here for each instruction set.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

use super::lanes::Lanes;
use super::line::{InstructionSet, LINE, Vectors};
use crate::tensor::{Float, Stored};

pub(super) const WIDE: usize = 16;
const NARROW: usize = 4;

/// A type that sums are kept in.
pub(super) trait Real:
    Pod + PartialOrd + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const FLOAT: Float;
    const ZERO: Self;
    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    fn sqrt(self) -> Self;
}

macro_rules! real {
    ($rust:ty, $float:ident) => {
        impl Real for $rust {
            const FLOAT: Float = Float::$float;
            const ZERO: Self = 0.0;
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value as _
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as _
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as _
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as _
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                self.sqrt()
            }
        }
    };
}
real!(f32, F32);
real!(f64, F64);

/// A loop over rows. Mark `run` and its closures `#[inline(always)]`, or they are compiled for the
/// oldest CPU.
pub(super) trait RowLoop {
    /// # Safety
    /// The implementing type says what its addresses must point to.
    unsafe fn run<T: Real, const N: usize, const F16_LANES: usize>(
        self,
        lanes: Lanes<T, N, F16_LANES>,
    );
}

/// Returns `closure`. Only as an argument can one be marked `#[inline(always)]`.
#[inline(always)]
pub(super) fn inlined<F>(closure: F) -> F {
    closure
}

/// What decides how a [`RowLoop`] is compiled.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    /// In a row: at least one.
    pub elements: usize,
    /// Whether to compute in `f64` and not `f32`.
    pub double: bool,
    pub instructions: InstructionSet,
}

impl Arithmetic {
    pub(super) fn new(table: Stored, elements: usize) -> Self {
        let double = table == Stored::Float(Float::F64);
        Self { elements, double, instructions: InstructionSet::best() }
    }

    /// How many chunks a row has, if it is computed in `f32`.
    pub(super) fn chunks(self) -> usize {
        match self.elements {
            ..NARROW => self.elements,
            NARROW..WIDE => self.elements.div_ceil(NARROW),
            _ => self.elements.div_ceil(WIDE),
        }
    }

    /// Room for the chunks of one row, in whole cache lines.
    pub(super) fn buffer_bytes(self) -> usize {
        self.elements.div_ceil(WIDE).saturating_mul(if self.double { 2 * LINE } else { LINE })
    }

    /// # Safety
    /// As for [`RowLoop::run`].
    pub(super) unsafe fn run(self, work: impl RowLoop) {
        // SAFETY: each arm's rows are at least a chunk wide, and the caller answers for the loop.
        unsafe {
            match (self.double, self.elements) {
                (true, elements @ 1..NARROW) => portable::<f64, 1>(work, elements),
                (true, elements @ NARROW..) => portable::<f64, NARROW>(work, elements),
                _ => self.run_in_f32(work),
            }
        }
    }

    /// # Safety
    /// As for [`RowLoop::run`].
    pub(super) unsafe fn run_in_f32(self, work: impl RowLoop) {
        let elements = self.elements;
        // SAFETY: as in `run`, and an `InstructionSet` proves that the CPU has its instructions.
        unsafe {
            match (elements, self.instructions.0) {
                (0, _) => unreachable!("rows of no elements need no arithmetic"),
                (1..NARROW, _) => portable::<f32, 1>(work, elements),
                (NARROW..WIDE, _) => portable::<f32, NARROW>(work, elements),
                (_, Vectors::Portable) => portable::<f32, WIDE>(work, elements),
                #[cfg(target_arch = "x86_64")]
                (_, Vectors::Avx2) => avx2(work, elements),
                #[cfg(target_arch = "x86_64")]
                (_, Vectors::Avx512) => avx512(work, elements),
            }
        }
    }
}

#[inline(never)]
unsafe fn portable<T: Real, const N: usize>(work: impl RowLoop, elements: usize) {
    // SAFETY: the caller meets the conditions of `Arithmetic::run`.
    unsafe { work.run(Lanes::<T, N, 0>::new(elements)) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn avx2(work: impl RowLoop, elements: usize) {
    // SAFETY: the caller meets the conditions of `Arithmetic::run`.
    unsafe { work.run(Lanes::<f32, WIDE, 8>::new(elements)) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,f16c")]
unsafe fn avx512(work: impl RowLoop, elements: usize) {
    // SAFETY: the caller meets the conditions of `Arithmetic::run`.
    unsafe { work.run(Lanes::<f32, WIDE, 16>::new(elements)) }
}
