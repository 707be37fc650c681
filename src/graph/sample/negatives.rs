//! Drawing negatives: random pairs of nodes to train against.

use std::cell::OnceCell;
use std::sync::Arc;

use super::relation::NodeTimes;
use crate::Result;
use crate::backend::ArrayRef;
use crate::error::invalid;
use crate::graph::Random;
use crate::graph::integers::read_weights;
use crate::memory::fallible;
use crate::os::stop;

/// How often a draw that is too late, or is a real edge, is made again before a slower way is taken.
const TRIES: usize = 32;

/// How to draw negatives for [links](crate::LinkSeeds).
///
/// If nodes have times, a negative's are drawn among those that are no later than its link. If there
/// are none, it gets the earliest that could be drawn.
///
/// ```
/// use hostgather::{LinkSeeds, Negatives, Sampler};
///
/// # let graph = hostgather::Graph::from_edges(&[0], &[1], Some(4))?;
/// # let sampler = hostgather::NeighborSampler::new(&graph, &[])?;
/// // With these weights, every negative goes from node 2 to node 3.
/// let only_one = Negatives::binary(1.0)?.source_weights(&[0, 0, 1, 0])?;
/// let links = LinkSeeds::new(&[0], &[1])?.negatives(only_one.target_weights(&[0, 0, 0, 1])?)?;
/// let batch = sampler.sample_seeds(&links.into(), 0)?;
/// assert_eq!(batch.link_index.unwrap().as_slice::<i64>()?, [0, 2, /* to */ 1, 3]);
///
/// let links = LinkSeeds::new(&[0], &[1])?.negatives(Negatives::triplet(5)?)?;
/// assert_eq!(sampler.sample_seeds(&links.into(), 0)?.negative_index.unwrap().shape(), [1, 5]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Negatives {
    pub(super) is_triplet: bool,
    amount: f64,
    /// For the sources and for the targets, the running totals of the nodes' weights.
    sums: [Option<Arc<Vec<f64>>>; 2],
    pub(super) avoid_edges: bool,
}

impl Negatives {
    /// `amount` times as many random pairs as the batch has links, rounded up.
    ///
    /// See the example on [`Negatives`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless `amount` is finite and above 0.
    pub fn binary(amount: f64) -> Result<Self> {
        if !(amount > 0.0 && amount.is_finite()) {
            return Err(invalid!("the amount of negatives must be above 0, not {amount}"));
        }
        Ok(Self { is_triplet: false, amount, sums: [None, None], avoid_edges: false })
    }

    /// `amount` random targets for the source of each link.
    ///
    /// See the example on [`Negatives`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `amount` is 0.
    pub fn triplet(amount: usize) -> Result<Self> {
        Ok(Self { is_triplet: true, ..Self::binary(amount as f64)? })
    }

    /// Draws sources in proportion to these, one for each node of their type.
    ///
    /// See the example on [`Negatives`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) for complex numbers.
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the weights are 1-D, contiguous,
    /// finite and not negative, and one is above 0. Their number is left for the sampler to check.
    pub fn source_weights<'a>(mut self, weights: impl Into<ArrayRef<'a>>) -> Result<Self> {
        self.sums[0] = Some(running_totals(&weights.into(), "source weights")?);
        Ok(self)
    }

    /// Draws targets in proportion to these, one for each node of their type.
    ///
    /// See the example on [`Negatives`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) or
    /// [`InvalidArgument`](crate::Error::InvalidArgument), as for
    /// [`source_weights`](Self::source_weights).
    pub fn target_weights<'a>(mut self, weights: impl Into<ArrayRef<'a>>) -> Result<Self> {
        self.sums[1] = Some(running_totals(&weights.into(), "target weights")?);
        Ok(self)
    }

    /// Whether to draw no pair that is an edge of the links' type, or is among the links themselves.
    /// A batch for which there is no other pair is an error.
    pub fn avoid_edges(self, avoid_edges: bool) -> Self {
        Self { avoid_edges, ..self }
    }

    pub(super) fn count(&self, links: usize) -> usize {
        (links as f64 * self.amount).ceil() as usize
    }

    pub(super) fn for_each_link(&self) -> usize {
        self.amount as usize
    }

    /// `nodes` counts the possible sources and targets.
    pub(super) fn check(&self, nodes: [usize; 2]) -> Result<()> {
        for ((end, sums), nodes) in ["source", "target"].iter().zip(&self.sums).zip(nodes) {
            if let Some(len) = sums.as_ref().map(|sums| sums.len()).filter(|&len| len != nodes) {
                return Err(invalid!("there are {len} {end} weights for {nodes} nodes"));
            }
        }
        Ok(())
    }
}

