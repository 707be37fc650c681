//! Work runs late, and only when something depends on it.

use std::sync::Mutex;

use crate::harness::*;

static RAN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Queues work that [`ran`] will show.
pub fn note(stream: Handle, number: usize) -> u32 {
    extern "C" fn push(number: usize) {
        RAN.lock().unwrap().push(number);
    }
    cuLaunchHostFunc(stream, push, number)
}

/// What has run since the last call.
pub fn ran() -> Vec<usize> {
    std::mem::take(&mut RAN.lock().unwrap())
}

#[test]
fn a_wait_runs_only_what_it_depends_on() {
    simulate("", || {
        let [producer, bystander] = [side_stream(), side_stream()];
        ok(note(producer, 1));
        let event = recorded(producer);
        ok(note(producer, 2));
        ok(note(bystander, 3));
        enter(1);
        let consumer = side_stream();
        ok(cuStreamWaitEvent(consumer, event, 0));
        ok(note(consumer, 4));
        ok(cuCtxPopCurrent_v2(&mut 0));
        ok(cuEventRecord(event, bystander));
        assert_eq!((ran(), counter("pending")), (vec![], 4));
        ok(cuStreamSynchronize(consumer));
        assert_eq!(ran(), [1, 4]);
        ok(cuEventSynchronize(event));
        assert_eq!(ran(), [3]);
        ok(cuStreamDestroy_v2(producer));
        assert_eq!((ran(), cuStreamQuery(producer)), (vec![], 400));
        ok(cuCtxSynchronize());
        assert_eq!((ran(), counter("syncs")), (vec![2], 3));
    });
}

#[test]
fn a_contexts_event_follows_all_its_streams_so_far() {
    simulate("", || {
        let (context, event) = (get(|context| cuCtxGetCurrent(context)), recorded(0));
        let [kept, destroyed] = [side_stream(), side_stream()];
        ok(note(kept, 1));
        ok(note(destroyed, 1));
        ok(cuStreamDestroy_v2(destroyed));
        enter(1);
        ok(note(0, 2));
        assert_eq!(cuCtxRecordEvent(context, recorded(0)), 400);
        ok(cuCtxRecordEvent(context, event));
        ok(cuCtxPopCurrent_v2(&mut 0));
        ok(note(kept, 3));
        assert_eq!((ran(), counter("blocking_calls")), (vec![], 0));
        ok(cuEventSynchronize(event));
        assert_eq!((ran(), counter("blocking_calls")), (vec![1, 1], 1));
    });
}

#[test]
fn the_legacy_stream_orders_against_blocking_streams_only() {
    simulate("", || {
        let blocking = get(|stream| cuStreamCreate(stream, 0));
        for (number, stream) in [side_stream(), blocking, 0, 2].into_iter().enumerate() {
            ok(note(stream, number));
        }
        std::thread::spawn(|| {
            enter(0);
            ok(cuStreamQuery(2));
        })
        .join()
        .unwrap();
        ok(cuStreamSynchronize(2));
        assert_eq!(ran(), [1, 2, 3]);
    });
}

#[test]
fn polling_ends_at_the_64th_query() {
    simulate("", || {
        let stream = side_stream();
        ok(cuEventQuery(get(|event| cuEventCreate(event, 0))));
        for by_event in [true, false] {
            ok(note(stream, 1));
            let event = recorded(stream);
            let query = || {
                if by_event { cuEventQuery(event) } else { cuStreamQuery(stream) }
            };
            assert!((1..64).all(|_| query() == 600) && ran().is_empty());
            assert_eq!((query(), ran()), (0, vec![1]));
        }
    });
}

#[test]
fn a_pinned_source_is_read_late_and_a_pageable_one_at_once() {
    simulate("", || {
        let (host, device) = (pages(4096), alloc(2));
        pin(host, 1);
        poke(host, &[1, 1]);
        ok(cuMemcpyHtoDAsync_v2(device, host, 1, 0));
        ok(cuMemcpyHtoDAsync_v2(device + 1, host + 1, 1, 0));
        poke(host, &[2, 2]);
        assert_eq!(download::<u8>(device, 2), [2, 1]);
    });
}

#[test]
fn an_eager_callback_runs_at_once_after_only_what_it_depends_on() {
    simulate("", || {
        let [stream, bystander] = [side_stream(), side_stream()];
        ok(note(stream, 1));
        ok(note(bystander, 2));
        set("eager_callbacks=1");
        ok(note(stream, 3));
        assert_eq!((ran(), counter("pending"), counter("syncs")), (vec![1, 3], 1, 0));
    });
}

#[test]
fn calling_the_driver_from_a_callback_aborts() {
    extern "C" fn reenter(_: usize) {
        cuCtxSynchronize();
    }
    aborts("a host callback called the driver", || {
        ok(cuLaunchHostFunc(0, reenter, 0));
        cuCtxSynchronize();
    });
}
