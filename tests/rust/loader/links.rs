//! Links as seeds: their labels, times and negatives.

use std::collections::{BTreeMap, BTreeSet};

use hostgather::*;

use crate::chances::assert_chances;
use crate::list;
use crate::support::{assert_refused, bad_id};

const RATES: (&str, &str, &str) = ("user", "rates", "film");

fn graph(users: &[i64], films: &[i64]) -> TypedGraph {
    TypedGraph::from_edges([("user", 3), ("film", 4)], [(RATES, users, films)]).unwrap()
}

fn sample(graph: &TypedGraph, options: SamplerOptions<'_>, links: LinkSeeds) -> Result<TypedBatch> {
    NeighborSampler::new(graph, options)?.sample_seeds(&links.into(), 1)
}

fn links(users: &[i64], films: &[i64], negatives: Negatives) -> LinkSeeds {
    LinkSeeds::new(users, films).unwrap().negatives(negatives).unwrap()
}

/// The user and the film of each column of `link_index`.
fn pairs(batch: &TypedBatch) -> Vec<Vec<i64>> {
    let index = list(batch.link_index.as_ref().unwrap());
    let (users, films) = index.split_at(index.len() / 2);
    let id = |kind: usize, at: i64| list(&batch.nodes[kind].ids)[at as usize];
    users.iter().zip(films).map(|(&user, &film)| vec![id(0, user), id(1, film)]).collect()
}

/// The film of each element of `negative_index`.
fn wrong_films(batch: &TypedBatch) -> Vec<i64> {
    let index = list(batch.negative_index.as_ref().unwrap());
    index.iter().map(|&at| list(&batch.nodes[1].ids)[at as usize]).collect()
}

#[test]
fn binary_negatives_follow_the_links_with_zero_labels_and_their_links_times() {
    let graph = graph(&[0], &[0]);
    let options = SamplerOptions::new(&[1]).edge_times(RATES, &[0]);
    let seeds =
        links(&[2, 0, 1], &[3, 3, 0], Negatives::binary(1.5).unwrap()).times(&[7, 8, 9]).unwrap();
    let batch = sample(&graph, options.clone(), seeds.clone()).unwrap();
    assert_eq!(pairs(&batch)[..3], [[2, 3], [0, 3], [1, 0]]);
    assert_eq!(batch.labels.unwrap().as_slice::<f32>().unwrap(), [1., 1., 1., 0., 0., 0., 0., 0.]);
    assert_eq!(list(&batch.seed_times.unwrap()), [7, 8, 9, 7, 8, 9, 7, 8]);
    for nodes in &batch.nodes {
        assert_eq!(list(nodes.subgraph_ids.as_ref().unwrap())[..8], [0, 1, 2, 0, 1, 2, 0, 1]);
    }

    let labels = ArrayRef::from(&[1u8, 2, 3, 4, 5, 6]).reshape(&[3, 2]).unwrap();
    let labels = sample(&graph, options, seeds.labels(labels).unwrap()).unwrap().labels.unwrap();
    assert_eq!(labels.shape(), [8, 2]);
    assert_eq!(labels.as_bytes().unwrap(), [[1, 2, 3, 4, 5, 6, 0, 0], [0; 8]].concat());
}

#[test]
fn negatives_follow_the_weights_among_the_pairs_that_are_not_real() {
    let (graph, users, films) =
        (graph(&[0, 0, 2], &[1, 3, 0]), [1.0, 1.0, 3.0], [2.0, 1.0, 0.0, 1.0]);
    for (is_weighted, avoids) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut negatives = Negatives::binary(8_000.0).unwrap().avoid_edges(avoids);
        if is_weighted {
            negatives = negatives.source_weights(&users).unwrap().target_weights(&films).unwrap();
        }
        let mut chances = BTreeMap::new();
        for (user, film) in (0..3).flat_map(|user| (0..4).map(move |film| (user, film))) {
            let chance = if is_weighted { users[user] * films[film] } else { 1.0 };
            if chance > 0.0 && !(avoids && [(0, 1), (0, 3), (2, 0), (1, 1)].contains(&(user, film)))
            {
                chances.insert(vec![user as i64, film as i64], chance);
            }
        }
        let batch = sample(&graph, SamplerOptions::new(&[]), links(&[1], &[1], negatives)).unwrap();
        assert_chances(pairs(&batch).into_iter().skip(1), &chances);
    }
}

