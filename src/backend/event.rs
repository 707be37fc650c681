//! Points in a stream's work, as callers see them.

use std::fmt;

use super::first_user::forked;
use super::runtime::{Fence, Queue};
use super::{Device, Stream, registry};
use crate::Result;
use crate::os::fork::ProcessBound;

/// A point in a stream's work, which completes once all that was queued before it has run. It tells
/// when memory that was lent to a call, through
/// [`ArrayRef::from_raw_parts`](crate::ArrayRef::from_raw_parts), may be freed.
///
/// It tells when memory that was lent to a call, through
/// [`ArrayRef::from_raw_parts`](crate::ArrayRef::from_raw_parts), may be freed.
pub struct Event {
    device: Device,
    fence: ProcessBound<Fence>,
}

impl Event {
    /// Marks the work queued on `stream` so far. A stream that is capturing refuses.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`Capturing`](crate::Error::Capturing) for such a stream, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for one of the host, which queues no
    /// work.
    pub fn record(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        let context = registry::context(device)?;
        let queue = Queue::new(&context, Some(stream))?;
        queue.refuse_capture("recording an event")?;
        Ok(Self { device, fence: ProcessBound::new(queue.fence()?) })
    }

    /// Runs `work`, and returns an event that covers what it queued on `stream`. That is the
    /// library's own last event if `work` left one, which spares the driver a call. There is none
    /// if the stream is capturing or the driver fails.
    #[doc(hidden)]
    pub fn covering<T>(stream: &Stream, work: impl FnOnce() -> T) -> (T, Option<Self>) {
        let device = stream.device();
        let (result, fence) = Fence::last_left_by(device, stream.handle(), work);
        let event = fence.map(|fence| Self { device, fence: ProcessBound::new(fence) });
        (result, event.or_else(|| Self::record(stream).ok()))
    }

    /// Whether `earlier` is complete once this is. This calls no driver.
    #[doc(hidden)]
    pub fn covers(&self, earlier: &Self) -> bool {
        let fences = self.fence.get().zip(earlier.fence.get());
        self.device == earlier.device && fences.is_some_and(|(own, earlier)| own.covers(earlier))
    }

    /// Whether the work has run. It does not wait, and is always false in a forked child.
    pub fn is_complete(&self) -> bool {
        self.fence.get().is_some_and(Fence::has_passed)
    }

    /// Waits for the work.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the work failed, and
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable) in a forked child.
    pub fn synchronize(&self) -> Result<()> {
        self.fence.get().ok_or_else(|| forked(self.device))?.wait()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", self.device)
    }
}
