//! Who owns the bytes, and who may touch them when.
#![allow(unsafe_code)]

pub(crate) mod access;
mod buffer;
mod checksum;
pub(crate) mod fallible;
mod free_list;
mod numa;
mod pages;
mod pool;
mod shared;

pub use buffer::Backing;
pub(crate) use buffer::{Buffer, Growing, Watch};
pub(crate) use checksum::{CHECK_STEP_BYTES, RecordedSum, SumParts};
pub(crate) use free_list::{FreeList, size_class};
pub use numa::Numa;
pub(crate) use pages::{HUGE_PAGE, page_size};
pub(crate) use pool::{Pooled, PooledPart};
pub(crate) use shared::Supply;