#[test]
fn triplet_negatives_avoid_their_own_sources_edges_however_rare_the_rest_are() {
    let graph = graph(&[0, 0, 1, 1], &[0, 1, 0, 3]);
    let negatives = Negatives::triplet(50).unwrap().avoid_edges(true);
    let negatives = negatives.target_weights(&[1e6, 1.0, 1.0, 1.0]).unwrap();
    let batch =
        sample(&graph, SamplerOptions::new(&[2]), links(&[0, 1], &[2, 2], negatives)).unwrap();
    assert_eq!(batch.negative_index.as_ref().unwrap().shape(), [2, 50]);
    assert_eq!(wrong_films(&batch), [[3; 50], [1; 50]].concat());
    assert_eq!((pairs(&batch), batch.labels.is_none()), (vec![vec![0, 2], vec![1, 2]], true));
}

#[test]
fn a_negative_is_no_later_than_its_link_or_else_is_the_earliest_node() {
    let options = SamplerOptions::new(&[]).node_times("film", &[5, 9, 2, 7]);
    let seeds = links(&[0, 0], &[0, 0], Negatives::triplet(2_000).unwrap()).times(&[7, 1]).unwrap();
    let films = wrong_films(&sample(&graph(&[], &[]), options, seeds).unwrap());
    let chances = [0, 2, 3].map(|film| (vec![film], 1.0)).into();
    assert_chances(films[..2_000].iter().map(|&film| vec![film]), &chances);
    assert_eq!(films[2_000..], [2; 2_000]);
}

#[test]
fn negatives_keep_their_chances_where_few_nodes_are_early_enough() {
    let graph =
        TypedGraph::from_edges([("user", 1), ("film", 900)], [(RATES, &[0], &[0])]).unwrap();
    let (times, mut weights) = (Vec::from_iter((0..900).rev()), vec![1.0; 900]);
    weights[896..].copy_from_slice(&[9.0, 1.0, 3.0, 0.0]);
    let draw = |negatives, time: i64| {
        let options = SamplerOptions::new(&[]).node_times("film", &times);
        let seeds = links(&[0], &[899], negatives).times(&[time]).unwrap();
        wrong_films(&sample(&graph, options, seeds).unwrap()).into_iter().map(|film| vec![film])
    };
    let plain = Negatives::triplet(2_000).unwrap();
    let weighted = plain.clone().target_weights(&weights).unwrap();
    assert_chances(draw(plain, 2), &[897, 898, 899].map(|film| (vec![film], 1.0)).into());
    assert_chances(draw(weighted.clone(), 2), &[(vec![897], 1.0), (vec![898], 3.0)].into());
    assert!(draw(weighted, 0).all(|film| film == [898]));
}

#[test]
fn a_node_one_tick_later_than_its_link_is_no_negative() {
    let options =
        SamplerOptions::new(&[]).node_times("user", &[7, 8, 0]).node_times("film", &[0, 8, 7, 9]);
    let drawn = |negatives| {
        let seeds = links(&[2], &[0], negatives).times(&[7]).unwrap();
        sample(&graph(&[], &[]), options.clone(), seeds).unwrap()
    };
    let binary = pairs(&drawn(Negatives::binary(200.0).unwrap()));
    assert_eq!(BTreeSet::from_iter(binary), [[0, 0], [0, 2], [2, 0], [2, 2]].map(Vec::from).into());

    // Nearly every draw is the link itself, so the negatives come from a search of all the films.
    let rare = Negatives::triplet(200).unwrap().target_weights(&[1e9, 1.0, 1.0, 1.0]).unwrap();
    assert_eq!(wrong_films(&drawn(rare.avoid_edges(true))), [2; 200]);
}

