//! Typed graphs in memory and in stores, and loaders over them.

use std::fs;
use std::sync::Arc;

use hostgather::*;

use crate::support::{assert_refused, gpus};

const RATES: (&str, &str, &str) = ("user", "rates", "film");
const KNOWS: (&str, &str, &str) = ("user", "knows", "user");

fn graph() -> TypedGraph {
    let edges = [(RATES, &[0, 2, 2, 1][..], &[4, 0, 4, 1][..]), (KNOWS, &[1, 0], &[2, 2])];
    TypedGraph::from_edges([("studio", 2)], edges).unwrap()
}

/// Row `i` holds `first + i`.
fn table(first: i64, rows: usize) -> Arc<UnifiedTensor> {
    Arc::new(HostTensor::from_vec((first..).take(rows).collect(), &[rows]).unwrap().into())
}

fn options(batch_size: usize) -> LoaderOptions {
    let sampler = NeighborSampler::new(&graph(), SamplerOptions::new(&[2, 2])).unwrap();
    LoaderOptions::new(batch_size).sampler(&sampler)
}

fn films() -> NodeSeeds {
    NodeSeeds::new(&[4, 0, 1]).unwrap().of_type("film")
}

fn values(array: &Array) -> Vec<i64> {
    array.to_vec().unwrap()
}

#[test]
fn a_typed_graph_comes_back_from_a_store_and_damage_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = FeatureStore::create(folder.path(), &OpenOptions::new()).unwrap();
    graph().save(&mut store, "typed").unwrap();
    Graph::from_edges(&[0], &[0], None).unwrap().save(&mut store, "plain").unwrap();
    store.verify("typed").unwrap();
    assert_eq!([TypedGraph::names(&store), Graph::names(&store)], [["typed"], ["plain"]]);
    assert_refused(Graph::load(&store, "typed"), "load a TypedGraph");
    assert_refused(TypedGraph::load(&store, "plain"), "load a Graph");
    let loaded = TypedGraph::load(&store, "typed").unwrap();
    assert_eq!(loaded.node_types(), [("studio".into(), 2), ("user".into(), 3), ("film".into(), 5)]);
    assert_eq!(loaded.to_edges(RATES).unwrap(), (vec![0, 2, 2, 1], vec![4, 0, 4, 1]));
    assert_eq!(loaded.in_degrees(KNOWS).unwrap(), [0, 0, 2]);

    let path = folder.path().join("hostgather.json");
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for (place, value) in [("nodes/2/1", 4), ("nodes/1/0", 1), ("edges/0/1", 3), ("edges/1/0", 0)] {
        let mut damaged = manifest.clone();
        *damaged.pointer_mut(&format!("/entries/typed/attributes/types/{place}")).unwrap() =
            value.into();
        fs::write(&path, damaged.to_string()).unwrap();
        let store = FeatureStore::open(folder.path(), &OpenOptions::new()).unwrap();
        assert!(matches!(TypedGraph::load(&store, "typed"), Err(Error::Format { .. })), "{place}");
    }
}

#[test]
fn each_type_gets_its_own_rows_on_every_device() {
    let tables =
        TypedTables::new().nodes("user", "x", table(100, 3)).nodes("film", "x", table(200, 5));
    let tables = tables.edges(RATES, "stars", table(300, 4));
    let links = LinkSeeds::new(&[0, 1, 2], &[1, 0, 3])
        .unwrap()
        .of_type(RATES)
        .labels(&[7i64, 8, 9])
        .unwrap();
    for device in gpus().into_iter().take(1).chain([Device::CPU]) {
        let loader = Loader::new(&tables, links.clone(), &options(2).shuffle(true).device(device));
        let mut seen = Vec::new();
        for batch in loader.unwrap().epoch(0).unwrap().map(Result::unwrap) {
            let (users, films, rates) = (&batch.nodes[1], &batch.nodes[2], &batch.edges[0]);
            let labels = batch.labels.as_ref().unwrap();
            for (rows, ids, first) in [
                (&users.rows[0].1, &users.ids, 100),
                (&films.rows[0].1, &films.ids, 200),
                (&rates.rows[0].1, rates.edge_ids.as_ref().unwrap(), 300),
                (labels, &batch.input_ids, 7),
            ] {
                assert_eq!([rows.device(), ids.device()], [device; 2]);
                assert_eq!(
                    values(rows),
                    values(ids).iter().map(|id| first + id).collect::<Vec<_>>()
                );
            }
            seen.extend(values(labels));
        }
        seen.sort_unstable();
        assert_eq!(seen, [7, 8, 9]);
    }
}

