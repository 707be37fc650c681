//! How to import edges.

use crate::error::invalid;
use crate::{OpenOptions, Result};

/// How to [import edges](crate::FeatureStore::import_edges).
///
/// ```
/// use hostgather::{EdgeOptions, OpenOptions};
///
/// let columns = OpenOptions::new().columns(["user", "movie"]);
/// let ratings = EdgeOptions::new().reading(columns).nodes("users").targets("movies");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EdgeOptions {
    pub(super) reading: OpenOptions,
    pub(super) names: Vec<String>,
    pub(super) nodes: Option<String>,
    pub(super) targets: Option<String>,
    pub(super) text_ids: bool,
    pub(super) replace: bool,
}

impl EdgeOptions {
    /// Everything is detected, and sources and targets share the id map `nodes`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The files' `header`, `footer`, `separator`, `quotes`, `skip_lines` and `columns`, and a `progress` callback.
    ///
    /// The columns are the source, perhaps the relation, and the target: names from the header, or
    /// numbers from 0.
    pub fn reading(self, reading: OpenOptions) -> Self {
        Self { reading, ..self }
    }

    /// The table of each file, or one table for all. Files that share a name are joined.
    pub fn names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The entry whose id map numbers the nodes, in place of `nodes`. If it is a table with raw
    /// ids, the edges name its rows, and an id that it lacks is an error.
    pub fn nodes(self, name: impl Into<String>) -> Self {
        Self { nodes: Some(name.into()), ..self }
    }

    /// Like [`nodes`](Self::nodes), for the targets alone, where they are of another kind than the
    /// sources, as items are for users.
    pub fn targets(self, name: impl Into<String>) -> Self {
        Self { targets: Some(name.into()), ..self }
    }

    /// Whether a new map holds text even if its ids are mostly numbers. If one is like "007", it
    /// does anyway, and one like "5.0" or "n/a" is otherwise an error.
    pub fn text_ids(self, text_ids: bool) -> Self {
        Self { text_ids, ..self }
    }

    /// Lets a table replace one of the same name, though that name comes from its file.
    pub fn replace(self, replace: bool) -> Self {
        Self { replace, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let read = &self.reading.read;
        let for_tables = [
            ("key", read.key.is_some()),
            ("id_column", read.id_column.is_some()),
            ("fill", read.fill.is_some()),
            ("dtype", read.dtype.is_some()),
            ("shape", read.shape.is_some()),
            ("offset", read.offset.is_some()),
            ("decimal", read.decimal.is_some()),
        ];
        if let Some((option, _)) = for_tables.iter().find(|(_, given)| *given) {
            return Err(invalid!("{option} applies to tables of numbers, not to edges"));
        }
        match read.columns.as_ref().map(Vec::len) {
            None | Some(2 | 3) => Ok(()),
            Some(count) => Err(invalid!(
                "an edge's columns are source,target or source,relation,target, not {count} columns"
            )),
        }
    }
}
