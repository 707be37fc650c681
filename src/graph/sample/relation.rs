//! What a sampler works out in advance about one type of edge.

use std::sync::OnceLock;

use crate::Result;
use crate::graph::TypedGraph;
use crate::graph::csc::{Csc, Edges, Word};
use crate::memory::{Pooled, fallible};
use crate::tensor::{HostTensor, Layout};

use super::list::List;
use super::repeats::Repeats;
use super::weights::Weights;

pub(super) struct NodeTimes {
    pub times: Vec<i64>,
    /// Made when a negative first needs it.
    in_order: OnceLock<Vec<usize>>,
}

impl NodeTimes {
    pub(super) fn new(times: Vec<i64>) -> Self {
        Self { times, in_order: OnceLock::new() }
    }

    /// The nodes, earliest first.
    pub(super) fn in_order(&self) -> Result<&[usize]> {
        if self.in_order.get().is_none() {
            let mut nodes = fallible::collect(0..self.times.len())?;
            nodes.sort_unstable_by_key(|&node| (self.times[node], node));
            self.in_order.get_or_init(|| nodes);
        }
        Ok(self.in_order.get().expect("set above"))
    }
}

/// Each list has an item for each edge, in the order of [`Relation::csc`].
pub(super) struct Relation {
    index: usize,
    /// `None` takes every edge.
    pub fanouts: Vec<Option<usize>>,
    /// The edges with each column in order of time, if the graph's own are not.
    sorted: Option<HostTensor>,
    pub times: Option<List<i64>>,
    pub weights: Option<Weights>,
    /// Only for LABOR.
    pub repeats: Option<Repeats>,
    /// The low halves of the sources, sorted within each column. Made when negatives first need it.
    sources: OnceLock<List<u32>>,
}

impl Relation {
    pub(super) fn new(index: usize, fanouts: Vec<Option<usize>>) -> Self {
        Self {
            index,
            fanouts,
            sorted: None,
            times: None,
            weights: None,
            repeats: None,
            sources: OnceLock::new(),
        }
    }

    pub(super) fn csc<'a>(&'a self, graph: &'a TypedGraph) -> Csc<'a> {
        let csc = graph.csc(self.index);
        Csc { edges: self.sorted.as_ref().map_or(csc.edges, Edges::of), ..csc }
    }

    /// Sorts each column by time, so that the edges that are early enough for a seed come first.
    /// `time_of` takes an edge's source and id.
    pub(super) fn set_times(
        &mut self,
        graph: &TypedGraph,
        time_of: impl Fn([usize; 2]) -> i64 + Sync,
    ) -> Result<()> {
        let (csc, mut times) = (graph.csc(self.index), List::default());
        csc.for_each_column(times.grow(csc.num_edges())?, |column, times| {
            times.iter_mut().zip(column).for_each(|(time, at)| *time = time_of(csc.edges.get(at)));
            Ok(())
        })?;
        let unsorted = &times[..];
        if !(0..csc.num_targets()).all(|target| unsorted[csc.column(target)].is_sorted()) {
            self.sorted = Some(match csc.edges {
                Edges::Narrow(edges) => sorted_by_time(csc, edges, unsorted),
                Edges::Wide(edges) => sorted_by_time(csc, edges, unsorted),
            }?);
            csc.for_each_column(&mut times, |_, times| {
                times.sort_unstable();
                Ok(())
            })?;
        }
        self.times = Some(times);
        Ok(())
    }

    /// `by_id` has a weight for each edge. The times must be set first, as they move the edges.
    pub(super) fn set_weights(&mut self, graph: &TypedGraph, by_id: &[f64]) -> Result<()> {
        self.weights = Some(Weights::new(self.csc(graph), by_id)?);
        Ok(())
    }

    /// A test of whether an edge joins a source to a target. Above 2^32 nodes it may also say yes for
    /// a few that none does, which only costs a negative another draw.
    pub(super) fn edge_test<'a>(
        &'a self,
        graph: &'a TypedGraph,
    ) -> Result<impl Fn([i64; 2]) -> bool + 'a> {
        let csc = graph.csc(self.index);
        // Not built inside `get_or_init`, where other threads would wait and could not be stopped.
        if self.sources.get().is_none() {
            let mut sources = List::default();
            csc.for_each_column(sources.grow(csc.num_edges())?, |column, sources| {
                sources
                    .iter_mut()
                    .zip(column)
                    .for_each(|(to, at)| *to = csc.edges.get(at)[0] as u32);
                sources.sort_unstable();
                Ok(())
            })?;
            self.sources.get_or_init(|| sources);
        }
        let sources = &self.sources.get().expect("set above")[..];
        Ok(move |[source, target]: [i64; 2]| {
            sources[csc.column(target as usize)].binary_search(&(source as u32)).is_ok()
        })
    }
}

/// Edges with the same time keep their order.
fn sorted_by_time<W: Word>(csc: Csc<'_>, edges: &[[W; 2]], times: &[i64]) -> Result<HostTensor> {
    let mut memory = Pooled::take(size_of_val(edges))?;
    let sorted = bytemuck::cast_slice_mut::<_, W>(memory.bytes_mut()).as_chunks_mut().0;
    csc.for_each_column(sorted, |column, sorted| {
        let mut order = fallible::collect(column.map(|at| (times[at], at)))?;
        order.sort_unstable();
        sorted.iter_mut().zip(order).for_each(|(edge, (_, at))| *edge = edges[at]);
        Ok(())
    })?;
    HostTensor::from_pooled(memory, Layout::new(&[edges.len(), 2], W::DTYPE)?)
}
