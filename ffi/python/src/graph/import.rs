//! Building a saved graph from stored tables of edges.

use hostgather::GraphOptions;
use pyo3::prelude::*;

use super::Names;
use crate::store::Store;

/// A graph without types has one type of edge and one of node, whose names are empty.
#[pyfunction]
pub fn import_graph(
    py: Python<'_>,
    store: &Store,
    name: &str,
    edges: Vec<(Names, String)>,
    nodes: Vec<(String, usize)>,
    undirected: bool,
    memory_bytes: Option<usize>,
) -> PyResult<()> {
    let options = GraphOptions::new().undirected(undirected);
    let options = memory_bytes.into_iter().fold(options, GraphOptions::memory_bytes);
    let options =
        nodes.into_iter().fold(options, |own, (name, count)| own.num_nodes_of(name, count));
    store.write(py, |store| store.import_typed_graph(name, edges, &options))
}
