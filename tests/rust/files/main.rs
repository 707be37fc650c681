//! The Rust interface to files and stores. The formats themselves are tested from Python, on files
//! that their own libraries write.

#[cfg(feature = "arrow")]
mod arrow;
mod fuzz;

use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;

use hostgather::{
    Backing, DType, Encoding, Error, FeatureStore, HostTensor, OpenOptions, Residency,
    UnifiedTensor,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn filled(value: i32) -> HostTensor {
    HostTensor::from_vec(vec![value; 6], &[3, 2]).unwrap()
}

#[test]
fn a_version_1_store_still_opens() {
    let store = FeatureStore::open(fixture("store-v1"), &OpenOptions::new()).unwrap();
    assert_eq!(store.keys(), ["x", "y", "half", "small"]);
    store.keys().iter().for_each(|name| store.verify(name).unwrap());
    let rows = store.gather(&[2], &["x", "y", "half"]).unwrap();
    assert_eq!(rows[0].to_vec::<f32>().unwrap(), [4.0, 5.0]);
    assert_eq!(rows[1].to_vec::<i64>().unwrap(), [9]);
    assert_eq!(rows[2].dtype(), DType::BF16);
    assert_eq!(rows[2].as_bytes().unwrap(), [0x80, 0x40, 0xa0, 0x40]);
    let small = store.get("small").unwrap();
    assert_eq!((small.shape(), small.encoded().unwrap().0), (&[2, 3][..], Encoding::Int8Rowwise));
    assert_eq!(
        small.gather(&[1, 0]).unwrap().to_vec::<f32>().unwrap(),
        [-63.5, 0.0, 1.0, 127.0, 2.0, -3.0]
    );
}

#[test]
fn a_table_is_quantised_alike_in_memory_and_on_import_and_stays_so() {
    let (folder, options, int8) =
        (tempfile::tempdir().unwrap(), OpenOptions::new(), Encoding::Int8Rowwise);
    let mut store = FeatureStore::create(folder.path().join("a"), &options).unwrap();
    // Rows that straddle the readers' batches, rows larger than a batch, and rows of nothing.
    for (rows, elements) in [(3000, 101), (2, 300_001), (3, 0)] {
        let values: Vec<f32> = (0..rows * elements).map(|at| (at % 977) as f32 - 300.0).collect();
        let raw = folder.path().join("rows.bin");
        std::fs::write(&raw, bytemuck::cast_slice(&values)).unwrap();
        let table = UnifiedTensor::from(HostTensor::from_vec(values, &[rows, elements]).unwrap());
        let small = table.quantize(int8).unwrap();
        let as_raw = options.clone().dtype(DType::F32).shape(&[rows as i64, elements as i64]);
        store.insert_table("inserted", &small).unwrap();
        let quantized = hostgather::ImportOptions::new().name("imported").quantize(int8);
        store.import_all(&[&raw], &as_raw, &quantized).unwrap();
        let own_path = [store.path().to_owned()];
        store.import("copied", &own_path, &options.clone().key("imported"), None).unwrap();
        for name in store.keys() {
            store.verify(&name).unwrap();
            let stored = store.get(&name).unwrap();
            assert_eq!((stored.dtype(), stored.shape()), (DType::F32, table.shape()));
            assert!(
                stored.encoded().unwrap().1.to_bytes() == small.encoded().unwrap().1.to_bytes(),
                "{name}"
            );
        }
    }
    let as_bytes = hostgather::open(store.path(), &options.key("copied").dtype(DType::U8));
    assert!(as_bytes.unwrap_err().to_string().contains("stored as int8-rowwise"));
}

#[test]
fn readers_keep_the_rows_they_opened() {
    let (folder, options) = (tempfile::tempdir().unwrap(), OpenOptions::new());
    let first =
        |store: &FeatureStore| store.get("x").unwrap().host().unwrap().to_vec::<i32>().unwrap()[0];
    let mut writer = FeatureStore::create(&folder, &options).unwrap();
    writer.insert("x", &filled(1)).unwrap();
    let (reader, table) =
        (FeatureStore::open(&folder, &options).unwrap(), writer.get("x").unwrap());
    writer.insert("x", &filled(2).slice_columns(0..1).unwrap()).unwrap();
    assert_eq!((first(&reader), first(&writer)), (1, 2));
    writer.remove("x").unwrap();
    assert_eq!(table.host().unwrap().to_vec::<i32>().unwrap(), [1; 6]);
    assert!(matches!(writer.get("x"), Err(Error::MissingKey { .. })));
    assert!(matches!(writer.remove("x"), Err(Error::MissingKey { .. })));
    assert!(FeatureStore::create(&folder, &options).is_err());
}

#[test]
fn a_table_is_loaded_once() {
    let options = OpenOptions::new().residency(Residency::Load);
    let store = FeatureStore::open(fixture("store-v1"), &options).unwrap();
    let (one, other) = (store.get("x").unwrap(), store.get("x").unwrap());
    assert_eq!(one.info().backing, Backing::Allocated);
    assert_eq!(one.host().unwrap().as_ptr(), other.host().unwrap().as_ptr());
}

#[test]
fn only_writable_tables_change_their_files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [1, 2, 3]).unwrap();
    let raw = OpenOptions::new().dtype(DType::U8).shape(&[-1]);
    let write = |options: OpenOptions| hostgather::open(&file, &options)?.write(&[1], &[9u8]);
    assert!(matches!(write(raw.clone()), Err(Error::ReadOnly)));
    write(raw.clone().residency(Residency::Load)).unwrap();
    assert!(write(raw.clone().residency(Residency::Load).writable(true)).is_err());
    assert_eq!(std::fs::read(&file).unwrap(), [1, 2, 3]);
    write(raw.clone().writable(true)).unwrap();
    // Even for root, since a store's files are kept from change in this way.
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o444)).unwrap();
    assert!(write(raw.writable(true)).is_err());
    assert_eq!(std::fs::read(&file).unwrap(), [1, 9, 3]);
    let entry = OpenOptions::new().key("x").writable(true);
    assert!(hostgather::open(fixture("store-v1"), &entry).is_err());
}

