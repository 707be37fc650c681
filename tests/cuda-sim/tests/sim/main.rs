//! Tests of the simulator, through its exported entry points.

mod capture;
mod contexts;
mod fences;
mod gather;
mod harness;
mod instructions;
mod kernels;
mod memory;
mod offsets;
mod races;
mod shipped;
mod streams;
mod times;