#[test]
fn without_a_named_reverse_every_type_that_runs_back_loses_the_link() {
    let kinds = [RATES, ("film", "rated_by", "user"), ("film", "seen_by", "user")];
    let graph =
        TypedGraph::from_edges([("user", 2)], kinds.map(|kind| (kind, &[0, 1], &[0, 0]))).unwrap();
    let seeds =
        LinkSeeds::new(&[0], &[0]).unwrap().of_type(RATES).exclude(Exclude::LinksAndReverses);
    for edges in sample(&graph, SamplerOptions::new(&[-1]), seeds).unwrap().edges {
        assert_eq!(list(&edges.edge_ids.unwrap()), [1]);
    }
}

#[test]
fn links_of_no_relation_are_left_out_of_every_type_between_their_ends() {
    let kinds = ["likes", "knows"].map(|name| (("user", name, "user"), &[0, 1, 2], &[1, 0, 1]));
    let graph = TypedGraph::from_edges([("user", 3)], kinds).unwrap();
    for (exclude, left) in [(Exclude::Links, &[1, 2][..]), (Exclude::LinksAndReverses, &[2])] {
        let seeds = LinkSeeds::new(&[0], &[1]).unwrap().of_type(("user", "", "user"));
        for edges in
            sample(&graph, SamplerOptions::new(&[-1]), seeds.exclude(exclude)).unwrap().edges
        {
            assert_eq!(list(&edges.edge_ids.unwrap()), left);
        }
    }
}

#[test]
fn bad_links_and_negatives_are_named() {
    let graph = graph(&[0, 0, 0], &[0, 1, 2]);
    let plain = |links| sample(&graph, SamplerOptions::new(&[1]), links);
    let (one, binary) = (LinkSeeds::new(&[0], &[3]).unwrap(), Negatives::binary(1.0).unwrap());
    assert_refused(LinkSeeds::new(&[0, 1], &[0]), "2 sources but 1 targets");
    assert_refused(LinkSeeds::new(&[0, 1], &[0, -1]), "link 1 has the target -1");
    assert_eq!(bad_id(plain(LinkSeeds::new(&[0, 3], &[0, 3]).unwrap())), (3, 1, 3));
    assert_refused(one.clone().labels(&[1, 2]), "1 links, but the labels have the shape [2]");
    assert_refused(one.clone().times(&[1, 2]), "1 seeds but 2 times");
    assert_refused(
        plain(one.clone().of_type(("user", "rate", "film"))),
        "no edge type (user, rate, film)",
    );
    assert!(plain(one.clone().of_type(("user", "", "film"))).is_ok());
    assert_refused(Negatives::binary(f64::NAN), "above 0, not NaN");
    assert_refused(Negatives::triplet(0), "above 0, not 0");
    assert_refused(binary.clone().source_weights(&[0, 0]), "source weights are all zero");
    let short = binary.target_weights(&[1, 1]).unwrap();
    assert_refused(plain(links(&[0], &[0], short)), "2 target weights for 4 nodes");
    let avoiding = Negatives::triplet(1).unwrap().avoid_edges(true);
    assert_refused(plain(links(&[0], &[3], avoiding)), "node 0 is linked to every possible target");
    let endless = plain(links(&[0], &[0], Negatives::binary(1e18).unwrap()));
    assert!(matches!(endless, Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_bidirectional_subgraph_does_not_bring_an_excluded_link_back() {
    let kinds = ["knows", "likes"].map(|name| (("user", name, "user"), &[0, 1, 2], &[1, 0, 1]));
    let graph = TypedGraph::from_edges([("user", 3)], kinds).unwrap();
    let options = SamplerOptions::new(&[-1]).subgraph(SubgraphKind::Bidirectional);
    let seeds = LinkSeeds::new(&[0], &[1]).unwrap().of_type(("user", "knows", "user"));
    let edges = sample(&graph, options, seeds.exclude(Exclude::Links)).unwrap().edges;
    let ids: Vec<_> = edges.iter().map(|edges| list(edges.edge_ids.as_ref().unwrap())).collect();
    assert_eq!(ids, [&[2, 2][..], &[1, 0, 2, 2]]);
}
