//! Noticing that a table was written after a batch was gathered from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::tables::Tables;
use crate::table::WriteWatch;

/// The tables of an epoch that makes batches ahead, with a version for each.
pub(super) struct WatchedTables {
    pub tables: Arc<Tables>,
    watches: Vec<Watch>,
}

struct Watch {
    writes: WriteWatch,
    version_at_last_batch: AtomicU64,
    /// Whether it was written between the last two batches. It probably will be again, so rows that
    /// were gathered ahead would be thrown away.
    is_changing: AtomicBool,
}

impl WatchedTables {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        let watches = tables.all.iter().map(|table| {
            let writes = WriteWatch::new(&table.rows);
            let version_at_last_batch = writes.version().into();
            Watch { writes, version_at_last_batch, is_changing: false.into() }
        });
        Self { watches: watches.collect(), tables }
    }

    /// Every table's version. Read them before gathering, so that a write during the gather shows.
    pub(super) fn versions(&self) -> Vec<u64> {
        self.watches.iter().map(|watch| watch.writes.version()).collect()
    }

    pub(super) fn is_changing(&self, table: usize) -> bool {
        self.watches[table].is_changing.load(Relaxed)
    }

    pub(super) fn mark_written(&self, table: usize) {
        self.watches[table].writes.mark_written();
    }

    /// The table's version, as a batch is handed over.
    pub(super) fn version_at_handover(&self, table: usize) -> u64 {
        let watch = &self.watches[table];
        let version = watch.writes.version();
        let before = watch.version_at_last_batch.load(Relaxed);
        watch.version_at_last_batch.store(version, Relaxed);
        watch.is_changing.store(version != before, Relaxed);
        version
    }
}
