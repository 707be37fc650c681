//! What a call costs the driver, and the state that it leaves.

use hostgather::{Array, DType, GatherOptions, Route, Stream, UnifiedTensor};

use super::{GPU, OTHER_GPU, assert_gathers};
use crate::support::process::isolated;
use crate::support::sim::{counter, set, simulated};
use crate::support::{
    assert_refused, byte_table, bytes_of, counting_table, driver, gpus, on, watch_warnings,
};

#[test]
fn host_work_makes_no_driver_call() {
    simulated("", || {
        let table = UnifiedTensor::new(counting_table(4, 2), "cpu".parse().unwrap()).unwrap();
        table.write(&[0], &table.gather(&[3]).unwrap()).unwrap();
        assert!("cuda:1".parse::<hostgather::Device>().is_ok() && table.info().mappings.is_empty());
        table.close().unwrap();
        assert_eq!(counter("calls"), 0);
    });
}

#[test]
fn in_steady_state_the_direct_route_neither_waits_nor_allocates() {
    simulated("", || {
        let (table, stream) =
            (UnifiedTensor::new(byte_table(100, 400), GPU).unwrap(), Stream::new(GPU).unwrap());
        let options = GatherOptions::new().device(GPU).stream(&stream);
        let (host_ids, device_ids) = ([1, 50, 99], on(GPU, &[1, 50, 99]));
        let costs = || ["syncs", "allocations", "cuEventCreate", "cuModuleLoadDataEx"].map(counter);
        let batch = || {
            for _ in 0..10 {
                table.gather_with(&device_ids, &options).unwrap();
                table.gather_with(&host_ids, &options).unwrap();
            }
        };
        for _ in 0..3 {
            batch();
            table.synchronize().unwrap();
        }
        let before = costs();
        batch();
        assert_eq!(costs(), before);
        assert!(counter("pending") >= 20, "the work is still queued");
        assert_eq!(counter("cuDevicePrimaryCtxRetain"), 1, "the other GPU is left alone");
    });
}

#[test]
fn the_callers_context_stays_current() {
    isolated(&[], || {
        let gpus = gpus();
        let Some(&last) = gpus.last() else { return };
        let table = UnifiedTensor::new(byte_table(10, 10), last).unwrap();
        assert_eq!(driver::current_context(), 0);
        let context = driver::make_current(gpus[0]);
        assert_gathers(&table, last);
        drop(table);
        assert_eq!(driver::current_context(), context);
    });
}

#[test]
fn the_grid_keeps_to_the_budget() {
    simulated("", || {
        let (table, ids) = (UnifiedTensor::from(byte_table(10, 512)), on(GPU, &[3; 2000]));
        let blocks = |options: GatherOptions| {
            table.gather_with(&ids, &options).unwrap();
            counter("last_grid_blocks")
        };
        assert_eq!(blocks(GatherOptions::new().max_sms(3)), 3);
        assert_eq!(blocks(GatherOptions::new().max_sms(2).plan("sms=5".parse().unwrap())), 2);
        assert_eq!(blocks(GatherOptions::new().max_sms(1000)), 8);
    });
}

#[test]
fn staging_runs_ahead_of_its_copies_in_bounded_memory() {
    simulated("", || {
        let table = UnifiedTensor::from(byte_table(4, 1 << 20));
        let staged = GatherOptions::new().device(GPU).route(Route::Staged);
        let _first = table.gather_with(&[1; 16], &staged).unwrap();
        assert_eq!(
            (counter("pending"), counter("syncs")),
            (4, 0),
            "four chunks were gathered before any was copied"
        );
        let _second = table.gather_with(&[2; 80], &staged).unwrap();
        assert_eq!((counter("host_alloc_bytes"), counter("registrations")), (32 << 20, 0));
    });
}

#[test]
fn device_memory_depends_on_the_batch_alone_and_a_shortage_is_an_error() {
    simulated("device_bytes=1048576", || {
        let table = UnifiedTensor::new(byte_table(4000, 1000), GPU).unwrap();
        assert_eq!(counter("device_bytes"), 0);
        assert_refused(table.gather(&on(GPU, &[0; 2000])), "cuda:0 is out of memory");
        // Idle blocks are given up to make room.
        drop(Array::empty(&[60_000], DType::U8, GPU).unwrap());
        let _nearly_all = Array::empty(&[960 << 10], DType::U8, GPU).unwrap();
        Array::empty(&[20_000], DType::U8, GPU).unwrap();
        assert_gathers(&table, OTHER_GPU);
    });
}

#[test]
fn an_array_lent_to_a_stream_is_not_reused_under_it() {
    for gpu in gpus().into_iter().take(1) {
        let table = UnifiedTensor::new(counting_table(200, 1), gpu).unwrap();
        let own = Stream::new(gpu).unwrap();
        // SAFETY: `own` outlives every use.
        let foreign = unsafe { Stream::from_raw(gpu, own.handle()) };
        driver::make_current(gpu);
        for consumer in [&own, &foreign] {
            let copies = Array::empty(&[100], DType::U32, gpu).unwrap();
            copies.use_on(consumer).unwrap();
            for id in 0..100 {
                let rows = table.gather(&on(gpu, &[id])).unwrap();
                rows.use_on(consumer).unwrap();
                let arguments =
                    [copies.as_ptr().addr() + 4 * id, rows.as_ptr().addr(), 4, consumer.handle()];
                // SAFETY: both arrays have been prepared for the stream.
                unsafe { driver::call("cuMemcpyDtoDAsync_v2", &arguments) };
            }
            consumer.synchronize().unwrap();
            assert_eq!(copies.to_vec::<u32>().unwrap(), (0..100).collect::<Vec<_>>());
        }
    }
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    for gpu in gpus().into_iter().take(1) {
        let table = UnifiedTensor::new(counting_table(4, 1), gpu).unwrap();
        // SAFETY: 2 names the calling thread's default stream.
        let options = GatherOptions::new().stream(&unsafe { Stream::from_raw(gpu, 2) });
        let gather = || table.gather_with(&on(gpu, &[3]), &options).unwrap();
        let results = [std::thread::scope(|scope| scope.spawn(gather).join().unwrap()), gather()];
        table.write(&[3], &[9u32]).unwrap();
        assert_eq!(results.map(|rows| bytes_of(&rows)), [[3, 0, 0, 0]; 2]);
    }
}

