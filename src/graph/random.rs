//! Random numbers that branch, so that a draw depends on its place and not on who makes it.

use crate::Result;
use crate::os::stop;

/// SplitMix64, by Steele, Lea and Flood.
#[derive(Clone, Copy)]
pub(crate) struct Random(u64);

impl Random {
    /// A generator that depends on every part of `key`.
    pub(crate) fn new(key: &[u64]) -> Self {
        key.iter().fold(Self(0), |mut random, part| Self(random.next() ^ part)).restart()
    }

    /// Scrambles the state, so that similar keys do not give similar sequences.
    #[inline]
    fn restart(mut self) -> Self {
        Self(self.next())
    }

    /// An independent generator for `index`. It does not depend on which other branches are used.
    #[inline]
    pub(crate) fn branch(self, index: u64) -> Self {
        Self(self.0 ^ index.wrapping_mul(0xd134_2543_de82_ef95)).restart()
    }

    /// One random number for each `index`, whichever others are asked for.
    #[inline]
    pub(crate) fn number(self, index: u64) -> u64 {
        self.branch(index).0
    }

    #[inline]
    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    /// One of `0..bound`, each as likely as the next to within `bound` in 2^64.
    #[inline]
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next()) * bound as u128) >> 64) as usize
    }

    /// A number between 0 and 1, and neither of those.
    #[inline]
    pub(crate) fn fraction(&mut self) -> f64 {
        ((self.next() >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// The index of an item, drawn by its weight. `sums` holds the running totals of the weights.
    #[inline]
    pub(crate) fn weighted(&mut self, sums: &[f64]) -> usize {
        let drawn = self.fraction() * sums[sums.len() - 1];
        sums[..sums.len() - 1].partition_point(|&sum| sum <= drawn)
    }

    pub(crate) fn shuffle<T>(&mut self, items: &mut [T]) -> Result<()> {
        for last in (1..items.len()).rev() {
            if last.is_multiple_of(1 << 16) {
                stop::check()?;
            }
            items.swap(last, self.below(last + 1));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_published_sequence() {
        let mut random = Random(0);
        assert_eq!([random.next(), random.next()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }
}
