//! Dropping things under queued work, threads, and forks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use hostgather::{GatherOptions, Stream, UnifiedTensor};

use crate::devices::accelerators;
use crate::oracle::Path;
use crate::support::{byte_table, bytes_of, counting_table, on, rows_of};

pub(crate) fn the_table_and_the_ids_may_be_dropped_during_a_gather() {
    let ids: Vec<usize> = (0..500).map(|i| i * 37 % 300).collect();
    for path in Path::all() {
        let table = UnifiedTensor::from(byte_table(300, 1000));
        let expected = rows_of(table.host().unwrap(), &ids);
        let rows = table.gather_with(&on(path.ids_on, &ids), &path.options().check(false)).unwrap();
        // This takes the memory that the ids have just left.
        let _other_ids = on(path.ids_on, &vec![0usize; ids.len()]);
        drop(table);
        assert!(bytes_of(&rows) == expected, "{path:?}");
    }
}

pub(crate) fn a_result_is_not_reused_while_it_is_held() {
    let table = UnifiedTensor::from(counting_table(40, 2000));
    for path in Path::all() {
        let gather = |id: u32| {
            table.gather_with(&on(path.ids_on, &[id]), &path.options().check(false)).unwrap()
        };
        let held: Vec<_> =
            (0..40).map(|id| (id, gather(id))).filter(|(id, _)| id % 3 == 0).collect();
        for (id, rows) in held {
            assert!(rows.to_vec::<u32>().unwrap() == [id; 2000], "{path:?}");
        }
    }
}

pub(crate) fn ids_made_on_one_stream_may_be_used_on_another() {
    for gpu in accelerators() {
        let reversed =
            hostgather::HostTensor::from_vec((0..100u32).rev().collect(), &[100]).unwrap();
        let table = UnifiedTensor::from(reversed);
        let mut ids = on(gpu, &[5u32, 98]);
        for _ in 0..7 {
            let stream = Stream::new(gpu).unwrap();
            ids = table.gather_with(&ids, &GatherOptions::new().stream(&stream)).unwrap();
        }
        assert_eq!(ids.to_vec::<u32>().unwrap(), [94, 1]);
    }
}

pub(crate) fn readers_on_every_route_see_each_write_whole() {
    let table = UnifiedTensor::from(
        hostgather::HostTensor::from_vec(vec![0u32; 8 * 300], &[8, 300]).unwrap(),
    );
    let (ids, done): (Vec<u8>, _) = ((0..8).collect(), AtomicBool::new(false));
    thread::scope(|scope| {
        let readers = Path::all().into_iter().map(|path| {
            // A wrapper of its own, which knows nothing of the writers'.
            let (view, ids) =
                (UnifiedTensor::from(table.host().unwrap().slice_columns(1..299).unwrap()), &ids);
            scope.spawn(move || {
                for _ in 0..20 {
                    let rows =
                        view.gather_with(&on(path.ids_on, ids), &path.options().check(false));
                    let rows = rows.unwrap().to_vec::<u32>().unwrap();
                    assert!(
                        rows.iter().all(|&value| value == rows[0]),
                        "{path:?} saw a torn write"
                    );
                }
            })
        });
        let readers: Vec<_> = readers.collect();
        for first in [0u32, 1 << 31] {
            let (table, ids, done) = (&table, &ids, &done);
            scope.spawn(move || {
                let values = (first..).take_while(|_| !done.load(Ordering::Relaxed));
                values.for_each(|value| table.write(ids, &[value; 300]).unwrap());
            });
        }
        let outcomes: Vec<_> = readers.into_iter().map(|reader| reader.join().is_ok()).collect();
        done.store(true, Ordering::Relaxed);
        assert!(!outcomes.contains(&false));
    });
}
