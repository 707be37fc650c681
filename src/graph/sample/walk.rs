//! One sample in the making.
//!
//! Nearly every edge and every node costs a cache miss. So a hop works on blocks of edges, and asks
//! for a whole block's memory before it reads any, which lets the CPU overlap the misses.

use std::ops::Range;

use super::columns::{Column, cut_by_time, links_into};
use super::draws::{Draws, Scratch};
use super::labor::Labor;
use super::list::List;
use super::numbering::Numbering;
use super::prepared::Prepared;
use crate::Result;
use crate::backend::cpu::prefetch_near;
use crate::error::invalid;
use crate::graph::Random;
use crate::graph::csc::Edges;
use crate::memory::fallible;
use crate::os::limits::MemoryLimits;
use crate::os::stop;

const BLOCK: usize = 256;
/// A CPU overlaps page walks only for requests that come close together, so the pages of this many
/// columns are asked for in one short loop.
const COLUMNS_AHEAD: usize = 64;
/// What a sampled edge can cost in all the lists of a sample together.
const BYTES_AN_EDGE: usize = 96;
/// For fewer edges, skip the memory check: reading the limits is slow.
const FEWEST_CHECKED_EDGES: usize = 1 << 22;

pub(super) struct Walk<'a> {
    pub sampler: &'a Prepared,
    /// By node type.
    pub nodes: Vec<SampledNodes>,
    /// By edge type.
    pub edges: Vec<SampledEdges>,
    pub keys: Keys,
    /// By subgraph, if there are times.
    pub seed_times: Vec<i64>,
    /// By edge type, the targets and the sources of the links to leave out, sorted. It may be empty.
    pub hidden: Vec<&'a [[i64; 2]]>,
    subgraphs: usize,
    scratch: Scratch,
}

pub(super) struct SampledNodes {
    pub numbering: Numbering,
    pub num_sampled: Vec<usize>,
}

#[derive(Default)]
pub(super) struct SampledEdges {
    /// These two hold the nodes' numbers.
    pub sources: List<u32>,
    pub targets: List<u32>,
    pub ids: List<usize>,
    pub num_sampled: Vec<usize>,
}

/// How a subgraph and a node's id make one key. Unless the sample is disjoint, the subgraph is 0.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    id_bits: u32,
}

impl Keys {
    #[inline(always)]
    pub(super) fn join(self, subgraph: usize, id: usize) -> u64 {
        (subgraph << self.id_bits | id) as u64
    }

    #[inline(always)]
    pub(super) fn id(self, key: u64) -> usize {
        key as usize & ((1 << self.id_bits) - 1)
    }

    #[inline(always)]
    pub(super) fn subgraph(self, key: u64) -> usize {
        key as usize >> self.id_bits
    }
}

impl<'a> Walk<'a> {
    /// A walk that will be given `seeds` nodes in all.
    pub(super) fn new(sampler: &'a Prepared, seeds: usize) -> Result<Self> {
        let counts = sampler.graph.node_types().iter().map(|&(_, count)| count);
        let id_bits =
            usize::BITS - counts.clone().max().unwrap_or(0).saturating_sub(1).leading_zeros();
        let subgraphs = if sampler.rules.disjoint { seeds.max(1) } else { 1 };
        if subgraphs.leading_zeros() < id_bits {
            return Err(invalid!("{seeds} seeds are too many for one sample of so large a graph"));
        }
        let nodes = counts.map(|count| SampledNodes {
            numbering: Numbering::new(((subgraphs - 1) << id_bits) + count),
            num_sampled: Vec::new(),
        });
        Ok(Self {
            sampler,
            nodes: nodes.collect(),
            edges: sampler.relations.iter().map(|_| SampledEdges::default()).collect(),
            keys: Keys { id_bits },
            seed_times: Vec::new(),
            hidden: Vec::new(),
            subgraphs: 0,
            scratch: Scratch::default(),
        })
    }

    /// `ids` are in range. In a disjoint sample each starts the next subgraph.
    pub(super) fn add_seeds(&mut self, node_type: usize, ids: &[i64]) -> Result<()> {
        let (first, step, keys) =
            (self.subgraphs, usize::from(self.sampler.rules.disjoint), self.keys);
        self.subgraphs += step * ids.len();
        let keys =
            ids.iter().enumerate().map(|(at, &id)| keys.join(first + step * at, id as usize));
        self.nodes[node_type].numbering.add_seeds(keys)
    }

    pub(super) fn run(&mut self, random: Random) -> Result<()> {
        let sampler = self.sampler;
        let mut frontiers = vec![0..0; self.nodes.len()];
        for hop in 0..=sampler.hops {
            for (nodes, frontier) in self.nodes.iter_mut().zip(&mut frontiers) {
                *frontier = frontier.end..nodes.numbering.keys().len();
                fallible::reserve(&mut nodes.num_sampled, 1)?;
                nodes.num_sampled.push(frontier.len());
            }
            for edge_type in (0..self.edges.len()).filter(|_| hop < sampler.hops) {
                let frontier = frontiers[self.ends(edge_type)[1]].clone();
                let count = self.follow(edge_type, hop, frontier, random.branch(hop as u64))?;
                fallible::reserve(&mut self.edges[edge_type].num_sampled, 1)?;
                self.edges[edge_type].num_sampled.push(count);
            }
        }
        Ok(())
    }

    pub(super) fn ends(&self, edge_type: usize) -> [usize; 2] {
        self.sampler.graph.schema().places[edge_type].ends
    }

