//! Readers and writers of table bytes, kept apart across the whole process.
//!
//! Tables that know nothing of each other may wrap the same bytes, so the lock is on ranges and not
//! on objects. Requests are served in order of arrival, which keeps a stream of readers from
//! starving a writer. A request names all of its ranges at once and has one place in line, so two
//! requests cannot wait for each other. For the same reason a thread that holds a guard must never
//! ask for another.
//!
//! A device reads and writes after the call that queued its work has returned. Such work is queued
//! under a guard and is known to a [`DeviceWork`], for which the host's readers and writers wait.

mod by_span;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

pub(crate) use self::by_span::BySpan;
use crate::Result;
use crate::os::fork::PerProcess;
use crate::os::{lock, stop};

/// How often a thread that waits in line looks whether its call was asked to stop.
const STOP_CHECK: Duration = Duration::from_millis(20);

/// A file's device and inode numbers.
pub(crate) type FileId = (u64, u64);

/// Bytes that may be contended.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    addresses: Range<usize>,
    /// Two mappings of one file are the same bytes at different addresses.
    files: Files,
}

#[derive(Clone, Debug)]
enum Files {
    AtMostOne(Option<FileId>),
    /// Sorted.
    Several(Arc<[FileId]>),
}

impl Span {
    pub(crate) fn new(addresses: Range<usize>, file: Option<FileId>) -> Self {
        Self { addresses, files: Files::AtMostOne(file) }
    }

    /// Bytes that are mapped from several files, which are sorted.
    pub(crate) fn of_files(addresses: Range<usize>, files: Arc<[FileId]>) -> Self {
        Self { addresses, files: Files::Several(files) }
    }

    fn files(&self) -> &[FileId] {
        match &self.files {
            Files::AtMostOne(file) => file.as_slice(),
            Files::Several(files) => files,
        }
    }

    fn shares_bytes_with(&self, other: &Self) -> bool {
        overlap(&self.addresses, &other.addresses)
            || self.files().iter().any(|file| other.files().binary_search(file).is_ok())
    }
}

/// Whether two ranges have a byte in common.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A device's queued work on a span.
pub(crate) trait DeviceWork: Send + Sync {
    /// Waits for the work that must end before `access` begins. It has ended even after an error.
    fn wait_before(&self, access: Access) -> Result<()>;
    /// Whether every write is known to have run. It never waits.
    fn has_finished_writing(&self) -> bool;
}

static LOCKS: PerProcess<Locks> = PerProcess::new();

#[derive(Default)]
struct Locks {
    line: Mutex<Line>,
    someone_left: Condvar,
    devices: BySpan<dyn DeviceWork>,
    a_device_has_written: AtomicBool,
}

/// Everyone who holds or awaits a guard, in order of arrival.
#[derive(Default)]
struct Line {
    claims: Vec<Claim>,
    next_ticket: u64,
    waiting: usize,
    /// Those of [`count_writes`].
    write_counts: Vec<(Span, Weak<AtomicU64>)>,
}

struct Claim {
    ticket: u64,
    span: Span,
    access: Access,
}

impl Line {
    /// Whether anyone ahead of `ticket` conflicts with `wanted`.
    #[inline]
    fn blocks(&self, ticket: u64, wanted: &[(Span, Access)]) -> bool {
        self.claims.iter().take_while(|earlier| earlier.ticket < ticket).any(|earlier| {
            wanted.iter().any(|(span, access)| {
                (*access == Access::Write || earlier.access == Access::Write)
                    && span.shares_bytes_with(&earlier.span)
            })
        })
    }
}

/// The right to read or write some spans, until dropped.
pub(crate) struct Guard {
    locks: &'static Locks,
    ticket: u64,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut line = lock(&self.locks.line);
        line.claims.retain(|claim| claim.ticket != self.ticket);
        if line.waiting > 0 {
            self.locks.someone_left.notify_all();
        }
    }
}

