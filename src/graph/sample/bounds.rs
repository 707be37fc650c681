//! The most edges that each seed can bring into a sample, worked out without sampling.
//!
//! For one hop the bound is exact. For more, a node counts once for each path that reaches it.

use super::prepared::Prepared;
use super::{Seeds, SubgraphKind};
use crate::Result;
use crate::error::invalid;
use crate::graph::tasks::try_for_each_chunk;
use crate::memory::fallible;

const NODES_A_TASK: usize = 1 << 12;

impl Prepared {
    pub(super) fn most_edges(&self, seeds: &Seeds) -> Result<Vec<usize>> {
        let Seeds::Nodes(seeds) = seeds else {
            return Err(invalid!("max_edges needs nodes as seeds, not links"));
        };
        let ways = match self.rules.subgraph {
            SubgraphKind::Directional => 1,
            SubgraphKind::Bidirectional => 2,
            SubgraphKind::Induced => {
                return Err(invalid!("max_edges cannot bound an induced subgraph"));
            }
        };
        let (seed_type, node_types) = (self.type_of(seeds)?, self.graph.node_types());
        let mut later = Vec::new();
        for hop in (1..self.hops).rev() {
            let of_type = |(node_type, &(_, count)): (usize, &(String, usize))| {
                self.bounds_of(node_type, hop, &later, count, Some)
            };
            later = node_types.iter().enumerate().map(of_type).collect::<Result<_>>()?;
        }
        // A seed that names no node counts for nothing here, and fails its own batch.
        let nodes = node_types[seed_type].1;
        let node_of = |at: usize| {
            let id = seeds.ids[at];
            let node = if id < 0 { id.wrapping_add(nodes as i64) } else { id } as usize;
            (node < nodes && self.hops > 0).then_some(node)
        };
        let mut bounds = self.bounds_of(seed_type, 0, &later, seeds.ids.len(), node_of)?;
        bounds.iter_mut().for_each(|bound| *bound = bound.saturating_mul(ways));
        Ok(bounds)
    }

    /// The bounds of `count` nodes that are first reached at `hop`. `later` has those of every node
    /// at the next hop, by type, and is empty at the last.
    fn bounds_of(
        &self,
        node_type: usize,
        hop: usize,
        later: &[Vec<usize>],
        count: usize,
        node_of: impl Fn(usize) -> Option<usize> + Sync,
    ) -> Result<Vec<usize>> {
        let mut bounds: Vec<usize> = fallible::zeroed(count)?;
        for (relation, place) in self.relations.iter().zip(&self.graph.schema().places) {
            if place.ends[1] != node_type {
                continue;
            }
            let (csc, later) = (relation.csc(&self.graph), later.get(place.ends[0]));
            let bound_of = |node| {
                let column = csc.column(node);
                let drawn = match column.len() {
                    0 => 0,
                    degree => self.rules.most_drawn(relation.fanouts[hop], degree),
                };
                let Some(later) = later else { return drawn };
                let beyond = column.map(|at| later[csc.edges.get(at)[0]]);
                let (sum, largest) = beyond.fold((0, 0), |(sum, largest): (usize, usize), one| {
                    (sum.saturating_add(one), largest.max(one))
                });
                drawn.saturating_add(sum.min(drawn.saturating_mul(largest)))
            };
            try_for_each_chunk(&mut bounds, NODES_A_TASK, |task, bounds| {
                for (at, bound) in (task * NODES_A_TASK..).zip(bounds) {
                    *bound = bound.saturating_add(node_of(at).map_or(0, bound_of));
                }
                Ok(())
            })?;
        }
        Ok(bounds)
    }
}
