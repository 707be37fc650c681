//! What a call in steady state asks of the driver: few calls, and no wait.

use hostgather::{
    Algorithm, Array, ArrayMut, ArrayRef, Bags, Collection, CollectionTable, DType, GatherOptions,
    HostTensor, Hyperparameters, Optimizer, Stream, UnifiedTensor, WriteOptions,
};

use super::GPU;
use crate::support::sim::{calls_during, counter, simulated};
use crate::support::{byte_table, counting_table, driver, on};

/// A stream of another runtime, which the library cannot keep alive.
fn foreign(stream: &Stream) -> Stream {
    // SAFETY: each test keeps `stream` for as long as it uses the result.
    unsafe { Stream::from_raw(GPU, stream.handle()) }
}

#[test]
fn a_gather_makes_four_driver_calls_and_one_more_to_name_its_stream() {
    simulated("check_leaks=0", || {
        driver::make_current(GPU);
        let (side, writer) = (Stream::new(GPU).unwrap(), Stream::new(GPU).unwrap());
        let (own_ids, own_out) = (on(GPU, &[1i64, 5]), on(GPU, &[0u32; 8]));
        let (plain, busy) = [0; 2].map(|_| UnifiedTensor::from(counting_table(10, 4))).into();
        busy.cache(GPU, 100, None).unwrap();
        let writing = WriteOptions::new().stream(&writer);
        busy.write_with(&[9], &on(GPU, &[9u32; 4]), &writing).unwrap();

        for (stream, needed) in [(Stream::default_of(GPU), 4), (foreign(&side), 5)] {
            let options = GatherOptions::new().stream(&stream);
            for table in [&plain, &busy] {
                own_ids.use_on(&stream).unwrap();
                own_out.use_on(&stream).unwrap();
                let given = || {
                    // SAFETY: both arrays outlive the wait below, and are ready on the stream.
                    let (ids, out) = unsafe {
                        let ids = ArrayRef::from_raw_parts(GPU, own_ids.as_ptr(), &[2], DType::I64);
                        (ids, ArrayMut::from_raw_parts(GPU, own_out.as_ptr(), &[2, 4], DType::U32))
                    };
                    table.gather_into(ids.unwrap(), out.unwrap(), &options).unwrap();
                };
                let allocating = || drop(table.gather_with(&own_ids, &options).unwrap());
                for gather in [&given as &dyn Fn(), &allocating] {
                    (0..3).for_each(|_| gather());
                    let calls = calls_during(gather);
                    assert_eq!(calls.total(), needed, "{calls:?}");
                }
                stream.synchronize().unwrap();
            }
        }
    });
}

#[test]
fn a_gather_of_several_tables_is_one_launch_whatever_their_number() {
    simulated("check_leaks=0", || {
        driver::make_current(GPU);
        let tables: Vec<_> = (1..=30).map(|width| counting_table(10, width).into()).collect();
        let (tables, ids) = (tables.iter().collect::<Vec<_>>(), on(GPU, &[1i64, 5]));
        let [few, many] = [2, 30].map(|count| {
            let options = GatherOptions::new();
            let gather = || UnifiedTensor::gather_each(&tables[..count], &(&ids).into(), &options);
            (0..3).for_each(|_| drop(gather().unwrap()));
            let waits = counter("blocking_calls");
            let calls = calls_during(|| drop(gather().unwrap()));
            assert_eq!(counter("blocking_calls"), waits);
            ["cuLaunchKernel", "cuEventRecord"].map(|name| calls.by_name[name])
        });
        assert_eq!((few, many), ([1, 2], [1, 2]));
    });
}

