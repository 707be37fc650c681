//! Every way of sampling, on random typed graphs, against what a plain search of the edges allows.

use std::collections::{BTreeSet, HashSet};

use fastrand::Rng;
use hostgather::*;

use crate::list;

const NODE_TYPES: [&str; 2] = ["a", "b"];
/// The ends' types and the relation. The second and the third are each other's reverses.
const EDGE_TYPES: [([usize; 2], &str); 3] = [([0, 0], "r"), ([0, 1], "s"), ([1, 0], "rev_s")];
const REVERSES: [usize; 3] = [0, 2, 1];

#[derive(Clone)]
struct Edge {
    ends: [i64; 2],
    time: i64,
    weight: f32,
}

/// A graph, how to sample it, and what from.
#[derive(Clone)]
struct Case {
    node_times: [Vec<i64>; 2],
    edges: [Vec<Edge>; 3],
    fanouts: [Vec<i64>; 3],
    has_node_times: bool,
    has_edge_times: bool,
    has_weights: bool,
    replace: bool,
    disjoint: bool,
    latest: bool,
    /// Whether to use LABOR, if the other options allow it.
    wants_labor: bool,
    /// The seeds are links of this type, or else nodes of type "a".
    link_type: Option<usize>,
    exclude: Exclude,
    seeds: Vec<Edge>,
}

fn edge_type(index: usize) -> EdgeType {
    let ([source, target], relation) = EDGE_TYPES[index];
    (NODE_TYPES[source], relation, NODE_TYPES[target]).into()
}

fn column<T>(edges: &[Edge], field: impl Fn(&Edge) -> T) -> Vec<T> {
    edges.iter().map(field).collect()
}

impl Case {
    fn new(random: &mut Rng) -> Self {
        let node_times = [(); 2]
            .map(|()| (0..random.usize(1..30)).map(|_| random.i64(-3..9)).collect::<Vec<_>>());
        let edges_of = |random: &mut Rng, kind: usize, count: usize| -> Vec<Edge> {
            let [from, to] = EDGE_TYPES[kind].0.map(|end| node_times[end].len() as i64);
            let mut edge = |_| Edge {
                // Low targets are hubs.
                ends: [
                    random.i64(0..from),
                    random.i64(0..to).min(random.i64(0..to)) / random.i64(1..9),
                ],
                time: random.i64(-3..9),
                weight: [0.0, 1e-9, 1.0, 5.0][random.usize(0..4)],
            };
            (0..count).map(&mut edge).collect()
        };
        let counts = [(); 3].map(|()| [0, 20, 200][random.usize(0..3)]);
        let edges = [0, 1, 2].map(|kind| edges_of(random, kind, counts[kind]));
        let (hops, link_type, size) =
            (random.usize(0..4), random.bool().then(|| random.usize(0..3)), random.usize(0..7));
        let (has_node_times, has_edge_times) = (random.u8(0..4) == 0, random.u8(0..4) == 0);
        Self {
            seeds: edges_of(random, link_type.unwrap_or(0), size),
            fanouts: [(); 3].map(|()| (0..hops).map(|_| random.i64(-1..5)).collect()),
            has_weights: random.u8(0..3) == 0,
            replace: random.u8(0..3) == 0,
            disjoint: has_node_times || has_edge_times || random.u8(0..3) == 0,
            latest: (has_node_times || has_edge_times) && random.bool(),
            exclude: [Exclude::Nothing, Exclude::Links, Exclude::LinksAndReverses]
                [random.usize(0..3)],
            wants_labor: random.u8(0..3) > 0,
            node_times,
            edges,
            has_node_times,
            has_edge_times,
            link_type,
        }
    }

