//! Callbacks that use the library, and requests to stop.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use hostgather::{DType, Error, FeatureStore, HostTensor, OpenOptions, Residency, UnifiedTensor};

use crate::Table;

#[test]
fn a_progress_callback_may_write_to_the_table_that_is_being_saved() {
    const ROWS: usize = 24;
    let table =
        Arc::new(UnifiedTensor::from(HostTensor::zeros(&[ROWS, 1 << 18], DType::I32).unwrap()));
    let (own, calls) = (Arc::clone(&table), Arc::new(AtomicUsize::new(0)));
    let (counted, caller) = (Arc::clone(&calls), std::thread::current().id());
    let options = OpenOptions::new().progress(move |_| {
        assert_eq!(std::thread::current().id(), caller);
        let version = counted.fetch_add(1, Relaxed) as i32 + 1;
        own.write(&(0..ROWS).collect::<Vec<_>>(), &vec![version; 1 << 18]).unwrap();
        ControlFlow::Continue(())
    });
    let folder = tempfile::tempdir().unwrap();
    let mut store = FeatureStore::create(&folder, &options).unwrap();

    // Another writer's turn lasts until the callback has been called in the middle of the save.
    let turn = std::fs::File::open(folder.path().join("hostgather.lock")).unwrap();
    turn.lock().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while calls.load(Relaxed) < 2 {
                std::thread::sleep(Duration::from_millis(1));
            }
            turn.unlock().unwrap();
        });
        store.update(&[("x", &*table)]).unwrap();
    });
    let saved = hostgather::open(&folder, &OpenOptions::new()).unwrap();
    let saved = saved.host().unwrap().to_bytes();
    assert!(saved[..4] != [0; 4] && saved[4..] == saved[..saved.len() - 4]);
}

#[test]
fn a_gather_from_disk_that_is_asked_to_stop_does_and_the_next_one_works() {
    let table = Table::new(1000, 64);
    let (tensor, asked) = (table.open(Residency::Disk), Barrier::new(2));
    let ask_to_stop = || {
        asked.wait();
        ControlFlow::Break(())
    };
    let outcome = hostgather::supervise(ask_to_stop, || {
        asked.wait();
        (0..100_000).try_for_each(|id| tensor.gather(&[id % 1000]).map(drop))
    });
    assert!(matches!(outcome, Err(Error::Interrupted)));
    table.check_all(&tensor);
}

#[test]
fn a_progress_callback_may_open_the_shared_table_that_is_being_loaded() {
    let table = Arc::new(Table::new(100, 8));
    let own = Arc::clone(&table);
    let options = table.options(Residency::Shared).progress(move |progress| {
        if progress.total > 0 {
            own.check_all(&own.open(Residency::Shared));
        }
        ControlFlow::Continue(())
    });
    table.check_all(&hostgather::open(table.path(), &options).unwrap());
}
