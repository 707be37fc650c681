//! A graph with one type of node and one type of edge.

use std::fmt;

use super::build::{self, EdgeList};
use super::{EdgeType, TypedGraph};
use crate::Result;
use crate::backend::ArrayRef;

/// A directed graph that lists each node's incoming edges. Clones share its memory.
///
/// An edge's id is its position in the lists that the graph was made from, so it is also its row in
/// a table of edge features. A graph takes 8 bytes a node and 8 bytes an edge, or 16 an edge once it
/// has more than 2^31 nodes or 2^32 edges.
///
/// ```
/// let graph = hostgather::Graph::from_edges(&[0, 1, 2], &[1, 2, 1], None)?;
/// assert_eq!((graph.num_nodes(), graph.num_edges()), (3, 3));
/// assert_eq!(graph.in_degrees(), [0, 2, 1]);
/// assert_eq!(graph.to_edges(), (vec![0, 1, 2], vec![1, 2, 1]));
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph(pub(super) TypedGraph);

impl Graph {
    /// The graph with an edge from each of `sources` to the matching one of `targets`, built on
    /// every thread. Self loops and repeated edges are kept.
    ///
    /// Without `num_nodes`, the last node is the highest that an edge names.
    ///
    /// See the example on [`Graph`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless both lists are integers.
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless they are 1-D, contiguous and
    /// equally long, or if an edge names a node that is negative or not below `num_nodes`.
    pub fn from_edges<'a, 'b>(
        sources: impl Into<ArrayRef<'a>>,
        targets: impl Into<ArrayRef<'b>>,
        num_nodes: Option<usize>,
    ) -> Result<Self> {
        let edges = [(EdgeType::default(), sources.into(), targets.into())];
        TypedGraph::from_edges(num_nodes.map(|count| ("", count)), edges).map(Self)
    }

    /// Like [`from_edges`](Self::from_edges), with each edge's reverse too. Of `n` edges, the
    /// reverse of edge `e` has the id `n + e`. Nothing is merged, so a self loop comes twice.
    ///
    /// ```
    /// let graph = hostgather::Graph::from_undirected_edges(&[0, 1], &[1, 2], None)?;
    /// assert_eq!(graph.to_edges(), (vec![0, 1, 1, 2], vec![1, 2, 0, 1]));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`from_edges`](Self::from_edges).
    pub fn from_undirected_edges<'a, 'b>(
        sources: impl Into<ArrayRef<'a>>,
        targets: impl Into<ArrayRef<'b>>,
        num_nodes: Option<usize>,
    ) -> Result<Self> {
        let list = EdgeList::new(EdgeType::default(), sources.into(), targets.into())?;
        let nodes = num_nodes.map(|count| (String::new(), count)).into_iter().collect();
        build::graph(nodes, &[EdgeList { with_reverses: true, ..list }]).map(Self)
    }

    /// The number of nodes.
    pub fn num_nodes(&self) -> usize {
        self.0.csc(0).num_targets()
    }

    /// The number of edges.
    pub fn num_edges(&self) -> usize {
        self.0.csc(0).num_edges()
    }

    /// The number of edges into each node.
    ///
    /// See the example on [`Graph`].
    ///
    /// # Panics
    /// If there is no memory for the result. [`TypedGraph::in_degrees`] returns an error instead.
    pub fn in_degrees(&self) -> Vec<i64> {
        self.0.in_degrees(EdgeType::default()).expect("memory for the degrees")
    }

    /// The sources and the targets that the graph was made from.
    ///
    /// See the example on [`Graph`].
    ///
    /// # Panics
    /// If there is no memory for the result. [`TypedGraph::to_edges`] returns an error instead.
    pub fn to_edges(&self) -> (Vec<i64>, Vec<i64>) {
        self.0.to_edges(EdgeType::default()).expect("memory for the edges")
    }
}

/// The same graph, without a copy. Its types have empty names.
impl From<&Graph> for TypedGraph {
    fn from(graph: &Graph) -> Self {
        graph.0.clone()
    }
}

impl AsRef<TypedGraph> for Graph {
    fn as_ref(&self) -> &TypedGraph {
        &self.0
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes, {} edges)", self.num_nodes(), self.num_edges())
    }
}
