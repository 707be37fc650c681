//! `libhostgather`: converts arguments, calls the crate and converts errors.
//!
//! `hostgather.h` is generated from the public items, comments included. Every export is unsafe on
//! the terms at the top of that header: each pointer is null or what its type and comment say.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod array;
mod batch;
mod codes;
mod collection;
mod device;
mod dlpack;
mod dynamic;
mod dynamic_optimizer;
mod graph;
mod id_map;
mod import;
mod loader;
mod logging;
mod lookup;
mod named_arrays;
mod open;
mod optimizer;
mod options;
mod plans;
mod pooling;
mod rows;
mod sampler;
mod seeds;
mod status;
mod store;
mod table;
mod view;

use std::ffi::c_char;

/// The ABI version of this header. It rises when something is added; nothing is ever taken away.
pub const HG_ABI_VERSION: u32 = 3;

/// The ABI version of the library, which serves programs whose HG_ABI_VERSION is at most this.
#[unsafe(no_mangle)]
pub extern "C" fn hg_abi_version() -> u32 {
    HG_ABI_VERSION
}

/// The release, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn hg_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
