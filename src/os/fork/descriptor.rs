//! Descriptors that a forked child does not inherit.
//!
//! Others learn of a process's death when its sockets close and its file locks end. A child that
//! kept copies would leave them waiting for a process that is gone.

use std::cell::RefCell;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::Process;
use crate::os::lock;

/// The descriptor of every live [`Unforked`]. Locked across a fork.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

/// A file or a socket. In a forked child it is already closed, and using it panics.
pub(crate) struct Unforked<T: AsRawFd> {
    descriptor: Option<T>,
    maker: Process,
}

/// Makes forks wait, so that none comes between opening a descriptor and [listing](Self::list) it.
pub(crate) struct ForkPause(MutexGuard<'static, Vec<RawFd>>);

impl ForkPause {
    pub(crate) fn begin() -> Self {
        watch_forks();
        Self(lock(&OPEN))
    }

    pub(crate) fn list<T: AsRawFd>(mut self, descriptor: T) -> Unforked<T> {
        self.0.push(descriptor.as_raw_fd());
        Unforked { descriptor: Some(descriptor), maker: Process::current() }
    }
}

impl<T: AsRawFd> Deref for Unforked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        assert!(self.maker == Process::current(), "a progress callback returned in a forked child");
        self.descriptor.as_ref().expect("taken only on drop")
    }
}

impl<T: AsRawFd> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.maker != Process::current() {
            return std::mem::forget(self.descriptor.take());
        }
        let mut open = lock(&OPEN);
        open.retain(|&listed| listed != self.as_raw_fd());
        self.descriptor = None;
    }
}

super::at_load!(watch_forks);

fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    thread_local! {
        static HELD: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
    }

    extern "C" fn before_fork() {
        let _ = HELD.try_with(|held| _ = held.borrow_mut().get_or_insert_with(|| lock(&OPEN)));
    }
    extern "C" fn in_parent() {
        let _ = HELD.try_with(RefCell::take);
    }
    extern "C" fn in_child() {
        if let Ok(Some(mut open)) = HELD.try_with(RefCell::take) {
            // SAFETY: no inherited `Unforked` lends or closes its descriptor.
            open.drain(..).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
        }
    }

    // Not a `Once`: a fork in the middle of one would hang the child. Registering twice does no
    // harm.
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: in the child, the handler only closes descriptors and lets go of a lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        WATCHING.store(true, Ordering::Release);
    }
}
