//! A loader's tables, and which nodes or edges each belongs to.

use std::collections::HashSet;
use std::sync::Arc;

use super::maker::Rows;
use crate::error::invalid;
use crate::{DType, EdgeType, GatherOptions, Result, TypedBatch, TypedGraph, UnifiedTensor};

/// Named tables, each with a row for every node or every edge of one type.
///
/// For a graph that has one type, or for no graph, the type may be left empty.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TypedTables(Vec<GivenTable>);

#[derive(Clone, Debug)]
struct GivenTable {
    owner: Owner,
    name: String,
    rows: Arc<UnifiedTensor>,
    dtype: Option<DType>,
}

#[derive(Clone, Debug)]
enum Owner {
    Nodes(String),
    Edges(EdgeType),
}

impl TypedTables {
    /// No tables.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a table to be gathered by the ids of the nodes of a type.
    pub fn nodes(
        mut self,
        node_type: impl Into<String>,
        name: impl Into<String>,
        table: Arc<UnifiedTensor>,
    ) -> Self {
        let owner = Owner::Nodes(node_type.into());
        self.0.push(GivenTable { owner, name: name.into(), rows: table, dtype: None });
        self
    }

    /// Adds a table to be gathered by the ids of the edges of a type.
    pub fn edges(
        mut self,
        edge_type: impl Into<EdgeType>,
        name: impl Into<String>,
        table: Arc<UnifiedTensor>,
    ) -> Self {
        let owner = Owner::Edges(edge_type.into());
        self.0.push(GivenTable { owner, name: name.into(), rows: table, dtype: None });
        self
    }

    /// Has the rows of the table that was added last converted to `dtype`, whatever the
    /// [loader's](crate::LoaderOptions::dtype) is.
    pub fn dtype(mut self, dtype: DType) -> Self {
        if let Some(last) = self.0.last_mut() {
            last.dtype = Some(dtype);
        }
        self
    }
}

/// Tables that have been checked against a graph.
pub(super) struct Tables {
    /// In the order in which they were given.
    pub all: Vec<Table>,
    /// For each node type and then each edge type, the indices of its tables.
    pub by_type: Vec<Vec<usize>>,
}

pub(super) struct Table {
    pub name: String,
    pub rows: Arc<UnifiedTensor>,
    /// Its place in `by_type`.
    pub type_index: usize,
    /// What its rows are converted to, if anything.
    dtype: Option<DType>,
}

impl Tables {
    /// Without a graph there is one type, of nodes. `floats` is the type for rows of floats.
    pub(super) fn new(
        tables: &TypedTables,
        graph: Option<&TypedGraph>,
        floats: Option<DType>,
    ) -> Result<Self> {
        let types = graph.map_or(1, |graph| graph.node_types().len() + graph.edge_types().len());
        let mut placed = Self { all: Vec::new(), by_type: vec![Vec::new(); types] };
        let mut seen = HashSet::new();
        for GivenTable { owner, name, rows, dtype } in &tables.0 {
            let index = match (graph, owner) {
                (Some(graph), _) => type_index(graph, owner, name, rows.len())?,
                (None, Owner::Nodes(node_type)) if node_type.is_empty() => 0,
                (None, Owner::Nodes(_)) => {
                    return Err(invalid!("the table {name:?} has a type, so it needs a sampler"));
                }
                (None, _) => return Err(invalid!("the edge table {name:?} needs a sampler")),
            };
            // In a batch without types, node and edge tables share one namespace.
            let is_typed = graph.is_some_and(|graph| graph.edge_types() != [EdgeType::default()]);
            if !seen.insert((is_typed.then_some(index), name)) {
                return Err(invalid!("two tables are named {name:?}"));
            }
            placed.by_type[index].push(placed.all.len());
            let dtype = dtype.or(floats.filter(|_| rows.dtype().is_real_float()));
            placed.all.push(Table {
                name: name.clone(),
                rows: Arc::clone(rows),
                type_index: index,
                dtype: dtype.filter(|&dtype| dtype != rows.dtype()),
            });
        }
        Ok(placed)
    }

    /// Gathers each wanted table whose entry in `rows` is `None`. Tables with the same node or edge
    /// type and the same conversion are gathered in one call.
    ///
    /// The ids start on the host, where they are checked at once. A kernel would report a bad one
    /// only during a later batch, unless this thread waited for it.
    pub(super) fn gather(
        &self,
        sample: &TypedBatch,
        options: &GatherOptions,
        is_wanted: impl Fn(usize) -> bool,
        rows: &mut [Option<Rows>],
    ) -> Result<()> {
        let device = options.device.filter(|device| !device.is_cpu());
        for (indices, ids) in self.by_type.iter().zip(sample.ids_by_type()) {
            let is_missing = |&index: &usize| rows[index].is_none() && is_wanted(index);
            let mut missing: Vec<_> = indices.iter().copied().filter(is_missing).collect();
            while let Some(Table { name, dtype, .. }) = missing.first().map(|&at| &self.all[at]) {
                let ids = ids.ok_or_else(|| {
                    invalid!(
                        "the edge table {name:?} cannot be gathered: in a bidirectional sample its \
                         type gains the reverses of another, which have no ids"
                    )
                })?;
                let alike: Vec<_> =
                    missing.extract_if(.., |at| self.all[*at].dtype == *dtype).collect();
                let tables: Vec<_> = alike.iter().map(|&at| self.all[at].rows.as_ref()).collect();
                let options = dtype.iter().copied().fold(options.clone(), GatherOptions::dtype);
                let arrays = UnifiedTensor::gather_each(&tables, &ids.into(), &options)?;
                let ids = ids.as_slice()?;
                for ((index, table), array) in alike.into_iter().zip(tables).zip(arrays) {
                    let cache_hits = device.map_or(0, |device| table.count_cached(device, ids));
                    rows[index] = Some(Rows { array, cache_hits });
                }
            }
        }
        Ok(())
    }
}

/// The index in `by_type` for a table, which must have a row for each node or edge of its type.
fn type_index(graph: &TypedGraph, owner: &Owner, name: &str, rows: usize) -> Result<usize> {
    let (node_types, edge_types) = (graph.node_types(), graph.edge_types());
    let (index, count, what) = match owner {
        Owner::Nodes(node_type) => {
            let is_only = node_type.is_empty() && node_types.len() == 1;
            let index = if is_only { 0 } else { graph.node_type_index(node_type)? };
            (index, node_types[index].1, format!("{node_type} nodes"))
        }
        Owner::Edges(edge_type) => {
            let is_only = *edge_type == EdgeType::default() && edge_types.len() == 1;
            let index = if is_only { 0 } else { graph.edge_type_index(edge_type)? };
            let what = if is_only { "edges".into() } else { format!("{edge_type} edges") };
            (node_types.len() + index, graph.num_edges(&edge_types[index])?, what)
        }
    };
    match rows == count {
        true => Ok(index),
        false => Err(invalid!(
            "the table {name:?} has {rows} rows, but the graph has {count} {}; \
             name only the tables to load, or give the graph its num_nodes",
            what.trim_start()
        )),
    }
}
