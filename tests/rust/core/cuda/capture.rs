//! CUDA graphs. A capture forbids much to every thread, so each test has a process to itself.

use hostgather::{
    Array, DType, Device, Error, GatherOptions, HostTensor, Route, Stream, UnifiedTensor,
};

use super::{assert_gathers, assert_staged};
use crate::support::driver::{Graph, make_current};
use crate::support::process::isolated;
use crate::support::sim::{counter, simulated};
use crate::support::{bad_id, byte_table, counting_table, gpus, on};

fn with_stream(body: impl FnOnce(Device, &Stream, GatherOptions)) {
    if let Some(&gpu) = gpus().first() {
        make_current(gpu);
        let stream = Stream::new(gpu).unwrap();
        body(gpu, &stream, GatherOptions::new().stream(&stream));
    }
}

#[test]
fn a_direct_gather_is_captured_and_replays_with_new_ids_and_rows() {
    isolated(&[], || {
        with_stream(|gpu, stream, options| {
            let table = UnifiedTensor::new(counting_table(10, 2), gpu).unwrap();
            table.cache(gpu, 100, None).unwrap();
            let numbers = UnifiedTensor::from(counting_table(99, 1));
            let (mut ids, mut out) = (on(gpu, &[0u32]), on(gpu, &[0u32; 2]));
            Stream::default_of(gpu).synchronize().unwrap();
            let graph =
                Graph::capture(stream, || table.gather_into(&ids, &mut out, &options).unwrap());
            let mut replay = |id: u32| {
                numbers.gather_into(&[id], &mut ids, &options).unwrap();
                // SAFETY: the table, the ids and the output outlive the wait that follows.
                unsafe { graph.launch(stream) };
                table.synchronize().map(|()| out.to_vec::<u32>().unwrap())
            };
            assert_eq!(replay(4).unwrap(), [4, 4]);
            assert_eq!(bad_id(replay(50)), (50, 0, 10));
            assert_eq!(bad_id(replay(51)), (51, 0, 10));
            table.write(&[7], &[1u32, 2]).unwrap();
            assert_eq!(replay(7).unwrap(), [1, 2]);
            let last_rows = UnifiedTensor::from(table.host().unwrap().slice_rows(7..10).unwrap());
            last_rows.write(&on(gpu, &[0]), &on(gpu, &[3u32, 4])).unwrap();
            assert_eq!(replay(7).unwrap(), [3, 4]);
            assert_eq!(table.stats().unwrap().cache_hits, 3);
            crate::support::assert_refused(table.cache(gpu, 0, None), "cache first");
            table.close().unwrap();
        })
    });
}

#[test]
fn everything_else_refuses_and_nothing_breaks_the_capture() {
    isolated(&[], || {
        with_stream(|gpu, stream, options| {
            let table = UnifiedTensor::new(counting_table(10, 1), gpu).unwrap();
            let unmapped = UnifiedTensor::from(counting_table(10, 1));
            let (ids, mut out) = (on(gpu, &[1]), Array::empty(&[1], DType::U32, gpu).unwrap());
            let doomed = UnifiedTensor::new(byte_table(10, 10), gpu).unwrap();
            let doomed_rows = doomed.gather(&ids).unwrap();
            doomed_rows.use_on(stream).unwrap();
            Graph::capture(stream, || {
                let writing = hostgather::WriteOptions::new().stream(stream);
                let outcomes = [
                    table.gather_with(&ids, &options).map(drop),
                    table.gather_into(&[1], &mut out, &options),
                    table.gather_into(&ids, &mut vec![0u32], &options),
                    table.gather_into(&ids, &mut out, &options.clone().check(true)),
                    table.gather_into(&ids, &mut out, &options.clone().route(Route::Staged)),
                    unmapped.gather_into(&ids, &mut out, &options),
                    table.write_with(&ids, &[5u32], &writing),
                    stream.synchronize(),
                ];
                for outcome in outcomes {
                    assert!(matches!(outcome, Err(Error::Capturing { .. })), "{outcome:?}");
                }
                drop((doomed_rows, doomed));
            });
            assert_gathers(&table, gpu);
        })
    });
}

#[test]
fn a_captured_table_keeps_its_address_until_it_is_closed() {
    simulated("check_leaks=0", || {
        with_stream(|gpu, stream, options| {
            let whole = counting_table(10, 1);
            // SAFETY: the first half of `whole`, a clone of which becomes the owner.
            let half =
                unsafe { HostTensor::from_raw_parts(whole.as_ptr(), 20, true, whole.clone()) }
                    .unwrap();
            let (ids, mut out) = (on(gpu, &[4]), on(gpu, &[0u8]));
            Stream::default_of(gpu).synchronize().unwrap();
            let mut captured = || {
                let table = UnifiedTensor::new(half.clone(), gpu).unwrap();
                (
                    Graph::capture(stream, || table.gather_into(&ids, &mut out, &options).unwrap()),
                    table,
                )
            };

            let (_, table) = captured();
            assert_staged(&UnifiedTensor::new(whole.clone(), gpu).unwrap(), "a graph has captured");
            table.close().unwrap();
            assert_eq!(counter("registrations"), 0);

            let (graph, table) = captured();
            drop((table, half, whole));
            // SAFETY: a captured table that is dropped stays, and the ids and the output are alive.
            unsafe { graph.launch(stream) };
            stream.synchronize().unwrap();
            assert_eq!(out.to_vec::<u8>().unwrap(), [1]);
        })
    });
}
