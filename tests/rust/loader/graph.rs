use hostgather::{ArrayRef, Error, Graph, NeighborSampler, TypedGraph};

use crate::random_edges;
use crate::support::{assert_refused, gpus, on};

#[test]
fn a_graph_keeps_every_edge_and_its_id() {
    for (nodes, edges) in [(1, 5), (7, 0), (100, 3_000), (1_025, 70_000), (300_001, 200_000)] {
        let (sources, targets) = random_edges(nodes, edges);
        let graph = Graph::from_edges(&sources, &targets, Some(nodes as usize)).unwrap();
        assert_eq!((graph.num_nodes(), graph.num_edges()), (nodes as usize, edges));
        let mut degrees = vec![0; nodes as usize];
        targets.iter().for_each(|&target| degrees[target as usize] += 1);
        assert_eq!(graph.in_degrees(), degrees);

        // Samples are reproducible only if a node's edges keep their order on any number of threads.
        let all = NeighborSampler::new(&graph, &[-1]).unwrap().sample(&[0], 0).unwrap();
        let into_first = (0..edges as i64).filter(|&edge| targets[edge as usize] == 0);
        assert_eq!(all.edge_ids, into_first.collect::<Vec<_>>());
        assert_eq!(graph.to_edges(), (sources, targets));
    }
}

#[test]
fn an_undirected_graph_is_its_edges_and_then_their_reverses() {
    for (nodes, edges) in [(3, 0), (5, 40), (1_025, 70_000)] {
        let (sources, targets) = random_edges(nodes, edges);
        let graph = Graph::from_undirected_edges(&sources, &targets, Some(nodes as usize)).unwrap();
        let both = [[&sources[..], &targets], [&targets, &sources]].map(|lists| lists.concat());
        let by_hand = Graph::from_edges(&both[0], &both[1], Some(nodes as usize)).unwrap();
        let sample =
            |graph| NeighborSampler::new(graph, &[-1]).unwrap().sample(&[0, 2], 0).unwrap();
        assert_eq!((graph.to_edges(), sample(&graph)), (by_hand.to_edges(), sample(&by_hand)));
    }
    let kinds = [("a", "r", "b"), ("a", "s", "a"), ("b", "rev_r", "a")];
    let graph = TypedGraph::from_undirected_edges([("a", 2)], kinds.map(|kind| (kind, &[0], &[1])));
    let ends = |kind| graph.as_ref().unwrap().to_edges(kind).unwrap();
    assert_eq!(
        [ends(kinds[2]), ends(("a", "rev_s", "a"))],
        [(vec![0], vec![1]), (vec![1], vec![0])]
    );
}

#[test]
fn edges_may_have_any_integer_type_and_be_on_any_device() {
    let expected = (vec![4, 0], vec![1, 2]);
    let graph = Graph::from_edges(&[4u8, 0], &[1i32, 2], None).unwrap();
    assert_eq!((graph.num_nodes(), graph.to_edges()), (5, expected.clone()));
    for gpu in gpus() {
        let graph = Graph::from_edges(&on(gpu, &[4i16, 0]), &on(gpu, &[1u64, 2]), None).unwrap();
        assert_eq!(graph.to_edges(), expected);
    }
}

#[test]
fn a_graph_may_be_empty() {
    let graph = Graph::from_edges(&[0; 0], &[0; 0], None).unwrap();
    assert_eq!((graph.num_nodes(), graph.num_edges()), (0, 0));
    let sample = NeighborSampler::new(&graph, &[3]).unwrap().sample(&[0; 0], 0).unwrap();
    assert_eq!((sample.ids, sample.num_sampled_edges), (vec![], vec![0]));
}

#[test]
fn bad_edges_are_named() {
    assert_refused(Graph::from_edges(&[0, 1], &[0], None), "2 sources but 1 targets");
    assert_refused(Graph::from_edges(&[0, -1], &[0, 0], None), "edge 1 has the source -1");
    assert_refused(
        Graph::from_edges(&[0, 1, 2], &[0, 3, 4], Some(3)),
        "edge 1 has the target 3, but the graph has 3 nodes",
    );
    assert_refused(Graph::from_edges(&[0], &[0], Some(0)), "the graph has 0 nodes");
    assert_refused(Graph::from_edges(&[u64::MAX], &[0], None), "18446744073709551615");
    assert_refused(Graph::from_edges(&[0.0], &[0], None), "sources must be integers");
    let square = ArrayRef::from(&[0; 4]).reshape(&[2, 2]).unwrap();
    assert_refused(Graph::from_edges(&[0; 4], square, None), "targets must be 1-D");
    let sparse_ids = Graph::from_edges(&[1i64 << 50], &[0], None);
    assert!(matches!(sparse_ids, Err(Error::OutOfMemory { .. })), "{sparse_ids:?}");
}