#[test]
fn progress_comes_on_the_calling_thread_and_can_stop_the_work() {
    let (folder, caller) = (tempfile::tempdir().unwrap(), thread::current().id());
    let stop = OpenOptions::new().residency(Residency::Load).progress(move |progress| {
        assert_eq!((thread::current().id(), progress.total), (caller, 24));
        ControlFlow::Break(())
    });
    let loaded = hostgather::open(fixture("store-v1"), &stop.clone().key("x"));
    assert!(matches!(loaded, Err(Error::Interrupted)));
    let mut store = FeatureStore::create(&folder, &stop).unwrap();
    assert!(matches!(store.insert("x", &filled(1)), Err(Error::Interrupted)));
    assert_eq!((store.keys().len(), folder.path().read_dir().unwrap().count()), (0, 2));
}

#[test]
fn a_graph_s_import_reports_progress_and_can_be_stopped_by_it() {
    let folder = tempfile::tempdir().unwrap();
    let edges = HostTensor::from_vec((0..2000i64).collect(), &[1000, 2]).unwrap();
    FeatureStore::create(folder.path(), &OpenOptions::new())
        .unwrap()
        .insert("edge", &edges)
        .unwrap();
    // Only the last pass, which writes the graph, has a total.
    for stops_in_last_pass in [false, true] {
        let options = OpenOptions::new().progress(move |progress| {
            if (progress.total > 0) == stops_in_last_pass {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let mut store = FeatureStore::open(folder.path(), &options).unwrap();
        let outcome = store.import_graph("graph", "edge", &hostgather::GraphOptions::new());
        assert!(matches!(outcome, Err(Error::Interrupted)));
        assert_eq!(
            FeatureStore::open(folder.path(), &OpenOptions::new()).unwrap().keys(),
            ["edge"]
        );
    }
}
