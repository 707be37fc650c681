//! Work on several streams has the effect of the calls in the order that they were made.
//!
//! The simulator aborts on any two conflicting accesses that nothing orders, so these tests mostly
//! need only to leave such work queued together.

mod collections;
mod graphs;
mod pins;
mod programs;
mod reuse;
mod state;

use hostgather::Device;

const GPU: Device = Device::cuda(0);
