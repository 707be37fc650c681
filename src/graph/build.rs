//! Sorting edges by target, on every thread and with the same result on any number of them.
//!
//! One counting sort would write all over memory. So the edges are first dealt into buckets of
//! neighbouring targets, and then each bucket is sorted while it is in cache.

use std::collections::HashMap;
use std::ops::Range;
use std::slice::IterMut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::csc::Word;
use super::tasks::try_for_each;
use super::typed::Schema;
use super::{EdgeType, Integers, TypedGraph};
use crate::Result;
use crate::backend::{Array, ArrayRef, Device};
use crate::error::invalid;
use crate::memory::{Numa, fallible};
use crate::os::{stop, threads};
use crate::tensor::{DType, HostTensor};

const BUCKETS_WANTED: usize = 512;
/// So that a small graph is one bucket, and wakes no thread.
const FEWEST_BUCKET_EDGES: usize = 1 << 13;
const SHORTEST_STRETCH: usize = 1 << 16;
/// A stretch takes a few milliseconds at most, so Ctrl-C is looked for between stretches.
const LONGEST_STRETCH: usize = 1 << 22;
const BLOCK: usize = 1024;

pub(super) struct EdgeList<'a> {
    pub edge_type: EdgeType,
    pub sources: Integers<'a>,
    pub targets: Integers<'a>,
    /// Whether the edges are followed by their reverses. Both ends then have one type.
    pub with_reverses: bool,
}

impl<'a> EdgeList<'a> {
    pub(super) fn new(
        edge_type: EdgeType,
        sources: ArrayRef<'a>,
        targets: ArrayRef<'a>,
    ) -> Result<Self> {
        let blame = |error| edge_type.blame(error);
        let sources = Integers::new(sources, "sources").map_err(blame)?;
        let targets = Integers::new(targets, "targets").map_err(blame)?;
        Ok(Self { edge_type, sources, targets, with_reverses: false })
    }

    fn num_edges(&self) -> usize {
        self.sources.len() * (1 + usize::from(self.with_reverses))
    }

    fn stretches(&self) -> Vec<Stretch<'_>> {
        let Self { sources, targets, with_reverses, .. } = self;
        let ways = [(sources, targets, 0), (targets, sources, sources.len())];
        let of_way = |(sources, targets, first_id)| {
            let stretch = move |positions| Stretch { sources, targets, positions, first_id };
            stretches(self.sources.len()).into_iter().map(stretch)
        };
        ways.into_iter().take(1 + usize::from(*with_reverses)).flat_map(of_way).collect()
    }
}

/// The edges that one task reads.
struct Stretch<'a> {
    sources: &'a Integers<'a>,
    targets: &'a Integers<'a>,
    positions: Range<usize>,
    /// The id of the edge at position 0 of the two lists.
    first_id: usize,
}

