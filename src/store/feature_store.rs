//! Tables by name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use super::manifest::{MANIFEST, Snapshot, TABLE, is_known_encoding};
use super::writer::{self, Change, NewEntry};
use super::{OpenOptions, container, convert, describe, open_source, quantize, shards};
use crate::error::invalid;
use crate::format::{Container, Monitor, ReadOptions, Source, choose};
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::{
    Array, ArrayRef, DType, Encoding, Error, GatherOptions, HostTensor, Result, UnifiedTensor,
};

/// Tables by name: a store's directory or, read-only, any file or data set that holds several.
///
/// ```
/// use hostgather::{FeatureStore, HostTensor, OpenOptions};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path();
/// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
/// store.insert("x", &HostTensor::from_vec(vec![1f32, 2., 3., 4.], &[2, 2])?)?;
/// store.insert("y", &HostTensor::from_vec(vec![7i64, 8], &[2])?)?;
///
/// let rows = store.gather(&[1], &["x", "y"])?;
/// assert_eq!(rows[0].to_vec::<f32>()?, [3., 4.]);
/// assert_eq!(rows[1].to_vec::<i64>()?, [8]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// A handle sees the store as it was when opened, or when it last wrote. Each write is atomic and
/// synced, and writers in any process take turns.
pub struct FeatureStore {
    path: PathBuf,
    options: OpenOptions,
    contents: Contents,
    tables: Mutex<HashMap<String, Arc<UnifiedTensor>>>,
    /// Keeps two threads from loading one table twice.
    opening: PerProcess<Mutex<()>>,
}

enum Contents {
    Store(Snapshot),
    Foreign(Box<dyn Container>),
}

impl FeatureStore {
    /// Makes an empty store at `path`, which must be new or an empty directory.
    pub fn create(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let path = path.as_ref();
        check_options(options)?;
        if !writer::create(path, options.read.progress.as_ref())? {
            let exists = io::Error::from_raw_os_error(libc::EEXIST);
            return Err(Error::at("create the store", path, exists));
        }
        Self::open(path, options)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn open_or_create(path: &Path, options: &OpenOptions) -> Result<Self> {
        writer::create(path, options.read.progress.as_ref())?;
        Self::open(path, options)
    }

    /// Opens a store, a data set's directory, or a file with named tables. The residency, the
    /// device and the NUMA policy apply to each table when it is first used.
    pub fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        check_options(options)?;
        let path = path.as_ref();
        // A later change of the working directory must not redirect writes.
        let path = std::path::absolute(path).map_err(|error| Error::at("open", path, error))?;
        let contents = if path.join(MANIFEST).exists() {
            Contents::Store(Snapshot::open(&path)?)
        } else {
            let container = container(&path, &options.read)?;
            if container.keys().is_empty() {
                return Err(Error::format(&path, "it holds no named tables; open it as a table"));
            }
            Contents::Foreign(container)
        };
        let (tables, opening) = (Mutex::default(), PerProcess::new());
        Ok(Self { path, options: options.clone(), contents, tables, opening })
    }

    /// Where the store is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of the entries.
    pub fn keys(&self) -> Vec<String> {
        self.container().keys()
    }

    /// A table. It is mapped or loaded once, and every result shares those bytes, which stay valid
    /// whatever happens to the store. A cache or a plan that is set on it serves the store's own
    /// gathers too. Writes to a loaded table never reach the store.
    pub fn get(&self, name: &str) -> Result<UnifiedTensor> {
        Ok(self.table(name)?.share())
    }

    /// The same rows of several tables, in the order of `names`. For a device, the ids are
    /// uploaded and ordered once.
    pub fn gather<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Array>> {
        self.gather_with(ids, names, &GatherOptions::new())
    }

