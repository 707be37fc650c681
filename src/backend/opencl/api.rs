//! Handles, errors and queries of the OpenCL API.

use std::ffi::c_void;
use std::ptr;

use cl3::ext::{cl_event, cl_int, cl_mem_flags};

use crate::{Error, Result};

/// Any OpenCL object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handle(pub *mut c_void);

// SAFETY: OpenCL's calls are thread-safe, except for setting a kernel's arguments, which is done
// under a lock.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) fn from_number(number: usize) -> Self {
        Self(ptr::with_exposed_provenance_mut(number))
    }

    pub(super) fn number(self) -> usize {
        self.0.expose_provenance()
    }
}

/// Turns an OpenCL error code into an error that names the call.
pub(super) trait Named<T> {
    fn of(self, call: &'static str) -> Result<T>;
}

impl<T> Named<T> for Result<T, cl_int> {
    fn of(self, call: &'static str) -> Result<T> {
        self.map_err(|code| Error::Driver {
            call,
            code: code.into(),
            message: cl3::error_codes::error_text(code).into(),
        })
    }
}

/// The answer to a query for an unsigned integer or a handle, of any width.
pub(super) fn number(answer: Vec<u8>) -> u64 {
    match answer[..] {
        [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
        _ => answer.try_into().map_or(0, u64::from_ne_bytes),
    }
}

/// The answer to a query for a string.
pub(super) fn text(answer: Vec<u8>) -> String {
    String::from_utf8_lossy(&answer).trim_end_matches('\0').trim().into()
}

/// Releases an event. Its command still runs.
pub(super) fn discard(event: cl_event) {
    // SAFETY: every caller passes an event that it owns.
    log_failure(unsafe { cl3::event::release_event(event) }.of("clReleaseEvent"));
}

/// Logs the failure of a release, which has no caller to return an error to.
pub(super) fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        crate::os::messages::warning!("{error}");
    }
}

/// A `cl_mem` of ours. OpenCL keeps it after the drop for as long as queued work uses it.
pub(super) struct Buffer(pub Handle);

impl Buffer {
    /// # Safety
    /// `context` must be live. `host` must be null, or else, with `CL_MEM_USE_HOST_PTR`, memory of
    /// that size which outlives the buffer and the work that uses it.
    pub(super) unsafe fn new(
        context: Handle,
        flags: cl_mem_flags,
        host: *mut u8,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the context is live, and `host` is null or outlives the buffer, as required above.
        let buffer = unsafe { cl3::memory::create_buffer(context.0, flags, bytes, host.cast()) };
        buffer.of("clCreateBuffer").map(|buffer| Self(Handle(buffer)))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours.
        log_failure(unsafe { cl3::memory::release_mem_object(self.0.0) }.of("clReleaseMemObject"));
    }
}
