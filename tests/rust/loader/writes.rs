//! A batch has its tables' rows as they are when it is handed over.

use std::sync::Arc;
use std::time::Duration;

use hostgather::*;

use crate::support::sim::{counter, simulated};
use crate::support::{gpus, on};

const LONG_ENOUGH: Duration = Duration::from_secs(60);

fn zeros() -> Arc<UnifiedTensor> {
    Arc::new(HostTensor::zeros(&[4], DType::I64).unwrap().into())
}

/// Adds 1 to row 0 of `read` through each of 20 batches, by writing to `written` from `writer`.
fn count_up(read: &Arc<UnifiedTensor>, written: &UnifiedTensor, device: Device, writer: Device) {
    let options = LoaderOptions::new(1).device(device).prefetch(3).threads(2);
    let mut batches =
        Loader::new([("x", read.clone())], &[0; 20], &options).unwrap().epoch(0).unwrap();
    for step in 0..20i64 {
        assert_eq!(batches.next().unwrap().unwrap()["x"].to_vec::<i64>().unwrap(), [step]);
        assert!(batches.wait(LONG_ENOUGH));
        written.write(&on(writer, &[0]), &on(writer, &[step + 1])).unwrap();
    }
}

#[test]
fn no_update_is_lost_whoever_writes_the_bytes() {
    let devices = Vec::from_iter(gpus().into_iter().take(1).chain([Device::CPU]));
    for (&device, &writer) in devices.iter().flat_map(|a| devices.iter().map(move |b| (a, b))) {
        let table = zeros();
        count_up(&table, &table, device, writer);
        let table = zeros();
        count_up(&table, &table.host().unwrap().slice_rows(0..2).unwrap().into(), device, writer);
    }
}

#[test]
fn a_table_that_is_written_at_every_step_is_not_gathered_twice_for_long() {
    simulated("", || {
        let table = zeros();
        count_up(&table, &table, Device::cuda(0), Device::CPU);
        assert!(counter("cuLaunchKernel") <= 20 + 4, "{}", counter("cuLaunchKernel"));
    });
}
