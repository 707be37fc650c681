//! Sorting edges by target, on every thread and with the same result on any number of them.
//!
//! One counting sort would write all over memory. So the edges are first dealt into buckets of
//! neighbouring targets, and then each bucket is sorted while it is in cache.

use std::ops::Range;
use std::slice::IterMut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Integers;
use super::csc::Word;
use crate::Result;
use crate::backend::{Array, Device};
use crate::error::invalid;
use crate::memory::Numa;
use crate::os::threads;
use crate::tensor::{DType, HostTensor};

const BUCKETS_WANTED: usize = 512;
const SHORTEST_STRETCH: usize = 1 << 16;
const BLOCK: usize = 1024;

/// The edges, in a few stretches for each thread.
fn stretches(edges: usize) -> Vec<Range<usize>> {
    let len = match edges <= SHORTEST_STRETCH {
        true => SHORTEST_STRETCH,
        false => edges.div_ceil(4 * threads::count()).max(SHORTEST_STRETCH),
    };
    (0..edges).step_by(len).map(|start| start..edges.min(start + len)).collect()
}

/// Checks the edges, and returns the number of nodes.
pub(super) fn count_nodes(
    sources: &Integers<'_>,
    targets: &Integers<'_>,
    given: Option<usize>,
) -> Result<usize> {
    let edges = sources.len();
    if targets.len() != edges {
        return Err(invalid!("there are {edges} sources but {} targets", targets.len()));
    }
    let (stretches, limit) = (stretches(edges), given.unwrap_or(isize::MAX as usize));
    let mut needed = 0;
    for (end, nodes) in [("source", sources), ("target", targets)] {
        // Seen as unsigned, a negative id is above any limit.
        let highest = AtomicU64::new(0);
        threads::for_each(stretches.len(), usize::MAX, |stretch| {
            let mut high = 0;
            nodes.for_each(stretches[stretch].clone(), |_, node| high = high.max(node as u64));
            highest.fetch_max(high, Relaxed);
        });
        let highest = highest.into_inner() as usize;
        if edges > 0 && highest >= limit {
            let mut culprit = None;
            nodes.for_each(0..edges, |edge, node| {
                culprit = culprit.or((node as usize >= limit).then_some((edge, node)));
            });
            let (edge, node) = culprit.ok_or_else(changed)?;
            let rule = given.map_or("nodes are numbered from 0".into(), |nodes| {
                format!("the graph has {nodes} nodes, numbered from 0")
            });
            return Err(invalid!("edge {edge} has the {end} {node}, but {rule}"));
        }
        needed = needed.max(highest + usize::from(edges > 0));
    }
    Ok(given.unwrap_or(needed))
}

fn changed() -> crate::Error {
    invalid!("the edges changed while the graph was being built")
}

/// A graph's offsets and edges. The edges into a node keep their order.
pub(super) fn sort_by_target<W: Word>(
    sources: &Integers<'_>,
    targets: &Integers<'_>,
    num_nodes: usize,
) -> Result<(HostTensor, HostTensor)> {
    // A target's place within its bucket must fit 16 bits.
    let shift = (num_nodes / BUCKETS_WANTED).max(1).ilog2().min(16);
    let sort = Sort { sources, targets, num_nodes, shift, stretches: stretches(sources.len()) };
    let numa = Numa::default();
    let mut edges = None;
    let offsets = HostTensor::build(&[num_nodes.saturating_add(1)], DType::U64, numa, |offsets| {
        let fill =
            |edges: &mut [u8]| sort.run::<W>(bytemuck::cast_slice_mut(offsets), as_pairs(edges));
        edges = Some(HostTensor::build(&[sources.len(), 2], W::DTYPE, numa, fill)?);
        Ok(())
    })?;
    Ok((offsets, edges.expect("built with the offsets")))
}

fn as_pairs<W: Word>(bytes: &mut [u8]) -> &mut [[W; 2]] {
    bytemuck::cast_slice_mut(bytes).as_chunks_mut().0
}

