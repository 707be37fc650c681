//! How recently and how often each row was looked up, and which rows are therefore evicted.
//!
//! A lookup only writes its rows' scores. The order is worked out when it is needed: one pass finds
//! the lowest sixteenth of the rows or more, and those then serve as candidates for many evictions.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Eviction;
use crate::Result;
use crate::ids::ReusableMap;
use crate::memory::fallible;

const ROWS_A_CANDIDATE: usize = 16;
/// A pass also finds enough for this many more evictions like the one that called for it.
const EVICTIONS_AHEAD: usize = 3;

/// A row's key for eviction, lowest first: its lookups (under LFU), the time of the last, and the
/// row.
type Rank = (u32, u64, usize);

pub(super) struct Scores {
    eviction: Eviction,
    pub uses: Vec<u32>,
    pub last_use: Vec<u64>,
    /// Ticks once for each id that is looked up, so no two rows have the same time.
    pub clock: u64,
    candidates: Candidates,
}

/// Every live row that ranks at or below `threshold`. A stored rank may be stale, and so too low.
#[derive(Default)]
struct Candidates {
    threshold: Option<Rank>,
    /// From the last full pass, sorted with the lowest last.
    found: Vec<Rank>,
    /// Rows that were added since that pass, or whose rank rose but stayed within the threshold.
    later: BinaryHeap<Reverse<Rank>>,
}

impl Candidates {
    fn len(&self) -> usize {
        self.found.len() + self.later.len()
    }

    fn offer(&mut self, rank: Rank) {
        match Some(rank) <= self.threshold {
            true if self.later.try_reserve(1).is_ok() => self.later.push(Reverse(rank)),
            true => *self = Self::default(),
            false => {}
        }
    }

    fn pop(&mut self) -> Option<Rank> {
        match (self.found.last(), self.later.peek()) {
            (Some(found), Some(Reverse(later))) if later < found => self.later.pop().map(|r| r.0),
            _ => self.found.pop().or_else(|| self.later.pop().map(|rank| rank.0)),
        }
    }
}

impl Scores {
    pub(super) fn new(eviction: Eviction) -> Self {
        let (uses, last_use, clock, candidates) = Default::default();
        Self { eviction, uses, last_use, clock, candidates }
    }

    pub(super) fn nbytes(&self) -> usize {
        let of_rows = size_of_val(&self.uses[..]) + size_of_val(&self.last_use[..]);
        of_rows + self.candidates.len() * size_of::<Rank>()
    }

    pub(super) fn make_room(&mut self, rows: usize) -> Result<()> {
        fallible::lengthen(&mut self.uses, rows)?;
        fallible::lengthen(&mut self.last_use, rows)
    }

    /// Clears the scores of rows that went to new ids. They become candidates when first touched.
    pub(super) fn reset(&mut self, rows: &[usize]) {
        rows.iter().for_each(|&row| (self.uses[row], self.last_use[row]) = (0, 0));
    }

    /// Call it after changing scores directly, and when evictions were chosen but not carried out.
    pub(super) fn forget_candidates(&mut self) {
        self.candidates = Candidates::default();
    }

    pub(super) fn touch(&mut self, rows: impl Iterator<Item = usize>) {
        for row in rows {
            self.clock += 1;
            (self.uses[row], self.last_use[row]) = (self.uses[row].saturating_add(1), self.clock);
            if self.uses[row] == 1 {
                self.candidates.offer(self.rank(row));
            }
        }
        // Otherwise rows that are added and removed would pile up in `later`.
        if self.candidates.later.len() > self.uses.len() / 4 {
            self.forget_candidates();
        }
    }

    fn rank(&self, row: usize) -> Rank {
        let uses = if self.eviction == Eviction::LeastFrequent { self.uses[row] } else { 0 };
        (uses, self.last_use[row], row)
    }

    /// The lowest `count` rows that `may_go` accepts, or all of them if they are fewer.
    pub(super) fn take_lowest(
        &mut self,
        count: usize,
        map: &ReusableMap,
        may_go: impl Fn(usize) -> bool,
    ) -> Result<Vec<usize>> {
        let (mut rows, mut has_all) = (fallible::with_capacity(count)?, false);
        loop {
            let (mut spared, mut last) = (Vec::new(), None);
            while rows.len() < count
                && let Some(rank @ (_, _, row)) = self.next_candidate(map)
            {
                match may_go(row) {
                    // A row that was freed and used again can be there twice.
                    _ if last.replace(rank) == Some(rank) => {}
                    true => rows.push(row),
                    false => fallible::reserve(&mut spared, 1).map(|()| spared.push(rank))?,
                }
            }
            if rows.len() == count || has_all {
                spared.into_iter().for_each(|rank| self.candidates.offer(rank));
                return Ok(rows);
            }
            let for_later = map.len().div_ceil(ROWS_A_CANDIDATE).max(EVICTIONS_AHEAD * count);
            let wanted = spared.len() + count + for_later;
            self.find_candidates(wanted.min(map.len()), map)?;
            has_all = wanted >= map.len();
            rows.clear();
        }
    }

    fn next_candidate(&mut self, map: &ReusableMap) -> Option<Rank> {
        loop {
            let known @ (_, _, row) = self.candidates.pop()?;
            match self.rank(row) {
                // A rank falls only when the row goes to a new id, and the row was queued again
                // then.
                rank if !map.is_live(row) || rank < known => {}
                rank if rank == known => return Some(rank),
                rank => self.candidates.offer(rank),
            }
        }
    }

    /// Finds the lowest `count` rows in one pass, trimming the list whenever it has twice as many.
    fn find_candidates(&mut self, count: usize, map: &ReusableMap) -> Result<()> {
        self.forget_candidates();
        let (mut found, mut limit) = (fallible::with_capacity(2 * count)?, (u32::MAX, u64::MAX, 0));
        for rank in map.live_rows().map(|row| self.rank(row)) {
            if rank < limit {
                found.push(rank);
            }
            if found.len() == 2 * count {
                limit = *found.select_nth_unstable(count - 1).1;
                found.truncate(count);
            }
        }
        found.sort_unstable_by(|a, b| b.cmp(a));
        found.shrink_to_fit();
        self.candidates =
            Candidates { threshold: found.first().copied(), found, ..Default::default() };
        Ok(())
    }
}
