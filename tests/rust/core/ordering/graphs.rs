//! A graph waits for nothing outside itself, so a capture must find the table at rest.

use hostgather::{GatherOptions, Stream, UnifiedTensor, WriteOptions};

use super::GPU;
use crate::support::driver::{Graph, make_current};
use crate::support::sim::simulated;
use crate::support::{counting_table, on};

/// Row 3, as a graph gathers it that is captured just after `write` and replayed at once.
fn replayed_after(write: impl FnOnce(&UnifiedTensor)) -> Vec<u32> {
    make_current(GPU);
    let table = UnifiedTensor::new(counting_table(5, 1), GPU).unwrap();
    let (ids, mut out, stream) = (on(GPU, &[3]), on(GPU, &[0u32]), Stream::new(GPU).unwrap());
    Stream::default_of(GPU).synchronize().unwrap();
    write(&table);
    let options = GatherOptions::new().stream(&stream);
    let graph = Graph::capture(&stream, || table.gather_into(&ids, &mut out, &options).unwrap());
    // SAFETY: the table, the ids and the output outlive the wait that follows.
    unsafe { graph.launch(&stream) };
    stream.synchronize().unwrap();
    table.close().unwrap();
    out.to_vec().unwrap()
}

#[test]
fn a_capture_waits_for_a_write_on_another_stream() {
    simulated("", || {
        let rows = replayed_after(|table| {
            let elsewhere = WriteOptions::new().stream(&Stream::new(GPU).unwrap());
            table.write_with(&on(GPU, &[3]), &on(GPU, &[77u32]), &elsewhere).unwrap();
        });
        assert_eq!(rows, [77]);
    });
}

#[test]
fn a_capture_waits_for_the_cache_to_follow_a_write() {
    simulated("", || {
        let rows = replayed_after(|table| {
            table.cache(GPU, 1000, None).unwrap();
            table.write(&[3], &[77u32]).unwrap();
        });
        assert_eq!(rows, [77]);
    });
}
