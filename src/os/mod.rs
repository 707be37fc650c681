//! What the process gets from the operating system: threads, limits, and forks.

pub(crate) mod clock;
pub(crate) mod fork;
pub(crate) mod kept_file;
pub(crate) mod limits;
pub(crate) mod mappings;
pub(crate) mod messages;
pub(crate) mod permissions;
pub(crate) mod stop;
pub(crate) mod threads;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose contents stay valid across a panic.
///
/// Code that a forked child can reach uses the standard library's locks. parking_lot's share one
/// table of waiters, which a child inherits with the entries of threads that it does not have.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A whole number from the environment. Anything else is ignored with a warning.
pub(crate) fn number_from_env(name: &str) -> Option<usize> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty())?;
    let number = text.to_str().and_then(|text| text.trim().parse().ok());
    if number.is_none() {
        log::warn!("ignoring {name}={text:?}: it must be a whole number");
    }
    number
}
