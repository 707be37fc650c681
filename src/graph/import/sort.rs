//! Sorting edges by target on disk, with the result of a stable sort in memory.
//!
//! The edges are dealt into buckets of neighbouring targets, each at the place in a temporary file
//! that its edges will have in the graph. A bucket that fits in memory is then sorted there, and one
//! that does not is dealt again into narrower ones. The edges into a single node are in order
//! already, so a hub of any size is only copied.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Site;
use super::in_turn::InTurn;
use super::table::EdgeTable;
use super::tally::Tally;
use crate::format::{Decode, Monitor, Sink, Source, Spool};
use crate::graph::build::changed;
use crate::graph::csc::Word;
use crate::graph::tasks::try_for_each;
use crate::graph::typed::{Place, Schema};
use crate::memory::fallible;
use crate::os::{lock, stop, threads};
use crate::{DType, Layout, Result};

/// A bucket of this many edges is sorted in the cache.
const EDGES_A_BUCKET: usize = 1 << 17;
/// The edges that one write should take to a bucket: at least, and at best.
const SHORTEST_WRITE: usize = 1 << 10;
const LONGEST_WRITE: usize = 1 << 12;
const FEWEST_BINS: usize = 16;
const MOST_BINS: usize = 1 << 12;
/// Threads with less room than this would spend their time on small writes.
const BYTES_A_THREAD: usize = 16 << 20;
/// Even the largest is sorted in under a second, so Ctrl-C is noticed in time.
const CAPACITIES: Range<usize> = 1 << 10..1 << 24;

/// The source, the id and the target.
pub(super) type Record<W> = [W; 3];

/// How the memory is shared out.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    threads: usize,
    /// The most edges, and the most nodes, that a thread holds.
    capacity: usize,
}

impl Budget {
    /// For a graph with at most `size` edges or nodes.
    pub(super) fn new<W>(memory_bytes: usize, size: usize) -> Self {
        let threads =
            (memory_bytes / BYTES_A_THREAD).min(size / EDGES_A_BUCKET).clamp(1, threads::count());
        let capacity = memory_bytes / threads / (2 * size_of::<Record<W>>() + size_of::<usize>());
        Self { threads, capacity: capacity.min(size).clamp(CAPACITIES.start, CAPACITIES.end) }
    }

    /// The number of buckets to deal these edges into.
    pub(super) fn bins(self, edges: usize) -> usize {
        let wanted = (edges / EDGES_A_BUCKET.min(self.capacity / 4)).next_power_of_two();
        1 << wanted.min(self.capacity / SHORTEST_WRITE).clamp(FEWEST_BINS, MOST_BINS).ilog2()
    }

    fn workspaces<W: Word>(self) -> Result<Vec<Workspace<W>>> {
        let workspace = |_| {
            let records = || fallible::zeroed(self.capacity);
            Ok(Workspace {
                read: records()?,
                sorted: records()?,
                ends: fallible::zeroed(self.capacity.max(MOST_BINS))?,
            })
        };
        (0..self.threads).map(workspace).collect()
    }
}

/// One thread's memory. Its pages are taken only as they are used.
struct Workspace<W> {
    read: Vec<Record<W>>,
    sorted: Vec<Record<W>>,
    /// Where the records of each key end, once they are sorted.
    ends: Vec<usize>,
}

/// A stable counting sort of `records` by a `key` below `ends.len()`.
#[inline(always)]
fn sort_by_key<W: Word>(
    records: &[Record<W>],
    ends: &mut [usize],
    key: impl Fn(&Record<W>) -> usize,
    mut place: impl FnMut(usize, &Record<W>),
) {
    ends.fill(0);
    records.iter().for_each(|record| ends[key(record)] += 1);
    let mut start = 0;
    ends.iter_mut().for_each(|count| start += std::mem::replace(count, start));
    for record in records {
        let end = &mut ends[key(record)];
        place(*end, record);
        *end += 1;
    }
}

/// The edges of one type: those of a table, once for each of the ends that is their target.
pub(super) struct List<'a> {
    pub table: &'a EdgeTable,
    pub target_ends: &'static [usize],
}

