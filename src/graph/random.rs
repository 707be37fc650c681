//! Random numbers that a seed fixes in every release, which no general library promises.

/// SplitMix64, by Steele, Lea and Flood.
pub(crate) struct Random(u64);

impl Random {
    /// A generator that depends on every part of `key`.
    pub(crate) fn new(key: &[u64]) -> Self {
        key.iter().fold(Self(0), |mut random, part| Self(random.next() ^ part)).restart()
    }

    /// Neighbouring states would otherwise follow from neighbouring keys.
    fn restart(mut self) -> Self {
        Self(self.next())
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

    pub(crate) fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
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
