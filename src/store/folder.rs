//! A store's directory: the files in it, and the order of writes that makes a change atomic.
//!
//! New arrays, a draft of the manifest and the directory are synced first, all at once. Then the
//! draft is renamed over the old manifest, which is the moment of the change. Unwanted arrays are
//! removed only after the directory has been synced again.

mod claim;

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use self::claim::{CLAIM, Claim};
use super::manifest::{MANIFEST, Manifest, is_array_file};
use super::overlap;
use crate::format::{Monitor, ProgressFn};
use crate::os::fork::{ForkPause, Unforked};
use crate::os::permissions::FileMode;
use crate::os::{lock, stop};
use crate::{Error, Result};

const LOCK: &str = "hostgather.lock";
const DRAFT: &str = "hostgather.json.new";
/// Where the rows of an array start in its file. Direct I/O needs this alignment.
pub(crate) const ROWS_OFFSET: usize = 4096;

/// Makes `directory` a store unless it is one, and says whether it did.
pub(super) fn create(directory: &Path, progress: Option<&ProgressFn>) -> Result<bool> {
    let failed = |error| Error::at("create the store", directory, error);
    let is_store = || directory.join(MANIFEST).exists();
    let missing = count_missing(directory);
    fs::create_dir_all(directory).map_err(failed)?;
    let mut files = fs::read_dir(directory).map_err(failed)?.flatten().map(|f| f.file_name());
    if files.any(|name| ![LOCK, CLAIM, DRAFT, "lost+found"].iter().any(|own| name == *own))
        && !is_store()
    {
        return Err(failed(io::Error::from_raw_os_error(libc::ENOTEMPTY)));
    }
    let folder = LockedFolder::wait_for(directory, progress)?;
    if is_store() {
        return Ok(false);
    }
    folder.write_draft(&Manifest::empty().to_text()?)?;
    folder.publish()?;
    directory.ancestors().skip(1).take(missing).try_for_each(sync)?;
    Ok(true)
}

/// How many folders it would take to make `directory`.
pub(super) fn count_missing(directory: &Path) -> usize {
    directory.ancestors().take_while(|folder| !folder.exists()).count()
}

/// Undoes [`create`], which made `new_folders`, unless some writer has used the store since.
#[cfg(feature = "cli")]
pub(super) fn remove_if_empty(directory: &Path, new_folders: usize) {
    let Ok(locked) = LockedFolder::wait_for(directory, None) else { return };
    // Only a store's next writer would clear away the arrays of a change that failed.
    let is_array = |file: fs::DirEntry| file.file_name().to_str().is_some_and(is_array_file);
    let has_no_array = fs::read_dir(directory).is_ok_and(|files| !files.flatten().any(is_array));
    if has_no_array
        && Manifest::read(directory, None).is_ok_and(|now| now.entries.iter().next().is_none())
    {
        let _ = [MANIFEST, LOCK].map(|file| fs::remove_file(directory.join(file)));
        drop(locked);
        let _ = directory.ancestors().take(new_folders).try_for_each(fs::remove_dir);
    }
}

/// Makes the file for an array, with the `mode` of the one that it replaces. That of a new entry is
/// no more open than the manifest. It is read-only, so that nobody maps it for writing by mistake.
pub(super) fn create_array(directory: &Path, name: &str, mode: Option<FileMode>) -> Result<File> {
    let path = directory.join(name);
    let created = match mode {
        Some(mode) => mode.read_only().create(&path),
        None => directory.join(MANIFEST).metadata().and_then(|manifest| {
            File::options().write(true).create_new(true).mode(manifest.mode() & 0o444).open(&path)
        }),
    };
    created.map_err(|error| Error::at("write", &path, error))
}

/// The directory, during one writer's turn. The kernel ends the turn if the writer dies.
pub(super) struct LockedFolder<'a> {
    directory: &'a Path,
    lock: Unforked<File>,
    claim: Option<Claim>,
}

impl<'a> LockedFolder<'a> {
    pub(super) fn wait_for(directory: &'a Path, progress: Option<&ProgressFn>) -> Result<Self> {
        let failed = |error| Error::at("lock the store", directory, error);
        let pause = ForkPause::begin();
        let file = File::options().append(true).create(true).open(directory.join(LOCK));
        let (lock, waiting) = (pause.list(file.map_err(failed)?), Monitor::new(progress, 0));
        let sleep = || {
            stop::check().and_then(|()| waiting.advance(0))?;
            std::thread::sleep(Duration::from_millis(5));
            Ok(())
        };
        while let Err(refusal) = lock.try_lock() {
            match refusal {
                TryLockError::WouldBlock => sleep()?,
                TryLockError::Error(error) => return Err(failed(error)),
            }
        }
        let mut folder = Self { directory, lock, claim: None };
        folder.claim = Some(Claim::wait_for(directory, sleep)?);
        Ok(folder)
    }

