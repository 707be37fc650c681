//! Changing a store: new files first, then one rename.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::manifest::{
    MANIFEST, MOST_MANIFEST_BYTES, Manifest, Meaning, PLAIN, ROWS, Snapshot, TABLE, is_array_file,
};
use crate::error::invalid;
use crate::format::{Checksums, Monitor, ProgressFn, Sink, Source, Writer, npy};
use crate::{Error, Result};

const LOCK: &str = "hostgather.lock";
const DRAFT: &str = "hostgather.json.new";
/// Rows start on a page, which direct I/O needs.
const ALIGNMENT: usize = 4096;

/// An entry of any kind, still to be written.
pub(crate) struct NewEntry {
    pub meaning: Meaning,
    /// Each array with the role that it plays.
    pub arrays: Vec<(&'static str, Source)>,
}

impl NewEntry {
    pub(crate) fn table(rows: Source) -> Self {
        let (encoding, layout) = match &rows.quantized {
            Some((encoding, layout)) => (encoding.to_string(), layout),
            None => (PLAIN.into(), &rows.layout),
        };
        let (dtype, shape) = (layout.dtype(), layout.shape().into());
        let (kind, attributes) = (TABLE.into(), Map::new());
        let meaning = Meaning { kind, encoding, dtype, shape, attributes };
        Self { meaning, arrays: vec![(ROWS, rows)] }
    }
}

/// A name and its new entry, or `None` to remove it.
pub(crate) type Change = (String, Option<NewEntry>);

/// Makes `directory` a store unless it is one, and says whether it did.
pub(super) fn create(directory: &Path, progress: Option<&ProgressFn>) -> Result<bool> {
    let failed = |error| Error::at("create the store", directory, error);
    let is_store = || directory.join(MANIFEST).exists();
    let missing = directory.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(directory).map_err(failed)?;
    let mut files = fs::read_dir(directory).map_err(failed)?.flatten().map(|f| f.file_name());
    if files.any(|name| ![LOCK, DRAFT, "lost+found"].iter().any(|own| name == *own)) && !is_store()
    {
        return Err(failed(io::Error::from_raw_os_error(libc::ENOTEMPTY)));
    }
    let _lock = Lock::take(directory, progress)?;
    if is_store() {
        return Ok(false);
    }
    write_draft(directory, &Manifest::empty())?;
    publish(directory)?;
    directory.ancestors().skip(1).take(missing).try_for_each(sync)?;
    Ok(true)
}

/// Applies all of `changes` to the newest state of the store, or none of them.
pub(super) fn commit(
    directory: &Path,
    changes: &[Change],
    progress: Option<&ProgressFn>,
) -> Result<Snapshot> {
    let _lock = Lock::take(directory, progress)?;
    let old = Manifest::read(directory)?;
    // A killed writer may have renamed without syncing, and the files of the manifest before must
    // outlast it on disk.
    sync(directory)?;
    sweep(directory, &old);
    let new = prepare(directory, old.clone(), changes, progress)
        .inspect_err(|_| sweep(directory, &old))?;
    publish(directory)?;
    sweep(directory, &new);
    Ok(Snapshot::of(directory, new))
}

fn prepare(
    directory: &Path,
    mut manifest: Manifest,
    changes: &[Change],
    progress: Option<&ProgressFn>,
) -> Result<Manifest> {
    let arrays = changes.iter().flat_map(|(_, entry)| entry).flat_map(|entry| &entry.arrays);
    let total = arrays.fold(0u64, |sum, (_, rows)| sum.saturating_add(rows.layout.nbytes() as u64));
    let monitor = Monitor::new(progress, total);
    for (name, entry) in changes {
        let Some(NewEntry { meaning, arrays }) = entry else {
            if manifest.entries_mut().shift_remove(name).is_none() {
                let known = manifest.entries().keys().cloned().collect();
                return Err(Error::MissingKey { path: directory.into(), key: name.clone(), known });
            }
            continue;
        };
        let mut records = Map::new();
        for (role, source) in arrays {
            let (file, layout) = (manifest.new_file(), &source.layout);
            let crc32 = format!("{:08x}", write_array(&directory.join(&file), source, &monitor)?);
            let (dtype, shape) = (layout.dtype().name(), layout.shape());
            let record = json!({"file": file, "dtype": dtype, "shape": shape, "crc32": crc32});
            records.insert(role.to_string(), record);
        }
        let Meaning { kind, encoding, dtype, shape, attributes } = meaning;
        let mut record = json!({
            "kind": kind, "encoding": encoding, "dtype": dtype.name(), "shape": shape, "arrays": records,
        });
        if !attributes.is_empty() {
            record["attributes"] = Value::Object(attributes.clone());
        }
        manifest.entries_mut().insert(name.clone(), record);
    }
    sync(directory)?;
    write_draft(directory, &manifest)?;
    Ok(manifest)
}

/// Writes and syncs a new .npy file, and gives its checksum.
fn write_array(path: &Path, source: &Source, monitor: &Monitor<'_>) -> Result<u32> {
    let failed = |error| Error::at("write", path, error);
    let header = npy::header(source.layout.shape(), source.layout.dtype(), ALIGNMENT)?;
    // Read-only, so that nobody maps it for writing by mistake.
    let file = File::options().write(true).create_new(true).mode(0o444).open(path);
    let (file, sums) = (file.map_err(failed)?, Checksums::default());
    file.write_all_at(&header, 0).map_err(failed)?;
    sums.add(0, &header);
    let sink = FileSink { path, file, start: header.len() as u64, sums, monitor };
    source.decode(&sink)?;
    sink.file.sync_all().map_err(failed)?;
    sink.sums.finish(sink.start + source.layout.nbytes() as u64).ok_or_else(|| source.changed())
}

struct FileSink<'a> {
    path: &'a Path,
    file: File,
    start: u64,
    sums: Checksums,
    monitor: &'a Monitor<'a>,
}

