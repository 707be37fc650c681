//! Timing a stream's work, and running host functions in it.

use std::ffi::c_void;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;

use super::context::PrimaryContext;
use super::driver::{Failure, code, handle};
use super::events::Events;
use crate::Result;
use crate::backend::interface::{RawEvent, RawStream, Splitter};

pub(super) struct GpuSplitter {
    context: PrimaryContext,
    /// Kept apart from the fences' events, which are untimed and so cheaper.
    timed: Events,
}

impl GpuSplitter {
    pub(super) fn new(context: PrimaryContext) -> Self {
        Self { context, timed: Events::new(context, CUevent_flags::CU_EVENT_DEFAULT) }
    }
}

impl Splitter for GpuSplitter {
    unsafe fn record_time(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the trait requires a live stream, and the event is ours and unused.
        Ok(self.timed.take(|cuda, event| unsafe { cuda.cuEventRecord(event, handle(stream)) })?)
    }

    unsafe fn time_between(&self, start: RawEvent, end: RawEvent) -> Result<Option<Duration>> {
        let mut milliseconds = 0.0;
        // SAFETY: the trait requires live events, and the out-pointer is valid.
        let outcome = self.context.call(|cuda| unsafe {
            cuda.cuEventElapsedTime(&mut milliseconds, handle(start), handle(end))
        });
        match outcome {
            Err(Failure { code: code::NOT_READY, .. }) => Ok(None),
            Err(failure) => Err(failure.into()),
            Ok(()) => Ok(Some(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())),
        }
    }

    unsafe fn release_time(&self, event: RawEvent) {
        // SAFETY: the trait requires an event from `record_time` that is not used again.
        unsafe { self.timed.release(event) }
    }

    unsafe fn call_on_host(
        &self,
        stream: RawStream,
        function: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the trait requires a live stream, and of the function all that CUDA does.
        Ok(self
            .context
            .queue(|cuda| unsafe { cuda.cuLaunchHostFunc(handle(stream), function, argument) })?)
    }
}
