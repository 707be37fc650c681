//! Tables that are gathered by the same ids.

use std::sync::Arc;

use crate::error::invalid;
use crate::{Array, FeatureStore, GatherOptions, Result, UnifiedTensor};

pub(super) type Tables = Vec<(String, Arc<UnifiedTensor>)>;

pub(super) enum Source {
    Tables(Tables),
    Store(Arc<FeatureStore>, Vec<String>),
}

impl Source {
    pub(super) fn names(&self) -> Vec<&str> {
        match self {
            Self::Tables(tables) => tables.iter().map(|(name, _)| name.as_str()).collect(),
            Self::Store(_, names) => names.iter().map(String::as_str).collect(),
        }
    }

    /// An error unless each table has a row for each of a graph's `count` nodes or edges.
    pub(super) fn expect_rows(&self, count: usize, kind: &str) -> Result<()> {
        for (index, name) in self.names().into_iter().enumerate() {
            let rows = match self {
                Self::Tables(tables) => tables[index].1.len(),
                Self::Store(store, _) => store.get(name)?.len(),
            };
            if rows != count {
                return Err(invalid!(
                    "the table {name:?} has {rows} rows, but the graph has {count} {kind}; \
                     name only the tables to load, or give the graph its num_nodes"
                ));
            }
        }
        Ok(())
    }

    /// The ids stay on the host, where they are checked at once. A kernel would report a bad one
    /// only during a later batch, unless this thread waited for it.
    pub(super) fn gather(
        &self,
        ids: &[i64],
        options: &GatherOptions,
    ) -> Result<Vec<(String, Array)>> {
        let rows = match self {
            Self::Tables(tables) => {
                tables.iter().map(|(_, table)| table.gather_with(ids, options)).collect()
            }
            Self::Store(store, names) => store.gather_with(ids, names, options),
        };
        Ok(self.names().into_iter().map(String::from).zip(rows?).collect())
    }
}
