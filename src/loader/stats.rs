//! Where a loader's time goes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// What a loader has done, over all its epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoaderStats {
    /// The time spent sampling, summed over the threads.
    pub sampling: Duration,
    /// The same for gathering. A device's own work is only queued, so its time is not in here.
    pub gathering: Duration,
    /// The time for which the consumer's thread was kept waiting for batches.
    pub waiting: Duration,
    /// The batches that were handed over.
    pub batches: u64,
    /// Their rows, of all tables together.
    pub rows: u64,
    /// The size of those rows.
    pub bytes: u64,
    /// Those of the rows that were in their table's cache on the device.
    pub cache_hits: u64,
}

/// The fields of [`LoaderStats`] in order, with times in nanoseconds. They are atomics, since a
/// forked child could inherit a held lock.
#[derive(Default)]
pub(super) struct Counters([AtomicU64; 7]);

impl Counters {
    pub(super) fn add(&self, stats: &LoaderStats) {
        let LoaderStats { sampling, gathering, waiting, batches, rows, bytes, cache_hits } = *stats;
        let times = [sampling, gathering, waiting].map(|time| time.as_nanos() as u64);
        let values = times.into_iter().chain([batches, rows, bytes, cache_hits]);
        for (counter, value) in self.0.iter().zip(values).filter(|&(_, value)| value > 0) {
            counter.fetch_add(value, Relaxed);
        }
    }

    pub(super) fn read(&self, reset: bool) -> LoaderStats {
        let read = |counter: &AtomicU64| match reset {
            true => counter.swap(0, Relaxed),
            false => counter.load(Relaxed),
        };
        let [times @ .., batches, rows, bytes, cache_hits] = self.0.each_ref().map(read);
        let [sampling, gathering, waiting] = times.map(Duration::from_nanos);
        LoaderStats { sampling, gathering, waiting, batches, rows, bytes, cache_hits }
    }
}
