//! How a sampler draws.

use std::str::FromStr;

use crate::backend::ArrayRef;
use crate::error::invalid;
use crate::graph::EdgeType;
use crate::{Error, Result};

/// Which edges a sample holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubgraphKind {
    /// Those that were drawn, in order of hop.
    #[default]
    Directional,
    /// Those that were drawn and their reverses, with each pair of nodes once.
    ///
    /// `(a, r, b)` gains the reverses of `(b, rev_r, a)` if the graph has it; or else its own, if
    /// `a` is `b`; or else those of the only type from `b` to `a`. A reverse that stays within its
    /// type takes the id of the edge that it reverses, unless it was drawn too.
    Bidirectional,
    /// Every edge of the graph between two of the sample's nodes, unless it is too late or excluded.
    Induced,
}

impl FromStr for SubgraphKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "directional" => Ok(Self::Directional),
            "bidirectional" => Ok(Self::Bidirectional),
            "induced" => Ok(Self::Induced),
            _ => Err(invalid!(
                "subgraph must be \"directional\", \"bidirectional\" or \"induced\", not {text:?}"
            )),
        }
    }
}

/// How the nodes of one hop pick their edges. Either way, each node's own draw is uniform.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Each node draws by itself.
    #[default]
    Uniform,
    /// Layer-neighbour sampling: nodes prefer the same neighbours, so a batch has fewer rows. A node
    /// costs its degree and not its fan-out, and the sampler keeps a bit for each edge. It does not combine with replacement, weights, times
    /// or disjoint samples.
    Labor,
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "uniform" => Ok(Self::Uniform),
            "labor" => Ok(Self::Labor),
            _ => Err(invalid!("method must be \"uniform\" or \"labor\", not {text:?}")),
        }
    }
}

/// The options that hold for every type.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rules {
    pub replace: bool,
    pub disjoint: bool,
    pub latest: bool,
    pub subgraph: SubgraphKind,
    pub method: Method,
}

impl Rules {
    /// The most edges that are drawn into a node that has `degree`, which is at least 1.
    #[inline]
    pub(super) fn most_drawn(self, fanout: Option<usize>, degree: usize) -> usize {
        match fanout {
            Some(fanout) if self.replace => fanout,
            Some(fanout) => fanout.min(degree),
            None => degree,
        }
    }

    pub(super) fn check_method(self, has_weights: bool, has_times: bool) -> Result<()> {
        let others = [
            (self.replace, "replace"),
            (has_weights, "weights"),
            (has_times, "node_times or edge_times"),
            (self.disjoint, "disjoint"),
        ];
        match others.into_iter().find(|&(is_set, _)| is_set && self.method == Method::Labor) {
            Some((_, name)) => Err(invalid!("the method \"labor\" does not combine with {name}")),
            None => Ok(()),
        }
    }
}

/// How a [`NeighborSampler`](crate::NeighborSampler) draws. The default has no fan-outs, so that every
/// edge type needs [its own](Self::fanouts_of).
///
/// For a [`Graph`](crate::Graph), the node type is `""` and the edge type is [`EdgeType::default`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SamplerOptions<'a> {
    pub(super) rules: Rules,
    pub(super) fanouts: Option<Vec<i64>>,
    pub(super) own_fanouts: Vec<(EdgeType, Vec<i64>)>,
    pub(super) node_times: Vec<(String, ArrayRef<'a>)>,
    pub(super) edge_times: Vec<(EdgeType, ArrayRef<'a>)>,
    pub(super) weights: Vec<(EdgeType, ArrayRef<'a>)>,
}

impl<'a> SamplerOptions<'a> {
    /// The limit on the number of hops times the number of edge types.
    pub const MOST_FANOUTS: usize = 1 << 20;

    /// Draws up to `fanouts[hop]` different edges of each type into each node. -1 takes them all.
    pub fn new(fanouts: &[i64]) -> Self {
        Self { fanouts: Some(copy_of(fanouts)), ..Self::default() }
    }

    /// Gives one edge type its own fan-outs. All types need as many hops.
    pub fn fanouts_of(mut self, edge_type: impl Into<EdgeType>, fanouts: &[i64]) -> Self {
        self.own_fanouts.push((edge_type.into(), copy_of(fanouts)));
        self
    }

    /// How the nodes of one hop pick their edges.
    pub fn method(mut self, method: Method) -> Self {
        self.rules.method = method;
        self
    }

    /// Whether to draw with replacement, so that a node with any edge gets its whole fan-out.
    pub fn replace(mut self, replace: bool) -> Self {
        self.rules.replace = replace;
        self
    }

    /// Whether each seed gets a subgraph that shares no node with the others. With times, it does.
    pub fn disjoint(mut self, disjoint: bool) -> Self {
        self.rules.disjoint = disjoint;
        self
    }

    /// Which edges a sample holds.
    pub fn subgraph(mut self, kind: SubgraphKind) -> Self {
        self.rules.subgraph = kind;
        self
    }

    /// An integer time for each node of a type. At no hop does a sample reach a node that is later
    /// than its seed. A seed that is given no time has its node's.
    pub fn node_times(mut self, node_type: &str, times: impl Into<ArrayRef<'a>>) -> Self {
        self.node_times.push((node_type.into(), times.into()));
        self
    }

    /// An integer time for each edge of a type. At no hop does a sample hold an edge that is later
    /// than its seed.
    pub fn edge_times(
        mut self,
        edge_type: impl Into<EdgeType>,
        times: impl Into<ArrayRef<'a>>,
    ) -> Self {
        self.edge_times.push((edge_type.into(), times.into()));
        self
    }

    /// Whether to take the latest edges that are early enough, rather than draw among them all.
    pub fn latest(mut self, latest: bool) -> Self {
        self.rules.latest = latest;
        self
    }

    /// A weight for each edge of a type. Each draw picks among the edges that are left in proportion
    /// to their weights, so one of weight zero is never drawn.
    pub fn weights(
        mut self,
        edge_type: impl Into<EdgeType>,
        weights: impl Into<ArrayRef<'a>>,
    ) -> Self {
        self.weights.push((edge_type.into(), weights.into()));
        self
    }
}

/// Of a list that is too long, only enough is kept for the sampler to refuse it.
fn copy_of(fanouts: &[i64]) -> Vec<i64> {
    fanouts.iter().copied().take(SamplerOptions::MOST_FANOUTS + 1).collect()
}

impl From<&Self> for SamplerOptions<'_> {
    fn from(options: &Self) -> Self {
        options.clone()
    }
}

/// Fan-outs alone.
impl<T: AsRef<[i64]> + ?Sized> From<&T> for SamplerOptions<'_> {
    fn from(fanouts: &T) -> Self {
        Self::new(fanouts.as_ref())
    }
}
