//! Mapped files with holes.
//!
//! A hole gets its space when it is first written, and on a full disk the kernel can answer that
//! write only with `SIGBUS`. Asking for the page beforehand turns this into an error.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{Advice, MmapRaw};
use rustix::fs::{FallocateFlags, fallocate, fstatfs};

use crate::memory::{fallible, page_size};
use crate::os::stop;
use crate::{Error, Result};

/// The most that one system call reserves, so that a long range can be interrupted.
const STEP_BYTES: usize = 32 << 20;

pub(super) struct Holes {
    /// Where the mapping starts in its file.
    offset: u64,
    writable: bool,
    /// On tmpfs, reading a hole takes space too.
    pub are_filled_by_reads: bool,
    page_size: usize,
    /// A bit for each page of the mapping, set once the page has its space.
    reserved: Vec<AtomicU64>,
}

impl Holes {
    /// `None` if no use of these `len` bytes of `file` can need more space.
    pub(super) fn of(
        file: &File,
        metadata: &Metadata,
        (offset, len): (u64, usize),
        writable: bool,
    ) -> Result<Option<Self>> {
        if metadata.blocks() * 512 >= metadata.len() {
            return Ok(None);
        }
        let are_filled_by_reads = fstatfs(file).is_ok_and(|fs| fs.f_type == libc::TMPFS_MAGIC);
        if !writable && !are_filled_by_reads {
            return Ok(None);
        }
        let page_size = page_size();
        let words = (len / page_size + 2).div_ceil(64);
        let reserved = fallible::collect((0..words).map(|_| AtomicU64::new(0)))?;
        Ok(Some(Self { offset, writable, are_filled_by_reads, page_size, reserved }))
    }

    /// Takes the space for `bytes` of the mapping. A writable one comes with its `file`.
    pub(super) fn reserve(
        &self,
        map: &MmapRaw,
        file: Option<&File>,
        bytes: Range<usize>,
    ) -> Result<()> {
        let lead = self.offset as usize % self.page_size;
        let bit = |page: usize| (&self.reserved[page / 64], 1 << (page % 64));
        for start in bytes.clone().step_by(STEP_BYTES) {
            let end = bytes.end.min(start + STEP_BYTES);
            let pages = (lead + start) / self.page_size..(lead + end).div_ceil(self.page_size);
            if pages.clone().map(bit).any(|(word, bit)| word.load(Relaxed) & bit == 0) {
                stop::check()?;
                self.fill(map, file, start..end).map_err(|error| {
                    Error::io("find space for the rows of a sparse file", error)
                })?;
                pages.map(bit).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
            }
        }
        Ok(())
    }

    /// Faults the pages in, which takes all that a real access would. That may be more than the
    /// pages themselves, where the file system caches larger units.
    fn fill(&self, map: &MmapRaw, file: Option<&File>, bytes: Range<usize>) -> io::Result<()> {
        let advice = if self.writable { Advice::PopulateWrite } else { Advice::PopulateRead };
        let Err(error) = map.advise_range(advice, bytes.start, bytes.len()) else { return Ok(()) };
        match (error.raw_os_error(), file.filter(|_| self.writable)) {
            // A real access would have got `SIGBUS`, which here means a full disk.
            (Some(libc::EFAULT), _) => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
            // Before Linux 5.14, the file system has to be asked directly.
            (Some(libc::EINVAL), Some(file)) => {
                let page = self.page_size as u64;
                let start = (self.offset + bytes.start as u64) / page * page;
                let end = (self.offset + bytes.end as u64).next_multiple_of(page);
                match fallocate(file, FallocateFlags::KEEP_SIZE, start, end - start) {
                    Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
                    outcome => Ok(outcome?),
                }
            }
            (Some(libc::EINVAL), None) => Ok(()),
            _ => Err(error),
        }
    }
}
