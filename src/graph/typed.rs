//! A graph whose nodes and edges have types.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::build::{self, EdgeList};
use super::csc::{Csc, Edges, MOST_NARROW_NODES, elements};
use crate::backend::ArrayRef;
use crate::error::{invalid, list};
use crate::memory::fallible;
use crate::os::stop;
use crate::{Error, HostTensor, Result};

/// By PyG's convention, the relation with this in front of its name holds the reverses of another.
pub(super) const REVERSE: &str = "rev_";

/// A type of edge, such as `("user", "rates", "film")`. The default is that of a
/// [`Graph`](crate::Graph), with three empty names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct EdgeType {
    /// The type of the nodes that the edges leave.
    pub source: String,
    /// What the edges mean.
    pub relation: String,
    /// The type of the nodes that the edges enter.
    pub target: String,
}

impl<S: Into<String>> From<(S, S, S)> for EdgeType {
    fn from((source, relation, target): (S, S, S)) -> Self {
        Self { source: source.into(), relation: relation.into(), target: target.into() }
    }
}

impl From<&Self> for EdgeType {
    fn from(edge_type: &Self) -> Self {
        edge_type.clone()
    }
}

impl fmt::Display for EdgeType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({}, {}, {})", self.source, self.relation, self.target)
    }
}

impl EdgeType {
    /// The type that would hold these edges' reverses: `rev_` is put before the relation, or taken off.
    pub(super) fn reversed(&self) -> Self {
        let relation = match self.relation.strip_prefix(REVERSE) {
            Some(forward) => forward.into(),
            None => format!("{REVERSE}{}", self.relation),
        };
        Self { source: self.target.clone(), relation, target: self.source.clone() }
    }

    /// Puts the type's name, if it has one, in front of a complaint about its edges.
    pub(super) fn blame(&self, error: Error) -> Error {
        match error {
            Error::InvalidArgument(why) if *self != Self::default() => invalid!("{self}: {why}"),
            other => other,
        }
    }
}

/// A directed graph with types of nodes and types of edges. Clones share its memory.
///
/// The nodes of each type are numbered from 0, and so are the edges of each type, in the order in
/// which they were given. An edge type takes 8 bytes for each of its edges and 8 for each node that
/// they could enter.
///
/// ```
/// use hostgather::TypedGraph;
///
/// let rates = ("user", "rates", "film");
/// let graph = TypedGraph::from_edges([("user", 3)], [(rates, &[0, 0, 1], &[4, 2, 2])])?;
/// assert_eq!(graph.node_types(), [("user".into(), 3), ("film".into(), 5)]);
/// assert_eq!((graph.node_type_index("film")?, graph.edge_type_index(rates)?), (1, 0));
/// assert_eq!(graph.num_edges(rates)?, 3);
/// assert_eq!(graph.in_degrees(rates)?, [0, 0, 2, 0, 1]);
/// assert_eq!(graph.to_edges(rates)?, (vec![0, 0, 1], vec![4, 2, 2]));
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct TypedGraph(Arc<Parts>);

struct Parts {
    schema: Schema,
    /// `uint64`: the offsets of one edge type after another, each counted from 0.
    offsets: HostTensor,
    /// The edges of one type after another.
    edges: HostTensor,
}

/// The types of a graph, and where each edge type lies in its two arrays.
#[derive(Default)]
pub(super) struct Schema {
    pub node_types: Vec<(String, usize)>,
    pub edge_types: Vec<EdgeType>,
    pub places: Vec<Place>,
    node_indices: HashMap<String, usize>,
    edge_indices: HashMap<EdgeType, usize>,
}

pub(super) struct Place {
    /// The indices of the source's type and the target's.
    pub ends: [usize; 2],
    pub offsets: Range<usize>,
    pub edges: Range<usize>,
}

