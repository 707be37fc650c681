//! Importing every table of some files or folders, all or none.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::directory::{shard_sets, stem};
use super::storage::Storage;
use super::{FeatureStore, NewEntry, OpenOptions, container, describe, shards};
use crate::error::{invalid, list, shown};
use crate::format::{Container, Decode, Ids, Monitor, ReadOptions, Sink, Source};
use crate::os::stop;
use crate::{DType, Encoding, Error, Result};

/// Which tables [`FeatureStore::import_all`] takes, and how it stores them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImportOptions {
    name: Option<String>,
    keys: Vec<String>,
    storage: Option<Storage>,
    skip_unreadable: bool,
    replace: bool,
    partial: bool,
    /// For lists from a shell, which puts part-10 before part-2.
    pub(crate) sorts_shards: bool,
}

impl ImportOptions {
    /// Every table, under its own name and in its own type.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes one table of this name. Several sources are then its shards.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Takes only these tables of each source.
    pub fn keys(self, keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { keys: keys.into_iter().map(Into::into).collect(), ..self }
    }

    /// Converts the values. Floats are rounded, and a value that does not fit is an error.
    ///
    /// Integers, ids and labels are never rounded. Where all the tables of a source are taken, those
    /// that hold them keep their type; in a table that was picked, rounding one is an error.
    pub fn convert_to(self, dtype: DType) -> Self {
        Self { storage: Some(Storage::Plain(dtype)), ..self }
    }

    /// Quantises the rows, but for integers, ids and labels, as with [`convert_to`](Self::convert_to).
    pub fn quantize(self, encoding: Encoding) -> Self {
        Self { storage: Some(Storage::Quantized(encoding)), ..self }
    }

    /// Lets a table replace one of the same name, though that name comes from a key or a file.
    pub fn replace(self, replace: bool) -> Self {
        Self { replace, ..self }
    }

    /// Takes shards as they are listed, though their names say that some are missing.
    pub fn partial(self, partial: bool) -> Self {
        Self { partial, ..self }
    }

    /// Leaves out, with a warning, each of a source's tables that cannot be read. Tables are then
    /// read twice, first to find those.
    pub fn skip_unreadable(self, skip: bool) -> Self {
        Self { skip_unreadable: skip, ..self }
    }
}

