//! Ending with a failure a program that was never told of a bad id on a device.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::process;
use std::sync::OnceLock;

use pyo3::prelude::*;

/// The first such error, and the process that met it. A forked child has no part in it.
static UNSEEN: OnceLock<(u32, String)> = OnceLock::new();

#[pyfunction]
pub fn fail_at_exit(error: String) {
    _ = UNSEEN.set((process::id(), error));
}

/// Python ignores what its own exit handlers raise. This runs after the interpreter has finished,
/// so every handler has run and every file is flushed.
extern "C" fn after_interpreter() {
    if let Some((_, error)) = UNSEEN.get().filter(|(met_by, _)| *met_by == process::id()) {
        let _ = writeln!(
            io::stderr(),
            "IndexError: {error}\nA device met this in a call on a hostgather table, and gave zeros or \
             changed no row. Pass check=True to find the call."
        );
        process::exit(1);
    }
}

pub fn register() {
    // SAFETY: the GIL is held while a module is made, and the function calls nothing of Python's.
    unsafe { pyo3::ffi::Py_AtExit(Some(after_interpreter)) };
}
