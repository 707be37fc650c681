//! `hostgather verify`: a store against its checksums.

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;

use super::info::label;
use super::progress::with_bar;
use super::report::Report;
use crate::{Error, FeatureStore, OpenOptions, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The store's directory
    store: PathBuf,
}

/// The report, and the failure to end with once it is printed.
pub(super) fn run(Arguments { store: path }: &Arguments) -> Result<(Report, Result<()>)> {
    let store = FeatureStore::open(path, &with_bar(OpenOptions::new()))?;
    store.snapshot()?;
    let (mut text, mut entries, mut damaged) = (String::new(), Vec::new(), 0);
    for name in store.keys() {
        let error = store.verify(&name).err().map(|error| error.to_string());
        let _ = match &error {
            None => writeln!(text, "ok       {}", label(Some(&name))),
            Some(error) => writeln!(text, "DAMAGED  {}: {error}", label(Some(&name))),
        };
        damaged += usize::from(error.is_some());
        entries.push(json!({"name": name, "ok": error.is_none(), "error": error}));
    }
    let count = entries.len();
    let _ = writeln!(text, "{} of {count} entries are sound", count - damaged);
    let json = json!({"store": path.to_string_lossy(), "ok": damaged == 0, "entries": entries});
    let outcome = match damaged {
        0 => Ok(()),
        _ => Err(Error::format(path, format!("{damaged} of {count} entries are damaged"))),
    };
    Ok((Report { text, json }, outcome))
}