impl List<'_> {
    pub(super) fn len(&self) -> usize {
        self.table.shape.edges * self.target_ends.len()
    }

    fn read<W: Word>(&self, mut id: usize, mut out: &mut [Record<W>]) -> Result<()> {
        let edges = self.table.shape.edges;
        while !out.is_empty() {
            let (part, rest) = out.split_at_mut(out.len().min(edges - id % edges));
            self.table.read(id % edges, self.target_ends[id / edges], id, part)?;
            (id, out) = (id + part.len(), rest);
        }
        Ok(())
    }

    fn tally(&self) -> Tally {
        let mut tallies = self.target_ends.iter().map(|&end| &self.table.ends[end].tally);
        let mut whole = tallies.next().expect("edges go at least one way").clone();
        tallies.for_each(|tally| whole.add(tally));
        whole
    }
}

#[derive(Clone)]
struct Bucket {
    targets: Range<usize>,
    /// The positions of its edges in the graph, and in the temporary file.
    edges: Range<usize>,
    /// Where the offsets and the edges of its type start.
    first_offset: usize,
    first_edge: usize,
}

impl Bucket {
    fn whole(place: &Place) -> Self {
        let (targets, edges) = (0..place.offsets.len() - 1, place.edges.clone());
        Self { targets, first_offset: place.offsets.start, first_edge: edges.start, edges }
    }

    /// Deals its edges into `to`, and gives the buckets that they are then in. `tally` counts their
    /// targets from its first, and `read` gives them from a position, counted from its first too.
    fn deal<W: Word>(
        &self,
        mut tally: Tally,
        workspaces: &mut [Workspace<W>],
        read: impl Fn(usize, &mut [Record<W>]) -> Result<()> + Sync,
        to: &Spool,
    ) -> Result<Vec<Self>> {
        tally.cover(self.targets.len().saturating_sub(1) as u64);
        let (mut buckets, mut edge) = (Vec::new(), self.edges.start);
        for (first, count) in self.targets.clone().step_by(1 << tally.shift).zip(tally.counts) {
            let targets = first..self.targets.end.min(first + (1 << tally.shift));
            buckets.push(Self { targets, edges: edge..edge + count, ..*self });
            edge += count;
        }
        let (len, bins) = (self.edges.len(), buckets.len());
        let step = workspaces[0].read.len().min(bins.max(FEWEST_BINS) * LONGEST_WRITE);
        let rooms = InTurn::new(Vec::from_iter(buckets.iter().map(|bucket| bucket.edges.clone())));
        let stretches = Mutex::new((0..len).step_by(step).enumerate());
        try_for_each(workspaces, |_, Workspace { read: records, sorted, ends }| {
            std::iter::from_fn(|| lock(&stretches).next()).try_for_each(|(stretch, first)| {
                let (records, turn) = (&mut records[..step.min(len - first)], rooms.turn(stretch));
                read(first, records)?;
                let bin = |own: &Record<W>| (own[2].get() - self.targets.start) >> tally.shift;
                sort_by_key(records, &mut ends[..bins], bin, |at, record| sorted[at] = *record);
                // In turn, so that the edges into a node keep their order. A file takes one write
                // at a time anyway, and the other threads sort meanwhile.
                let (mut rooms, mut start) = (turn.wait(), 0);
                for (&end, room) in ends.iter().zip(&mut rooms.value) {
                    let records = &sorted[std::mem::replace(&mut start, end)..end];
                    if records.len() > room.len() {
                        return Err(changed());
                    }
                    to.write_at(room.start * size_of::<Record<W>>(), cast_slice(records))?;
                    room.start += records.len();
                }
                Ok(())
            })
        })?;
        Ok(buckets)
    }
}

/// The graph's offsets and its edges. Decoding the edges sorts them and fills in the offsets, so
/// they must be written first.
pub(super) fn sorted<W: Word>(
    lists: &[List<'_>],
    schema: &Schema,
    site: &Site<'_>,
) -> Result<[Source; 2]> {
    let [num_offsets, num_edges] = schema.lengths();
    let budget = Budget::new::<W>(site.memory_bytes, num_offsets.max(num_edges));
    let spools = [Spool::new(site.folder)?, Spool::new(site.folder)?];
    let (mut workspaces, mut buckets) = (budget.workspaces::<W>()?, Vec::new());
    let monitor = Monitor::new(site.progress, 0);
    for (list, place) in lists.iter().zip(&schema.places) {
        let read = |first, out: &mut [Record<W>]| {
            monitor.advance(size_of_val(out)).and_then(|()| list.read(first, out))
        };
        buckets.extend(Bucket::whole(place).deal(
            list.tally(),
            &mut workspaces,
            read,
            &spools[0],
        )?);
    }
    let offsets = Spool::new(site.folder)?;
    let offsets_table = offsets.table(0, Layout::new(&[num_offsets], DType::U64)?)?;
    let dealt = Dealt { buckets, spools, offsets, budget, workspaces: Mutex::new(workspaces) };
    let layout = Layout::new(&[num_edges, 2], W::DTYPE)?;
    Ok([offsets_table, Source::encoded(site.folder, layout, "it is being sorted", dealt)])
}

struct Dealt<W> {
    buckets: Vec<Bucket>,
    /// Buckets start in the first. Splitting one moves it to the same offset in the other.
    spools: [Spool; 2],
    offsets: Spool,
    budget: Budget,
    workspaces: Mutex<Vec<Workspace<W>>>,
}

impl<W: Word> Decode for Dealt<W> {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let mut workspaces = std::mem::take(&mut *lock(&self.workspaces));
        assert!(!workspaces.is_empty(), "dealing again overwrites the buckets, so this runs once");
        self.finish(&self.buckets, 0, &mut workspaces, sink)
    }
}

