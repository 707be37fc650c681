//! One loop's tasks, which threads claim one at a time, whoever those threads belong to.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::float_mode::FloatMode;
use crate::os::{lock, stop};

pub(super) struct Tasks {
    /// Borrowed from the caller, who stays until every task has ended.
    run: *const (dyn Fn(usize) + Sync),
    pub count: usize,
    claimed: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stop: Option<stop::Flag>,
    float_mode: FloatMode,
}

// SAFETY: `run` points to a `Sync` closure, and the other fields are `Send`.
unsafe impl Send for Tasks {}
// SAFETY: as above, and the other fields are `Sync`.
unsafe impl Sync for Tasks {}

impl Tasks {
    /// # Safety
    /// `run` must live until all `count` tasks have ended.
    pub(super) unsafe fn new(count: usize, run: &(dyn Fn(usize) + Sync)) -> Self {
        Self {
            // SAFETY: only the lifetime changes, and the caller answers for that.
            run: unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), _>(run) },
            count,
            claimed: CachePadded::default(),
            panic: Mutex::new(None),
            stop: stop::flag(),
            float_mode: FloatMode::current(),
        }
    }

    pub(super) fn has_unclaimed(&self) -> bool {
        self.claimed.load(Relaxed) < self.count
    }

    /// Runs tasks until none is left to claim, and returns how many it ran. It never unwinds.
    pub(super) fn work(&self) -> usize {
        let claims = std::iter::repeat_with(|| self.claimed.fetch_add(1, Relaxed));
        let run = |task| {
            // SAFETY: this task has not ended, so `new` was promised that the closure lives.
            self.catching(|| unsafe { (*self.run)(task) });
        };
        claims.take_while(|&task| task < self.count).map(run).count()
    }

    /// Like [`work`](Self::work), on any thread. It stops when the caller's
    /// call is stopped, and rounds as the caller does.
    pub(super) fn help(&self) -> usize {
        self.float_mode.during(|| stop::obeying(self.stop.clone(), || self.work()))
    }

    /// Runs `work`, and keeps its panic for [`resume_panic`](Self::resume_panic).
    pub(super) fn catching(&self, work: impl FnOnce()) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
            match &mut *lock(&self.panic) {
                first @ None => *first = Some(payload),
                // Leak a later panic's payload, since dropping it could panic in turn.
                Some(_) => std::mem::forget(payload),
            }
        }
    }

    /// Raises the first panic, if there was one. For the caller, once every task has ended.
    pub(super) fn resume_panic(&self) {
        if let Some(payload) = lock(&self.panic).take() {
            panic::resume_unwind(payload);
        }
    }
}
