//! Telling a table's file from a later one of the same name.
//!
//! A file that is renamed into place has a new inode. One that is saved over, as by `np.save`, does
//! not, and its header may be the same too. So the header of a .npy file that is trained gets a
//! mark, which any writer erases: its closing brace moves into the padding.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use xxhash_rust::xxh3::xxh3_64;

use crate::os::fork::{ForkPause, Unforked};
use crate::os::permissions::FileMode;
use crate::os::stop;
use crate::store::ROWS_OFFSET;
use crate::{Error, Result};

/// The magic text, the version and the length that start a .npy file, in any of its versions.
const PREAMBLE_BYTES: usize = 12;

/// A table's file, while no other process opens its optimiser's state.
pub(super) struct TableFile<'a> {
    path: &'a Path,
    file: Unforked<File>,
}

impl<'a> TableFile<'a> {
    pub(super) fn lock(path: &'a Path) -> Result<Self> {
        let pause = ForkPause::begin();
        let file = File::options().read(true).write(true).open(path);
        let file = pause.list(file.map_err(|error| Error::at("open", path, error))?);
        // A file system that has no locks gives another error, and is used without them.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            stop::check()?;
            thread::sleep(Duration::from_millis(2));
        }
        Ok(Self { path, file })
    }

    pub(super) fn mode(&self) -> Result<FileMode> {
        let metadata = self.file.metadata().map_err(|error| Error::at("read", self.path, error))?;
        Ok(FileMode::of(&metadata))
    }

    /// Never 0, and the same for all files that are not .npy.
    pub(super) fn header_hash(&self) -> Result<u64> {
        Ok(xxh3_64(&self.header()?) | 1)
    }

    /// Leaves alone a header that has a mark already, or no room for one.
    pub(super) fn mark_header(&self) -> Result<()> {
        let header = self.header()?;
        let text = header.trim_ascii_end();
        let padding = header.len() - text.len();
        if !text.ends_with(b"}") || text.ends_with(b"  }") || padding < 3 {
            return Ok(());
        }
        let distance = 2 + RandomState::new().hash_one(()) as usize % (padding - 2);
        let moved = [&b" ".repeat(distance)[..], b"}"].concat();
        let written = self.file.write_all_at(&moved, text.len() as u64 - 1);
        written.map_err(|error| Error::at("write", self.path, error))
    }

    /// The header with its newline. Empty if the file is not .npy.
    fn header(&self) -> Result<Vec<u8>> {
        let mut start = vec![0; ROWS_OFFSET];
        let len = self.file.read_at(&mut start, 0).map_err(|e| Error::at("read", self.path, e))?;
        let newline = (PREAMBLE_BYTES..len).find(|&at| start[at] == b'\n');
        let end = newline.filter(|_| start.starts_with(b"\x93NUMPY"));
        start.truncate(end.map_or(0, |end| end + 1));
        Ok(start)
    }
}

impl Drop for TableFile<'_> {
    fn drop(&mut self) {
        // Unlock explicitly: a child that is being spawned briefly shares the descriptor, and so
        // the lock.
        let _ = self.file.unlock();
    }
}

/// A number that changes when a file is replaced by another of the same name.
pub(super) fn identity(path: &Path) -> Result<u64> {
    let file = fs::metadata(path).map_err(|error| Error::at("read", path, error))?;
    let age = file.created().ok().and_then(|created| created.duration_since(UNIX_EPOCH).ok());
    Ok(file.ino().rotate_left(32) ^ age.map_or(0, |age| age.as_nanos() as u64))
}
