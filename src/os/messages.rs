//! Log messages that wait until the thread has let go of its locks.
//!
//! The logger is the user's code. It may call back into the library, so it must not run under one
//! of our locks or guards.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use log::Level;

/// The target of warnings that a result is the same, but comes by a slower way.
pub(crate) const FALLBACK: &str = "hostgather::fallback";
/// The target of a bad id that a device met, and that no call could raise before its table was dropped.
pub(crate) const UNSEEN: &str = "hostgather::unseen";

thread_local! {
    static DEFERRALS: Cell<usize> = const { Cell::new(0) };
    static WAITING: RefCell<Vec<(Level, &'static str, String)>> = const { RefCell::new(Vec::new()) };
}

/// Holds back this thread's messages until it is dropped. Make it before taking the locks.
pub(crate) struct Deferral(PhantomData<*const ()>);

#[must_use]
pub(crate) fn defer() -> Deferral {
    DEFERRALS.set(DEFERRALS.get() + 1);
    Deferral(PhantomData)
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRALS.set(DEFERRALS.get() - 1);
        if DEFERRALS.get() == 0 {
            for (level, target, text) in WAITING.try_with(RefCell::take).unwrap_or_default() {
                log::log!(target: target, level, "{text}");
            }
        }
    }
}

pub(crate) fn send(level: Level, target: &'static str, text: String) {
    match DEFERRALS.get() {
        0 => log::log!(target: target, level, "{text}"),
        // A thread that is ending has no list left, and its message is dropped.
        _ => _ = WAITING.try_with(|waiting| waiting.borrow_mut().push((level, target, text))),
    }
}

/// `log::warn!`, for code that may run under a lock.
macro_rules! warning {
    ($($text:tt)*) => {
        $crate::os::messages::send(log::Level::Warn, module_path!(), format!($($text)*))
    };
}
pub(crate) use warning;

/// `log::debug!`, for code that may run under a lock.
macro_rules! detail {
    ($($text:tt)*) => {
        $crate::os::messages::send(log::Level::Debug, module_path!(), format!($($text)*))
    };
}
pub(crate) use detail;
