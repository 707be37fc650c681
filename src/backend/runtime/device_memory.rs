//! Device memory for results and ids, reused so that a steady stream of calls allocates nothing.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Context, InFlight, Queue};
use crate::backend::Stream;
use crate::backend::interface::{Accelerator, DeviceAddress};
use crate::memory::{FreeList, size_class};
use crate::{Error, Result};

const SMALLEST_BLOCK: usize = 512;
/// How much may sit in quarantine before one wait for the whole device frees it all.
const QUARANTINE_BLOCKS: usize = 32;
const QUARANTINE_BYTES: usize = 256 << 20;

thread_local! {
    static IS_IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Keeps this thread from waiting for a whole device unless memory runs out, since that breaks any
/// capture that another thread has under way. That other thread calls [`Context::reclaim`] instead.
pub(crate) fn run_in_background() {
    IS_IN_BACKGROUND.set(true);
}

impl Context {
    /// Frees the quarantine if it is full.
    pub(crate) fn reclaim(&self) -> Result<()> {
        match self.pool.quarantine_is_full() {
            true => self.pool.empty_quarantine(self.accelerator),
            false => Ok(()),
        }
    }
}

struct Block {
    accelerator: &'static dyn Accelerator,
    address: DeviceAddress,
    capacity: usize,
    in_flight: InFlight,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.in_flight.settle();
        // SAFETY: the memory is ours, and the work that used it has run.
        unsafe { self.accelerator.free(self.address) };
    }
}

pub(super) struct DevicePool {
    idle: Mutex<FreeList<Block>>,
    /// Blocks that were lent to a stream which may be gone, so that no event can say when it has
    /// finished with them. They keep the context alive, as a finaliser must not drain the device.
    quarantine: Mutex<Vec<(Block, Arc<Context>)>>,
}

impl DevicePool {
    pub(super) fn new(memory_bytes: usize) -> Self {
        Self {
            idle: Mutex::new(FreeList::new((memory_bytes / 16).min(2 << 30))),
            quarantine: Mutex::default(),
        }
    }

    fn take(&self, queue: &Queue<'_>, bytes: usize) -> Result<Block> {
        let (accelerator, stream) = (queue.context().accelerator, queue.key());
        if !IS_IN_BACKGROUND.get() {
            queue.context().reclaim()?;
        }
        // Reusing a block that another stream still has would make this one wait for it.
        let ready = |block: &Block| block.in_flight.has_passed(|other| other != stream);
        if let Some(block) = self.idle.lock().take(bytes, ready) {
            return Ok(block);
        }
        self.allocate(accelerator, size_class(bytes))
    }

    fn allocate(&self, accelerator: &'static dyn Accelerator, capacity: usize) -> Result<Block> {
        let address = match accelerator.allocate(capacity) {
            Err(Error::OutOfMemory { .. }) => {
                self.empty_quarantine(accelerator)?;
                let idle = self.idle.lock().take_all();
                drop(idle);
                accelerator.allocate(capacity)
            }
            outcome => outcome,
        }?;
        let in_flight = InFlight::default();
        Ok(Block { accelerator, address, capacity, in_flight })
    }

    fn put(&self, block: Block) {
        let evicted = self.idle.lock().put(block.capacity, block);
        drop(evicted);
    }

    fn quarantine_is_full(&self) -> bool {
        let blocks = self.quarantine.lock();
        let bytes: usize = blocks.iter().map(|(block, _)| block.capacity).sum();
        blocks.len() >= QUARANTINE_BLOCKS || bytes >= QUARANTINE_BYTES
    }

    fn empty_quarantine(&self, accelerator: &dyn Accelerator) -> Result<()> {
        let blocks = std::mem::take(&mut *self.quarantine.lock());
        if !blocks.is_empty()
            && let Err(error) = accelerator.synchronize()
        {
            self.quarantine.lock().extend(blocks);
            return Err(error);
        }
        blocks.into_iter().for_each(|(block, _)| self.put(block));
        Ok(())
    }
}

/// Device memory that may be dropped at any time: it is not reused before its queued work has run.
pub(crate) struct DeviceMemory {
    block: Option<Block>,
    lent_to: Mutex<Vec<Stream>>,
    pooled: bool,
    context: Arc<Context>,
}

impl DeviceMemory {
    /// At least `bytes`, for use on `queue` first.
    pub(crate) fn take(queue: &Queue<'_>, bytes: usize) -> Result<Self> {
        let context = Arc::clone(queue.context());
        let block = Some(context.pool.take(queue, bytes.max(SMALLEST_BLOCK))?);
        Ok(Self { block, lent_to: Mutex::default(), pooled: true, context })
    }

    /// Exactly `bytes`, for something that lasts. Dropping it waits for its work and frees it.
    pub(crate) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let block = Some(context.pool.allocate(context.accelerator, bytes)?);
        Ok(Self { block, lent_to: Mutex::default(), pooled: false, context: Arc::clone(context) })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.block().capacity
    }

    fn block(&self) -> &Block {
        self.block.as_ref().expect("taken only on drop")
    }

    pub(crate) fn address(&self) -> DeviceAddress {
        self.block().address
    }

    pub(super) fn in_flight(&self) -> &InFlight {
        &self.block().in_flight
    }

    /// Waits for the work that has been queued on it.
    pub(crate) fn wait(&self) -> Result<()> {
        self.in_flight().wait()
    }

    /// Makes `stream` wait for the contents, and reuse wait for whatever it does with them.
    pub(crate) fn lend(&self, stream: &Stream) -> Result<()> {
        let queue = Queue::new(&self.context, Some(stream))?;
        queue.refuse_capture("handing over an array")?;
        queue.follow(self)?;
        let mut lent_to = self.lent_to.lock();
        if lent_to.iter().all(|known| known.handle() != stream.handle()) {
            lent_to.push(stream.clone());
        }
        Ok(())
    }

    /// Marks the end of a borrower's work. Returns whether that was possible.
    fn recall(&self, stream: &Stream) -> bool {
        let mark = || {
            let queue = Queue::new(&self.context, Some(stream))?;
            queue.refuse_capture("recalling an array")?;
            queue.fence().map(|fence| self.in_flight().add(&fence))
        };
        stream.is_kept_alive() && mark().is_ok()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let borrowers = std::mem::take(self.lent_to.get_mut());
        let recalled = borrowers.iter().all(|stream| self.recall(stream));
        let (block, pool) = (self.block.take().expect("dropped once"), &self.context.pool);
        match recalled {
            true if self.pooled => pool.put(block),
            true => drop(block),
            false => pool.quarantine.lock().push((block, Arc::clone(&self.context))),
        }
    }
}
