//! Noticing that a table has been written.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::UnifiedTensor;
use crate::memory::access;

/// Counts the library's writes to a table's bytes, through whichever table. It keeps no table open.
pub struct WriteWatch {
    to_bytes: Arc<AtomicU64>,
    /// The table's own count adds what the watch on its bytes misses: a `refresh` of a table on disk,
    /// writes to rows that came into memory after the watch began, and those of a forked child.
    to_table: Arc<AtomicU64>,
}

impl WriteWatch {
    /// Starts to watch `table`.
    pub fn new(table: &UnifiedTensor) -> Self {
        let to_bytes = table.stored.in_memory().map(|rows| access::count_writes(rows.span()));
        Self { to_bytes: to_bytes.unwrap_or_default(), to_table: Arc::clone(&table.write_count) }
    }

    /// A number that rises with each write. Rows that are read after it are current until it changes.
    pub fn version(&self) -> u64 {
        self.to_bytes.load(Relaxed) + self.to_table.load(Relaxed)
    }

    /// Counts a write that the library did not make.
    pub(crate) fn mark_written(&self) {
        self.to_bytes.fetch_add(1, Relaxed);
    }
}
