//! A graph in compressed sparse columns.
#![allow(unsafe_code)]

use std::fmt;

use super::{Integers, build};
use crate::Result;
use crate::backend::ArrayRef;
use crate::tensor::{DType, Element, HostTensor};

/// A directed graph that lists each node's incoming edges. Clones share its memory.
///
/// An edge's id is its position in the lists that the graph was made from, so it is also its row in
/// a table of edge features. A graph takes 8 bytes a node and 8 bytes an edge, or 16 an edge once it
/// has more than 2^31 nodes or 2^32 edges.
///
/// ```
/// let graph = hostgather::Graph::from_edges(&[0, 1, 2], &[1, 2, 1], None)?;
/// assert_eq!((graph.num_nodes(), graph.num_edges()), (3, 3));
/// assert_eq!(graph.in_degrees(), [0, 2, 1]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph {
    /// `uint64`. The edges into node `n` are those from `offsets[n]` up to `offsets[n + 1]`.
    offsets: HostTensor,
    /// A source and an id for each edge, side by side so that sampling one costs one cache miss.
    edges: HostTensor,
}

/// The integer that holds a node or an edge id.
pub(super) trait Word: Element + Eq {
    const MAX: Self;
    fn new(value: usize) -> Self;
    fn get(self) -> usize;
}

macro_rules! words {
    ($($rust:ty),*) => {$(
        impl Word for $rust {
            const MAX: Self = <$rust>::MAX;

            #[inline(always)]
            fn new(value: usize) -> Self {
                value as Self
            }

            #[inline(always)]
            fn get(self) -> usize {
                self as usize
            }
        }
    )*};
}

words!(u32, u64);

/// With `u32` words, the upper half is left for numbering a sample's repeated seeds.
pub(super) const MOST_NARROW_NODES: usize = 1 << 31;

impl Graph {
    /// The graph with an edge from each of `sources` to the matching one of `targets`, built on
    /// every thread. Self loops and repeated edges are kept.
    ///
    /// Without `num_nodes`, the last node is the highest that an edge names.
    pub fn from_edges<'a, 'b>(
        sources: impl Into<ArrayRef<'a>>,
        targets: impl Into<ArrayRef<'b>>,
        num_nodes: Option<usize>,
    ) -> Result<Self> {
        let sources = Integers::new(sources.into(), "sources")?;
        let targets = Integers::new(targets.into(), "targets")?;
        let num_nodes = build::count_nodes(&sources, &targets, num_nodes)?;
        let (offsets, edges) = match num_nodes <= MOST_NARROW_NODES && sources.len() <= 1 << 32 {
            true => build::sort_by_target::<u32>(&sources, &targets, num_nodes),
            false => build::sort_by_target::<u64>(&sources, &targets, num_nodes),
        }?;
        Ok(Self { offsets, edges })
    }

    /// The number of nodes.
    pub fn num_nodes(&self) -> usize {
        self.offsets.layout().rows() - 1
    }

    /// The number of edges.
    pub fn num_edges(&self) -> usize {
        self.edges.layout().rows()
    }

    /// The number of edges into each node.
    pub fn in_degrees(&self) -> Vec<i64> {
        self.offsets().windows(2).map(|ends| (ends[1] - ends[0]) as i64).collect()
    }

    /// The sources and the targets that the graph was made from.
    pub fn to_edges(&self) -> (Vec<i64>, Vec<i64>) {
        match self.is_narrow() {
            true => self.list_edges::<u32>(),
            false => self.list_edges::<u64>(),
        }
    }

    fn list_edges<W: Word>(&self) -> (Vec<i64>, Vec<i64>) {
        let (mut sources, mut targets) = (vec![0; self.num_edges()], vec![0; self.num_edges()]);
        let edges = self.edges::<W>();
        for (target, ends) in self.offsets().windows(2).enumerate() {
            for [source, id] in &edges[ends[0]..ends[1]] {
                (sources[id.get()], targets[id.get()]) = (source.get() as i64, target as i64);
            }
        }
        (sources, targets)
    }

    /// Their contents may be anything: every use of them is checked against their lengths.
    pub(super) fn of_arrays(offsets: HostTensor, edges: HostTensor) -> Self {
        Self { offsets, edges }
    }

    /// The offsets and the edges, to be read only.
    pub(super) fn arrays(&self) -> [&HostTensor; 2] {
        [&self.offsets, &self.edges]
    }

    pub(super) fn is_narrow(&self) -> bool {
        self.edges.dtype() == DType::U32
    }

    pub(super) fn offsets(&self) -> &[usize] {
        elements(&self.offsets)
    }

    pub(super) fn edges<W: Word>(&self) -> &[[W; 2]] {
        elements(&self.edges).as_chunks().0
    }
}

/// `array` must be one of a graph's own.
fn elements<T: Element>(array: &HostTensor) -> &[T] {
    assert!(array.dtype() == T::DTYPE && array.layout().is_contiguous());
    // SAFETY: the rows are contiguous and live as long as `array`. A graph lends its arrays to
    // nothing that writes, and a store's files are read-only and never changed in place.
    let bytes = unsafe { std::slice::from_raw_parts(array.as_ptr(), array.layout().nbytes()) };
    bytemuck::cast_slice(bytes)
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes, {} edges)", self.num_nodes(), self.num_edges())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NeighborSampler;

    #[test]
    fn wide_words_give_the_same_graph_and_samples() {
        let (sources, targets): (Vec<i64>, Vec<i64>) = (0..900).map(|e| (e % 31, e % 47)).unzip();
        let narrow = Graph::from_edges(&sources, &targets, None).unwrap();
        let [from, to] = [&sources, &targets].map(|ids| Integers::new(ids.into(), "ids").unwrap());
        let (offsets, edges) = build::sort_by_target::<u64>(&from, &to, 47).unwrap();
        let wide = Graph { offsets, edges };
        assert!(narrow.is_narrow() && !wide.is_narrow());
        assert_eq!(wide.to_edges(), narrow.to_edges());
        let sample = |graph| NeighborSampler::new(graph, &[4, 3]).unwrap().sample(&[5, 40], 1);
        assert_eq!(sample(&wide).unwrap(), sample(&narrow).unwrap());
    }
}
