//! Idle blocks of device memory, reused so that a steady stream of calls neither allocates nor waits.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Context, Fence, InFlight, Queue};
use crate::backend::interface::{Accelerator, DeviceAddress, StreamKey};
use crate::memory::{FreeList, size_class};
use crate::{Error, Result};

const SMALLEST_BLOCK: usize = 512;
/// How much may pile up in quarantine before a fence is recorded over all streams.
const QUARANTINE_BLOCKS: usize = 32;
const QUARANTINE_BYTES: usize = 256 << 20;
/// For how many requests the pool keeps extra room after a large one.
const LARGE_REQUEST_MEMORY: usize = 64;

thread_local! {
    static IS_IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Keeps this thread from emptying the quarantine unless memory runs out, since that breaks any
/// capture that another thread has under way. That other thread calls [`Context::reclaim`] instead.
pub(crate) fn run_in_background() {
    IS_IN_BACKGROUND.set(true);
}

impl Context {
    /// Empties the quarantine if it is full.
    pub(crate) fn reclaim(&self) -> Result<()> {
        match self.pool.quarantine_is_full() {
            true => self.pool.empty_quarantine(self.accelerator),
            false => Ok(()),
        }
    }

    /// Frees the idle memory above the pool's usual limit. It may wait for the work on that memory.
    pub(crate) fn trim(&self) {
        let resting = std::mem::take(&mut *self.pool.resting.lock());
        let mut idle = self.pool.idle.lock();
        let usual_limit = idle.usual_limit;
        idle.blocks.set_limit(usual_limit);
        let blocks = idle.blocks.take_all();
        drop(idle);
        blocks.into_iter().chain(resting).for_each(|block| self.pool.put(block));
    }
}

pub(super) struct Block {
    accelerator: &'static dyn Accelerator,
    pub address: DeviceAddress,
    pub capacity: usize,
    pub in_flight: InFlight,
}

impl Block {
    pub(super) fn allocate(context: &Context, capacity: usize) -> Result<Self> {
        let (accelerator, in_flight) = (context.accelerator, InFlight::default());
        Ok(Self { accelerator, address: accelerator.allocate(capacity)?, capacity, in_flight })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.in_flight.settle();
        // SAFETY: the memory is ours, and the work that used it has run.
        unsafe { self.accelerator.free(self.address) };
    }
}

pub(super) struct DevicePool {
    idle: Mutex<Idle>,
    /// Blocks that were lent to a stream which may be gone, so that no event can be recorded on it.
    /// They keep the context alive, as a finaliser must not wait for the whole device.
    quarantine: Mutex<Vec<(Block, Arc<Context>)>>,
    /// The last blocks to leave quarantine, each with a fence over all streams. They rest here
    /// until the next ones leave, by when that fence has nearly always passed.
    resting: Mutex<Vec<Block>>,
}

struct Idle {
    blocks: FreeList<Block>,
    usual_limit: usize,
    large: Option<LargeRequests>,
}

/// Recent requests that are too large for the usual limit.
#[derive(Clone, Copy)]
struct LargeRequests {
    size: usize,
    is_repeated: bool,
    /// How many more small requests it takes for the large ones to be forgotten.
    remembered_for: usize,
}

impl Idle {
    /// Makes room for two blocks of a large size while that size is asked for again and again.
    /// Otherwise each of them would be waited for, freed and allocated anew.
    fn adapt_limit(&mut self, capacity: usize) {
        let known = self.large.map_or(0, |large| large.size);
        self.large = match capacity > self.usual_limit / 4 && capacity >= known / 2 {
            true => Some(LargeRequests {
                size: capacity.max(known),
                is_repeated: self.large.is_some(),
                remembered_for: LARGE_REQUEST_MEMORY,
            }),
            false => self.large.and_then(|large| {
                Some(LargeRequests {
                    remembered_for: large.remembered_for.checked_sub(1)?,
                    ..large
                })
            }),
        };
        let extra = self.large.filter(|large| large.is_repeated).map_or(0, |large| large.size);
        self.blocks.set_limit(self.usual_limit.saturating_add(extra.saturating_mul(2)));
    }
}

impl DevicePool {
    pub(super) fn new(memory_bytes: usize) -> Self {
        let usual_limit = (memory_bytes / 16).min(2 << 30);
        let idle = Idle { blocks: FreeList::new(usual_limit), usual_limit, large: None };
        Self { idle: Mutex::new(idle), quarantine: Mutex::default(), resting: Mutex::default() }
    }

    /// A block for use on `queue`, which must first wait for the block's `in_flight`.
    pub(super) fn take(&self, queue: &Queue<'_>, bytes: usize) -> Result<Block> {
        let (bytes, context) = (bytes.max(SMALLEST_BLOCK), queue.context());
        let capacity = size_class(bytes);
        if !IS_IN_BACKGROUND.get() {
            context.reclaim()?;
        }
        let mut idle = self.idle.lock();
        idle.adapt_limit(capacity);
        // A block that another stream still uses would make this stream wait. That is worth it only
        // when a new block would push an old one out, which makes the host wait.
        let delays = |stream| stream != queue.key() && stream != StreamKey::Every;
        let blocks = &mut idle.blocks;
        let block = (blocks.take(bytes, |block| block.in_flight.is_known_passed(delays)))
            .or_else(|| blocks.take(bytes, |block| block.in_flight.has_passed(delays)))
            .or_else(|| (!blocks.has_room_for(capacity)).then(|| blocks.take_oldest(bytes))?);
        drop(idle);
        block.map_or_else(|| Block::allocate(context, capacity), Ok)
    }

    /// Runs `allocate`. If the device is full, it frees all that the pool holds and runs it again.
    pub(super) fn with_room(
        &self,
        context: &Context,
        allocate: impl Fn() -> Result<Block>,
    ) -> Result<Block> {
        match allocate() {
            Err(Error::OutOfMemory { .. }) => {
                self.empty_quarantine(context.accelerator)?;
                let resting = std::mem::take(&mut *self.resting.lock());
                let idle = self.idle.lock().blocks.take_all();
                drop((resting, idle));
                allocate()
            }
            outcome => outcome,
        }
    }

    pub(super) fn put(&self, block: Block) {
        let evicted = self.idle.lock().blocks.put(block.capacity, block);
        drop(evicted);
    }

    pub(super) fn quarantine(&self, block: Block, context: &Arc<Context>) {
        self.quarantine.lock().push((block, Arc::clone(context)));
    }

    fn quarantine_is_full(&self) -> bool {
        let blocks = self.quarantine.lock();
        let bytes: usize = blocks.iter().map(|(block, _)| block.capacity).sum();
        blocks.len() >= QUARANTINE_BLOCKS || bytes >= QUARANTINE_BYTES
    }

    /// Marks the borrowers' work with a fence over all streams, or waits for the whole device where
    /// the driver has no such fence.
    fn empty_quarantine(&self, accelerator: &'static dyn Accelerator) -> Result<()> {
        let lent = std::mem::take(&mut *self.quarantine.lock());
        if lent.is_empty() {
            return Ok(());
        }
        let fence = Fence::record_every_stream(accelerator).and_then(|fence| match fence {
            None => accelerator.synchronize().map(|()| None),
            fence => Ok(fence),
        });
        let fence = match fence {
            Ok(fence) => fence,
            Err(error) => {
                self.quarantine.lock().extend(lent);
                return Err(error);
            }
        };
        let mut blocks: Vec<_> = lent.into_iter().map(|(block, _)| block).collect();
        if let Some(fence) = fence {
            blocks.iter().for_each(|block| block.in_flight.add(&fence));
            std::mem::swap(&mut blocks, &mut self.resting.lock());
        }
        blocks.into_iter().for_each(|block| self.put(block));
        Ok(())
    }
}
