//! Counting nodes in bins of neighbouring ids, before the highest id is known.

/// Bin `b` counts the ids from `b << shift` on. The bins widen as higher ids arrive.
#[derive(Clone)]
pub(super) struct Tally {
    pub shift: u32,
    /// Its length is a power of two, and at least 2.
    pub counts: Vec<usize>,
}

impl Tally {
    pub(super) fn new(bins: usize) -> Self {
        Self { shift: 0, counts: vec![0; bins] }
    }

    /// Widens the bins until one of them takes `id`.
    pub(super) fn cover(&mut self, id: u64) {
        let bins = self.counts.len();
        while id >> self.shift >= bins as u64 {
            for bin in 0..bins / 2 {
                self.counts[bin] = self.counts[2 * bin] + self.counts[2 * bin + 1];
            }
            self.counts[bins / 2..].fill(0);
            self.shift += 1;
        }
    }

    /// The `ids` must be covered.
    #[inline]
    pub(super) fn count(&mut self, ids: impl Iterator<Item = u64>) {
        ids.for_each(|id| self.counts[(id >> self.shift) as usize] += 1);
    }

    /// `other` must have as many bins.
    pub(super) fn add(&mut self, other: &Self) {
        self.cover((other.counts.len() as u64 - 1) << other.shift);
        for (bin, count) in other.counts.iter().enumerate() {
            self.counts[bin >> (self.shift - other.shift)] += count;
        }
    }
}
