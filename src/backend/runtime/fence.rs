//! Knowing when queued work has run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::Result;
use crate::backend::interface::{Accelerator, RawEvent, RawStream, StreamKey};

/// A point in one stream's work.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Event>);

struct Event {
    accelerator: &'static dyn Accelerator,
    raw: RawEvent,
    stream: StreamKey,
    /// Taken after the work was queued and before the event was recorded. So of two fences on one
    /// stream, the one with the higher number covers the other's work, even if threads raced.
    number: u64,
    known_passed: AtomicBool,
}

impl Fence {
    /// Marks the work queued on `stream` so far. On an error, that work has already been waited for.
    ///
    /// # Safety
    /// `stream` must be a live stream of `accelerator`, and `key` its key.
    pub(super) unsafe fn record(
        accelerator: &'static dyn Accelerator,
        stream: RawStream,
        key: StreamKey,
    ) -> Result<Self> {
        static RECORDED: AtomicU64 = AtomicU64::new(0);
        let number = RECORDED.fetch_add(1, Ordering::AcqRel);
        // SAFETY: the caller vouches for the stream.
        let raw = unsafe { accelerator.record(stream) }.inspect_err(|_| drain(accelerator))?;
        Ok(Self(Arc::new(Event {
            accelerator,
            raw,
            stream: key,
            number,
            known_passed: AtomicBool::new(false),
        })))
    }

    /// Never waits. A failing driver counts as not done.
    pub(crate) fn has_passed(&self) -> bool {
        let event = &*self.0;
        // SAFETY: the event is live until `Event` is dropped.
        let ask = || matches!(unsafe { event.accelerator.is_complete(event.raw) }, Ok(true));
        let passed = event.known_passed.load(Ordering::Acquire) || ask();
        event.known_passed.fetch_or(passed, Ordering::Release);
        passed
    }

    /// The work is over when this returns, even with an error.
    pub(crate) fn wait(&self) -> Result<()> {
        let event = &*self.0;
        if !event.known_passed.load(Ordering::Acquire) {
            // SAFETY: the event is live until `Event` is dropped.
            unsafe { event.accelerator.wait(event.raw) }
                .inspect_err(|_| drain(event.accelerator))?;
            event.known_passed.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Waits where there is nobody to give an error to.
    pub(super) fn settle(&self) {
        if let Err(error) = self.wait() {
            log::debug!("while waiting for queued work: {error}");
        }
    }
}

/// The last resort when an event fails. If this fails too, the device has stopped running work.
fn drain(accelerator: &dyn Accelerator) {
    if let Err(error) = accelerator.synchronize() {
        log::debug!("while draining the device: {error}");
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and this was its last handle.
        unsafe { self.accelerator.release_event(self.raw) };
    }
}

/// The queued work that uses one piece of memory: the latest fence of each stream.
#[derive(Default)]
pub(crate) struct InFlight(Mutex<SmallVec<[Fence; 2]>>);

impl InFlight {
    pub(crate) fn add(&self, fence: &Fence) {
        let mut fences = self.0.lock();
        match fences.iter_mut().find(|old| old.0.stream == fence.0.stream) {
            Some(old) if old.0.number < fence.0.number => *old = fence.clone(),
            Some(_) => {}
            None => {
                fences.retain(|old| !old.has_passed());
                fences.push(fence.clone());
            }
        }
    }

    fn fences(&self, wanted: impl Fn(StreamKey) -> bool) -> SmallVec<[Fence; 2]> {
        let fences = self.0.lock();
        fences.iter().filter(|fence| wanted(fence.0.stream)).cloned().collect()
    }

    /// Whether the work on the streams that `wanted` picks has run. Never waits.
    pub(super) fn has_passed(&self, wanted: impl Fn(StreamKey) -> bool) -> bool {
        self.fences(wanted).iter().all(Fence::has_passed)
    }

    /// Waits for the streams that `wanted` picks: for all of them, even after an error.
    pub(super) fn wait_for(&self, wanted: impl Fn(StreamKey) -> bool) -> Result<()> {
        let outcomes: Vec<_> = self.fences(wanted).iter().map(Fence::wait).collect();
        outcomes.into_iter().collect()
    }

    pub(crate) fn settle(&self) {
        self.fences(|_| true).iter().for_each(Fence::settle);
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.wait_for(|_| true)
    }

    /// Makes later work on `stream` run after that on the streams that `wanted` picks.
    ///
    /// # Safety
    /// `stream` must be a live stream of `accelerator`, which must be able to wait for these events.
    pub(super) unsafe fn precede(
        &self,
        accelerator: &dyn Accelerator,
        stream: RawStream,
        wanted: impl Fn(StreamKey) -> bool,
    ) -> Result<()> {
        let fences = self.fences(wanted);
        let mut pending =
            fences.iter().filter(|fence| !fence.0.known_passed.load(Ordering::Acquire));
        // SAFETY: the caller vouches for the stream, and `fence` keeps the event alive.
        pending.try_for_each(|fence| unsafe { accelerator.run_after(stream, fence.0.raw) })
    }
}
