//! Allocating a table: shareable, placed, on huge pages, and wholly present before it is used.
//!
//! The memory is a memfd. It goes with its last user, does not depend on the size of /dev/shm, and
//! is not copied by a fork, even while it is pinned.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{SealFlags, fcntl_get_seals};

use super::Numa;
use super::pages::{Advice, HUGE_PAGE, Pages, page_size};
use crate::os::limits::MemoryLimits;
use crate::os::{lock, stop, threads};
use crate::{Error, Result};

/// Bytes that one thread populates at a time.
const STRETCH: usize = 16 * HUGE_PAGE;

pub(super) struct SharedPages {
    pub file: File,
    pub pages: Pages,
    pub huge_page_bytes: usize,
}

/// A table's pages, which are taken as they are about to be filled: the kernel's zeros are then
/// still in the cache when they are overwritten.
pub(crate) struct Supply {
    file: File,
    pages: Pages,
    len: usize,
    nodes: usize,
    /// For each huge-page-sized range: `None` until it is committed, then whether it got a huge
    /// page.
    taken: Vec<Mutex<Option<bool>>>,
}

impl Supply {
    /// For `len` zeros, where `len` is not 0.
    pub(super) fn new(len: usize, numa: Numa) -> Result<Self> {
        check_room(len)?;
        let file = create_memfd(len, libc::F_SEAL_GROW).map_err(|error| refusal(error, len))?;
        Self::over(file, len, numa)
    }

    /// Like [`new`](Self::new), for memory that can be [`longer`](Self::longer) later.
    pub(super) fn growable(len: usize) -> Result<Self> {
        let file = create_memfd(len, 0).map_err(|error| refusal(error, len))?;
        Self::over(file, len, Numa::default())
    }

    /// The same pages at other addresses, followed by zeros up to `len`. Nothing is copied.
    pub(super) fn longer(&self, len: usize) -> Result<Self> {
        let failed = |error| refusal(error, len);
        // An earlier attempt may have made the file longer still, and it is sealed against shrinking.
        if self.file.metadata().map_err(failed)?.len() < len as u64 {
            self.file.set_len(len as u64).map_err(failed)?;
        }
        let longer = Self::over(self.file.try_clone().map_err(failed)?, len, Numa::default())?;
        let whole_pages = self.taken[..self.len / HUGE_PAGE].iter().map_while(|page| *lock(page));
        let kept = longer.taken.iter().zip(whole_pages).map(|(new, old)| *lock(new) = Some(old));
        map_present(&longer.pages, kept.count() * HUGE_PAGE);
        Ok(longer)
    }

    fn over(file: File, len: usize, numa: Numa) -> Result<Self> {
        let pages = Pages::map(len, Some(&file)).map_err(|error| refusal(error, len))?;
        let nodes = numa.apply(pages.start(), len)?;
        // Best effort: a kernel without huge pages refuses it.
        let _ = pages.advise(0, len, Advice::PreferHugePages);
        let taken = (0..len.div_ceil(HUGE_PAGE)).map(|_| Mutex::default()).collect();
        Ok(Self { file, pages, len, nodes, taken })
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.pages.start()
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// Must precede the first use of `bytes`, so that a shortage is an error and not a signal.
    pub(crate) fn take(&self, bytes: Range<usize>) -> Result<()> {
        for page in bytes.start / HUGE_PAGE..bytes.end.div_ceil(HUGE_PAGE) {
            let mut taken = lock(&self.taken[page]);
            if taken.is_none() {
                let bytes = page * HUGE_PAGE..self.len.min((page + 1) * HUGE_PAGE);
                let is_huge = bytes.len() == HUGE_PAGE
                    && make_huge(&self.file, &self.pages, page, self.nodes).is_ok();
                populate(&self.file, &self.pages, bytes)
                    .map_err(|error| refusal(error, self.len))?;
                *taken = Some(is_huge);
            }
        }
        Ok(())
    }

    pub(crate) fn take_all(&self) -> Result<()> {
        self.take_on_every_thread(0..self.len)
    }

    pub(super) fn take_on_every_thread(&self, bytes: Range<usize>) -> Result<()> {
        threads::try_for_each(bytes.len().div_ceil(STRETCH), |stretch| {
            stop::check()?;
            let start = bytes.start + stretch * STRETCH;
            self.take(start..bytes.end.min(start + STRETCH))
        })
    }

    pub(super) fn finish(self) -> Result<SharedPages> {
        self.take_all()?;
        let huge_pages = self.taken.iter().filter(|taken| *lock(taken) == Some(true)).count();
        Ok(SharedPages {
            file: self.file,
            pages: self.pages,
            huge_page_bytes: huge_pages * HUGE_PAGE,
        })
    }
}

/// Reading the limits takes longer than making a small table, so those are checked a few at a time.
fn check_room(len: usize) -> Result<()> {
    static UNCHECKED_BYTES: AtomicUsize = AtomicUsize::new(0);
    if len < HUGE_PAGE && UNCHECKED_BYTES.fetch_add(len.max(page_size()), Relaxed) < HUGE_PAGE {
        return Ok(());
    }
    MemoryLimits::now().check(len)?;
    UNCHECKED_BYTES.store(0, Relaxed);
    Ok(())
}

fn refusal(error: io::Error, len: usize) -> Error {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC | libc::EFAULT) => Error::OutOfMemory {
            needed: len,
            reason: format!("the kernel could not supply the pages ({error})"),
        },
        _ => Error::io(format!("allocate {len} bytes of shared memory"), error),
    }
}

