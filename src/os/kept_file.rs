//! Files that will be wanted again, in a process that may not have a descriptor for each.
//!
//! An open descriptor is the best way to keep a file, since it outlasts the file's name. So files
//! stay open while descriptors are plentiful, and all who keep one file share one descriptor. The
//! rest are opened again by name, and checked to be the same file.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::process::{Resource, getrlimit};

use super::fork::PerProcess;
use super::lock;

/// A device and an inode number, which no other file can have while this one is open.
type Inode = (u64, u64);

static OPEN: PerProcess<Mutex<HashMap<Inode, Weak<Open>>>> = PerProcess::new();

/// Tells a file from a later one of the same name, which may have the same inode number too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    inode: Inode,
    len: u64,
    modified: (i64, i64),
}

impl Identity {
    pub(crate) fn of(file: &Metadata) -> Self {
        let modified = (file.mtime(), file.mtime_nsec());
        Self { inode: (file.dev(), file.ino()), len: file.len(), modified }
    }
}

/// A file for reading. Cheap to clone.
#[derive(Clone)]
pub(crate) struct KeptFile(Arc<Kept>);

struct Kept {
    path: PathBuf,
    identity: Identity,
    open: OnceLock<Arc<Open>>,
}

struct Open {
    file: File,
    inode: Inode,
}

/// How many more files may stay open. Half of the process's descriptors are left to the program.
pub(crate) fn spare_descriptors() -> usize {
    most_open().saturating_sub(lock(OPEN.get()).len())
}

fn has_room_for_table() -> bool {
    let most = most_open() / 2;
    lock(OPEN.get()).len() < most
}

fn most_open() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize) / 2
}

impl KeptFile {
    /// The file that has this name now. It takes no descriptor until it is [held](Self::hold).
    pub(crate) fn named(path: &Path) -> io::Result<Self> {
        Ok(Self::new(path.into(), &fs::metadata(path)?))
    }

    /// Keeps `file`, which was opened as `path`, for a table. A process may have any number of
    /// tables, so they stop holding descriptors early enough to leave some for stores.
    pub(crate) fn for_table(path: &Path, file: File, metadata: &Metadata) -> io::Result<Self> {
        let path = if path.is_absolute() { path.into() } else { std::path::absolute(path)? };
        let kept = Self::new(path, metadata);
        if !kept.is_held() && has_room_for_table() {
            kept.keep_open(file);
        }
        Ok(kept)
    }

    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        let identity = Identity::of(metadata);
        let shared = lock(OPEN.get()).get(&identity.inode).and_then(Weak::upgrade);
        Self(Arc::new(Kept {
            path,
            identity,
            open: shared.map(OnceLock::from).unwrap_or_default(),
        }))
    }

    pub(crate) fn is_held(&self) -> bool {
        self.0.open.get().is_some()
    }

    /// Keeps the file open from now on, unless it is gone or descriptors are short.
    pub(crate) fn hold(&self) -> Option<&File> {
        if !self.is_held() && spare_descriptors() > 0 {
            self.keep_open(self.open().ok()?);
        }
        self.0.open.get().map(|open| &open.file)
    }

    fn keep_open(&self, file: File) {
        let (inode, mut all) = (self.0.identity.inode, lock(OPEN.get()));
        let open = all.get(&inode).and_then(Weak::upgrade);
        let open = open.unwrap_or_else(|| Arc::new(Open { file, inode }));
        all.insert(inode, Arc::downgrade(&open));
        drop(all);
        let _ = self.0.open.set(open);
    }

    /// A descriptor for the caller. A file that has been replaced counts as not found.
    pub(crate) fn open(&self) -> io::Result<File> {
        if let Some(open) = self.0.open.get() {
            return open.file.try_clone();
        }
        // Without the flag, opening a named pipe waits for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.0.path)?;
        match Identity::of(&file.metadata()?) == self.0.identity {
            true => Ok(file),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut all = lock(OPEN.get());
        // Another thread may have opened the file again already.
        if all.get(&self.inode).is_some_and(|open| open.strong_count() == 0) {
            all.remove(&self.inode);
        }
    }
}
