//! Picking some of the edges into one node.

use std::ops::Range;

use super::columns::is_hidden;
use super::labor::{Labor, LaborScratch};
use super::options::Rules;
use super::weights::{Urn, Weights};
use crate::Result;
use crate::graph::Random;
use crate::graph::csc::Edges;
use crate::memory::fallible;

/// Hidden edges are drawn and rejected for this many draws per edge wanted, and only on a column
/// with that many edges per edge wanted. After that, one pass over the column is the quicker way.
const TRIES_AN_EDGE: usize = 4;
const FEWEST_TAKEN_BITS: usize = 4096;

/// Draws for one type of edge in one hop.
pub(super) struct Draws<'a> {
    pub rules: Rules,
    /// `None` takes every edge.
    pub fanout: Option<usize>,
    pub edges: Edges<'a>,
    pub weights: Option<&'a Weights>,
    pub labor: Option<Labor<'a>>,
    pub scratch: &'a mut Scratch,
}

/// Memory that all the draws of a sample reuse.
#[derive(Default)]
pub(super) struct Scratch {
    taken: Taken,
    urn: Urn,
    labor: LaborScratch,
}

impl Draws<'_> {
    /// Writes some of the positions in `column` to the start of `out`, and returns how many.
    /// `hidden` lists the links into the node that must be left out, as sorted targets and sources.
    #[inline]
    pub(super) fn draw(
        &mut self,
        column: Range<usize>,
        hidden: &[[i64; 2]],
        mut random: Random,
        out: &mut [usize],
    ) -> Result<usize> {
        let out = &mut out[..self.rules.most_drawn(self.fanout, column.len())];
        if let Some(labor) = self.labor.filter(|_| out.len() < column.len()) {
            return labor.draw(self.edges, column, hidden, &mut self.scratch.labor, out);
        }
        if self.weights.is_some() || !hidden.is_empty() {
            return self.draw_unequal(column, hidden, random, out);
        }
        let wanted = self.fanout.filter(|_| self.rules.latest).unwrap_or(usize::MAX);
        let degree = column.len().min(wanted);
        let start = column.end - degree;
        if self.rules.replace && self.fanout.is_some() {
            out.fill_with(|| start + random.below(degree));
        } else if out.len() == degree {
            out.iter_mut().zip(start..).for_each(|(out, at)| *out = at);
        } else if degree <= 64 {
            // Floyd's algorithm: a draw that repeats is replaced by the newest candidate, which cannot.
            let mut taken = 0u64;
            for (newest, out) in (degree - out.len()..).zip(out.iter_mut()) {
                let drawn = random.below(newest + 1);
                let edge = std::hint::select_unpredictable(taken >> drawn & 1 == 1, newest, drawn);
                taken |= 1 << edge;
                *out = start + edge;
            }
        } else {
            let mut taken = self.scratch.taken.for_column(degree, out.len())?;
            for (count, newest) in (degree - out.len()..degree).enumerate() {
                let drawn = start + random.below(newest + 1);
                let repeats = taken.contains(drawn, &out[..count]);
                out[count] = std::hint::select_unpredictable(repeats, start + newest, drawn);
                taken.insert(out[count]);
            }
            taken.clear(out);
        }
        Ok(out.len())
    }

    /// Each draw picks by weight among the edges that are left, where a hidden edge weighs nothing.
    fn draw_unequal(
        &mut self,
        mut column: Range<usize>,
        hidden: &[[i64; 2]],
        mut random: Random,
        out: &mut [usize],
    ) -> Result<usize> {
        let Self { edges, weights, fanout, .. } = *self;
        let is_hidden = |at: usize| !hidden.is_empty() && is_hidden(hidden, edges.get(at)[0]);
        let is_allowed =
            |&at: &usize| !is_hidden(at) && !weights.is_some_and(|all| all.is_zero(at));
        let (latest, replace) = (self.rules.latest, self.rules.replace && fanout.is_some());
        if latest {
            let newest = column.clone().rev().filter(is_allowed).take(fanout.unwrap_or(usize::MAX));
            let Some(oldest) = newest.last() else { return Ok(0) };
            column.start = oldest;
        }
        if !replace && (latest || column.len() <= out.len()) {
            let all = column.filter(is_allowed);
            return Ok(out.iter_mut().zip(all).map(|(out, at)| *out = at).count());
        }
        match weights {
            Some(all) => self.scratch.urn.draw(all, column, replace, is_hidden, &mut random, out),
            None => self.draw_unhidden(column, replace, is_hidden, random, out),
        }
    }

    fn draw_unhidden(
        &mut self,
        column: Range<usize>,
        replace: bool,
        is_hidden: impl Fn(usize) -> bool,
        mut random: Random,
        out: &mut [usize],
    ) -> Result<usize> {
        let (mut count, wanted) = (0, out.len());
        let mut taken = self.scratch.taken.for_column(column.len(), wanted)?;
        let is_long = replace || column.len() / TRIES_AN_EDGE > wanted;
        for _ in 0..if is_long { TRIES_AN_EDGE * (wanted + 4) } else { 0 } {
            let at = column.start + random.below(column.len());
            if !is_hidden(at) && (replace || !taken.contains(at, &out[..count])) {
                taken.insert(at);
                out[count] = at;
                count += 1;
                if count == wanted {
                    taken.clear(out);
                    return Ok(count);
                }
            }
        }
        let (drawn, rest) = out.split_at_mut(count);
        let mut left = fallible::with_capacity(column.len())?;
        left.extend(column.filter(|&at| !is_hidden(at) && (replace || !taken.contains(at, drawn))));
        taken.clear(drawn);
        for out in rest {
            if left.is_empty() {
                break;
            }
            let index = random.below(left.len());
            *out = if replace { left[index] } else { left.swap_remove(index) };
            count += 1;
        }
        Ok(count)
    }
}

/// Bits that mark the edges drawn so far from the column in hand. All are clear between columns.
#[derive(Default)]
struct Taken(Vec<u64>);

struct TakenBits<'a> {
    /// A power of two of them.
    words: &'a mut [u64],
    /// Whether the column has more edges than there are bits, so that a set bit is only a hint.
    is_shared: bool,
}

impl Taken {
    /// A hub gets only enough bits to make false hints rare, so its cost does not grow with its degree.
    #[inline]
    fn for_column(&mut self, degree: usize, draws: usize) -> Result<TakenBits<'_>> {
        let bits = degree.min(draws.saturating_mul(4 * draws)).max(FEWEST_TAKEN_BITS);
        let words = bits.next_power_of_two() / 64;
        if self.0.len() < words {
            self.0 = fallible::zeroed(words)?;
        }
        Ok(TakenBits { words: &mut self.0[..words], is_shared: words * 64 < degree })
    }
}

impl TakenBits<'_> {
    #[inline(always)]
    fn word(&self, at: usize) -> usize {
        (at / 64) & (self.words.len() - 1)
    }

    #[inline(always)]
    fn contains(&self, at: usize, drawn: &[usize]) -> bool {
        let is_set = self.words[self.word(at)] >> (at % 64) & 1 == 1;
        if is_set & self.is_shared { drawn.contains(&at) } else { is_set }
    }

    #[inline(always)]
    fn insert(&mut self, at: usize) {
        self.words[self.word(at)] |= 1 << (at % 64);
    }

    #[inline(always)]
    fn clear(&mut self, drawn: &[usize]) {
        drawn.iter().for_each(|&at| self.words[self.word(at)] = 0);
    }
}