impl Sink for FileSink<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.fill_through_buffer(at, len, write)
    }

    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        let at = self.start + at as u64;
        self.file.write_all_at(bytes, at).map_err(|error| Error::at("write", self.path, error))?;
        self.sums.add(at, bytes);
        self.monitor.advance(bytes.len())
    }
}

fn write_draft(directory: &Path, manifest: &Manifest) -> Result<()> {
    let (path, text) = (directory.join(DRAFT), format!("{:#}\n", manifest.0));
    if text.len() > MOST_MANIFEST_BYTES {
        return Err(invalid!("the manifest would pass its limit, {MOST_MANIFEST_BYTES} bytes"));
    }
    let _ = fs::remove_file(&path);
    File::create_new(&path)
        .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .map_err(|error| Error::at("write", &path, error))
}

fn publish(directory: &Path) -> Result<()> {
    let path = directory.join(MANIFEST);
    fs::rename(directory.join(DRAFT), &path).map_err(|error| Error::at("replace", &path, error))?;
    sync(directory)
}

fn sync(directory: &Path) -> Result<()> {
    let directory = if directory.as_os_str().is_empty() { Path::new(".") } else { directory };
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // Some network file systems cannot sync a directory.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome.map_err(|error| Error::at("sync", directory, error)),
    }
}

/// Removes our own files that `manifest` does not name. What stays is left for the next writer.
fn sweep(directory: &Path, manifest: &Manifest) {
    let wanted = manifest.files();
    for file in fs::read_dir(directory).into_iter().flatten().flatten() {
        if let Some(name) = file.file_name().to_str()
            && (name == DRAFT || is_array_file(name) && !wanted.contains(name))
        {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// The one writer's turn. The kernel ends it if the writer dies.
struct Lock(File);

impl Lock {
    fn take(directory: &Path, progress: Option<&ProgressFn>) -> Result<Self> {
        let failed = |error| Error::at("lock the store", directory, error);
        let file = File::options().append(true).create(true).open(directory.join(LOCK));
        let (file, waiting) = (file.map_err(failed)?, Monitor::new(progress, 0));
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) => waiting.advance(0)?,
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile has the descriptor too.
        let _ = self.0.unlock();
    }
}
