//! Tables by name.

mod changes;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use super::manifest::{ID_MAP, MANIFEST};
use super::relay::relaying;
use super::served::{Served, ServedTables};
use super::snapshot::Snapshot;
use super::{OpenOptions, Residency, container, describe, folder, open_source};
use crate::error::{invalid, shown};
use crate::format::{Container, Monitor, ReadOptions, Source};
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::{Array, ArrayRef, DType, Error, GatherOptions, IdMap, Result, UnifiedTensor};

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
    pub(super) served: Arc<ServedTables>,
    /// Keeps two threads from loading one table twice.
    opening: PerProcess<Mutex<()>>,
}

enum Contents {
    Store(Box<Snapshot>),
    Foreign { container: Box<dyn Container>, names: HashSet<String> },
}

impl FeatureStore {
    /// Makes an empty store at `path`, which must be new or an empty directory.
    ///
    /// See the example on [`FeatureStore`].
    ///
    /// # Errors
    /// [`Error::Io`] if `path` is a file, a store or any other directory that is not empty, or
    /// cannot be made. [`Error::InvalidArgument`] for the options that [`open`](Self::open)
    /// refuses.
    pub fn create(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let path = path.as_ref();
        check_options(options)?;
        if !folder::create(path, options.read.progress.as_ref())? {
            let exists = io::Error::from_raw_os_error(libc::EEXIST);
            return Err(Error::at("create the store", path, exists));
        }
        Self::open(path, options)
    }

    /// Runs `work` on the store at `path`. A store that had to be made for it goes if it fails.
    #[cfg(feature = "cli")]
    pub(crate) fn with_opened_or_created<T>(
        path: &Path,
        options: &OpenOptions,
        work: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        let new_folders = folder::count_missing(path);
        let is_new = folder::create(path, options.read.progress.as_ref())?;
        let outcome = Self::open(path, options).and_then(work);
        if is_new && outcome.is_err() {
            folder::remove_if_empty(path, new_folders);
        }
        outcome
    }

