//! Sampling neighbours, hop by hop.
//!
//! A hop is three passes: find the frontier's edges, draw some, and read those. Apart, the passes
//! that miss the cache have no branches to mispredict, so the CPU overlaps many misses.

use std::ops::Range;

use super::csc::{MOST_NARROW_NODES, Word};
use super::numbering::Numbering;
use super::{Graph, Integers, Random};
use crate::backend::ArrayRef;
use crate::error::invalid;
use crate::os::limits::MemoryLimits;
use crate::{Error, Result};

/// What a sampled edge can cost in all the lists of a sample together.
const BYTES_AN_EDGE: usize = 96;
/// Reading the memory limits takes too long to do it for fewer.
const FEWEST_CHECKED_EDGES: usize = 1 << 22;

/// Samples the neighbourhood of some seeds, as GraphSAGE does.
///
/// The first hop draws edges into the seeds, uniformly. Each later hop draws edges into the nodes
/// that the hop before it reached for the first time.
///
/// ```
/// use hostgather::{Graph, NeighborSampler};
///
/// let path = Graph::from_edges(&[0, 1, 2], &[1, 2, 3], None)?;
/// let sample = NeighborSampler::new(&path, &[10, 10])?.sample(&[3], 0)?;
/// assert_eq!(sample.ids, [3, 2, 1]);
/// assert_eq!(sample.edge_index, [1, 2, /* to */ 0, 1]);
/// assert_eq!(sample.edge_ids, [2, 1]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct NeighborSampler {
    graph: Graph,
    /// `None` takes every edge.
    fanouts: Vec<Option<usize>>,
    replace: bool,
}

/// A sampled neighbourhood.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subgraph {
    /// The seeds as they were given, then every other node once, in order of hop.
    pub ids: Vec<i64>,
    /// Two rows, one after the other: the edges' sources and their targets, as positions in `ids`.
    pub edge_index: Vec<i64>,
    /// The id of each edge in the graph.
    pub edge_ids: Vec<i64>,
    /// The number of seeds, then the number of nodes that each hop added.
    pub num_sampled_nodes: Vec<usize>,
    /// The number of edges that each hop added.
    pub num_sampled_edges: Vec<usize>,
}

impl NeighborSampler {
    /// A sampler that draws up to `fanouts[hop]` different edges into each node. -1 takes them all.
    pub fn new(graph: &Graph, fanouts: &[i64]) -> Result<Self> {
        if let Some(fanout) = fanouts.iter().find(|&&fanout| fanout < -1) {
            return Err(invalid!("a fan-out must be a count, or -1 for all, not {fanout}"));
        }
        let fanouts = fanouts.iter().map(|&fanout| fanout.try_into().ok()).collect();
        Ok(Self { graph: graph.clone(), fanouts, replace: false })
    }

    /// Whether to draw with replacement, so that a node with any edge gets its whole fan-out.
    #[must_use]
    pub fn replace(self, replace: bool) -> Self {
        Self { replace, ..self }
    }

