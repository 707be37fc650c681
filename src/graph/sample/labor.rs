//! Layer-neighbour sampling (LABOR), by Balın and Çatalyürek.
//!
//! A hop gives every node a random priority, and each target takes the edges whose sources have the
//! lowest. So targets with neighbours in common tend to pick the same ones.
//!
//! A source with several edges into one target has a priority for its first, another for its second,
//! and so on. With only one, those edges would be drawn together, and each too seldom.

use std::ops::Range;

use super::columns::is_hidden;
use super::list::List;
use crate::Result;
use crate::graph::Random;
use crate::graph::csc::{Edges, Word};
use crate::os::stop;

/// A hub's edges are read this many at a time, with a look for Ctrl-C in between.
const EDGES_AT_ONCE: usize = 1 << 12;

/// Scratch memory, kept from one column to the next.
#[derive(Default)]
pub(super) struct Labor {
    /// An edge's priority in the high bits, and its place in the column in the low ones.
    candidates: List<u64>,
    /// A hash table of the column's sources: the low half of each, and its number of edges so far.
    seen: List<[u32; 2]>,
}

impl Labor {
    /// Writes the positions of the edges with the lowest priorities to `out`, and returns how many.
    /// `out` is shorter than `column`.
    pub(super) fn draw(
        &mut self,
        edges: Edges<'_>,
        column: Range<usize>,
        priorities: Random,
        hidden: &[[i64; 2]],
        out: &mut [usize],
    ) -> Result<usize> {
        let place_bits = u64::MAX >> column.len().leading_zeros();
        let mut collect = |cutoff| {
            let rule = Rule { priorities, place_bits, cutoff, hidden };
            match edges.part(column.clone()) {
                Edges::Narrow(edges) => self.collect(edges, &rule),
                Edges::Wide(edges) => self.collect(edges, &rule),
            }
        };
        // Few more than are wanted fall below this cutoff, and too few only once in about 100 times.
        let wanted = out.len() as f64;
        let share = (wanted + 2.5 * wanted.sqrt() + 2.0) / column.len() as f64;
        if collect((share * u64::MAX as f64) as u64)? < out.len() {
            collect(u64::MAX)?;
        }
        let candidates = &mut self.candidates[..];
        if candidates.len() > out.len() {
            candidates.select_nth_unstable(out.len());
        }
        let places = candidates.iter().map(|candidate| (candidate & place_bits) as usize);
        Ok(out.iter_mut().zip(places).map(|(out, place)| *out = column.start + place).count())
    }

    /// Lists the candidates among the edges of a column, and counts them.
    fn collect<W: Word>(&mut self, edges: &[[W; 2]], rule: &Rule<'_>) -> Result<usize> {
        let Self { candidates, seen } = self;
        // Most lists of edges are sorted, which shows at little cost that no source repeats.
        if edges.is_sorted_by(|a, b| a[0].get() < b[0].get()) {
            return rule.collect(edges, candidates, |_| 0);
        }
        seen.set_len(0);
        let spread = if edges.len() < EDGES_AT_ONCE { 4 } else { 2 };
        let slots = seen.grow((spread * edges.len()).next_power_of_two())?;
        slots.fill([0; 2]);
        rule.collect(edges, candidates, |source| count_edge(slots, source))
    }
}

/// Which of a column's edges are candidates.
struct Rule<'a> {
    priorities: Random,
    place_bits: u64,
    cutoff: u64,
    hidden: &'a [[i64; 2]],
}

impl Rule<'_> {
    /// `earlier_edges` is called with each edge's source in turn.
    #[inline(always)]
    fn collect<W: Word>(
        &self,
        edges: &[[W; 2]],
        candidates: &mut List<u64>,
        mut earlier_edges: impl FnMut(usize) -> u32,
    ) -> Result<usize> {
        candidates.set_len(0);
        for (first, edges) in (0..).step_by(EDGES_AT_ONCE).zip(edges.chunks(EDGES_AT_ONCE)) {
            if first > 0 {
                stop::check()?;
            }
            let (before, mut count) = (candidates.len(), 0);
            let room = candidates.grow(edges.len())?;
            for (place, edge) in (first..).zip(edges) {
                let source = edge[0].get();
                let key = source as u64 ^ u64::from(earlier_edges(source)).rotate_right(24);
                let candidate = self.priorities.number(key) & !self.place_bits | place;
                room[count] = candidate;
                let is_allowed = self.hidden.is_empty() || !is_hidden(self.hidden, source);
                count += usize::from((candidate <= self.cutoff) & is_allowed);
            }
            candidates.set_len(before + count);
        }
        Ok(candidates.len())
    }
}

/// Counts one more edge from `source`, and returns the count from before. Two sources with the same
/// low half share a count, which still gives each edge a priority of its own.
#[inline(always)]
fn count_edge(slots: &mut [[u32; 2]], source: usize) -> u32 {
    let half = source as u32;
    let mut at = (u64::from(half).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    loop {
        let [known, count] = &mut slots[at & (slots.len() - 1)];
        if (*known ^ half).min(*count) == 0 {
            *known = half;
            return std::mem::replace(count, count.wrapping_add(1));
        }
        at += 1;
    }
}
