use std::fs;
use std::os::unix::fs::FileExt;

use hostgather::{Error, FeatureStore, Graph, Loader, LoaderOptions, NeighborSampler, OpenOptions};

use crate::loader::{NODES, contents, loader, sampler};
use crate::support::{assert_refused, counting_table};

fn new_store() -> (tempfile::TempDir, FeatureStore) {
    let folder = tempfile::tempdir().unwrap();
    let store = FeatureStore::create(folder.path(), &OpenOptions::new()).unwrap();
    (folder, store)
}

#[test]
fn a_store_serves_the_same_batches_as_its_graph_and_tables_did() {
    let (folder, mut store) = new_store();
    sampler().graph().save(&mut store, "cites").unwrap();
    store.insert("x", &counting_table(NODES, 3)).unwrap();
    store.insert("other", &counting_table(5, 1)).unwrap();

    let open = || FeatureStore::open(folder.path(), &OpenOptions::new()).unwrap();
    open().verify("cites").unwrap();
    let graph = Graph::load(&open(), "cites").unwrap();
    store.remove("cites").unwrap();
    let options = LoaderOptions::new(8).sampler(&NeighborSampler::new(&graph, &[3, 2]).unwrap());
    let seeds: Vec<u8> = (0..100).step_by(2).collect();
    let from_store = |name| Loader::from_store(&open(), &[name], &seeds, &options);
    let expected = loader(&LoaderOptions::new(8).sampler(&sampler())).epoch(0).unwrap();
    assert_eq!(contents(from_store("x").unwrap().epoch(0).unwrap()), contents(expected));
    assert_refused(from_store("other"), "\"other\" has 5 rows, but the graph has 200 nodes");
    assert!(matches!(from_store("y"), Err(Error::MissingKey { .. })));
}

#[test]
fn graphs_without_edges_or_nodes_are_kept() {
    let (_folder, mut store) = new_store();
    for nodes in [0, 3] {
        Graph::from_edges(&[0; 0], &[0; 0], Some(nodes)).unwrap().save(&mut store, "g").unwrap();
        assert_eq!(Graph::load(&store, "g").unwrap().in_degrees(), vec![0; nodes]);
    }
}

#[test]
fn a_table_and_a_graph_are_not_taken_for_each_other() {
    let (_folder, mut store) = new_store();
    sampler().graph().save(&mut store, "g").unwrap();
    store.insert("x", &counting_table(2, 2)).unwrap();
    assert_eq!(Graph::names(&store), ["g"]);
    assert_refused(Graph::load(&store, "x"), "\"x\" is a table, not a graph");
    assert_refused(store.get("g"), "graph");
}

/// The files of every release must open in every later one.
#[test]
fn the_stored_form_is_fixed_and_damage_to_it_is_refused() {
    let (folder, mut store) = new_store();
    Graph::from_edges(&[2, 0, 1], &[1, 2, 1], None).unwrap().save(&mut store, "g").unwrap();
    let manifest = fs::read(folder.path().join("hostgather.json")).unwrap();
    let entry = &serde_json::from_slice::<serde_json::Value>(&manifest).unwrap()["entries"]["g"];
    assert!(entry["kind"] == "graph" && entry["encoding"] == "csc");

    let offsets: &[u8] = bytemuck::cast_slice(&[0u64, 0, 2, 3]);
    let edges: &[u8] = bytemuck::cast_slice(&[2u32, 0, 1, 2, 0, 1]);
    for (role, expected) in [("offsets", offsets), ("edges", edges)] {
        let path = folder.path().join(entry["arrays"][role]["file"].as_str().unwrap());
        assert_eq!(&fs::read(&path).unwrap()[4096..], expected);
        let file = fs::File::options().write(true).open(&path).unwrap();
        for at in (0..expected.len()).step_by(4) {
            file.write_all_at(&[9], 4096 + at as u64).unwrap();
            assert_refused(Graph::load(&store, "g"), "is damaged");
            file.write_all_at(expected, 4096).unwrap();
        }
    }
    assert_eq!(Graph::load(&store, "g").unwrap().to_edges(), (vec![2, 0, 1], vec![1, 2, 1]));
}
