//! Private host memory for results.
//!
//! Faulting in a fresh page costs more than gathering into it, so results reuse old ones' pages.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::pages::{Advice, HUGE_PAGE, Pages};
use super::{FreeList, size_class};
use crate::os::fork::PerProcess;
use crate::os::limits::MemoryLimits;
use crate::os::{lock, number_from_env};
use crate::{Error, Result};

const CACHE_LINE: usize = 64;
/// The system's allocator keeps smaller blocks at hand itself.
const SMALLEST_POOLED: usize = 4096;
/// For smaller blocks, skip the memory check: reading the limits is slow.
const SMALLEST_CHECKED: usize = 64 << 20;

static IDLE: PerProcess<Idle> = PerProcess::new();

struct Idle {
    blocks: Mutex<FreeList<Block>>,
    most_bytes: usize,
    /// The latest block that was too large for the pool, unless the user has set the pool's bound.
    /// Its pages are offered back to the kernel, so keeping it takes memory from nobody.
    oversize: Option<Mutex<Option<Block>>>,
}

impl Default for Idle {
    fn default() -> Self {
        let set = number_from_env("HOSTGATHER_POOL_BYTES");
        let most_bytes = set.unwrap_or_else(|| (MemoryLimits::now().total / 16).min(2 << 30));
        let oversize = set.is_none().then(Mutex::default);
        Self { blocks: Mutex::new(FreeList::new(most_bytes)), most_bytes, oversize }
    }
}

impl Idle {
    fn take(&self, len: usize) -> Option<Block> {
        if size_class(len) <= self.most_bytes {
            return lock(&self.blocks).take(len, |_| true);
        }
        // One of the wrong size is freed here, before another is allocated.
        let fits = |block: &Block| (len..=len.saturating_mul(2)).contains(&block.layout.size());
        let mut block = self.take_oversize().filter(fits)?;
        // The kernel may have reclaimed its pages, so check that there is memory to fault them in
        // again.
        MemoryLimits::now().check(len).ok()?;
        block.pages.as_mut()?.withdraw_offer(len);
        Some(block)
    }

    fn take_oversize(&self) -> Option<Block> {
        lock(self.oversize.as_ref()?).take()
    }

    fn put(&self, mut block: Block) {
        let capacity = block.layout.size();
        let evicted = match (&self.oversize, &mut block.pages) {
            (Some(slot), Some(pages)) if capacity > self.most_bytes => {
                match pages.offer_back(capacity) {
                    Ok(()) => lock(slot).replace(block).into_iter().collect(),
                    Err(_) => vec![block],
                }
            }
            _ => lock(&self.blocks).put(capacity, block),
        };
        drop(evicted);
    }

    fn clear(&self) {
        let blocks = lock(&self.blocks).take_all();
        drop((blocks, self.take_oversize()));
    }
}

/// Initialised bytes of no particular value, aligned to a cache line. Back in the pool on drop.
pub(crate) struct Pooled {
    block: Option<Block>,
    len: usize,
}

impl Pooled {
    pub(crate) fn take(len: usize) -> Result<Self> {
        let idle = (len >= SMALLEST_POOLED).then(|| IDLE.get().take(len));
        let block = match idle.flatten() {
            Some(block) => block,
            // Free the idle blocks and try again.
            None => Block::allocate(len).or_else(|_| {
                IDLE.get().clear();
                Block::allocate(len)
            })?,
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

/// Some bytes of a [`Pooled`], which no other part has. That goes back to the pool with its last part.
pub(crate) struct PooledPart {
    whole: Arc<Pooled>,
    offset: usize,
    len: usize,
}

impl PooledPart {
    /// Parts of these lengths, one after another. Panics if they come to more than `whole`.
    pub(crate) fn split(
        whole: Pooled,
        lens: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = Self> {
        let (whole, mut end) = (Arc::new(whole), 0);
        lens.map(move |len| {
            assert!(len <= whole.len - end);
            end += len;
            Self { whole: Arc::clone(&whole), offset: end - len, len }
        })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.whole.start().wrapping_add(self.offset)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: `split` checked that these bytes are within the whole, and gave them to this part alone.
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
            IDLE.get().put(block);
        }
    }
}

struct Block {
    start: NonNull<u8>,
    layout: Layout,
    /// `None` if the block is on the heap.
    pages: Option<Pages>,
    /// On the heap, how far `start` is into the allocation.
    padding: usize,
}

// SAFETY: a block owns its memory as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn allocate(len: usize) -> Result<Self> {
        if len >= SMALLEST_CHECKED {
            MemoryLimits::now().check(len)?;
        }
        let refused = || Error::OutOfMemory {
            needed: len,
            reason: "the system refused; check the limits on address space and overcommit".into(),
        };
        let capacity = size_class(len.max(CACHE_LINE));
        let layout = Layout::from_size_align(capacity, CACHE_LINE).map_err(|_| refused())?;
        let (start, pages, padding) = if capacity < HUGE_PAGE {
            // SAFETY: the layout's size is not zero.
            let whole =
                NonNull::new(unsafe { alloc::alloc(padded(layout)) }).ok_or_else(refused)?;
            let padding = whole.addr().get().wrapping_neg() % CACHE_LINE;
            // SAFETY: the allocation has a line more than `capacity`, and the padding is less.
            let start = unsafe { whole.add(padding) };
            // SAFETY: as above.
            unsafe { start.write_bytes(0, capacity) };
            (start, None, padding)
        } else {
            let pages = Pages::map(capacity, None).map_err(|_| refused())?;
            // Best effort: a kernel without huge pages refuses it.
            let _ = pages.advise(0, capacity, Advice::PreferHugePages);
            (pages.start(), Some(pages), 0)
        };
        Ok(Self { start, layout, pages, padding })
    }
}

/// Room to align a block by hand. Asked for an alignment, glibc skips its fast paths.
fn padded(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size() + CACHE_LINE, 1).expect("it is smaller than a huge page")
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.pages.is_none() {
            // SAFETY: `allocate` took it from the heap with this layout and this padding.
            unsafe { alloc::dealloc(self.start.as_ptr().sub(self.padding), padded(self.layout)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_block_above_the_bound_is_kept_for_a_request_of_its_size() {
        let (most_bytes, large) = (HUGE_PAGE, 4 * HUGE_PAGE);
        let blocks = Mutex::new(FreeList::new(most_bytes));
        let idle = Idle { blocks, most_bytes, oversize: Some(Mutex::default()) };
        let block = Block::allocate(large).unwrap();
        let start = block.start;
        idle.put(block);
        assert!(idle.take(HUGE_PAGE).is_none());
        let block = idle.take(large - 1).unwrap();
        assert_eq!(block.start, start);
        idle.put(block);
        assert!(idle.take(2 * large).is_none() && idle.take(large).is_none());
    }
}
