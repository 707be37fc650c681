//! Streams, as callers name them.

use std::fmt;
use std::sync::Arc;

use super::interface::RawStream;
use super::runtime::{Context, Queue};
use super::{Device, registry};
use crate::Result;
use crate::error::invalid;
use crate::os::fork::ProcessBound;

/// A device's queue of work. Clones are the same stream.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    raw: RawStream,
    owner: Option<Arc<ProcessBound<Owner>>>,
}

struct Owner {
    context: Arc<Context>,
    raw: RawStream,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and its last handle has gone.
        unsafe { self.context.accelerator().destroy_stream(self.raw) };
    }
}

impl Stream {
    /// Creates a stream that does not wait for any other.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for the host, which has no streams, and
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable) if `device` is not present.
    pub fn new(device: Device) -> Result<Self> {
        let context = registry::context(device)?;
        let raw = context.accelerator().create_stream()?;
        let owner = Some(Arc::new(ProcessBound::new(Owner { context, raw })));
        Ok(Self { device, raw, owner })
    }

    /// The stream that calls use when they are given none; for CUDA, the legacy default stream.
    pub fn default_of(device: Device) -> Self {
        Self { device, raw: 0, owner: None }
    }

    /// Borrows another runtime's stream: for CUDA, a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// `handle` must be a live stream of `device` (for CUDA, of its primary context) during every
    /// call that is given this value. On a registered back end it must not be the handle of an
    /// earlier stream whose work is still running. If the stream is capturing, the ids and the output of a
    /// captured gather must outlive the graph's replays, no replay may follow
    /// [`close`](crate::UnifiedTensor::close), and none may overlap a write to the table or a call
    /// that reports its bad ids.
    pub unsafe fn from_raw(device: Device, handle: usize) -> Self {
        Self { device, raw: handle, owner: None }
    }

    /// The device that the stream belongs to.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The driver's handle.
    pub fn handle(&self) -> usize {
        self.raw
    }

    /// Waits for the work queued so far. It does not report bad ids;
    /// [`UnifiedTensor::synchronize`](crate::UnifiedTensor::synchronize) does.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`Driver`](crate::Error::Driver) if the work failed, [`Capturing`](crate::Error::Capturing)
    /// if the stream is capturing a graph, and [`InvalidArgument`](crate::Error::InvalidArgument)
    /// for one of the host.
    pub fn synchronize(&self) -> Result<()> {
        let context = registry::context(self.device)?;
        let queue = Queue::new(&context, Some(self))?;
        queue.refuse_capture("waiting for a stream")?;
        queue.fence()?.wait()
    }

    /// Runs `work` inside the context of this stream's device, so that its calls need not each
    /// enter it.
    #[doc(hidden)]
    pub fn entered<T>(&self, work: impl FnOnce() -> T) -> T {
        // After a failure, each call tries for itself and reports the error.
        let _entered = registry::context(self.device).and_then(|context| context.enter());
        work()
    }

    /// The handle, or an error if the stream is not on `device`.
    pub(crate) fn raw_on(&self, device: Device) -> Result<RawStream> {
        match self.device == device {
            true => Ok(self.raw),
            false => {
                Err(invalid!("the stream belongs to {}, but the work is on {device}", self.device))
            }
        }
    }

    /// The device's context, for a stream that the library made in this process.
    pub(crate) fn own_context(&self) -> Option<&Context> {
        Some(&self.owner.as_ref()?.get()?.context)
    }

    /// Whether holding this value keeps the handle valid.
    pub(crate) fn is_kept_alive(&self) -> bool {
        self.owner.is_some() || self.raw == 0
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {:#x})", self.device, self.raw)
    }
}
