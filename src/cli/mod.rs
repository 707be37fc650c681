//! The `hostgather` command, in the library so that the Python package can install it too.

mod bench;
mod doctor;
#[cfg(feature = "csv")]
mod edges;
mod gather;
mod graph;
mod ids;
mod import;
mod info;
mod progress;
mod report;
mod source;
mod verify;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::Result;

/// Gather rows of a table in host memory, from GPUs and on the CPU.
#[derive(Parser)]
#[command(name = "hostgather", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    /// Load a back end from a shared library; may be repeated
    #[arg(long, global = true, value_name = "LIB")]
    backend: Vec<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Print or save some rows of a table
    Gather(gather::Arguments),
    /// Measure every route on this machine
    Bench(bench::Arguments),
    /// Show what this machine can do, and what would make it do more
    Doctor,
    /// Describe a file, a data set or a store
    Info(info::Arguments),
    /// Stream tables from any source into a store
    Import(import::Arguments),
    /// Check a store against its checksums
    Verify(verify::Arguments),
}

/// Runs the command line `arguments`, program name first, and returns the exit status.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let arguments = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    report::show_warnings();
    match dispatch(arguments) {
        Ok(()) => 0,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            1
        }
    }
}

fn dispatch(Arguments { command, json, backend }: Arguments) -> Result<()> {
    for library in backend {
        // SAFETY: loading runs the library's code, which is what the user asked for by naming it.
        #[allow(unsafe_code)]
        unsafe { crate::load_backend(library) }?;
    }
    let report = match command {
        Command::Gather(arguments) => gather::run(&arguments, json)?,
        Command::Bench(arguments) => bench::run(&arguments)?,
        Command::Doctor => doctor::run(),
        Command::Info(arguments) => info::run(&arguments)?,
        Command::Import(arguments) => import::run(&arguments)?,
        Command::Verify(arguments) => {
            let (report, outcome) = verify::run(&arguments)?;
            return report.print(json).and(outcome);
        }
    };
    report.print(json)
}
