//! Drawing edges by weight, in a time that depends on neither the skew nor, beyond a logarithm, the
//! degree.
//!
//! The weights are the leaves of a tree of sums, and a draw walks down from the column's root. When
//! it ends at an edge that may not be taken, that edge's weight becomes zero in a private copy of the
//! path. The sums above it are added up again and never subtracted from, so the light edges keep
//! their proportions when the heavy ones have gone.

use std::ops::Range;

use super::list::List;
use crate::Result;
use crate::backend::cpu::prefetch_near;
use crate::graph::Random;
use crate::graph::csc::Csc;
use crate::memory::fallible;
use crate::os::stop;

/// A node of the tree sums this many, which fill a cache line.
const WIDTH: usize = 8;
const WIDTH_BITS: usize = WIDTH.ilog2() as usize;
/// A positive weight is raised to at least this fraction of its column's largest, so that a draw
/// never meets a subnormal float.
const LIGHTEST: f64 = 1e-290;

/// Adding up the weights of a column this short is quicker than copying its part of the tree.
const LONGEST_FLAT: usize = 128;

/// The first level has a weight for each edge, and each later one a sum for each [`WIDTH`] before.
pub(super) struct Weights(Vec<List<f64>>);

impl Weights {
    /// `by_id` has a weight for each edge.
    pub(super) fn new(csc: Csc<'_>, by_id: &[f64]) -> Result<Self> {
        let mut leaves = List::default();
        csc.for_each_column(leaves.grow(csc.num_edges())?, |column, leaves: &mut [f64]| {
            leaves
                .iter_mut()
                .zip(column)
                .for_each(|(leaf, at)| *leaf = by_id[csc.edges.get(at)[1]]);
            // Divided by the largest, no sum overflows.
            let largest = leaves.iter().copied().fold(0.0, f64::max);
            for leaf in leaves.iter_mut().filter(|leaf| **leaf > 0.0) {
                *leaf = (*leaf / largest).max(LIGHTEST);
            }
            Ok(())
        })?;
        let mut levels = vec![leaves];
        while let Some(below) = levels.last().filter(|level| level.len() > 1) {
            let (mut level, groups) = (List::default(), below.chunks(WIDTH));
            let sums = level.grow(groups.len())?;
            sums.iter_mut().zip(groups).for_each(|(sum, group)| *sum = group.iter().sum());
            levels.push(level);
            stop::check()?;
        }
        Ok(Self(levels))
    }

    /// Starts to fetch what a draw from `column` reads first.
    #[inline]
    pub(super) fn prefetch(&self, column: Range<usize>) {
        let leaves = self.0[0].as_ptr();
        for at in column.step_by(WIDTH).take(LONGEST_FLAT / WIDTH) {
            prefetch_near(leaves.wrapping_add(at).cast());
        }
    }

    #[inline]
    pub(super) fn is_zero(&self, at: usize) -> bool {
        self.0[0][at] == 0.0
    }
}

/// A private copy of [`WIDTH`] neighbours on one level of the tree.
struct Node {
    level: usize,
    /// The position of the first in its level.
    first: usize,
    weights: [f64; WIDTH],
    running_totals: [f64; WIDTH],
    /// Above the leaves, the index of each one's own copy, or 0 if it has none yet. At the leaves, 1
    /// for an edge that has been taken.
    below: [u32; WIDTH],
    /// The index of the node above, and this one's place in it.
    above: (u32, u32),
}

impl Node {
    fn total(&self) -> f64 {
        self.running_totals[WIDTH - 1]
    }

    fn add_up(&mut self) {
        let mut total = 0.0;
        self.running_totals = self.weights.map(|weight| {
            total += weight;
            total
        });
    }
}

/// The part of the tree that the draws from one column have visited. The root comes first.
#[derive(Default)]
pub(super) struct Urn(Vec<Node>);

impl Urn {
    /// Writes positions from `column` to `out` until that is full or no edge with weight is left,
    /// and returns how many.
    pub(super) fn draw(
        &mut self,
        weights: &Weights,
        column: Range<usize>,
        replace: bool,
        is_hidden: impl Fn(usize) -> bool,
        random: &mut Random,
        out: &mut [usize],
    ) -> Result<usize> {
        if column.len() <= LONGEST_FLAT {
            let is_hidden = |place| is_hidden(column.start + place);
            let count = draw_flat(&weights.0[0][column.clone()], replace, is_hidden, random, out);
            out[..count].iter_mut().for_each(|at| *at += column.start);
            return Ok(count);
        }
        let span = |level| [column.start, column.end - 1].map(|at| at >> (level * WIDTH_BITS));
        let fits = |&level: &usize| span(level)[1] - span(level)[0] < WIDTH;
        let top = (0..weights.0.len()).find(fits).expect("the highest level has one sum");
        self.0.clear();
        self.copy(weights, &column, top, span(top)[0], (0, 0))?;

        let mut count = 0;
        while count < out.len() && self.0[0].total() > 0.0 {
            let (leaves, place) = self.descend(weights, &column, random)?;
            let Node { first, below, .. } = &mut self.0[leaves];
            if below[place] == 1 || is_hidden(*first + place) {
                self.remove(leaves, place);
            } else {
                (out[count], below[place]) = (*first + place, u32::from(!replace));
                count += 1;
            }
        }
        Ok(count)
    }

