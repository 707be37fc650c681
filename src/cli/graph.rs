//! `hostgather import --graph`, and how the command describes a saved graph.

use serde_json::{Value, json};

use super::info::label;
use super::report::{Report, size};
use crate::error::invalid;
use crate::format::Source;
use crate::graph::{Parts, outline};
use crate::store::NewEntry;
use crate::{EdgeType, FeatureStore, GraphOptions, Result};

/// What `import` calls the graph.
const NAME: &str = "graph";

#[derive(clap::Args)]
#[command(next_help_heading = "Graph")]
#[group(id = "graph_arguments")]
pub(super) struct Arguments {
    /// Also sort the edges into a saved graph, named "graph". Of several splits it takes "train"
    #[arg(long)]
    graph: bool,
    /// Add each edge's reverse to the graph
    #[arg(long, requires = "graph")]
    undirected: bool,
    /// The most memory to sort the graph in [default: at most 1 GiB]
    #[arg(long, requires = "graph", value_name = "BYTES")]
    memory_bytes: Option<usize>,
}

impl Arguments {
    /// The graph to write with `tables`, if one was asked for.
    pub(super) fn entry(
        &self,
        store: &FeatureStore,
        replace: bool,
        tables: &mut [(String, Source)],
        parts: impl FnOnce(&[(String, Source)]) -> Result<Parts>,
    ) -> Result<Option<(String, NewEntry)>> {
        if !self.graph {
            return Ok(None);
        } else if !replace && store.keys().iter().any(|key| key == NAME) {
            return Err(invalid!("the store already has {NAME:?}; give --replace"));
        }
        let options = GraphOptions::new().undirected(self.undirected);
        let options = self.memory_bytes.into_iter().fold(options, GraphOptions::memory_bytes);
        Ok(Some((NAME.into(), parts(tables)?.into_entry(tables, store, &options)?)))
    }

    /// Adds the graph that was imported to a report.
    pub(super) fn add_to(&self, report: &mut Report, store: &FeatureStore) -> Result<()> {
        if self.graph {
            let (line, graph) = summary(store, NAME)?;
            report.text += &format!("  {NAME}  {line}\n");
            report.json["graphs"] = json!([graph]);
        }
        Ok(())
    }
}

/// A graph's counts and size, and a line for each type of edge.
pub(super) fn summary(store: &FeatureStore, name: &str) -> Result<(String, Value)> {
    let graph = outline(store, name)?;
    let nodes: usize = graph.nodes.iter().map(|own| own.1).sum();
    let edges: usize = graph.edges.iter().map(|own| own.1).sum();
    let mut line = format!("a graph of {nodes} nodes and {edges} edges, {}", size(graph.bytes));
    let mut json = json!({"name": name, "nodes": nodes, "edges": edges, "bytes": graph.bytes});
    if graph.edges.iter().any(|own| own.0 != EdgeType::default()) {
        for (edge_type, count) in &graph.edges {
            line += &format!("\n    {}  {count} edges", label(Some(&edge_type.to_string())));
        }
        let edge_type = |(EdgeType { source, relation, target }, count): &(EdgeType, usize)| json!({"type": [source, relation, target], "edges": count});
        json["edge_types"] = graph.edges.iter().map(edge_type).collect();
        json["node_types"] =
            graph.nodes.iter().map(|(name, count)| json!({"type": name, "nodes": count})).collect();
    }
    Ok((line, json))
}
