//! Readers and writers of table bytes, kept apart across the whole process.
//!
//! Tables that know nothing of each other may wrap the same bytes, so the lock is on ranges and not
//! on objects. Requests are served in order of arrival, which keeps a stream of readers from
//! starving a writer, and means that a thread must never ask for a second guard while it has one.
//!
//! A device reads and writes after the call that queued its work has returned. Such work is queued
//! under a guard and is known to a [`DeviceUser`], for which the host's readers and writers wait.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use crate::Result;
use crate::os::fork::PerProcess;
use crate::os::lock;

/// A file's device and inode numbers.
pub(super) type FileId = (u64, u64);

/// Bytes that may be contended.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    addresses: Range<usize>,
    /// Two mappings of one file are the same bytes at different addresses.
    file: Option<FileId>,
}

impl Span {
    pub(crate) fn new(addresses: Range<usize>, file: Option<FileId>) -> Self {
        Self { addresses, file }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        overlap(&self.addresses, &other.addresses)
            || self.file.is_some_and(|f| other.file == Some(f))
    }
}

/// Whether two ranges have a byte in common.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// A device's queued work on a span. The work is over when a wait returns, even with an error.
pub(crate) trait DeviceUser: Any + Send + Sync {
    fn wait_for_all(&self) -> Result<()>;
    fn wait_for_writes(&self) -> Result<()>;
}

static LOCKS: PerProcess<Locks> = PerProcess::new();

#[derive(Default)]
struct Locks {
    line: Mutex<Line>,
    someone_left: Condvar,
    devices: Mutex<Vec<(Span, Weak<dyn DeviceUser>)>>,
    /// Until one has, readers need not look at `devices`.
    a_device_has_written: AtomicBool,
}

/// Everyone who holds or awaits a guard, in order of arrival.
#[derive(Default)]
struct Line {
    requests: Vec<Request>,
    next_ticket: u64,
    waiting: usize,
}

struct Request {
    ticket: u64,
    span: Span,
    writes: bool,
}

/// The right to read or write a span, until dropped.
pub(crate) struct Guard {
    locks: &'static Locks,
    ticket: u64,
}

fn acquire(span: &Span, writes: bool) -> Guard {
    let locks = LOCKS.get();
    let mut line = lock(&locks.line);
    let ticket = line.next_ticket;
    line.next_ticket += 1;
    line.requests.push(Request { ticket, span: span.clone(), writes });
    let in_the_way = |other: &Request| {
        other.ticket < ticket && (writes || other.writes) && span.conflicts_with(&other.span)
    };
    while line.requests.iter().any(in_the_way) {
        line.waiting += 1;
        line = (locks.someone_left.wait(line)).unwrap_or_else(PoisonError::into_inner);
        line.waiting -= 1;
    }
    Guard { locks, ticket }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut line = lock(&self.locks.line);
        line.requests.retain(|request| request.ticket != self.ticket);
        if line.waiting > 0 {
            self.locks.someone_left.notify_all();
        }
    }
}

impl Guard {
    /// The devices that use any of `span`.
    pub(crate) fn devices(&self, span: &Span) -> Vec<Arc<dyn DeviceUser>> {
        let devices = lock(&self.locks.devices);
        let conflicting = devices.iter().filter(|(used, _)| used.conflicts_with(span));
        conflicting.filter_map(|(_, user)| user.upgrade()).collect()
    }

    /// Those of them that may have queued a write.
    #[inline]
    pub(crate) fn writing_devices(&self, span: &Span) -> Vec<Arc<dyn DeviceUser>> {
        match self.locks.a_device_has_written.load(Ordering::Acquire) {
            true => self.devices(span),
            false => Vec::new(),
        }
    }
}

/// Waits for earlier writers of `span`, on the host and on devices, and keeps later ones out.
pub(crate) fn read(span: &Span) -> Guard {
    let guard = acquire(span, false);
    for device in guard.writing_devices(span) {
        // The bytes have stopped changing, and the device's next call will meet the error itself.
        let _ = device.wait_for_writes();
    }
    guard
}

/// Waits for all earlier users of `span`, on the host and on devices, and keeps later ones out.
pub(crate) fn write(span: &Span) -> Result<Guard> {
    let guard = acquire(span, true);
    guard.devices(span).iter().try_for_each(|device| device.wait_for_all())?;
    Ok(guard)
}

/// For queuing a device's read. The caller orders it after [`Guard::writing_devices`].
pub(crate) fn queue_read(span: &Span) -> Guard {
    acquire(span, false)
}

/// For queuing a device's write. The caller orders it after [`Guard::devices`].
pub(crate) fn queue_write(span: &Span) -> Guard {
    let guard = acquire(span, true);
    guard.locks.a_device_has_written.store(true, Ordering::Release);
    guard
}

/// Makes users of `span` heed `user`, for as long as that lives.
pub(crate) fn watch(span: Span, user: &Arc<impl DeviceUser>) {
    let mut devices = lock(&LOCKS.get().devices);
    devices.retain(|(_, user)| user.strong_count() > 0);
    devices.push((span, Arc::downgrade(user) as _));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_conflict_by_address_or_by_file() {
        let span = Span::new;
        assert!(span(0..10, None).conflicts_with(&span(9..20, None)));
        assert!(!span(0..10, None).conflicts_with(&span(10..20, None)));
        assert!(!span(0..10, None).conflicts_with(&span(5..5, None)));
        assert!(span(0..10, Some((1, 2))).conflicts_with(&span(50..60, Some((1, 2)))));
        assert!(!span(0..10, Some((1, 2))).conflicts_with(&span(50..60, Some((1, 3)))));
    }
}
