//! An open file that knows its name, and that any number of threads can read.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::Stamp;
use crate::memory::fallible;
use crate::{Error, Result};

/// Cheap to clone. Reads carry their own offsets, so clones and forked children do not interfere.
#[derive(Clone)]
pub(crate) struct Input {
    path: Arc<PathBuf>,
    file: Arc<File>,
    len: u64,
}

impl Input {
    pub(crate) fn open(path: &Path, writable: bool) -> Result<Self> {
        let mut options = File::options();
        // Without the flag, opening a named pipe waits for a writer.
        options.read(true).write(writable).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).map_err(|error| Error::at("open", path, error))?;
        Self::new(path, file)
    }

    pub(crate) fn new(path: &Path, file: File) -> Result<Self> {
        let metadata = file.metadata().map_err(|error| Error::at("examine", path, error))?;
        if !metadata.is_file() {
            return Err(Error::format(path, "not a regular file; save a pipe's output first"));
        }
        Ok(Self { path: Arc::new(path.into()), file: Arc::new(file), len: metadata.len() })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// The size when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The file as it is now.
    pub(super) fn stamp(&self) -> Result<Stamp> {
        let metadata = self.file.metadata().map_err(|e| Error::at("examine", &self.path, e))?;
        Ok(Stamp::of(&metadata))
    }

    pub(super) fn has_extension(&self, extensions: &[&str]) -> bool {
        let own = self.path.extension().unwrap_or_default();
        extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension))
    }

    /// The first `most` bytes, or all of a shorter file.
    pub(crate) fn head(&self, most: usize) -> Result<Vec<u8>> {
        self.bytes(0, most.min(self.len as usize))
    }

    /// Checks the range against the file before it allocates.
    pub(crate) fn bytes(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.check_holds(offset, len as u64)?;
        let mut bytes = fallible::zeroed(len)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn check_holds(&self, offset: u64, len: u64) -> Result<()> {
        if offset.saturating_add(len) <= self.len {
            return Ok(());
        }
        Err(self.damaged(format!(
            "truncated: {len} bytes are declared at byte {offset}, but the file ends at byte {}",
            self.len
        )))
    }

    pub(crate) fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, offset).map_err(|error| self.failed(error))
    }

    /// Reads `bytes` in order.
    pub(crate) fn reader(&self, bytes: Range<u64>) -> Reader {
        Reader { file: Arc::clone(&self.file), rest: bytes }
    }

    pub(super) fn is_gzipped(&self) -> bool {
        self.head(2).is_ok_and(|head| head == [0x1f, 0x8b])
    }

    /// Reads the whole file in order, unpacking it if it is gzipped.
    pub(super) fn unzipped(&self) -> Box<dyn Read + Send> {
        let file = self.reader(0..self.len);
        match self.is_gzipped() {
            true => Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, file))),
            false => Box::new(file),
        }
    }

    pub(crate) fn damaged(&self, reason: impl ToString) -> Error {
        Error::format(&self.path, reason)
    }

    /// Tells the system's errors from those that a decoder raises about the bytes.
    pub(crate) fn failed(&self, error: io::Error) -> Error {
        match (error.raw_os_error(), error.kind()) {
            (Some(_), _) => Error::at("read", &self.path, error),
            (None, io::ErrorKind::UnexpectedEof) => self.damaged("truncated: the data ends early"),
            (None, _) => self.damaged(error),
        }
    }
}

/// A cursor of its own over a shared file.
#[derive(Clone)]
pub(crate) struct Reader {
    file: Arc<File>,
    rest: Range<u64>,
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let most = out.len().min(self.rest.end.saturating_sub(self.rest.start) as usize);
        if most == 0 {
            return Ok(0);
        }
        let count = self.file.read_at(&mut out[..most], self.rest.start)?;
        self.rest.start += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.rest.end.checked_add_signed(step),
            SeekFrom::Current(step) => self.rest.start.checked_add_signed(step),
        };
        self.rest.start = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.rest.start)
    }
}
