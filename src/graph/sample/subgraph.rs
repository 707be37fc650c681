//! Turning a finished walk into a batch, with the edges that its kind of subgraph has.

use std::mem;

use super::batch::{filled, indices};
use super::columns::{is_hidden, links_into};
use super::list::List;
use super::walk::{SampledEdges, Walk};
use super::{EdgeBatch, NodeBatch, SubgraphKind, TypedBatch};
use crate::Result;
use crate::graph::typed::REVERSE;
use crate::os::stop;

/// Set in the id of an edge that is only the reverse of one that was drawn, so that it sorts last.
const REVERSED: u64 = 1 << 63;

impl Walk<'_> {
    /// `seed_of` gives the seed that a disjoint sample's subgraph belongs to.
    pub(super) fn into_batch(
        mut self,
        size: usize,
        seed_of: impl Fn(usize) -> usize,
    ) -> Result<TypedBatch> {
        let rules = self.sampler.rules;
        let edges = (0..self.edges.len()).map(|edge_type| match rules.subgraph {
            SubgraphKind::Directional => edge_batch(mem::take(&mut self.edges[edge_type]), true),
            SubgraphKind::Induced => edge_batch(self.induced(edge_type)?, true),
            SubgraphKind::Bidirectional => self.bidirectional(edge_type),
        });
        let edges = edges.collect::<Result<_>>()?;
        let nodes = self.nodes.into_iter().map(|nodes| {
            let (keys, shape) = (nodes.numbering.keys().iter(), [nodes.numbering.keys().len()]);
            let seeds = keys.clone().map(|&key| seed_of(self.keys.subgraph(key)) as i64);
            Ok(NodeBatch {
                ids: indices(&shape, keys.map(|&key| self.keys.id(key) as i64))?,
                subgraph_ids: rules.disjoint.then(|| indices(&shape, seeds)).transpose()?,
                num_sampled: nodes.num_sampled,
                rows: Vec::new(),
            })
        });
        TypedBatch::new(nodes.collect::<Result<_>>()?, edges, size)
    }

    fn induced(&mut self, edge_type: usize) -> Result<SampledEdges> {
        let [from, to] = self.ends(edge_type);
        self.nodes[from].numbering.make_room(0)?;
        let (sources, targets) = (&self.nodes[from].numbering, self.nodes[to].numbering.keys());
        let edges = self.sampler.relations[edge_type].csc(&self.sampler.graph).edges;
        let hidden = self.hidden.get(edge_type).copied().unwrap_or_default();
        let mut found = SampledEdges::default();
        for &[start, end, target] in self.columns(edge_type, 0..targets.len())?.iter() {
            let subgraph = self.keys.subgraph(targets[target]);
            let hidden = links_into(hidden, self.keys.id(targets[target]));
            for at in start..end {
                if (at - start).is_multiple_of(1 << 16) {
                    stop::check()?;
                }
                let [source, id] = edges.get(at);
                if let Some(number) = sources.get(self.keys.join(subgraph, source))
                    && !is_hidden(hidden, source)
                {
                    found.sources.push(number)?;
                    found.targets.push(target as u32)?;
                    found.ids.push(id)?;
                }
            }
        }
        Ok(found)
    }

    fn bidirectional(&self, edge_type: usize) -> Result<EdgeBatch> {
        let reverse = self.sampler.reverses[edge_type];
        // As in PyG, edges are sorted by target, but a `rev_` type mirrors its partner edge for edge.
        let mirrors = self.sampler.graph.edge_types()[edge_type].relation.starts_with(REVERSE);
        let mut pairs = List::<[u64; 2]>::default();
        for (edges, mark) in [(&self.edges[edge_type], 0), (&self.edges[reverse], REVERSED)] {
            let (major, minor) = match mirrors != (mark == REVERSED) {
                true => (&edges.sources[..], &edges.targets[..]),
                false => (&edges.targets[..], &edges.sources[..]),
            };
            let ends = major.iter().zip(minor).map(|(&a, &b)| u64::from(a) << 32 | u64::from(b));
            for (pair, (ends, &id)) in
                pairs.grow(major.len())?.iter_mut().zip(ends.zip(&*edges.ids))
            {
                *pair = [ends, id as u64 | mark];
            }
        }
        pairs.sort_unstable_by_key(|pair| pair[0]);
        let groups = pairs.chunk_by(|a, b| a[0] == b[0]);
        let (mut merged, count) = (SampledEdges::default(), groups.clone().count());
        let (sources, targets) = (merged.sources.grow(count)?, merged.targets.grow(count)?);
        let (major, minor) = if mirrors { (sources, targets) } else { (targets, sources) };
        for (at, (id, same)) in merged.ids.grow(count)?.iter_mut().zip(groups).enumerate() {
            (major[at], minor[at]) = ((same[0][0] >> 32) as u32, same[0][0] as u32);
            *id = (same.iter().fold(u64::MAX, |low, pair| low.min(pair[1])) & !REVERSED) as usize;
        }
        edge_batch(merged, reverse == edge_type)
    }
}

fn edge_batch(edges: SampledEdges, has_ids: bool) -> Result<EdgeBatch> {
    let count = edges.ids.len();
    let edge_index = filled(&[2, count], |cells| {
        for (row, numbers) in cells.chunks_mut(count.max(1)).zip([&edges.sources, &edges.targets]) {
            row.iter_mut().zip(&numbers[..]).for_each(|(cell, &number)| *cell = number.into());
        }
    })?;
    let ids = || indices(&[count], edges.ids.iter().map(|&id| id as i64));
    let edge_ids = has_ids.then(ids).transpose()?;
    Ok(EdgeBatch { edge_index, edge_ids, num_sampled: edges.num_sampled, rows: Vec::new() })
}