    pub(super) fn write_draft(&self, text: &[u8]) -> Result<()> {
        self.try_draft(text).map_err(|error| Error::at("write", &self.directory.join(DRAFT), error))
    }

    /// Like [`write_draft`](Self::write_draft), but on a full disk it uses the space set aside.
    pub(super) fn write_draft_to_free_space(&self, text: &[u8]) -> Result<()> {
        let is_full = |error: io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        match self.try_draft(text).map_err(is_full) {
            Ok(()) => return Ok(()),
            Err(true) => _ = self.lock.set_len(0),
            Err(false) => {}
        }
        self.write_draft(text)
    }

    /// Reserves disk space for a draft manifest in the lock file, so that a deletion works on a
    /// full disk. If there is no room, the next writer tries again.
    pub(super) fn set_space_aside(&self, manifest_len: usize) {
        let held = self.lock.metadata().map_or(0, |lock| lock.len());
        let missing = (manifest_len as u64).next_multiple_of(16 << 10).saturating_sub(held);
        let _ = io::copy(&mut io::repeat(0).take(missing), &mut &*self.lock);
    }

    fn try_draft(&self, text: &[u8]) -> io::Result<()> {
        let path = self.directory.join(DRAFT);
        let _ = fs::remove_file(&path);
        let mut file = match self.directory.join(MANIFEST).metadata() {
            Ok(old) => FileMode::of(&old).create(&path),
            Err(_) => File::create_new(&path),
        }?;
        file.write_all(text)?;
        file.sync_all()
    }

    /// Makes the draft the manifest.
    pub(super) fn publish(&self) -> Result<()> {
        let (draft, path) = (self.directory.join(DRAFT), self.directory.join(MANIFEST));
        // Freeing the old manifest can wait for the disk too. Held open, it is freed beside the
        // sync and not inside the rename.
        let old = Mutex::new(File::open(&path).ok());
        fs::rename(draft, &path).map_err(|error| Error::at("replace", &path, error))?;
        overlap::for_each(2, |step| {
            if step == 0 {
                return sync(self.directory);
            }
            *lock(&old) = None;
            Ok(())
        })
    }

    /// Removes arrays that the manifest which was just published no longer names.
    pub(super) fn remove(&self, files: &[&str]) {
        let remove = |index: usize| Ok(_ = fs::remove_file(self.directory.join(files[index])));
        let _ = overlap::for_each(files.len(), remove);
    }

    /// Whether a writer may have left files since `manifest` was published.
    pub(super) fn may_have_leftovers(&self, manifest: &Manifest) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.follows_dead_writer)
            || self.directory.join(manifest.next_file_name()).exists()
    }

    /// Removes what a change that failed has written.
    pub(super) fn discard(&self, new_files: &[String]) {
        for file in new_files.iter().map(String::as_str).chain([DRAFT]) {
            let _ = fs::remove_file(self.directory.join(file));
        }
    }

    /// Removes our own files that `manifest` does not name. What stays is left for the next writer.
    pub(super) fn sweep(&self, manifest: &Manifest) {
        let wanted: HashSet<_> = manifest.file_names().collect();
        let is_leftover =
            |name: &str| name == DRAFT || is_array_file(name) && !wanted.contains(name);
        let files = fs::read_dir(self.directory).into_iter().flatten().flatten();
        let mut leftovers =
            files.filter(|file| file.file_name().to_str().is_some_and(is_leftover)).peekable();
        // Sync first: a killed writer may have renamed without syncing, and a crash would then
        // bring back the old manifest, which needs these files.
        if leftovers.peek().is_some() && sync(self.directory).is_ok() {
            leftovers.for_each(|file| _ = fs::remove_file(file.path()));
        }
    }
}

impl Drop for LockedFolder<'_> {
    fn drop(&mut self) {
        self.claim = None;
        // Unlock explicitly: a child that is being spawned briefly shares the descriptor, and so
        // the lock.
        let _ = self.lock.unlock();
    }
}

pub(super) fn sync(directory: &Path) -> Result<()> {
    let directory = if directory.as_os_str().is_empty() { Path::new(".") } else { directory };
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // Some network file systems cannot sync a directory.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome.map_err(|error| Error::at("sync", directory, error)),
    }
}
