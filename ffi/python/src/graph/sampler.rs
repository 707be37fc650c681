//! Samplers, their seeds, and their batches as tuples.

use hostgather::{
    LinkSeeds, Negatives, NodeSeeds, Sampler as _, SamplerOptions, TypedBatch, TypedSampler,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::{BYTES_AN_EDGE, Names, Pace, TypedGraph, input};
use crate::array::Array;
use crate::call::{parse, sized};
use crate::framework::Framework;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options<'py> {
    fanouts: Option<Vec<i64>>,
    own_fanouts: Vec<(Names, Vec<i64>)>,
    replace: bool,
    disjoint: bool,
    subgraph: String,
    method: String,
    latest: bool,
    node_times: Vec<(String, Bound<'py, Array>)>,
    edge_times: Vec<(Names, Bound<'py, Array>)>,
    weights: Vec<(Names, Bound<'py, Array>)>,
}

impl Options<'_> {
    fn convert(&self) -> PyResult<SamplerOptions<'_>> {
        let mut options = (self.fanouts.as_deref().map(SamplerOptions::new).unwrap_or_default())
            .replace(self.replace)
            .disjoint(self.disjoint)
            .subgraph(parse(&self.subgraph)?)
            .method(parse(&self.method)?)
            .latest(self.latest);
        for (names, fanouts) in &self.own_fanouts {
            options = options.fanouts_of(names.clone(), fanouts);
        }
        for (name, times) in &self.node_times {
            options = options.node_times(name, input(times.get())?);
        }
        for (names, times) in &self.edge_times {
            options = options.edge_times(names.clone(), input(times.get())?);
        }
        for (names, weights) in &self.weights {
            options = options.weights(names.clone(), input(weights.get())?);
        }
        Ok(options)
    }
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct Sampler {
    pub sampler: TypedSampler,
    pace: Pace,
}

#[pymethods]
impl Sampler {
    #[new]
    fn new(py: Python<'_>, graph: &TypedGraph, options: Options<'_>) -> PyResult<Self> {
        let (graph, converted) = (&graph.0, options.convert()?);
        let edges: usize = graph.edge_types().iter().flat_map(|names| graph.num_edges(names)).sum();
        let lists = options.node_times.len() + options.edge_times.len() + options.weights.len();
        let bytes = if lists == 0 { 0 } else { edges.saturating_mul(BYTES_AN_EDGE) };
        let sampler = sized(py, bytes, || TypedSampler::new(graph, converted))?;
        Ok(Self { sampler, pace: Pace::default() })
    }

    fn sample<'py>(
        &self,
        seeds: &Seeds,
        seed: u64,
        convert: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let batch =
            self.pace.run(convert.py(), || self.sampler.sample_seeds(&seeds.seeds, seed))?;
        batch_to_python(batch, convert)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct LinkOptions<'py> {
    edge_type: Option<Names>,
    times: Option<Bound<'py, Array>>,
    labels: Option<Bound<'py, Array>>,
    exclude: String,
    /// The amount of binary negatives, or of triplet ones, or neither.
    binary: Option<f64>,
    triplet: Option<usize>,
    source_weights: Option<Bound<'py, Array>>,
    target_weights: Option<Bound<'py, Array>>,
    avoid_edges: bool,
}

#[pyclass(frozen, module = "hostgather._native")]
pub struct Seeds {
    pub seeds: hostgather::Seeds,
}

fn optional<'a>(array: &'a Option<Bound<'_, Array>>) -> PyResult<Option<hostgather::ArrayRef<'a>>> {
    array.as_ref().map(|array| input(array.get())).transpose()
}

fn bytes_to_copy(ids: &Array) -> usize {
    ids.shape.first().map_or(0, |len| len.saturating_mul(size_of::<i64>()))
}

#[pymethods]
impl Seeds {
    #[staticmethod]
    fn nodes(
        py: Python<'_>,
        ids: &Array,
        node_type: Option<String>,
        times: Option<Bound<'_, Array>>,
    ) -> PyResult<Self> {
        let (bytes, ids, times) = (bytes_to_copy(ids), input(ids)?, optional(&times)?);
        sized(py, bytes, || {
            let seeds = node_type.into_iter().fold(NodeSeeds::new(ids)?, NodeSeeds::of_type);
            let seeds = times.into_iter().try_fold(seeds, NodeSeeds::times)?;
            Ok(Self { seeds: seeds.into() })
        })
    }

    #[staticmethod]
    fn links(
        py: Python<'_>,
        sources: &Array,
        targets: &Array,
        options: LinkOptions<'_>,
    ) -> PyResult<Self> {
        let LinkOptions { binary, triplet, avoid_edges, .. } = options;
        let (bytes, sources, targets) = (bytes_to_copy(sources), input(sources)?, input(targets)?);
        let (times, labels) = (optional(&options.times)?, optional(&options.labels)?);
        let (from, to) = (optional(&options.source_weights)?, optional(&options.target_weights)?);
        let (edge_type, exclude) = (options.edge_type.clone(), parse(&options.exclude)?);
        sized(py, bytes, || {
            let mut seeds = LinkSeeds::new(sources, targets)?.exclude(exclude);
            seeds = edge_type.into_iter().fold(seeds, LinkSeeds::of_type);
            seeds = times.into_iter().try_fold(seeds, LinkSeeds::times)?;
            seeds = labels.into_iter().try_fold(seeds, LinkSeeds::labels)?;
            if let Some(negatives) =
                binary.map(Negatives::binary).or(triplet.map(Negatives::triplet))
            {
                let negatives = from.into_iter().try_fold(negatives?, Negatives::source_weights)?;
                let negatives = to.into_iter().try_fold(negatives, Negatives::target_weights)?;
                seeds = seeds.negatives(negatives.avoid_edges(avoid_edges))?;
            }
            Ok(Self { seeds: seeds.into() })
        })
    }

    fn __len__(&self) -> usize {
        self.seeds.len()
    }
}

/// The fields of `batch` in the order of the package's `RawBatch`, with each array given to
/// `convert`, which is a [`Framework`] or a function.
pub fn batch_to_python<'py>(
    batch: TypedBatch,
    convert: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = convert.py();
    let framework = convert.cast::<Framework>().ok();
    let array = |array: hostgather::Array| match framework {
        Some(framework) => Framework::give(framework, array),
        None => convert.call1((Array::from(array),)),
    };
    let optional = |value: Option<hostgather::Array>| value.map(array).transpose();
    let part = |first, second, counts: Vec<usize>, tables: Vec<(String, hostgather::Array)>| {
        let rows = PyDict::new(py);
        tables.into_iter().try_for_each(|(name, table)| rows.set_item(name, array(table)?))?;
        (array(first)?, optional(second)?, counts, rows).into_pyobject(py)
    };
    let (nodes, edges) = (PyList::empty(py), PyList::empty(py));
    for one in batch.nodes {
        nodes.append(part(one.ids, one.subgraph_ids, one.num_sampled, one.rows)?)?;
    }
    for one in batch.edges {
        edges.append(part(one.edge_index, one.edge_ids, one.num_sampled, one.rows)?)?;
    }
    let fields = (
        nodes,
        edges,
        batch.batch_size,
        array(batch.input_ids)?,
        optional(batch.seed_times)?,
        optional(batch.link_index)?,
        optional(batch.negative_index)?,
        optional(batch.labels)?,
    );
    fields.into_pyobject(py)
}
