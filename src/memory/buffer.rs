//! A range of host bytes together with whatever keeps it alive.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use super::Numa;
use super::access::{FileId, Span};
use super::shared::{SharedPages, Supply, is_sealed};
use crate::error::invalid;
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
    owner: Owner,
}

// SAFETY: every owner is `Send`, and the bytes are reached only under the locks of `access`.
unsafe impl Send for Bytes {}
// SAFETY: as above; every owner is `Sync` too.
unsafe impl Sync for Bytes {}

enum Owner {
    Shared(SharedPages),
    Attached { shared: SharedPages, membership: Option<Box<dyn Send + Sync>> },
    Mapped { map: MmapRaw, file: File, offset: u64 },
    Foreign { _keep_alive: Box<dyn Send + Sync> },
}

impl Buffer {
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
        let metadata = shared.file.metadata();
        Ok(Self(Arc::new(Bytes {
            start,
            len,
            writable: true,
            file_id: metadata.ok().map(|file| (file.dev(), file.ino())),
            owner: Owner::Shared(shared),
        })))
    }

    /// Maps, as read-only, the `len` bytes that some process has [allocated](Self::allocate).
    /// `membership` lives as long as they do. Without one they count as this process's own.
    pub(crate) fn attach(
        memory: File,
        len: usize,
        membership: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        let failed = |error| Error::io("map the shared table", error);
        let metadata = memory.metadata().map_err(failed)?;
        let shared = SharedPages::attach(memory, len.max(1)).map_err(failed)?;
        Ok(Self(Arc::new(Bytes {
            start: shared.pages.start(),
            len,
            writable: false,
            file_id: Some((metadata.dev(), metadata.ino())),
            owner: Owner::Attached { shared, membership },
        })))
    }

    /// Maps `len` bytes of `file` from `offset`. Writes reach the file.
    pub(crate) fn map(file: File, offset: u64, len: usize, writable: bool) -> Result<Self> {
        let failed = |error| Error::io("map the file", error);
        let metadata = file.metadata().map_err(failed)?;
        if offset.saturating_add(len as u64) > metadata.len() {
            let size = metadata.len();
            return Err(invalid!(
                "{len} bytes from offset {offset} do not fit a file of {size} bytes"
            ));
        }
        // The system lets root write anything, but readers of a store count on its files' mode.
        if writable && metadata.permissions().readonly() {
            return Err(Error::io(
                "map the file for writing",
                io::Error::from_raw_os_error(libc::EACCES),
            ));
        }
        let mut options = MmapOptions::new();
        options.offset(offset).len(len);
        let map = match writable {
            true => options.map_raw(&file),
            // Many GPUs pin only writable pages. This is a shared table, handed to a child.
            false if is_sealed(&file) => {
                options.map_raw(&file).or_else(|_| options.map_raw_read_only(&file))
            }
            false => options.map_raw_read_only(&file),
        }
        .map_err(failed)?;
        Ok(Self(Arc::new(Bytes {
            start: NonNull::new(map.as_mut_ptr()).expect("mmap does not return null"),
            len,
            writable,
            file_id: Some((metadata.dev(), metadata.ino())),
            owner: Owner::Mapped { map, file, offset },
        })))
    }

    /// # Safety
    /// As for [`HostTensor::from_raw_parts`](crate::HostTensor::from_raw_parts).
    pub(crate) unsafe fn borrow(
        start: NonNull<u8>,
        len: usize,
        writable: bool,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self(Arc::new(Bytes {
            start,
            len,
            writable,
            file_id: None,
            owner: Owner::Foreign { _keep_alive: owner },
        }))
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
        Span::new(start + bytes.start..start + bytes.end, self.0.file_id)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.0.writable
    }

    pub(crate) fn backing(&self) -> Backing {
        match self.0.owner {
            Owner::Shared(_) | Owner::Attached { membership: None, .. } => Backing::Allocated,
            Owner::Attached { .. } => Backing::Shared,
            Owner::Mapped { .. } => Backing::Mapped,
            Owner::Foreign { .. } => Backing::Borrowed,
        }
    }

    /// The file behind the bytes, and the offset of the first in it.
    pub(crate) fn file(&self) -> Option<(&File, u64)> {
        match &self.0.owner {
            Owner::Shared(shared) | Owner::Attached { shared, .. } => Some((&shared.file, 0)),
            Owner::Mapped { file, offset, .. } => Some((file, *offset)),
            Owner::Foreign { .. } => None,
        }
    }

    pub(crate) fn huge_page_bytes(&self) -> Option<usize> {
        match &self.0.owner {
            Owner::Shared(shared) => Some(shared.huge_page_bytes),
            _ => None,
        }
    }

    pub(crate) fn flush(&self) -> io::Result<()> {
        match &self.0.owner {
            Owner::Mapped { map, file, .. } if self.0.writable && self.0.len > 0 => {
                touch(file);
                map.flush()
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        if let (Owner::Mapped { file, .. }, true) = (&self.owner, self.writable) {
            touch(file);
        }
    }
}

/// Marks the file as changed, which a write to a page that is already dirty does not. Shared
/// residency tells a file's versions apart by that mark.
fn touch(file: &File) {
    // SAFETY: the descriptor is open, and null times stand for now.
    unsafe { libc::futimens(file.as_raw_fd(), std::ptr::null()) };
}