    fn sample(&self, kind: SubgraphKind) -> TypedBatch {
        let lists = self.edges.each_ref().map(|edges| {
            let ends = [0, 1].map(|end| column(edges, |edge| edge.ends[end]));
            (ends, column(edges, |edge| edge.time), column(edges, |edge| edge.weight))
        });
        let nodes = NODE_TYPES.into_iter().zip(self.node_times.iter().map(Vec::len));
        let edges =
            lists.iter().enumerate().map(|(kind, ([from, to], ..))| (edge_type(kind), from, to));
        let graph = TypedGraph::from_edges(nodes, edges).unwrap();
        let mut options = SamplerOptions::default().subgraph(kind);
        options = options.replace(self.replace).disjoint(self.disjoint).latest(self.latest);
        if self.wants_labor && !(self.replace || self.disjoint || self.has_weights) {
            options = options.method(Method::Labor);
        }
        for (kind, (_, times, weights)) in lists.iter().enumerate() {
            options = options.fanouts_of(edge_type(kind), &self.fanouts[kind]);
            if self.has_edge_times {
                options = options.edge_times(edge_type(kind), times);
            }
            if self.has_weights {
                options = options.weights(edge_type(kind), weights);
            }
        }
        for (name, times) in NODE_TYPES.iter().zip(&self.node_times).filter(|_| self.has_node_times)
        {
            options = options.node_times(name, times);
        }
        let [from, to] = [0, 1].map(|end| column(&self.seeds, |seed| seed.ends[end]));
        let times = column(&self.seeds, |seed| seed.time);
        let mut times = (self.has_node_times || self.has_edge_times).then_some(&times).into_iter();
        let seeds = match self.link_type {
            None => times
                .try_fold(NodeSeeds::new(&to).unwrap().of_type("a"), NodeSeeds::times)
                .map(Seeds::from),
            Some(kind) => {
                let links = LinkSeeds::new(&from, &to).unwrap().of_type(edge_type(kind));
                times.try_fold(links.exclude(self.exclude), LinkSeeds::times).map(Seeds::from)
            }
        };
        NeighborSampler::new(&graph, options).unwrap().sample_seeds(&seeds.unwrap(), 5).unwrap()
    }

    fn time_of(&self, kind: usize, id: usize) -> i64 {
        let edge = &self.edges[kind][id];
        let source = self.node_times[EDGE_TYPES[kind].0[0]][edge.ends[0] as usize];
        let times = [(self.has_node_times, source), (self.has_edge_times, edge.time)];
        times
            .into_iter()
            .filter_map(|(counts, time)| counts.then_some(time))
            .max()
            .unwrap_or(i64::MIN)
    }

    /// The edges into `node` that the subgraph of `seed` may hold, oldest first.
    fn allowed(&self, kind: usize, node: i64, seed: usize) -> Vec<usize> {
        let is_link = |ends: [i64; 2]| self.seeds.iter().any(|link| link.ends == ends);
        let is_allowed = |&id: &usize| {
            let [from, to] = self.edges[kind][id].ends;
            let own = self.exclude != Exclude::Nothing && self.link_type == Some(kind);
            let reverse =
                self.exclude == Exclude::LinksAndReverses && self.link_type == Some(REVERSES[kind]);
            let is_hidden = (own && is_link([from, to])) || (reverse && is_link([to, from]));
            to == node && !is_hidden && self.time_of(kind, id) <= self.seeds[seed].time
        };
        let mut ids: Vec<_> = (0..self.edges[kind].len()).filter(is_allowed).collect();
        ids.sort_by_key(|&id| self.time_of(kind, id));
        ids
    }

    fn check_draws(&self, kind: usize, fanout: i64, mut allowed: Vec<usize>, drawn: &[i64]) {
        allowed.retain(|&id| !self.has_weights || self.edges[kind][id].weight > 0.0);
        let (most, repeats) =
            (usize::try_from(fanout).unwrap_or(usize::MAX), self.replace && fanout >= 0);
        if self.latest {
            allowed.drain(..allowed.len().saturating_sub(most));
        }
        let count = if repeats && !allowed.is_empty() { most } else { most.min(allowed.len()) };
        assert_eq!(drawn.len(), count);
        assert!(drawn.iter().all(|&id| allowed.contains(&(id as usize))));
        assert!(repeats || drawn.iter().collect::<HashSet<_>>().len() == count);
    }
}

