//! One of the files of a table on disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{Advice, AtFlags, StatxFlags};

use super::plan::MOST_READ;
use crate::memory::{Pooled, RecordedSum, Watch};
use crate::{Error, Result};

/// It takes one descriptor, and a second only if direct reads turn out not to be enough.
pub(crate) struct DiskFile {
    pub(super) path: PathBuf,
    /// The bytes that hold rows, in the table's order.
    pub(super) rows: Vec<Range<u64>>,
    /// What each read's offset and length must be a multiple of.
    pub(super) alignment: usize,
    pub(super) refusal_of_direct: Option<io::Error>,
    /// Direct, unless that was refused.
    first: File,
    buffered: OnceLock<File>,
    pub(super) watch: Watch,
    /// Of the first range of `rows`.
    pub(super) checksum: OnceLock<RecordedSum>,
}

impl DiskFile {
    pub(crate) fn open(
        path: &Path,
        file: &File,
        rows: Vec<Range<u64>>,
        checksum: Option<RecordedSum>,
    ) -> Result<Self> {
        let mut watch = Watch::new(0..0, false);
        watch.add(path, file, &[0]);
        let (first, alignment, refusal_of_direct) = match reopen(file, libc::O_DIRECT) {
            Ok(direct) => {
                let alignment = direct_alignment(&direct);
                (direct, alignment, None)
            }
            Err(refusal) => {
                let buffered = reopen_buffered(file).or_else(|_| file.try_clone());
                (buffered.map_err(|error| Error::at("open", path, error))?, 1, Some(refusal))
            }
        };
        let checksum = checksum.map(OnceLock::from).unwrap_or_default();
        let (path, buffered) = (path.into(), OnceLock::new());
        Ok(Self { path, rows, alignment, refusal_of_direct, first, buffered, watch, checksum })
    }

    /// Reads up to `budget` more bytes of the rows towards checking their checksum, if they have one.
    pub(super) fn verify_checksum(&self, budget: &mut usize) -> Result<()> {
        let (Some(checksum), Some(rows)) = (self.checksum.get(), self.rows.first()) else {
            return Ok(());
        };
        if let Some(outcome) = checksum.outcome() {
            return outcome;
        } else if *budget == 0 {
            return Ok(());
        }
        let failed = |error| Error::at("read", &self.path, error);
        let file = reopen(&self.first, 0).map_err(failed)?;
        checksum.verify((rows.end - rows.start) as usize, budget, |part, hasher| {
            let mut bytes = Pooled::take(part.len())?;
            file.read_exact_at(bytes.bytes_mut(), rows.start + part.start as u64)
                .map_err(failed)?;
            hasher.update(bytes.bytes());
            Ok(())
        })
    }

    /// For aligned reads.
    pub(super) fn first(&self) -> &File {
        &self.first
    }

    /// For reads through the page cache.
    pub(super) fn buffered(&self) -> io::Result<&File> {
        match (self.buffered.get(), &self.refusal_of_direct) {
            (Some(buffered), _) => Ok(buffered),
            (None, Some(_)) => Ok(&self.first),
            (None, None) => {
                reopen_buffered(&self.first).map(|file| self.buffered.get_or_init(|| file))
            }
        }
    }
}

/// Opens `file` again with other flags. Its name may be another file's by now, and `dup` would
/// share the flags.
fn reopen(file: &File, flags: i32) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(flags)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

fn reopen_buffered(file: &File) -> io::Result<File> {
    reopen(file, 0).inspect(|own| _ = rustix::fs::fadvise(own, 0, None, Advice::Random))
}

/// What O_DIRECT demands of offsets and lengths. Linux reports it from 6.1 on; otherwise assume a
/// page.
fn direct_alignment(file: &File) -> usize {
    let facts = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    let told = facts.map(|facts| facts.stx_dio_offset_align as usize).ok();
    told.filter(|&bytes| bytes.is_power_of_two() && bytes <= MOST_READ).unwrap_or(4096)
}
