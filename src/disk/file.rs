//! Reading rows from a table's files, with many reads in flight and O_DIRECT where the system
//! allows.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread;

use super::handle::DiskFile;
use super::plan::{self, Geometry, MOST_READ, Read};
use super::ring::Ring;
use super::unforked_pages;
use crate::error::{shown, warn_of_fallback};
use crate::memory::{RecordedSum, page_size};
use crate::os::fork::PerProcess;
use crate::os::{lock, stop, threads};
use crate::{Error, Result};

/// One thread submits a few hundred thousand reads a second, which an array of drives outruns.
const MOST_RINGS: usize = 4;
const ROWS_PER_RING: usize = 4096;
/// Without io_uring, each read in flight takes a thread.
const MOST_THREADS: usize = 64;
const BYTES_PER_THREAD: usize = 32 << 10;

pub(super) struct RowFile {
    path: PathBuf,
    files: Vec<DiskFile>,
    runs: Vec<Geometry>,
    row_bytes: usize,
    /// Why the system has refused O_DIRECT, once it has.
    no_direct: OnceLock<String>,
    /// Why the system has refused io_uring, once it has.
    no_ring: OnceLock<String>,
    counts: PerProcess<Counts>,
}

/// As in [`DiskInfo`](super::DiskInfo).
#[derive(Default)]
pub(super) struct Counts {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub reads: AtomicU64,
    pub bytes_read: AtomicU64,
}

impl RowFile {
    pub(super) fn new(path: &Path, files: Vec<DiskFile>, row_bytes: usize) -> Self {
        let (mut runs, mut first_row) = (Vec::new(), 0);
        for (file, DiskFile { rows, alignment, .. }) in files.iter().enumerate() {
            for bytes in rows {
                let (offset, alignment) = (bytes.start, *alignment);
                runs.push(Geometry { file, first_row, offset, row_bytes, alignment });
                first_row += (bytes.end - bytes.start) / row_bytes.max(1) as u64;
            }
        }
        let (no_direct, no_ring, counts) = (OnceLock::new(), OnceLock::new(), PerProcess::new());
        let table = Self { path: path.into(), files, runs, row_bytes, no_direct, no_ring, counts };
        let refusal = table.files.iter().find_map(|file| file.refusal_of_direct.as_ref());
        refusal.inspect(|error| table.give_up_direct(error));
        drop(table.ring());
        table
    }

    pub(super) fn fd(&self) -> Option<(BorrowedFd<'_>, u64)> {
        let [run] = self.runs[..] else { return None };
        Some((self.files[run.file].buffered().ok()?.as_fd(), run.offset))
    }

    pub(super) fn counts(&self) -> &Counts {
        self.counts.get()
    }

    pub(super) fn is_direct(&self) -> bool {
        self.no_direct.get().is_none()
    }

    pub(super) fn uses_ring(&self) -> bool {
        self.no_ring.get().is_none()
    }

    pub(super) fn fallback_reason(&self) -> Option<String> {
        let reasons = [&self.no_direct, &self.no_ring].into_iter().filter_map(OnceLock::get);
        reasons.cloned().reduce(|first, second| format!("{first}; {second}"))
    }

    /// Fills `out` with `rows`, which ascend without repeats.
    pub(super) fn read(&self, rows: &[u64], out: &mut [u8]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let work = Work::new(self.counts(), plan::reads(&self.runs, rows, out));
        let rings = rows.len().div_ceil(ROWS_PER_RING).min(MOST_RINGS);
        threads::for_each(rings, rings, |_| self.read_by_ring(&work));
        if !self.uses_ring() {
            let bytes = rows.len() * self.row_bytes.max(page_size());
            self.read_by_threads(&work, (bytes / BYTES_PER_THREAD).min(MOST_THREADS));
        }
        work.failure.into_inner().map_or(Ok(()), Err)?;
        // A file that has been saved over gives bytes, but not these rows.
        self.files.iter().try_for_each(|file| file.watch.check_files())
    }

    pub(super) fn only_checksum(&self) -> Option<&OnceLock<RecordedSum>> {
        let [file] = &self.files[..] else { return None };
        Some(&file.checksum)
    }

