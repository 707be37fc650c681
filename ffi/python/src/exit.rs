//! Ending with a failure a program that lost writes, or was never told of a bad id on a device.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::process;
use std::sync::OnceLock;

use pyo3::prelude::*;

/// The first such error, and the process that met it. A forked child has no part in it.
static FAILURE: OnceLock<(u32, String)> = OnceLock::new();

/// For a bad id that nobody has seen.
#[pyfunction]
pub fn fail_at_exit(error: String) {
    fail_with(format!(
        "IndexError: {error}\nA device met this in a call on a hostgather table, and gave zeros or \
         changed no row. Pass check=True to find the call."
    ));
}

pub fn fail_with(message: String) {
    _ = FAILURE.set((process::id(), message));
}

/// Python ignores what its own exit handlers raise. This runs after the interpreter has finished,
/// so every handler has run and every file is flushed.
extern "C" fn after_interpreter() {
    hostgather::report_unsaved_writes();
    if let Some((_, message)) = FAILURE.get().filter(|(met_by, _)| *met_by == process::id()) {
        let _ = writeln!(io::stderr(), "{message}");
        process::exit(1);
    }
}

pub fn register() {
    // SAFETY: the GIL is held while a module is made, and the function calls nothing of Python's.
    unsafe { pyo3::ffi::Py_AtExit(Some(after_interpreter)) };
}
