//! Device memory that keeps track of the work that uses it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::device_pool::Block;
use super::{Context, InFlight, Queue};
use crate::backend::Stream;
use crate::backend::interface::DeviceAddress;
use crate::{Error, Result};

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
        let context = queue.context();
        let block = context.pool.with_room(context, || context.pool.take(queue, bytes))?;
        Ok(Self::new(context, block, true))
    }

    /// Like [`take`](Self::take), for memory that the caller can do without. On a full device it
    /// gives `None`, and neither waits nor frees anything to make room.
    pub(crate) fn take_if_spare(queue: &Queue<'_>, bytes: usize) -> Result<Option<Self>> {
        match queue.context().pool.take(queue, bytes) {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            block => Ok(Some(Self::new(queue.context(), block?, true))),
        }
    }

    /// Exactly `bytes`, for something that lasts. Dropping it waits for its work and frees it.
    pub(crate) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let block = context.pool.with_room(context, || Block::allocate(context, bytes))?;
        Ok(Self::new(context, block, false))
    }

    fn new(context: &Arc<Context>, block: Block, pooled: bool) -> Self {
        Self { block: Some(block), lent_to: Mutex::default(), pooled, context: Arc::clone(context) }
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

    /// Makes `stream` wait for the contents, and delays the memory's reuse until its work has run.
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

    /// Records a fence after the work of a stream that the memory was lent to. Returns whether it
    /// could.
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
        let _messages = crate::os::messages::defer();
        let borrowers = std::mem::take(self.lent_to.get_mut());
        let recalled = borrowers.iter().all(|stream| self.recall(stream));
        let (block, pool) = (self.block.take().expect("dropped once"), &self.context.pool);
        match recalled {
            true if self.pooled => pool.put(block),
            true => drop(block),
            false => pool.quarantine(block, &self.context),
        }
    }
}
