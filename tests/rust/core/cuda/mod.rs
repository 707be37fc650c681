//! What the CUDA back end does to the driver, and what it does when the driver says no.

mod call_cost;
mod capture;
mod failures;
mod link_bytes;
mod pins;
mod soak;
mod split;
mod streams;
mod traffic;
mod training;

use hostgather::{Device, MappingInfo, UnifiedTensor};

use crate::support::{bytes_of, on, rows_of};

const GPU: Device = Device::cuda(0);
const OTHER_GPU: Device = Device::cuda(1);

/// Gathers the first, a middle and the last row on `device`, by whichever route it has.
#[track_caller]
fn assert_gathers(table: &UnifiedTensor, device: Device) {
    let ids = [table.len() - 1, 0, table.len() / 3];
    assert!(
        bytes_of(&table.gather(&on(device, &ids)).unwrap()) == rows_of(table.host().unwrap(), &ids)
    );
}

fn mapping(table: &UnifiedTensor) -> MappingInfo {
    table.info().mappings.remove(0)
}

#[track_caller]
fn assert_staged(table: &UnifiedTensor, because: &str) {
    assert_gathers(table, table.device());
    let MappingInfo { route, fallback_reason, .. } = mapping(table);
    assert_eq!(route, hostgather::Route::Staged);
    assert!(fallback_reason.as_ref().unwrap().contains(because), "{fallback_reason:?}");
}
