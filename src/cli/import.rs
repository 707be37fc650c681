//! `hostgather import`: any source into a store, in bounded memory.

use std::collections::HashSet;
use std::fmt::Write;
use std::path::PathBuf;

use serde_json::json;

use super::info::{label, summary};
use super::progress::{with_bar, without_total};
use super::report::Report;
use super::source::ReadArguments;
use crate::error::{invalid, shown};
use crate::graph::Parts;
use crate::store::{Import, check_matched, stated_nodes};
use crate::{FeatureStore, ImportOptions, OpenOptions, Result};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Files or directories. Several are shards of one table if they are Arrow or Parquet, or if
    /// --name is given
    #[arg(required = true)]
    pub sources: Vec<PathBuf>,
    /// The store, which is created if need be
    #[arg(short, long, value_name = "STORE")]
    pub output: PathBuf,
    /// What to call the table [default: its key, or else its file's name]
    #[arg(long)]
    pub name: Option<String>,
    /// Convert the values to this type, or to int8-rowwise; one that does not fit is an error.
    /// Integers, ids and labels are never rounded
    #[arg(long = "as", value_parser = storing_as, value_name = "DTYPE")]
    convert_to: Option<ImportOptions>,
    /// Of a source with several tables, leave out those that cannot be read
    #[arg(long)]
    skip_unreadable: bool,
    /// Take the files as they are listed, even if their names say that shards are missing
    #[arg(long)]
    partial: bool,
    /// Replace tables of the same names. Without this, only one that --name names is replaced
    #[arg(long)]
    pub replace: bool,
    #[command(flatten)]
    read: ReadArguments,
    #[cfg(feature = "csv")]
    #[command(flatten)]
    pub edges: super::edges::Arguments,
    #[command(flatten)]
    pub graph: super::graph::Arguments,
}

fn storing_as(text: &str) -> Result<ImportOptions> {
    match (text.parse(), text.parse()) {
        (Ok(encoding), _) => Ok(ImportOptions::new().quantize(encoding)),
        (_, Ok(dtype)) => Ok(ImportOptions::new().convert_to(dtype)),
        (_, Err(error)) => Err(invalid!("{error}, int8-rowwise")),
    }
}

pub(super) fn run(arguments: &Arguments) -> Result<Report> {
    let Arguments { sources, output, name, convert_to, read, graph, .. } = arguments;
    if !arguments.partial {
        check_matched(sources)?;
    }
    let mut reading = with_bar(read.options());
    #[cfg(feature = "csv")]
    if arguments.edges.edges {
        if arguments.skip_unreadable || !read.key.is_empty() {
            return Err(invalid!("--key and --skip-unreadable do not apply to --edges"));
        }
        return super::edges::run(arguments, reading);
    }
    reading.read.key = None;
    let options = convert_to.clone().unwrap_or_default().keys(&read.key);
    let mut options = name
        .iter()
        .fold(options, ImportOptions::name)
        .skip_unreadable(arguments.skip_unreadable)
        .partial(arguments.partial)
        .replace(arguments.replace);
    options.sorts_shards = true;
    // The sources come first, so that a mistake in them makes no store.
    let mut import = Import::find(sources, &without_total(&reading).read, &options)?;
    let skipped = import.skipped.iter().map(|(name, error)| json!({"name": name, "error": error}));
    let skipped: Vec<_> = skipped.collect();
    let mut for_store = OpenOptions::new();
    for_store.read.progress = reading.read.progress.clone();
    let (before, names, store) =
        FeatureStore::with_opened_or_created(output, &for_store, |mut store| {
            let before: HashSet<_> = store.keys().into_iter().collect();
            let parts = |tables: &[_]| Parts::of_data_set(tables, stated_nodes(&sources[0]));
            let graph = graph.entry(&store, arguments.replace, &mut import.tables, parts)?;
            Ok((before, import.commit(&mut store, &reading, graph)?, store))
        })?;

    let mut text = format!("imported into {}\n", shown(output));
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(40);
    let mut tables = Vec::new();
    for name in &names {
        let (line, mut json) = summary(Some(name), &store.source(name)?);
        let note = if before.contains(name) { "  (replaced)" } else { "" };
        let _ = writeln!(text, "  {:<width$}  {line}{note}", label(Some(name)));
        json["replaced"] = before.contains(name).into();
        tables.push(json);
    }
    let json = json!({"store": output.to_string_lossy(), "tables": tables, "skipped": skipped});
    let mut report = Report { text, json };
    graph.add_to(&mut report, &store).map(|()| report)
}