    /// Copies a node of the tree, less the edges outside `column`, and returns its index.
    fn copy(
        &mut self,
        all: &Weights,
        column: &Range<usize>,
        level: usize,
        first: usize,
        above: (u32, u32),
    ) -> Result<usize> {
        let (index, shift, sums) = (self.0.len(), level * WIDTH_BITS, &all.0[level][..]);
        let [low, high] = [column.start, column.end - 1].map(|at| at >> shift);
        let weights = std::array::from_fn(|place| {
            let is_inside = (low..=high).contains(&(first + place));
            let sum = sums[(first + place).clamp(low, high)];
            if is_inside { sum } else { 0.0 }
        });
        fallible::reserve(&mut self.0, 1)?;
        self.0.push(Node {
            level,
            first,
            weights,
            running_totals: weights,
            below: [0; WIDTH],
            above,
        });
        // The sums at the column's two ends may take in edges beyond them.
        for (end, is_exact) in
            [(low, low << shift == column.start), (high, (high + 1) << shift == column.end)]
        {
            let place = end.wrapping_sub(first);
            if !is_exact && place < WIDTH && self.0[index].below[place] == 0 {
                let below = self.copy_below(all, column, index, place)?;
                self.0[index].weights[place] = self.0[below].total();
            }
        }
        self.0[index].add_up();
        Ok(index)
    }

    fn copy_below(
        &mut self,
        all: &Weights,
        column: &Range<usize>,
        index: usize,
        place: usize,
    ) -> Result<usize> {
        let Node { level, first, .. } = self.0[index];
        let above = (index as u32, place as u32);
        let below = self.copy(all, column, level - 1, (first + place) * WIDTH, above)?;
        self.0[index].below[place] = below as u32;
        Ok(below)
    }

    /// Draws a leaf: the index of its node, and its place there.
    #[inline]
    fn descend(
        &mut self,
        all: &Weights,
        column: &Range<usize>,
        random: &mut Random,
    ) -> Result<(usize, usize)> {
        let mut index = 0;
        loop {
            let node = &self.0[index];
            let drawn = random.fraction() * node.total();
            let place = node.running_totals.iter().filter(|&&total| total <= drawn).count();
            index = match (node.level, node.below[place]) {
                (0, _) => return Ok((index, place)),
                (_, 0) => self.copy_below(all, column, index, place)?,
                (_, below) => below as usize,
            };
        }
    }

    fn remove(&mut self, mut index: usize, mut place: usize) {
        let mut weight = 0.0;
        loop {
            let node = &mut self.0[index];
            node.weights[place] = weight;
            node.add_up();
            if index == 0 {
                return;
            }
            (weight, index, place) = (node.total(), node.above.0 as usize, node.above.1 as usize);
        }
    }
}

/// [`Urn::draw`] for a short column, by the places in it. When a few draws have met edges that may
/// not be taken, the weights are added up again without those.
fn draw_flat(
    weights: &[f64],
    replace: bool,
    is_hidden: impl Fn(usize) -> bool,
    random: &mut Random,
    out: &mut [usize],
) -> usize {
    let (mut totals, mut is_gone) = ([0.0; LONGEST_FLAT], [false; LONGEST_FLAT]);
    let (totals, mut count) = (&mut totals[..weights.len()], 0);
    loop {
        let mut total = 0.0;
        for ((sum, &weight), &is_gone) in totals.iter_mut().zip(weights).zip(&is_gone) {
            total += f64::from_bits(weight.to_bits() * u64::from(!is_gone));
            *sum = total;
        }
        if total == 0.0 {
            return count;
        }
        // Drawing some at once lets their searches overlap.
        let mut places = [0; 4];
        for _ in 0..(out.len() - count).div_ceil(2) {
            places.fill_with(|| random.weighted(totals));
            for place in places {
                let is_hidden = is_hidden(place);
                out[count] = place;
                count += usize::from(!is_gone[place] & !is_hidden);
                is_gone[place] = !replace | is_hidden;
                if count == out.len() {
                    return count;
                }
            }
        }
    }
}
