//! Waiting for the disk several times at once.
//!
//! A sync, or freeing a file, spends its time waiting. Those that overlap share one flush of the
//! disk or one commit of its journal, so they take about as long as a single one.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use crate::Result;
use crate::os::stop;

const MOST_THREADS: usize = 8;

/// Runs `wait` for each index below `count`, on threads of their own, until one fails.
pub(super) fn for_each(count: usize, wait: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let (next, failure, flag) = (AtomicUsize::new(0), OnceLock::new(), stop::flag());
    let run = || {
        while failure.get().is_none()
            && let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < count)
        {
            if let Err(error) = stop::obeying(flag.clone(), || wait(index)) {
                let _ = failure.set(error);
            }
        }
    };
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, run).map(drop);
        // If fewer threads can be started, those share all the work.
        let _ = (1..count.min(MOST_THREADS)).try_for_each(spawn);
        run();
    });
    failure.into_inner().map_or(Ok(()), Err)
}
