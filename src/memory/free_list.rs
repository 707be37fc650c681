//! Idle blocks of memory kept for reuse, within a bound.

use std::collections::VecDeque;

/// Keeps the search short.
const MOST_BLOCKS: usize = 256;

/// The size to allocate for `bytes`: at most an eighth more, so that batches of slightly different
/// sizes share blocks.
pub(crate) fn size_class(bytes: usize) -> usize {
    let step = 1 << bytes.max(8).ilog2().saturating_sub(3);
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

/// Blocks with their capacities, the longest idle first.
pub(crate) struct FreeList<B> {
    blocks: VecDeque<(usize, B)>,
    bytes: usize,
    most_bytes: usize,
}

impl<B> FreeList<B> {
    pub(crate) fn new(most_bytes: usize) -> Self {
        Self { blocks: VecDeque::new(), bytes: 0, most_bytes }
    }

    /// The smallest block that holds `bytes` and wastes at most as much again, among those that
    /// `suits` accepts. Ties go to the newest, which may still be in cache.
    pub(crate) fn take(&mut self, bytes: usize, suits: impl Fn(&B) -> bool) -> Option<B> {
        let fits = bytes..=bytes.saturating_mul(2);
        let (index, _) = (self.blocks.iter().enumerate().rev())
            .filter(|(_, (capacity, block))| fits.contains(capacity) && suits(block))
            .min_by_key(|(_, (capacity, _))| *capacity)?;
        self.remove(index)
    }

    /// The block that has been idle longest among those that [`take`](Self::take) would look at.
    pub(crate) fn take_oldest(&mut self, bytes: usize) -> Option<B> {
        let fits = bytes..=bytes.saturating_mul(2);
        self.remove(self.blocks.iter().position(|(capacity, _)| fits.contains(capacity))?)
    }

    /// Whether one more block could be kept with room to spare for those that are in use.
    pub(crate) fn has_room_for(&self, capacity: usize) -> bool {
        self.bytes.saturating_add(capacity) <= self.most_bytes / 2
            && self.blocks.len() < MOST_BLOCKS / 2
    }

    /// Blocks above a lowered limit go at the next [`put`](Self::put).
    pub(crate) fn set_limit(&mut self, most_bytes: usize) {
        self.most_bytes = most_bytes;
    }

    /// Keeps `block`. Returns those that no longer fit, to be freed outside the caller's lock.
    #[must_use]
    pub(crate) fn put(&mut self, capacity: usize, block: B) -> Vec<B> {
        if capacity > self.most_bytes {
            return vec![block];
        }
        self.blocks.push_back((capacity, block));
        self.bytes += capacity;
        let mut evicted = Vec::new();
        while self.bytes > self.most_bytes || self.blocks.len() > MOST_BLOCKS {
            evicted.extend(self.remove(0));
        }
        evicted
    }

    #[must_use]
    pub(crate) fn take_all(&mut self) -> Vec<B> {
        std::iter::from_fn(|| self.remove(0)).collect()
    }

    fn remove(&mut self, index: usize) -> Option<B> {
        let (capacity, block) = self.blocks.remove(index)?;
        self.bytes -= capacity;
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_adds_at_most_an_eighth() {
        for bytes in (0..5000).chain([1 << 30, (1 << 30) + 1, usize::MAX]) {
            assert!((0..=bytes / 8).contains(&(size_class(bytes) - bytes)), "{bytes}");
        }
        assert_eq!(size_class(1_000_000), size_class(1_010_000));
    }

    #[test]
    fn the_best_fit_is_taken_and_the_oldest_evicted() {
        let mut list = FreeList::new(100);
        assert!(list.put(40, 'a').is_empty() && list.put(30, 'b').is_empty());
        assert_eq!(list.put(101, 'c'), ['c']);
        assert_eq!(list.put(35, 'd'), ['a']);
        assert_eq!(list.take(10, |_| true), None);
        assert_eq!(list.take(29, |&block| block != 'b'), Some('d'));
        assert_eq!(list.take(29, |_| true), Some('b'));
        assert!(list.take_all().is_empty());
    }
}
