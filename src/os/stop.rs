//! Stopping a long call, without running the caller's code under one of our locks.
//!
//! The work runs on a thread of its own, which takes the locks and looks at a flag now and then.
//! The caller's thread holds nothing, so its callback is free to call back into the library.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const POLL_EVERY: Duration = Duration::from_millis(20);

/// Set once a supervised call has been asked to stop.
#[derive(Clone, Default)]
pub(crate) struct Flag {
    is_raised: Arc<AtomicBool>,
    /// After this time the call counts as asked to stop.
    deadline: Option<Instant>,
}

impl Flag {
    pub(crate) fn raise(&self) {
        self.is_raised.store(true, Relaxed);
    }

    fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed) || self.deadline.is_some_and(|end| Instant::now() > end)
    }
}

thread_local! {
    /// The flag of the call that this thread is working for. It is empty between calls, and has no
    /// destructor, so that calls still work while the thread or the process is ending.
    static FLAG: ManuallyDrop<RefCell<Option<Flag>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// The flag of the call that this thread is working for, to hand to a thread that helps it.
pub(crate) fn flag() -> Option<Flag> {
    FLAG.with(|flag| flag.borrow().clone())
}

/// Runs `work` with `flag` as this thread's stop flag. With `None` it cannot be interrupted.
pub(crate) fn obeying<T>(flag: Option<Flag>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Flag>);

    impl Drop for Restore {
        fn drop(&mut self) {
            FLAG.with(|flag| flag.replace(self.0.take()));
        }
    }

    let _outer = Restore(FLAG.with(|own| own.replace(flag)));
    work()
}

/// Fails once the call has been asked to stop. Long loops call it every few milliseconds.
pub(crate) fn check() -> Result<()> {
    match FLAG.with(|flag| flag.borrow().as_ref().is_some_and(Flag::is_raised)) {
        true => Err(Error::Interrupted),
        false => Ok(()),
    }
}

/// Runs `work` on this thread. Once `limit` has passed, the library's long calls inside it end with
/// [`Error::Interrupted`].
pub fn with_time_limit<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let deadline = Instant::now().checked_add(limit);
    obeying(Some(Flag { deadline, ..flag().unwrap_or_default() }), work)
}

/// Runs `work` on a new thread, and calls `poll` on this one every 20 ms until the work ends.
///
/// When `poll` breaks, the library's long calls inside `work` end with [`Error::Interrupted`].
///
/// # Errors
/// [`Error::Io`] if the thread cannot be started, and any that `work` returns.
pub fn supervise<T: Send>(
    mut poll: impl FnMut() -> ControlFlow<()>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let stop = Flag::default();
    let (alive, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let flag = Some(stop.clone());
        let worker = thread::Builder::new().spawn_scoped(scope, move || {
            let _alive = alive;
            obeying(flag, work)
        });
        let worker = worker.map_err(|error| Error::io("start a thread", error))?;
        while ended.recv_timeout(POLL_EVERY) == Err(RecvTimeoutError::Timeout) {
            // This thread may itself be working for a supervised call.
            if check().is_err() || poll().is_break() {
                stop.raise();
                break;
            }
        }
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
