//! What a sampler works out once, before it is given any seeds.

use std::sync::Arc;

use super::batch::indices;
use super::links::Links;
use super::options::Rules;
use super::relation::{NodeTimes, Relation};
use super::repeats::Repeats;
use super::seeds::in_range;
use super::walk::Walk;
use super::{Method, NodeSeeds, SamplerOptions, Seeds, SubgraphKind, TypedBatch};
use crate::Result;
use crate::error::invalid;
use crate::graph::integers::read_weights;
use crate::graph::{Integers, Random, TypedGraph};
use crate::memory::fallible;

/// A graph and the options that were checked against it. Clones share their memory.
#[derive(Clone)]
pub(super) struct Prepared {
    pub(super) graph: TypedGraph,
    pub(super) rules: Rules,
    pub(super) hops: usize,
    /// By edge type.
    pub(super) relations: Arc<[Relation]>,
    /// By node type.
    pub(super) node_times: Arc<[Option<NodeTimes>]>,
    /// In a bidirectional sample, the type whose reverses each edge type gains.
    pub(super) reverses: Arc<[usize]>,
    has_times: bool,
}

impl Prepared {
    pub(super) fn new(graph: &TypedGraph, options: &SamplerOptions<'_>) -> Result<Self> {
        let has_times = !options.node_times.is_empty() || !options.edge_times.is_empty();
        if options.rules.latest && !has_times {
            return Err(invalid!("taking the latest edges needs times on the nodes or the edges"));
        }
        let has_weights = !options.weights.is_empty();
        options.rules.check_method(has_weights, has_times)?;
        let (hops, mut relations) = with_fanouts(graph, options)?;
        let node_times = read_node_times(graph, options)?;
        set_times(graph, options, &node_times, &mut relations)?;
        for (edge_type, weights) in &options.weights {
            let index = graph.edge_type_index(edge_type)?;
            let weights = read_weights(weights, "weights").and_then(|weights| {
                expect_one_each(weights.len(), "weights", graph.csc(index).num_edges(), "edges")?;
                Ok(weights)
            });
            relations[index]
                .set_weights(graph, &weights.map_err(|error| edge_type.blame(error))?)?;
        }
        if options.rules.method == Method::Labor {
            for (index, relation) in relations.iter_mut().enumerate() {
                relation.repeats = Some(Repeats::new(graph.csc(index).num_edges())?);
            }
        }
        let is_bidirectional = options.rules.subgraph == SubgraphKind::Bidirectional;
        let types = (0..relations.len()).filter(|_| is_bidirectional);
        Ok(Self {
            graph: graph.clone(),
            rules: Rules { disjoint: options.rules.disjoint || has_times, ..options.rules },
            hops,
            reverses: types.map(|index| reverse_of(graph, index)).collect::<Result<_>>()?,
            relations: relations.into(),
            node_times: node_times.into(),
            has_times,
        })
    }

    /// [`NeighborSampler::replace`](super::NeighborSampler::replace) changes them unchecked.
    fn check_rules(&self) -> Result<()> {
        self.rules.check_method(false, false)
    }

    pub(super) fn check_times(&self, are_given: bool, nodes_have_them: bool) -> Result<()> {
        match (self.has_times, are_given) {
            (false, true) => Err(invalid!("the seeds have times, but the sampler has none")),
            (true, false) if !nodes_have_them => {
                Err(invalid!("the sampler has times, so the seeds need times too"))
            }
            _ => Ok(()),
        }
    }

    /// Checks `seeds`, and returns the index of their type.
    pub(super) fn type_of(&self, seeds: &NodeSeeds) -> Result<usize> {
        let node_type = match (&seeds.node_type, self.graph.node_types().len()) {
            (Some(name), _) => self.graph.node_type_index(name)?,
            (None, 1) => 0,
            (None, types) => {
                return Err(invalid!("the seeds need a type: the graph has {types} node types"));
            }
        };
        seeds.check_mask(&[self.graph.node_types()[node_type].1])?;
        self.check_times(seeds.times.is_some(), self.node_times[node_type].is_some())?;
        Ok(node_type)
    }

    fn sample_nodes(&self, seeds: &NodeSeeds, random: Random) -> Result<TypedBatch> {
        let node_type = self.type_of(seeds)?;
        let ids = in_range(&seeds.ids, self.graph.node_types()[node_type].1)?;
        let mut walk = Walk::new(self, ids.len())?;
        walk.add_seeds(node_type, &ids)?;
        walk.seed_times = match (&seeds.times, &self.node_times[node_type]) {
            (Some(times), _) => fallible::collect(times.iter().copied())?,
            (None, Some(own)) => fallible::collect(ids.iter().map(|&id| own.times[id as usize]))?,
            (None, None) => Vec::new(),
        };
        walk.run(random)?;
        let times = seeds.times.as_ref().map(|times| indices(&[ids.len()], times.iter().copied()));
        Ok(TypedBatch {
            seed_times: times.transpose()?,
            ..walk.into_batch(ids.len(), |seed| seed)?
        })
    }

