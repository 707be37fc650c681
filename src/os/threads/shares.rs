//! Cutting a range of like items into a loop's tasks.

use std::ops::Range;

use super::count;

/// Task sizes that shrink. In each round every thread gets one share, and together they are half of
/// what is left. So there are few tasks, each of which starts with nothing prefetched, and the
/// threads still end together.
#[derive(Clone, Copy)]
pub(crate) struct Shares {
    items: usize,
    threads: usize,
    rounds: usize,
}

impl Shares {
    /// For up to `threads` threads. Where there are enough items, no share has fewer than `least`.
    #[inline]
    pub(crate) fn new(items: usize, least: usize, threads: usize) -> Self {
        if threads <= 1 {
            return Self { items, threads: 1, rounds: 1 };
        }
        let threads = threads.min(count());
        let halvings = (items / threads / least.max(1)).checked_ilog2().filter(|_| threads > 1);
        Self { items, threads, rounds: 1 + halvings.unwrap_or(0) as usize }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.threads * self.rounds
    }

    /// The items of share number `share`.
    #[inline]
    pub(crate) fn get(&self, share: usize) -> Range<usize> {
        if self.threads == 1 {
            return 0..self.items;
        }
        let (round, place) = (share / self.threads, share % self.threads);
        let left = self.items >> round;
        let in_round = if round + 1 == self.rounds { left } else { left.div_ceil(2) };
        let before = |place: usize| (in_round.div_ceil(self.threads) * place).min(in_round);
        self.items - left + before(place)..self.items - left + before(place + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_every_item_once_and_are_few() {
        for items in [0, 1, 7, 64, 1000, 99_991] {
            for (threads, rounds) in [(1, 1), (2, 1), (2, 5), (3, 4), (16, 9)] {
                let shares = Shares { items, threads, rounds };
                assert!((0..shares.count()).flat_map(|share| shares.get(share)).eq(0..items));
            }
        }
        let shares = Shares::new(1 << 20, 64, usize::MAX);
        assert!(shares.count() <= 14 * count() && shares.get(shares.count() - 1).len() >= 32);
    }
}