impl<W: Word> Dealt<W> {
    /// Writes the edges and the offsets of `buckets`, which are in the spool `side`.
    fn finish(
        &self,
        buckets: &[Bucket],
        side: usize,
        workspaces: &mut [Workspace<W>],
        sink: &dyn Sink,
    ) -> Result<()> {
        let (spool, capacity) = (&self.spools[side], self.budget.capacity);
        let (ready, large): (Vec<_>, Vec<_>) =
            buckets.iter().partition(|Bucket { targets, edges, .. }| {
                targets.len().max(edges.len()) <= capacity || targets.len() == 1 || edges.is_empty()
            });
        let ready = Mutex::new(ready.into_iter());
        try_for_each(workspaces, |_, workspace| {
            let mut taken = std::iter::from_fn(|| lock(&ready).next());
            taken.try_for_each(|bucket| self.write(bucket, spool, workspace, sink))
        })?;
        for bucket in large {
            let read = |first: usize, out: &mut [Record<W>]| {
                let at = (bucket.edges.start + first) * size_of::<Record<W>>();
                sink.poll().and_then(|()| spool.read_at(at, cast_slice_mut(out)))
            };
            let len = bucket.edges.len();
            let mut tally = Tally::new(self.budget.bins(len.max(bucket.targets.len())));
            tally.cover(bucket.targets.len() as u64 - 1);
            for first in (0..len).step_by(capacity.min(EDGES_A_BUCKET)) {
                let records =
                    &mut workspaces[0].read[..capacity.min(EDGES_A_BUCKET).min(len - first)];
                read(first, records)?;
                tally.count(records.iter().map(|own| (own[2].get() - bucket.targets.start) as u64));
            }
            let narrower = bucket.deal(tally, workspaces, read, &self.spools[1 - side])?;
            self.finish(&narrower, 1 - side, workspaces, sink)?;
        }
        Ok(())
    }

    /// The bucket must fit in memory, unless it has one target or no edges.
    fn write(
        &self,
        bucket: &Bucket,
        spool: &Spool,
        Workspace { read, sorted, ends }: &mut Workspace<W>,
        sink: &dyn Sink,
    ) -> Result<()> {
        let (Bucket { targets, edges, first_offset, first_edge }, step) =
            (bucket, self.budget.capacity);
        let pairs: &mut [[W; 2]] = sorted.as_flattened_mut().as_chunks_mut().0;
        let ends = &mut ends[..targets.len().min(step)];
        ends.fill(0);
        let mut before = edges.start;
        for first in edges.clone().step_by(step) {
            let records = &mut read[..step.min(edges.end - first)];
            spool.read_at(first * size_of::<Record<W>>(), cast_slice_mut(records))?;
            let node = |record: &Record<W>| record[2].get() - targets.start;
            sort_by_key(records, ends, node, |at, &[source, id, _]| pairs[at] = [source, id]);
            sink.put(first * size_of::<[W; 2]>(), cast_slice(&pairs[..records.len()]))?;
            before = first;
        }
        ends.iter_mut().for_each(|end| *end += before - first_edge);
        // Several steps occur only with no edges, so `ends` can repeat.
        targets.clone().step_by(step).try_for_each(|first| {
            let ends = &ends[..step.min(targets.end - first)];
            stop::check()?;
            self.offsets.write_at((first_offset + 1 + first) * size_of::<usize>(), cast_slice(ends))
        })
    }
}
