//! Building a saved graph from tables of edges, in bounded memory.

#[cfg(feature = "cli")]
pub(crate) mod data_set;
mod in_turn;
mod sort;
mod table;
mod tally;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

use self::sort::{List, sorted};
use self::table::EdgeTable;
use super::typed::Schema;
use super::{EdgeType, stored};
use crate::error::invalid;
use crate::format::{ProgressFn, Source};
use crate::os::limits::MemoryLimits;
use crate::store::NewEntry;
use crate::{Error, FeatureStore, Result};

const DEFAULT_MEMORY_BYTES: usize = 1 << 30;

/// How to [import a graph](FeatureStore::import_graph).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GraphOptions {
    num_nodes: Vec<(String, usize)>,
    undirected: bool,
    memory_bytes: Option<usize>,
}

impl GraphOptions {
    /// The edges as they are listed. The last node is the highest that an edge names.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of nodes of a graph without types.
    pub fn num_nodes(self, count: usize) -> Self {
        Self { num_nodes: vec![(String::new(), count)], ..self }
    }

    /// The number of nodes of one type.
    pub fn num_nodes_of(mut self, node_type: impl Into<String>, count: usize) -> Self {
        self.num_nodes.push((node_type.into(), count));
        self
    }

    /// Adds the reverses, as [`Graph::from_undirected_edges`](super::Graph::from_undirected_edges)
    /// and [`TypedGraph::from_undirected_edges`](super::TypedGraph::from_undirected_edges) do.
    pub fn undirected(self, undirected: bool) -> Self {
        Self { undirected, ..self }
    }

    /// The most memory to sort in, beside 3 MiB of buffers for each thread. By default 1 GiB, or a
    /// quarter of the available memory if that is less.
    pub fn memory_bytes(self, bytes: usize) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }
}

impl FeatureStore {
    /// Saves as `name` the graph that [`Graph::from_edges`](super::Graph::from_edges) would make of
    /// the table `edges`, within a bound on memory that holds however many and skewed they are.
    ///
    /// The table holds integers. It has a row for each edge, (source, target) or (source, relation,
    /// target), or else two rows as PyG's `edge_index` has. The edges are sorted in temporary files
    /// in the store's folder, and the store's [`progress`](crate::OpenOptions::progress) callback
    /// follows the work. The store gains the whole graph or nothing.
    ///
    /// ```
    /// use hostgather::{FeatureStore, Graph, GraphOptions, HostTensor, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// store.insert("edge", &HostTensor::from_vec(vec![0i64, 1, 2, 1, 2, 3], &[3, 2])?)?;
    /// store.import_graph("cites", "edge", &GraphOptions::new().undirected(true))?;
    /// assert_eq!(Graph::load(&store, "cites")?.in_degrees(), [1, 2, 2, 1]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::MissingKey`] if there is no such table, and [`Error::Format`] if it is damaged.
    /// - [`Error::InvalidArgument`] if it is no list of edges, names a node that is negative or
    ///   past the count, or is so small that its shape fits both layouts.
    /// - [`Error::Io`] if the disk has no room for the graph and the temporary files.
    /// - Otherwise those of [`update`](Self::update).
    pub fn import_graph(&mut self, name: &str, edges: &str, options: &GraphOptions) -> Result<()> {
        if let Some((node_type, _)) = options.num_nodes.iter().find(|own| !own.0.is_empty()) {
            return Err(invalid!("a graph without types has no nodes of the type {node_type:?}"));
        }
        self.import_typed_graph(name, [(EdgeType::default(), edges)], options)
    }

    /// Like [`import_graph`](Self::import_graph), with a table for each type of edge.
    ///
    /// ```
    /// use hostgather::{FeatureStore, GraphOptions, HostTensor, OpenOptions, TypedGraph};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// store.insert("ratings", &HostTensor::from_vec(vec![0i64, 1], &[1, 2])?)?;
    /// let (rates, options) = (("user", "rates", "film"), GraphOptions::new().num_nodes_of("film", 3));
    /// store.import_typed_graph("graph", [(rates, "ratings")], &options)?;
    /// assert_eq!(TypedGraph::load(&store, "graph")?.in_degrees(rates)?, [0, 1, 0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`import_graph`](Self::import_graph), and [`Error::InvalidArgument`] if a type is
    /// given twice.
    pub fn import_typed_graph(
        &mut self,
        name: &str,
        edges: impl IntoIterator<Item = (impl Into<EdgeType>, impl AsRef<str>)>,
        options: &GraphOptions,
    ) -> Result<()> {
        self.snapshot()?;
        let (site, mut tables) = (Site::new(self, options), Vec::new());
        for (edge_type, key) in edges {
            let (edge_type, key) = (edge_type.into(), key.as_ref());
            let mut source = self.source(key)?;
            table::refuse_ambiguous(key, source.layout.shape())?;
            tables.push(EdgeTable::survey(edge_type, key, &mut source, &site)?);
        }
        let entry = new_entry(&tables, options, &site)?;
        self.commit(&[(name.into(), Some(entry))])
    }
}

