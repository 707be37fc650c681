//! Tables that stay on disk, behind a cache of rows.
//!
//! [`DiskTable::fetch`] brings some rows into memory as a small table of their own. The ordinary
//! routes gather from that, so they need to know nothing of files.

mod cache;
mod file;
mod handle;
mod plan;
mod ring;
mod rows;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::MmapMut;

use self::cache::Cache;
use self::file::RowFile;
pub(crate) use self::handle::DiskFile;
use self::rows::CachedRows;
use crate::memory::{CHECK_STEP_BYTES, Pooled, RecordedSum, fallible};
use crate::os::fork::PerProcess;
use crate::os::limits::MemoryLimits;
use crate::os::lock;
use crate::tensor::{HostIds, NO_ROW};
use crate::{Error, HostTensor, Layout, Result};

const MOST_CACHE_BY_DEFAULT: usize = 1 << 30;
/// Bounds what a fetch holds beside the cache, while keeping the drive's queue full for long.
const WINDOW_BYTES: usize = 32 << 20;
/// What sorting and placing one id takes.
const BYTES_PER_ID: usize = 48;

/// How a table on disk is read, and what this process has read of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiskInfo {
    /// The most that the row cache takes in each process, its index included.
    pub cache_bytes: usize,
    /// Whether reads bypass the page cache.
    pub direct_io: bool,
    /// Whether reads go through io_uring, and not through threads.
    pub io_uring: bool,
    /// Why either is not so.
    pub fallback_reason: Option<String>,
    /// Rows that a gather found in the cache, or on their way to it.
    pub hits: u64,
    /// Rows that a gather had to read.
    pub misses: u64,
    /// Requests to the drive, those of prefetching included.
    pub reads: u64,
    /// The bytes that they asked for.
    pub bytes_read: u64,
}

pub(crate) struct DiskTable {
    layout: Layout,
    file: Arc<RowFile>,
    cache_rows: usize,
    /// A forked child starts with none, since the parent's may have been caught mid-change.
    cached: PerProcess<Mutex<Option<Arc<CachedRows>>>>,
}

/// Rows that have been read, and where each id's row is among them.
pub(crate) struct Fetched {
    pub rows: HostTensor,
    /// [`NO_ROW`] for an id that names none.
    pub places: Vec<u64>,
}

