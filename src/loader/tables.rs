//! Tables that are gathered by the same ids.

use std::sync::Arc;

use crate::error::invalid;
use crate::{Array, GatherOptions, Result, UnifiedTensor};

#[derive(Clone, Debug, Default)]
pub(super) struct Tables(pub Vec<(String, Arc<UnifiedTensor>)>);

impl Tables {
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// An error unless each table has a row for each of a graph's `count` nodes or edges.
    pub(super) fn expect_rows(&self, count: usize, kind: &str) -> Result<()> {
        match self.0.iter().find(|(_, table)| table.len() != count) {
            None => Ok(()),
            Some((name, table)) => Err(invalid!(
                "the table {name:?} has {} rows, but the graph has {count} {kind}; \
                 name only the tables to load, or give the graph its num_nodes",
                table.len()
            )),
        }
    }

    /// Gathers as a store does, uploading and ordering the ids once for all the tables.
    ///
    /// The ids start on the host, where they are checked at once. A kernel would report a bad one
    /// only during a later batch, unless this thread waited for it.
    pub(super) fn gather(
        &self,
        ids: &[i64],
        options: &GatherOptions,
    ) -> Result<Vec<(String, Array)>> {
        let tables: Vec<_> = self.0.iter().map(|(_, table)| table.as_ref()).collect();
        let rows = UnifiedTensor::gather_each(&tables, &ids.into(), options)?;
        Ok(self.names().map(String::from).zip(rows).collect())
    }
}
