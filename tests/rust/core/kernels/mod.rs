//! The kernels as the library launches them: what they execute, and how far they reach.

mod aligned;
mod instructions;
mod offsets;

use hostgather::{Device, GatherOptions, Route};

const GPU: Device = Device::cuda(0);

fn planned(plan: &str) -> GatherOptions {
    GatherOptions::new().route(Route::Direct).plan(plan.parse().unwrap())
}