/// Queues a request. The guard grants nothing yet, and the mutex must be unlocked before the guard
/// is dropped.
#[inline]
fn join_line(wanted: &[(Span, Access)]) -> (Guard, MutexGuard<'static, Line>) {
    let locks = LOCKS.get();
    let mut line = lock(&locks.line);
    let ticket = line.next_ticket;
    line.next_ticket += 1;
    for (span, access) in wanted {
        line.claims.push(Claim { ticket, span: span.clone(), access: *access });
        if *access == Access::Write {
            let counts = line.write_counts.iter().filter(|(its, _)| its.shares_bytes_with(span));
            for count in counts.filter_map(|(_, count)| count.upgrade()) {
                count.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
    (Guard { locks, ticket }, line)
}

#[inline]
fn wait_in_line(wanted: &[(Span, Access)]) -> Result<Guard> {
    let (guard, mut line) = join_line(wanted);
    while line.blocks(guard.ticket, wanted) {
        stop::check()?;
        line.waiting += 1;
        let woken = guard.locks.someone_left.wait_timeout(line, STOP_CHECK);
        line = woken.unwrap_or_else(PoisonError::into_inner).0;
        line.waiting -= 1;
    }
    drop(line);
    Ok(guard)
}

/// Whether any device has written a table. Until then, readers need not look for device work.
#[inline]
pub(crate) fn a_device_has_written() -> bool {
    LOCKS.get().a_device_has_written.load(Ordering::Acquire)
}

/// For work by the CPU: waits for earlier conflicting work, on the host and on devices, and keeps
/// later work out.
#[inline]
pub(crate) fn for_host(wanted: &[(Span, Access)]) -> Result<Guard> {
    let guard = wait_in_line(wanted)?;
    for (span, access) in wanted {
        if *access == Access::Read && !a_device_has_written() {
            continue;
        }
        for work in guard.locks.devices.find(span) {
            let outcome = work.wait_before(*access);
            // A reader can go on, as the bytes have stopped changing. The device's next call will
            // meet the error itself.
            if *access == Access::Write {
                outcome?;
            }
        }
    }
    Ok(guard)
}

/// For queuing a device's work. It waits for the host only, so the caller must make its stream wait
/// for the devices.
pub(crate) fn for_device(wanted: &[(Span, Access)]) -> Result<Guard> {
    let guard = wait_in_line(wanted)?;
    if wanted.iter().any(|(_, access)| *access == Access::Write) {
        guard.locks.a_device_has_written.store(true, Ordering::Release);
    }
    Ok(guard)
}

/// [`for_host`], to read one span. It cannot be interrupted.
pub(crate) fn read(span: &Span) -> Guard {
    let guard = stop::obeying(None, || for_host(&[(span.clone(), Access::Read)]));
    guard.expect("a read fails only when it is interrupted")
}

/// [`for_host`], to write one span.
pub(crate) fn write(span: &Span) -> Result<Guard> {
    for_host(&[(span.clone(), Access::Write)])
}

/// Like [`for_host`], but gives `None` where that might wait. A write might wait whenever a device
/// maps the bytes, if only to update that device's cache.
#[inline]
pub(crate) fn try_for_host(wanted: &[(Span, Access)]) -> Option<Guard> {
    let (guard, line) = join_line(wanted);
    let is_blocked = line.blocks(guard.ticket, wanted);
    drop(line);
    let is_free = |(span, access): &(Span, Access)| match access {
        Access::Read if !a_device_has_written() => true,
        Access::Read => {
            guard.locks.devices.find(span).iter().all(|work| work.has_finished_writing())
        }
        Access::Write => guard.locks.devices.find(span).is_empty(),
    };
    (!is_blocked && wanted.iter().all(is_free)).then_some(guard)
}

/// A number that rises whenever a writer of any byte of `span` joins the line. Rows that are read
/// after a look at it are therefore current until it changes.
pub(crate) fn count_writes(span: Span) -> Arc<AtomicU64> {
    let (count, mut line) = (Arc::default(), lock(&LOCKS.get().line));
    line.write_counts.retain(|(_, count)| count.strong_count() > 0);
    line.write_counts.push((span, Arc::downgrade(&count)));
    count
}

/// Makes the host's users of `span` wait for `work`, for as long as that lives.
pub(crate) fn watch(span: Span, work: Weak<dyn DeviceWork>) {
    LOCKS.get().devices.insert(span, work);
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    fn try_read(span: Span) -> Option<Guard> {
        try_for_host(&[(span, Read)])
    }

    #[test]
    fn spans_conflict_by_address_or_by_file() {
        let span = Span::new;
        assert!(span(0..10, None).shares_bytes_with(&span(9..20, None)));
        assert!(!span(0..10, None).shares_bytes_with(&span(10..20, None)));
        assert!(!span(0..10, None).shares_bytes_with(&span(5..5, None)));
        assert!(span(0..10, Some((1, 2))).shares_bytes_with(&span(50..60, Some((1, 2)))));
        assert!(!span(0..10, Some((1, 2))).shares_bytes_with(&span(50..60, Some((1, 3)))));
    }

    #[test]
    fn a_guard_holds_all_of_its_spans() {
        let span = |start| Span::new(start..start + 10, None);
        let guard = for_host(&[(span(100), Write), (span(110), Read), (span(120), Write)]).unwrap();
        assert_eq!([100, 110, 120].map(|at| try_read(span(at)).is_some()), [false, true, false]);
        drop(guard);
        assert!(try_read(span(100)).is_some());
    }

    #[test]
    fn writers_that_name_their_spans_in_opposite_orders_take_turns() {
        let (a, b) = (Span::new(200..210, None), Span::new(210..220, None));
        let is_taken = AtomicBool::new(false);
        std::thread::scope(|scope| {
            for pair in [[&a, &b], [&b, &a]] {
                let (wanted, is_taken) = (pair.map(|span| (span.clone(), Write)), &is_taken);
                scope.spawn(move || {
                    for _ in 0..2000 {
                        let _guard = for_host(&wanted).unwrap();
                        assert!(!is_taken.swap(true, Ordering::SeqCst));
                        is_taken.store(false, Ordering::SeqCst);
                    }
                });
            }
        });
    }

    #[test]
    fn a_call_that_waits_in_line_can_be_stopped() {
        let span = Span::new(300..310, None);
        let reading = read(&span);
        let stopped = stop::supervise(|| std::ops::ControlFlow::Break(()), || write(&span));
        assert!(matches!(stopped, Err(crate::Error::Interrupted)));
        assert!(try_read(span).is_some(), "the writer has left the line");
        drop(reading);
    }
}
