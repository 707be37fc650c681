//! Knowing when queued work has run.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Context;
use crate::Result;
use crate::backend::Device;
use crate::backend::interface::{Accelerator, RawEvent, RawStream, StreamKey};
use crate::os::messages::detail;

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
    /// The last stream that was made to wait for it, which need not be told twice.
    follower: Mutex<Option<(Device, StreamKey)>>,
}

static RECORDED: AtomicU64 = AtomicU64::new(0);

/// A stream, and the last fence that this thread has recorded on it.
type Watch = (Device, RawStream, Option<Fence>);

thread_local! {
    static WATCHED: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

impl Fence {
    /// Marks the work queued on `stream` so far. On an error, that work has already been waited for.
    ///
    /// # Safety
    /// `stream` must be a live stream of `context`, and `key` its key.
    pub(super) unsafe fn record(
        context: &Context,
        stream: RawStream,
        key: StreamKey,
    ) -> Result<Self> {
        let (accelerator, number) = (context.accelerator, RECORDED.fetch_add(1, Ordering::AcqRel));
        // SAFETY: the stream is live, which is this function's own condition.
        let raw = unsafe { accelerator.record(stream) }.inspect_err(|_| drain(accelerator))?;
        let fence = Self::new(accelerator, raw, key, number);
        _ = WATCHED.try_with(|watched| match &mut *watched.borrow_mut() {
            Some((device, raw, last)) if (*device, *raw) == (context.device, stream) => {
                *last = Some(fence.clone());
            }
            _ => {}
        });
        Ok(fence)
    }

    /// Marks the work queued on every stream of the device so far, if the driver can.
    pub(super) fn record_every_stream(
        accelerator: &'static dyn Accelerator,
    ) -> Result<Option<Self>> {
        let number = RECORDED.fetch_add(1, Ordering::AcqRel);
        let raw = accelerator.record_every_stream()?;
        Ok(raw.map(|raw| Self::new(accelerator, raw, StreamKey::Every, number)))
    }

    fn new(
        accelerator: &'static dyn Accelerator,
        raw: RawEvent,
        stream: StreamKey,
        number: u64,
    ) -> Self {
        let (known_passed, follower) = (AtomicBool::new(false), Mutex::new(None));
        Self(Arc::new(Event { accelerator, raw, stream, number, known_passed, follower }))
    }

    /// Runs `work`, and also returns the last fence that it left on `stream`.
    pub(crate) fn last_left_by<T>(
        device: Device,
        stream: RawStream,
        work: impl FnOnce() -> T,
    ) -> (T, Option<Self>) {
        let outer = WATCHED.replace(Some((device, stream, None)));
        let result = work();
        (result, WATCHED.replace(outer).and_then(|(_, _, last)| last))
    }

    /// Whether the work before `earlier`, of the same device, has run once this has passed.
    pub(crate) fn covers(&self, earlier: &Self) -> bool {
        self.0.stream == earlier.0.stream && self.0.number >= earlier.0.number
    }

    /// Whether an earlier query or wait has seen it pass. This calls no driver.
    fn is_known_passed(&self) -> bool {
        self.0.known_passed.load(Ordering::Acquire)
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

    /// Makes later work on `stream` run after it.
    ///
    /// # Safety
    /// `stream` must be a live stream of `context`, and `key` its key. The device must be able to
    /// wait for this event.
    pub(super) unsafe fn precede(
        &self,
        context: &Context,
        (stream, key): (RawStream, StreamKey),
    ) -> Result<()> {
        let follower = Some((context.device, key));
        if self.is_known_passed() || *self.0.follower.lock() == follower {
            return Ok(());
        }
        // SAFETY: the stream is live and can wait for the event, which `self` keeps alive.
        unsafe { context.accelerator.run_after(stream, self.0.raw) }?;
        // Each capture on a stream has the same key, but is another graph.
        *self.0.follower.lock() = follower.filter(|_| !key.is_capture());
        Ok(())
    }

    /// Waits, and only logs an error. For callers that cannot return one, such as `drop`.
    pub(super) fn settle(&self) {
        if let Err(error) = self.wait() {
            detail!("while waiting for queued work: {error}");
        }
    }
}

/// The last resort when an event fails. If this fails too, the device has stopped running work.
fn drain(accelerator: &dyn Accelerator) {
    if let Err(error) = accelerator.synchronize() {
        detail!("while draining the device: {error}");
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
    pub(crate) fn has_passed(&self, wanted: impl Fn(StreamKey) -> bool) -> bool {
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

    /// Like [`has_passed`](Self::has_passed), from what is known without asking the driver.
    pub(crate) fn is_known_passed(&self, wanted: impl Fn(StreamKey) -> bool) -> bool {
        self.0.lock().iter().all(|fence| !wanted(fence.0.stream) || fence.is_known_passed())
    }

    /// Makes later work on `stream` run after that on the streams that `wanted` picks.
    ///
    /// # Safety
    /// `stream` must be a live stream of `context`, and `key` its key. The device must be able to
    /// wait for these events.
    pub(super) unsafe fn precede(
        &self,
        context: &Context,
        stream: (RawStream, StreamKey),
        wanted: impl Fn(StreamKey) -> bool,
    ) -> Result<()> {
        // SAFETY: this function requires of its caller what `Fence::precede` does.
        self.fences(wanted).iter().try_for_each(|fence| unsafe { fence.precede(context, stream) })
    }
}
