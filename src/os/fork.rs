//! State that a forked child must not inherit.
//!
//! A child gets its parent's memory but only one of its threads, so an inherited lock may be held
//! for ever, a pool has no workers, and a driver handle is dead. Such values are left untouched
//! in the child: not used, and not dropped either.
#![allow(unsafe_code)]

mod descriptor;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

pub(crate) use descriptor::{ForkPause, Unforked};

/// Tells a process from its forks, without the system call that `getpid` costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u64);

impl Process {
    #[inline]
    pub(crate) fn current() -> Self {
        static FORKS: AtomicU64 = AtomicU64::new(0);
        static WATCHING: AtomicBool = AtomicBool::new(false);

        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }

        // Not a `Once`: a fork in the middle of one would hang the child. Registering twice does no
        // harm.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only touches an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }
}

/// Runs a function when the library is loaded. A fork skips handlers that are registered while it
/// is under way, so waiting for the first use could be too late.
macro_rules! at_load {
    ($function:expr) => {
        const _: () = {
            extern "C" fn run() {
                let _unused = $function();
            }
            #[used]
            // SAFETY: the section is a list of such functions, and this one needs no set-up.
            #[unsafe(link_section = ".init_array")]
            static RUN: extern "C" fn() = run;
        };
    };
}
pub(crate) use at_load;

at_load!(Process::current);

/// A value that only the process that made it can reach or drop.
pub(crate) struct ProcessBound<T> {
    maker: Process,
    value: ManuallyDrop<T>,
}

impl<T> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { maker: Process::current(), value: ManuallyDrop::new(value) }
    }

    /// The value, or `None` in a forked child.
    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        (self.maker == Process::current()).then_some(&self.value)
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: this is the only place that drops the value, and nothing follows it.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A value that starts again from its default in each process.
pub(crate) struct PerProcess<T> {
    current: AtomicPtr<ProcessBound<T>>,
    // Gives this type the `Send` and `Sync` bounds of a lock that owns a `T`.
    _owns: PhantomData<std::sync::RwLock<T>>,
}

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), _owns: PhantomData }
    }

    #[inline]
    pub(crate) fn get(&self) -> &T {
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: a pointer that was published is freed only by `drop`.
            if let Some(value) = unsafe { seen.as_ref() }.and_then(ProcessBound::get) {
                return value;
            }
            self.replace(seen);
        }
    }

    #[cold]
    fn replace(&self, stale: *mut ProcessBound<T>) {
        let fresh = Box::into_raw(Box::new(ProcessBound::new(T::default())));
        let swap = self.current.compare_exchange(stale, fresh, Ordering::AcqRel, Ordering::Acquire);
        if swap.is_err() {
            // SAFETY: another thread won, so `fresh` was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        if !current.is_null() {
            // SAFETY: it came from `Box::into_raw`, and `&mut self` rules out any borrow of it.
            drop(unsafe { Box::from_raw(current) });
        }
    }
}
