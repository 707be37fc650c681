//! Reporting on long work, and stopping it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crate::{Error, Result};

const REPORT_EVERY: Duration = Duration::from_millis(50);

/// How far one pass over the data has come. A call may make several, each starting from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes finished.
    pub done: u64,
    /// Bytes in all; 0 while waiting for something else.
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
    next_report: Mutex<Instant>,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(report: Option<&'a ProgressFn>, total: u64) -> Self {
        Self {
            report,
            caller: thread::current().id(),
            total,
            done: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
            next_report: Mutex::new(Instant::now()),
        }
    }

    /// Counts `bytes` more. Once the callback has asked to stop, it fails on every thread.
    pub(crate) fn advance(&self, bytes: usize) -> Result<()> {
        let done = self.done.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        if let Some(report) = self.report
            && !self.stopped.load(Relaxed)
            && thread::current().id() == self.caller
            // Held during the report, so that a callback that itself waits is not called again.
            && let Ok(mut next_report) = self.next_report.try_lock()
            && Instant::now() >= *next_report
        {
            self.stopped.store(report(Progress { done, total: self.total }).is_break(), Relaxed);
            *next_report = Instant::now() + REPORT_EVERY;
        }
        if self.stopped.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
