//! Points in a stream's work, as callers see them.

use std::fmt;

use super::runtime::{Fence, Queue};
use super::{Device, Stream, registry};
use crate::Result;
use crate::os::fork::ProcessBound;

/// The work that a stream had been given at one moment.
///
/// It tells when memory that was lent to a call, through
/// [`ArrayRef::from_raw_parts`](crate::ArrayRef::from_raw_parts), may be freed.
pub struct Event {
    device: Device,
    fence: ProcessBound<Fence>,
}

impl Event {
    /// Marks the work queued on `stream` so far. A stream that is capturing refuses.
    pub fn record(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        let context = registry::context(device)?;
        let queue = Queue::new(&context, Some(stream))?;
        queue.refuse_capture("recording an event")?;
        Ok(Self { device, fence: ProcessBound::new(queue.fence()?) })
    }

    /// Whether the work is known to have run, which a forked child never knows. It does not wait.
    pub fn is_complete(&self) -> bool {
        self.fence.get().is_some_and(Fence::has_passed)
    }

    /// Waits for the work.
    pub fn synchronize(&self) -> Result<()> {
        self.fence.get().ok_or_else(|| registry::forked(self.device))?.wait()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", self.device)
    }
}
