//! A part of one file, mapped.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};

use super::Watch;
use super::sparse::Holes;
use crate::error::invalid;
use crate::memory::access::FileId;
use crate::memory::shared::is_sealed;
use crate::os::kept_file::KeptFile;
use crate::{Error, Result};

pub(super) struct Mapping {
    map: MmapRaw,
    file: MappedFile,
    offset: u64,
    pub file_id: FileId,
    pub holes: Option<Holes>,
}

enum MappedFile {
    Writable(File),
    ReadOnly(File),
    /// Read-only, and perhaps without a descriptor.
    Kept(KeptFile),
}

impl Mapping {
    /// Maps `len` bytes of `file` from `offset`. Given the file's `path`, a read-only mapping may
    /// let go of the descriptor.
    pub(super) fn new(
        file: File,
        path: Option<&Path>,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> Result<(Self, Option<Watch>)> {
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
            let refusal = io::Error::from_raw_os_error(libc::EACCES);
            return Err(Error::io("map the file for writing", refusal));
        }
        let (mut options, is_sealed) = (MmapOptions::new(), is_sealed(&file));
        options.offset(offset).len(len);
        let map = match writable {
            true => options.map_raw(&file),
            // A sealed file is our own shared memory, handed to a child. Map it writable if
            // possible, since many GPUs pin only writable pages.
            false if is_sealed => {
                options.map_raw(&file).or_else(|_| options.map_raw_read_only(&file))
            }
            false => options.map_raw_read_only(&file),
        };
        let (map, holes) =
            (map.map_err(failed)?, Holes::of(&file, &metadata, (offset, len), writable)?);
        let watch = (len > 0 && !is_sealed).then(|| {
            let link = || fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
            let name = path.map_or_else(|| link().unwrap_or_default(), Path::to_owned);
            let start = map.as_ptr().addr();
            let mut watch = Watch::new(start..start + len, writable);
            // The first canary dies when the file is saved over, and can be read without a fault.
            watch.add_examined(name, &file, Some(&metadata), &[0, offset + len as u64 - 1]);
            watch
        });
        let file = match (writable, path) {
            (true, _) => MappedFile::Writable(file),
            (false, None) => MappedFile::ReadOnly(file),
            (false, Some(path)) => {
                MappedFile::Kept(KeptFile::for_table(path, file, &metadata).map_err(failed)?)
            }
        };
        Ok((Self { map, file, offset, file_id: (metadata.dev(), metadata.ino()), holes }, watch))
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        NonNull::new(self.map.as_mut_ptr()).expect("mmap does not return null")
    }

    /// The file, if it can still be had, and the offset of the mapping in it.
    pub(super) fn file(&self) -> Option<(&File, u64)> {
        match &self.file {
            MappedFile::Writable(file) | MappedFile::ReadOnly(file) => Some((file, self.offset)),
            MappedFile::Kept(file) => Some((file.hold()?, self.offset)),
        }
    }

    fn writable_file(&self) -> Option<&File> {
        if let MappedFile::Writable(file) = &self.file { Some(file) } else { None }
    }

    pub(super) fn reserve(&self, bytes: Range<usize>) -> Result<()> {
        let reserve = |holes: &Holes| holes.reserve(&self.map, self.writable_file(), bytes);
        self.holes.as_ref().map_or(Ok(()), reserve)
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        let Some(file) = self.writable_file().filter(|_| self.map.len() > 0) else { return Ok(()) };
        touch(file);
        self.map.flush()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.writable_file().inspect(|file| touch(file));
    }
}

/// Marks the file as changed, which a write to a page that is already dirty does not. Shared
/// residency tells a file's versions apart by that mark.
fn touch(file: &File) {
    // SAFETY: the descriptor is open, and null times stand for now.
    unsafe { libc::futimens(file.as_raw_fd(), std::ptr::null()) };
}
