//! Graphs, with or without types.

use std::ffi::c_char;

use hostgather::{EdgeType, Graph, TypedGraph};

use crate::arguments::{
    Growing, Strings, borrow, fill, free, give_handle, item, read_all, text, text_or_empty,
};
use crate::status::{Outcome, call, hg_status};
use crate::store::{change, hg_store};
use crate::view::{self, hg_view};

/// A directed graph that lists each node's incoming edges. It never changes, so any number of
/// threads may use it at once.
///
/// Its node types and its edge types are each numbered from 0, and a graph without types has one of
/// each. An edge's id is its position in the lists that its type was made from.
pub struct hg_graph {
    pub(crate) typed: TypedGraph,
    /// The same graph, if it has no types, since a store keeps that in a form of its own.
    plain: Option<Graph>,
    strings: Strings,
}

impl From<TypedGraph> for hg_graph {
    fn from(typed: TypedGraph) -> Self {
        Self { typed, plain: None, strings: Strings::default() }
    }
}

impl From<Graph> for hg_graph {
    fn from(plain: Graph) -> Self {
        Self { typed: (&plain).into(), plain: Some(plain), strings: Strings::default() }
    }
}

/// A type of node.
#[repr(C)]
pub struct hg_node_type {
    pub size: usize,
    pub name: *const c_char,
    pub num_nodes: usize,
}

/// The edges of one type, such as ("user", "rates", "film").
#[repr(C)]
pub struct hg_edge_list {
    pub size: usize,
    pub source: *const c_char,
    pub relation: *const c_char,
    pub target: *const c_char,
    /// There is an edge from each of these to the matching one of `targets`.
    pub sources: *const hg_view,
    pub targets: *const hg_view,
}

/// A type of edge in a graph.
#[repr(C)]
pub struct hg_edge_type {
    pub size: usize,
    /// The number of the node type that the edges leave.
    pub source: usize,
    pub relation: *const c_char,
    /// The number of the node type that the edges enter.
    pub target: usize,
    pub num_edges: usize,
}

/// How many types a graph has.
#[repr(C)]
pub struct hg_graph_info {
    pub size: usize,
    pub node_types: usize,
    pub edge_types: usize,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_node_type {}
// SAFETY: as above.
unsafe impl Growing for hg_edge_list {}
// SAFETY: as above.
unsafe impl Growing for hg_edge_type {}
// SAFETY: as above.
unsafe impl Growing for hg_graph_info {}

/// Makes a graph without types, with an edge from each of `sources` to the matching one of
/// `targets`. If `num_nodes` is NULL, the last node is the highest that an edge names. Free it with
/// hg_graph_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_from_edges(
    sources: *const hg_view,
    targets: *const hg_view,
    num_nodes: *const usize,
    graph: *mut *mut hg_graph,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (sources, targets) =
            (view::input(sources, "sources")?, view::input(targets, "targets")?);
        let num_nodes = num_nodes.as_ref().copied();
        give_handle(
            graph,
            || Ok(Graph::from_edges(sources.array, targets.array, num_nodes)?.into()),
        )
    })
}

/// Makes a graph with types, which are numbered in the order given. A node type that only the edges
/// name comes after the others, and ends with the highest node that they name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_from_typed_edges(
    nodes: *const hg_node_type,
    node_types: usize,
    edges: *const hg_edge_list,
    edge_types: usize,
    graph: *mut *mut hg_graph,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let count =
            |nodes: &hg_node_type| Ok((text(nodes.name, "a node type's name")?, nodes.num_nodes));
        let list = |edges: &hg_edge_list| {
            let (source, target) = (text(edges.source, "source")?, text(edges.target, "target")?);
            Ok((
                (source, text_or_empty(edges.relation, "relation")?, target),
                view::input(edges.sources, "sources")?.array,
                view::input(edges.targets, "targets")?.array,
            ))
        };
        let nodes: Vec<_> =
            read_all(nodes, node_types, "nodes")?.iter().map(count).collect::<Outcome<_>>()?;
        let edges: Vec<_> =
            read_all(edges, edge_types, "edges")?.iter().map(list).collect::<Outcome<_>>()?;
        give_handle(graph, || Ok(TypedGraph::from_edges(nodes, edges)?.into()))
    })
}

/// Maps a graph, with or without types, that was saved in a store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_load(
    store: *const hg_store,
    key: *const c_char,
    graph: *mut *mut hg_graph,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (store, key) = (&borrow(store, "store")?.store, text(key, "key")?);
        give_handle(graph, || match TypedGraph::names(store).iter().any(|name| name == key) {
            true => Ok(TypedGraph::load(store, key)?.into()),
            false => Ok(Graph::load(store, key)?.into()),
        })
    })
}

/// Saves a copy, atomically, in place of any entry of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_save(
    graph: *const hg_graph,
    store: *mut hg_store,
    key: *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (graph, key) = (borrow(graph, "graph")?, text(key, "key")?);
        change(store, |store| match &graph.plain {
            Some(plain) => plain.save(store, key),
            None => graph.typed.save(store, key),
        })
    })
}

/// Counts a graph's types.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_get_info(
    graph: *const hg_graph,
    info: *mut hg_graph_info,
) -> hg_status {
    let describe = |graph: &TypedGraph| hg_graph_info {
        size: 0,
        node_types: graph.node_types().len(),
        edge_types: graph.edge_types().len(),
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || Ok(describe(&borrow(graph, "graph")?.typed))) })
}

/// Describes a node type. The name is valid until the graph is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_node_type(
    graph: *const hg_graph,
    index: usize,
    info: *mut hg_node_type,
) -> hg_status {
    let describe = |graph: &hg_graph| {
        let (name, num_nodes) = item(graph.typed.node_types(), index, "node type")?;
        Ok(hg_node_type { size: 0, name: graph.strings.keep(name), num_nodes: *num_nodes })
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || describe(borrow(graph, "graph")?)) })
}

/// Describes an edge type. The relation is valid until the graph is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_edge_type(
    graph: *const hg_graph,
    index: usize,
    info: *mut hg_edge_type,
) -> hg_status {
    let describe = |hg_graph { typed, strings, .. }: &hg_graph| {
        let edge_type @ EdgeType { source, relation, target } =
            item(typed.edge_types(), index, "edge type")?;
        Ok(hg_edge_type {
            size: 0,
            source: typed.node_type_index(source)?,
            relation: strings.keep(relation),
            target: typed.node_type_index(target)?,
            num_edges: typed.num_edges(edge_type)?,
        })
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || describe(borrow(graph, "graph")?)) })
}

/// Frees the handle. Its samplers keep the graph. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_graph_free(graph: *mut hg_graph) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(graph) }
}
