//! `hostgather info`: what a file, a data set or a store holds.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::report::{Report, size};
use super::source::ReadArguments;
use crate::error::shown;
use crate::format::{Details, Source};
use crate::store::{container, describe};
use crate::{Error, FeatureStore, Graph, IdMap, OpenOptions, Result, TypedGraph};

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
    let picked = options.key.is_some() || options.columns.is_some();
    let mut keys = if read.key.len() > 1 { read.key.clone() } else { container.keys() };
    let is_whole_store = container.format() == "store" && read.key.is_empty();
    let not_tables = is_whole_store.then(|| take_other_kinds(path, &mut keys)).transpose()?;
    let (mut tables, mut notes) = (Vec::new(), Vec::new());
    let is_one_table = container.has_columns() || keys.is_empty() && container.format() != "store";
    if picked || is_one_table && read.key.is_empty() {
        match describe(&*container, &options) {
            Ok(source) => tables.push((options.key.clone(), Ok(source))),
            // The columns make no single table, but can still be listed.
            Err(Error::Format { reason, .. }) if !picked && container.is_ambiguous(&options) => {
                notes.push(reason);
            }
            Err(error) => return Err(error),
        }
    }
    // If we chose the columns, also list those that were left out.
    let others = match tables.first() {
        Some((_, Ok(source))) => source.details.left_out.clone(),
        _ if read.key.is_empty() => keys
            .into_iter()
            .chain(container.unreadable().into_iter().map(|(name, _)| name))
            .collect(),
        _ => keys,
    };
    let mut unreadable: HashMap<_, _> = container.unreadable().into_iter().collect();
    for key in others.into_iter().filter(|key| Some(key) != options.id_column.as_ref()) {
        let source = match unreadable.remove(&key) {
            Some(reason) => Err(reason),
            None => {
                describe(&*container, &options.with_key(&key)).map_err(|error| error.to_string())
            }
        };
        tables.push((Some(key), source));
    }

    let count = tables.iter().filter(|(_, source)| source.is_ok()).count();
    let mut text = format!("{}: {}, {count} table(s)\n", shown(path), container.format());
    let names: Vec<_> = tables.iter().map(|(key, _)| label(key.as_deref())).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(40);
    let mut described = Vec::new();
    for ((key, source), name) in tables.iter().zip(names) {
        let (line, json) = match source {
            Ok(source) => table(key.as_deref(), source),
            Err(reason) => (reason.clone(), json!({"name": key, "error": reason})),
        };
        let _ = writeln!(text, "  {name:<width$}  {line}");
        described.push(json);
    }
    notes.iter().for_each(|note| text += &format!("{note}\n"));
    let mut json =
        json!({"path": path.to_string_lossy(), "format": container.format(), "tables": described});
    if let Some(Report { text: lines, json: lists }) = not_tables {
        text += &lines;
        (json["graphs"], json["id_maps"]) = (lists["graphs"].clone(), lists["id_maps"].clone());
    }
    Ok(Report { text, json })
}

/// Describes the graphs and the id maps of a store, and takes their names out of `keys`.
fn take_other_kinds(path: &Path, keys: &mut Vec<String>) -> Result<Report> {
    let store = FeatureStore::open(path, &OpenOptions::new())?;
    let id_map = |store: &FeatureStore, name: &str| {
        let ids = IdMap::load(store, name)?.len();
        Ok((format!("an id map of {ids} ids"), json!({"name": name, "ids": ids})))
    };
    let (mut text, mut taken) = (String::new(), HashSet::new());
    let mut describe = |names: Vec<String>, summary: fn(&FeatureStore, &str) -> Result<_>| {
        let entry = |name: String| {
            let failed = |error: Error| {
                (error.to_string(), json!({"name": name, "error": error.to_string()}))
            };
            let (line, json) = summary(&store, &name).unwrap_or_else(failed);
            let _ = writeln!(text, "  {}  {line}", label(Some(&name)));
            taken.insert(name);
            json
        };
        names.into_iter().map(entry).collect::<Value>()
    };
    let graphs =
        describe([Graph::names(&store), TypedGraph::names(&store)].concat(), super::graph::summary);
    let id_maps = describe(IdMap::names(&store), id_map);
    keys.retain(|key| !taken.contains(key));
    Ok(Report { text, json: json!({"graphs": graphs, "id_maps": id_maps}) })
}

fn table(key: Option<&str>, source: &Source) -> (String, Value) {
    let (mut line, mut json) = summary(key, source);
    let obstacle = source.as_plain().err().filter(|_| source.pieces().is_none());
    json["mappable"] = obstacle.is_none().into();
    match obstacle {
        None => line += "  maps in place",
        Some(reason) => line += &format!("  is decoded, since {reason}"),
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
    let Details { ids, categories, unit, .. } = &source.details;
    if let Some(unit) = unit {
        line += &format!("  in {}", label(Some(unit)));
        json["unit"] = unit.as_str().into();
    }
    if let Some(labels) = categories {
        line += &format!("  codes of {} categories", labels.len());
        json["categories"] = labels.len().into();
    }
    if ids.is_some() {
        line += "  with raw ids";
        json["raw_ids"] = true.into();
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
