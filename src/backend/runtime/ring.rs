//! The pinned memory through which everything is copied to and from a device.
//!
//! Space is leased in order and comes back in order, when the copy that used it has run. While one
//! chunk is on the link the host fills the next, and a host that runs a whole ring ahead waits.

use std::collections::VecDeque;
use std::ops::Range;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Fence, Pinned};
use crate::Result;
use crate::backend::interface::Accelerator;

/// The largest lease: enough to make a copy's fixed cost small, and to occupy the thread pool.
pub(super) const CHUNK: usize = 4 << 20;
const RING: usize = 8 * CHUNK;
const ALIGNMENT: usize = 256;

pub(super) struct Ring {
    /// Oldest first.
    spans: Mutex<VecDeque<Span>>,
    lease_ended: Condvar,
    memory: Pinned,
}

struct Span {
    bytes: Range<usize>,
    state: State,
}

enum State {
    Leased,
    Copying(Fence),
    Free,
}

impl Ring {
    pub(super) fn new(accelerator: &'static dyn Accelerator) -> Result<Self> {
        Ok(Self {
            spans: Mutex::default(),
            lease_ended: Condvar::new(),
            memory: Pinned::allocate(accelerator, RING)?,
        })
    }

    /// A thread that has a lease must not ask for another, nor for a guard of `access`.
    pub(super) fn lease(&self, len: usize) -> Result<Lease<'_>> {
        assert!(len <= CHUNK);
        let len = len.max(1).next_multiple_of(ALIGNMENT);
        let mut spans = self.spans.lock();
        loop {
            while spans.front().is_some_and(Span::is_over) {
                spans.pop_front();
            }
            let ends = spans.front().zip(spans.back());
            let taken = ends.map(|(oldest, newest)| (oldest.bytes.start, newest.bytes.end));
            if let Some(start) = find_room(taken, len) {
                spans.push_back(Span { bytes: start..start + len, state: State::Leased });
                return Ok(Lease { ring: self, start, copy: None });
            }
            match &spans[0].state {
                State::Copying(fence) => {
                    let fence = fence.clone();
                    MutexGuard::unlocked(&mut spans, || fence.wait())?;
                }
                _ => self.lease_ended.wait(&mut spans),
            }
        }
    }
}

/// Where `len` bytes fit, given the start of the oldest span and the end of the newest.
fn find_room(taken: Option<(usize, usize)>, len: usize) -> Option<usize> {
    match taken {
        None => Some(0),
        Some((oldest, end)) if end <= oldest => (end + len <= oldest).then_some(end),
        Some((_, end)) if end + len <= RING => Some(end),
        Some((oldest, _)) => (len <= oldest).then_some(0),
    }
}

impl Span {
    fn is_over(&self) -> bool {
        match &self.state {
            State::Leased => false,
            State::Copying(fence) => fence.has_passed(),
            State::Free => true,
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        for span in self.spans.get_mut() {
            if let State::Copying(fence) = &span.state {
                fence.settle();
            }
        }
    }
}

/// Part of the ring, for one thread's use.
pub(super) struct Lease<'a> {
    ring: &'a Ring,
    start: usize,
    copy: Option<Fence>,
}

impl Lease<'_> {
    pub(super) fn start(&self) -> *mut u8 {
        self.ring.memory.start().as_ptr().wrapping_add(self.start)
    }

    /// Gives the space back once `copy` has passed, and not at once as dropping does.
    pub(super) fn end_after(mut self, copy: Fence) {
        self.copy = Some(copy);
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut spans = self.ring.spans.lock();
        let span = spans.iter_mut().rev().find(|span| span.bytes.start == self.start);
        span.expect("a leased span stays").state =
            self.copy.take().map_or(State::Free, State::Copying);
        self.ring.lease_ended.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_found_after_the_newest_span_or_before_the_oldest() {
        assert_eq!(find_room(None, CHUNK), Some(0));
        assert_eq!(find_room(Some((0, RING - 256)), 256), Some(RING - 256));
        assert_eq!(find_room(Some((0, RING - 256)), 512), None);
        assert_eq!(find_room(Some((512, RING - 256)), 512), Some(0));
        assert_eq!(find_room(Some((1024, 512)), 512), Some(512));
        assert_eq!(find_room(Some((1024, 512)), 768), None);
        assert_eq!(find_room(Some((1024, 1024)), 256), None);
    }
}