impl FeatureStore {
    /// Streams the tables of `sources` into the store, all or none, and gives their names.
    ///
    /// A source with named tables gives them all. So does a file of columns that make no one table.
    /// Several Arrow or Parquet files are the shards of one table, in the order given. A table
    /// is named by its key, or else by its file or its shards' folder.
    ///
    /// ```
    /// use hostgather::{DType, FeatureStore, ImportOptions, OpenOptions};
    ///
    /// # #[cfg(feature = "csv")] {
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let file = path.join("items.csv");
    /// std::fs::write(&file, "item,price,stock\ntea,2.5,7\njam,4.5,0\n").unwrap();
    /// let mut store = FeatureStore::create(path.join("store"), &OpenOptions::new())?;
    /// let reading = OpenOptions::new().id_column("item");
    /// let options = ImportOptions::new().keys(["price", "stock"]).convert_to(DType::F32);
    /// assert_eq!(store.import_all(&[file], &reading, &options)?, ["price", "stock"]);
    /// assert_eq!(store.get("price")?.lookup(&["jam"])?.as_slice::<f32>()?, [4.5]);
    /// # }
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Format`] names each table that cannot be read, or says that a shard is missing.
    /// - [`Error::MissingKey`] for a key that a source lacks.
    /// - [`Error::InvalidArgument`] if there are no sources, two tables would have one name, one
    ///   name is given for several keys, or a table would [replace](ImportOptions::replace) another.
    /// - Otherwise those of [`import`](Self::import). As with [`update`](Self::update), the store
    ///   is then as it was.
    pub fn import_all(
        &mut self,
        sources: &[impl AsRef<Path>],
        reading: &OpenOptions,
        options: &ImportOptions,
    ) -> Result<Vec<String>> {
        self.snapshot()?;
        Import::find(sources, &reading.read, options)?.commit(self, reading, None)
    }
}

/// Tables that have been found and checked, but not yet read.
pub(crate) struct Import<'a> {
    options: &'a ImportOptions,
    pub tables: Vec<(String, Source)>,
    /// Whether each source makes a table of its own, beside others.
    has_several_sources: bool,
    /// The tables and the columns that are left out, each with the reason.
    pub skipped: Vec<(String, String)>,
}

impl<'a> Import<'a> {
    pub(crate) fn find(
        sources: &[impl AsRef<Path>],
        reading: &ReadOptions,
        options: &'a ImportOptions,
    ) -> Result<Self> {
        let mut import =
            Self { options, tables: Vec::new(), has_several_sources: false, skipped: Vec::new() };
        let mut paths: Vec<PathBuf> = sources.iter().map(|path| path.as_ref().into()).collect();
        let is_shard = |path: &PathBuf| {
            container(path, reading).is_ok_and(|file| ["arrow", "parquet"].contains(&file.format()))
        };
        if paths.is_empty() {
            return Err(invalid!("no files were given"));
        } else if paths.len() > 1 && (options.name.is_some() || paths.iter().all(is_shard)) {
            if options.sorts_shards {
                shards::sort_naturally(&mut paths);
            }
            let folder = paths[0].with_file_name(".");
            import.add(&*join(&folder, &paths, reading, options)?, &folder, reading)?;
        } else {
            import.has_several_sources = paths.len() > 1;
            paths
                .iter()
                .try_for_each(|path| import.add(&*container(path, reading)?, path, reading))?;
        }
        let mut names = HashSet::new();
        match import.tables.iter().find(|(name, _)| !names.insert(name)) {
            Some((name, _)) => {
                Err(invalid!("two tables would be named {name:?}; import each with its own name"))
            }
            None => Ok(import),
        }
    }

    /// Writes the tables, whose names it gives, and any entry that is `derived` from them.
    pub(crate) fn commit(
        self,
        store: &mut FeatureStore,
        reading: &OpenOptions,
        derived: Option<(String, NewEntry)>,
    ) -> Result<Vec<String>> {
        let entry = |(name, rows)| (name, Some(NewEntry::table(rows)));
        let mut changes: Vec<_> = self.tables.into_iter().map(entry).collect();
        let count = changes.len();
        changes.extend(derived.map(|(name, entry)| (name, Some(entry))));
        let may_replace = self.options.replace || self.options.name.is_some();
        let names = changes.iter().map(|(name, _)| name.as_str()).filter(|_| !may_replace);
        let entries = changes.iter().flat_map(|(_, entry)| entry);
        let nbytes = entries.map(NewEntry::nbytes).fold(0, u64::saturating_add);
        store.change(reading.read.progress.as_ref(), nbytes, &[], |draft| {
            draft.check_unused(names)?;
            draft.apply(&changes)
        })?;
        Ok(changes.into_iter().take(count).map(|(name, _)| name).collect())
    }

    /// Adds the tables that were picked, or else all of them.
    fn add(&mut self, container: &dyn Container, path: &Path, reading: &ReadOptions) -> Result<()> {
        let ImportOptions { name, keys, .. } = self.options;
        let picked: Vec<_> = reading.key.iter().chain(keys).cloned().collect();
        let first = self.tables.len();
        if name.is_some() && picked.len() > 1 {
            return Err(invalid!("a name is for one table, but there are several keys"));
        }
        for key in &picked {
            let rows = self.convert(key, describe(container, &reading.with_key(key))?)?;
            self.tables.push((name.as_ref().unwrap_or(key).clone(), rows));
        }
        if picked.is_empty() {
            let mut all = container.keys();
            all.retain(|key| Some(key) != reading.id_column.as_ref());
            let is_one = container.has_columns()
                && (reading.columns.is_some() || !container.is_ambiguous(reading));
            if name.is_some() || all.is_empty() || is_one {
                let name = name.clone().unwrap_or_else(|| own_name(path));
                let rows = describe(container, reading)?;
                let rows = match self.has_several_sources {
                    true => self.convert_unless_spared(&name, rows),
                    false => self.convert(&name, rows),
                };
                self.tables.push((name, rows?));
            } else {
                self.add_all(container, all, path, reading)?;
            }
        }
        // Columns of one file have the same ids, which need be read only once.
        if let (true, tables @ [_, _, ..]) = (container.has_columns(), &mut self.tables[first..])
            && let Some(map) = tables[0].1.id_maps()?.ids
        {
            tables
                .iter_mut()
                .for_each(|(_, rows)| rows.details.ids = Some(Ids::known(map.clone())));
        }
        Ok(())
    }

    fn add_all(
        &mut self,
        container: &dyn Container,
        keys: Vec<String>,
        path: &Path,
        reading: &ReadOptions,
    ) -> Result<()> {
        let (mut failures, count) = (Vec::new(), keys.len());
        for key in keys {
            stop::check()?;
            let read = describe(container, &reading.with_key(&key)).and_then(|rows| {
                let rows = self.convert_unless_spared(&key, rows)?;
                if self.options.skip_unreadable {
                    rows.decode(&Monitor::new(
                        reading.progress.as_ref(),
                        rows.layout.nbytes() as u64,
                    ))?;
                }
                Ok(rows)
            });
            match read {
                Ok(rows) => self.tables.push((key.clone(), Named::wrap(key, rows))),
                Err(error) if is_about_table(&error) => failures.push((key, error.to_string())),
                Err(error) => return Err(error),
            }
        }
        if let Some((_, cause)) = failures.first() {
            let names: Vec<_> = failures.iter().map(|(key, _)| key.clone()).collect();
            if failures.len() == count {
                return Err(Error::format(
                    path,
                    format!("none of {} can be read: {cause}", list(&names)),
                ));
            } else if !self.options.skip_unreadable {
                return Err(Error::format(path, offer_to_skip(&names, cause)));
            }
        }
        let mut columns = container.unreadable();
        columns.retain(|(name, _)| Some(name) != reading.id_column.as_ref());
        // Names and notes make no table, so leaving them out loses no numbers.
        for (name, cause) in columns.iter().filter(|_| !self.options.skip_unreadable) {
            if container.has_unread_numbers(name)? {
                return Err(Error::format(path, offer_to_skip(std::slice::from_ref(name), cause)));
            }
        }
        for (name, cause) in columns.into_iter().chain(failures) {
            log::warn!("{}: {name:?} is left out: {cause}", shown(path));
            self.skipped.push((name, cause));
        }
        Ok(())
    }

    fn convert(&self, name: &str, rows: Source) -> Result<Source> {
        match self.options.storage {
            Some(storage) => storage.apply(name, rows),
            None => Ok(rows),
        }
    }

    /// For a table that the user did not pick, but that comes with the rest.
    fn convert_unless_spared(&self, name: &str, rows: Source) -> Result<Source> {
        match self.options.storage {
            Some(storage) if storage.spares(name, &rows) => Ok(rows),
            _ => self.convert(name, rows),
        }
    }
}

/// Joins shards that the caller listed. Those of several splits are joined only if a name was
/// given.
fn join(
    folder: &Path,
    shards: &[PathBuf],
    reading: &ReadOptions,
    options: &ImportOptions,
) -> Result<Box<dyn Container>> {
    if !options.partial {
        shard_sets::check_complete(folder, shards)?;
    }
    if options.name.is_none() {
        return shard_sets::join(folder, shards, reading);
    }
    let splits: Vec<_> = shard_sets::splits(shards).into_keys().collect();
    if splits.len() > 1 {
        log::warn!("the splits {} are joined into one table", list(&splits));
    }
    shards::container_of(shards, reading)
}

fn own_name(path: &Path) -> String {
    let path = if path.is_dir() { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
    stem(path.parent().unwrap_or(&path), &path)
}

/// Whether an error is one table's own, so that the others may still be read.
fn is_about_table(error: &Error) -> bool {
    match error {
        Error::Format { .. } | Error::MissingKey { .. } => true,
        Error::Io { source, .. } => source.kind() == std::io::ErrorKind::NotFound,
        _ => false,
    }
}

fn offer_to_skip(names: &[String], cause: &str) -> String {
    format!(
        "cannot import {}: {cause}. To skip what cannot be read and import the rest, give \
         --skip-unreadable (skip_unreadable in a program)",
        list(names)
    )
}

/// Puts a table's name in the errors from reading it, for an import of many tables.
struct Named(String, Source);

impl Named {
    fn wrap(name: String, rows: Source) -> Source {
        // Plain, unchecksummed rows cannot fail.
        if rows.as_plain().is_ok_and(|plain| plain.checksum.is_none()) {
            return rows;
        }
        let (path, layout) = (rows.path.clone(), rows.layout.clone());
        let (quantized, details) = (rows.quantized.clone(), rows.details.clone());
        Source {
            quantized,
            columns: rows.columns.clone(),
            details,
            ..Source::encoded(&path, layout, "it is imported", Self(name, rows))
        }
    }
}

impl Decode for Named {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        self.1.decode(sink).map_err(|error| match error {
            Error::Format { path, reason } => {
                Error::format(&path, offer_to_skip(std::slice::from_ref(&self.0), &reason))
            }
            error => error,
        })
    }
}
