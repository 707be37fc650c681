//! Building a graph and sampling it, beside plain code over the same layout.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use hostgather::{Graph, NeighborSampler};

use crate::race::Races;

/// Edges in the order of their targets: those of node `n` are from `starts[n]` to `starts[n + 1]`.
struct ByTarget {
    starts: Vec<usize>,
    sources: Vec<u32>,
    edge_ids: Vec<u32>,
}

impl ByTarget {
    /// A counting sort.
    fn new(sources: &[usize], targets: &[usize], nodes: usize) -> Self {
        let mut starts = vec![0; nodes + 1];
        targets.iter().for_each(|&target| starts[target + 1] += 1);
        (0..nodes).for_each(|node| starts[node + 1] += starts[node]);
        let mut next = starts.clone();
        let mut sorted =
            Self { starts, sources: vec![0; sources.len()], edge_ids: vec![0; sources.len()] };
        for (edge, (&source, &target)) in sources.iter().zip(targets).enumerate() {
            (sorted.sources[next[target]], sorted.edge_ids[next[target]]) =
                (source as u32, edge as u32);
            next[target] += 1;
        }
        sorted
    }

    /// The nodes, and each edge's two positions among them and its id.
    fn sample(
        &self,
        seeds: &[usize],
        fanouts: &[i64],
        random: &mut fastrand::Rng,
    ) -> (Vec<usize>, Vec<[usize; 3]>) {
        let (mut nodes, mut edges, mut done, mut drawn) =
            (seeds.to_vec(), Vec::new(), 0, Vec::new());
        let mut places: HashMap<_, _, FixedState> = seeds.iter().copied().zip(0..).collect();
        for &fanout in fanouts {
            for target in std::mem::replace(&mut done, nodes.len())..nodes.len() {
                let (first, end) = (self.starts[nodes[target]], self.starts[nodes[target] + 1]);
                // Floyd's way to draw without replacement.
                drawn.clear();
                for last in end.saturating_sub(fanout as usize).max(first)..end {
                    let edge = random.usize(first..=last);
                    drawn.push(if drawn.contains(&edge) { last } else { edge });
                }
                for &edge in &drawn {
                    let source = self.sources[edge] as usize;
                    let place = *places.entry(source).or_insert_with(|| {
                        nodes.push(source);
                        nodes.len() - 1
                    });
                    edges.push([place, target, self.edge_ids[edge] as usize]);
                }
            }
        }
        (nodes, edges)
    }
}

fn random_edges(nodes: usize, degree: usize) -> [Vec<usize>; 2] {
    let mut random = fastrand::Rng::with_seed(3);
    [(); 2].map(|()| (0..nodes * degree).map(|_| random.usize(..nodes)).collect())
}

pub fn build(races: &mut Races, nodes: usize) {
    let [sources, targets] = random_edges(nodes, 20);
    races.run(
        "a graph of 20 edges an id",
        nodes,
        &mut [
            ("hostgather", &mut |_, answer| {
                let graph = Graph::from_edges(&sources, &targets, Some(nodes)).unwrap();
                answer
                    .give_with(|| graph.in_degrees().iter().map(|&degree| degree as f32).collect());
            }),
            ("a counting sort", &mut |_, answer| {
                let graph = std::hint::black_box(ByTarget::new(&sources, &targets, nodes));
                answer.give_with(|| {
                    graph.starts.windows(2).map(|pair| (pair[1] - pair[0]) as f32).collect()
                });
            }),
        ],
    );
}

/// Samples are random, so the answer is the number of edges into the seeds.
pub fn sample(races: &mut Races) {
    const FANOUTS: [i64; 2] = [10, 5];
    let [sources, targets] = random_edges(races.rows(), 12);
    let graph = Graph::from_edges(&sources, &targets, Some(races.rows())).unwrap();
    let ours = NeighborSampler::new(&graph, &FANOUTS).unwrap();
    let (theirs, mut random) =
        (ByTarget::new(&sources, &targets, races.rows()), fastrand::Rng::with_seed(4));
    for count in [40, 2000] {
        races.run(
            "sampling with fan-outs of 10 and 5",
            count,
            &mut [
                ("hostgather", &mut |seeds, answer| {
                    answer.give(&[ours.sample(seeds, 0).unwrap().num_sampled_edges[0] as f32]);
                }),
                ("a loop", &mut |seeds, answer| {
                    let (_, edges) =
                        std::hint::black_box(theirs.sample(seeds, &FANOUTS, &mut random));
                    answer.give(&[edges.partition_point(|edge| edge[1] < count) as f32]);
                }),
            ],
        );
    }
}