/// Where a graph is built, and with what.
struct Site<'a> {
    /// For temporary files.
    folder: &'a Path,
    progress: Option<&'a ProgressFn>,
    memory_bytes: usize,
}

impl<'a> Site<'a> {
    fn new(store: &'a FeatureStore, options: &GraphOptions) -> Self {
        let default = || DEFAULT_MEMORY_BYTES.min(MemoryLimits::now().available / 4);
        Self {
            folder: store.path(),
            progress: store.progress(),
            memory_bytes: options.memory_bytes.unwrap_or_else(default),
        }
    }

    /// Raw ids, taken for node numbers, would otherwise fill the disk with empty nodes.
    fn check_room(&self, schema: &Schema) -> Result<()> {
        let [offsets, edges] = schema.lengths();
        let word = if schema.is_narrow() { size_of::<u32>() } else { size_of::<u64>() };
        // Both also go in a temporary file, where an edge carries its target too.
        let needed = offsets as u128 * 2 * size_of::<u64>() as u128 + (edges * 5 * word) as u128;
        let free = rustix::fs::statvfs(self.folder).ok().filter(|disk| disk.f_blocks > 0);
        match free.map(|disk| u128::from(disk.f_bavail) * u128::from(disk.f_frsize)) {
            Some(free) if free < needed => {
                let nodes: u128 = schema.node_types.iter().map(|own| own.1 as u128).sum();
                let reason = format!(
                    "{nodes} nodes and {edges} edges need {needed} bytes, and {free} are free. If \
                     those are raw ids, number them with import_edges"
                );
                let error = io::Error::new(io::ErrorKind::StorageFull, reason);
                Err(Error::at("build a graph in", self.folder, error))
            }
            _ => Ok(()),
        }
    }
}

/// Deals the edges into temporary files. They are sorted as the entry is written.
fn new_entry(tables: &[EdgeTable], options: &GraphOptions, site: &Site<'_>) -> Result<NewEntry> {
    let has_types = !matches!(tables, [only] if only.edge_type == EdgeType::default());
    let given: HashSet<_> = tables.iter().map(|table| &table.edge_type).collect();
    let mut lists = Vec::new();
    for table in tables {
        let both_ways = options.undirected && !has_types;
        let target_ends = if both_ways { &[1, 0][..] } else { &[1] };
        lists.push((table.edge_type.clone(), List { table, target_ends }));
        let reversed = table.edge_type.reversed();
        if options.undirected && has_types && !given.contains(&reversed) {
            lists.push((reversed, List { table, target_ends: &[0] }));
        }
    }
    let counts = lists.iter().map(|(edge_type, list)| (edge_type.clone(), list.len())).collect();
    let schema = Schema::new(count_nodes(tables, options.num_nodes.clone())?, counts)?;
    site.check_room(&schema)?;
    let lists: Vec<_> = lists.into_iter().map(|(_, list)| list).collect();
    let arrays: [Source; 2] = match schema.is_narrow() {
        true => sorted::<u32>(&lists, &schema, site)?,
        false => sorted::<u64>(&lists, &schema, site)?,
    };
    Ok(stored::new_entry(&schema, arrays, has_types))
}

/// Checks the edges against the counts in `nodes`, and adds those of the other types.
fn count_nodes(
    tables: &[EdgeTable],
    mut nodes: Vec<(String, usize)>,
) -> Result<Vec<(String, usize)>> {
    let given = nodes.len();
    let mut indices: HashMap<_, _> = nodes.iter().map(|(name, _)| name.clone()).zip(0..).collect();
    for table in tables {
        for (end, name) in
            [&table.edge_type.source, &table.edge_type.target].into_iter().enumerate()
        {
            let index = *indices.entry(name.clone()).or_insert(nodes.len());
            nodes.extend((index == nodes.len()).then(|| (name.clone(), 0)));
            let needed = table.nodes_needed(end, (index < given).then_some(nodes[index].1))?;
            nodes[index].1 = nodes[index].1.max(needed);
        }
    }
    Ok(nodes)
}
