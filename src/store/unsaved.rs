//! Noticing that a loaded table has writes that were never saved.
//!
//! Writes can come through views, which the library does not see. So the rows are compared with the
//! checksums that they had when they were loaded or last saved.

use std::process;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use log::Level;

use super::array_file;
use super::manifest::{ArrayRecord, Entry};
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::os::messages::{self, UNSAVED, warning};
use crate::{Device, Result, UnifiedTensor};

static TRACKED: PerProcess<Mutex<Vec<Weak<WriteTracker>>>> = PerProcess::new();

/// The row count and the checksum of each file that a table was saved in. It is empty for shards
/// that were mapped and not read.
#[derive(Clone, Default)]
pub(super) struct SavedRows(Vec<(usize, Option<u32>)>);

impl SavedRows {
    pub(super) fn of_entry(entry: &Entry) -> Self {
        let file = |array: &ArrayRecord| (array.shape[0], array.checksum());
        Self(entry.row_arrays().into_iter().map(file).collect())
    }

    pub(super) fn of_file(rows: usize, crc32: Option<u32>) -> Self {
        Self(vec![(rows, crc32)])
    }

    /// For a table from outside a store, which has no checksums of its own.
    pub(super) fn of_table(table: &UnifiedTensor) -> Result<Self> {
        let Some(rows) = table.stored.in_memory().filter(|_| table.is_writable()) else {
            return Ok(Self::default());
        };
        Ok(Self::of_file(table.len(), Some(array_file::checksum(rows)?)))
    }

    pub(super) fn differ_from(&self, table: &UnifiedTensor) -> Result<bool> {
        let Some(all) = table.stored.in_memory().filter(|_| table.is_writable()) else {
            return Ok(false);
        };
        let mut first = 0;
        for &(rows, crc32) in &self.0 {
            if crc32 != Some(array_file::checksum(&all.slice_rows(first..first + rows)?)?) {
                return Ok(true);
            }
            first += rows;
        }
        Ok(self.0.is_empty() && table.write_count() > 0)
    }
}

/// Reports a writable table's unsaved writes when its last handle goes.
pub(super) struct WriteTracker {
    name: String,
    table: UnifiedTensor,
    /// `None` once the writes have been given up, or reported.
    saved: Mutex<Option<SavedRows>>,
    is_trained: AtomicBool,
    /// A forked child leaves the report to its parent.
    process: u32,
}

impl WriteTracker {
    pub(super) fn new(name: &str, table: &UnifiedTensor, saved: SavedRows) -> Result<Arc<Self>> {
        let tracker = Arc::new(Self {
            name: name.into(),
            table: table.to(Device::CPU)?,
            saved: Some(saved).into(),
            is_trained: false.into(),
            process: process::id(),
        });
        let mut all = lock(TRACKED.get());
        if all.len() == all.capacity() {
            all.retain(|tracker| tracker.strong_count() > 0);
        }
        all.push(Arc::downgrade(&tracker));
        Ok(tracker)
    }

    /// Notes the rows as they have just been saved, in any store.
    pub(super) fn note_saved(&self, rows: SavedRows) {
        if let Some(saved) = &mut *lock(&self.saved) {
            *saved = rows;
        }
    }

    pub(super) fn note_trained(&self) {
        self.is_trained.store(true, Relaxed);
    }

    /// Nothing will be reported.
    pub(super) fn stop(&self) {
        *lock(&self.saved) = None;
    }

    fn report(&self) {
        let Self { name, table, .. } = self;
        let is_viewed = table.stored.in_memory().is_some_and(|rows| rows.buffer().is_viewed());
        // Summing the rows takes time, so an untouched table is spared it.
        if self.process != process::id() || table.write_count() == 0 && !is_viewed {
            return;
        }
        let saved = lock(&self.saved).take();
        if !saved.is_some_and(|saved| saved.differ_from(table).unwrap_or(true)) {
            return;
        }
        let text = format!(
            "the loaded table {name:?} has writes that were never saved in a store; save it under \
             its name to keep them, or call the store's revert to give them up"
        );
        // A model may be saved where the library cannot see it: by torch, or by another rank.
        match self.is_trained.load(Relaxed) {
            true => warning!("{text}"),
            false => messages::send(Level::Error, UNSAVED, text),
        }
    }
}

impl Drop for WriteTracker {
    fn drop(&mut self) {
        self.report();
    }
}

/// Logs the unsaved writes of the tables that are still open. Bindings call it as the program ends.
#[doc(hidden)]
pub fn report_unsaved_writes() {
    let all = std::mem::take(&mut *lock(TRACKED.get()));
    all.iter().filter_map(Weak::upgrade).for_each(|tracker| tracker.report());
}
