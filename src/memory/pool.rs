//! Private host memory for results.
//!
//! Faulting in a fresh page costs more than gathering into it, so results reuse old ones' pages.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Mutex;

use super::pages::{Advice, HUGE_PAGE, Pages};
use super::{FreeList, size_class};
use crate::os::fork::PerProcess;
use crate::os::limits::MemoryLimits;
use crate::os::{lock, number_from_env};
use crate::{Error, Result};

const CACHE_LINE: usize = 64;
/// The system's allocator keeps smaller blocks at hand itself.
const SMALLEST_POOLED: usize = 4096;
/// Reading the limits takes too long to do it for less.
const SMALLEST_CHECKED: usize = 64 << 20;

static IDLE: PerProcess<Idle> = PerProcess::new();

struct Idle(Mutex<FreeList<Block>>);

impl Default for Idle {
    fn default() -> Self {
        let most_bytes = number_from_env("HOSTGATHER_POOL_BYTES")
            .unwrap_or_else(|| (MemoryLimits::now().total / 16).min(2 << 30));
        Self(Mutex::new(FreeList::new(most_bytes)))
    }
}

/// Initialised bytes of no particular value, aligned to a cache line. Back in the pool on drop.
pub(crate) struct Pooled {
    block: Option<Block>,
    len: usize,
}

impl Pooled {
    pub(crate) fn take(len: usize) -> Result<Self> {
        let idle = (len >= SMALLEST_POOLED).then(|| lock(&IDLE.get().0).take(len, |_| true));
        let block = match idle.flatten() {
            Some(block) => block,
            None => Block::allocate(len)?,
        };
        let block = Some(block);
        Ok(Self { block, len })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.block.as_ref().expect("taken only on drop").start.as_ptr()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the block is ours alone, at least `len` long, and was zeroed when allocated.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` rules out another borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if let Some(block) = self.block.take_if(|block| block.layout.size() >= SMALLEST_POOLED) {
            let evicted = lock(&IDLE.get().0).put(block.layout.size(), block);
            drop(evicted);
        }
    }
}

struct Block {
    start: NonNull<u8>,
    layout: Layout,
    /// `None` if the block is on the heap.
    pages: Option<Pages>,
}

// SAFETY: a block owns its memory as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn allocate(len: usize) -> Result<Self> {
        if len >= SMALLEST_CHECKED && MemoryLimits::now().check(len).is_err() {
            let idle = lock(&IDLE.get().0).take_all();
            drop(idle);
            MemoryLimits::now().check(len)?;
        }
        let refused = || Error::OutOfMemory {
            needed: len,
            reason: "the system refused; check the limits on address space and overcommit".into(),
        };
        let capacity = size_class(len.max(CACHE_LINE));
        let layout = Layout::from_size_align(capacity, CACHE_LINE).map_err(|_| refused())?;
        let (start, pages) = if capacity < HUGE_PAGE {
            // SAFETY: the layout's size is not zero.
            let start = unsafe { alloc::alloc_zeroed(layout) };
            (NonNull::new(start).ok_or_else(refused)?, None)
        } else {
            let pages = Pages::map(capacity, None).map_err(|_| refused())?;
            // Only a wish: a kernel without huge pages refuses it.
            let _ = pages.advise(0, capacity, Advice::PreferHugePages);
            (pages.start(), Some(pages))
        };
        Ok(Self { start, layout, pages })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.pages.is_none() {
            // SAFETY: `allocate` took it from the heap with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}
