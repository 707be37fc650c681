//! What a sampler finds, and a loader then adds rows to.

use crate::Result;
use crate::backend::{Array, Device, Stream};
use crate::tensor::DType;

/// The nodes and the edges that were sampled around some seeds, by type. Indices are `int64`.
///
/// From a loader, every array is on the loader's device. On an accelerator its contents may still
/// be in flight: the library's own calls wait for them, and [`use_on`](Self::use_on) makes the
/// caller's work do so.
#[derive(Debug)]
#[non_exhaustive]
pub struct TypedBatch {
    /// In the order of the graph's node types.
    pub nodes: Vec<NodeBatch>,
    /// In the order of the graph's edge types.
    pub edges: Vec<EdgeBatch>,
    /// The number of seeds, without any negatives.
    pub batch_size: usize,
    /// The position of each seed among all those that were given.
    pub input_ids: Array,
    /// The times that the seeds were given: one for each node, or each column of `link_index`.
    pub seed_times: Option<Array>,
    /// With links as seeds, a row of their sources and a row of their targets, as positions in the
    /// `ids` of those two types. Binary negatives follow the real links.
    pub link_index: Option<Array>,
    /// With triplet negatives, a row of wrong targets for each link, as positions in `ids`.
    pub negative_index: Option<Array>,
    /// A label for each column of `link_index`. Binary negatives get zeros, and if no labels were
    /// given the real links then get `float32` ones.
    pub labels: Option<Array>,
}

/// A batch's nodes of one type.
#[derive(Debug)]
#[non_exhaustive]
pub struct NodeBatch {
    /// The seeds, then every other node once, in order of hop. In a disjoint sample, a node comes
    /// once for each subgraph that reaches it.
    pub ids: Array,
    /// In a disjoint sample, the seed that each node was sampled for, as a position in `input_ids`.
    pub subgraph_ids: Option<Array>,
    /// The number of seeds, then the number of nodes that each hop added.
    pub num_sampled: Vec<usize>,
    /// Each table's name and its rows for `ids`.
    pub rows: Vec<(String, Array)>,
}

/// A batch's edges of one type.
#[derive(Debug)]
#[non_exhaustive]
pub struct EdgeBatch {
    /// A row of sources and a row of targets, as positions in the `ids` of their node types.
    pub edge_index: Array,
    /// The id of each edge in the graph. A bidirectional sample has none for a type that gains the
    /// reverses of another.
    pub edge_ids: Option<Array>,
    /// The number of edges that each hop added. Empty unless the sample is directional.
    pub num_sampled: Vec<usize>,
    /// Each table's name and its rows for `edge_ids`.
    pub rows: Vec<(String, Array)>,
}

impl TypedBatch {
    pub(crate) fn new(nodes: Vec<NodeBatch>, edges: Vec<EdgeBatch>, size: usize) -> Result<Self> {
        Ok(Self {
            nodes,
            edges,
            batch_size: size,
            input_ids: indices(&[size], 0..size as i64)?,
            seed_times: None,
            link_index: None,
            negative_index: None,
            labels: None,
        })
    }

    /// A batch of these nodes alone, as a loader without a sampler makes.
    pub(crate) fn of_nodes(ids: &[i64]) -> Result<Self> {
        let nodes = NodeBatch {
            ids: indices(&[ids.len()], ids.iter().copied())?,
            subgraph_ids: None,
            num_sampled: vec![ids.len()],
            rows: Vec::new(),
        };
        Self::new(vec![nodes], Vec::new(), ids.len())
    }

    /// Calls [`Array::use_on`] for every array: `stream` waits for the batch, and the host does not.
    ///
    /// See the example on [`Loader::make_batch`](crate::Loader::make_batch).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the batch is on a device and `stream`
    /// is another's, and [`Capturing`](crate::Error::Capturing) if that stream is capturing a
    /// graph.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        let nodes = self.nodes.iter().map(|nodes| (&nodes.ids, &nodes.subgraph_ids, &nodes.rows));
        let edges =
            self.edges.iter().map(|edges| (&edges.edge_index, &edges.edge_ids, &edges.rows));
        let of_types = nodes.chain(edges).flat_map(|(first, second, rows)| {
            second.iter().chain([first]).chain(rows.iter().map(|(_, rows)| rows))
        });
        let of_seeds = [&self.seed_times, &self.link_index, &self.negative_index, &self.labels];
        let mut arrays = of_types.chain(of_seeds.into_iter().flatten()).chain([&self.input_ids]);
        arrays.try_for_each(|array| array.use_on(stream))
    }

    /// The ids that tables are gathered by: those of each node type, and then of each edge type.
    pub(crate) fn ids_by_type(&self) -> impl Iterator<Item = Option<&Array>> {
        let nodes = self.nodes.iter().map(|nodes| Some(&nodes.ids));
        nodes.chain(self.edges.iter().map(|edges| edges.edge_ids.as_ref()))
    }

    /// Every array but the rows.
    pub(crate) fn indices_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        let nodes = self.nodes.iter_mut().map(|nodes| (&mut nodes.ids, &mut nodes.subgraph_ids));
        let edges = self.edges.iter_mut().map(|edges| (&mut edges.edge_index, &mut edges.edge_ids));
        let of_types =
            nodes.chain(edges).flat_map(|(first, second)| second.iter_mut().chain([first]));
        let of_seeds = [
            &mut self.seed_times,
            &mut self.link_index,
            &mut self.negative_index,
            &mut self.labels,
        ];
        of_types.chain(of_seeds.into_iter().flatten()).chain([&mut self.input_ids])
    }
}

/// An `int64` array on the host, whose elements `fill` must all set.
pub(super) fn filled(shape: &[usize], fill: impl FnOnce(&mut [i64])) -> Result<Array> {
    let mut array = Array::empty(shape, DType::I64, Device::CPU)?;
    fill(bytemuck::cast_slice_mut(array.as_bytes_mut()?));
    Ok(array)
}

/// The same, from as many values as it has elements.
pub(super) fn indices(shape: &[usize], values: impl Iterator<Item = i64>) -> Result<Array> {
    filled(shape, |cells| cells.iter_mut().zip(values).for_each(|(cell, value)| *cell = value))
}
