//! Batches within `max_edges`.

use hostgather::*;

use crate::support::assert_refused;
use crate::{list, random_edges};

const NODES: usize = 300;

fn options(sampling: SamplerOptions<'_>, max_edges: usize) -> LoaderOptions {
    let (sources, targets) = random_edges(NODES as i64, 2_000);
    let graph = Graph::from_edges(&sources, &targets, Some(NODES)).unwrap();
    let sampler = NeighborSampler::new(&graph, sampling).unwrap();
    LoaderOptions::new(16).sampler(&sampler).max_edges(max_edges)
}

/// The seeds of each batch, and its number of edges.
fn batches(seeds: usize, options: &LoaderOptions) -> Vec<(Vec<i64>, usize)> {
    let loader = Loader::new(&TypedTables::new(), &Vec::from_iter(0..seeds), options).unwrap();
    let batches = loader.epoch(0).unwrap().map(Result::unwrap);
    batches.map(|it| (list(&it.input_ids).into(), it.edges[0].edge_index.shape()[1])).collect()
}

#[test]
fn with_one_hop_each_batch_is_as_full_as_it_may_be_and_no_edge_is_lost() {
    let (_, targets) = random_edges(NODES as i64, 2_000);
    let degree = |node| targets.iter().filter(|&&target| target == node).count();
    let batches = batches(NODES, &options(SamplerOptions::new(&[-1]), 25));
    assert_eq!(batches.iter().map(|(_, edges)| edges).sum::<usize>(), 2_000);
    assert!(batches.iter().any(|(seeds, edges)| seeds.len() == 1 && *edges > 25));
    for ((seeds, edges), (next, _)) in batches.iter().zip(&batches[1..]) {
        assert!(seeds.len() <= 16 && (*edges <= 25 || seeds.len() == 1));
        assert!(seeds.len() == 16 || edges + degree(next[0]) > 25);
    }
}

#[test]
fn the_bound_holds_for_several_hops_and_other_ways_of_sampling() {
    let both_ways = SamplerOptions::new(&[-1]).subgraph(SubgraphKind::Bidirectional);
    let repeating = SamplerOptions::new(&[9, 2]).replace(true);
    for sampling in
        [SamplerOptions::new(&[-1, -1]), SamplerOptions::new(&[2, -1, 1]), both_ways, repeating]
    {
        let batches = batches(NODES, &options(sampling, 150));
        assert!(batches.len() < NODES);
        assert!(batches.iter().all(|(seeds, edges)| *edges <= 150 || seeds.len() == 1));
    }
}

#[test]
fn ranks_get_as_many_batches_and_every_seed_once() {
    for (seeds, world) in [(0, 2), (2, 3), (NODES, 2), (NODES, 7)] {
        let options = options(SamplerOptions::new(&[-1]), 90);
        let ranks = Vec::from_iter(
            (0..world).map(|rank| batches(seeds, &options.clone().shard(rank, world))),
        );
        assert!(ranks.iter().all(|rank| rank.len() == ranks[0].len()));
        assert!(seeds < world || ranks.iter().flatten().all(|(seeds, _)| !seeds.is_empty()));
        let mut all: Vec<_> = ranks.concat().into_iter().flat_map(|(seeds, _)| seeds).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..seeds as i64));
    }
}

#[test]
fn what_cannot_be_bounded_is_named() {
    let (none, every) = (TypedTables::new(), SamplerOptions::new(&[-1]));
    for (options, words) in [
        (options(every.clone(), 0), "max_edges must be at least 1"),
        (options(every.clone(), 9).shuffle(true), "with shuffle"),
        (options(every.clone(), 9).drop_last(true), "with drop_last"),
        (options(every.clone().subgraph(SubgraphKind::Induced), 9), "induced"),
        (LoaderOptions::new(1).max_edges(9), "needs a sampler"),
    ] {
        assert_refused(Loader::new(&none, &[0], &options), words);
    }
    let links = LinkSeeds::new(&[0], &[1]).unwrap();
    assert_refused(Loader::new(&none, links, &options(every, 9)), "not links");
}
