//! `hostgather import`: any source into a store, in bounded memory.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde_json::json;

use super::info::{label, summary};
use super::progress::with_bar;
use super::report::Report;
use super::source::ReadArguments;
use crate::error::invalid;
use crate::format::{Container, ReadOptions, Source};
use crate::store::{NewEntry, container, convert, describe, quantize, shards, stem};
use crate::{DType, Encoding, Error, FeatureStore, OpenOptions, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Files or directories. Several are shards of one table if they are Arrow or Parquet, or if
    /// --name is given
    #[arg(required = true)]
    sources: Vec<PathBuf>,
    /// The store, which is created if need be
    #[arg(short, long, value_name = "STORE")]
    output: PathBuf,
    /// What to call the table [default: its key, or else its file's name]
    #[arg(long)]
    name: Option<String>,
    /// Convert the values to this type, or to int8-rowwise; one that does not fit is an error
    #[arg(long = "as", value_name = "DTYPE")]
    convert_to: Option<Storage>,
    #[command(flatten)]
    read: ReadArguments,
}

#[derive(Clone, Copy)]
enum Storage {
    Plain(DType),
    Quantized(Encoding),
}

impl FromStr for Storage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plain =
            |_| text.parse().map(Self::Plain).map_err(|error| invalid!("{error}, int8-rowwise"));
        text.parse().map(Self::Quantized).or_else(plain)
    }
}

pub(super) fn run(arguments: &Arguments) -> Result<Report> {
    let options = with_bar(arguments.read.options());
    let (mut changes, mut names) = (Vec::new(), HashSet::new());
    for (name, source) in find_tables(arguments, &options.read)? {
        if !names.insert(name.clone()) {
            return Err(invalid!("two tables would be named {name:?}; import each with --name"));
        }
        let rows = match arguments.convert_to {
            None => source,
            Some(Storage::Plain(dtype)) => convert::converted(source, dtype)?,
            Some(Storage::Quantized(encoding)) => quantize::quantized(source, encoding)?,
        };
        changes.push((name, Some(NewEntry::table(rows))));
    }
    let mut for_store = OpenOptions::new();
    for_store.read.progress = options.read.progress;
    let mut store = FeatureStore::open_or_create(&arguments.output, &for_store)?;
    let before = store.keys();
    store.commit(&changes)?;

    let mut text = format!("imported into {}\n", arguments.output.display());
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(40);
    let mut tables = Vec::new();
    for (name, _) in &changes {
        let (line, mut json) = summary(Some(name), &store.source(name)?);
        let note = if before.contains(name) { "  (replaced)" } else { "" };
        let _ = writeln!(text, "  {:<width$}  {line}{note}", label(Some(name)));
        json["replaced"] = before.contains(name).into();
        tables.push(json);
    }
    Ok(Report {
        text,
        json: json!({"store": arguments.output.to_string_lossy(), "tables": tables}),
    })
}

fn find_tables(arguments: &Arguments, options: &ReadOptions) -> Result<Vec<(String, Source)>> {
    let mut paths = arguments.sources.clone();
    let is_shard = |path: &PathBuf| {
        container(path, options).is_ok_and(|file| ["arrow", "parquet"].contains(&file.format()))
    };
    if paths.len() > 1 && (arguments.name.is_some() || paths.iter().all(is_shard)) {
        // A shell lists part-10 before part-2.
        shards::sort_naturally(&mut paths);
        let folder = paths[0].with_file_name(".");
        return tables_of(&*shards::container_of(&paths, options)?, &folder, arguments, options);
    }
    let each =
        paths.iter().map(|path| tables_of(&*container(path, options)?, path, arguments, options));
    Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The table that was picked, or else every named one.
fn tables_of(
    container: &dyn Container,
    path: &Path,
    Arguments { name, .. }: &Arguments,
    options: &ReadOptions,
) -> Result<Vec<(String, Source)>> {
    let keys = container.keys();
    let name = name.as_ref().or(options.key.as_ref());
    if name.is_some() || keys.is_empty() || container.has_columns() {
        let path =
            if path.is_dir() { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
        let own = || stem(path.parent().unwrap_or(&path), &path);
        return Ok(vec![(name.cloned().unwrap_or_else(own), describe(container, options)?)]);
    }
    let read = |key: String| {
        let options = ReadOptions { key: Some(key.clone()), ..options.clone() };
        Ok((key, describe(container, &options)?))
    };
    keys.into_iter().map(read).collect()
}
