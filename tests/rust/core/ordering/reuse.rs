//! What queued work uses is neither freed nor handed to another stream.

use hostgather::{Array, DType, GatherOptions, HostTensor, Stream, UnifiedTensor};

use super::GPU;
use crate::support::sim::simulated;
use crate::support::{bad_id, counting_table, on};

/// The simulator completes an event, and runs only the work before it, when it has been asked about
/// it 64 times. So with this many calls the pool gets back any block whose fence came too early.
const CALLS: u32 = 80;

/// Makes each call on a table and a stream of its own, and then reads the results, last first.
fn each_on_its_own(call: impl Fn(&UnifiedTensor, &Stream, u32) -> Array) {
    let make = |number| {
        let table = UnifiedTensor::new(counting_table(CALLS, 1), GPU).unwrap();
        let stream = Stream::new(GPU).unwrap();
        (call(&table, &stream, number), number, table)
    };
    let calls: Vec<_> = (0..CALLS).map(make).collect();
    for (rows, number, _) in calls.iter().rev() {
        assert_eq!(rows.to_vec::<u32>().unwrap(), [*number; 2]);
    }
}

#[test]
fn a_grouping_lasts_until_its_gather_has_run() {
    simulated("", || {
        let ids: Vec<_> = (0..CALLS).map(|number| on(GPU, &[number; 2])).collect();
        Stream::default_of(GPU).synchronize().unwrap();
        each_on_its_own(|table, stream, number| {
            let options = GatherOptions::new().stream(stream).plan("order=on".parse().unwrap());
            table.gather_with(&ids[number as usize], &options).unwrap()
        });
    });
}

#[test]
fn the_cpus_rows_land_after_the_work_that_last_used_their_memory() {
    // The pool of so small a device soon hands out blocks that another stream still uses.
    simulated("device_bytes=1048576", || {
        let gather = |number: u8| {
            let table = HostTensor::from_vec(vec![f32::from(number); 1000], &[1, 1000]).unwrap();
            let (table, stream) = (UnifiedTensor::from(table), Stream::new(GPU).unwrap());
            let options = GatherOptions::new().device(GPU).stream(&stream).dtype(DType::F64);
            let rows = table.gather_with(&[0; 2], &options.plan("cpu_share=1".parse().unwrap()));
            (rows.unwrap(), number, table, stream)
        };
        let calls: Vec<_> = (0..8).map(gather).collect();
        for (rows, number, ..) in calls.iter().rev() {
            assert_eq!(rows.to_vec::<f64>().unwrap(), [f64::from(*number); 2000]);
        }
    });
}

#[test]
fn a_cache_lasts_until_its_gathers_have_run() {
    simulated("", || {
        let table = UnifiedTensor::new(counting_table(9, 1), GPU).unwrap();
        table.cache(GPU, 1000, None).unwrap();
        let rows = table.gather(&on(GPU, &[7])).unwrap();
        table.cache(GPU, 0, None).unwrap();
        assert_eq!(rows.to_vec::<u32>().unwrap(), [7]);
    });
}

#[test]
fn a_record_of_bad_ids_stays_with_a_stream_whose_kernel_has_yet_to_run() {
    simulated("", || {
        let table = UnifiedTensor::new(counting_table(9, 1), GPU).unwrap();
        let (bad, good) = (on(GPU, &[50]), on(GPU, &[5]));
        let [guilty, innocent] = [(); 2].map(|()| Stream::new(GPU).unwrap());
        let gather = |ids, stream| table.gather_with(ids, &GatherOptions::new().stream(stream));
        let _queued = [gather(&bad, &guilty).unwrap(), gather(&good, &innocent).unwrap()];
        guilty.synchronize().unwrap();
        gather(&good, &innocent).unwrap();
        assert_eq!(bad_id(gather(&good, &guilty)), (50, 0, 9));
    });
}