    /// The graph that is sampled.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Samples around `seeds`, on this thread. The same `seed` gives the same sample.
    ///
    /// Each copy of a repeated seed draws its own edges. A negative seed counts from the end, and
    /// one that names no node is an [`Error::IdOutOfRange`].
    pub fn sample<'a>(&self, seeds: impl Into<ArrayRef<'a>>, seed: u64) -> Result<Subgraph> {
        let (mut seeds, rows) =
            (Integers::new(seeds.into(), "seeds")?.to_vec()?, self.graph.num_nodes());
        if seeds.len() >= MOST_NARROW_NODES {
            return Err(invalid!("{} seeds are too many for one sample", seeds.len()));
        }
        for (position, id) in seeds.iter_mut().enumerate() {
            let node = if *id < 0 { *id + rows as i64 } else { *id };
            if node as usize >= rows {
                return Err(Error::IdOutOfRange { id: (*id).into(), position, rows });
            }
            *id = node;
        }
        let draws =
            Draws { random: Random::new(&[seed]), replace: self.replace, taken: Vec::new() };
        match self.graph.is_narrow() {
            true => self.expand::<u32>(seeds, draws),
            false => self.expand::<u64>(seeds, draws),
        }
    }

    fn expand<W: Word>(&self, seeds: Vec<i64>, mut draws: Draws) -> Result<Subgraph> {
        let (offsets, edges) = (self.graph.offsets(), self.graph.edges::<W>());
        let mut sample = Subgraph { num_sampled_nodes: vec![seeds.len()], ..Subgraph::default() };
        let mut frontier = 0..seeds.len();
        let mut numbering = Numbering::<W>::new(seeds);
        let (mut sources, mut targets) = (Vec::new(), Vec::new());
        for &fanout in &self.fanouts {
            let incoming = |&node: &i64| offsets[node as usize]..offsets[node as usize + 1];
            let columns: Vec<_> =
                numbering.nodes()[frontier.clone()].iter().map(incoming).collect();
            let counts = columns.iter().map(|column| draws.count(column.len(), fanout));
            let (first, added) = (sources.len(), counts.fold(0, usize::saturating_add));
            if added >= FEWEST_CHECKED_EDGES {
                MemoryLimits::now().check(added.saturating_mul(BYTES_AN_EDGE))?;
            }
            sources.reserve(added);
            targets.reserve(added);

            // `sources` holds positions among the graph's edges, then nodes, then their numbers.
            for (target, column) in frontier.clone().zip(columns) {
                draws.draw(column, fanout, &mut sources);
                targets.resize(sources.len(), target as i64);
            }
            sample.edge_ids.extend(sources[first..].iter_mut().map(|position| {
                let [source, id] = edges[*position as usize];
                *position = source.get() as i64;
                id.get() as i64
            }));
            numbering.relabel(&mut sources[first..], self.graph.num_nodes());

            frontier = frontier.end..numbering.nodes().len();
            sample.num_sampled_nodes.push(frontier.len());
            sample.num_sampled_edges.push(added);
        }
        sources.append(&mut targets);
        Ok(Subgraph { ids: numbering.into_nodes(), edge_index: sources, ..sample })
    }
}

struct Draws {
    random: Random,
    replace: bool,
    /// A bit for each edge of the node in hand. All are clear between nodes.
    taken: Vec<u64>,
}

impl Draws {
    fn count(&self, degree: usize, fanout: Option<usize>) -> usize {
        match fanout {
            Some(fanout) if self.replace && degree > 0 => fanout,
            Some(fanout) => fanout.min(degree),
            None => degree,
        }
    }

    /// Appends [`count`](Self::count) of the positions in `column`.
    #[inline]
    fn draw(&mut self, column: Range<usize>, fanout: Option<usize>, out: &mut Vec<i64>) {
        let (start, degree) = (column.start, column.len());
        let count = self.count(degree, fanout);
        if self.replace && fanout.is_some() {
            return out.extend((0..count).map(|_| (start + self.random.below(degree)) as i64));
        }
        if count == degree {
            return out.extend(column.map(|position| position as i64));
        }
        if self.taken.len() * 64 < degree {
            self.taken.resize(degree.div_ceil(64), 0);
        }
        // Floyd's algorithm: a draw that repeats is replaced by the newest candidate, which cannot.
        let first = out.len();
        out.extend((degree - count..degree).map(|newest| {
            let drawn = self.random.below(newest + 1);
            let repeats = self.taken[drawn / 64] >> (drawn % 64) & 1 == 1;
            let edge = std::hint::select_unpredictable(repeats, newest, drawn);
            self.taken[edge / 64] |= 1 << (edge % 64);
            (start + edge) as i64
        }));
        out[first..].iter().for_each(|&position| self.taken[(position as usize - start) / 64] = 0);
    }
}
