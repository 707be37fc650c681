//! One batch, and how it is made.

use std::ops::Index;

use super::Job;
use super::upload::place;
use crate::Result;
use crate::backend::{Array, Stream};

/// The rows of some nodes, and the edges that were sampled among them. Indices are `int64`.
///
/// Every array is on the loader's device, and its memory is not reused while it lives. On an
/// accelerator its contents may still be on their way: the library's own calls wait for them, and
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
    /// With a sampler, the edges' sources above their targets, as positions in `ids`.
    pub edge_index: Option<Array>,
    /// With a sampler, the id of each edge in the graph.
    pub edge_ids: Option<Array>,
    /// The number of seeds, then the number of nodes that each hop added.
    pub num_sampled_nodes: Vec<usize>,
    /// The number of edges that each hop added.
    pub num_sampled_edges: Vec<usize>,
}

impl Batch {
    /// The rows of the table with this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.rows.iter().find(|(table, _)| table == name).map(|(_, rows)| rows)
    }

    /// Calls [`Array::use_on`] for every array: `stream` waits for the batch, and the host does not.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        let indices = [&self.ids, &self.input_ids].into_iter().chain(&self.edge_index);
        let mut arrays =
            indices.chain(&self.edge_ids).chain(self.rows.iter().map(|(_, rows)| rows));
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

impl Job {
    /// The batch of the seeds at `positions`. `seed` picks its sample.
    pub(super) fn make_batch(&self, positions: &[i64], seed: u64) -> Result<Batch> {
        let (stream, gather) = (self.side_stream()?, self.gather_options()?);
        let list = |values: &[i64]| place(values, &[values.len()], stream);
        let seeds: Vec<i64> = positions.iter().map(|&at| self.seeds[at as usize]).collect();
        let sampler = self.options.sampler.as_ref();
        let sample = sampler.map(|sampler| sampler.sample(&seeds, seed)).transpose()?;
        let ids = sample.as_ref().map_or(&seeds, |sample| &sample.ids);
        let mut batch = Batch {
            rows: self.tables.gather(ids, &gather)?,
            ids: list(ids)?,
            batch_size: seeds.len(),
            input_ids: list(positions)?,
            edge_index: None,
            edge_ids: None,
            num_sampled_nodes: vec![seeds.len()],
            num_sampled_edges: Vec::new(),
        };
        if let Some(sample) = sample {
            batch.rows.extend(self.options.edge_tables.gather(&sample.edge_ids, &gather)?);
            batch.edge_index =
                Some(place(&sample.edge_index, &[2, sample.edge_ids.len()], stream)?);
            batch.edge_ids = Some(list(&sample.edge_ids)?);
            batch.num_sampled_nodes = sample.num_sampled_nodes;
            batch.num_sampled_edges = sample.num_sampled_edges;
        }
        Ok(batch)
    }
}
