//! A range of host bytes together with whatever keeps it alive.

mod checksums;
mod growing;
mod mapping;
mod side_by_side;
mod sparse;
mod truncation;

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use self::checksums::Checksums;
pub(crate) use self::growing::Growing;
use self::mapping::Mapping;
use self::side_by_side::SideBySide;
pub(crate) use self::truncation::Watch;
use super::access::{FileId, Span};
use super::shared::{SharedPages, Supply, is_sealed};
use super::{Numa, page_size};
use crate::{Error, Result};

/// Where a table's bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Shareable memory that the library allocated.
    Allocated,
    /// A file's own pages.
    Mapped,
    /// Memory that the caller allocated.
    Borrowed,
    /// Read-only memory that this user's other processes get too, when they open the same file.
    Shared,
    /// A file that is read as rows are needed.
    Disk,
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allocated => "allocated",
            Self::Mapped => "mapped",
            Self::Borrowed => "borrowed",
            Self::Shared => "shared",
            Self::Disk => "disk",
        })
    }
}

/// Cheap to clone. It lends no slices, since other clones, devices and processes may write.
#[derive(Clone)]
pub(crate) struct Buffer(Arc<Bytes>);

struct Bytes {
    start: NonNull<u8>,
    len: usize,
    writable: bool,
    file_id: Option<FileId>,
    /// For mapped files that could shrink. It is dropped before the owner unmaps them.
    watch: Option<Watch>,
    owner: Owner,
    /// For the mapped files that have one, each with its bytes.
    checksums: OnceLock<Checksums>,
    /// For a loaded copy of a file: what the error from `flush` tells the user to do instead.
    remedy_for_flush: OnceLock<&'static str>,
}

// SAFETY: every owner is `Send`, and the bytes are reached only under the locks of `access`.
unsafe impl Send for Bytes {}
// SAFETY: as above; every owner is `Sync` too.
unsafe impl Sync for Bytes {}

enum Owner {
    Shared(SharedPages),
    Growing(Arc<Supply>),
    Attached { shared: SharedPages, membership: Option<Box<dyn Send + Sync>> },
    Mapped(Mapping),
    SeveralFiles { _map: SideBySide, sorted_files: Arc<[FileId]> },
    Foreign { _keep_alive: Box<dyn Send + Sync> },
}

impl Buffer {
    fn new(
        start: NonNull<u8>,
        len: usize,
        writable: bool,
        file_id: Option<FileId>,
        owner: Owner,
    ) -> Self {
        let (watch, checksums, remedy_for_flush) = Default::default();
        let bytes =
            Bytes { start, len, writable, file_id, watch, owner, checksums, remedy_for_flush };
        Self(Arc::new(bytes))
    }

    fn watched(mut self, watch: Option<Watch>) -> Self {
        Arc::get_mut(&mut self.0).expect("the buffer is new").watch = watch;
        self
    }

