//! Reading and writing rows of numbers a vector at a time.
//!
//! A row is read in chunks of `N` numbers, as arrays, which the compiler keeps in vector registers.
//! Where `N` does not divide the row, the last chunk overlaps the one before, so no loop has a tail:
//!
//! ```text
//! row      0 1 2 3 4 5 6 7 8 9
//! chunks  [0 1 2 3|4 5 6 7]
//!                     [6 7 8 9]
//! ```
//!
//! `N` follows from the row's width alone and nothing is fused, so every CPU gives the same bits.

use std::hint::black_box;
use std::marker::PhantomData;
#[cfg(target_arch = "x86_64")]
use std::{arch::x86_64 as x86, mem::transmute};

use bytemuck::Pod;
#[cfg(target_arch = "x86_64")]
use bytemuck::cast;

use super::arithmetic::Real;
use super::floats;
use crate::tensor::{Float, SCALE_BYTES, Stored};

/// Reads and writes rows of one width. Holding one proves that they have at least `N` elements, and
/// that the CPU converts `F16_LANES` values of `f16` in one instruction: 0, 8 (AVX2) or 16 (AVX-512).
#[derive(Clone, Copy)]
pub(super) struct Lanes<T, const N: usize, const F16_LANES: usize> {
    elements: usize,
    real: PhantomData<T>,
}

/// A value that starts a cache line. A load waits far longer for a store that spans two.
#[repr(align(64))]
struct Aligned<T>(T);

/// Evaluates `$body` with the [`Stored`] called `$from` as a constant, so that each type gets a loop
/// of its own.
macro_rules! with_constant {
    ($from:ident => $body:expr) => {
        with_constant!($from => $body;
            Float(Float::F32), Float(Float::F64), Float(Float::F16), Float(Float::BF16),
            E5M2, E4M3, Int8Rowwise)
    };
    ($from:ident => $body:expr; $($variant:ident $(($float:path))?),*) => {
        match $from {
            $(Stored::$variant $(($float))? => {
                let $from = Stored::$variant $(($float))?;
                $body
            })*
        }
    };
}

