//! Tables that are a file's own pages.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::HostTensor;
use crate::error::invalid;
use crate::memory::{Backing, Buffer};
use crate::tensor::{Layout, NO_ROW};
use crate::{Error, Result};

impl HostTensor {
    /// Maps the rows that `file` holds from `offset` on. If `writable`, writes reach the file.
    ///
    /// Changes that other programs make to the file show in the table. Once they have truncated it,
    /// as saving over it does, calls on the table give [`Error::Format`].
    ///
    /// ```
    /// use hostgather::{DType, HostTensor, Layout, UnifiedTensor};
    ///
    /// let file = tempfile::tempfile().unwrap();
    /// file.set_len(8).unwrap();
    /// let table = HostTensor::map_file(file, 0, Layout::new(&[2], DType::I32)?, true)?;
    /// UnifiedTensor::from(table.clone()).write(&[1], &[7])?;
    /// table.flush()?;
    /// assert_eq!(table.to_vec::<i32>()?, [0, 7]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the rows end after the file does. [`Error::Io`] if the file
    /// cannot be mapped, as when `writable` is asked of one that is read-only.
    pub fn map_file(file: File, offset: u64, layout: Layout, writable: bool) -> Result<Self> {
        Ok(Self::whole(Buffer::map(file, None, offset, layout.extent(), writable)?, layout))
    }

    /// Like [`map_file`](Self::map_file), read-only. The table may do without a descriptor, since
    /// it can open `path` again, so a process can have any number of these.
    pub(crate) fn map_path(path: &Path, file: &File, offset: u64, layout: Layout) -> Result<Self> {
        let file = file.try_clone().map_err(|error| Error::io("map the file", error))?;
        Ok(Self::whole(Buffer::map(file, Some(path), offset, layout.extent(), false)?, layout))
    }

    /// Waits until the writes to a mapped file are on disk.
    ///
    /// A table that never came from a file has nothing to wait for.
    ///
    /// See the example on [`map_file`](Self::map_file).
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be written, and [`Error::Format`] if it has been saved over.
    /// [`Error::InvalidArgument`] for a loaded copy of a file, since its writes cannot reach that.
    pub fn flush(&self) -> Result<()> {
        if let Some(remedy) = self.buffer.remedy_for_flush().filter(|_| self.is_writable()) {
            return Err(invalid!(
                "flush cannot save this table, which is a copy in memory; {remedy}"
            ));
        }
        self.buffer.check_intact()?;
        (self.buffer.flush()).map_err(|error| Error::io("flush the table to its file", error))
    }

    /// The descriptor and offset with which another process can [map](Self::map_file) the same
    /// memory. A borrowed table has none, and a mapped one may not once descriptors run short.
    pub fn shared_fd(&self) -> Option<(BorrowedFd<'_>, u64)> {
        let (file, offset) = self.buffer.file()?;
        Some((file.as_fd(), offset + self.offset as u64))
    }

    /// The name that the mapped file has now, if it has one.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        let (file, _) = self.buffer.file().filter(|_| self.backing() == Backing::Mapped)?;
        file.metadata().ok().filter(|file| file.nlink() > 0)?;
        std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
    }

    /// Takes the disk space that `rows` lack, if the file is sparse. Every write by the CPU calls
    /// this first, so that a full disk is an error and not a signal.
    #[inline]
    pub(crate) fn reserve_rows(&self, rows: &[u64]) -> Result<()> {
        if !self.buffer.is_sparse() {
            return Ok(());
        }
        let mut rows = rows.iter().filter(|&&row| row != NO_ROW).map(|&row| row as usize);
        rows.try_for_each(|row| self.reserve_range(row..row + 1))
    }

    /// Call it before reading every row. It reserves the space that reading a sparse file's holes
    /// takes, and verifies the file's checksum.
    pub(super) fn prepare_to_read_all(&self) -> Result<()> {
        if self.buffer.reads_take_space() {
            self.reserve_range(0..self.layout.rows())?;
        }
        self.verify_checksum()
    }

    /// If the rows are most of a mapped file that has a checksum, checks that, once.
    pub(crate) fn verify_checksum(&self) -> Result<()> {
        self.buffer.verify(self.offset..self.offset + self.layout.extent())
    }

    /// Like `reserve_rows`, for a range of rows.
    pub(crate) fn reserve_range(&self, rows: Range<usize>) -> Result<()> {
        let end = rows.end.min(self.layout.rows());
        if rows.start >= end {
            return Ok(());
        }
        let start_of = |row| self.offset + row * self.layout.row_stride();
        self.buffer.reserve(start_of(rows.start)..start_of(end - 1) + self.layout.row_bytes())
    }
}
