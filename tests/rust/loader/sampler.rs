use std::collections::{HashMap, HashSet};

use hostgather::{Error, Graph, NeighborSampler, SamplerOptions};

use crate::random_edges;
use crate::support::{assert_refused, bad_id};

/// Node 0, with an edge from each of `degree` others.
fn star(degree: usize) -> Graph {
    Graph::from_edges(&(1..=degree).collect::<Vec<_>>(), &vec![0; degree], None).unwrap()
}

#[test]
fn samples_are_layered_subgraphs() {
    let (sources, targets) = random_edges(400, 3_000);
    let graph = Graph::from_edges(&sources, &targets, Some(410)).unwrap();
    let degrees = graph.in_degrees();
    let seeds = [3i64, 405, 0, 3, 250];
    let all_fanouts: [&[i64]; 6] = [&[], &[0, 4], &[3, 2, 2], &[-1, 5], &[2, -1, -1, -1], &[100]];
    for (fanouts, replace) in all_fanouts.into_iter().flat_map(|f| [(f, false), (f, true)]) {
        let sampler = NeighborSampler::new(&graph, fanouts).unwrap().replace(replace);
        let sample = sampler.sample(&seeds, 9).unwrap();
        assert_eq!(sample.ids[..5], seeds);
        assert_eq!(sample.ids.iter().collect::<HashSet<_>>().len(), sample.ids.len() - 1);
        let (from, to) = sample.edge_index.split_at(sample.edge_ids.len());
        for (edge, &id) in sample.edge_ids.iter().enumerate() {
            let ends = [from[edge], to[edge]].map(|local| sample.ids[local as usize]);
            assert_eq!(ends, [sources[id as usize], targets[id as usize]]);
            assert_ne!(from[edge], 3, "a repeated seed is known by its first position");
        }

        let (mut frontier, mut edge) = (0..seeds.len(), 0);
        for (hop, &fanout) in fanouts.iter().enumerate() {
            let first = edge;
            for target in frontier.clone() {
                let count = match (fanout, degrees[sample.ids[target] as usize]) {
                    (-1, degree) | (_, degree @ 0) => degree,
                    (_, degree) if !replace => degree.min(fanout),
                    _ => fanout,
                } as usize;
                assert_eq!(to[edge..][..count], vec![target as i64; count]);
                let different: HashSet<_> = sample.edge_ids[edge..][..count].iter().collect();
                assert!(different.len() == count || (replace && fanout != -1));
                edge += count;
            }
            assert_eq!(sample.num_sampled_edges[hop], edge - first);
            let reached = from[first..edge].iter().filter(|&&node| node >= frontier.end as i64);
            frontier = frontier.end..frontier.end + reached.collect::<HashSet<_>>().len();
            assert_eq!(sample.num_sampled_nodes[hop + 1], frontier.len());
        }
        assert_eq!((frontier.end, edge), (sample.ids.len(), sample.edge_ids.len()));
    }
}

/// Pearson's statistic is within five standard deviations of what `kinds` equal chances give.
#[track_caller]
pub fn assert_uniform(outcomes: impl Iterator<Item = Vec<i64>>, kinds: usize) {
    let mut counts = HashMap::new();
    outcomes.for_each(|outcome| *counts.entry(outcome).or_insert(0.0) += 1.0);
    assert_eq!(counts.len(), kinds);
    let expected = counts.values().sum::<f64>() / kinds as f64;
    let statistic: f64 = counts.values().map(|count| (count - expected).powi(2) / expected).sum();
    let freedom = (kinds - 1) as f64;
    assert!((statistic - freedom).abs() < 5.0 * (2.0 * freedom).sqrt(), "{statistic} of {freedom}");
}

#[test]
fn every_subset_is_as_likely_across_seeds_and_within_a_batch() {
    let sampler = NeighborSampler::new(&star(8), &[3]).unwrap();
    let sorted = |edges: &[i64]| {
        let mut edges = edges.to_vec();
        edges.sort_unstable();
        edges
    };
    assert_uniform(
        (0..10_000).map(|seed| sorted(&sampler.sample(&[0], seed).unwrap().edge_ids)),
        56,
    );
    assert_uniform(sampler.sample(&[0; 20_000], 1).unwrap().edge_ids.chunks(3).map(sorted), 56);
}

