//! Other runtimes' device arrays, kept alive until the work that uses them has run.
//!
//! An allocator reuses a freed block at once, trusting the order of the stream that it was
//! allocated on. Our kernel may be on another.
//!
//! Asking whether work has run takes as many driver calls as a gather does. So a stream's calls share
//! one loan, and the loans are reviewed only every few calls, or sooner if they may hold much memory.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hostgather::{Error, Event, Stream};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::argument::Memory;
use crate::array::Array;
use crate::call::{detached, sized};

const CALLS_BETWEEN_REVIEWS: usize = 8;
const BYTES_BETWEEN_REVIEWS: usize = 16 << 20;
/// Rows may be a small view of a large buffer, all of which a loan keeps.
const LONGEST_WAIT_WITH_ROWS: Duration = Duration::from_millis(1);

/// Locks a mutex that is only ever held with the GIL, so that no fork can find it locked.
pub fn lock<'a, T>(_: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The arrays of some calls on one stream. Dropping it waits for their work.
pub struct Loan {
    done: Event,
    arrays: Vec<Py<Array>>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // In a forked child, freeing them could call the driver.
        if !self.arrays.is_empty()
            && let Err(Error::DeviceUnavailable { .. }) = self.done.synchronize()
        {
            std::mem::forget(std::mem::take(&mut self.arrays));
        }
    }
}

#[derive(Default)]
struct Ledger {
    /// Loans that an earlier review found unfinished, oldest first. They take no more arrays, or a
    /// host that keeps ahead of the device would never see one end.
    reviewed: VecDeque<Loan>,
    /// One for each stream that has been used since.
    recent: Vec<Loan>,
    recent_calls: usize,
    recent_bytes: usize,
    /// Time of the oldest unreviewed call that borrowed a non-integer array.
    rows_since: Option<Instant>,
    /// Recently lent addresses. A buffer that is passed again and again is not counted as more
    /// memory.
    last_addresses: SmallVec<[usize; 4]>,
}

impl Ledger {
    fn add(&mut self, mut loan: Loan) {
        let address = |array: &Py<Array>| array.get().start.addr();
        for array in loan.arrays.iter().filter(|a| !self.last_addresses.contains(&address(a))) {
            self.recent_bytes += array.get().count() * array.get().dtype.size();
            if !array.get().dtype.is_integer() {
                self.rows_since.get_or_insert_with(Instant::now);
            }
        }
        self.last_addresses = loan.arrays.iter().map(address).collect();
        self.recent_calls += 1;
        match self.recent.iter_mut().find(|earlier| loan.done.covers(&earlier.done)) {
            Some(earlier) => {
                earlier.arrays.append(&mut loan.arrays);
                std::mem::swap(&mut earlier.done, &mut loan.done);
            }
            None => self.recent.push(loan),
        }
    }

    fn is_due(&self) -> bool {
        self.recent_calls >= CALLS_BETWEEN_REVIEWS
            || self.recent_bytes >= BYTES_BETWEEN_REVIEWS
            || self.rows_since.is_some_and(|since| since.elapsed() >= LONGEST_WAIT_WITH_ROWS)
    }

    /// Oldest first.
    fn take_all(&mut self) -> VecDeque<Loan> {
        (self.recent_calls, self.recent_bytes, self.rows_since) = (0, 0, None);
        self.reviewed.extend(self.recent.drain(..));
        std::mem::take(&mut self.reviewed)
    }
}

/// Loans are dropped outside the lock, since a producer's deleter may run Python code that
/// re-enters.
#[derive(Default)]
pub struct Loans(Mutex<Ledger>);

impl Loans {
    /// Runs `work` without the GIL, and keeps those of `arrays` that are on a device until what it
    /// has queued on `stream` has run. Work that stays on the host is [`sized`] by `bytes`.
    pub fn lend<'a, 'py: 'a, T: Send>(
        &self,
        py: Python<'py>,
        stream: Option<Stream>,
        arrays: impl IntoIterator<Item = &'a Memory<'py>>,
        bytes: usize,
        work: impl FnOnce() -> hostgather::Result<T> + Send,
    ) -> PyResult<T> {
        // A per-thread default stream belongs to the caller, so work on a stream stays on this
        // thread.
        let Some(stream) = stream else { return sized(py, bytes, work) };
        let lent =
            arrays.into_iter().filter(|array| !array.device.is_cpu()).filter_map(Memory::borrowed);
        let arrays: Vec<_> = lent.map(|array| array.clone().unbind()).collect();
        if arrays.is_empty() {
            return detached(py, work);
        }
        let is_due = lock(py, &self.0).is_due();
        let mut unfinished = if is_due { self.take_all(py) } else { VecDeque::new() };
        let mut loan = None;
        let work_and_review = || {
            let (outcome, done) = Event::covering(&stream, work);
            // With no event there is nothing to wait for. Either the stream is capturing, and whoever
            // replays the graph keeps its arrays, or the event failed and the device was drained.
            loan = done.map(|done| Loan { done, arrays });
            while loan.is_some()
                && unfinished.front().is_some_and(|oldest| oldest.done.is_complete())
            {
                unfinished.pop_front();
            }
            outcome
        };
        let outcome = detached(py, || stream.entered(work_and_review));
        let mut ledger = lock(py, &self.0);
        ledger.reviewed.append(&mut unfinished);
        loan.into_iter().for_each(|loan| ledger.add(loan));
        outcome
    }

    pub fn take_all(&self, py: Python<'_>) -> VecDeque<Loan> {
        lock(py, &self.0).take_all()
    }
}
