//! Noticing that a mapped file has been truncated, as saving over it does.
//!
//! Truncation discards even the private copies of a file's pages. So a *canary*, a private page
//! that holds a secret, tells of it without a system call. A file that shrinks during a call would
//! end the process with `SIGBUS`: a handler puts zeros in its place, and the call gives an error.

mod handler;

use std::fs::{File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{MmapMut, MmapOptions};

use self::handler::{Catch, Catching};
use crate::memory::page_size;
use crate::{Error, Result};

/// The files behind one range of addresses.
pub(crate) struct Watch {
    rows: Catch,
    files: Vec<WatchedFile>,
}

struct WatchedFile {
    path: PathBuf,
    canaries: Vec<Canary>,
}

struct Canary {
    // Dropped before the page is unmapped.
    _catch: Catch,
    page: MmapMut,
    secret: u64,
}

impl Watch {
    /// `rows` is a mapping that must outlive this. It is empty for files that are not mapped.
    pub(crate) fn new(rows: Range<usize>, writable: bool) -> Self {
        Self { rows: Catch::new(rows, writable), files: Vec::new() }
    }

    /// Adds a file, with a canary in the page of each of `offsets`. Truncation kills those in the
    /// pages that it removes whole.
    pub(crate) fn add(&mut self, path: &Path, file: &File, offsets: &[u64]) {
        self.add_examined(path.into(), file, file.metadata().ok().as_ref(), offsets);
    }

    /// Like [`add`](Self::add), for a caller that has the file's metadata.
    pub(super) fn add_examined(
        &mut self,
        path: PathBuf,
        file: &File,
        metadata: Option<&Metadata>,
        offsets: &[u64],
    ) {
        // A store's files are read-only, and there may be more of them than canaries would fit in
        // the process's mappings.
        let can_change = metadata.is_some_and(|file| !file.permissions().readonly());
        let canaries =
            offsets.iter().filter(|_| can_change).filter_map(|&at| Canary::new(file, at));
        self.files.push(WatchedFile { path, canaries: canaries.collect() });
    }

    /// Runs `work` on the rows, and fails if they are lost before it ends. With several files, the
    /// caller also [checks](Self::check_file) those that it has used.
    #[inline]
    pub(crate) fn while_intact<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let check = || match &self.files[..] {
            [_] => self.check_file(0),
            _ if self.rows.has_caught() => self.check_files().and(Err(self.lost(0))),
            _ => Ok(()),
        };
        check()?;
        let _catching = self.catching();
        let outcome = work();
        check().and(outcome)
    }

    /// For work on several mappings at once, which must then be [checked](Self::check_files).
    #[inline]
    pub(crate) fn catching(&self) -> Catching<'_> {
        self.rows.catching()
    }

    #[inline]
    pub(crate) fn check_file(&self, index: usize) -> Result<()> {
        let is_caught = self.files.len() == 1 && self.rows.has_caught();
        match !is_caught && self.files[index].canaries.iter().all(Canary::is_alive) {
            true => Ok(()),
            false => Err(self.lost(index)),
        }
    }

    pub(crate) fn check_files(&self) -> Result<()> {
        (0..self.files.len()).try_for_each(|index| self.check_file(index))
    }

    pub(crate) fn file_count(&self) -> usize {
        self.files.len()
    }

    #[cold]
    fn lost(&self, index: usize) -> Error {
        let reason = "it has been saved over or truncated since it was opened, or its disk has \
                      failed; open it again. To keep a table's rows whatever becomes of its file, \
                      open it with residency \"load\"";
        Error::format(&self.files[index].path, reason)
    }
}

impl Canary {
    /// `None` if the file system cannot map the file.
    fn new(file: &File, offset: u64) -> Option<Self> {
        let start = offset / page_size() as u64 * page_size() as u64;
        // SAFETY: the page is reached only by volatile accesses, under its `Catch`.
        let mut page =
            unsafe { MmapOptions::new().offset(start).len(page_size()).map_copy(file) }.ok()?;
        let (secret, addresses) = (RandomState::new().hash_one(()) | 1, page.as_ptr_range());
        let catch = Catch::always(addresses.start.addr()..addresses.end.addr());
        // SAFETY: the word is in a writable page, which the handler replaces if it is gone.
        unsafe { page.as_mut_ptr().cast::<u64>().add(place_of(secret)).write_volatile(secret) };
        // On a full tmpfs there may be no page to copy.
        (!catch.has_caught()).then_some(Self { _catch: catch, page, secret })
    }

    #[inline]
    fn is_alive(&self) -> bool {
        let word = self.page.as_ptr().cast::<u64>().wrapping_add(place_of(self.secret));
        // SAFETY: as in `new`.
        unsafe { word.read_volatile() == self.secret }
    }
}

/// Which word of its page holds a secret. A fixed offset would crowd them into a few cache sets.
#[inline]
fn place_of(secret: u64) -> usize {
    (secret >> 55) as usize
}