    pub(super) fn verify_checksums(&self, mut budget: usize) -> Result<()> {
        self.files.iter().try_for_each(|file| file.verify_checksum(&mut budget))
    }

    fn ring(&self) -> Option<Ring> {
        self.uses_ring().then(Ring::take)?.inspect_err(|error| self.give_up_ring(error)).ok()
    }

    fn read_by_ring(&self, work: &Work<'_>) {
        let Some(ring) = self.ring() else { return };
        let mut unfinished = Vec::new();
        let outcome = ring.run(|file| self.handle(file), || work.next(), &mut unfinished);
        outcome.unwrap_or_else(|error| self.give_up_ring(&error));
        // Retry short or failed reads one by one, which finishes them or reports the error.
        if !unfinished.is_empty() {
            let unfinished = unfinished.into_iter().chain(std::iter::from_fn(|| work.next()));
            work.note(self.read_one_by_one(unfinished));
        }
    }

    fn read_by_threads(&self, work: &Work<'_>, threads: usize) {
        let run = || work.note(self.read_one_by_one(std::iter::from_fn(|| work.next())));
        thread::scope(|scope| {
            let spawn = || thread::Builder::new().name("hostgather-read".into());
            // If fewer threads can be started, those share all the work.
            let _ = (1..threads).try_for_each(|_| spawn().spawn_scoped(scope, run).map(drop));
            run();
        });
    }

    fn read_one_by_one<'a>(&self, reads: impl Iterator<Item = Read<'a>>) -> Result<()> {
        let mut buffer = unforked_pages(MOST_READ).map_err(|e| Error::at("read", &self.path, e))?;
        for read in reads {
            let own = &self.files[read.file];
            let failed = |error| Error::at("read", &own.path, error);
            let mut done = 0;
            while done < read.needed {
                let (was_direct, at) = (self.is_direct(), read.offset + done as u64);
                // The rest of a short read is not aligned.
                let file = match done == 0 && was_direct {
                    true => own.first(),
                    false => own.buffered().map_err(failed)?,
                };
                match file.read_at(&mut buffer[done..read.len], at) {
                    Ok(0) => {
                        let reason = format!("truncated since it was opened: byte {at} is gone");
                        return Err(Error::format(&own.path, reason));
                    }
                    Ok(count) => done += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) if was_direct && error.raw_os_error() == Some(libc::EINVAL) => {
                        self.give_up_direct(&error);
                    }
                    Err(error) => return Err(failed(error)),
                }
            }
            read.deliver(&buffer);
        }
        Ok(())
    }

    /// If a buffered descriptor cannot be had, the read fails, and its second try says why.
    fn handle(&self, file: usize) -> &File {
        let file = &self.files[file];
        if self.is_direct() { file.first() } else { file.buffered().unwrap_or(file.first()) }
    }

    fn give_up_direct(&self, error: &io::Error) {
        let reason = format!("O_DIRECT was refused, so reads go through the page cache: {error}");
        self.warn_once(&self.no_direct, reason);
    }

    fn give_up_ring(&self, error: &io::Error) {
        let reason = format!("io_uring was refused, so threads do the reading: {error}");
        self.warn_once(&self.no_ring, reason);
    }

    fn warn_once(&self, refusal: &OnceLock<String>, reason: String) {
        if refusal.set(reason.clone()).is_ok() {
            warn_of_fallback!("{}: {reason}", shown(&self.path));
        }
    }
}

/// One call's reads, which any thread may take until one has failed or the call is stopped.
struct Work<'a> {
    counts: &'a Counts,
    plan: Mutex<Box<dyn Iterator<Item = Read<'a>> + Send + 'a>>,
    failure: OnceLock<Error>,
}

impl<'a> Work<'a> {
    fn new(counts: &'a Counts, plan: impl Iterator<Item = Read<'a>> + Send + 'a) -> Self {
        Self { counts, plan: Mutex::new(Box::new(plan)), failure: OnceLock::new() }
    }

    fn next(&self) -> Option<Read<'a>> {
        self.note(stop::check());
        let read = lock(&self.plan).next().filter(|_| self.failure.get().is_none())?;
        self.counts.reads.fetch_add(1, Relaxed);
        self.counts.bytes_read.fetch_add(read.len as u64, Relaxed);
        Some(read)
    }

    fn note(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error);
        }
    }
}
