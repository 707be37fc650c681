//! Borrowing a GPU's context for the length of a call.

use std::cell::RefCell;

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use smallvec::SmallVec;

use super::driver::{Driver, Failure, Outcome, log_failure};
use super::facts::Facts;

/// A context that this thread has entered, and whether it had to be pushed.
type Entry = (CUcontext, bool);

thread_local! {
    /// Innermost last. It is never dropped, so that it outlasts the thread's other locals, whose
    /// destructors may call the driver.
    static ENTERED: std::mem::ManuallyDrop<RefCell<SmallVec<[Entry; 8]>>> =
        std::mem::ManuallyDrop::default();
}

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

    pub(super) fn handle(&self) -> CUcontext {
        self.handle
    }

    /// Makes this context current until [`leave`](Self::leave). That costs one driver call if the
    /// caller had made it current, and none inside another `enter`.
    pub(super) fn enter(&self) -> Outcome {
        let innermost = ENTERED.with(|entered| entered.borrow().last().copied());
        let mut current = innermost.map_or(std::ptr::null_mut(), |(context, _)| context);
        if innermost.is_none() {
            // SAFETY: the out-pointer is valid.
            unsafe { self.driver.cuCtxGetCurrent(&mut current) }?;
        }
        let must_push = current != self.handle;
        if must_push {
            // SAFETY: the context is retained, and `leave` pops it.
            unsafe { self.driver.cuCtxPushCurrent_v2(self.handle) }?;
        }
        ENTERED.with(|entered| entered.borrow_mut().push((self.handle, must_push)));
        Ok(())
    }

    /// Leaves the thread as it was: a context left behind would change the caller's current device.
    pub(super) fn leave(&self) {
        if let Some((_, true)) = ENTERED.with(|entered| entered.borrow_mut().pop()) {
            // SAFETY: `enter` pushed the context, and the out-pointer is valid.
            log_failure(unsafe { self.driver.cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) });
        }
    }

    /// Runs `calls`, which only queue work or ask about a stream, with this context current.
    pub(super) fn queue<T>(&self, calls: impl FnOnce(&Driver) -> Outcome<T>) -> Outcome<T> {
        self.enter()?;
        let outcome = calls(self.driver);
        self.leave();
        outcome
    }

    /// Runs `calls`, which may allocate, pin or wait, with this context current.
    ///
    /// A capture on any thread forbids such calls on all of them, unless a thread opts out. This one
    /// does, so that dropping a table never breaks somebody's capture.
    pub(super) fn call<T>(&self, calls: impl FnOnce(&Driver) -> Outcome<T>) -> Outcome<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        self.queue(|cuda| {
            // SAFETY: the pointer is valid.
            let mut swap_mode = || unsafe { cuda.cuThreadExchangeStreamCaptureMode(&mut mode) };
            swap_mode()?;
            let outcome = calls(cuda);
            log_failure(swap_mode());
            outcome
        })
    }

    /// Like [`call`](Self::call), for a call that releases something. Returns whether it is gone.
    ///
    /// It tries twice, since a failure is a permanent leak.
    pub(super) fn release(&self, call: impl Fn(&Driver) -> Outcome) -> bool {
        let outcome = self.call(&call).or_else(|_| self.call(&call));
        log_failure(outcome);
        outcome.err().is_none_or(Failure::is_shutdown)
    }
}
