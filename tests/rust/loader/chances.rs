//! Each way of drawing gives each outcome as often as it should.

use std::collections::BTreeMap;

use hostgather::*;

use crate::list;

const DRAWS: usize = 12_000;

/// Pearson's statistic is within five standard deviations of what `chances` give.
#[track_caller]
pub fn assert_chances(outcomes: impl Iterator<Item = Vec<i64>>, chances: &BTreeMap<Vec<i64>, f64>) {
    let mut counts: BTreeMap<_, _> = chances.keys().map(|outcome| (outcome.clone(), 0.0)).collect();
    for outcome in outcomes {
        *counts.get_mut(&outcome).unwrap_or_else(|| panic!("{outcome:?} cannot happen")) += 1.0;
    }
    let scale = counts.values().sum::<f64>() / chances.values().sum::<f64>();
    let term = |(count, chance): (&f64, &f64)| (count - scale * chance).powi(2) / (scale * chance);
    let statistic: f64 = counts.values().zip(chances.values()).map(term).sum();
    let freedom = (chances.len() - 1) as f64;
    assert!(statistic - freedom < 5.0 * (2.0 * freedom).sqrt(), "{statistic} of {freedom}");
}

/// The chance of each pair of edges, lower id first, when two are drawn in turn by weight.
fn chances_of_pairs(weights: &[f64], replace: bool) -> BTreeMap<Vec<i64>, f64> {
    let (total, mut chances) = (weights.iter().sum::<f64>(), BTreeMap::new());
    for (first, second) in (0..weights.len()).flat_map(|a| (0..weights.len()).map(move |b| (a, b)))
    {
        let left = if replace { total } else { total - weights[first] };
        let chance = weights[first] / total * weights[second] / left;
        if chance > 0.0 && (replace || first != second) {
            let pair = vec![first.min(second) as i64, first.max(second) as i64];
            *chances.entry(pair).or_insert(0.0) += chance;
        }
    }
    chances
}

/// Edge `e` goes from node `e + 1` into node 0.
fn star(degree: usize) -> TypedGraph {
    (&Graph::from_edges(&(1..=degree).collect::<Vec<_>>(), &vec![0; degree], None).unwrap()).into()
}

#[track_caller]
fn check_pairs(options: SamplerOptions<'_>, seeds: impl Into<Seeds>, weights: &[f64]) {
    let (graph, seeds) = (star(weights.len()), seeds.into());
    for replace in [false, true] {
        let sampler = NeighborSampler::new(&graph, options.clone().replace(replace)).unwrap();
        let batch = sampler.sample_seeds(&seeds, 3).unwrap();
        let pairs = list(batch.edges[0].edge_ids.as_ref().unwrap()).chunks(2);
        assert_eq!(pairs.len(), DRAWS);
        let pairs = pairs.map(|pair| vec![pair[0].min(pair[1]), pair[0].max(pair[1])]);
        assert_chances(pairs, &chances_of_pairs(weights, replace));
    }
}

fn centres() -> NodeSeeds {
    NodeSeeds::new(&vec![0; DRAWS]).unwrap()
}

#[test]
fn disjoint_draws_are_uniform() {
    check_pairs(SamplerOptions::new(&[2]).disjoint(true), centres(), &[1.0; 7]);
}

#[test]
fn weighted_draws_follow_the_weights_in_short_columns_and_long_ones() {
    let long: Vec<_> = (0..16).map(|edge| f64::from(edge % 4)).collect();
    let lopsided: Vec<_> = [500.0].into_iter().chain([1.0, 2.0, 0.0].repeat(4)).collect();
    for weights in [vec![3e300, 0.0, 1e300, 2e300], long] {
        let options = SamplerOptions::new(&[2]).weights(EdgeType::default(), &weights);
        check_pairs(options, centres(), &weights);
    }
    let options = SamplerOptions::new(&[2]).weights(EdgeType::default(), &lopsided);
    let batch = NeighborSampler::new(&star(13), &options)
        .unwrap()
        .sample_seeds(&centres().into(), 3)
        .unwrap();
    let light = list(batch.edges[0].edge_ids.as_ref().unwrap()).iter().filter(|&&edge| edge > 0);
    let chances = (1..13).map(|edge| (vec![edge], lopsided[edge as usize]));
    assert_chances(
        light.map(|&edge| vec![edge]),
        &chances.filter(|&(_, weight)| weight > 0.0).collect(),
    );
}

