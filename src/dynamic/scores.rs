//! How recently and how often each row was looked up, and which rows are therefore evicted.
//!
//! A lookup only writes its rows' scores. The order is worked out when it is needed: one pass finds
//! the lowest sixteenth of the rows, and those then serve as candidates for many evictions.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Eviction;
use crate::Result;
use crate::ids::ReusableMap;
use crate::memory::fallible;

const ROWS_A_CANDIDATE: usize = 16;

/// The lowest goes first: the lookups if they count, the time of the last, and the row.
type Rank = (u32, u64, usize);

pub(super) struct Scores {
    eviction: Eviction,
    pub uses: Vec<u32>,
    pub last_use: Vec<u64>,
    /// Counts the ids looked up, so no two rows have the same time.
    pub clock: u64,
    /// Has every live row that ranks at or below `threshold`, perhaps under an earlier, lower rank.
    candidates: BinaryHeap<Reverse<Rank>>,
    threshold: Option<Rank>,
}

impl Scores {
    pub(super) fn new(eviction: Eviction) -> Self {
        let (uses, last_use, clock, candidates, threshold) = Default::default();
        Self { eviction, uses, last_use, clock, candidates, threshold }
    }

    pub(super) fn nbytes(&self) -> usize {
        let of_rows = size_of_val(&self.uses[..]) + size_of_val(&self.last_use[..]);
        of_rows + self.candidates.len() * size_of::<Rank>()
    }

    pub(super) fn make_room(&mut self, rows: usize) -> Result<()> {
        fallible::lengthen(&mut self.uses, rows)?;
        fallible::lengthen(&mut self.last_use, rows)
    }

    /// For rows that have gone to new ids.
    pub(super) fn reset(&mut self, rows: &[usize]) {
        rows.iter().for_each(|&row| (self.uses[row], self.last_use[row]) = (0, 0));
        let is_crowded =
            self.candidates.len() > 2 * (self.uses.len() / ROWS_A_CANDIDATE + rows.len());
        match self.threshold.is_none()
            || is_crowded
            || self.candidates.try_reserve(rows.len()).is_err()
        {
            true => self.forget_candidates(),
            false => self.candidates.extend(rows.iter().map(|&row| Reverse((0, 0, row)))),
        }
    }

    /// Must follow any change that lowers a score.
    pub(super) fn forget_candidates(&mut self) {
        (self.candidates, self.threshold) = Default::default();
    }

    pub(super) fn touch(&mut self, rows: impl Iterator<Item = usize>) {
        for row in rows {
            self.clock += 1;
            (self.uses[row], self.last_use[row]) = (self.uses[row].saturating_add(1), self.clock);
        }
    }

    fn rank(&self, row: usize) -> Rank {
        let uses = if self.eviction == Eviction::LeastFrequent { self.uses[row] } else { 0 };
        (uses, self.last_use[row], row)
    }

    /// The lowest `count` rows that `may_go` accepts, or all of them if they are fewer.
    pub(super) fn lowest(
        &mut self,
        count: usize,
        map: &ReusableMap,
        may_go: impl Fn(usize) -> bool,
    ) -> Result<Vec<usize>> {
        let mut rows = fallible::with_capacity(count)?;
        let mut has_all = false;
        loop {
            let mut seen = Vec::new();
            while rows.len() < count
                && let Some(rank) = self.next_candidate(map)
            {
                // A row that was freed and used again can be there twice.
                if seen.last() != Some(&rank) {
                    fallible::reserve(&mut seen, 1).inspect_err(|_| self.forget_candidates())?;
                    seen.push(rank);
                    rows.extend(Some(rank.2).filter(|&row| may_go(row)));
                }
            }
            if rows.len() == count || has_all {
                // The caller may yet fail, and leave them all where they are.
                self.candidates.extend(seen.into_iter().map(Reverse));
                return Ok(rows);
            }
            let wanted = seen.len() + count + map.len().div_ceil(ROWS_A_CANDIDATE);
            self.find_candidates(wanted.min(map.len()), map)?;
            (has_all, _) = (wanted >= map.len(), rows.clear());
        }
    }

    fn next_candidate(&mut self, map: &ReusableMap) -> Option<Rank> {
        loop {
            let Reverse(known @ (_, _, row)) = self.candidates.pop()?;
            match self.rank(row) {
                rank if !map.is_live(row) || Some(rank) > self.threshold => {}
                rank if rank == known => return Some(rank),
                rank => self.candidates.push(Reverse(rank)),
            }
        }
    }

    fn find_candidates(&mut self, count: usize, map: &ReusableMap) -> Result<()> {
        self.forget_candidates();
        let mut lowest = fallible::with_capacity(2 * count)?;
        let (mut threshold, mut ranks) = (None, map.live_rows().map(|row| self.rank(row)));
        loop {
            let is_low = |rank: &Rank| threshold.is_none_or(|threshold| *rank < threshold);
            let (before, room) = (lowest.len(), 2 * count - lowest.len());
            lowest.extend(ranks.by_ref().filter(is_low).take(room).map(Reverse));
            if lowest.len() == before {
                break;
            }
            let (_, last, _) = lowest.select_nth_unstable_by_key(count - 1, |rank| rank.0);
            threshold = Some(last.0);
            lowest.truncate(count);
        }
        drop(ranks);
        lowest.shrink_to_fit();
        (self.candidates, self.threshold) = (lowest.into(), threshold);
        Ok(())
    }
}
