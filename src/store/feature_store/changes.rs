//! Importing and removing entries, and the one way by which a handle changes its store.

use std::collections::HashSet;
use std::path::Path;

use super::{Contents, FeatureStore};
use crate::format::ProgressFn;
use crate::store::writer::{self, Change, Draft, NewEntry};
use crate::store::{ImportOptions, OpenOptions};
use crate::{DType, Result, UnifiedTensor};

impl FeatureStore {
    /// Streams a table into the store in bounded memory, from one path or from shards as
    /// [`open_shards`](crate::open_shards) reads them. With `convert_to`, floats are rounded, and a
    /// value that does not fit is an error. It replaces any table of that name.
    /// [`import_all`](Self::import_all) has more options, such as quantising.
    ///
    /// ```
    /// use hostgather::{DType, FeatureStore, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let file = folder.path().join("x.npy");
    /// let mut store = FeatureStore::create(path.join("store"), &OpenOptions::new())?;
    /// hostgather::create_npy(&file, &[3, 8], DType::F64)?;
    /// store.import("half", &[&file], &OpenOptions::new(), Some(DType::F16))?;
    /// assert_eq!(store.get("half")?.dtype(), DType::F16);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`open_shards`](crate::open_shards) for the sources, and of
    /// [`update`](Self::update) for the store. [`Format`](crate::Error::Format) if a value does not
    /// fit `convert_to`, or a quantised table is to be converted.
    pub fn import(
        &mut self,
        name: &str,
        sources: &[impl AsRef<Path>],
        options: &OpenOptions,
        convert_to: Option<DType>,
    ) -> Result<()> {
        let named =
            convert_to.into_iter().fold(ImportOptions::new().name(name), ImportOptions::convert_to);
        self.import_all(sources, options, &named).map(drop)
    }

    /// Deletes an entry.
    ///
    /// See the example on [`update`](Self::update).
    ///
    /// # Errors
    /// [`MissingKey`](crate::Error::MissingKey) if there is no such entry, and those of
    /// [`update`](Self::update).
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.commit(&[(name.into(), None)])
    }

    /// Deletes every entry that this handle sees, all or none.
    ///
    /// See the example on [`update`](Self::update).
    ///
    /// # Errors
    /// Those of [`update`](Self::update), such as [`Io`](crate::Error::Io) if the directory cannot
    /// be written.
    pub fn clear(&mut self) -> Result<()> {
        let names: HashSet<_> = self.keys().into_iter().collect();
        self.change(None, 0, &[], |draft| {
            draft.manifest.entries.retain(|name| !names.contains(name));
            Ok(())
        })
    }

    /// Writes and removes entries of any kind, all or none.
    pub(crate) fn commit(&mut self, changes: &[Change]) -> Result<()> {
        let entries = changes.iter().flat_map(|(_, entry)| entry);
        let nbytes = entries.map(NewEntry::nbytes).fold(0, u64::saturating_add);
        self.change(None, nbytes, &[], |draft| draft.apply(changes))
    }

    /// Publishes all that `edit` does, or nothing. It writes about `nbytes`, and saves the open
    /// tables in `saved`.
    pub(in crate::store) fn change(
        &mut self,
        progress: Option<&ProgressFn>,
        nbytes: u64,
        saved: &[(&str, &UnifiedTensor)],
        edit: impl FnOnce(&mut Draft<'_>) -> Result<()> + Send,
    ) -> Result<()> {
        let (old, progress) = (self.snapshot()?, progress.or(self.options.read.progress.as_ref()));
        let new = writer::commit(old, progress, nbytes, edit)?;
        let served = saved.iter().filter(|(name, _)| self.is_serving(name));
        let kept: HashSet<_> = served
            .filter_map(|&(name, table)| {
                self.served.keep(name, table, &new.parsed(name).ok()?).map(|()| name)
            })
            .collect();
        self.served.retain(|name| kept.contains(name) || old.has_same_entry(&new, name));
        self.contents = Contents::Store(new.into());
        Ok(())
    }
}
