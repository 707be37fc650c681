//! Readers and writers of table bytes, kept apart across the whole process.
//!
//! Tables that know nothing of each other may wrap the same bytes, so the lock is on ranges and not
//! on objects. Requests are served in order of arrival, which keeps a stream of readers from
//! starving a writer, and means that a thread must never ask for a second guard while it has one.
//!
//! A device reads after the call that queued its work has returned. Such work is queued under a
//! read guard and leaves a [`PendingReads`] behind, for which writers wait.

use std::ops::Range;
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

/// Reads that a device has been asked for and may not have finished.
pub(crate) trait PendingReads: Send + Sync {
    fn wait(&self) -> Result<()>;
}

static LOCKS: PerProcess<Locks> = PerProcess::new();

#[derive(Default)]
struct Locks {
    line: Mutex<Line>,
    someone_left: Condvar,
    devices: Mutex<Vec<(Span, Weak<dyn PendingReads>)>>,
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

/// Waits for earlier writers of `span`, and keeps later ones out.
pub(crate) fn read(span: &Span) -> Guard {
    acquire(span, false)
}

/// Waits for all earlier users of `span`, on the host and on devices, and keeps later ones out.
pub(crate) fn write(span: &Span) -> Result<Guard> {
    let guard = acquire(span, true);
    let readers: Vec<_> = lock(&guard.locks.devices)
        .iter()
        .filter(|(read, _)| read.conflicts_with(span))
        .filter_map(|(_, reads)| reads.upgrade())
        .collect();
    readers.iter().try_for_each(|reads| reads.wait())?;
    Ok(guard)
}

/// Makes writers of `span` wait for `reads`, for as long as that lives.
pub(crate) fn watch(span: Span, reads: &Arc<impl PendingReads + 'static>) {
    let mut devices = lock(&LOCKS.get().devices);
    devices.retain(|(_, reads)| reads.strong_count() > 0);
    devices.push((span, Arc::downgrade(reads) as _));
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
