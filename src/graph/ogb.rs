//! A typed graph from one of the Open Graph Benchmark's heterogeneous data sets.

use std::path::Path;

use super::build::{self, EdgeList};
use super::{EdgeType, Integers, TypedGraph};
use crate::error::invalid;
use crate::{Error, FeatureStore, HostTensor, Numa, Result};

/// What stands before and after an edge type in the name of its table, and whether that has a row
/// for each edge rather than for each end. These are OGB's text, binary and large-scale layouts.
const LAYOUTS: [(&str, &str, bool); 3] =
    [("relations/", "/edge", true), ("edge_index_dict/", "", false), ("", "/edge_index", false)];

impl TypedGraph {
    /// The graph of a heterogeneous OGB folder, such as ogbn-mag's, that has been opened as a store
    /// or imported into one.
    ///
    /// OGB lists each edge one way only. With `reverses`, each type `(a, r, b)` gets a type
    /// `(b, rev_r, a)` whose edges have the same ids, so that a sample can reach either end.
    ///
    /// ```
    /// use hostgather::{HostTensor, TypedGraph};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let mut store = hostgather::FeatureStore::create(path, &hostgather::OpenOptions::new())?;
    /// // A row for each edge, under the name that OGB's text layout gives it.
    /// let edges = HostTensor::from_vec(vec![0i64, 1, /* and */ 0, 2], &[2, 2])?;
    /// store.insert("relations/author___writes___paper/edge", &edges)?;
    /// let graph = TypedGraph::from_ogb(&store, true)?;
    /// assert_eq!(graph.in_degrees(("paper", "rev_writes", "author"))?, [2]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Format`] if the store holds no typed edges, or several graphs.
    /// - [`Error::InvalidArgument`] if a table of edges has the wrong shape, or no
    ///   [`host`](crate::UnifiedTensor::host) view.
    /// - Otherwise those of [`FeatureStore::get`] and [`from_edges`](Self::from_edges).
    pub fn from_ogb(store: &FeatureStore, reverses: bool) -> Result<Self> {
        let keys = store.keys();
        let mut tables = Vec::new();
        for key in &keys {
            if let Some((edge_type, row_an_edge)) = edge_type_in(key) {
                tables.push((edge_type, ends_of(store, key, row_an_edge)?));
            }
        }
        if tables.is_empty() {
            let why = "it has no typed edges, such as raw/relations/author___writes___paper";
            return Err(Error::format(store.path(), why));
        }
        let (mut lists, mut num_nodes) = (Vec::new(), Vec::<(String, usize)>::new());
        for (edge_type, [from, to]) in &tables {
            let ways = [(edge_type.clone(), from, to), (edge_type.reversed(), to, from)];
            for (edge_type, from, to) in ways.into_iter().take(1 + usize::from(reverses)) {
                let sources = Integers::of_table(from, "sources")?;
                let targets = Integers::of_table(to, "targets")?;
                lists.push(EdgeList { edge_type, sources, targets, with_reverses: false });
            }
        }
        for key in &keys {
            match counted_type_in(key) {
                Some((name, true)) => {
                    let counts = store.get(key)?.host()?.copy(Numa::default())?;
                    num_nodes.push((name.into(), only_count(&counts, store.path(), key)?));
                }
                Some((name, false)) => num_nodes.push((name.into(), store.get(key)?.len())),
                None => {}
            }
        }
        build::graph(num_nodes, &lists)
    }
}

/// The type of node that a table counts, and whether it holds the count or has a row for each node.
/// The large-scale layout has its counts only in a pickle.
pub(super) fn counted_type_in(key: &str) -> Option<(&str, bool)> {
    let by_rows = key.strip_suffix("/node_feat").filter(|name| !name.contains('/'));
    key.strip_prefix("num_nodes_dict/")
        .map(|name| (name, true))
        .or(by_rows.map(|name| (name, false)))
}

pub(super) fn edge_type_in(key: &str) -> Option<(EdgeType, bool)> {
    LAYOUTS.into_iter().find_map(|(before, after, row_an_edge)| {
        let names = key.strip_prefix(before)?.strip_suffix(after)?;
        let [source, relation, target] = names.split("___").collect::<Vec<_>>().try_into().ok()?;
        Some(((source, relation, target).into(), row_an_edge))
    })
}

/// The sources and the targets, each contiguous.
fn ends_of(store: &FeatureStore, key: &str, row_an_edge: bool) -> Result<[HostTensor; 2]> {
    let table = store.get(key)?;
    let (table, axis) = (table.host()?, usize::from(row_an_edge));
    if table.shape().len() != 2 || table.shape()[axis] != 2 {
        return Err(invalid!(
            "{key:?} has the shape {:?}, which is no list of edges",
            table.shape()
        ));
    }
    let end = |end: usize| match row_an_edge {
        true => table.slice_columns(end..end + 1)?.copy(Numa::default()),
        false => table.slice_rows(end..end + 1),
    };
    Ok([end(0)?, end(1)?])
}

/// `counts` is the contiguous table `key` of `path`.
pub(super) fn only_count(counts: &HostTensor, path: &Path, key: &str) -> Result<usize> {
    match Integers::of_table(counts, "node counts")?.to_vec()?[..] {
        [count] if count >= 0 => Ok(count as usize),
        _ => Err(Error::format(path, format!("{key:?} must count the nodes of one graph"))),
    }
}
