//! Reporting on long work, and stopping it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::Instant;

use crate::os::stop;
use crate::{Error, Result};

const MILLISECONDS_BETWEEN_REPORTS: u64 = 50;

/// How far one pass over the data has come. A call may make several, each starting from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes finished.
    pub done: u64,
    /// Bytes in all; 0 if that is not known, or while waiting for something else.
    pub total: u64,
}

pub(crate) type ProgressFn = Arc<dyn Fn(Progress) -> ControlFlow<()> + Send + Sync>;

/// Counts the work of all threads, and reports it on the one that made the monitor.
pub(crate) struct Monitor<'a> {
    report: Option<&'a ProgressFn>,
    caller: ThreadId,
    total: u64,
    done: AtomicU64,
    stopped: AtomicBool,
    start: Instant,
    /// In milliseconds from the start.
    next_report: AtomicU64,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(report: Option<&'a ProgressFn>, total: u64) -> Self {
        Self {
            report,
            caller: thread::current().id(),
            total,
            done: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
            start: Instant::now(),
            next_report: AtomicU64::new(0),
        }
    }

    /// Counts `bytes` more. Once the call has been asked to stop, it fails on every thread.
    pub(crate) fn advance(&self, bytes: usize) -> Result<()> {
        let done = self.done.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        let now = || self.start.elapsed().as_millis() as u64;
        if let Some(report) = self.report
            && !self.stopped.load(Relaxed)
            && thread::current().id() == self.caller
            && now() >= self.next_report.load(Relaxed)
        {
            // A callback that itself waits for the pool must not be called again meanwhile.
            self.next_report.store(u64::MAX, Relaxed);
            self.stopped.store(report(Progress { done, total: self.total }).is_break(), Relaxed);
            self.next_report.store(now() + MILLISECONDS_BETWEEN_REPORTS, Relaxed);
        }
        if self.stopped.load(Relaxed) { Err(Error::Interrupted) } else { stop::check() }
    }
}
