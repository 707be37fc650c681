//! Saving open tables: a snapshot of all of them at one moment, in bounded memory.

use std::collections::{BTreeMap, HashSet};

use super::FeatureStore;
use super::array_file;
use super::manifest::{Entry, Meaning, TABLE, rows_role};
use crate::error::invalid;
use crate::format::Sink;
use crate::tensor::Frozen;
use crate::{HostTensor, Result, UnifiedTensor};

/// How much of a table that is not in memory is gathered at a time.
const GATHER_BYTES: usize = 8 << 20;

impl FeatureStore {
    /// Saves a copy of `table`, in place of any table of that name. Any text is a valid name.
    ///
    /// See the example on [`FeatureStore`].
    ///
    /// # Errors
    /// Those of [`update`](Self::update), such as [`Io`](crate::Error::Io) if the disk is full.
    pub fn insert(&mut self, name: &str, table: &HostTensor) -> Result<()> {
        self.insert_table(name, &table.clone().into())
    }

    /// Like [`insert`](Self::insert), for any table. It keeps its encoding and its raw ids.
    ///
    /// See the example on [`update`](Self::update).
    ///
    /// # Errors
    /// Those of [`update`](Self::update), such as [`Io`](crate::Error::Io) if the disk is full.
    pub fn insert_table(&mut self, name: &str, table: &UnifiedTensor) -> Result<()> {
        self.update(&[(name, table)])
    }

    /// Saves copies of several tables, all or none, each in place of any table of its name.
    ///
    /// The copies show the tables as they all were at one moment: writes to them wait until their
    /// rows have been read. A table that this handle gave out under the same name goes on being
    /// the one that it serves.
    ///
    /// ```
    /// use hostgather::{DType, FeatureStore, HostTensor, OpenOptions, UnifiedTensor};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[4, 2], DType::F32)?);
    /// store.insert_table("draft", &table)?;
    /// store.update(&[("users", &table), ("items", &table)])?;
    /// store.remove("draft")?;
    /// assert_eq!(store.keys(), ["users", "items"]);
    /// store.clear()?;
    /// assert!(store.keys().is_empty());
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if a name is given twice or is that of
    ///   a graph or an id map, or this is a file or a data set, and not a store.
    /// - [`Io`](crate::Error::Io) if the store cannot be written, as when the disk is full.
    /// - [`Format`](crate::Error::Format) if a table comes from a damaged file, or the store's list
    ///   of entries has been damaged since it was opened.
    /// - [`IdOutOfRange`](crate::Error::IdOutOfRange) for a bad id that a device met in one of the
    ///   tables, and that nobody has seen.
    /// - [`Interrupted`](crate::Error::Interrupted) if the [progress
    ///   callback](crate::OpenOptions::progress) breaks.
    ///
    /// The store is then as it was, unless it is the last sync of its directory that failed.
    pub fn update(&mut self, tables: &[(impl AsRef<str>, &UnifiedTensor)]) -> Result<()> {
        self.update_and_remove(tables, &[])
    }

    /// Like [`update`](Self::update), and in the same change deletes those of `removed` that exist.
    ///
    /// # Errors
    /// Those of [`update`](Self::update).
    #[doc(hidden)]
    pub fn update_and_remove(
        &mut self,
        tables: &[(impl AsRef<str>, &UnifiedTensor)],
        removed: &[String],
    ) -> Result<()> {
        let tables: Vec<_> = tables.iter().map(|(name, table)| (name.as_ref(), *table)).collect();
        let mut names = HashSet::new();
        if let Some((name, _)) = tables.iter().find(|(name, _)| !names.insert(*name)) {
            return Err(invalid!("the name {name:?} is given twice"));
        }
        tables.iter().try_for_each(|(_, table)| table.synchronize())?;
        let rows: Vec<_> = tables.iter().map(|(_, table)| table.as_stored()).collect();
        let nbytes = rows.iter().map(|rows| rows.layout().nbytes() as u64).sum();
        let writes: Vec<_> = tables.iter().map(|(_, table)| table.write_count()).collect();
        // An open table does not know the attributes that a later release gave its entry.
        let own_attributes = |&(name, table): &(&str, &UnifiedTensor)| {
            self.served.find(name).filter(|served| served.table.has_same_rows(table))?;
            Some(self.snapshot().ok()?.parsed(name).ok()?.attributes)
        };
        let attributes: Vec<_> = tables.iter().map(own_attributes).collect();
        self.change(None, nbytes, &tables, |draft| {
            let directory = draft.directory().to_owned();
            let removed: HashSet<_> = removed.iter().map(String::as_str).collect();
            if !removed.is_empty() {
                draft
                    .manifest
                    .entries
                    .retain(|name| names.contains(name) || !removed.contains(name));
            }
            tables.iter().try_for_each(|(name, _)| draft.check_kind(name, TABLE))?;
            let mut arrays = BTreeMap::new();
            read_together(&rows, |index, stream| {
                draft.begin_entry(tables[index].0, TABLE)?;
                arrays.insert(index, draft.write_array(&directory, rows[index].layout(), stream)?);
                Ok(())
            })?;
            for (((name, table), array), own) in
                tables.iter().zip(arrays.into_values()).zip(attributes)
            {
                let mut entry = Entry::new(&Meaning::of_table(table.layout(), table.encoding()));
                entry.attributes = own.unwrap_or_default();
                entry.arrays.insert(rows_role(0), array);
                draft.begin_entry(name, TABLE)?;
                draft.write_id_maps(&mut entry, table.id_maps())?;
                draft.manifest.insert(name, &entry);
            }
            Ok(())
        })?;
        tables.iter().zip(writes).for_each(|((_, table), writes)| table.note_saved(writes));
        Ok(())
    }
}

/// Gives all the rows of one table to a sink.
pub(super) type Stream<'a> = &'a dyn Fn(&dyn Sink) -> Result<()>;

/// Calls `visit` with the index of each table, and the means to read it. Those in memory come
/// first, and none changes until the last has been read. The tables come from
/// [`UnifiedTensor::as_stored`].
pub(super) fn read_together(
    tables: &[UnifiedTensor],
    mut visit: impl FnMut(usize, Stream<'_>) -> Result<()>,
) -> Result<()> {
    let in_memory =
        (0..).zip(tables).filter_map(|(index, table)| Some((index, table.stored.in_memory()?)));
    let (indices, hosts): (Vec<usize>, Vec<_>) = in_memory.unzip();
    let frozen = Frozen::new(&hosts)?;
    for (index, table) in indices.into_iter().zip(frozen.tables()) {
        visit(index, &|sink| array_file::stream(table, sink))?;
    }
    // A gather takes a guard of its own.
    drop(frozen);
    let mut others = (0..).zip(tables).filter(|(_, table)| table.stored.in_memory().is_none());
    others.try_for_each(|(index, table)| visit(index, &|sink| gather_all(table, sink)))
}

/// For read-only tables on disk or in several files.
fn gather_all(table: &UnifiedTensor, sink: &dyn Sink) -> Result<()> {
    table.verify_checksums()?;
    let row_bytes = table.layout().row_bytes();
    let step = (GATHER_BYTES / (row_bytes + size_of::<usize>())).max(1);
    for first in (0..table.len()).step_by(step).take_while(|_| row_bytes > 0) {
        let ids: Vec<usize> = (first..table.len().min(first + step)).collect();
        sink.put(first * row_bytes, table.gather(&ids)?.as_bytes()?)?;
    }
    Ok(())
}
