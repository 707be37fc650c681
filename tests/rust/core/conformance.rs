//! The conformance suite on the CPU and the GPUs, and the cases that no back end has a part in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use hostgather::{ArrayMut, DType, Device, GatherOptions, HostTensor, Numa, Stream, UnifiedTensor};
use hostgather_conformance::oracle::{Case, Path, table_at};

use crate::support::process::{forked, isolated};
use crate::support::{assert_refused, byte_table, counting_table, gpus, layout, on, rows_of, sim};

hostgather_conformance::tests!(crate::support::gpus());

#[test]
fn an_output_may_not_be_the_table() {
    let table = UnifiedTensor::from(counting_table(4, 3));
    // SAFETY: the call refuses the array before it writes to it.
    let out = unsafe {
        ArrayMut::from_raw_parts(Device::CPU, table.host().unwrap().as_ptr(), &[1, 3], DType::U32)
    };
    assert_refused(
        table.gather_into(&[2], out.unwrap(), &GatherOptions::new()),
        "overlaps the table",
    );
}

#[test]
fn views_stay_inside_their_table() {
    let table = counting_table(4, 3);
    assert_refused(table.slice_rows(2..5), "2..5 is not a range of axis 0");
    assert_refused(
        table.slice_rows(0..2).unwrap().view(4, layout(&[6], DType::U32)),
        "there are 24 in all",
    );
    assert_refused(HostTensor::from_vec(vec![0u8; 5], &[2, 3]), "5 values do not have the shape");
    assert_eq!(table.slice_columns(1..2).unwrap().slice_rows(4..4).unwrap().shape(), [0, 1]);
}

#[test]
fn device_names() {
    let names = ["cpu", "cuda", "cuda:3"].map(|name| name.parse::<Device>().unwrap());
    assert_eq!(names, [Device::CPU, Device::cuda(0), Device::cuda(3)]);
    assert_refused("tpu:0".parse::<Device>(), "cuda[:N]");
    assert_refused("cuda:-1".parse::<Device>(), "needs a number");
    assert_refused(UnifiedTensor::new(counting_table(1, 1), Device::cuda(99)), "is unavailable");
}

#[test]
fn a_forked_child_gathers_on_the_cpu_and_never_calls_the_driver() {
    isolated(&[], || {
        let table = UnifiedTensor::from(
            table_at(0, 100, 1024, 0).host().unwrap().copy(Numa::default()).unwrap(),
        );
        let large = Case::of((0..3000).map(|i| i % 100));
        Path::among(&gpus()).iter().for_each(|path| Case::of([1, 2]).check(&table, path));
        let cpu = Path::among(&[])[0];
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
        Path::among(&gpus()).iter().for_each(|path| Case::of([99, 0]).check(&table, path));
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