#[test]
fn dropping_logs_a_bad_id_that_nobody_saw() {
    isolated(&[], || {
        let Some(&gpu) = gpus().first() else { return };
        let warnings = watch_warnings();
        UnifiedTensor::from(byte_table(3, 3)).gather(&on(gpu, &[0, 8])).unwrap();
        let warnings = warnings.lock().unwrap();
        assert!(
            matches!(&warnings[..], [only] if only.contains("id 8 at position 1")),
            "{warnings:?}"
        );
    });
}

#[test]
fn dropping_after_the_driver_has_shut_down_is_quiet() {
    simulated("", || {
        let warnings = watch_warnings();
        let (table, stream) = (UnifiedTensor::from(byte_table(3, 3)), Stream::new(GPU).unwrap());
        let rows = table.gather(&on(GPU, &[0])).unwrap();
        set("shutdown=1");
        drop((rows, table, stream));
        assert_eq!(*warnings.lock().unwrap(), [""; 0]);
    });
}

#[test]
fn a_checked_write_has_finished_with_its_ids_and_with_every_cache() {
    simulated("", || {
        let (cached, ids) = (UnifiedTensor::from(counting_table(9, 1)), on(GPU, &[4]));
        cached.cache(GPU, 1000, None).unwrap();
        let options = hostgather::WriteOptions::new().check(true);
        cached.to(GPU).unwrap().write_with(&ids, &on(GPU, &[7u32]), &options).unwrap();
        assert_eq!(counter("pending"), 0);
    });
}

#[test]
fn refreshing_one_view_waits_for_writes_to_the_rest_of_a_wider_cache() {
    for gpu in gpus().into_iter().take(1) {
        let host = counting_table(10, 1);
        let [whole, low, high] =
            [0..10, 0..5, 5..10].map(|rows| UnifiedTensor::from(host.slice_rows(rows).unwrap()));
        whole.cache(gpu, 1000, None).unwrap();
        high.write(&on(gpu, &[0]), &on(gpu, &[77u32])).unwrap();
        low.refresh().unwrap();
        assert_eq!(whole.gather(&on(gpu, &[5])).unwrap().to_vec::<u32>().unwrap(), [77]);
    }
}

#[test]
fn strided_rows_on_a_device_are_written_by_either_route() {
    for (gpu, route) in gpus().into_iter().flat_map(|gpu| [(gpu, Route::Direct), (gpu, Route::Cpu)])
    {
        let (table, values) =
            (UnifiedTensor::from(counting_table(3, 1)), on(gpu, &[10u32, 11, 12, 13]));
        let column = crate::support::layout(&[2, 1], DType::U32).with_row_stride(8).unwrap();
        let column = hostgather::ArrayRef::from(&values).view(4, &column).unwrap();
        table.write_with(&[2, 0], column, &hostgather::WriteOptions::new().route(route)).unwrap();
        assert_eq!(table.host().unwrap().to_vec::<u32>().unwrap(), [13, 1, 11]);
    }
}

#[test]
fn synchronize_waits_for_a_staged_gathers_copies() {
    simulated("", || {
        let table = UnifiedTensor::from(byte_table(4, 100));
        let _rows = table
            .gather_with(&[1], &GatherOptions::new().device(GPU).route(Route::Staged))
            .unwrap();
        table.synchronize().unwrap();
        assert_eq!(counter("pending"), 0);
    });
}

#[test]
fn foreign_ids_on_another_device_are_read_after_the_calls_stream() {
    simulated("", || {
        let table = UnifiedTensor::from(counting_table(9, 1));
        let (producer, consumer) = (Stream::new(OTHER_GPU).unwrap(), Stream::new(GPU).unwrap());
        let made = table
            .gather_with(&[7], &GatherOptions::new().device(OTHER_GPU).stream(&producer))
            .unwrap();
        let mut event = 0usize;
        // SAFETY: the arguments are those of cuda.h, and `made` outlives the gather, whose stream
        // has been made to wait for it.
        let ids = unsafe {
            driver::make_current(OTHER_GPU);
            driver::call("cuEventCreate", &[(&raw mut event).expose_provenance(), 2]);
            driver::call("cuEventRecord", &[event, producer.handle()]);
            driver::make_current(GPU);
            driver::call("cuStreamWaitEvent", &[consumer.handle(), event, 0]);
            hostgather::ArrayRef::from_raw_parts(OTHER_GPU, made.as_ptr(), &[1], DType::U32)
                .unwrap()
        };
        let rows = table.gather_with(ids, &GatherOptions::new().device(GPU).stream(&consumer));
        assert_eq!(rows.unwrap().to_vec::<u32>().unwrap(), [7]);
    });
}
