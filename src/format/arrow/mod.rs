//! Everything that reads as Arrow arrays: IPC files, Parquet, and the C interfaces.

mod columns;
mod ffi;
mod ipc;
mod ipc_buffers;
mod lists;
#[cfg(feature = "parquet")]
mod parquet;
mod rows;

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;

#[cfg(feature = "parquet")]
pub(super) use self::parquet::Parquet;
pub(crate) use ffi::Chunks;
pub(super) use ipc::Ipc;

use crate::{Error, Result};

/// A schema, a footer or a message's header may be this long.
const MOST_METADATA_BYTES: usize = 256 << 20;

/// Runs a call into the Arrow crates, which answer some damage with a panic.
fn guarded<T, E: ToString>(path: &Path, call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(outcome) => outcome.map_err(|error| Error::format(path, error)),
        Err(_) => Err(Error::format(path, "the data is damaged")),
    }
}