/// Each edge's source and target among the batch's nodes, and its id or else -1.
fn triples(edges: &EdgeBatch) -> Vec<[i64; 3]> {
    let (from, to) = list(&edges.edge_index).split_at(edges.edge_index.shape()[1]);
    let id = |at: usize| edges.edge_ids.as_ref().map_or(-1, |ids| list(ids)[at]);
    (0..from.len()).map(|at| [from[at], to[at], id(at)]).collect()
}

fn seed_of(nodes: &NodeBatch, node: usize) -> usize {
    nodes.subgraph_ids.as_ref().map_or(0, |seeds| list(seeds)[node] as usize)
}

fn for_each_case(check: impl Fn(&Case, &TypedBatch)) {
    for seed in 0..200 {
        let case = Case::new(&mut Rng::with_seed(seed));
        println!("case {seed}");
        check(&case, &case.sample(SubgraphKind::Directional));
    }
}

#[test]
fn each_hop_draws_what_it_may_into_the_nodes_of_the_hop_before() {
    for_each_case(|case, batch| {
        for (kind, edges) in batch.edges.iter().enumerate() {
            let [from, to] = EDGE_TYPES[kind].0.map(|end| &batch.nodes[end]);
            let (all, mut frontier) = (triples(edges), 0..0);
            let mut rest = &all[..];
            for (hop, &fanout) in case.fanouts[kind].iter().enumerate() {
                frontier = frontier.end..frontier.end + to.num_sampled[hop];
                let mut of_hop = rest.split_off(..edges.num_sampled[hop]).unwrap();
                let known: usize = from.num_sampled[..hop + 2].iter().sum();
                assert!(of_hop.iter().all(|edge| edge[0] < known as i64));
                for node in frontier.clone() {
                    let count = of_hop.iter().take_while(|edge| edge[1] == node as i64).count();
                    let drawn: Vec<_> =
                        of_hop.split_off(..count).unwrap().iter().map(|e| e[2]).collect();
                    let allowed = case.allowed(kind, list(&to.ids)[node], seed_of(to, node));
                    case.check_draws(kind, fanout, allowed, &drawn);
                }
                assert!(of_hop.is_empty());
            }
            assert!(rest.is_empty());
            for [source, target, id] in all.into_iter().map(|edge| edge.map(|at| at as usize)) {
                assert_eq!(
                    [list(&from.ids)[source], list(&to.ids)[target]],
                    case.edges[kind][id].ends
                );
                assert_eq!(seed_of(from, source), seed_of(to, target));
            }
        }
    });
}

/// For each node type, the seed node that each node was reached from, or 0 unless it is disjoint.
fn roots(case: &Case, batch: &TypedBatch) -> [Vec<Option<usize>>; 2] {
    let mut roots = [0, 1].map(|kind| {
        let nodes = &batch.nodes[kind];
        let root = |at: usize| {
            (at < nodes.num_sampled[0]).then_some(usize::from(case.disjoint) * (2 * at + kind))
        };
        (0..list(&nodes.ids).len()).map(root).collect::<Vec<_>>()
    });
    for kind in (0..3).cycle().take(9) {
        let [from, to] = EDGE_TYPES[kind].0;
        for [source, target, _] in triples(&batch.edges[kind]) {
            let (own, targets) = (roots[from][source as usize], roots[to][target as usize]);
            assert!(own.is_none() || targets.is_none() || own == targets);
            roots[from][source as usize] = own.or(targets);
        }
    }
    roots
}

