//! Dropping things under queued work, threads, and forks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use hostgather::{Device, GatherOptions, Numa, Stream, UnifiedTensor};

use super::{Case, Path, table_at};
use crate::support::process::{forked, isolated};
use crate::support::{
    assert_refused, byte_table, bytes_of, counting_table, gpus, on, rows_of, sim,
};

#[test]
fn the_table_and_the_ids_may_be_dropped_during_a_gather() {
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

#[test]
fn a_result_is_not_reused_while_it_is_held() {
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

#[test]
fn ids_made_on_one_stream_may_be_used_on_another() {
    for gpu in gpus() {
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

#[test]
fn readers_on_every_route_see_each_write_whole() {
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

#[test]
fn a_forked_child_gathers_on_the_cpu_and_never_calls_the_driver() {
    isolated(&[], || {
        let table = UnifiedTensor::from(
            table_at(0, 100, 1024, 0).host().unwrap().copy(Numa::default()).unwrap(),
        );
        let large = Case::of((0..3000).map(|i| i % 100));
        Case::of([1, 2]).check_on_every_path(&table);
        let cpu = Path::all()[0];
        large.check(&table, &cpu);
        let gpu = gpus().first().copied();
        let mut queued =
            gpu.map(|gpu| (table.gather(&on(gpu, &[5])).unwrap(), Stream::new(gpu).unwrap()));
        let mut owned = Some(table);

        forked(|| {
            let (calls, table) = (sim::calls(), owned.take().unwrap());
            large.check(&table, &cpu);
            assert!(table.info().mappings.is_empty());
            if let (Some(gpu), Some((rows, _stream))) = (gpu, queued.take()) {
                assert_refused(table.gather_with(&[0], &GatherOptions::new().device(gpu)), "spawn");
                assert_refused(rows.to_vec::<u8>(), "spawn");
                assert_eq!(Device::auto(), Device::CPU);
            }
            table.write(&[99], &[9u8; 1024]).unwrap();
            table.close().unwrap();
            assert_eq!(sim::calls(), calls);
        });

        let table = owned.unwrap();
        assert_eq!(
            rows_of(table.host().unwrap(), &[99]),
            [9; 1024],
            "an allocated table is shared with the child"
        );
        Case::of([99, 0]).check_on_every_path(&table);
    });
}

#[test]
fn a_fork_among_busy_threads_gets_fresh_locks() {
    isolated(&[], || {
        let table = UnifiedTensor::from(byte_table(64, 16 << 10));
        let (ids, done): (Vec<u8>, _) = ((0..64).collect(), AtomicBool::new(false));
        let work = || table.write(&ids, &table.gather(&ids).unwrap()).unwrap();
        let expected = table.host().unwrap().to_bytes();
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    (0..).take_while(|_: &u64| !done.load(Ordering::Relaxed)).for_each(|_| work())
                });
            }
            let forks = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (0..20).for_each(|_| {
                    forked(|| {
                        work();
                        assert!(table.host().unwrap().to_bytes() == expected);
                    })
                })
            }));
            done.store(true, Ordering::Relaxed);
            assert!(forks.is_ok());
        });
    });
}
