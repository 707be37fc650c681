//! Tests of the library through its public interface.
//!
//! They use whichever GPUs are present: the simulator's under `tests/cuda-sim/run`, real ones under
//! `tests/gpu/check`. Without any, the tests that need one say that they were skipped, or fail if
//! `HOSTGATHER_REQUIRE_GPU` is set.

mod command;
mod conformance;
mod cuda;
mod dynamic;
mod kernels;
mod memory;
mod ordering;
#[path = "../support/mod.rs"]
mod support;
