//! The graph that comes with the tables of an import.

use super::table::EdgeTable;
use super::{GraphOptions, Site, new_entry};
use crate::error::{invalid, list};
use crate::format::{Monitor, Source, load};
use crate::graph::EdgeType;
use crate::graph::ogb::{counted_type_in, edge_type_in, only_count};
use crate::store::NewEntry;
use crate::{FeatureStore, Numa, Result};

/// What OGB, PyG, Marius and `import --edges` call the edges to train on.
const EDGES: [&str; 5] = ["edge", "edge_index", "edges", "train_edges", "train"];
const NODE_COUNTS: [&str; 2] = ["num_node_list", "num_nodes_list"];
/// Tables with a row for each node.
const NODE_ROWS: [&str; 4] = ["node_feat", "features", "x", "labels"];

/// Where a graph's edges are, among the tables of an import.
pub(crate) struct Parts {
    /// Each type, with the place of its table.
    edges: Vec<(EdgeType, usize)>,
    num_nodes: Vec<(String, usize)>,
}

impl Parts {
    /// By the names that data sets give their tables. A Marius folder states `num_nodes` elsewhere.
    pub(crate) fn of_data_set(
        tables: &[(String, Source)],
        num_nodes: Option<usize>,
    ) -> Result<Self> {
        let typed = (0..tables.len()).filter_map(|at| Some((edge_type_in(&tables[at].0)?.0, at)));
        let (mut edges, mut counts) = (Vec::from_iter(typed), Vec::new());
        let count = |key: &str, source: &Source| {
            only_count(&load(source, Numa::default(), &Monitor::new(None, 0))?, &source.path, key)
        };
        if edges.is_empty() {
            let find = |names: &[&str]| place_of(names, tables).map(|at| &tables[at]);
            let stated = find(&NODE_COUNTS).map(|(key, source)| count(key, source)).transpose()?;
            let rows = find(&NODE_ROWS).map(|(_, source)| source.layout.rows());
            edges.push((EdgeType::default(), edges_among(tables)?));
            counts.extend(num_nodes.or(stated).or(rows).map(|count| (String::new(), count)));
        } else {
            for (key, source) in tables {
                if let Some((name, is_count)) = counted_type_in(key) {
                    let nodes = if is_count { count(key, source)? } else { source.layout.rows() };
                    counts.push((name.into(), nodes));
                }
            }
        }
        Ok(Self { edges, num_nodes: counts })
    }

    /// For edges that these id `maps` number: the sources', and the targets' if that is another.
    #[cfg(feature = "csv")]
    pub(crate) fn of_numbered(
        tables: &[(String, Source)],
        maps: &[(String, usize)],
    ) -> Result<Self> {
        let at = edges_among(tables)?;
        let (edge_type, num_nodes) = match maps {
            [(sources, _), (targets, _)] => {
                ((&sources[..], "to", &targets[..]).into(), maps.into())
            }
            _ => (EdgeType::default(), vec![(String::new(), maps[0].1)]),
        };
        Ok(Self { edges: vec![(edge_type, at)], num_nodes })
    }

    /// Edges that had to be decoded are left in `tables` as copies.
    pub(crate) fn into_entry(
        self,
        tables: &mut [(String, Source)],
        store: &FeatureStore,
        options: &GraphOptions,
    ) -> Result<NewEntry> {
        let site = Site::new(store, options);
        let survey = |(edge_type, at): (EdgeType, usize)| {
            let (name, source) = &mut tables[at];
            EdgeTable::survey(edge_type, name, source, &site)
        };
        let edges = self.edges.into_iter().map(survey).collect::<Result<Vec<_>>>()?;
        new_entry(&edges, &GraphOptions { num_nodes: self.num_nodes, ..*options }, &site)
    }
}

/// The table with the earliest of these `names`.
fn place_of(names: &[&str], tables: &[(String, Source)]) -> Option<usize> {
    names.iter().find_map(|name| tables.iter().position(|(own, _)| own.eq_ignore_ascii_case(name)))
}

/// Edges for validation and testing stay out of the graph.
fn edges_among(tables: &[(String, Source)]) -> Result<usize> {
    place_of(&EDGES, tables).or((tables.len() == 1).then_some(0)).ok_or_else(|| {
        let names: Vec<_> = tables.iter().map(|(name, _)| name.clone()).collect();
        invalid!(
            "which of {} makes the graph? Import that one alone, or join them with --name",
            list(&names)
        )
    })
}