    /// Like [`gather`](Self::gather), with options.
    pub fn gather_with<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        names: &[impl AsRef<str>],
        options: &GatherOptions,
    ) -> Result<Vec<Array>> {
        let ids = ids.into();
        let tables: Vec<_> =
            names.iter().map(|name| self.table(name.as_ref())).collect::<Result<_>>()?;
        UnifiedTensor::gather_each(
            &tables.iter().map(Arc::as_ref).collect::<Vec<_>>(),
            &ids,
            options,
        )
    }

    /// Waits for the store's own gathers, as [`UnifiedTensor::synchronize`] does.
    pub fn synchronize(&self) -> Result<()> {
        let tables: Vec<_> = lock(&self.tables).values().cloned().collect();
        tables.iter().try_for_each(|table| table.synchronize())
    }

    /// Saves a copy of `table`, in place of any entry of that name. Any text is a valid name.
    pub fn insert(&mut self, name: &str, table: &HostTensor) -> Result<()> {
        let rows = Source::of_tensor(&self.path, table)?;
        self.commit(&[(name.into(), Some(NewEntry::table(rows)))])
    }

    /// Like [`insert`](Self::insert), and a quantised table stays quantised.
    pub fn insert_table(&mut self, name: &str, table: &UnifiedTensor) -> Result<()> {
        let Some((encoding, encoded)) = table.encoded() else {
            return self.insert(name, table.host()?);
        };
        let quantized = Some((encoding, table.layout().clone()));
        let rows = Source { quantized, ..Source::of_tensor(&self.path, encoded)? };
        self.commit(&[(name.into(), Some(NewEntry::table(rows)))])
    }

    /// Streams a table into the store in bounded memory, from one path or from shards as
    /// [`open_shards`](crate::open_shards) reads them. With `convert_to`, floats are rounded, and a
    /// value that does not fit is an error.
    pub fn import(
        &mut self,
        name: &str,
        sources: &[impl AsRef<Path>],
        options: &OpenOptions,
        convert_to: Option<DType>,
    ) -> Result<()> {
        self.import_as(name, sources, options, |rows| match convert_to {
            Some(dtype) => convert::converted(rows, dtype),
            None => Ok(rows),
        })
    }

    /// Like [`import`](Self::import), quantising the rows on the way.
    pub fn import_quantized(
        &mut self,
        name: &str,
        sources: &[impl AsRef<Path>],
        options: &OpenOptions,
        encoding: Encoding,
    ) -> Result<()> {
        self.import_as(name, sources, options, |rows| quantize::quantized(rows, encoding))
    }

    fn import_as(
        &mut self,
        name: &str,
        sources: &[impl AsRef<Path>],
        options: &OpenOptions,
        change: impl FnOnce(Source) -> Result<Source>,
    ) -> Result<()> {
        self.snapshot()?;
        let rows = describe(&*shards::container_of(sources, &options.read)?, &options.read)?;
        self.commit_reporting(&[(name.into(), Some(NewEntry::table(change(rows)?)))], options)
    }

    /// Deletes an entry.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.commit(&[(name.into(), None)])
    }

    /// Reads the whole of an entry, and checks it against its checksums.
    pub fn verify(&self, name: &str) -> Result<()> {
        let (snapshot, progress) = (self.snapshot()?, self.options.read.progress.as_ref());
        for (input, crc32) in snapshot.files_of(name)? {
            let file = Source::whole_file(&input, crc32)?;
            file.decode(&Monitor::new(progress, input.len()))?;
        }
        let entry = snapshot.entry(name)?;
        if entry["kind"] == TABLE && entry["encoding"].as_str().is_some_and(is_known_encoding) {
            self.source(name)?;
        }
        Ok(())
    }

    /// The entries of every kind, unless this is a foreign file or data set.
    pub(crate) fn snapshot(&self) -> Result<&Snapshot> {
        match &self.contents {
            Contents::Store(snapshot) => Ok(snapshot),
            Contents::Foreign(container) => Err(invalid!(
                "{} is {}, not a store; `hostgather import` makes one of it",
                self.path.display(),
                container.format()
            )),
        }
    }

    /// Writes and removes entries of any kind, all or none.
    pub(crate) fn commit(&mut self, changes: &[Change]) -> Result<()> {
        self.commit_reporting(changes, &self.options.clone())
    }

    fn commit_reporting(&mut self, changes: &[Change], options: &OpenOptions) -> Result<()> {
        let progress = options.read.progress.as_ref().or(self.options.read.progress.as_ref());
        let old = self.snapshot()?;
        let new = writer::commit(old.directory(), changes, progress)?;
        lock(&self.tables).retain(|name, _| old.entry(name).ok() == new.entry(name).ok());
        self.contents = Contents::Store(new);
        Ok(())
    }

    fn container(&self) -> &dyn Container {
        match &self.contents {
            Contents::Store(snapshot) => snapshot,
            Contents::Foreign(container) => &**container,
        }
    }

    /// Where a table's rows are, without reading them.
    pub(crate) fn source(&self, name: &str) -> Result<Source> {
        choose(&self.path, &self.keys(), Some(name))?;
        let options = ReadOptions { key: Some(name.into()), ..self.options.read.clone() };
        describe(self.container(), &options)
    }

    fn table(&self, name: &str) -> Result<Arc<UnifiedTensor>> {
        let known = || lock(&self.tables).get(name).cloned();
        if let Some(table) = known() {
            return Ok(table);
        }
        let _turn = lock(self.opening.get());
        if let Some(table) = known() {
            return Ok(table);
        }
        let table = Arc::new(open_source(&self.source(name)?, &self.options)?);
        lock(&self.tables).insert(name.into(), Arc::clone(&table));
        Ok(table)
    }
}

fn check_options(OpenOptions { read, .. }: &OpenOptions) -> Result<()> {
    let for_one_table = [
        ("key", read.key.is_some()),
        ("columns", read.columns.is_some()),
        ("dtype", read.dtype.is_some()),
        ("shape", read.shape.is_some()),
        ("offset", read.offset.is_some()),
        ("writable", read.writable),
    ];
    match for_one_table.iter().find(|(_, given)| *given) {
        Some((option, _)) => Err(invalid!("{option} applies to one table, not to a store")),
        None => Ok(()),
    }
}

impl fmt::Debug for FeatureStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FeatureStore({}, {:?})", self.path.display(), self.keys())
    }
}
