//! What the split route needs of a device: timing events, and calls on the host from a stream.

use std::ffi::c_void;
use std::time::Duration;

use super::{RawEvent, RawStream};
use crate::Result;

/// The gathers of a device that has this also take [`DeviceOperands::brought`](super::DeviceOperands).
pub(crate) trait Splitter: Send + Sync {
    /// A new event that takes a timestamp once the work queued on `stream` so far has run.
    unsafe fn record_time(&self, stream: RawStream) -> Result<RawEvent>;
    /// `None` until both events are complete. It never waits.
    unsafe fn time_between(&self, start: RawEvent, end: RawEvent) -> Result<Option<Duration>>;
    /// Releases an event from [`record_time`](Self::record_time), which need not be complete.
    ///
    /// # Safety
    /// The handle is not used again.
    unsafe fn release_time(&self, event: RawEvent);

    /// Queues a call of `function` on a thread of the driver's. The stream's later work waits for
    /// it. After a fault on the device it may never be made.
    ///
    /// # Safety
    /// `function` calls no driver, and waits for nothing that may be waiting for a device.
    /// `argument` stays valid until the stream has passed this point.
    unsafe fn call_on_host(
        &self,
        stream: RawStream,
        function: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> Result<()>;
}
