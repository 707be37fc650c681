//! Timing queued work without waiting for it.

use std::time::Duration;

use super::Queue;
use crate::Result;
use crate::backend::interface::{RawEvent, Splitter};

/// The time at which a stream reaches some point.
pub(crate) struct Timestamp {
    splitter: &'static dyn Splitter,
    raw: RawEvent,
}

impl Queue<'_> {
    /// `None` if the device keeps no time, or fails to. No call is worth failing for that.
    pub(crate) fn timestamp(&self) -> Option<Timestamp> {
        let splitter = self.context().accelerator.splitter()?;
        // SAFETY: a queue's stream is live.
        let raw = unsafe { splitter.record_time(self.raw()) }.ok()?;
        Some(Timestamp { splitter, raw })
    }
}

impl Timestamp {
    /// `None` until the streams have reached both, which are of one device. It never waits.
    pub(crate) fn since(&self, start: &Self) -> Result<Option<Duration>> {
        // SAFETY: an event is live until its timestamp is dropped.
        unsafe { self.splitter.time_between(start.raw, self.raw) }
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and this was its only handle.
        unsafe { self.splitter.release_time(self.raw) };
    }
}
