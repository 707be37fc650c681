//! Events, kept for reuse.

use cudarc::driver::sys::{CUevent, CUevent_flags};
use parking_lot::Mutex;

use super::context::PrimaryContext;
use super::driver::{Driver, Outcome, handle};
use crate::backend::interface::RawEvent;

const MOST_SPARE: usize = 1024;

/// One GPU's events that have the same flags.
pub(super) struct Events {
    context: PrimaryContext,
    flags: CUevent_flags,
    spare: Mutex<Vec<RawEvent>>,
}

impl Events {
    pub(super) fn new(context: PrimaryContext, flags: CUevent_flags) -> Self {
        Self { context, flags, spare: Mutex::default() }
    }

    /// An unused event, once `record` has given it work to stand for.
    pub(super) fn take(
        &self,
        record: impl FnOnce(&Driver, CUevent) -> Outcome,
    ) -> Outcome<RawEvent> {
        let mut event: CUevent = handle(self.spare.lock().pop().unwrap_or(0));
        if event.is_null() {
            let flags = self.flags as u32;
            // SAFETY: the out-pointer is valid.
            self.context.queue(|cuda| unsafe { cuda.cuEventCreate(&mut event, flags) })?;
        }
        let (recorded, event) =
            (self.context.queue(|cuda| record(cuda, event)), event.expose_provenance());
        recorded.map(|()| event).inspect_err(|_| self.spare.lock().push(event))
    }

    /// # Safety
    /// The event must be from [`take`](Self::take), and not be used again.
    pub(super) unsafe fn release(&self, event: RawEvent) {
        let mut spare = self.spare.lock();
        // Reuse is safe: recording an event again does not affect waits already queued.
        if spare.len() < MOST_SPARE {
            return spare.push(event);
        }
        drop(spare);
        // SAFETY: the event is live, and is not used again.
        self.context.release(|cuda| unsafe { cuda.cuEventDestroy_v2(handle(event)) });
    }
}
