//! Layer-neighbour sampling: each node's draw is uniform, and the draws overlap.

use std::collections::{HashMap, HashSet};

use hostgather::*;

use crate::list;
use crate::sampler::{assert_equally_often, assert_uniform};
use crate::support::assert_refused;

fn labor(fanouts: &[i64]) -> SamplerOptions<'static> {
    SamplerOptions::new(fanouts).method(Method::Labor)
}

/// The edges that are drawn into node 0 from these sources, sorted, for one seed after another.
fn draws(sources: &[usize], fanout: usize) -> impl Iterator<Item = Vec<i64>> + use<> {
    let graph = Graph::from_edges(sources, &vec![0; sources.len()], None).unwrap();
    let sampler = NeighborSampler::new(&graph, labor(&[fanout as i64])).unwrap();
    (0..).map(move |seed| {
        let mut edges = sampler.sample(&[0], seed).unwrap().edge_ids;
        edges.sort_unstable();
        edges
    })
}

#[test]
fn every_subset_of_edges_is_as_likely_even_if_sources_repeat() {
    for sources in [[1, 2, 3, 4, 5, 6, 7], [7, 1, 5, 2, 6, 3, 4], [3, 3, 1, 3, 2, 1, 3]] {
        assert_uniform(draws(&sources, 3).take(4_000), 35);
    }
}

#[test]
fn a_hubs_edges_are_equally_likely() {
    for (degree, different, fanout, count) in
        [(200, 200, 10, 2_000), (200, 7, 10, 2_000), (4_500, 4_000, 2_000, 100)]
    {
        let sources: Vec<_> = (0..degree).map(|edge| 1 + edge % different).collect();
        let mut counts = vec![0.0; degree];
        for drawn in draws(&sources, fanout).take(count) {
            assert!(drawn.len() == fanout && drawn.is_sorted_by(|a, b| a < b));
            drawn.iter().for_each(|&edge| counts[edge as usize] += 1.0);
        }
        assert_equally_often(&counts, count, fanout);
    }
}

#[test]
fn it_reaches_as_few_nodes_as_a_naive_form_and_far_fewer_than_uniform_draws() {
    // Each of 200 seeds has 60 of the same 600 neighbours.
    let mut random = fastrand::Rng::with_seed(1);
    let columns: Vec<_> = (0..200).map(|_| random.choose_multiple(200..800usize, 60)).collect();
    let targets: Vec<_> = (0..200 * 60).map(|edge| edge / 60).collect();
    let graph = Graph::from_edges(&columns.concat(), &targets, None).unwrap();
    let reached = |options: SamplerOptions<'_>| -> usize {
        let (sampler, seeds) =
            (NeighborSampler::new(&graph, options).unwrap(), Vec::from_iter(0..200));
        (0..30).map(|seed| sampler.sample(&seeds, seed).unwrap().num_sampled_nodes[1]).sum()
    };
    let mut naive = 0;
    for _ in 0..30 {
        let priorities: HashMap<_, _> = (200..800).map(|node| (node, random.u64(..))).collect();
        let lowest = columns.iter().cloned().flat_map(|mut column| {
            column.sort_by_key(|node| priorities[node]);
            column.into_iter().take(5)
        });
        naive += lowest.collect::<HashSet<_>>().len();
    }
    let ours = reached(labor(&[5]));
    assert!(ours.abs_diff(naive) < naive / 20, "{ours} against {naive}");
    assert!(4 * ours < reached(SamplerOptions::new(&[5])));
}

#[test]
fn edge_types_that_leave_one_node_type_prefer_the_same_nodes() {
    let (users, films) = (Vec::from_iter(0..100), vec![0; 100]);
    let edges = ["rates", "sees"].map(|relation| (("user", relation, "film"), &users, &films));
    let graph = TypedGraph::from_edges([("user", 100)], edges).unwrap();
    let seeds = NodeSeeds::new(&[0]).unwrap().of_type("film").into();
    let batch = NeighborSampler::new(&graph, labor(&[5])).unwrap().sample_seeds(&seeds, 0).unwrap();
    assert_eq!(list(&batch.nodes[0].ids).len(), 5);
}

#[test]
fn what_it_does_not_combine_with_is_named() {
    let (graph, kind) = (Graph::from_edges(&[0], &[1], None).unwrap(), EdgeType::default());
    for (options, name) in [
        (labor(&[1]).replace(true), "replace"),
        (labor(&[1]).disjoint(true), "disjoint"),
        (labor(&[1]).weights(&kind, &[1.0]), "weights"),
        (labor(&[1]).edge_times(&kind, &[1]), "edge_times"),
    ] {
        assert_refused(NeighborSampler::new(&graph, options), name);
    }
    let changed = NeighborSampler::new(&graph, labor(&[1])).unwrap().replace(true);
    assert_refused(changed.sample(&[0], 0), "\"labor\" does not combine with replace");
    assert_refused("labour".parse::<Method>(), "\"uniform\" or \"labor\"");
}