impl DiskTable {
    /// The rows that `files` hold, end to end. `path` is for messages.
    pub(crate) fn open(
        path: &Path,
        files: Vec<DiskFile>,
        layout: Layout,
        cache_bytes: Option<usize>,
    ) -> Result<Self> {
        let (limits, row_bytes) = (MemoryLimits::now(), layout.row_bytes());
        let budget = cache_bytes.unwrap_or(MOST_CACHE_BY_DEFAULT.min(limits.available / 16));
        let cache_rows = Cache::capacity_for(budget, row_bytes).min(layout.rows());
        limits.check(Cache::bytes_for(cache_rows, row_bytes))?;
        let file = Arc::new(RowFile::new(path, files, row_bytes));
        Ok(Self { layout, file, cache_rows, cached: PerProcess::new() })
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The file and the offset of the rows, if they lie in one piece.
    pub(crate) fn fd(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.file.fd()
    }

    /// Cuts the positions of `count` ids into parts that are small enough to fetch. With no ids
    /// there is one empty part.
    pub(crate) fn windows(&self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let most = (WINDOW_BYTES / (self.layout.row_bytes() + BYTES_PER_ID)).max(1);
        let step = count.div_ceil(count.div_ceil(most).max(1)).max(1);
        (0..count.max(1)).step_by(step).map(move |start| start..count.min(start + step))
    }

    /// Reads the rows that the ids at `positions` name, each once.
    pub(crate) fn fetch(&self, ids: &HostIds<'_>, positions: Range<usize>) -> Result<Fetched> {
        let mut places = ids.rows_at(positions)?;
        let mut order = fallible::with_capacity(places.len())?;
        order.extend(places.iter().copied().zip(0usize..).filter(|&(row, _)| row != NO_ROW));
        order.sort_unstable_by_key(|&(row, _)| row);
        let repeats = || order.chunk_by(|a, b| a.0 == b.0);
        let mut rows = fallible::with_capacity(order.len())?;
        rows.extend(repeats().map(|same| same[0].0));

        let shape = [&[rows.len()], self.layout.row_shape()].concat();
        let layout = Layout::new(&shape, self.layout.dtype())?;
        let mut bytes = Pooled::take(layout.nbytes())?;
        let found = match layout.nbytes() {
            0 => fallible::zeroed(rows.len())?,
            _ => self.cached()?.fetch(&rows, bytes.bytes_mut())?,
        };
        for (same, place) in repeats().zip(found) {
            same.iter().for_each(|&(_, position)| places[position] = place as u64);
        }
        Ok(Fetched { rows: HostTensor::from_pooled(bytes, layout)?, places })
    }

    /// Starts to read the rows of the first ids, as many as the cache can keep waiting.
    pub(crate) fn prefetch(&self, ids: &HostIds<'_>) -> Result<()> {
        if self.layout.nbytes() == 0 {
            return Ok(());
        }
        let cached = self.cached()?;
        let count = ids.len().min(cached.most_announced());
        let mut room = fallible::with_capacity(count)?;
        let named = ids.resolve_leniently(0, &mut room.spare_capacity_mut()[..count]).0;
        let mut rows = fallible::collect(named.iter().copied())?;
        rows.retain(|&row| row != NO_ROW);
        rows.sort_unstable();
        rows.dedup();
        cached.announce(rows)
    }

    /// The place of the checksum, if the table is in one file.
    pub(crate) fn only_checksum(&self) -> Option<&OnceLock<RecordedSum>> {
        self.file.only_checksum()
    }

    pub(crate) fn verify_checksums(&self) -> Result<()> {
        self.file.verify_checksums(usize::MAX)
    }

    /// Checks a part of the files once the table's size has been read: by this call's `bytes`, or
    /// from the disk by earlier calls. Cache hits do not count, or a few hot rows could set off a
    /// long read.
    pub(crate) fn verify_if_read(&self, bytes: usize) -> Result<()> {
        let from_disk = self.file.counts().bytes_read.load(Relaxed) as usize;
        let is_due = bytes.max(from_disk) >= self.layout.nbytes();
        self.file.verify_checksums(if is_due { bytes.max(CHECK_STEP_BYTES) } else { 0 })
    }

    /// Empties the cache, so that changes to the file show.
    pub(crate) fn refresh(&self) {
        let stale = lock(self.cached.get()).take();
        drop(stale);
    }

    pub(crate) fn info(&self) -> DiskInfo {
        let counts = self.file.counts();
        DiskInfo {
            cache_bytes: Cache::bytes_for(self.cache_rows, self.layout.row_bytes()),
            direct_io: self.file.is_direct(),
            io_uring: self.file.uses_ring(),
            fallback_reason: self.file.fallback_reason(),
            hits: counts.hits.load(Relaxed),
            misses: counts.misses.load(Relaxed),
            reads: counts.reads.load(Relaxed),
            bytes_read: counts.bytes_read.load(Relaxed),
        }
    }

    fn cached(&self) -> Result<Arc<CachedRows>> {
        let mut cached = lock(self.cached.get());
        if let Some(cached) = &*cached {
            return Ok(Arc::clone(cached));
        }
        let row_bytes = self.layout.row_bytes();
        let cache = Cache::new(self.cache_rows, row_bytes).map_err(|error| Error::OutOfMemory {
            needed: Cache::bytes_for(self.cache_rows, row_bytes),
            reason: format!("the system refused the disk cache ({error})"),
        })?;
        let fresh = CachedRows::new(Arc::clone(&self.file), cache, row_bytes);
        Ok(Arc::clone(cached.insert(Arc::new(fresh))))
    }
}

/// Private zeros that a forked child does not get. It would never use them, but each page that the
/// parent then wrote would be copied, and a direct read in flight could land in the child's.
fn unforked_pages(len: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(len.max(1))?;
    pages.advise(memmap2::Advice::DontFork)?;
    Ok(pages)
}