#[test]
fn seeds_come_first_and_each_other_node_once_in_its_subgraph() {
    for_each_case(|case, batch| {
        let ends = |end: usize| column(&case.seeds, |seed| seed.ends[end]);
        for (kind, (nodes, roots)) in batch.nodes.iter().zip(roots(case, batch)).enumerate() {
            let mut seeds: Vec<_> = match case.link_type {
                None => ends(1).into_iter().filter(|_| kind == 0).collect(),
                Some(link) => {
                    (0..2).filter(|&end| EDGE_TYPES[link].0[end] == kind).flat_map(ends).collect()
                }
            };
            if case.link_type.is_some() && !case.disjoint {
                seeds = BTreeSet::from_iter(seeds).into_iter().collect();
            }
            let ids = list(&nodes.ids);
            assert_eq!(
                (&ids[..nodes.num_sampled[0]], ids.len()),
                (&seeds[..], nodes.num_sampled.iter().sum())
            );
            assert_eq!(nodes.subgraph_ids.is_some(), case.disjoint);
            let mut seen = HashSet::new();
            for (at, (id, root)) in ids.iter().zip(roots).enumerate() {
                assert!(seen.insert((id, root.expect("an edge reaches it"))) || at < seeds.len());
            }
        }
        if let Some(kind) = case.link_type {
            let index = list(batch.link_index.as_ref().unwrap()).split_at(case.seeds.len());
            for (end, index) in [index.0, index.1].into_iter().enumerate() {
                let nodes = &batch.nodes[EDGE_TYPES[kind].0[end]];
                for (link, &at) in index.iter().enumerate() {
                    assert_eq!(list(&nodes.ids)[at as usize], case.seeds[link].ends[end]);
                    assert!(!case.disjoint || seed_of(nodes, at as usize) == link);
                }
            }
        }
    });
}

#[test]
fn an_induced_sample_has_every_allowed_edge_among_its_nodes() {
    for_each_case(|case, drawn| {
        let (batch, roots) = (case.sample(SubgraphKind::Induced), roots(case, drawn));
        for (kind, edges) in batch.edges.iter().enumerate() {
            let [from, to] = EDGE_TYPES[kind].0;
            let (sources, mut expected) = (list(&drawn.nodes[from].ids), BTreeSet::new());
            assert_eq!(list(&batch.nodes[from].ids), sources);
            for (target, &node) in list(&drawn.nodes[to].ids).iter().enumerate() {
                for id in case.allowed(kind, node, seed_of(&drawn.nodes[to], target)) {
                    let is_source = |&at: &usize| {
                        sources[at] == case.edges[kind][id].ends[0]
                            && roots[from][at] == roots[to][target]
                    };
                    let source = (0..sources.len()).find(is_source);
                    expected.extend(source.map(|source| [source, target, id].map(|at| at as i64)));
                }
            }
            let mut found = triples(edges);
            found.sort_unstable();
            assert_eq!(found, Vec::from_iter(expected));
        }
    });
}

#[test]
fn a_bidirectional_sample_has_each_drawn_pair_both_ways_once() {
    for_each_case(|case, _| {
        let exclude =
            if case.exclude == Exclude::Links { Exclude::LinksAndReverses } else { case.exclude };
        let drawn = Case { exclude, ..case.clone() }.sample(SubgraphKind::Directional);
        for (kind, edges) in case.sample(SubgraphKind::Bidirectional).edges.iter().enumerate() {
            let own = triples(&drawn.edges[kind]);
            let reversed: Vec<_> = triples(&drawn.edges[REVERSES[kind]])
                .into_iter()
                .map(|[a, b, id]| [b, a, id])
                .collect();
            let pairs =
                |edges: &[[i64; 3]]| edges.iter().map(|e| [e[0], e[1]]).collect::<BTreeSet<_>>();
            let (found, expected) = (triples(edges), &pairs(&own) | &pairs(&reversed));
            assert_eq!((found.len(), pairs(&found)), (expected.len(), expected));
            assert_eq!(edges.edge_ids.is_some(), kind == 0);
            for edge in found.iter().filter(|_| kind == 0) {
                let was_drawn = pairs(&own).contains(&[edge[0], edge[1]]);
                assert!(if was_drawn { &own } else { &reversed }.contains(edge));
            }
        }
    });
}
