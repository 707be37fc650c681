//! The tables that one handle has opened, and when it lets them go.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::manifest::Entry;
use super::unsaved::{SavedRows, WriteTracker};
use crate::os::lock;
use crate::table::Giver;
use crate::{Result, UnifiedTensor};

#[derive(Default)]
pub(super) struct ServedTables(Mutex<HashMap<String, Arc<Served>>>);

pub(super) struct Served {
    pub table: UnifiedTensor,
    /// What this store has of a table that takes writes.
    saved: SavedRows,
    /// How many handles have been given out.
    given: AtomicU64,
    link: Arc<Link>,
}

/// What a table's handles share with the store that gave them out. It goes with the last of either.
struct Link {
    tables: Weak<ServedTables>,
    name: String,
    /// Set if the table takes writes.
    tracker: Option<Arc<WriteTracker>>,
}

impl Giver for Link {
    fn closing(&self, handle: &UnifiedTensor) -> Result<()> {
        self.tables.upgrade().map_or(Ok(()), |tables| tables.release(&self.name, handle))
    }

    fn saved(&self, rows: usize, crc32: Option<u32>) {
        self.tracker.iter().for_each(|own| own.note_saved(SavedRows::of_file(rows, crc32)));
    }

    fn trained(&self) {
        self.tracker.iter().for_each(|tracker| tracker.note_trained());
    }
}

impl Served {
    /// The table's unsaved writes, now and later, are no longer reported.
    pub(super) fn give_up_writes(&self) {
        self.link.tracker.iter().for_each(|tracker| tracker.stop());
    }

    /// A handle for the user. Closing the last one makes the store let go of the table too.
    pub(super) fn give(&self) -> UnifiedTensor {
        let table = self.table.share().on_close(Arc::clone(&self.link) as _);
        self.given.fetch_add(1, Relaxed);
        table
    }

    fn has_unsaved_writes(&self) -> Result<bool> {
        self.saved.differ_from(&self.table)
    }
}

impl ServedTables {
    pub(super) fn find(&self, name: &str) -> Option<Arc<Served>> {
        lock(&self.0).get(name).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Served>> {
        lock(&self.0).values().cloned().collect()
    }

    /// Serves a table that has just been opened, from `entry` if it is a store's.
    pub(super) fn add(
        self: &Arc<Self>,
        name: &str,
        table: UnifiedTensor,
        entry: Option<&Entry>,
    ) -> Result<Arc<Served>> {
        let saved = match entry {
            Some(entry) => SavedRows::of_entry(entry),
            None => SavedRows::of_table(&table)?,
        };
        let tracker = table.is_writable().then(|| WriteTracker::new(name, &table, saved.clone()));
        let (tables, tracker) = (Arc::downgrade(self), tracker.transpose()?);
        Ok(self.insert(table, saved, Link { tables, name: name.into(), tracker }.into()))
    }

    fn insert(&self, table: UnifiedTensor, saved: SavedRows, link: Arc<Link>) -> Arc<Served> {
        let served = Arc::new(Served { table, saved, given: AtomicU64::new(0), link });
        lock(&self.0).insert(served.link.name.clone(), Arc::clone(&served));
        served
    }

    fn release(&self, name: &str, closing: &UnifiedTensor) -> Result<()> {
        let Some(served) = self.find(name).filter(|served| served.table.is_same(closing)) else {
            return Ok(());
        };
        let given = served.given.load(Relaxed);
        // Two handles are the store's own and the one that is closing. Any more are still in use.
        if closing.handles() > 2 {
            return Ok(());
        }
        if served.has_unsaved_writes()? {
            log::warn!(
                "the table {name:?} has writes that are not saved, so it stays in memory though \
                 closed; take it again and save it, or call the store's revert"
            );
            return Ok(());
        }
        let mut tables = lock(&self.0);
        // Another thread may have taken the table meanwhile, or be about to.
        if Arc::strong_count(&served) == 2
            && served.given.load(Relaxed) == given
            && tables.get(name).is_some_and(|current| Arc::ptr_eq(current, &served))
        {
            served.give_up_writes();
            tables.remove(name);
        }
        Ok(())
    }

    pub(super) fn has_unsaved_writes(&self, name: &str) -> Result<bool> {
        self.find(name).map_or(Ok(false), |served| served.has_unsaved_writes())
    }

    /// Goes on serving the table `name` if it is `saved`, which has just become `entry`.
    pub(super) fn keep(&self, name: &str, saved: &UnifiedTensor, entry: &Entry) -> Option<()> {
        let served = self.find(name).filter(|served| served.table.has_same_rows(saved))?;
        let table = served.table.share().with_id_maps(saved.id_maps().clone()).ok()?;
        let rows = SavedRows::of_entry(entry);
        served.link.tracker.iter().for_each(|tracker| tracker.note_saved(rows.clone()));
        self.insert(table, rows, Arc::clone(&served.link));
        Some(())
    }

    /// Stops serving the tables that `is_stale` picks, and returns them with their names. Dropping
    /// one may wait for a device, so it must not happen under the lock.
    pub(super) fn remove_if(&self, is_stale: impl Fn(&str) -> bool) -> Vec<(String, Arc<Served>)> {
        lock(&self.0).extract_if(|name, _| is_stale(name)).collect()
    }
}
