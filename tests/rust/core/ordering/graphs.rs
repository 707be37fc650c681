//! A graph waits for nothing outside itself, so a capture must find the table at rest.

use hostgather::{
    ArrayMut, Device, Error, GatherOptions, Result, Stream, UnifiedTensor, WriteOptions,
};

use super::GPU;
use crate::support::driver::{Graph, make_current};
use crate::support::sim::{set, simulated};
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

/// Gathers `value` from another table into row 3 of `table`.
fn gather_over(table: &UnifiedTensor, value: u32) -> Result<()> {
    let row = table.host()?.slice_rows(3..4)?;
    // SAFETY: the row is writable, outlives the call, and has no other user meanwhile.
    let out =
        unsafe { ArrayMut::from_raw_parts(Device::CPU, row.as_ptr(), row.shape(), row.dtype()) }?;
    UnifiedTensor::from(counting_table(99, 1)).gather_into(&[value], out, &GatherOptions::new())
}

#[test]
fn a_write_that_a_cache_cannot_follow_is_an_error_only_if_a_graph_reads_that_cache() {
    type Write = fn(&UnifiedTensor, u32) -> Result<()>;
    simulated("", || {
        make_current(GPU);
        for write in [(|table, value| table.write(&[3], &[value])) as Write, gather_over] {
            let table = UnifiedTensor::new(counting_table(5, 1), GPU).unwrap();
            table.cache(GPU, 1000, None).unwrap();
            let write_with_no_kernels = |value| {
                set("fail=cuLaunchKernel:0:2");
                let outcome = write(&table, value);
                set("fail=none");
                assert_eq!(table.gather(&[3]).unwrap().to_vec::<u32>().unwrap(), [value]);
                outcome
            };
            let (ids, mut out) = (on(GPU, &[3]), on(GPU, &[0u32]));
            write_with_no_kernels(10).unwrap();
            assert_eq!(table.gather(&ids).unwrap().to_vec::<u32>().unwrap(), [10]);

            let stream = Stream::new(GPU).unwrap();
            let options = GatherOptions::new().stream(&stream);
            let graph =
                Graph::capture(&stream, || table.gather_into(&ids, &mut out, &options).unwrap());
            let replay = || {
                // SAFETY: the table, the ids and the output outlive the wait that follows.
                unsafe { graph.launch(&stream) };
                stream.synchronize().unwrap();
                out.to_vec::<u32>().unwrap()[0]
            };
            // A refresh mends the cache, and so does a later write to any row.
            let mends: [&dyn Fn() -> Result<()>; 2] =
                [&|| table.refresh(), &|| table.write(&[0], &[0u32])];
            for (value, mend) in (20..).zip(mends) {
                let outcome = write_with_no_kernels(value);
                assert!(matches!(outcome, Err(Error::Driver { code: 2, .. })), "{outcome:?}");
                mend().unwrap();
                assert_eq!(replay(), value);
            }
            table.close().unwrap();
        }
    });
}