pub(super) fn graph(num_nodes: Vec<(String, usize)>, lists: &[EdgeList<'_>]) -> Result<TypedGraph> {
    let schema = schema_of(num_nodes, lists)?;
    if schema.is_narrow() { in_words::<u32>(schema, lists) } else { in_words::<u64>(schema, lists) }
}

/// Checks the edges, and counts the nodes of the types that `nodes` leaves out.
fn schema_of(mut nodes: Vec<(String, usize)>, lists: &[EdgeList<'_>]) -> Result<Schema> {
    let given = nodes.len();
    let mut indices: HashMap<_, _> = nodes.iter().map(|(name, _)| name.clone()).zip(0..).collect();
    for EdgeList { edge_type, sources, targets, .. } in lists {
        if sources.len() != targets.len() {
            let why = invalid!("there are {} sources but {} targets", sources.len(), targets.len());
            return Err(edge_type.blame(why));
        }
        for (end, name, ids) in
            [("source", &edge_type.source, sources), ("target", &edge_type.target, targets)]
        {
            let index = *indices.entry(name.clone()).or_insert_with(|| {
                nodes.push((name.clone(), 0));
                nodes.len() - 1
            });
            let count = &mut nodes[index].1;
            let needed = nodes_needed(ids, end, (index < given).then_some(*count));
            *count = needed.map_err(|error| edge_type.blame(error))?.max(*count);
        }
    }
    let edges = lists.iter().map(|list| (list.edge_type.clone(), list.num_edges()));
    Schema::new(nodes, edges.collect())
}

/// The edges, in a few stretches for each thread.
fn stretches(edges: usize) -> Vec<Range<usize>> {
    let len = match edges <= SHORTEST_STRETCH {
        true => SHORTEST_STRETCH,
        false => edges.div_ceil(4 * threads::count()).clamp(SHORTEST_STRETCH, LONGEST_STRETCH),
    };
    (0..edges).step_by(len).map(|start| start..edges.min(start + len)).collect()
}

/// One more than the highest of `nodes`, which must all be below `given`.
fn nodes_needed(nodes: &Integers<'_>, end: &str, given: Option<usize>) -> Result<usize> {
    let (stretches, limit) = (stretches(nodes.len()), given.unwrap_or(isize::MAX as usize));
    // Seen as unsigned, a negative id is above any limit.
    let highest = AtomicU64::new(0);
    threads::try_for_each(stretches.len(), |stretch| {
        let mut high = 0;
        nodes.for_each(stretches[stretch].clone(), |_, node| high = high.max(node as u64));
        highest.fetch_max(high, Relaxed);
        stop::check()
    })?;
    let highest = highest.into_inner() as usize;
    if stretches.is_empty() || highest < limit {
        return Ok(highest + usize::from(!stretches.is_empty()));
    }
    let mut culprit = None;
    nodes.for_each(0..nodes.len(), |edge, node| {
        culprit = culprit.or((node as usize >= limit).then_some((edge, node)));
    });
    let (edge, node) = culprit.ok_or_else(changed)?;
    Err(no_such_node(edge, end, node, given))
}

pub(super) fn no_such_node(
    edge: usize,
    end: &str,
    node: i128,
    given: Option<usize>,
) -> crate::Error {
    let rule = given.map_or("nodes are numbered from 0".into(), |nodes| {
        format!("the graph has {nodes} nodes, numbered from 0")
    });
    invalid!("edge {edge} has the {end} {node}, but {rule}")
}

pub(super) fn changed() -> crate::Error {
    invalid!("the edges changed while the graph was being built")
}

/// The edges into a node keep their order.
fn in_words<W: Word>(schema: Schema, lists: &[EdgeList<'_>]) -> Result<TypedGraph> {
    let fill = |offsets: &mut [usize], edges: &mut [[W; 2]]| {
        lists.iter().zip(&schema.places).try_for_each(|(list, place)| {
            let [num_sources, num_targets] = place.ends.map(|end| schema.node_types[end].1);
            let buckets = (list.num_edges() / FEWEST_BUCKET_EDGES).min(BUCKETS_WANTED);
            // A target's place within its bucket must fit 16 bits.
            let shift =
                num_targets.checked_div(buckets).map_or(16, |each| each.max(1).ilog2().min(16));
            let sort = Sort { num_sources, num_targets, shift, stretches: list.stretches() };
            sort.run(&mut offsets[place.offsets.clone()], &mut edges[place.edges.clone()])
        })
    };
    let ([num_offsets, num_edges], numa) = (schema.lengths(), Numa::default());
    let mut edges = None;
    let offsets = HostTensor::build(&[num_offsets], DType::U64, numa, |offsets| {
        let fill = |edges: &mut [u8]| fill(bytemuck::cast_slice_mut(offsets), as_pairs(edges));
        edges = Some(HostTensor::build(&[num_edges, 2], W::DTYPE, numa, fill)?);
        Ok(())
    })?;
    Ok(TypedGraph::of_parts(schema, offsets, edges.expect("built with the offsets")))
}

fn as_pairs<W: Word>(bytes: &mut [u8]) -> &mut [[W; 2]] {
    bytemuck::cast_slice_mut(bytes).as_chunks_mut().0
}

struct Sort<'a> {
    num_sources: usize,
    num_targets: usize,
    /// A target's bucket is its id shifted right by this.
    shift: u32,
    stretches: Vec<Stretch<'a>>,
}

/// Where one stretch puts its edges of one bucket, and their targets' places in that bucket.
type Room<'a, W> = std::iter::Zip<IterMut<'a, [W; 2]>, IterMut<'a, u16>>;

struct Bucket<'a, W> {
    first_edge: usize,
    edges: &'a mut [[W; 2]],
    places: &'a [u16],
    /// For each of the bucket's nodes, where its edges end.
    ends: &'a mut [usize],
}

impl Sort<'_> {
    fn run<W: Word>(&self, offsets: &mut [usize], mut edges: &mut [[W; 2]]) -> Result<()> {
        let mut places = Array::empty(&[edges.len()], DType::U16, Device::CPU)?;
        let places: &mut [u16] = bytemuck::cast_slice_mut(places.as_bytes_mut()?);
        let counts = self.count()?;
        self.deal(&counts, edges, places)?;

        let (mut buckets, mut first_edge) = (Vec::new(), 0);
        for (bucket, ends) in offsets[1..].chunks_mut(1 << self.shift).enumerate() {
            let len = counts.iter().map(|counts| counts[bucket]).sum();
            let edges = edges.split_off_mut(..len).expect("every edge was counted once");
            buckets.push(Bucket { first_edge, edges, places: &places[first_edge..][..len], ends });
            first_edge += len;
        }
        try_for_each(&mut buckets, |_, bucket| bucket.sort())
    }

    fn buckets(&self) -> usize {
        self.num_targets.div_ceil(1 << self.shift)
    }

    /// The number of edges that each stretch has for each bucket.
    fn count(&self) -> Result<Vec<Vec<usize>>> {
        let counts = self.stretches.iter().map(|_| fallible::zeroed(self.buckets()));
        let mut counts = counts.collect::<Result<Vec<_>>>()?;
        try_for_each(&mut counts, |stretch, counts| {
            let (counts, stretch) = (&mut counts[..], &self.stretches[stretch]);
            stretch.targets.for_each(stretch.positions.clone(), |_, target| {
                if let Some(count) = counts.get_mut(target as usize >> self.shift) {
                    *count += 1;
                }
            });
            Ok(())
        })?;
        Ok(counts)
    }

    fn deal<W: Word>(
        &self,
        counts: &[Vec<usize>],
        mut edges: &mut [[W; 2]],
        mut places: &mut [u16],
    ) -> Result<()> {
        let rooms = counts.iter().map(|_| fallible::with_capacity(self.buckets()));
        let mut rooms: Vec<Vec<Room<'_, W>>> = rooms.collect::<Result<_>>()?;
        for bucket in 0..self.buckets() {
            for (rooms, counts) in rooms.iter_mut().zip(counts) {
                let part = ..counts[bucket];
                let room = edges.split_off_mut(part).zip(places.split_off_mut(part));
                let (edges, places) = room.expect("no edge was counted twice");
                rooms.push(edges.iter_mut().zip(places));
            }
        }
        let misfit = AtomicBool::new(false);
        try_for_each(&mut rooms, |stretch, rooms| {
            let (rooms, stretch) = (&mut rooms[..], &self.stretches[stretch]);
            let mut sources = [0; BLOCK];
            for first in stretch.positions.clone().step_by(BLOCK) {
                let block = first..stretch.positions.end.min(first + BLOCK);
                stretch.sources.for_each(block.clone(), |at, node| sources[at - first] = node as _);
                stretch.targets.for_each(block, |at, target| {
                    let (source, target) = (sources[at - first], target as usize);
                    match rooms.get_mut(target >> self.shift).and_then(Iterator::next) {
                        Some((edge, place))
                            if source < self.num_sources && target < self.num_targets =>
                        {
                            *edge = [W::new(source), W::new(stretch.first_id + at)];
                            *place = (target & ((1 << self.shift) - 1)) as u16;
                        }
                        _ => misfit.store(true, Relaxed),
                    }
                });
            }
            Ok(())
        })?;
        if misfit.into_inner() { Err(changed()) } else { Ok(()) }
    }
}