#[test]
fn an_open_epoch_makes_the_batches_that_are_pushed_to_it() {
    for prefetch in [0, 2] {
        let loader = Loader::new(&TypedTables::new(), films(), &options(1).prefetch(prefetch));
        let mut epoch = loader.unwrap().open_epoch(0).unwrap();
        assert!(epoch.next().is_none());
        [&[2, 2][..], &[3], &[-3], &[1]].into_iter().try_for_each(|at| epoch.push(at)).unwrap();
        let seeds = epoch.map(|batch| batch.ok().map(|batch| values(&batch.nodes[2].ids)));
        assert!(seeds.eq([Some(vec![1, 1]), None, Some(vec![4]), Some(vec![0])]));
    }
}

#[test]
fn a_mask_is_seeds_if_it_has_an_entry_for_each_row() {
    let load = |mask: &[bool]| Loader::new([("x", table(5, 3))], mask, &LoaderOptions::new(9));
    let batch = load(&[true, false, true]).unwrap().epoch(0).unwrap().next().unwrap().unwrap();
    assert_eq!(values(&batch["x"]), [5, 7]);
    assert_refused(load(&[true]), "each of the 3 rows, not 1");
    let seeds = NodeSeeds::new(&[true; 3][..]).unwrap().of_type("film");
    assert_refused(
        Loader::new(&TypedTables::new(), seeds, &options(1)),
        "each of the 5 rows, not 3",
    );
}

#[test]
fn what_does_not_fit_the_graph_is_named() {
    let build =
        |edges: &[(_, &[i64], &[i64])]| TypedGraph::from_edges([("user", 2)], edges.to_vec());
    assert_refused(build(&[(RATES, &[2], &[0])]), "(user, rates, film): edge 0 has the source 2");
    assert_refused(build(&[(RATES, &[0], &[])]), "(user, rates, film): there are 1 sources but 0");
    assert_refused(build(&[(RATES, &[], &[]), (RATES, &[], &[])]), "is given twice");

    let (sampler, one) =
        (|options| NeighborSampler::new(&graph(), &options), SamplerOptions::new(&[1]));
    assert_refused(
        sampler(SamplerOptions::default().fanouts_of(RATES, &[1])),
        "knows, user) has no fan-outs",
    );
    assert_refused(
        sampler(one.clone().fanouts_of(KNOWS, &[1, 1])),
        "1 hops, but (user, knows, user) for 2",
    );
    assert_refused(
        sampler(one.clone().fanouts_of(("a", "b", "c"), &[1])),
        "no edge type (a, b, c)",
    );
    assert_refused(sampler(one.clone().node_times("films", &[1])), "no node type \"films\"");
    assert_refused(sampler(one.clone().node_times("film", &[1])), "1 times for 5 film nodes");
    assert_refused(sampler(one.clone().edge_times(KNOWS, &[0.5, 1.0])), "times must be integers");
    assert_refused(
        sampler(one.clone().weights(KNOWS, &[1])),
        "user): there are 1 weights for 2 edges",
    );
    assert_refused(sampler(one.clone().weights(KNOWS, &[1.0, -1.0])), "position 1 is -1");
    assert_refused(sampler(one.clone().weights(KNOWS, &[f32::NAN, 1.0])), "position 0 is NaN");
    assert_refused(sampler(one.clone().latest(true)), "needs times");
    let timed = sampler(one.clone().edge_times(KNOWS, &[1, 2])).unwrap();
    assert_refused(timed.check(&films().into()), "the seeds need times too");

    let load = |tables, seeds, options| Loader::new(&tables, seeds, &options);
    let none = TypedTables::new;
    assert_refused(
        load(none(), NodeSeeds::new(&[0]).unwrap(), options(1)),
        "the seeds need a type",
    );
    assert_refused(
        load(none(), films().times(&[1, 2, 3]).unwrap(), options(1)),
        "the sampler has none",
    );
    assert_refused(load(none(), films(), LoaderOptions::new(1)), "need a sampler");
    assert_refused(
        load(none().nodes("film", "x", table(0, 3)), films(), options(1)),
        "has 5 film nodes",
    );
    assert_refused(Loader::new([("x", table(0, 3))], &[0], &options(1)), "needs TypedTables");
}
