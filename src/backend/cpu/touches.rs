//! A step's ids, sorted by row so that each row's gradients lie together, in the order of the ids.

use std::ops::Range;

use crate::Result;
use crate::backend::bags::Offsets;
use crate::error::invalid;
use crate::memory::{Pooled, fallible};
use crate::os::threads;
use crate::tensor::NO_ROW;

/// The counts of one digit fit the first-level cache, with a line of output for each.
const MOST_DIGIT_BITS: u32 = 11;
/// Fewer keys are sorted faster by comparing them.
const LEAST_RADIX_KEYS: usize = 128;
const KEYS_PER_THREAD: usize = 8 << 10;

/// For each id that names a row, a key that holds the row above the id's *place*: its position or,
/// where that is all that its gradient depends on, its bag.
pub(super) struct Touches {
    keys: Pooled,
    len: usize,
    pub packing: Packing,
}

/// How a key divides into a row and a place.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    place_bits: u32,
}

impl Packing {
    #[inline(always)]
    pub(super) fn row(self, key: u64) -> usize {
        (key >> self.place_bits) as usize
    }

    #[inline(always)]
    pub(super) fn place(self, key: u64) -> usize {
        (key & ((1 << self.place_bits) - 1)) as usize
    }
}

impl Touches {
    /// `rows` are rows of a table of `table_rows`, or [`NO_ROW`]. The padding row is left out.
    /// With `bags`, places are bags.
    pub(super) fn new(
        rows: &[u64],
        bags: Option<&Offsets>,
        padding_row: Option<u64>,
        table_rows: usize,
        threads: usize,
    ) -> Result<Self> {
        let bits = |count: usize| count.next_power_of_two().ilog2();
        let (row_bits, place_bits) =
            (bits(table_rows), bits(bags.map_or(rows.len(), Offsets::bags)));
        let most_bits = (u64::BITS - row_bits).min(u32::BITS - 1);
        if place_bits.max(bits(rows.len())) > most_bits {
            return Err(invalid!("a step on this table takes at most 2^{most_bits} ids or bags"));
        }
        let mut touches = Self {
            keys: Pooled::take(size_of_val(rows))?,
            len: 0,
            packing: Packing { place_bits },
        };
        let (keys, mut len) = (bytemuck::cast_slice_mut(touches.keys.bytes_mut()), 0);
        let padding_row = padding_row.unwrap_or(NO_ROW);
        let mut push = |place: usize, row: u64| {
            keys[len] = row << place_bits | place as u64;
            len += usize::from((row != NO_ROW) & (row != padding_row));
        };
        match bags {
            Some(bags) => (0..bags.bags())
                .for_each(|bag| rows[bags.positions(bag)].iter().for_each(|&row| push(bag, row))),
            None => rows.iter().enumerate().for_each(|(position, &row)| push(position, row)),
        }
        touches.len = len;
        match len < LEAST_RADIX_KEYS {
            true => keys[..len].sort_unstable(),
            false => touches.sort_by_digits(row_bits, threads)?,
        }
        Ok(touches)
    }

    fn sort_by_digits(&mut self, row_bits: u32, threads: usize) -> Result<()> {
        let mut sorted = Pooled::take(self.keys.bytes().len())?;
        // A pass also walks every value of its digit, so few keys get short digits.
        let passes = row_bits.div_ceil(MOST_DIGIT_BITS.min(self.len.ilog2() + 1));
        let parts = (self.len / KEYS_PER_THREAD).clamp(1, threads);
        for pass in 0..passes {
            let bits = row_bits.div_ceil(passes);
            let digit = Digit { shift: self.packing.place_bits + pass * bits, values: 1 << bits };
            let to = &mut bytemuck::cast_slice_mut(sorted.bytes_mut())[..self.len];
            digit.sort(self.keys(), to, parts)?;
            std::mem::swap(&mut self.keys, &mut sorted);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn keys(&self) -> &[u64] {
        &bytemuck::cast_slice(self.keys.bytes())[..self.len]
    }

    /// The keys of the rows whose first key is at one of `indices`.
    pub(super) fn whole_rows(&self, indices: Range<usize>) -> &[u64] {
        let keys = self.keys();
        let next_row = |index: usize| match index.min(keys.len()).checked_sub(1) {
            Some(before) => {
                keys.partition_point(|&key| self.packing.row(key) <= self.packing.row(keys[before]))
            }
            None => 0,
        };
        &keys[next_row(indices.start)..next_row(indices.end)]
    }
}

/// Some of the bits of a key.
#[derive(Clone, Copy)]
struct Digit {
    shift: u32,
    values: usize,
}

/// An output that threads fill at places of their own.
struct Places(*mut u64);

// SAFETY: it is only an address; `Digit::sort` says why no two threads write one place.
unsafe impl Sync for Places {}

impl Digit {
    #[inline(always)]
    fn of(self, key: u64) -> usize {
        (key >> self.shift) as usize & (self.values - 1)
    }

    /// Copies `keys` to `sorted` in the order of this digit. The sort is stable.
    fn sort(self, keys: &[u64], sorted: &mut [u64], parts: usize) -> Result<()> {
        assert!(keys.len() == sorted.len() && u32::try_from(keys.len()).is_ok());
        let part = |part: usize| &keys[keys.len() * part / parts..keys.len() * (part + 1) / parts];
        let mut next = fallible::zeroed::<u32>(parts * self.values)?;
        threads::for_each_chunk(&mut next, self.values, |index, counts| {
            let digit = self;
            part(index).iter().for_each(|&key| counts[digit.of(key)] += 1);
        });
        let mut start = 0;
        for value in 0..self.values {
            for part in 0..parts {
                start += std::mem::replace(&mut next[part * self.values + value], start);
            }
        }
        let sorted = &Places(sorted.as_mut_ptr());
        threads::for_each_chunk(&mut next, self.values, |index, next| {
            let (digit, sorted) = (self, sorted.0);
            for &key in part(index) {
                let place = &mut next[digit.of(key)];
                // SAFETY: the counts gave each part, for each value, a range of the output that is
                // its own and is as long as it has keys with that value.
                unsafe { sorted.add(*place as usize).write(key) };
                *place += 1;
            }
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_sorted_and_no_cut_parts_a_row() {
        let mut random = fastrand::Rng::with_seed(1);
        for (ids, table_rows) in [(0, 0), (90, 7), (600, 1), (3000, 1 << 40), (70_000, 5000)] {
            let mut row = || if random.u8(..9) == 0 { NO_ROW } else { random.u64(..table_rows) };
            let rows: Vec<_> = (0..ids).map(|_| row()).collect();
            let mut expected: Vec<_> = rows.iter().map(|&row| row as usize).zip(0..).collect();
            expected.retain(|&(row, _)| row as u64 != NO_ROW);
            expected.sort();

            let touches = Touches::new(&rows, None, None, table_rows as usize, 3).unwrap();
            let runs = (0..ids).step_by(50).map(|first| touches.whole_rows(first..first + 50));
            let keys = runs
                .clone()
                .flatten()
                .map(|&key| (touches.packing.row(key), touches.packing.place(key)));
            assert!(keys.eq(expected));
            let runs: Vec<_> = runs.filter(|run| !run.is_empty()).collect();
            let row_of = |key: Option<&u64>| touches.packing.row(*key.unwrap());
            assert!(runs.windows(2).all(|pair| row_of(pair[0].last()) < row_of(pair[1].first())));
        }
    }
}