#[test]
fn a_collections_driver_calls_do_not_grow_with_its_tables_and_none_waits() {
    simulated("check_leaks=0", || {
        driver::make_current(GPU);
        let [few, many] = [2, 40].map(|count: usize| {
            let zeros = |index| HostTensor::zeros(&[5, 1 + index], DType::F32).unwrap().into();
            let tables: Vec<UnifiedTensor> = (0..count).map(zeros).collect();
            let member =
                |(index, table): (usize, _)| CollectionTable::new(table, [index.to_string()]);
            let collection = Collection::new(tables.iter().enumerate().map(member)).unwrap();
            assert_eq!(collection.cache(GPU, 1 << 20).unwrap(), vec![5; count]);
            let adagrad =
                |table| Optimizer::new(table, Algorithm::Adagrad, Hyperparameters::new(1.));
            let optimizers: Vec<_> = tables.iter().map(|table| adagrad(table).unwrap()).collect();
            let optimizers: Vec<_> = optimizers.iter().map(Some).collect();
            let (ids, offsets) =
                (on(GPU, &vec![3; count]), on(GPU, &(0..count).collect::<Vec<_>>()));
            let bags = Bags::new(&ids).offsets(&offsets);
            let step = || {
                let rows = collection.gather_pooled(&bags, &GatherOptions::new()).unwrap();
                collection.step_pooled(&optimizers, &bags, &rows, &WriteOptions::new()).unwrap();
            };
            (0..3).for_each(|_| step());
            let waits = counter("blocking_calls");
            let calls = calls_during(step);
            assert_eq!(counter("blocking_calls"), waits);
            assert_eq!(tables[1].stats().unwrap().cache_hits, 4);
            (calls.by_name["cuLaunchKernel"], calls.total())
        });
        assert!(few.0 == 9 && many.0 == 9 && many.1 <= few.1 + 4, "{few:?} {many:?}");
    });
}

/// Lends each of many results to another runtime's stream, and returns the blocking calls made.
fn blocking_calls_while_lending(table: HostTensor, batches: usize) -> u64 {
    let (table, consumer) = (UnifiedTensor::new(table, GPU).unwrap(), Stream::new(GPU).unwrap());
    let ids = on(GPU, &[0]);
    let before = counter("blocking_calls");
    for _ in 0..batches {
        table.gather(&ids).unwrap().use_on(&foreign(&consumer)).unwrap();
    }
    assert!(counter("cuMemAlloc_v2") < 100, "blocks are reused");
    counter("blocking_calls") - before
}

#[test]
fn hundreds_of_lent_results_make_no_blocking_call() {
    simulated("check_leaks=0", || {
        assert_eq!(blocking_calls_while_lending(byte_table(2, 100), 500), 0);
        assert_eq!(counter("cuCtxRecordEvent"), 500 / 32);
    });
}

#[test]
fn a_driver_that_cannot_mark_all_streams_is_waited_for() {
    simulated("check_leaks=0,hide=cuCtxRecordEvent", || {
        assert_eq!(blocking_calls_while_lending(byte_table(2, 100), 100), 100 / 32);
    });
}

#[test]
fn wide_batches_and_blocks_above_the_pools_limit_make_no_blocking_call() {
    simulated("check_leaks=0", || {
        let consumer = Stream::new(GPU).unwrap();
        // The pool of a device of 16 GiB keeps 1 GiB.
        for (bytes, borrower) in [
            (300 << 20, foreign(&consumer)),
            (1500 << 20, consumer.clone()),
            (1500 << 20, foreign(&consumer)),
        ] {
            let batch =
                || Array::empty(&[bytes], DType::U8, GPU).unwrap().use_on(&borrower).unwrap();
            (0..5).for_each(|_| batch());
            let before = ["blocking_calls", "allocations"].map(counter);
            (0..200).for_each(|_| batch());
            assert_eq!(["blocking_calls", "allocations"].map(counter), before, "{bytes}");
        }
    });
}

#[test]
fn the_pool_keeps_a_large_block_only_while_its_size_is_in_use() {
    simulated("", || {
        let table = UnifiedTensor::new(byte_table(1, 1), GPU).unwrap();
        let is_kept_after = |bytes: usize| {
            drop(Array::empty(&[bytes], DType::U8, GPU).unwrap());
            counter("device_bytes") >= 1500 << 20
        };
        assert_eq!([1500 << 20; 2].map(is_kept_after), [false, true]);
        table.synchronize().unwrap();
        assert!(!is_kept_after(1) && is_kept_after(1500 << 20));
        assert_eq!([1; 100].map(is_kept_after).iter().position(|kept| !kept), Some(64));
    });
}

#[test]
fn only_private_memory_counts_as_what_a_fork_would_copy() {
    simulated("", || {
        let allocated = HostTensor::zeros(&[1 << 20], DType::U8).unwrap();
        let _shared = UnifiedTensor::new(allocated, GPU).unwrap();
        assert_eq!(hostgather::pinned_private_bytes(), 0);
        let borrowed = HostTensor::from_vec(vec![1u8; 1 << 20], &[1 << 20]).unwrap();
        let private = UnifiedTensor::new(borrowed, GPU).unwrap();
        assert_eq!(hostgather::pinned_private_bytes(), 1 << 20);
        drop(private);
        assert_eq!(hostgather::pinned_private_bytes(), 0);
    });
}
