//! Noticing that a table was written after a batch was gathered from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::tables::Tables;
use crate::memory::access;

/// The tables of an epoch that makes batches ahead, with a version for each.
pub(super) struct WatchedTables {
    pub tables: Arc<Tables>,
    watches: Vec<Watch>,
}

struct Watch {
    /// Counts the writes to the table's bytes, through any table that wraps them.
    writes: Arc<AtomicU64>,
    version_at_last_batch: AtomicU64,
    /// Whether it was written between the last two batches. It probably will be again, so rows that
    /// were gathered ahead would be thrown away.
    is_changing: AtomicBool,
}

impl WatchedTables {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        let watches = tables.all.iter().map(|table| {
            let memory = table.rows.stored.in_memory();
            Watch {
                writes: memory.map(|rows| access::count_writes(rows.span())).unwrap_or_default(),
                version_at_last_batch: table.rows.write_count().into(),
                is_changing: false.into(),
            }
        });
        Self { watches: watches.collect(), tables }
    }

    /// Changes with every write. The table's own count adds what the watch on its bytes misses: a
    /// `refresh`, and writes to rows that came into memory after the watch began.
    fn version(&self, table: usize) -> u64 {
        self.watches[table].writes.load(Relaxed) + self.tables.all[table].rows.write_count()
    }

    /// Every table's version. Read them before gathering, so that a write during the gather shows.
    pub(super) fn versions(&self) -> Vec<u64> {
        (0..self.watches.len()).map(|table| self.version(table)).collect()
    }

    pub(super) fn is_changing(&self, table: usize) -> bool {
        self.watches[table].is_changing.load(Relaxed)
    }

    pub(super) fn mark_written(&self, table: usize) {
        self.watches[table].writes.fetch_add(1, Relaxed);
    }

    /// The table's version, as a batch is handed over.
    pub(super) fn version_at_handover(&self, table: usize) -> u64 {
        let (watch, version) = (&self.watches[table], self.version(table));
        let before = watch.version_at_last_batch.load(Relaxed);
        watch.version_at_last_batch.store(version, Relaxed);
        watch.is_changing.store(version != before, Relaxed);
        version
    }
}