impl Schema {
    /// From each type and its count.
    pub(super) fn new(nodes: Vec<(String, usize)>, edges: Vec<(EdgeType, usize)>) -> Result<Self> {
        let mut schema = Self::default();
        for (index, (name, _)) in nodes.iter().enumerate() {
            if schema.node_indices.insert(name.clone(), index).is_some() {
                return Err(invalid!("the node type {name:?} is given twice"));
            }
        }
        schema.node_types = nodes;
        for (index, (edge_type, count)) in edges.into_iter().enumerate() {
            if schema.edge_indices.insert(edge_type.clone(), index).is_some() {
                return Err(invalid!("the edge type {edge_type} is given twice"));
            }
            let ends =
                [schema.node_index(&edge_type.source)?, schema.node_index(&edge_type.target)?];
            let ([offset, edge], targets) = (schema.lengths(), schema.node_types[ends[1]].1);
            schema.places.push(Place {
                ends,
                offsets: offset..offset.saturating_add(targets).saturating_add(1),
                edges: edge..edge.saturating_add(count),
            });
            schema.edge_types.push(edge_type);
        }
        Ok(schema)
    }

    /// Whether `u32` holds every node and every edge's id.
    pub(super) fn is_narrow(&self) -> bool {
        self.node_types.iter().all(|&(_, count)| count <= MOST_NARROW_NODES)
            && self.places.iter().all(|place| place.edges.len() <= 1 << 32)
    }

    /// The numbers of offsets and of edges in all.
    pub(super) fn lengths(&self) -> [usize; 2] {
        self.places.last().map_or([0, 0], |last| [last.offsets.end, last.edges.end])
    }

    fn node_index(&self, name: &str) -> Result<usize> {
        self.node_indices.get(name).copied().ok_or_else(|| {
            let known: Vec<_> = self.node_types.iter().map(|(name, _)| name.clone()).collect();
            invalid!("the graph has no node type {name:?}; its node types are {}", list(&known))
        })
    }
}

impl TypedGraph {
    /// The graph with these edges: for each type, an edge from each source to the matching target.
    ///
    /// `num_nodes` gives node types and their counts. A type that only the edges name ends with the
    /// highest node that they name.
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless the lists are integers. [`Error::InvalidArgument`] unless they
    /// are 1-D and contiguous, if a type is given twice, if an edge type has more sources than
    /// targets or fewer, or if an edge names a node that does not exist.
    pub fn from_edges<'a, 'b>(
        num_nodes: impl IntoIterator<Item = (impl Into<String>, usize)>,
        edges: impl IntoIterator<
            Item = (impl Into<EdgeType>, impl Into<ArrayRef<'a>>, impl Into<ArrayRef<'b>>),
        >,
    ) -> Result<Self> {
        let lists = edges.into_iter().map(|(edge_type, sources, targets)| {
            EdgeList::new(edge_type.into(), sources.into(), targets.into())
        });
        let num_nodes = num_nodes.into_iter().map(|(name, count)| (name.into(), count));
        build::graph(num_nodes.collect(), &lists.collect::<Result<Vec<_>>>()?)
    }

    /// Like [`from_edges`](Self::from_edges), but each type `(a, r, b)` is followed by a type
    /// `(b, rev_r, a)` that holds its reverses under the same ids, unless that type is given too.
    ///
    /// ```
    /// let edges = [(("user", "rates", "film"), &[0, 0], &[1, 2])];
    /// let graph = hostgather::TypedGraph::from_undirected_edges([("user", 1)], edges)?;
    /// assert_eq!(graph.to_edges(("film", "rev_rates", "user"))?, (vec![1, 2], vec![0, 0]));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`from_edges`](Self::from_edges).
    pub fn from_undirected_edges<'a, 'b>(
        num_nodes: impl IntoIterator<Item = (impl Into<String>, usize)>,
        edges: impl IntoIterator<
            Item = (impl Into<EdgeType>, impl Into<ArrayRef<'a>>, impl Into<ArrayRef<'b>>),
        >,
    ) -> Result<Self> {
        let edges: Vec<(EdgeType, ArrayRef<'_>, ArrayRef<'_>)> = edges
            .into_iter()
            .map(|(kind, from, to)| (kind.into(), from.into(), to.into()))
            .collect();
        let given: HashSet<_> = edges.iter().map(|(edge_type, ..)| edge_type).collect();
        let both_ways = edges.iter().cloned().flat_map(|(edge_type, sources, targets)| {
            let reverse = Some((edge_type.reversed(), targets.clone(), sources.clone()));
            let reverse = reverse.filter(|(reversed, ..)| !given.contains(reversed));
            [(edge_type, sources, targets)].into_iter().chain(reverse)
        });
        Self::from_edges(num_nodes, both_ways)
    }

