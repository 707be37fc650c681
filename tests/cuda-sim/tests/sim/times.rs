//! Event times follow the cost model.

use crate::harness::*;
use crate::streams::note;

fn timed(stream: Handle) -> Handle {
    let event = get(|event| cuEventCreate(event, 0));
    ok(cuEventRecord(event, stream));
    event
}

fn microseconds(start: Handle, end: Handle) -> f32 {
    ok(cuEventSynchronize(start));
    ok(cuEventSynchronize(end));
    (get(|milliseconds| cuEventElapsedTime(milliseconds, start, end)) * 1e3).round()
}

#[test]
fn only_complete_events_that_keep_time_have_times() {
    simulate("callback_ns=7000", || {
        let (stream, never) = (side_stream(), get(|event| cuEventCreate(event, 0)));
        let start = timed(stream);
        ok(note(stream, 1));
        let end = timed(stream);
        let answers = [(start, end), (never, start), (start, recorded(0))];
        assert_eq!(answers.map(|(a, b)| cuEventElapsedTime(&mut 0.0, a, b)), [600, 400, 400]);
        assert_eq!(microseconds(start, end), 7.0);
        assert_eq!(microseconds(end, timed(0)), 0.0, "the host takes no time");
    });
}

#[test]
fn streams_overlap_and_share_the_link() {
    simulate("link_gbps=10,fill_gbps=4,launch_ns=0", || {
        const BYTES: u64 = 1_000_000;
        let host = get(|host| cuMemHostAlloc(host, BYTES, 0));
        let all_done_after = |copies: usize| {
            let start = timed(0);
            let copy = |_| {
                let stream = side_stream();
                ok(cuMemcpyHtoDAsync_v2(alloc(BYTES), host, BYTES, stream));
                timed(stream)
            };
            let ends: Vec<_> = (0..copies).map(copy).collect();
            ends.into_iter().map(|end| microseconds(start, end)).fold(0.0, f32::max)
        };
        // Each wants two fifths of the link, so the third gets a fifth until the others end.
        assert_eq!([1, 2, 3].map(all_done_after), [250.0, 250.0, 375.0]);
    });
}
