//! Writing and adding to rows by id.

use std::mem::MaybeUninit;

use super::ahead::rows_ahead;
use super::line::{LINE, Prefetcher};
use super::{HostRows, InstructionSet};
use crate::backend::interface::{Number, Update};
use crate::os::threads;
use crate::tensor::{Float, NO_ROW};

/// A thread scans this many ids at a time for its rows.
const BLOCK_IDS: usize = 2048;

/// Updates row `rows[i]` of `table` with row `i` of `values`, skipping [`NO_ROW`].
///
/// Each table row belongs to one thread, which takes the ids in order. So a repeated id's last row
/// is the one written, and sums come out the same on any number of threads.
///
/// # Safety
/// `rows` must be rows of `table`, which nothing else touches meanwhile. `values` must have a row of
/// the same size for each, outside the table.
pub(crate) unsafe fn scatter(table: HostRows, rows: &[u64], values: HostRows, update: Update) {
    threads::for_bytes(rows.len().saturating_mul(table.row_bytes.max(LINE)), |worthwhile| {
        let owners = if worthwhile > 1 { worthwhile.min(threads::count()) } else { 1 };
        threads::for_each(owners, owners, |me| {
            let mut picked = [MaybeUninit::<u16>::uninit(); BLOCK_IDS];
            for (block, rows) in rows.chunks(BLOCK_IDS).enumerate() {
                let mut count = 0;
                // Branchless: a branch on the owner would often be mispredicted.
                for (index, &row) in rows.iter().enumerate() {
                    picked[count].write(index as u16);
                    count += usize::from((row != NO_ROW) & (owner(row, owners) == me));
                }
                let values = HostRows { start: values.row(block * BLOCK_IDS), ..values };
                // SAFETY: `count` were written. Their rows are the table's, `owner` gave them to
                // this thread alone, and the values have a row for each index.
                unsafe {
                    let indices = std::slice::from_raw_parts(picked.as_ptr().cast(), count);
                    Picked { table, rows, values, indices }.apply(update);
                }
            }
        });
    });
}

/// The thread that writes `row`. A hash spreads any pattern of ids evenly, and runs of 16 rows stay
/// together so that threads share few cache lines.
#[inline(always)]
fn owner(row: u64, owners: usize) -> usize {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let hash = (row / 16).wrapping_mul(GOLDEN_RATIO) >> 32;
    ((hash * owners as u64) >> 32) as usize
}

/// The `indices` of `rows` and `values` that are one thread's.
struct Picked<'a> {
    table: HostRows,
    rows: &'a [u64],
    values: HostRows,
    indices: &'a [u16],
}

impl Picked<'_> {
    /// # Safety
    /// As for [`scatter`], and no other thread may have the picked rows.
    unsafe fn apply(&self, update: Update) {
        let bytes = self.table.row_bytes;
        // SAFETY: each address has that many bytes, and the two do not overlap.
        unsafe {
            let Update::Add(number) = update else {
                return self.for_each(|row, value| value.copy_to_nonoverlapping(row, bytes));
            };
            match number {
                Number::Float(Float::F64) => self.add(|a: f64, b| a + b),
                Number::Float(Float::F32) => self.add(|a: f32, b| a + b),
                Number::Float(Float::F16 | Float::BF16) => {
                    unreachable!("a step adds these, in f32")
                }
                Number::Integer { bytes: 1 } => self.add(u8::wrapping_add),
                Number::Integer { bytes: 2 } => self.add(u16::wrapping_add),
                Number::Integer { bytes: 4 } => self.add(u32::wrapping_add),
                Number::Integer { .. } => self.add(u64::wrapping_add),
            }
        }
    }

    /// # Safety
    /// As for [`apply`](Self::apply), and the rows must hold `T`.
    unsafe fn add<T: Copy>(&self, sum: impl Fn(T, T) -> T + Copy) {
        let elements = self.table.row_bytes / size_of::<T>();
        InstructionSet::best().enable(
            #[inline(always)]
            || {
                self.for_each(
                    #[inline(always)]
                    |row, value| {
                        // SAFETY: each call ends within the row, on both sides.
                        unsafe {
                            let (row, value) = (row.cast(), value.cast());
                            let at = add_chunks::<T, 16>(row, value, 0, elements, sum);
                            let at = add_chunks::<T, 4>(row, value, at, elements, sum);
                            add_chunks::<T, 1>(row, value, at, elements, sum);
                        }
                    },
                );
            },
        );
    }

    /// Calls `change` with each row and its value, while prefetching the next.
    #[inline(always)]
    fn for_each(&self, change: impl Fn(*mut u8, *const u8)) {
        let &Self { table, rows, values, indices } = self;
        let (prefetcher, lead) = (Prefetcher::new(), rows_ahead(2 * table.row_bytes));
        let pair =
            |index: u16| (table.row(rows[index as usize] as usize), values.row(index.into()));
        for step in 0..indices.len() + lead {
            if let Some((row, value)) = indices.get(step).copied().map(pair) {
                prefetcher.for_writing().ask_for_row(row, table.row_bytes);
                prefetcher.ask_for_row(value, table.row_bytes);
            }
            if let Some((row, value)) = step.checked_sub(lead).map(|at| pair(indices[at])) {
                change(row, value);
            }
        }
    }
}

/// Adds `N` elements at a time from `at` on, and returns where fewer are left before `end`.
///
/// # Safety
/// `row` must be writable and `value` readable for `end` elements, at any alignment.
#[inline(always)]
unsafe fn add_chunks<T: Copy, const N: usize>(
    row: *mut T,
    value: *const T,
    mut at: usize,
    end: usize,
    sum: impl Fn(T, T) -> T,
) -> usize {
    while at + N <= end {
        // SAFETY: the chunk ends by `end`.
        unsafe {
            let (row, more) = (row.add(at).cast::<[T; N]>(), value.add(at).cast::<[T; N]>());
            let (mut chunk, more) = (row.read_unaligned(), more.read_unaligned());
            super::lanes::update(&mut chunk, |lane, old| sum(old, more[lane]));
            row.write_unaligned(chunk);
        }
        at += N;
    }
    at
}