#[test]
fn draws_by_time_are_among_the_edges_that_are_early_enough() {
    let times: Vec<i64> = (0..30).map(|edge| edge * 7 % 30).collect();
    let weights: Vec<_> = (0..30).map(|edge| f64::from(1 + edge % 2)).collect();
    let early = |weights: &[f64]| -> Vec<_> {
        weights.iter().zip(&times).map(|(weight, &time)| weight * f64::from(time <= 13)).collect()
    };
    let seeds = centres().times(&vec![13; DRAWS]).unwrap();
    let options = SamplerOptions::new(&[2]).edge_times(EdgeType::default(), &times);
    check_pairs(options.clone(), seeds.clone(), &early(&[1.0; 30]));
    check_pairs(options.weights(EdgeType::default(), &weights), seeds, &early(&weights));
}

#[test]
fn the_other_edges_share_an_excluded_links_chance_equally() {
    for degree in [5, 14] {
        let links = LinkSeeds::new(&[2, 4].repeat(DRAWS / 2), &vec![0; DRAWS]).unwrap();
        let weights: Vec<_> = (0..degree).map(|edge| f64::from(edge != 1 && edge != 3)).collect();
        check_pairs(
            SamplerOptions::new(&[2]).disjoint(true),
            links.exclude(Exclude::Links),
            &weights,
        );
    }
}

#[test]
fn a_hubs_edges_are_equally_likely_and_never_repeat() {
    let sampler =
        NeighborSampler::new(&star(20_000), SamplerOptions::new(&[30]).disjoint(true)).unwrap();
    let batch = sampler.sample_seeds(&NodeSeeds::new(&[0; 2_000]).unwrap().into(), 1).unwrap();
    assert_eq!(batch.nodes[0].num_sampled, [2_000, 60_000]);
    let hundreds =
        list(batch.edges[0].edge_ids.as_ref().unwrap()).iter().map(|edge| vec![edge / 100]);
    assert_chances(hundreds, &(0..200).map(|hundred| (vec![hundred], 1.0)).collect());
}

/// The heavy edges are always drawn, or are too late, and must not drown the differences among the rest.
#[test]
fn light_edges_keep_their_proportions_beside_far_heavier_ones() {
    // Node 1's edges lie between those of two others, and are not aligned with the tree of sums.
    let targets = [vec![0; 37], vec![1; 700], vec![2; 50]].concat();
    let graph = Graph::from_edges(&vec![3; targets.len()], &targets, None).unwrap();
    let mut weights: Vec<_> = (0..targets.len()).map(|edge| (edge % 3) as f64).collect();
    [40, 300, 301].into_iter().zip([1e200, 1e100, 1e50]).for_each(|(at, it)| weights[at] = it);
    weights[600..].fill(1e250);
    let (kind, times) = (EdgeType::default(), Vec::from_iter(0..targets.len()));
    let options = SamplerOptions::new(&[4]).weights(&kind, &weights).edge_times(&kind, &times);
    let seeds = NodeSeeds::new(&[1; DRAWS]).unwrap().times(&[599; DRAWS]).unwrap();
    let batch =
        NeighborSampler::new(&graph, options).unwrap().sample_seeds(&seeds.into(), 0).unwrap();
    let draws = list(batch.edges[0].edge_ids.as_ref().unwrap()).chunks(4);
    assert!(draws.len() == DRAWS && draws.clone().all(|drawn| drawn[..3] == [40, 300, 301]));
    let light = (37..600).filter(|&edge| (1.0..=2.0).contains(&weights[edge]));
    let chances = light.map(|edge| (vec![edge as i64], weights[edge])).collect();
    assert_chances(draws.map(|drawn| vec![drawn[3]]), &chances);
}