/// Sets each lane of `chunk` to `value(lane, its old value)`.
#[inline(always)]
pub(super) fn update<T: Copy, const N: usize>(chunk: &mut [T; N], value: impl Fn(usize, T) -> T) {
    let mut lanes = *chunk;
    for (lane, number) in lanes.iter_mut().enumerate() {
        *number = value(lane, *number);
    }
    *chunk = lanes;
    // The empty assembly keeps the compiler from vectorising across chunks, with one lane of each
    // in a vector, which is slow.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
fn map<A: Copy, B: Pod, const N: usize>(chunk: [A; N], convert: impl Fn(A) -> B) -> [B; N] {
    let mut converted = [B::zeroed(); N];
    for lane in 0..N {
        converted[lane] = convert(chunk[lane]);
    }
    converted
}

impl<T: Real, const N: usize, const F16_LANES: usize> Lanes<T, N, F16_LANES> {
    /// # Safety
    /// `elements` must be at least `N`. The CPU must have the instructions that `F16_LANES` stands for.
    #[inline(always)]
    pub(super) unsafe fn new(elements: usize) -> Self {
        Self { elements, real: PhantomData }
    }

    #[inline(always)]
    pub(super) fn elements(self) -> usize {
        self.elements
    }

    /// One row's chunks, in an aligned buffer of `Arithmetic::buffer_bytes`.
    #[inline(always)]
    pub(super) fn chunks(self, buffer: &mut [u8]) -> &mut [[T; N]] {
        &mut bytemuck::cast_slice_mut(buffer).as_chunks_mut().0[..self.elements.div_ceil(N)]
    }

    /// The column at which a chunk starts. The last chunk is moved back to end with the row.
    #[inline(always)]
    pub(super) fn first_column(self, chunk: usize) -> usize {
        (chunk * N).min(self.elements - N)
    }

    /// The mean of the squares of a row's elements.
    #[inline(always)]
    pub(super) fn mean_square(self, chunks: &[[T; N]]) -> T {
        let (last, others) = chunks.split_last().expect("a row has a chunk");
        // The value is hidden from the compiler and signed. Otherwise the compiler treats the first
        // and last lanes apart, and splits vectors.
        let repeated = black_box((chunks.len() * N - self.elements) as i32);
        let mut sums = *last;
        update(&mut sums, |lane, x| if (lane as i32) < repeated { T::ZERO } else { x * x });
        for chunk in others {
            update(&mut sums, |lane, sum| sum + chunk[lane] * chunk[lane]);
        }
        // Otherwise the compiler works back from the single sum below, and uses narrow vectors above.
        let Aligned(mut sums) = black_box(Aligned(sums));
        let mut half = N / 2;
        while half > 0 {
            (0..half).for_each(|lane| sums[lane] = sums[lane] + sums[lane + half]);
            half /= 2;
        }
        sums[0] / T::from_f64(self.elements as f64)
    }

    /// Calls `merge` with each of `chunks`, the row's values for it, and their first column.
    ///
    /// # Safety
    /// `row` must be readable for a row that is stored as `from`, at any alignment.
    #[inline(always)]
    pub(super) unsafe fn read(
        self,
        from: Stored,
        row: *const u8,
        chunks: &mut [[T; N]],
        merge: impl FnMut(&mut [T; N], [T; N], usize),
    ) {
        // SAFETY: the caller vouches for the row, and `chunks` has an item for each of its chunks.
        unsafe { self.read_beside(from, row, chunks.iter_mut(), merge) }
    }

    /// Like [`read`](Self::read), with any item for each chunk.
    ///
    /// # Safety
    /// As for [`read`](Self::read), and there must be an item for each chunk.
    #[inline(always)]
    pub(super) unsafe fn read_beside<Chunk>(
        self,
        from: Stored,
        row: *const u8,
        chunks: impl ExactSizeIterator<Item = Chunk>,
        mut merge: impl FnMut(Chunk, [T; N], usize),
    ) {
        let count = chunks.len();
        with_constant!(from => for (index, chunk) in chunks.enumerate() {
            let column = if index + 1 == count { self.elements - N } else { index * N };
            // SAFETY: only a row's last chunk can have fewer than `N` elements from `index * N` on.
            merge(chunk, unsafe { self.read_chunk(from, row, column) }, column);
        })
    }

    /// # Safety
    /// `row` must be stored as `from`, and be readable as far as `N` elements from `column` on.
    // Unoptimised, every copy would keep the arms of all the types.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn read_chunk(self, from: Stored, row: *const u8, column: usize) -> [T; N] {
        #[inline(always)]
        unsafe fn get<E, const N: usize>(elements: *const u8, column: usize) -> [E; N] {
            // SAFETY: the caller of `read_chunk` vouches for `N` elements from `column` on.
            unsafe { elements.cast::<E>().add(column).cast::<[E; N]>().read_unaligned() }
        }
        // SAFETY: each arm reads `N` elements of its own type, and a quantised row starts with its scale.
        unsafe {
            match from {
                Stored::Float(Float::F32) => map(get(row, column), T::from_f32),
                Stored::Float(Float::F64) => map(get(row, column), T::from_f64),
                Stored::Float(Float::F16) => self.widen_f16(get(row, column)),
                Stored::Float(Float::BF16) => {
                    map(get(row, column), |x| T::from_f32(floats::from_bf16(x)))
                }
                Stored::E5M2 => self.widen_f16(map(get(row, column), |x: u8| u16::from(x) << 8)),
                Stored::E4M3 => {
                    let over_256 = self.widen_f16(map(get(row, column), floats::e4m3_over_256));
                    map(over_256, |x| x * T::from_f32(256.0))
                }
                Stored::Int8Rowwise => {
                    let scale = row.cast::<f32>().read_unaligned();
                    map(get(row.add(SCALE_BYTES), column), |x: i8| {
                        T::from_f32(f32::from(x) * scale)
                    })
                }
            }
        }
    }

    /// # Safety
    /// As for [`read`](Self::read).
    #[inline(always)]
    pub(super) unsafe fn load(self, from: Float, row: *const u8, chunks: &mut [[T; N]]) {
        // SAFETY: `load` requires of its caller what `read` does.
        unsafe { self.read(Stored::Float(from), row, chunks, |chunk, values, _| *chunk = values) }
    }

    /// Writes `chunks` as a row of `to`. A 16-bit float is rounded stochastically if there is a
    /// `row_seed`, and everything else to nearest.
    ///
    /// # Safety
    /// `row` must be writable for a row of `to`, at any alignment.
    #[inline(always)]
    pub(super) unsafe fn store(
        self,
        to: Float,
        row: *mut u8,
        chunks: &[[T; N]],
        row_seed: Option<u32>,
    ) {
        for (index, &values) in chunks.iter().enumerate() {
            // SAFETY: `first_column` leaves `N` elements of the row to write.
            unsafe { self.store_chunk(to, row, self.first_column(index), values, row_seed) };
        }
    }

    /// Replaces each chunk of a row with `change(its values, its chunk of others)`, rounded as
    /// [`store`](Self::store) does.
    ///
    /// # Safety
    /// `row` must be readable and writable for a row of `float`, at any alignment.
    #[inline(always)]
    pub(super) unsafe fn modify(
        self,
        float: Float,
        row: *mut u8,
        others: &[[T; N]],
        row_seed: Option<u32>,
        change: impl Fn(T, T) -> T,
    ) {
        let (last, others) = others.split_last().expect("a row has a chunk");
        let (from, last_column) = (Stored::Float(float), self.elements - N);
        // SAFETY: every chunk lies within the row.
        with_constant!(from => unsafe {
            let Stored::Float(float) = from else { unreachable!("it was made from a float") };
            // The last chunk may overlap the one before, so it is read before that is written.
            let mut last_values = self.read_chunk(from, row, last_column);
            for (index, other) in others.iter().enumerate() {
                let mut values = self.read_chunk(from, row, index * N);
                update(&mut values, |lane, value| change(value, other[lane]));
                self.store_chunk(float, row, index * N, values, row_seed);
            }
            update(&mut last_values, |lane, value| change(value, last[lane]));
            self.store_chunk(float, row, last_column, last_values, row_seed);
        })
    }

    /// # Safety
    /// `row` must be writable for `N` elements of `to` from `column` on.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn store_chunk(
        self,
        to: Float,
        row: *mut u8,
        column: usize,
        values: [T; N],
        row_seed: Option<u32>,
    ) {
        #[inline(always)]
        unsafe fn put<E, const N: usize>(row: *mut u8, column: usize, elements: [E; N]) {
            // SAFETY: the caller of `store_chunk` vouches for `N` elements from `column` on.
            unsafe { row.cast::<E>().add(column).cast::<[E; N]>().write_unaligned(elements) }
        }
        // SAFETY: each arm writes `N` elements of its own type.
        unsafe {
            match (to, row_seed) {
                (Float::F32, _) => put(row, column, map(values, T::to_f32)),
                (Float::F64, _) => put(row, column, map(values, T::to_f64)),
                (Float::F16, None) => put(row, column, self.narrow_f16(values)),
                (Float::BF16, None) => {
                    put(row, column, map(values, |x| floats::to_bf16(x.to_f32())))
                }
                (Float::F16, Some(seed)) => put(
                    row,
                    column,
                    with_noise(values, seed, column, floats::to_f16_stochastically),
                ),
                (Float::BF16, Some(seed)) => put(
                    row,
                    column,
                    with_noise(values, seed, column, floats::to_bf16_stochastically),
                ),
            }
        }
    }

    #[inline(always)]
    fn widen_f16(self, bits: [u16; N]) -> [T; N] {
        let values: [f32; N] = match F16_LANES {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `self` proves that the CPU has the instruction.
            8 => map_vectors::<_, _, N, 8>(
                bits,
                #[inline(always)]
                |x| unsafe { cast(x86::_mm256_cvtph_ps(cast(x))) },
            ),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            16 => map_vectors::<_, _, N, 16>(
                bits,
                #[inline(always)]
                |x| unsafe { transmute::<x86::__m512, _>(x86::_mm512_cvtph_ps(cast(x))) },
            ),
            _ => map(bits, floats::from_f16),
        };
        map(values, T::from_f32)
    }

    #[inline(always)]
    fn narrow_f16(self, values: [T; N]) -> [u16; N] {
        let values = map(values, T::to_f32);
        match F16_LANES {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `self` proves that the CPU has the instruction.
            8 => map_vectors::<_, _, N, 8>(
                values,
                #[inline(always)]
                |x| unsafe {
                    cast(x86::_mm256_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(cast(x)))
                },
            ),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            16 => map_vectors::<_, _, N, 16>(
                values,
                #[inline(always)]
                |x| unsafe {
                    let x = transmute::<[f32; 16], x86::__m512>(x);
                    cast(x86::_mm512_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(x))
                },
            ),
            _ => map(values, floats::to_f16),
        }
    }
}

/// Like [`map`], `M` lanes at a time.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn map_vectors<A: Copy, B: Pod, const N: usize, const M: usize>(
    chunk: [A; N],
    convert: impl Fn([A; M]) -> [B; M],
) -> [B; N] {
    let mut converted = [B::zeroed(); N];
    for (to, &from) in converted.as_chunks_mut().0.iter_mut().zip(chunk.as_chunks().0) {
        *to = convert(from);
    }
    converted
}

#[inline(always)]
fn with_noise<T: Real, const N: usize>(
    values: [T; N],
    row_seed: u32,
    first_column: usize,
    narrow: impl Fn(f32, u32) -> u16,
) -> [u16; N] {
    let mut bits = [0; N];
    for lane in 0..N {
        let column = (first_column as u32).wrapping_add(lane as u32);
        bits[lane] = narrow(values[lane].to_f32(), floats::noise(row_seed, column));
    }
    bits
}