/// The draws change their method above 64 edges, and again above 4,096.
#[test]
fn every_edge_is_as_likely_at_any_degree() {
    for (degree, fanout, draws) in
        [(64, 9, 8_000), (65, 2, 30_000), (70, 60, 2_000), (300, 40, 3_000), (5_000, 20, 8_000)]
    {
        let sampler = NeighborSampler::new(&star(degree), &[fanout]).unwrap();
        let mut counts = vec![0.0; degree];
        for drawn in sampler.sample(&vec![0; draws], 2).unwrap().edge_ids.chunks(fanout as usize) {
            assert_eq!(drawn.iter().collect::<HashSet<_>>().len(), drawn.len());
            drawn.iter().for_each(|&edge| counts[edge as usize] += 1.0);
        }
        assert_equally_often(&counts, draws, fanout as usize);
    }
    let pairs = NeighborSampler::new(&star(66), &[2]).unwrap().sample(&vec![0; 60_000], 4).unwrap();
    let pairs =
        pairs.edge_ids.chunks(2).map(|pair| vec![pair[0].min(pair[1]), pair[0].max(pair[1])]);
    assert_uniform(pairs, 66 * 65 / 2);
}

/// `counts` has how often each edge was among `fanout` different ones, in so many `draws`. None is
/// five standard deviations from its share, and nor are they all together.
#[track_caller]
pub fn assert_equally_often(counts: &[f64], draws: usize, fanout: usize) {
    let (edges, chance) = (counts.len() as f64, fanout as f64 / counts.len() as f64);
    let (mean, variance) = (draws as f64 * chance, draws as f64 * chance * (1.0 - chance));
    let squares: Vec<_> = counts.iter().map(|count| (count - mean).powi(2) / variance).collect();
    assert_eq!(squares.iter().position(|&square| square > 25.0), None, "{counts:?}");
    assert!(squares.iter().sum::<f64>() - edges < 5.0 * (2.0 * edges).sqrt(), "{counts:?}");
}

#[test]
fn with_replacement_every_sequence_is_as_likely() {
    let sampler = NeighborSampler::new(&star(3), &[4]).unwrap().replace(true);
    assert_uniform(sampler.sample(&[0; 20_000], 3).unwrap().edge_ids.chunks(4).map(Vec::from), 81);
}

#[test]
fn the_seed_fixes_the_sample() {
    let sampler = NeighborSampler::new(&star(1_000), &[10]).unwrap();
    let sample = |seed| sampler.sample(&[0], seed).unwrap();
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(2));
}

#[test]
fn self_loops_and_repeated_edges_are_edges() {
    let graph = Graph::from_edges(&[0, 1, 1], &[0, 0, 0], None).unwrap();
    let sample = NeighborSampler::new(&graph, &[5, 5]).unwrap().sample(&[-2], 0).unwrap();
    assert_eq!((sample.ids, sample.edge_index), (vec![0, 1], vec![0, 1, 1, 0, 0, 0]));
}

#[test]
fn bad_seeds_and_fanouts_are_named() {
    let sampler = NeighborSampler::new(&star(4), &[2]).unwrap();
    assert_eq!(bad_id(sampler.sample(&[0, 5], 0)), (5, 1, 5));
    assert_eq!(bad_id(sampler.sample(&[-6], 0)), (-6, 0, 5));
    assert_eq!(bad_id(sampler.sample(&[i64::MIN], 0)).0, i64::MIN.into());
    assert_refused(sampler.sample(&[u64::MAX], 0), "does not fit in int64");
    assert_refused(sampler.sample(&[0.5], 0), "seeds must be integers");
    assert_refused(NeighborSampler::new(&star(4), &[2, -2]), "or -1 for all, not -2");
    let too_many = vec![1; SamplerOptions::MOST_FANOUTS + 1];
    assert_refused(NeighborSampler::new(&star(4), &too_many), "too many hops");
    let endless = NeighborSampler::new(&star(4), &[i64::MAX]).unwrap();
    assert_eq!(endless.sample(&[0], 0).unwrap().edge_ids.len(), 4);
    assert!(matches!(endless.replace(true).sample(&[0; 3], 0), Err(Error::OutOfMemory { .. })));
}
