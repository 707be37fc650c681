//! A table's id maps, and what else says what its numbers stand for.

use std::sync::{Arc, Mutex};

use super::UnifiedTensor;
use crate::Result;
use crate::error::{invalid, list};
use crate::ids::IdMap;
use crate::os::fork::PerProcess;
use crate::os::lock;

/// What a table's rows, columns and values stand for.
#[derive(Clone, Default)]
pub(crate) struct IdMaps {
    /// The raw id of each row.
    pub ids: Option<IdMap>,
    /// The label of each code, in a table of codes.
    pub categories: Option<IdMap>,
    /// What the values count, if they are times.
    pub unit: Option<String>,
    /// The names that the columns had in their file or data frame, if they had any.
    pub columns: Arc<[String]>,
    /// Digests of the first so many `ids`, so that comparing two tables reads their ids only once.
    digests: Arc<PerProcess<Mutex<Vec<Digest>>>>,
}

/// The names of a table's columns, and its unit if it holds times.
pub(crate) type NamesAndUnit<'a> = (&'a [String], Option<&'a str>);

/// A number of ids, and their digest.
type Digest = (usize, u128);

impl IdMaps {
    pub(crate) fn new(ids: Option<IdMap>, categories: Option<IdMap>) -> Self {
        Self { ids, categories, ..Self::default() }
    }

    fn digest(&self, len: usize) -> Option<u128> {
        let (ids, digests) = (self.ids.as_ref()?, self.digests.get());
        let known = lock(digests).iter().find(|known| known.0 == len).map(|known| known.1);
        known.or_else(|| Some(ids.digest(len)).inspect(|&new| lock(digests).push((len, new))))
    }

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
        let maps = IdMaps { ids: Some(id_map), digests: Arc::default(), ..self.id_maps.clone() };
        self.with_id_maps(maps)
    }

    /// The same table, whose elements are rows of `labels`.
    #[must_use]
    pub fn with_categories(mut self, labels: IdMap) -> Self {
        self.id_maps.categories = Some(labels);
        self
    }

    /// The same table, with names for its columns and a unit of time. A store keeps them.
    #[doc(hidden)]
    #[must_use]
    pub fn with_names_and_unit(mut self, names: Vec<String>, unit: Option<String>) -> Self {
        (self.id_maps.columns, self.id_maps.unit) = (names.into(), unit);
        self
    }

    /// The names of the columns, if they have any, and the unit of a table of times.
    #[doc(hidden)]
    pub fn names_and_unit(&self) -> NamesAndUnit<'_> {
        (&self.id_maps.columns, self.id_maps.unit.as_deref())
    }

    /// Fails if rows for `table` have other columns than its own, or another unit of time.
    #[doc(hidden)]
    pub fn check_same_meaning(
        table: &str,
        (own_names, own_unit): NamesAndUnit<'_>,
        (names, unit): NamesAndUnit<'_>,
    ) -> Result<()> {
        if let Some((own, unit)) = own_unit.zip(unit).filter(|(own, unit)| own != unit) {
            return Err(invalid!(
                "{table} counts time in {own}, not {unit}; convert the rows first"
            ));
        }
        if !own_names.is_empty() && !names.is_empty() && own_names != names {
            return Err(invalid!(
                "{table} has the columns {}, not {}; pick those columns in that order, or give the \
                 rows as an array if only the names differ",
                list(own_names),
                list(names)
            ));
        }
        Ok(())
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

    /// Fails if a row number means different raw ids in two of `tables`, which are about to be
    /// paired by it. One table may have more rows than another.
    pub(crate) fn check_ids_agree(tables: &[&Self]) -> Result<()> {
        let with_ids = || (0..).zip(tables).filter(|(_, table)| table.id_map().is_some());
        let Some((longest_at, longest)) = with_ids().max_by_key(|(_, table)| table.len()) else {
            return Ok(());
        };
        let differs = |table: &Self| {
            let len = table.len();
            len > 0 && table.id_maps.digest(len) != longest.id_maps.digest(len)
        };
        match with_ids().find(|&(at, table)| at != longest_at && differs(table)) {
            None => Ok(()),
            Some((at, _)) => Err(invalid!(
                "tables {} and {} of those given, counting from 0, have different raw ids in the \
                 same rows, so a row number would pair different items; use each table's lookup, \
                 or save one in the other's order",
                usize::min(at, longest_at),
                usize::max(at, longest_at)
            )),
        }
    }

    pub(crate) fn id_maps(&self) -> &IdMaps {
        &self.id_maps
    }
}
