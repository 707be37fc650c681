//! `hostgather import --edges`: text files of raw ids into numbered edges and their maps.

use std::fmt::Write;

use serde_json::{Value, json};

use super::report::Report;
use crate::error::shown;
use crate::graph::Parts;
use crate::store::NumberedEdges;
use crate::{EdgeOptions, FeatureStore, OpenOptions, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Edges")]
#[group(id = "edge_arguments")]
pub(super) struct Arguments {
    /// The sources are pairs or triples of raw ids, as text, or a folder of train, valid and test
    /// files. Each becomes a table of numbered edges, beside the id maps "nodes" and "relations"
    #[arg(long, conflicts_with = "convert_to")]
    pub edges: bool,
    /// The id map that numbers the nodes, or a table with raw ids whose rows they are
    #[arg(long, requires = "edges", value_name = "NAME")]
    nodes: Option<String>,
    /// The same for the targets, if they are of another kind than the sources
    #[arg(long, requires = "edges", value_name = "NAME")]
    targets: Option<String>,
    /// Keep ids as text even if they are all integers
    #[arg(long, requires = "edges")]
    text_ids: bool,
}

pub(super) fn run(import: &super::import::Arguments, reading: OpenOptions) -> Result<Report> {
    let super::import::Arguments {
        sources, output, name, replace, edges: arguments, graph, ..
    } = import;
    let mut for_store = OpenOptions::new();
    for_store.read.progress = reading.read.progress.clone();
    let mut options = EdgeOptions::new()
        .reading(reading)
        .names(name)
        .text_ids(arguments.text_ids)
        .replace(*replace);
    if let Some(name) = &arguments.nodes {
        options = options.nodes(name);
    }
    if let Some(name) = &arguments.targets {
        options = options.targets(name);
    }
    let (imported, store) =
        FeatureStore::with_opened_or_created(output, &for_store, |mut store| {
            let mut edges = NumberedEdges::read(&store, sources, &options)?;
            let maps = edges.node_maps();
            let parts = |tables: &[_]| Parts::of_numbered(tables, &maps);
            let graph = graph.entry(&store, *replace, &mut edges.tables, parts)?;
            Ok((edges.commit(&mut store, graph)?, store))
        })?;

    let mut text = format!("imported into {}\n", shown(output));
    let names = imported.tables.iter().chain(&imported.id_maps);
    let width = names.map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(40);
    let mut describe = |entries: &[(String, usize)], unit: &str| -> Value {
        for (name, count) in entries {
            let _ = writeln!(text, "  {:<width$}  {count} {unit}", name.escape_debug().to_string());
        }
        entries.iter().map(|(name, count)| json!({"name": name, unit: count})).collect()
    };
    let (tables, id_maps) =
        (describe(&imported.tables, "edges"), describe(&imported.id_maps, "ids"));
    let json = json!({"store": output.to_string_lossy(), "tables": tables, "id_maps": id_maps});
    let mut report = Report { text, json };
    graph.add_to(&mut report, &store).map(|()| report)
}
