//! A table's id maps.

use super::UnifiedTensor;
use crate::Result;
use crate::error::invalid;
use crate::ids::IdMap;

/// The maps that a table may have.
#[derive(Clone, Debug, Default)]
pub(crate) struct IdMaps {
    /// The raw id of each row.
    pub ids: Option<IdMap>,
    /// The label of each code, in a table of codes.
    pub categories: Option<IdMap>,
}

impl IdMaps {
    pub(crate) fn check_rows(&self, rows: usize) -> Result<()> {
        match self.ids.as_ref().map(IdMap::len) {
            Some(ids) if ids != rows => {
                Err(invalid!("the id map has {ids} ids, but the table has {rows} rows"))
            }
            _ => Ok(()),
        }
    }
}

impl UnifiedTensor {
    /// The same table, with `id_map` naming its rows for [`lookup`](Self::lookup).
    ///
    /// See the example on [`lookup`](Self::lookup).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the map has as many ids as the
    /// table has rows.
    pub fn with_id_map(self, id_map: IdMap) -> Result<Self> {
        let maps = IdMaps { ids: Some(id_map), ..self.id_maps.clone() };
        self.with_id_maps(maps)
    }

    /// The same table, whose elements are rows of `labels`.
    #[must_use]
    pub fn with_categories(mut self, labels: IdMap) -> Self {
        self.id_maps.categories = Some(labels);
        self
    }

    pub(crate) fn with_id_maps(mut self, maps: IdMaps) -> Result<Self> {
        maps.check_rows(self.len())?;
        self.id_maps = maps;
        Ok(self)
    }

    /// The raw ids of the rows, if the table has them.
    pub fn id_map(&self) -> Option<&IdMap> {
        self.id_maps().ids.as_ref()
    }

    /// The labels of a table that holds the codes of a text category: a code is a row of this map.
    pub fn categories(&self) -> Option<&IdMap> {
        self.id_maps().categories.as_ref()
    }

    pub(crate) fn id_maps(&self) -> &IdMaps {
        &self.id_maps
    }
}
