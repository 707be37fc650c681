//! Graphs, and the graph of nearest neighbours.

mod import;
mod pace;
mod sampler;

use hostgather::{EdgeType, KnnOptions};
use pyo3::prelude::*;

pub use self::pace::Pace;
pub use self::sampler::{Sampler, Seeds, batch_to_python};
use crate::array::Array;
use crate::call::{detached, exception, interruptible, parse, sized};
use crate::store::Store;

/// An edge type's source, relation and target.
pub type Names = (String, String, String);

/// Building or listing an edge takes as long as copying this many bytes.
const BYTES_AN_EDGE: usize = 64;

#[pyclass(frozen, module = "hostgather._native")]
pub struct Graph(pub hostgather::Graph);

#[pymethods]
impl Graph {
    #[new]
    fn new(
        py: Python<'_>,
        sources: &Array,
        targets: &Array,
        nodes: Option<usize>,
        undirected: bool,
    ) -> PyResult<Self> {
        let (sources, targets) = (input(sources)?, input(targets)?);
        let build = || match undirected {
            true => hostgather::Graph::from_undirected_edges(sources, targets, nodes),
            false => hostgather::Graph::from_edges(sources, targets, nodes),
        };
        interruptible(py, build).map(Self)
    }

    #[staticmethod]
    fn load(py: Python<'_>, store: &Store, name: &str) -> PyResult<Self> {
        store.read_at_length(py, |store| hostgather::Graph::load(store, name)).map(Self)
    }

    #[staticmethod]
    fn names(py: Python<'_>, store: &Store) -> PyResult<Vec<String>> {
        store.read(py, |store| Ok(hostgather::Graph::names(store)))
    }

    fn save(&self, py: Python<'_>, store: &Store, name: &str) -> PyResult<()> {
        store.write(py, |store| self.0.save(store, name))
    }

    fn typed(&self) -> TypedGraph {
        TypedGraph((&self.0).into())
    }
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct TypedGraph(pub hostgather::TypedGraph);

#[pymethods]
impl TypedGraph {
    #[new]
    fn new(
        py: Python<'_>,
        nodes: Vec<(String, usize)>,
        edges: Vec<(Names, Bound<'_, Array>, Bound<'_, Array>)>,
        undirected: bool,
    ) -> PyResult<Self> {
        let mut lists = Vec::new();
        for (names, sources, targets) in &edges {
            lists.push((names.clone(), input(sources.get())?, input(targets.get())?));
        }
        let build = || match undirected {
            true => hostgather::TypedGraph::from_undirected_edges(nodes, lists),
            false => hostgather::TypedGraph::from_edges(nodes, lists),
        };
        interruptible(py, build).map(Self)
    }

    #[staticmethod]
    fn from_ogb(py: Python<'_>, store: &Store, reverses: bool) -> PyResult<Self> {
        store
            .read_at_length(py, |store| hostgather::TypedGraph::from_ogb(store, reverses))
            .map(Self)
    }

    #[staticmethod]
    fn load(py: Python<'_>, store: &Store, name: &str) -> PyResult<Self> {
        store.read_at_length(py, |store| hostgather::TypedGraph::load(store, name)).map(Self)
    }

    #[staticmethod]
    fn names(py: Python<'_>, store: &Store) -> PyResult<Vec<String>> {
        store.read(py, |store| Ok(hostgather::TypedGraph::names(store)))
    }

    fn save(&self, py: Python<'_>, store: &Store, name: &str) -> PyResult<()> {
        store.write(py, |store| self.0.save(store, name))
    }

    fn node_types(&self) -> Vec<(String, usize)> {
        self.0.node_types().into()
    }

    /// Each with its number of edges.
    fn edge_types(&self) -> PyResult<Vec<(Names, usize)>> {
        let describe = |edge_type: &EdgeType| {
            let EdgeType { source, relation, target } = edge_type.clone();
            Ok(((source, relation, target), self.0.num_edges(edge_type).map_err(exception)?))
        };
        self.0.edge_types().iter().map(describe).collect()
    }

    fn in_degrees(&self, py: Python<'_>, edge_type: Names) -> PyResult<Array> {
        detached(py, || list(self.0.in_degrees(edge_type)?))
    }

    fn to_edges(&self, py: Python<'_>, edge_type: Names) -> PyResult<(Array, Array)> {
        let edges = self.0.num_edges(edge_type.clone()).map_err(exception)?;
        sized(py, edges.saturating_mul(BYTES_AN_EDGE), || {
            let (sources, targets) = self.0.to_edges(edge_type)?;
            Ok((list(sources)?, list(targets)?))
        })
    }
}

/// An array on the host that the package can hand to any framework.
fn list(values: Vec<i64>) -> hostgather::Result<Array> {
    let shape = [values.len()];
    hostgather::HostTensor::from_vec(values, &shape).map(|values| Array::of_table(values, true))
}

#[pyfunction]
pub fn knn_graph(
    py: Python<'_>,
    x: &Array,
    k: usize,
    batch: Option<&Array>,
    loops: bool,
    flow: &str,
    cosine: bool,
) -> PyResult<Array> {
    let mut options = KnnOptions::new().loops(loops).flow(parse(flow)?).cosine(cosine);
    if let Some(batch) = batch {
        options = options.batch(input(batch)?);
    }
    let x = input(x)?;
    interruptible(py, || hostgather::knn_graph(x, k, &options)).map(Array::from)
}

#[pyfunction]
fn fingerprint(py: Python<'_>, ids: &Array) -> PyResult<u64> {
    let (bytes, ids) = (ids.count().saturating_mul(size_of::<i64>()), input(ids)?);
    sized(py, bytes, || hostgather::fingerprint(ids))
}

/// An array for a call that has read all of it by the time that it returns.
#[allow(unsafe_code)]
pub fn input(array: &Array) -> PyResult<hostgather::ArrayRef<'_>> {
    // SAFETY: graphs, samplers and loaders copy a device's array to the host, and wait for the copy.
    unsafe { array.as_input() }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MOST_FANOUTS", hostgather::SamplerOptions::MOST_FANOUTS)?;
    module.add_class::<Graph>()?;
    module.add_class::<TypedGraph>()?;
    module.add_class::<Sampler>()?;
    module.add_class::<Seeds>()?;
    module.add_function(wrap_pyfunction!(fingerprint, module)?)?;
    module.add_function(wrap_pyfunction!(import::import_graph, module)?)?;
    module.add_function(wrap_pyfunction!(knn_graph, module)?)?;
    Ok(())
}
