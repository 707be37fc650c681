//! The sampler, for every kind of graph, seed and draw.

use std::fmt;

use super::prepared::Prepared;
use super::{NodeSeeds, Sampler, SamplerOptions, Seeds, TypedBatch};
use crate::Result;
use crate::backend::{Array, ArrayRef};
use crate::graph::{Graph, TypedGraph};
use crate::memory::fallible;

/// Samples around nodes or links of a [`Graph`] or a [`TypedGraph`], as GraphSAGE does.
///
/// The first hop draws edges of every type into the seeds. Each later hop draws edges into the nodes
/// that the hop before it reached for the first time. Clones share their memory.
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
///
/// [`SamplerOptions`] go in place of the fan-outs:
///
/// ```
/// use hostgather::{NeighborSampler, NodeSeeds, Sampler, SamplerOptions, TypedGraph};
///
/// let rates = ("user", "rates", "film");
/// let graph = TypedGraph::from_edges([("user", 3)], [(rates, &[0, 1, 2], &[0, 0, 0])])?;
/// let options = SamplerOptions::new(&[10]).edge_times(rates, &[1999, 2024, 2001]);
/// let seeds = NodeSeeds::new(&[0])?.of_type("film").times(&[2010])?;
/// let batch = NeighborSampler::new(&graph, &options)?.sample_seeds(&seeds.into(), 0)?;
/// assert_eq!(batch.nodes[graph.node_type_index("user")?].ids.as_slice::<i64>()?, [0, 2]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct NeighborSampler<G = Graph> {
    graph: G,
    prepared: Prepared,
}

/// A [`NeighborSampler`] of a [`TypedGraph`].
pub type TypedSampler = NeighborSampler<TypedGraph>;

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

impl<G: AsRef<TypedGraph> + Clone> NeighborSampler<G> {
    /// A sampler of `graph`, from [`SamplerOptions`] or from just the fan-outs: the most edges to
    /// draw into each node at each hop, or -1 for all.
    ///
    /// It uses the graph in place. It copies times and weights, which take 8 and 9 bytes an edge. If
    /// the edges into some node are not in order of time, a sorted copy of them takes 8 more.
    ///
    /// See the examples on [`NeighborSampler`].
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) for a type that the graph lacks;
    ///   fan-outs that are missing, below -1, of unequal hops or
    ///   [too many](SamplerOptions::MOST_FANOUTS); a list of the wrong shape; a weight that is
    ///   negative or not finite; [`latest`](SamplerOptions::latest) without times; or an option that
    ///   the [method](SamplerOptions::method) does not take.
    /// - [`WrongDType`](crate::Error::WrongDType) unless times are integers and weights are real
    ///   numbers.
    pub fn new<'a>(graph: &G, options: impl Into<SamplerOptions<'a>>) -> Result<Self> {
        Ok(Self { prepared: Prepared::new(graph.as_ref(), &options.into())?, graph: graph.clone() })
    }

    /// The same sampler with another [`replace`](SamplerOptions::replace).
    #[must_use]
    pub fn replace(mut self, replace: bool) -> Self {
        self.prepared.rules.replace = replace;
        self
    }

    /// The graph that is sampled.
    pub fn graph(&self) -> &G {
        &self.graph
    }
}

impl NeighborSampler {
    /// Samples around `seeds`, on this thread. The same `seed` gives the same sample.
    ///
    /// Each copy of a repeated seed draws its own edges. A negative seed counts from the end.
    ///
    /// See the example on [`NeighborSampler`].
    ///
    /// # Errors
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) for a seed that names no node, and those of
    /// [`NodeSeeds::new`]. [`InvalidArgument`](crate::Error::InvalidArgument) for a mask that is
    /// not as long as the graph has nodes, or a sample with too many nodes to number.
    pub fn sample<'a>(&self, seeds: impl Into<ArrayRef<'a>>, seed: u64) -> Result<Subgraph> {
        let mut batch = self.sample_seeds(&NodeSeeds::new(seeds)?.into(), seed)?;
        let (nodes, edges) = (batch.nodes.remove(0), batch.edges.remove(0));
        let list = |array: &Array| fallible::collect(array.as_slice::<i64>()?.iter().copied());
        Ok(Subgraph {
            ids: list(&nodes.ids)?,
            edge_index: list(&edges.edge_index)?,
            edge_ids: list(&edges.edge_ids.expect("only merged types lose their ids"))?,
            num_sampled_nodes: nodes.num_sampled,
            num_sampled_edges: edges.num_sampled,
        })
    }
}

impl<G: Send + Sync> Sampler for NeighborSampler<G> {
    fn typed_graph(&self) -> &TypedGraph {
        &self.prepared.graph
    }

    fn check(&self, seeds: &Seeds) -> Result<()> {
        self.prepared.check(seeds)
    }

    fn sample_seeds(&self, seeds: &Seeds, seed: u64) -> Result<TypedBatch> {
        self.prepared.sample(seeds, seed)
    }

    fn most_edges(&self, seeds: &Seeds) -> Result<Vec<usize>> {
        self.prepared.most_edges(seeds)
    }
}

impl<G> fmt::Debug for NeighborSampler<G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Prepared { graph, hops, rules, .. } = &self.prepared;
        write!(f, "NeighborSampler({graph:?}, {hops} hops, {rules:?})")
    }
}