struct Sort<'a> {
    sources: &'a Integers<'a>,
    targets: &'a Integers<'a>,
    num_nodes: usize,
    /// A target's bucket is its id shifted right by this.
    shift: u32,
    stretches: Vec<Range<usize>>,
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
        let counts = self.count();
        self.deal(&counts, edges, places)?;

        let (mut buckets, mut first_edge) = (Vec::new(), 0);
        for (bucket, ends) in offsets[1..].chunks_mut(1 << self.shift).enumerate() {
            let len = counts.iter().map(|counts| counts[bucket]).sum();
            let edges = edges.split_off_mut(..len).expect("every edge was counted once");
            buckets.push(Bucket { first_edge, edges, places: &places[first_edge..][..len], ends });
            first_edge += len;
        }
        threads::for_each_chunk(&mut buckets, 1, |_, bucket| bucket[0].sort());
        Ok(())
    }

    fn buckets(&self) -> usize {
        self.num_nodes.div_ceil(1 << self.shift)
    }

    /// The number of edges that each stretch has for each bucket.
    fn count(&self) -> Vec<Vec<usize>> {
        let mut counts = vec![vec![0; self.buckets()]; self.stretches.len()];
        threads::for_each_chunk(&mut counts, 1, |stretch, counts| {
            let counts = &mut counts[0][..];
            self.targets.for_each(self.stretches[stretch].clone(), |_, target| {
                if let Some(count) = counts.get_mut(target as usize >> self.shift) {
                    *count += 1;
                }
            });
        });
        counts
    }

    fn deal<W: Word>(
        &self,
        counts: &[Vec<usize>],
        mut edges: &mut [[W; 2]],
        mut places: &mut [u16],
    ) -> Result<()> {
        let mut rooms: Vec<Vec<Room<'_, W>>> = counts.iter().map(|_| Vec::new()).collect();
        for bucket in 0..self.buckets() {
            for (rooms, counts) in rooms.iter_mut().zip(counts) {
                let part = ..counts[bucket];
                let room = edges.split_off_mut(part).zip(places.split_off_mut(part));
                let (edges, places) = room.expect("no edge was counted twice");
                rooms.push(edges.iter_mut().zip(places));
            }
        }
        let misfit = AtomicBool::new(false);
        threads::for_each_chunk(&mut rooms, 1, |stretch, rooms| {
            let (rooms, stretch) = (&mut rooms[0][..], &self.stretches[stretch]);
            let mut sources = [0; BLOCK];
            for first in stretch.clone().step_by(BLOCK) {
                let block = first..stretch.end.min(first + BLOCK);
                (self.sources).for_each(block.clone(), |id, node| sources[id - first] = node as _);
                self.targets.for_each(block, |id, target| {
                    let (source, target) = (sources[id - first], target as usize);
                    match rooms.get_mut(target >> self.shift).and_then(Iterator::next) {
                        Some((edge, place)) if target.max(source) < self.num_nodes => {
                            *edge = [W::new(source), W::new(id)];
                            *place = (target & ((1 << self.shift) - 1)) as u16;
                        }
                        _ => misfit.store(true, Relaxed),
                    }
                });
            }
        });
        if misfit.into_inner() { Err(changed()) } else { Ok(()) }
    }
}

impl<W: Word> Bucket<'_, W> {
    fn sort(&mut self) {
        self.places.iter().for_each(|&place| self.ends[usize::from(place)] += 1);
        // Each count becomes its node's start, and then moves up to its end as the edges arrive.
        let mut start = self.first_edge;
        self.ends.iter_mut().for_each(|count| start += std::mem::replace(count, start));
        let dealt = self.edges.to_vec();
        for (edge, &place) in dealt.into_iter().zip(self.places) {
            let end = &mut self.ends[usize::from(place)];
            self.edges[*end - self.first_edge] = edge;
            *end += 1;
        }
    }
}
