//! `hostgather info`: what a file, a data set or a store holds.

use std::fmt::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::report::{Report, size};
use super::source::ReadArguments;
use crate::format::{ReadOptions, Source};
use crate::store::{container, describe};
use crate::{Error, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A file, a directory, or a store
    path: PathBuf,
    #[command(flatten)]
    read: ReadArguments,
}

pub(super) fn run(Arguments { path, read }: &Arguments) -> Result<Report> {
    let options = read.options().read;
    let container = container(path, &options)?;
    let keys = container.keys();
    let picked = options.key.is_some() || options.columns.is_some();
    let mut tables = Vec::new();
    let mut notes = Vec::new();
    if picked || container.has_columns() || keys.is_empty() && container.format() != "store" {
        match describe(&*container, &options) {
            Ok(source) => tables.push((options.key.clone(), Ok(source))),
            // Its columns are still worth describing.
            Err(Error::Format { reason, .. }) if !picked && container.is_ambiguous() => {
                notes.push(reason);
            }
            Err(error) => return Err(error),
        }
    }
    if tables.is_empty() {
        tables.extend(keys.iter().map(|key| {
            let options = ReadOptions { key: Some(key.clone()), ..options.clone() };
            (options.key.clone(), describe(&*container, &options))
        }));
    }

    let mut text =
        format!("{}: {}, {} table(s)\n", path.display(), container.format(), tables.len());
    let names: Vec<_> = tables.iter().map(|(key, _)| label(key.as_deref())).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(40);
    let mut described = Vec::new();
    for ((key, source), name) in tables.iter().zip(names) {
        let (line, json) = match source {
            Ok(source) => table(key.as_deref(), source),
            Err(error) => (error.to_string(), json!({"name": key, "error": error.to_string()})),
        };
        let _ = writeln!(text, "  {name:<width$}  {line}");
        described.push(json);
    }
    notes.iter().for_each(|note| text += &format!("{note}\n"));
    let json =
        json!({"path": path.to_string_lossy(), "format": container.format(), "tables": described});
    Ok(Report { text, json })
}

fn table(key: Option<&str>, source: &Source) -> (String, Value) {
    let (mut line, mut json) = summary(key, source);
    json["mappable"] = source.as_plain().is_ok().into();
    match source.as_plain() {
        Ok(_) => line += "  maps in place",
        Err(reason) => line += &format!("  is decoded, since {reason}"),
    }
    if !source.columns.is_empty() {
        json["columns"] = source.columns.clone().into();
        if key.is_none() {
            line += &format!("\n  from column(s) {}", crate::error::list(&source.columns));
        }
    }
    (line, json)
}

/// A table's type, shape and size.
pub(super) fn summary(name: Option<&str>, source: &Source) -> (String, Value) {
    let layout = source.quantized.as_ref().map_or(&source.layout, |(_, layout)| layout);
    let (dtype, shape, bytes) = (layout.dtype(), layout.shape(), source.layout.nbytes());
    let mut line = format!("{dtype:<9} {:<18} {:>10}", format!("{shape:?}"), size(bytes));
    let mut json = json!({"name": name, "dtype": dtype.name(), "shape": shape, "bytes": bytes});
    if let Some((encoding, _)) = &source.quantized {
        line += &format!("  as {encoding}");
        json["encoding"] = encoding.to_string().into();
    }
    (line, json)
}

/// A name as a terminal may safely show it.
pub(super) fn label(name: Option<&str>) -> String {
    match name {
        Some(name) if name.is_empty() || name.contains(char::is_control) => format!("{name:?}"),
        name => name.unwrap_or("(table)").into(),
    }
}
