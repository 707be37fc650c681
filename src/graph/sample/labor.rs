//! Layer-neighbour sampling (LABOR), by Balın and Çatalyürek.
//!
//! A hop gives every node a random priority, and each target takes the edges whose sources have the
//! lowest. So targets with neighbours in common tend to pick the same ones.
//!
//! Only the first edge from a source into a target has the source's priority, and a repeat has one of
//! its own. Otherwise those edges would be drawn together, and each too seldom.

use std::ops::Range;

use super::columns::is_hidden;
use super::list::List;
use super::repeats::Repeats;
use crate::Result;
use crate::backend::cpu::prefetch_near;
use crate::graph::Random;
use crate::graph::csc::{Edges, Word};
use crate::os::stop;

/// Edges are tested in blocks that a mask has a bit for.
const BLOCK: usize = u64::BITS as usize;
/// How far ahead a column is prefetched.
const EDGES_AHEAD: usize = 256;
const EDGES_A_LINE: usize = 8;
/// Up to this many candidates, counting those below each is quicker than partitioning them.
const MOST_RANKED: usize = 32;

/// What one hop needs to draw one type of edge.
#[derive(Clone, Copy)]
pub(super) struct Labor<'a> {
    repeats: &'a Repeats,
    salt: u64,
    /// Odd.
    multiplier: u64,
}

/// Memory that is kept from one column to the next.
#[derive(Default)]
pub(super) struct LaborScratch {
    /// An edge's priority in the high bits, and its place in the column in the low ones.
    candidates: List<u64>,
    sources: List<u32>,
}

impl<'a> Labor<'a> {
    /// Equal generators give each node the same priority.
    pub(super) fn new(repeats: &'a Repeats, mut random: Random) -> Self {
        Self { repeats, salt: random.next(), multiplier: random.next() | 1 }
    }

    /// It is computed for every edge of a column, so it has fewer steps than [`Random`] takes.
    #[inline(always)]
    fn priority(self, key: usize) -> u64 {
        let bits = (key as u64 ^ self.salt).wrapping_mul(self.multiplier);
        (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Starts to fetch the beginning of a column.
    #[inline]
    pub(super) fn prefetch(self, edges: Edges<'_>, column: Range<usize>) {
        self.repeats.prefetch(column.start);
        column.take(EDGES_AHEAD).step_by(EDGES_A_LINE).for_each(|at| edges.prefetch(at));
    }

    /// Writes the positions of the edges with the lowest priorities to `out`, and returns how many.
    /// `out` is shorter than `column`.
    pub(super) fn draw(
        self,
        edges: Edges<'_>,
        column: Range<usize>,
        hidden: &[[i64; 2]],
        LaborScratch { candidates, sources }: &mut LaborScratch,
        out: &mut [usize],
    ) -> Result<usize> {
        self.repeats.find(edges, column.clone(), sources)?;
        let mut collect = |cutoff| match edges.part(column.clone()) {
            Edges::Narrow(edges) => self.collect(edges, column.start, cutoff, hidden, candidates),
            Edges::Wide(edges) => self.collect(edges, column.start, cutoff, hidden, candidates),
        };
        // A cutoff that lets through slightly more edges than are wanted. About once in 50 times it
        // lets through too few.
        let wanted = out.len() as f64;
        let share = (wanted + 2.0 * wanted.sqrt() + 1.0) / column.len() as f64;
        if collect((share * u64::MAX as f64) as u64)? < out.len() {
            collect(u64::MAX)?;
        }
        let (candidates, mut ranked) = (&mut candidates[..], [0; MOST_RANKED]);
        let lowest = if candidates.len() <= MOST_RANKED {
            for &candidate in &*candidates {
                ranked[candidates.iter().filter(|&&other| other < candidate).count()] = candidate;
            }
            &ranked[..candidates.len()]
        } else {
            candidates.select_nth_unstable(out.len().min(candidates.len() - 1));
            candidates
        };
        let places = lowest.iter().map(|candidate| (candidate & place_bits(column.len())) as usize);
        Ok(out.iter_mut().zip(places).map(|(out, place)| *out = column.start + place).count())
    }

    /// Lists the edges of a column whose priorities are at most `cutoff`, and counts them. `start` is
    /// the position of the column's first.
    fn collect<W: Word>(
        self,
        edges: &[[W; 2]],
        start: usize,
        cutoff: u64,
        hidden: &[[i64; 2]],
        candidates: &mut List<u64>,
    ) -> Result<usize> {
        let priority_bits = !place_bits(edges.len());
        candidates.set_len(0);
        for (first, block) in (0..).step_by(BLOCK).zip(edges.chunks(BLOCK)) {
            if (first + BLOCK).is_multiple_of(1 << 12) {
                stop::check()?;
            }
            let is_low = |edge: &[W; 2]| u64::from(self.priority(edge[0].get()) <= cutoff);
            let ahead = edges.iter().skip(first + EDGES_AHEAD).take(BLOCK).step_by(EDGES_A_LINE);
            ahead.for_each(|edge| prefetch_near(edge.as_ptr().cast()));
            let low = block.iter().fold(0, |mask, edge| mask << 1 | is_low(edge));
            let low = low.reverse_bits() >> (BLOCK - block.len());
            let repeats = self.repeats.among(start, first, block.len());
            let (mut left, before, mut count) = (low | repeats, candidates.len(), 0);
            let room = candidates.grow(block.len())?;
            while left != 0 {
                let at = left.trailing_zeros() as usize;
                let (source, own) = (block[at][0].get(), !(start + first + at));
                let key = std::hint::select_unpredictable(repeats >> at & 1 == 1, own, source);
                let priority = self.priority(key);
                room[count] = priority & priority_bits | (first + at) as u64;
                let is_allowed = hidden.is_empty() || !is_hidden(hidden, source);
                count += usize::from((priority <= cutoff) & is_allowed);
                left &= left - 1;
            }
            candidates.set_len(before + count);
        }
        Ok(candidates.len())
    }
}

/// The low bits that hold a place in a column of `degree` edges.
fn place_bits(degree: usize) -> u64 {
    u64::MAX >> degree.leading_zeros()
}
