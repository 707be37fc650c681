//! What a subcommand prints.

use std::io::{self, Write};

use crate::{Error, Result};

/// One outcome, for a person and for a program.
pub(super) struct Report {
    pub text: String,
    pub json: serde_json::Value,
}

impl Report {
    pub(super) fn print(&self, as_json: bool) -> Result<()> {
        let outcome = match as_json {
            true => writeln!(io::stdout(), "{:#}", self.json),
            false => writeln!(io::stdout(), "{}", self.text.trim_end()),
        };
        match outcome {
            // A reader such as `head` has seen enough.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.map_err(|error| Error::io("write to standard output", error)),
        }
    }
}

/// A size such as `1.5 GiB`.
pub(super) fn size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match ["B", "KiB", "MiB", "GiB", "TiB"][power as usize] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32)),
    }
}

/// Sends the library's warnings to standard error, unless the host program already takes them.
pub(super) fn show_warnings() {
    struct Warnings;

    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.level() <= log::Level::Warn
        }

        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                let _ = writeln!(io::stderr(), "warning: {}", record.args());
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