    /// The arrays must have the lengths that `schema` gives.
    pub(super) fn of_parts(schema: Schema, offsets: HostTensor, edges: HostTensor) -> Self {
        Self(Arc::new(Parts { schema, offsets, edges }))
    }

    /// Each type of node, with its number of nodes.
    pub fn node_types(&self) -> &[(String, usize)] {
        &self.0.schema.node_types
    }

    /// The types of edges.
    pub fn edge_types(&self) -> &[EdgeType] {
        &self.0.schema.edge_types
    }

    /// The position of a type in [`node_types`](Self::node_types).
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the graph has no such type.
    pub fn node_type_index(&self, node_type: &str) -> Result<usize> {
        self.0.schema.node_index(node_type)
    }

    /// The position of a type in [`edge_types`](Self::edge_types).
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the graph has no such type.
    pub fn edge_type_index(&self, edge_type: impl Into<EdgeType>) -> Result<usize> {
        let edge_type = edge_type.into();
        self.find(&edge_type).ok_or_else(|| {
            let known =
                list(&self.edge_types().iter().map(ToString::to_string).collect::<Vec<_>>());
            invalid!("the graph has no edge type {edge_type}; its edge types are {known}")
        })
    }

    /// The number of edges of a type.
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the graph has no such type.
    pub fn num_edges(&self, edge_type: impl Into<EdgeType>) -> Result<usize> {
        Ok(self.csc(self.edge_type_index(edge_type)?).num_edges())
    }

    /// The number of edges of a type into each node that they could enter.
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the graph has no such type, and [`Error::OutOfMemory`] if the
    /// result does not fit.
    pub fn in_degrees(&self, edge_type: impl Into<EdgeType>) -> Result<Vec<i64>> {
        let offsets = self.csc(self.edge_type_index(edge_type)?).offsets;
        fallible::collect(offsets.windows(2).map(|ends| (ends[1] - ends[0]) as i64))
    }

    /// The sources and the targets that the edges of a type were made from.
    ///
    /// See the example on [`TypedGraph`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the graph has no such type, and [`Error::OutOfMemory`] if the
    /// result does not fit.
    pub fn to_edges(&self, edge_type: impl Into<EdgeType>) -> Result<(Vec<i64>, Vec<i64>)> {
        let csc = self.csc(self.edge_type_index(edge_type)?);
        let mut sources = fallible::zeroed(csc.num_edges())?;
        let mut targets = fallible::zeroed(csc.num_edges())?;
        for target in 0..csc.num_targets() {
            for at in csc.column(target) {
                if at.is_multiple_of(1 << 16) {
                    stop::check()?;
                }
                let [source, id] = csc.edges.get(at);
                (sources[id], targets[id]) = (source as i64, target as i64);
            }
        }
        Ok((sources, targets))
    }

    pub(super) fn find(&self, edge_type: &EdgeType) -> Option<usize> {
        self.0.schema.edge_indices.get(edge_type).copied()
    }

    /// The edge types that could hold the reverses of `edge_type`: the one whose name says so, or
    /// else all that run the other way, in order.
    pub(super) fn reverses_of(&self, edge_type: &EdgeType) -> Vec<usize> {
        if let Some(named) = self.find(&edge_type.reversed()) {
            return vec![named];
        }
        let runs_back = |&index: &usize| {
            let other = &self.edge_types()[index];
            other.source == edge_type.target && other.target == edge_type.source
        };
        (0..self.edge_types().len()).filter(runs_back).collect()
    }

    pub(super) fn schema(&self) -> &Schema {
        &self.0.schema
    }

    /// The offsets and the edges, to be read only.
    pub(super) fn arrays(&self) -> [&HostTensor; 2] {
        [&self.0.offsets, &self.0.edges]
    }

    pub(super) fn csc(&self, edge_type: usize) -> Csc<'_> {
        let Place { offsets, edges, .. } = &self.0.schema.places[edge_type];
        Csc {
            offsets: &elements(&self.0.offsets)[offsets.clone()],
            edges: Edges::of(&self.0.edges).part(edges.clone()),
        }
    }
}

impl AsRef<Self> for TypedGraph {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for TypedGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (types, [_, edges]) = (self.edge_types().len(), self.0.schema.lengths());
        write!(f, "TypedGraph({:?}, {edges} edges of {types} types)", self.node_types())
    }
}
