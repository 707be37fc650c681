//! Devices, and the code that moves rows on each.
//!
//! A back end offers a driver's plain operations through the traits of `interface`. `runtime` builds
//! the parts that all devices need on top of them, and `cpu` has the host's own loops.
#![allow(unsafe_code)]

mod array;
mod array_ref;
pub(crate) mod bags;
pub(crate) mod cpu;
pub(crate) mod cpu_form;
mod cuda;
mod device;
mod event;
mod first_user;
pub(crate) mod interface;
mod on_host;
#[cfg(feature = "opencl")]
mod opencl;
mod operation;
mod plan;
mod plugin;
pub(crate) mod registry;
mod route;
pub(crate) mod rule;
pub(crate) mod runtime;
mod stream;
pub(crate) mod work;

pub use array::Array;
pub use array_ref::{ArrayMut, ArrayRef};
pub(crate) use array_ref::{DevicePlace, Place, View};
pub use cuda::pinned_private_bytes;
pub use device::{Device, DeviceInfo};
pub use event::Event;
pub use interface::Pinning;
pub(crate) use on_host::OnHost;
pub use operation::Operation;
pub use plan::Plan;
pub use plugin::extension::{self, Backend};
pub use plugin::{load_backend, register_backend};
pub use registry::devices;
pub use route::Route;
pub use stream::Stream;
