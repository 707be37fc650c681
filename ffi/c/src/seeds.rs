//! What a sample starts from.

use std::ffi::c_char;

use hostgather::{LinkSeeds, Negatives, NodeSeeds, Seeds, TypedGraph};

use crate::arguments::{Growing, choice, item, read_required, text};
use crate::status::{Failure, Outcome};
use crate::view::{self, hg_view};

/// What a sample starts from: `nodes`, or else links from `sources` to `targets`. They are copied.
#[repr(C)]
pub struct hg_seeds {
    pub size: usize,
    /// The number of the nodes' type, or of the links' edge type.
    pub type_index: usize,
    /// Ids, or an HG_BOOL mask with an entry for each node.
    pub nodes: *const hg_view,
    pub sources: *const hg_view,
    pub targets: *const hg_view,
    /// An integer for each seed, which nothing in its sample is later than, or NULL.
    pub times: *const hg_view,
    /// A label for each link, or NULL.
    pub labels: *const hg_view,
    /// How to draw negative links for each batch, or NULL.
    pub negatives: *const hg_negatives,
    /// The edges that a sample of links leaves out: "links", "links_and_reverses", or NULL for none.
    pub exclude: *const c_char,
    /// For links like none of the graph's edges, the numbers of their two node types, or else NULL.
    pub node_types: *const usize,
}

/// How to draw negative links.
#[repr(C)]
pub struct hg_negatives {
    pub size: usize,
    /// "binary" for random pairs, or "triplet" for random targets of each link's source.
    pub mode: *const c_char,
    /// How many for each link. For "triplet" it is a whole number.
    pub amount: f64,
    /// If not NULL, a weight for each node that may be drawn as a source.
    pub source_weights: *const hg_view,
    /// The same for the targets.
    pub target_weights: *const hg_view,
    /// Not 0 to draw no pair that is an edge, or one of the links.
    pub avoid_edges: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_seeds {}
// SAFETY: as above.
unsafe impl Growing for hg_negatives {}

/// The name of a node type. Where there is no graph, there is one type, with no name.
pub(crate) fn node_type(graph: Option<&TypedGraph>, index: usize) -> Outcome<&str> {
    match graph {
        Some(graph) => Ok(&item(graph.node_types(), index, "node type")?.0),
        None => item(&[""], index, "node type").copied(),
    }
}

/// # Safety
/// Here and below, the struct must be null or what the header says.
pub(crate) unsafe fn read(given: *const hg_seeds, graph: Option<&TypedGraph>) -> Outcome<Seeds> {
    // SAFETY: each pointer in the struct is null or what the header says.
    unsafe {
        let given = read_required(given, "seeds")?;
        let Some(nodes) = view::optional(given.nodes, "seeds.nodes")? else {
            let graph = graph.ok_or_else(|| Failure::invalid("links as seeds need a sampler"))?;
            return links(&given, graph).map(Seeds::from);
        };
        let for_links = [given.sources, given.targets, given.labels];
        if !(for_links.iter().all(|view| view.is_null())
            && given.negatives.is_null()
            && given.exclude.is_null()
            && given.node_types.is_null())
        {
            return Err(Failure::invalid("seeds has nodes, and also a field that is for links"));
        }
        let (mut nodes, name) = (NodeSeeds::new(nodes)?, node_type(graph, given.type_index)?);
        if graph.is_some() {
            nodes = nodes.of_type(name);
        }
        if let Some(times) = view::optional(given.times, "seeds.times")? {
            nodes = nodes.times(times)?;
        }
        Ok(nodes.into())
    }
}

unsafe fn links(given: &hg_seeds, graph: &TypedGraph) -> Outcome<LinkSeeds> {
    // SAFETY: each pointer in the struct is null or what the header says.
    unsafe {
        let sources = view::input(given.sources, "seeds.sources")?.array;
        let links = LinkSeeds::new(sources, view::input(given.targets, "seeds.targets")?.array)?;
        let mut links = match given.node_types.cast::<[usize; 2]>().as_ref() {
            Some(&[source, target]) => links.of_type((
                node_type(Some(graph), source)?,
                "",
                node_type(Some(graph), target)?,
            )),
            None => links.of_type(item(graph.edge_types(), given.type_index, "edge type")?),
        };
        if let Some(times) = view::optional(given.times, "seeds.times")? {
            links = links.times(times)?;
        }
        if let Some(labels) = view::optional(given.labels, "seeds.labels")? {
            links = links.labels(labels)?;
        }
        if !given.negatives.is_null() {
            links = links.negatives(negatives(given.negatives)?)?;
        }
        Ok(links.exclude(choice(given.exclude, "seeds.exclude")?.unwrap_or_default()))
    }
}

unsafe fn negatives(given: *const hg_negatives) -> Outcome<Negatives> {
    // SAFETY: each pointer in the struct is null or what the header says.
    unsafe {
        let given = read_required(given, "negatives")?;
        let mut negatives = match (text(given.mode, "negatives.mode")?, given.amount) {
            ("binary", amount) => Negatives::binary(amount)?,
            ("triplet", amount) if amount.fract() == 0.0 => Negatives::triplet(amount as usize)?,
            (mode, amount) => {
                return Err(Failure::invalid(format!(
                    "negatives are \"binary\", or \"triplet\" in a whole amount, not {amount} {mode:?}"
                )));
            }
        };
        if let Some(weights) = view::optional(given.source_weights, "source_weights")? {
            negatives = negatives.source_weights(weights)?;
        }
        if let Some(weights) = view::optional(given.target_weights, "target_weights")? {
            negatives = negatives.target_weights(weights)?;
        }
        Ok(negatives.avoid_edges(given.avoid_edges != 0))
    }
}
