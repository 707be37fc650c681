//! Writing one of a store's .npy files.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate};

use super::folder::ROWS_OFFSET;
use crate::format::{BATCH_BYTES, Checksums, Monitor, Sink, Writer, for_each_part, npy};
use crate::memory::{HUGE_PAGE, Pooled};
use crate::os::stop;
use crate::tensor::{Frozen, FrozenTable};
use crate::{Error, HostTensor, Layout, Result};

/// How much is sent to the disk between two looks for a request to stop.
const SYNC_STEP_BYTES: u64 = 16 << 20;
/// How much is sent to the disk at a time while the file is being written.
const WRITE_STEP_BYTES: u64 = 8 << 20;
const RESERVE_STEP_BYTES: u64 = 256 << 20;

/// Takes the rows in any order, and sums them on the way.
pub(super) struct ArrayFile<'a> {
    path: PathBuf,
    file: File,
    start: u64,
    end: u64,
    sums: Checksums,
    monitor: &'a Monitor<'a>,
    /// Up to where the file has been given its space.
    reserved: AtomicU64,
}

impl<'a> ArrayFile<'a> {
    /// `file` is new and empty.
    pub(super) fn new(
        path: PathBuf,
        file: File,
        layout: &Layout,
        monitor: &'a Monitor<'a>,
    ) -> Result<Self> {
        let failed = |error| Error::at("write", &path, error);
        let (header, sums) = (header(layout)?, Checksums::default());
        file.write_all_at(&header, 0).map_err(failed)?;
        sums.add(0, &header);
        let (start, end) = (header.len() as u64, (header.len() + layout.nbytes()) as u64);
        Ok(Self { path, file, start, end, sums, monitor, reserved: 0.into() })
    }

    /// Takes the space some way past `end`, since writes are faster into space that a file has. It
    /// is best effort: a write that finds none fails by itself.
    fn reserve_past(&self, end: u64) {
        let wanted = self.end.min(end.next_multiple_of(RESERVE_STEP_BYTES));
        let held = self.reserved.fetch_max(wanted, Relaxed);
        if wanted > held + BATCH_BYTES as u64 {
            let _ = fallocate(&self.file, FallocateFlags::empty(), held, wanted - held);
        }
    }

    /// The file's checksum, if every row has come. The file still has to be [synced](sync).
    pub(super) fn finish(self) -> Result<Option<u32>> {
        // A length of 0 stands for all. The files of one change then reach the disk together.
        let _ = write_back(&self.file, 0, 0, libc::SYNC_FILE_RANGE_WRITE);
        // Network file systems may report a failed write only here, and dropping would ignore it.
        // SAFETY: the descriptor is ours, and is not used again.
        match unsafe { libc::close(self.file.into_raw_fd()) } {
            0 => Ok(self.sums.finish(self.end)),
            _ => Err(Error::at("write", &self.path, io::Error::last_os_error())),
        }
    }
}

impl Sink for ArrayFile<'_> {
    fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
        self.fill_through_buffer(at, len, write)
    }

    fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
        let at = self.start + at as u64;
        let end = at + bytes.len() as u64;
        self.sums.add(at, bytes);
        self.reserve_past(end);
        self.file.write_all_at(bytes, at).map_err(|error| Error::at("write", &self.path, error))?;
        // The disk starts on earlier rows while later ones come. `sync` reports any failure.
        for step in at / WRITE_STEP_BYTES..end / WRITE_STEP_BYTES {
            let start = step.saturating_sub(1) * WRITE_STEP_BYTES;
            let _ = write_back(&self.file, start, WRITE_STEP_BYTES, libc::SYNC_FILE_RANGE_WRITE);
        }
        self.monitor.advance(bytes.len())
    }
}

fn header(layout: &Layout) -> Result<Vec<u8>> {
    npy::header(layout.shape(), layout.dtype(), ROWS_OFFSET)
}

/// Gives `sink` the rows of `table`, in bounded memory however wide they are.
pub(super) fn stream(table: FrozenTable<'_>, sink: &dyn Sink) -> Result<()> {
    // Writes that fill whole huge pages of the file get such pages in the kernel's cache, from which
    // later reads are faster.
    let start_of =
        |batch: usize| (batch * HUGE_PAGE).saturating_sub(ROWS_OFFSET).min(table.nbytes());
    let batches =
        if table.nbytes() == 0 { 0 } else { (ROWS_OFFSET + table.nbytes()).div_ceil(HUGE_PAGE) };
    for_each_part(batches, |batch| {
        let at = start_of(batch);
        // A copy, so that the file and its checksum agree even if a view writes to the rows.
        let mut rows = Pooled::take(start_of(batch + 1) - at)?;
        table.copy(at, rows.bytes_mut())?;
        sink.put(at, rows.bytes())
    })
}

/// The checksum that a file of these rows would have.
pub(super) fn checksum(table: &HostTensor) -> Result<u32> {
    struct Summing(Checksums, u64);

    impl Sink for Summing {
        fn fill(&self, at: usize, len: usize, write: &mut Writer<'_>) -> Result<()> {
            self.fill_through_buffer(at, len, write)
        }

        fn put(&self, at: usize, bytes: &[u8]) -> Result<()> {
            self.0.add(self.1 + at as u64, bytes);
            Ok(())
        }
    }

    let header = header(table.layout())?;
    let sink = Summing(Checksums::default(), header.len() as u64);
    sink.0.add(0, &header);
    Frozen::new(&[table])?.tables().try_for_each(|table| stream(table, &sink))?;
    Ok(sink.0.finish(sink.1 + table.layout().nbytes() as u64).expect("every byte was summed"))
}

/// Waits until the file is on disk. One `fsync` of a large file could not be interrupted.
pub(super) fn sync(path: &Path) -> Result<()> {
    let failed = |error| Error::at("sync", path, error);
    let file = File::open(path).map_err(failed)?;
    let write_back = |start, flags| write_back(&file, start, SYNC_STEP_BYTES, flags);
    let (begin, finish) = (libc::SYNC_FILE_RANGE_WRITE, libc::SYNC_FILE_RANGE_WAIT_AFTER);
    for step in 0..file.metadata().map_err(failed)?.len() / SYNC_STEP_BYTES {
        stop::check()?;
        // The next step is under way during the wait for this one, so that the disk stays busy.
        let start = step * SYNC_STEP_BYTES;
        match write_back(start + SYNC_STEP_BYTES, begin)
            .and_then(|()| write_back(start, begin | finish))
        {
            // Some sandboxes lack the call.
            Err(e)
                if matches!(e.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::EINVAL)) =>
            {
                break;
            }
            outcome => outcome.map_err(failed)?,
        }
    }
    stop::check()?;
    file.sync_all().map_err(failed)
}

fn write_back(file: &File, start: u64, len: u64, flags: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), start as _, len as _, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