    /// The columns of the nodes with these numbers, bar those with no edge that is early enough.
    pub(super) fn columns(&self, edge_type: usize, numbers: Range<usize>) -> Result<List<Column>> {
        let relation = &self.sampler.relations[edge_type];
        let offsets = relation.csc(&self.sampler.graph).offsets;
        let keys = self.nodes[self.ends(edge_type)[1]].numbering.keys();
        let (mut list, mut count) = (List::default(), 0);
        let columns = list.grow(numbers.len())?;
        for number in numbers {
            let ahead = keys.get(number + 32).map_or(0, |&key| self.keys.id(key));
            prefetch_near(offsets.as_ptr().wrapping_add(ahead).cast());
            let id = self.keys.id(keys[number]);
            columns[count] = [offsets[id], offsets[id + 1], number];
            count += usize::from(offsets[id] < offsets[id + 1]);
        }
        if let Some(times) = &relation.times {
            let time_of = |number: usize| self.seed_times[self.keys.subgraph(keys[number])];
            count = cut_by_time(&mut columns[..count], times, time_of);
        }
        list.set_len(count);
        Ok(list)
    }

    /// Draws edges of one type into the nodes of `frontier`, and returns how many.
    fn follow(
        &mut self,
        edge_type: usize,
        hop: usize,
        frontier: Range<usize>,
        of_hop: Random,
    ) -> Result<usize> {
        let (sampler, [from, to]) = (self.sampler, self.ends(edge_type));
        let relation = &sampler.relations[edge_type];
        let (edges, fanout) = (relation.csc(&sampler.graph).edges, relation.fanouts[hop]);
        if frontier.is_empty() || fanout == Some(0) {
            return Ok(0);
        }
        let columns = self.columns(edge_type, frontier)?;
        let mut rules = sampler.rules;
        rules.latest &= relation.times.is_some();
        // A node has one priority for all the edge types that leave it.
        let labor = relation.repeats.as_ref().map(|it| Labor::new(it, of_hop.branch(!from as u64)));
        let (random, weights) = (of_hop.branch(edge_type as u64), relation.weights.as_ref());
        let reads_columns = labor.is_some() || weights.is_some();
        let mut draws = Draws { rules, fanout, edges, weights, labor, scratch: &mut self.scratch };
        let most = columns.iter().map(|[start, end, _]| rules.most_drawn(fanout, end - start));
        let most = most.fold(0, usize::saturating_add);
        if most >= FEWEST_CHECKED_EDGES {
            MemoryLimits::now().check(most.saturating_mul(BYTES_AN_EDGE))?;
        }
        self.nodes[from].numbering.make_room(most)?;
        let lists = &mut self.edges[edge_type];
        let first = lists.ids.len();
        let ids = lists.ids.grow(most)?;
        let (sources, targets) = (lists.sources.grow(most)?, lists.targets.grow(most)?);
        let hidden = self.hidden.get(edge_type).copied().unwrap_or_default();
        let mut reader =
            Reader { edges, nodes: &mut self.nodes, ends: [from, to], keys: self.keys };

        // `ids` holds positions among the graph's edges until they have been read.
        let (mut drawn, mut read) = (0, 0);
        for (index, &[start, end, number]) in columns.iter().enumerate() {
            if index.is_multiple_of(COLUMNS_AHEAD) {
                columns[index..]
                    .iter()
                    .take(COLUMNS_AHEAD)
                    .for_each(|column| edges.prefetch(column[0]));
                stop::check()?;
            }
            if let Some(&[start, end, _]) = columns.get(index + 2).filter(|_| reads_columns) {
                weights.inspect(|weights| weights.prefetch(start..end));
                labor.inspect(|labor| labor.prefetch(edges, start..end));
            }
            let hidden = match hidden {
                [] => hidden,
                _ => links_into(hidden, self.keys.id(reader.nodes[to].numbering.keys()[number])),
            };
            let count =
                draws.draw(start..end, hidden, random.branch(number as u64), &mut ids[drawn..])?;
            for (target, &at) in targets[drawn..].iter_mut().zip(&ids[drawn..drawn + count]) {
                *target = number as u32;
                edges.prefetch(at);
            }
            drawn += count;
            while drawn - read >= BLOCK || (read < drawn && index + 1 == columns.len()) {
                let block = read..drawn.min(read + BLOCK);
                read = block.end;
                let (ids, sources) = (&mut ids[block.clone()], &mut sources[block.clone()]);
                reader.read(ids, rules.disjoint.then(|| &targets[block]), sources);
                stop::check()?;
            }
        }
        lists.ids.set_len(first + drawn);
        lists.sources.set_len(first + drawn);
        lists.targets.set_len(first + drawn);
        Ok(drawn)
    }
}

struct Reader<'a> {
    edges: Edges<'a>,
    nodes: &'a mut [SampledNodes],
    ends: [usize; 2],
    keys: Keys,
}

impl Reader<'_> {
    /// Replaces a block of positions by their edges' ids, and numbers the edges' sources. In a
    /// disjoint sample, each source joins the subgraph of its edge's entry in `targets`.
    fn read(&mut self, ids: &mut [usize], targets: Option<&[u32]>, sources: &mut [u32]) {
        let keys = &mut [0; BLOCK][..ids.len()];
        for (key, id) in keys.iter_mut().zip(ids) {
            let edge = self.edges.get(*id);
            (*key, *id) = (edge[0] as u64, edge[1]);
        }
        let known = self.nodes[self.ends[1]].numbering.keys();
        for (key, &target) in keys.iter_mut().zip(targets.unwrap_or_default()) {
            *key = self.keys.join(self.keys.subgraph(known[target as usize]), *key as usize);
        }
        let numbering = &mut self.nodes[self.ends[0]].numbering;
        numbering.prefetch(keys);
        numbering.number(keys, sources);
    }
}