impl<W: Word> Bucket<'_, W> {
    /// A hub can put most of a graph's edges into one bucket, so this too looks for Ctrl-C.
    fn sort(&mut self) -> Result<()> {
        let mut dealt = fallible::with_capacity(self.edges.len())?;
        let places = self.places.chunks(LONGEST_STRETCH);
        for (edges, places) in self.edges.chunks(LONGEST_STRETCH).zip(places.clone()) {
            places.iter().for_each(|&place| self.ends[usize::from(place)] += 1);
            dealt.extend_from_slice(edges);
            stop::check()?;
        }
        // Each count becomes its node's start, and then moves up to its end as the edges arrive.
        let mut start = self.first_edge;
        self.ends.iter_mut().for_each(|count| start += std::mem::replace(count, start));
        for (edges, places) in dealt.chunks(LONGEST_STRETCH).zip(places) {
            for (&edge, &place) in edges.iter().zip(places) {
                let end = &mut self.ends[usize::from(place)];
                self.edges[*end - self.first_edge] = edge;
                *end += 1;
            }
            stop::check()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NeighborSampler;
    use crate::graph::homogeneous::Graph;

    #[test]
    fn wide_words_give_the_same_graph_and_samples() {
        let (sources, targets): (Vec<i64>, Vec<i64>) = (0..900).map(|e| (e % 31, e % 47)).unzip();
        let narrow = Graph::from_edges(&sources, &targets, None).unwrap();
        let list = EdgeList::new(EdgeType::default(), (&sources).into(), (&targets).into());
        let lists = [list.unwrap()];
        let wide = Graph(in_words::<u64>(schema_of(Vec::new(), &lists).unwrap(), &lists).unwrap());
        assert_eq!([&narrow, &wide].map(|g| g.0.arrays()[1].dtype()), [DType::U32, DType::U64]);
        assert_eq!(wide.to_edges(), narrow.to_edges());
        let sample = |graph| NeighborSampler::new(graph, &[4, 3]).unwrap().sample(&[5, 40], 1);
        assert_eq!(sample(&wide).unwrap(), sample(&narrow).unwrap());
    }
}
