//! Id maps in a store: as entries of their own, and inside the entries of tables.

use std::path::Path;

use serde_json::Map;

use super::manifest::{Entry, ID_MAP, Meaning};
use super::snapshot::Snapshot;
use super::writer::Draft;
use super::{FeatureStore, NewEntry, residency};
use crate::error::invalid;
use crate::format::{Details, Ids, Source};
use crate::ids::SavedIdMap;
use crate::table::IdMaps;
use crate::{DType, IdMap, Result};

/// The attribute that says what a table of times counts.
const UNIT: &str = "unit";
/// The attribute that has the names of a table's columns.
const COLUMNS: &str = "columns";

impl Entry {
    pub(super) fn unit(&self) -> Option<&str> {
        self.attributes.get(UNIT)?.as_str()
    }

    pub(super) fn columns(&self) -> Vec<String> {
        let names = self.attributes.get(COLUMNS).and_then(|names| names.as_array());
        names.into_iter().flatten().filter_map(|name| Some(name.as_str()?.into())).collect()
    }

    /// Records the unit and the names of columns, if `rows` has them.
    pub(super) fn take_unit_and_columns(&mut self, rows: &IdMaps) {
        self.attributes.extend(rows.unit.clone().map(|unit| (UNIT.into(), unit.into())));
        if !rows.columns.is_empty() && rows.categories.is_none() {
            self.attributes.insert(COLUMNS.into(), rows.columns[..].into());
        }
    }
}

impl IdMap {
    /// Saves a copy in `store`, in place of any id map of that name.
    ///
    /// ```
    /// use hostgather::{FeatureStore, IdMap, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// IdMap::new(&["tea", "jam"])?.save(&mut store, "items")?;
    /// assert_eq!(IdMap::names(&store), ["items"]);
    /// assert_eq!(IdMap::load(&store, "items")?.to_rows(&["jam"])?.as_slice::<i64>()?, [1]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`FeatureStore::update`], such as [`Io`](crate::Error::Io) if the disk is full.
    pub fn save(&self, store: &mut FeatureStore, name: &str) -> Result<()> {
        store.commit(&[(name.into(), Some(NewEntry::id_map(self)))])
    }

    /// The map that [`save`](Self::save) wrote, or the raw ids of a table. Its files are mapped and
    /// not read, so it opens at once, and all the processes of a host share one copy.
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// - [`MissingKey`](crate::Error::MissingKey) if there is no such entry.
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) unless it is a map or a table that has
    ///   one, or if `store` is a file or a data set.
    /// - [`Format`](crate::Error::Format) if its files are lost or malformed, and
    ///   [`Io`](crate::Error::Io) if they cannot be mapped.
    pub fn load(store: &FeatureStore, name: &str) -> Result<Self> {
        let snapshot = store.snapshot()?;
        let entry = snapshot.parsed(name)?;
        match &entry.id_map {
            Some(map) => snapshot.id_map(name, map),
            None if entry.kind == ID_MAP => snapshot.id_map(name, &entry),
            None => Err(invalid!("the entry {name:?} is a {} with no id map", entry.kind)),
        }
    }

    /// The keys of `store` that are id maps.
    ///
    /// See the example on [`save`](Self::save).
    pub fn names(store: &FeatureStore) -> Vec<String> {
        let Ok(snapshot) = store.snapshot() else { return Vec::new() };
        store.keys().into_iter().filter(|name| snapshot.kind(name) == Some(ID_MAP)).collect()
    }
}

impl NewEntry {
    pub(crate) fn id_map(map: &IdMap) -> Self {
        Self { meaning: meaning_of(map), arrays: Vec::new(), map: Some(map.clone()) }
    }
}

fn meaning_of(map: &IdMap) -> Meaning {
    let (dtype, shape) = (map.dtype().unwrap_or(DType::U8), vec![map.len()]);
    Meaning { kind: ID_MAP.into(), encoding: String::new(), dtype, shape, attributes: Map::new() }
}

impl Draft<'_> {
    pub(super) fn write_id_map(&mut self, map: &IdMap) -> Result<Entry> {
        let SavedIdMap { encoding, attributes, arrays } = map.to_arrays()?;
        let mut entry = Entry::new(&Meaning { encoding, attributes, ..meaning_of(map) });
        for (role, array) in arrays {
            let record = self.write_source(&Source::of_tensor(Path::new("an id map"), &array)?)?;
            entry.arrays.insert(role, record);
        }
        Ok(entry)
    }

    /// Gives a table's entry all that says what its numbers stand for.
    pub(super) fn write_id_maps(&mut self, table: &mut Entry, maps: &IdMaps) -> Result<()> {
        table.take_unit_and_columns(maps);
        let mut write = |map: &Option<IdMap>| {
            map.as_ref().map(|map| self.write_id_map(map).map(Box::new)).transpose()
        };
        (table.id_map, table.categories) = (write(&maps.ids)?, write(&maps.categories)?);
        Ok(())
    }
}

impl Snapshot {
    /// The map that `entry` describes, which is the entry `name` or a part of it.
    pub(super) fn id_map(&self, name: &str, entry: &Entry) -> Result<IdMap> {
        let mut arrays = Vec::new();
        for (role, record) in &entry.arrays {
            arrays.push((role.clone(), residency::map_or_load(&self.source_of(name, record)?)?));
        }
        let (encoding, attributes) = (entry.encoding.clone(), entry.attributes.clone());
        let map = IdMap::from_arrays(SavedIdMap { encoding, attributes, arrays });
        match map.map_err(|error| self.refuse(name, error))? {
            map if !map.finds_first_id() => {
                Err(self.refuse(name, "its id map is damaged: the seed does not match the index"))
            }
            map if entry.shape == [map.len()] => Ok(map),
            _ => Err(self.refuse(name, "its id map does not have the length that it declares")),
        }
    }

    /// What a table's entry holds besides its rows.
    pub(super) fn details(&self, name: &str, table: &Entry) -> Result<Details> {
        let open = |map: &Option<Box<Entry>>| map.as_ref().map(|map| self.id_map(name, map));
        let (ids, categories) =
            (open(&table.id_map).transpose()?, open(&table.categories).transpose()?);
        if ids.as_ref().is_some_and(|ids| Some(&ids.len()) != table.shape.first()) {
            return Err(self.refuse(name, "it does not have a raw id for each row"));
        }
        let unit = table.unit().map(String::from);
        Ok(Details { ids: ids.map(Ids::known), categories, unit, ..Details::default() })
    }
}
