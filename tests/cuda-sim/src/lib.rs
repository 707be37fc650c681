//! A stand-in for the CUDA driver that interprets PTX on the CPU. See `docs/testing.md`.
//!
//! Where the real driver's behaviour is uncertain, this one makes the harsher choice.

mod codes;
mod control;
mod cost;
mod driver;
mod footprint;
mod hide;
mod ptx;
mod settings;

use std::fmt::Arguments;

/// Writes straight to the descriptor, so that a test harness's capture cannot swallow the line.
fn report(message: Arguments) {
    let line = format!("cuda-sim: {message}\n");
    // SAFETY: `line` is valid for its length.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// Ends the process over a mistake that a real driver would let pass in silence.
fn misuse(message: Arguments) -> ! {
    report(message);
    std::process::abort()
}
