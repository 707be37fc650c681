//! Borrowing a GPU's context for the length of a call.

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};

use super::driver::{Driver, Failure, Outcome, log_failure};
use super::facts::Facts;

/// A GPU's primary context: the one that PyTorch, CuPy and JAX use too.
///
/// It is retained for the life of the process, because pins die with the context that made them.
#[derive(Clone, Copy)]
pub(super) struct PrimaryContext {
    driver: &'static Driver,
    handle: CUcontext,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    pub(super) fn retain(driver: &'static Driver, facts: &Facts) -> Outcome<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the out-pointer is valid.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, facts.handle) }?;
        Ok(Self { driver, handle })
    }

    /// Runs `calls` with this context current, and then leaves the thread as it was: a context left
    /// behind would change the caller's current device.
    ///
    /// A capture on any thread forbids allocating, pinning and waiting on all of them, unless a
    /// thread opts out. This one does, so that dropping a table never breaks somebody's capture.
    pub(super) fn enter<T>(&self, calls: impl FnOnce(&Driver) -> Outcome<T>) -> Outcome<T> {
        let driver = self.driver;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the context is retained and the pointers are valid. Each change to the thread's
        // state that succeeds is undone below.
        unsafe {
            driver.cuCtxPushCurrent_v2(self.handle)?;
            let outcome = driver.cuThreadExchangeStreamCaptureMode(&mut mode).and_then(|()| {
                let outcome = calls(driver);
                log_failure(driver.cuThreadExchangeStreamCaptureMode(&mut mode));
                outcome
            });
            log_failure(driver.cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
            outcome
        }
    }

    /// Like [`enter`](Self::enter), for a call that releases something. Returns whether it is gone.
    ///
    /// A failure is a leak for good, which is worth a second try.
    pub(super) fn release(&self, call: impl Fn(&Driver) -> Outcome) -> bool {
        let outcome = self.enter(&call).or_else(|_| self.enter(&call));
        log_failure(outcome);
        outcome.err().is_none_or(Failure::is_shutdown)
    }
}
