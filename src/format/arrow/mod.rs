//! Everything that reads as Arrow arrays: IPC files, Parquet, and the C interfaces.

mod columnar;
mod columns;
mod export;
mod ffi;
mod ipc;
mod ipc_batch;
mod ipc_buffers;
mod kinds;
mod lists;
#[cfg(feature = "parquet")]
mod parquet;
mod partitioned;
mod rows;
mod values;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

#[cfg(feature = "parquet")]
pub(super) use self::parquet::open_parquet;
pub(crate) use ffi::InMemory;
pub(super) use ipc::{is_unmarked_stream, open_ipc};

use crate::{Error, Result};

/// A schema, a footer or a message's header may be this long.
const MOST_METADATA_BYTES: usize = 256 << 20;

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs a call into the Arrow crates, which answer some damage with a panic.
fn guarded<T, E: ToString>(path: &Path, call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    silence_guarded_panics();
    let outer = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_GUARDED.set(outer);
    match outcome {
        Ok(outcome) => outcome.map_err(|error| Error::format(path, error)),
        Err(_) => Err(Error::format(path, "the data is damaged")),
    }
}

/// A panic prints before it can be caught. All but those under [`guarded`] still reach the hook
/// that was there before.
fn silence_guarded_panics() {
    static HOOK: Once = Once::new();
    // A thread that is unwinding may not change the hook.
    if !std::thread::panicking() {
        HOOK.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !IS_GUARDED.get() {
                    report(panic);
                }
            }));
        });
    }
}
