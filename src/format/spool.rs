//! Bytes that are kept on disk for the length of a call.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Input, Source};
use crate::{Error, Layout, Result};

/// A file with no name, so a kill leaves nothing behind. It belongs in the store's own folder, since
/// the system's temporary folder is often memory.
pub(crate) struct Spool {
    file: File,
    folder: PathBuf,
}

impl Spool {
    pub(crate) fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|e| Error::at("write in", folder, e))?;
        Ok(Self { file, folder: folder.into() })
    }

    pub(crate) fn len(&self) -> Result<usize> {
        Ok(self.file.metadata().map_err(|error| self.failed(error))?.len() as usize)
    }

    pub(crate) fn write_at(&self, at: usize, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, at as u64).map_err(|error| self.failed(error))
    }

    pub(crate) fn read_at(&self, at: usize, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, at as u64).map_err(|error| self.failed(error))
    }

    /// The table from byte `start` on, which keeps the file alive. What is never written reads as 0.
    pub(crate) fn table(&self, start: usize, layout: Layout) -> Result<Source> {
        let end = self.len()?.max(start + layout.nbytes());
        let file = self.file.set_len(end as u64).and_then(|()| self.file.try_clone());
        let input = Input::new(&self.folder, file.map_err(|error| self.failed(error))?)?;
        Source::plain(&input, start as u64, layout)
    }

    fn failed(&self, error: std::io::Error) -> Error {
        Error::at("keep a temporary file in", &self.folder, error)
    }
}
