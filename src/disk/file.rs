//! Reading rows from a file: deep and past the page cache, or as nearly so as the system allows.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread;

use rustix::fs::{Advice, AtFlags, StatxFlags};

use super::plan::{Geometry, MOST_READ, Plan, Read};
use super::ring::Ring;
use super::unforked_pages;
use crate::error::warn_of_fallback;
use crate::memory::page_size;
use crate::os::fork::PerProcess;
use crate::os::{lock, threads};
use crate::{Error, Result};

/// One thread submits a few hundred thousand reads a second, which an array of drives outruns.
const MOST_RINGS: usize = 4;
const ROWS_PER_RING: usize = 4096;
/// Without io_uring, each read in flight takes a thread.
const MOST_THREADS: usize = 64;
const BYTES_PER_THREAD: usize = 32 << 10;

pub(super) struct RowFile {
    path: PathBuf,
    geometry: Geometry,
    buffered: File,
    direct: Option<File>,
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
    pub(super) fn open(path: &Path, file: &File, offset: u64, row_bytes: usize) -> Result<Self> {
        // The name may be another file's by now, and a duplicate would share flags with `file`.
        let reopen = |flags| {
            let name = format!("/proc/self/fd/{}", file.as_raw_fd());
            File::options().read(true).custom_flags(flags).open(name)
        };
        let buffered =
            reopen(0).inspect(|own| _ = rustix::fs::fadvise(own, 0, None, Advice::Random));
        let buffered = buffered.or_else(|_| file.try_clone());
        let (direct, refusal) = match reopen(libc::O_DIRECT) {
            Ok(direct) => (Some(direct), None),
            Err(error) => (None, Some(error)),
        };
        let alignment = direct.as_ref().map_or(1, direct_alignment);
        let file = Self {
            path: path.into(),
            geometry: Geometry { offset, row_bytes, alignment },
            buffered: buffered.map_err(|error| Error::at("open", path, error))?,
            direct,
            no_direct: OnceLock::new(),
            no_ring: OnceLock::new(),
            counts: PerProcess::new(),
        };
        refusal.inspect(|error| file.give_up_direct(error));
        drop(file.ring());
        Ok(file)
    }

    pub(super) fn fd(&self) -> (BorrowedFd<'_>, u64) {
        (self.buffered.as_fd(), self.geometry.offset)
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
        let work = Work::new(self.counts(), Plan::new(self.geometry, rows, out));
        let rings = rows.len().div_ceil(ROWS_PER_RING).min(MOST_RINGS);
        threads::for_each(rings, rings, |_| self.read_by_ring(&work));
        if !self.uses_ring() {
            let bytes = rows.len() * self.geometry.row_bytes.max(page_size());
            self.read_by_threads(&work, (bytes / BYTES_PER_THREAD).min(MOST_THREADS));
        }
        work.failure.into_inner().map_or(Ok(()), Err)
    }

    fn ring(&self) -> Option<Ring> {
        self.uses_ring().then(Ring::take)?.inspect_err(|error| self.give_up_ring(error)).ok()
    }

    fn read_by_ring(&self, work: &Work<'_>) {
        let Some(ring) = self.ring() else { return };
        let mut unfinished = Vec::new();
        let outcome = ring.run(self.handle(), || work.next(), &mut unfinished);
        outcome.unwrap_or_else(|error| self.give_up_ring(&error));
        // A plain read finishes a short one, or else shows what is wrong.
        if !unfinished.is_empty() {
            let unfinished = unfinished.into_iter().chain(std::iter::from_fn(|| work.next()));
            work.note(self.read_one_by_one(unfinished));
        }
    }

    fn read_by_threads(&self, work: &Work<'_>, threads: usize) {
        let run = || work.note(self.read_one_by_one(std::iter::from_fn(|| work.next())));
        thread::scope(|scope| {
            let spawn = || thread::Builder::new().name("hostgather-read".into());
            // If the system gives fewer threads, they do all the work.
            let _ = (1..threads).try_for_each(|_| spawn().spawn_scoped(scope, run).map(drop));
            run();
        });
    }

    fn read_one_by_one<'a>(&self, reads: impl Iterator<Item = Read<'a>>) -> Result<()> {
        let failed = |error| Error::at("read", &self.path, error);
        let mut buffer = unforked_pages(MOST_READ).map_err(failed)?;
        for read in reads {
            let mut done = 0;
            while done < read.needed {
                let (was_direct, at) = (self.is_direct(), read.offset + done as u64);
                // The rest of a short read is not aligned.
                let file = if done == 0 { self.handle() } else { &self.buffered };
                match file.read_at(&mut buffer[done..read.len], at) {
                    Ok(0) => {
                        let reason = format!("truncated since it was opened: byte {at} is gone");
                        return Err(Error::format(&self.path, reason));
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

    fn handle(&self) -> &File {
        self.direct.as_ref().filter(|_| self.is_direct()).unwrap_or(&self.buffered)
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
            warn_of_fallback!("{}: {reason}", self.path.display());
        }
    }
}

/// What O_DIRECT demands of offsets and lengths. Before Linux 6.1, which tells, a page will do.
fn direct_alignment(file: &File) -> usize {
    let facts = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    let told = facts.map(|facts| facts.stx_dio_offset_align as usize).ok();
    told.filter(|&bytes| bytes.is_power_of_two() && bytes <= MOST_READ).unwrap_or(4096)
}

/// One call's reads, which any thread may take until one has failed.
struct Work<'a> {
    counts: &'a Counts,
    plan: Mutex<Plan<'a>>,
    failure: OnceLock<Error>,
}

impl<'a> Work<'a> {
    fn new(counts: &'a Counts, plan: Plan<'a>) -> Self {
        Self { counts, plan: Mutex::new(plan), failure: OnceLock::new() }
    }

    fn next(&self) -> Option<Read<'a>> {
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
