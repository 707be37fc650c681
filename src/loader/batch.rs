//! A batch of a graph without types.

use std::ops::Index;

use crate::backend::{Array, Stream};
use crate::{NodeBatch, Result, TypedBatch};

/// The rows of some nodes, and the edges that were sampled among them. Indices are `int64`.
///
/// Every array is on the loader's device, and its memory is not reused while it lives. On an
/// accelerator its contents may still be in flight: the library's own calls wait for them, and
/// [`use_on`](Self::use_on) makes the caller's work do so.
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Each table's name and its rows for `ids`, then each edge table's for `edge_ids`.
    pub rows: Vec<(String, Array)>,
    /// The seeds, then the other nodes that were sampled.
    pub ids: Array,
    /// The number of seeds.
    pub batch_size: usize,
    /// The position of each seed among all those that the loader was given.
    pub input_ids: Array,
    /// With a sampler, the edges in shape `[2, edges]`: sources, then targets, as positions in
    /// `ids`.
    pub edge_index: Option<Array>,
    /// With a sampler, the id of each edge in the graph.
    pub edge_ids: Option<Array>,
    /// The number of seeds, then the number of nodes that each hop added.
    pub num_sampled_nodes: Vec<usize>,
    /// The number of edges that each hop added.
    pub num_sampled_edges: Vec<usize>,
    /// As [`NodeBatch::subgraph_ids`].
    pub subgraph_ids: Option<Array>,
    /// As [`TypedBatch::seed_times`].
    pub seed_times: Option<Array>,
    /// As [`TypedBatch::link_index`].
    pub link_index: Option<Array>,
    /// As [`TypedBatch::negative_index`].
    pub negative_index: Option<Array>,
    /// As [`TypedBatch::labels`].
    pub labels: Option<Array>,
}

impl Batch {
    /// `batch` has one type of node, and at most one of edge.
    pub(super) fn of(mut batch: TypedBatch) -> Self {
        let NodeBatch { ids, subgraph_ids, num_sampled, rows } = batch.nodes.remove(0);
        let mut whole = Self {
            rows,
            ids,
            batch_size: batch.batch_size,
            input_ids: batch.input_ids,
            edge_index: None,
            edge_ids: None,
            num_sampled_nodes: num_sampled,
            num_sampled_edges: Vec::new(),
            subgraph_ids,
            seed_times: batch.seed_times,
            link_index: batch.link_index,
            negative_index: batch.negative_index,
            labels: batch.labels,
        };
        if let Some(edges) = batch.edges.pop() {
            whole.rows.extend(edges.rows);
            (whole.edge_index, whole.edge_ids) = (Some(edges.edge_index), edges.edge_ids);
            whole.num_sampled_edges = edges.num_sampled;
        }
        whole
    }

    /// The rows of the table with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.rows.iter().find(|(table, _)| table == name).map(|(_, rows)| rows)
    }

    /// Calls [`Array::use_on`] for every array: `stream` waits for the batch, and the host does not.
    ///
    /// See the example on [`Loader::from_store`](crate::Loader::from_store).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the batch is on a device and `stream`
    /// is another's, and [`Capturing`](crate::Error::Capturing) if that stream is capturing a
    /// graph.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        let of_sample = [&self.edge_index, &self.edge_ids, &self.subgraph_ids];
        let of_seeds = [&self.seed_times, &self.link_index, &self.negative_index, &self.labels];
        let optional = of_sample.into_iter().chain(of_seeds).flatten();
        let rows = self.rows.iter().map(|(_, rows)| rows);
        let mut arrays = [&self.ids, &self.input_ids].into_iter().chain(optional).chain(rows);
        arrays.try_for_each(|array| array.use_on(stream))
    }
}

impl Index<&str> for Batch {
    type Output = Array;

    /// Panics if the loader has no table with this name.
    fn index(&self, name: &str) -> &Array {
        self.get(name).unwrap_or_else(|| panic!("the batch has no table named {name:?}"))
    }
}