    /// Opens a store, a data set's directory, or a file with named tables. The residency, the
    /// device and the NUMA policy apply to each table when it is first used.
    ///
    /// ```
    /// use hostgather::{Bounds, FeatureStore, GatherOptions, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// # let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// # store.insert("y", &hostgather::HostTensor::from_vec(vec![7i64, 8], &[2])?)?;
    /// let store = FeatureStore::open(path, &OpenOptions::new())?;
    /// store.verify("y")?;
    /// assert_eq!(store.get("y")?.gather(&[0])?.as_slice::<i64>()?, [7]);
    ///
    /// let rows = store.gather_with(&[1, -1], &["y"], &GatherOptions::new().bounds(Bounds::Zero))?;
    /// store.synchronize()?;
    /// assert_eq!(rows[0].as_slice::<i64>()?, [8, 0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Io`] if `path` cannot be read.
    /// - [`Error::Format`] if it is damaged, is of an unknown format or version, or is no store and
    ///   holds no named tables.
    /// - [`Error::InvalidArgument`] for an option that applies to one table: `key`, `columns`,
    ///   `id_column`, `dtype`, `shape`, `offset` or `writable`.
    pub fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        check_options(options)?;
        let path = path.as_ref();
        // A later change of the working directory must not redirect writes.
        let path = std::path::absolute(path).map_err(|error| Error::at("open", path, error))?;
        let contents = if path.join(MANIFEST).exists() {
            Contents::Store(Snapshot::open(&path)?.into())
        } else {
            let container = container(&path, &options.read)?;
            let names: HashSet<_> = container.keys().into_iter().collect();
            if names.is_empty() {
                return Err(Error::format(&path, "it holds no named tables; open it as a table"));
            }
            Contents::Foreign { container, names }
        };
        let (served, opening) = (Arc::default(), PerProcess::new());
        Ok(Self { path, options: options.clone(), contents, served, opening })
    }

    /// Where the store is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of the entries.
    pub fn keys(&self) -> Vec<String> {
        self.container().keys()
    }

    /// Whether there is an entry of this name, other than a graph or an id map.
    #[doc(hidden)]
    pub fn has_table(&self, name: &str) -> bool {
        match &self.contents {
            Contents::Store(snapshot) => snapshot.find(name).is_some_and(|entry| {
                !entry["kind"].as_str().is_some_and(|k| k == ID_MAP || k.starts_with("graph"))
            }),
            Contents::Foreign { names, .. } => names.contains(name),
        }
    }

    /// Changes whenever the entry does. For bindings, which keep objects of their own for tables.
    #[doc(hidden)]
    pub fn revision(&self, name: &str) -> Option<String> {
        serde_json::to_string(self.snapshot().ok()?.find(name)?).ok()
    }

    /// About how many bytes opening a store's table may read, if that is known without a look at
    /// its files.
    #[doc(hidden)]
    pub fn opening_cost(&self, name: &str) -> Option<usize> {
        let shape = self.snapshot().ok()?.find(name)?["shape"].as_array()?;
        let widest = DType::Complex128.size();
        shape.iter().try_fold(widest, |bytes, axis| bytes.checked_mul(axis.as_u64()? as usize))
    }

    /// Whether this handle has the table open.
    #[doc(hidden)]
    pub fn is_serving(&self, name: &str) -> bool {
        self.served.find(name).is_some()
    }

    /// A table. It is mapped or loaded once, and every result shares those bytes, which stay valid
    /// whatever happens to the store. A cache or a plan that is set on it serves the store's own
    /// gathers too.
    ///
    /// Writes to a loaded table reach the store only when it is [saved](Self::update).
    /// [Closing](UnifiedTensor::close) the last result frees the table, unless it has such writes.
    ///
    /// See the example on [`open`](Self::open).
    ///
    /// # Errors
    /// [`Error::MissingKey`] if there is no such entry, and [`Error::Format`] if it is a graph or
    /// an id map, or its files are lost or damaged. Otherwise those of [`open`](crate::open).
    pub fn get(&self, name: &str) -> Result<UnifiedTensor> {
        Ok(self.table(name)?.give())
    }

    /// A table as it was saved, checked against its checksums. It is read-only, on the host, and
    /// never the one that [`get`](Self::get) serves, which may have been written since.
    ///
    /// # Errors
    /// Those of [`get`](Self::get), with [`Error::Format`] for a wrong checksum.
    #[doc(hidden)]
    pub fn get_saved(&self, name: &str) -> Result<UnifiedTensor> {
        let table = open_source(&self.source(name)?, &OpenOptions::new())?;
        table.verify_checksums()?;
        let maps = [table.id_map(), table.categories()];
        maps.into_iter().flatten().try_for_each(IdMap::verify_checksums)?;
        Ok(table)
    }

    /// The same rows of several tables, in the order of `names`. For a device, the ids are
    /// uploaded and ordered once.
    ///
    /// See the example on [`FeatureStore`].
    ///
    /// # Errors
    /// Those of [`get`](Self::get), such as [`Error::MissingKey`], and of
    /// [`UnifiedTensor::gather`], such as [`Error::IdOutOfRange`].
    /// [`Error::InvalidArgument`] if two of the tables give one row different raw ids.
    pub fn gather<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Array>> {
        self.gather_with(ids, names, &GatherOptions::new())
    }

    /// Like [`gather`](Self::gather), with options.
    ///
    /// See the example on [`open`](Self::open).
    ///
    /// # Errors
    /// Those of [`get`](Self::get) and of [`UnifiedTensor::gather_with`].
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
            &tables.iter().map(|served| &served.table).collect::<Vec<_>>(),
            &ids,
            options,
        )
    }

    /// Waits for the store's own gathers, as [`UnifiedTensor::synchronize`] does.
    ///
    /// See the example on [`open`](Self::open).
    ///
    /// # Errors
    /// [`Error::IdOutOfRange`] for a bad id that one of them met on a device.
    pub fn synchronize(&self) -> Result<()> {
        self.served.all().iter().try_for_each(|served| served.table.synchronize())
    }

    /// Reads the whole of an entry, and checks it against its checksums.
    ///
    /// See the example on [`open`](Self::open).
    ///
    /// # Errors
    /// - [`Error::Format`] if the entry is damaged, or one of its files is lost.
    /// - [`Error::MissingKey`] if there is no such entry.
    /// - [`Error::InvalidArgument`] if this is a file or a data set, and not a store.
    /// - [`Error::Io`] if a read fails, and [`Error::Interrupted`] if the progress callback breaks.
    pub fn verify(&self, name: &str) -> Result<()> {
        let (snapshot, progress) = (self.snapshot()?, self.options.read.progress.as_ref());
        snapshot.for_each_file(name, |input, crc32| {
            Source::whole_file(&input, crc32)?.decode(&Monitor::new(progress, input.len()))
        })?;
        if snapshot.is_readable_table(name) {
            self.source(name)?;
        } else if snapshot.is_readable_id_map(name) {
            IdMap::load(self, name)?;
        }
        Ok(())
    }

    /// The entries of every kind, unless this is a foreign file or data set.
    pub(crate) fn snapshot(&self) -> Result<&Snapshot> {
        match &self.contents {
            Contents::Store(snapshot) => Ok(snapshot),
            Contents::Foreign { container, .. } => Err(invalid!(
                "{} is {}, not a store; `hostgather import` makes one of it",
                shown(&self.path),
                container.format()
            )),
        }
    }

    fn container(&self) -> &dyn Container {
        match &self.contents {
            Contents::Store(snapshot) => &**snapshot,
            Contents::Foreign { container, .. } => &**container,
        }
    }

    /// Where a table's rows are, without reading them.
    pub(crate) fn source(&self, name: &str) -> Result<Source> {
        let options = ReadOptions { key: Some(name.into()), ..self.options.read.clone() };
        describe(self.container(), &options)
    }

    pub(crate) fn progress(&self) -> Option<&crate::format::ProgressFn> {
        self.options.read.progress.as_ref()
    }

    fn table(&self, name: &str) -> Result<Arc<Served>> {
        if let Some(served) = self.served.find(name) {
            return Ok(served);
        }
        let source = self.source(name)?;
        let progress = self.options.read.progress.as_ref();
        let is_loaded = matches!(self.options.residency, Residency::Load | Residency::Shared)
            || source.as_plain().is_err();
        relaying(progress, if is_loaded { source.layout.nbytes() as u64 } else { 0 }, |progress| {
            let _turn = lock(self.opening.get());
            if let Some(served) = self.served.find(name) {
                return Ok(served);
            }
            let mut options = self.options.clone();
            options.read.progress = progress.cloned();
            let table = open_source(&source, &options)?;
            // Only a table that takes writes is compared with its entry later.
            let snapshot = self.snapshot().ok().filter(|_| table.is_writable());
            let entry = snapshot.map(|snapshot| snapshot.parsed(name)).transpose()?;
            self.served.add(name, table, entry.as_ref())
        })
    }
}

fn check_options(OpenOptions { read, .. }: &OpenOptions) -> Result<()> {
    let for_one_table = [
        ("key", read.key.is_some()),
        ("columns", read.columns.is_some()),
        ("id_column", read.id_column.is_some()),
        ("dtype", read.dtype.is_some()),
        ("shape", read.shape.is_some()),
        ("offset", read.offset.is_some()),
    ];
    if read.writable {
        return Err(invalid!(
            "writable applies to one file, not to a store; open the store with residency \"load\", \
             write to a table, and save it under its name"
        ));
    }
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