fn running_totals(weights: &ArrayRef<'_>, what: &'static str) -> Result<Arc<Vec<f64>>> {
    let mut sums = read_weights(weights, what)?;
    let largest = sums.iter().copied().fold(0.0, f64::max);
    if largest == 0.0 {
        return Err(invalid!("the {what} are all zero"));
    }
    // Divide by the largest weight, so that no total overflows.
    let mut total = 0.0;
    for weight in &mut sums {
        total += *weight / largest;
        *weight = total;
    }
    Ok(sums.into())
}

/// The pairs that the negatives of one batch may be. Each array is for the source, then the target.
pub(super) struct Candidates<'a, F> {
    pub negatives: &'a Negatives,
    /// At least 1 each.
    pub nodes: [usize; 2],
    pub times: [Option<&'a NodeTimes>; 2],
    pub is_real: F,
    /// The running totals of the nodes' weights in order of time, once a draw has needed them.
    pub sums_by_time: [OnceCell<Vec<f64>>; 2],
}

impl<F: Fn([i64; 2]) -> bool> Candidates<'_, F> {
    /// One negative for a link that leaves `source` at `time`.
    pub(super) fn draw(&self, mut random: Random, source: i64, time: i64) -> Result<[i64; 2]> {
        let mut pair = [source, 0];
        for _ in 0..TRIES {
            if !self.negatives.is_triplet {
                pair[0] = self.node(&mut random, 0, time)? as i64;
            }
            pair[1] = self.node(&mut random, 1, time)? as i64;
            if !(self.is_real)(pair) {
                return Ok(pair);
            }
        }
        self.search(&mut random, pair[0], time)
    }

    fn node(&self, random: &mut Random, end: usize, time: i64) -> Result<usize> {
        let mut draw = || match &self.negatives.sums[end] {
            Some(sums) => random.weighted(sums),
            None => random.below(self.nodes[end]),
        };
        let Some(times) = self.times[end] else { return Ok(draw()) };
        match (0..TRIES).map(|_| draw()).find(|&node| times.times[node] <= time) {
            Some(node) => Ok(node),
            None => self.early_node(random, end, times, time),
        }
    }

    /// The same draw where few nodes are early enough.
    fn early_node(
        &self,
        random: &mut Random,
        end: usize,
        times: &NodeTimes,
        time: i64,
    ) -> Result<usize> {
        let nodes = times.in_order()?;
        let early = nodes.partition_point(|&node| times.times[node] <= time);
        if self.negatives.sums[end].is_none() {
            return Ok(nodes[random.below(early.max(1))]);
        }
        if self.sums_by_time[end].get().is_none() {
            let mut total = 0.0;
            let sums = fallible::collect(nodes.iter().map(|&node| {
                total += self.chance(end, node, i64::MAX);
                total
            }))?;
            self.sums_by_time[end].get_or_init(|| sums);
        }
        let sums = self.sums_by_time[end].get().expect("set above");
        let weightless = sums.partition_point(|&sum| sum == 0.0);
        Ok(nodes[random.weighted(&sums[..early.max(weightless + 1)])])
    }

    /// Where nearly every pair is real, looks through all the targets for `first`. If both ends are
    /// free, it then goes on to the other sources.
    fn search(&self, random: &mut Random, first: i64, time: i64) -> Result<[i64; 2]> {
        let others = if self.negatives.is_triplet { 0 } else { self.nodes[0] };
        let others = (1..others).map(|step| (first as usize + step) % self.nodes[0]);
        let others = others.filter(|&source| self.chance(0, source, time) > 0.0);
        for source in [first].into_iter().chain(others.map(|source| source as i64)) {
            let (mut total, mut chosen) = (0.0, None);
            for target in 0..self.nodes[1] {
                if target.is_multiple_of(1 << 16) {
                    stop::check()?;
                }
                let (pair, chance) = ([source, target as i64], self.chance(1, target, time));
                if chance > 0.0 && !(self.is_real)(pair) {
                    total += chance;
                    chosen = (random.fraction() * total < chance).then_some(pair).or(chosen);
                }
            }
            if let Some(pair) = chosen {
                return Ok(pair);
            }
        }
        Err(invalid!(
            "no negative can avoid the real edges: node {first} is linked to every possible target"
        ))
    }

    fn chance(&self, end: usize, node: usize, time: i64) -> f64 {
        match (&self.negatives.sums[end], self.times[end]) {
            (_, Some(NodeTimes { times, .. })) if times[node] > time => 0.0,
            (Some(sums), _) => sums[node] - node.checked_sub(1).map_or(0.0, |before| sums[before]),
            (None, _) => 1.0,
        }
    }
}