    /// Allocates `len` zeros and lets `fill` write them before anything else can. It takes each
    /// part from the supply first.
    pub(crate) fn allocate(
        len: usize,
        numa: Numa,
        fill: impl FnOnce(&mut [u8], &Supply) -> Result<()>,
    ) -> Result<Self> {
        let supply = Supply::new(len.max(1), numa)?;
        let start = supply.start();
        // SAFETY: the mapping is new, zeroed and at least `len` bytes long, and nobody else has
        // its address or its descriptor yet.
        fill(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), len) }, &supply)?;
        let shared = supply.finish()?;
        let file_id = shared.file.metadata().ok().map(|file| (file.dev(), file.ino()));
        Ok(Self::new(start, len, true, file_id, Owner::Shared(shared)))
    }

    /// Maps, as read-only, the `len` bytes that some process has [allocated](Self::allocate).
    /// `membership` lives as long as they do. Without one they count as this process's own.
    pub(crate) fn attach(
        memory: File,
        len: usize,
        membership: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        Self::attached(memory, len, false, membership)
    }

    fn attached(
        memory: File,
        len: usize,
        writable: bool,
        membership: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        let failed = |error| Error::io("map the shared table", error);
        let metadata = memory.metadata().map_err(failed)?;
        let shared = SharedPages::attach(memory, len.max(1)).map_err(failed)?;
        let (start, file_id) = (shared.pages.start(), Some((metadata.dev(), metadata.ino())));
        Ok(Self::new(start, len, writable, file_id, Owner::Attached { shared, membership }))
    }

    /// Maps `len` bytes of `file` from `offset`. Writes reach the file. Given the file's `path`, a
    /// read-only buffer may let go of the descriptor.
    pub(crate) fn map(
        file: File,
        path: Option<&Path>,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        // Attach another process's whole memfd table as memory, so it keeps its huge pages.
        let is_whole = || offset == 0 && file.metadata().is_ok_and(|file| file.len() == len as u64);
        if writable && len > 0 && is_sealed(&file) && is_whole() {
            return Self::attached(file, len, true, None);
        }
        let (mapping, watch) = Mapping::new(file, path, offset, len, writable)?;
        let (start, file_id) = (mapping.start(), Some(mapping.file_id));
        Ok(Self::new(start, len, writable, file_id, Owner::Mapped(mapping)).watched(watch))
    }

    /// Maps a part of each of several files, read-only, and also gives where each part starts.
    pub(crate) fn map_side_by_side(
        parts: &[Range<u64>],
        mut open: impl FnMut(usize) -> Result<(PathBuf, File)>,
    ) -> Result<(Self, Vec<usize>)> {
        let failed = |error| Error::io(format!("map {} files as one table", parts.len()), error);
        let (mut map, mut places) = (SideBySide::reserve(parts).map_err(failed)?, Vec::new());
        let start = map.start();
        let mut watch = Watch::new(start.addr().get()..start.addr().get() + map.len(), false);
        let mut files = Vec::new();
        for (index, part) in parts.iter().enumerate() {
            let (path, file) = open(index)?;
            watch.add(&path, &file, &[0]);
            places.push(map.add(&file, part).map_err(failed)?);
            files.push(file.metadata().map(|file| (file.dev(), file.ino())).map_err(failed)?);
        }
        files.sort_unstable();
        let len = map.len();
        let owner = Owner::SeveralFiles { _map: map, sorted_files: files.into() };
        Ok((Self::new(start, len, false, None, owner).watched(Some(watch)), places))
    }

    /// # Safety
    /// As for [`HostTensor::from_raw_parts`](crate::HostTensor::from_raw_parts).
    pub(crate) unsafe fn borrow(
        start: NonNull<u8>,
        len: usize,
        writable: bool,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self::new(start, len, writable, None, Owner::Foreign { _keep_alive: owner })
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start().addr()..self.start().addr() + self.0.len
    }

    /// The part `bytes`, counted from the start, as the locks of `access` know it.
    pub(crate) fn span(&self, bytes: Range<usize>) -> Span {
        let start = self.start().addr();
        let addresses = start + bytes.start..start + bytes.end;
        match &self.0.owner {
            Owner::SeveralFiles { sorted_files: files, .. } => {
                Span::of_files(addresses, Arc::clone(files))
            }
            _ => Span::new(addresses, self.0.file_id),
        }
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.0.writable
    }

    pub(crate) fn backing(&self) -> Backing {
        match self.0.owner {
            Owner::Shared(_) | Owner::Growing(_) | Owner::Attached { membership: None, .. } => {
                Backing::Allocated
            }
            Owner::Attached { .. } => Backing::Shared,
            Owner::Mapped(_) | Owner::SeveralFiles { .. } => Backing::Mapped,
            Owner::Foreign { .. } => Backing::Borrowed,
        }
    }

    /// The file behind the bytes, and the offset of the first in it.
    pub(crate) fn file(&self) -> Option<(&File, u64)> {
        match &self.0.owner {
            Owner::Shared(shared) | Owner::Attached { shared, .. } => Some((&shared.file, 0)),
            Owner::Growing(supply) => Some((supply.file(), 0)),
            Owner::Mapped(mapping) => mapping.file(),
            Owner::SeveralFiles { .. } | Owner::Foreign { .. } => None,
        }
    }

    pub(crate) fn huge_page_bytes(&self) -> Option<usize> {
        match &self.0.owner {
            Owner::Shared(shared) => Some(shared.huge_page_bytes),
            _ => None,
        }
    }

    #[inline]
    fn mapping(&self) -> Option<&Mapping> {
        if let Owner::Mapped(mapping) = &self.0.owner { Some(mapping) } else { None }
    }

    /// Whether the bytes are a file that may still need space for some of them.
    #[inline]
    pub(crate) fn is_sparse(&self) -> bool {
        self.mapping().is_some_and(|mapping| mapping.holes.is_some())
    }

    /// Whether even a read needs [`reserve`](Self::reserve) first.
    #[inline]
    pub(crate) fn reads_take_space(&self) -> bool {
        let holes = self.mapping().and_then(|mapping| mapping.holes.as_ref());
        holes.is_some_and(|holes| holes.are_filled_by_reads)
    }

    /// Takes the space that `bytes`, counted from the start, lack in a sparse file.
    pub(crate) fn reserve(&self, bytes: Range<usize>) -> Result<()> {
        self.mapping().map_or(Ok(()), |mapping| mapping.reserve(bytes))
    }

    /// Notes that the bytes are a copy of a file's. `remedy` says how to make writes to them last.
    pub(crate) fn mark_as_loaded(&self, remedy: &'static str) {
        let _ = self.0.remedy_for_flush.set(remedy);
    }

    pub(crate) fn remedy_for_flush(&self) -> Option<&'static str> {
        self.0.remedy_for_flush.get().copied()
    }

    /// Runs `work` on the bytes. If they are a file that is truncated before it ends, that is an
    /// error and not a signal.
    #[inline]
    pub(crate) fn while_intact<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.0.watch {
            Some(watch) => watch.while_intact(work),
            None => work(),
        }
    }

    /// Fails if the bytes are a file that has been truncated, or saved over.
    #[inline]
    pub(crate) fn check_intact(&self) -> Result<()> {
        self.0.watch.as_ref().map_or(Ok(()), Watch::check_files)
    }

    pub(crate) fn watch(&self) -> Option<&Watch> {
        self.0.watch.as_ref()
    }

    pub(crate) fn flush(&self) -> io::Result<()> {
        match &self.0.owner {
            Owner::Mapped(mapping) => mapping.flush(),
            // The memory may be its owner's mapping of a file, such as `np.memmap` makes.
            Owner::Foreign { .. } if self.0.writable && self.0.len > 0 => {
                let lead = self.start().addr() % page_size();
                let first_page = self.start().wrapping_sub(lead).cast();
                // SAFETY: the pages are mapped, since the bytes lie in them, and none is changed.
                match unsafe { libc::msync(first_page, lead + self.0.len, libc::MS_SYNC) } {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            }
            _ => Ok(()),
        }
    }
}