    pub(super) fn check(&self, seeds: &Seeds) -> Result<()> {
        self.check_rules()?;
        match seeds {
            Seeds::Nodes(nodes) => self.type_of(nodes).map(drop),
            Seeds::Links(links) => Links::new(self, links).map(drop),
        }
    }

    pub(super) fn sample(&self, seeds: &Seeds, seed: u64) -> Result<TypedBatch> {
        self.check_rules()?;
        match seeds {
            Seeds::Nodes(nodes) => self.sample_nodes(nodes, Random::new(&[seed])),
            Seeds::Links(links) => Links::new(self, links)?.sample(Random::new(&[seed])),
        }
    }
}

/// The number of hops, and a relation for each edge type.
fn with_fanouts(
    graph: &TypedGraph,
    options: &SamplerOptions<'_>,
) -> Result<(usize, Vec<Relation>)> {
    let mut lists = vec![options.fanouts.as_ref(); graph.edge_types().len()];
    for (edge_type, fanouts) in &options.own_fanouts {
        lists[graph.edge_type_index(edge_type)?] = Some(fanouts);
    }
    let hops = lists.first().copied().flatten().or(options.fanouts.as_ref()).map_or(0, Vec::len);
    if hops.saturating_mul(lists.len().max(1)) > SamplerOptions::MOST_FANOUTS {
        return Err(invalid!(
            "there are too many hops: a sampler takes at most {} fan-outs, counting one for each \
             hop of each edge type",
            SamplerOptions::MOST_FANOUTS
        ));
    }
    let mut relations = Vec::new();
    for (edge_type, fanouts) in graph.edge_types().iter().zip(lists) {
        let fanouts =
            fanouts.ok_or_else(|| invalid!("the edge type {edge_type} has no fan-outs"))?;
        if let Some(fanout) = fanouts.iter().find(|&&fanout| fanout < -1) {
            return Err(invalid!("a fan-out must be a count, or -1 for all, not {fanout}"));
        }
        if fanouts.len() != hops {
            let (first, own) = (&graph.edge_types()[0], fanouts.len());
            return Err(invalid!(
                "{first} has fan-outs for {hops} hops, but {edge_type} for {own}"
            ));
        }
        let fanouts = fanouts.iter().map(|&fanout| fanout.try_into().ok());
        relations.push(Relation::new(relations.len(), fallible::collect(fanouts)?));
    }
    Ok((hops, relations))
}

fn expect_one_each(len: usize, what: &str, count: usize, of: &str) -> Result<()> {
    if len == count { Ok(()) } else { Err(invalid!("there are {len} {what} for {count} {of}")) }
}

fn read_node_times(
    graph: &TypedGraph,
    options: &SamplerOptions<'_>,
) -> Result<Vec<Option<NodeTimes>>> {
    let mut all: Vec<_> = graph.node_types().iter().map(|_| None).collect();
    for (name, times) in &options.node_times {
        let (index, times) = (graph.node_type_index(name)?, Integers::new(times.clone(), "times")?);
        let nodes = format!("{name} nodes");
        expect_one_each(times.len(), "times", graph.node_types()[index].1, nodes.trim_start())?;
        all[index] = Some(NodeTimes::new(times.to_vec()?));
    }
    Ok(all)
}

/// Sets each edge's time: its own or its source's, whichever is later.
fn set_times(
    graph: &TypedGraph,
    options: &SamplerOptions<'_>,
    node_times: &[Option<NodeTimes>],
    relations: &mut [Relation],
) -> Result<()> {
    let mut edge_times = vec![None; relations.len()];
    for (edge_type, times) in &options.edge_times {
        edge_times[graph.edge_type_index(edge_type)?] = Some(times);
    }
    for (index, (relation, own)) in relations.iter_mut().zip(edge_times).enumerate() {
        let own = own.map(|times| {
            let times = Integers::new(times.clone(), "times")?;
            expect_one_each(times.len(), "times", graph.csc(index).num_edges(), "edges")?;
            times.to_vec()
        });
        let own = own.transpose().map_err(|error| graph.edge_types()[index].blame(error))?;
        let of_sources = node_times[graph.schema().places[index].ends[0]].as_ref();
        if own.is_some() || of_sources.is_some() {
            relation.set_times(graph, |[source, id]| {
                let own = own.as_ref().map_or(i64::MIN, |times| times[id]);
                own.max(of_sources.map_or(i64::MIN, |nodes| nodes.times[source]))
            })?;
        }
    }
    Ok(())
}

fn reverse_of(graph: &TypedGraph, index: usize) -> Result<usize> {
    let edge_type = &graph.edge_types()[index];
    match graph.reverses_of(edge_type)[..] {
        [only] => Ok(only),
        _ if edge_type.source == edge_type.target => Ok(index),
        _ => Err(invalid!(
            "a bidirectional sample has no edge type of its own for the reverses of {edge_type}; \
             add the type {} to the graph, with no edges if you like",
            edge_type.reversed()
        )),
    }
}