impl SharedPages {
    /// Maps the `len` bytes that a [`Supply`] has made, in any process. The mapping
    /// is writable even for a reader, since many GPUs can pin no other kind.
    pub(super) fn attach(file: File, len: usize) -> io::Result<Self> {
        if !is_sealed(&file) || file.metadata()?.len() != len as u64 {
            return Err(io::Error::other(format!("it is not {len} bytes of sealed memory")));
        }
        let pages = Pages::map(len, Some(&file))?;
        let _ = pages.advise(0, len, Advice::PreferHugePages);
        map_present(&pages, len);
        Ok(Self { file, pages, huge_page_bytes: 0 })
    }
}

/// Best effort: it spares the first gathers their page faults.
fn map_present(pages: &Pages, len: usize) {
    threads::for_each(len.div_ceil(STRETCH), usize::MAX, |stretch| {
        let start = stretch * STRETCH;
        let _ = pages.advise(start, STRETCH.min(len - start), Advice::MapPresent);
    });
}

/// Whether `file` is memory that nobody can shorten, as the library's own is.
pub(super) fn is_sealed(file: &File) -> bool {
    fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

fn create_memfd(len: usize, more_seals: libc::c_int) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name ends in NUL.
    let fd = unsafe { libc::memfd_create(c"hostgather".as_ptr(), flags) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len as u64)?;
    // A process that is handed the descriptor must not be able to cut pages from under the others.
    // SAFETY: this command takes an integer, not a pointer.
    match unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | more_seals) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes one huge page from a single small one, which spares 511 faults and their copies.
fn make_huge(file: &File, pages: &Pages, huge_page: usize, nodes: usize) -> io::Result<()> {
    let (start, small) = (huge_page * HUGE_PAGE, page_size());
    // With larger pages a huge one is larger too, and the collapse would succeed by doing nothing.
    if small != 4096 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let seed = seed_page(huge_page, HUGE_PAGE / small, nodes);
    // Touching the seed through the mapping would build a page table that the collapse must then
    // take down on every core, which doubles the time of a load.
    reserve(file, start + seed * small..start + (seed + 1) * small)?;
    pages.advise(start, HUGE_PAGE, Advice::Collapse)
}

/// Which small page to grow a huge page from. The huge page lands on that page's NUMA node, and
/// small pages are interleaved, so always choosing the first would put all huge pages on one node.
fn seed_page(huge_page: usize, small_per_huge: usize, nodes: usize) -> usize {
    let first = huge_page * small_per_huge % nodes;
    (huge_page % nodes + nodes - first) % nodes % small_per_huge
}

fn populate(file: &File, pages: &Pages, bytes: Range<usize>) -> io::Result<()> {
    match pages.advise(bytes.start, bytes.len(), Advice::Populate) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => reserve(file, bytes),
        outcome => outcome,
    }
}

/// Takes pages without mapping them, which is all that a kernel before Linux 5.14 can do.
fn reserve(file: &File, bytes: Range<usize>) -> io::Result<()> {
    let (offset, len) = (bytes.start as libc::off_t, bytes.len() as libc::off_t);
    loop {
        // SAFETY: `posix_fallocate` takes no pointers.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset, len) } {
            0 => return Ok(()),
            libc::EINTR => continue,
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn huge_pages_take_the_nodes_in_turn() {
        for nodes in 1..=8 {
            for page in 0..50 {
                let seed = page * 512 + seed_page(page, 512, nodes);
                assert_eq!(seed % nodes, page % nodes);
            }
        }
    }

    #[test]
    fn every_page_is_present_and_no_more() {
        let len = 3 * HUGE_PAGE + 5000;
        let supply = Supply::new(len, Numa::Interleave).unwrap();
        supply.take(HUGE_PAGE..HUGE_PAGE + 1).unwrap();
        assert_eq!(supply.file.metadata().unwrap().blocks() as usize * 512, HUGE_PAGE);
        let shared = supply.finish().unwrap();
        let held = shared.file.metadata().unwrap().blocks() as usize * 512;
        assert!((len..len + HUGE_PAGE).contains(&held), "{held}");
        assert!(shared.file.set_len(1).is_err(), "the size is sealed");
    }

    #[test]
    fn old_kernels_get_their_pages_reserved() {
        let file = create_memfd(1 << 20, 0).unwrap();
        reserve(&file, 0..1 << 20).unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 >= 1 << 20);
    }
}
