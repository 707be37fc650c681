//! The tables that one handle has opened, and when it lets them go.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::array_file;
use super::manifest::{ArrayRecord, Entry};
use crate::os::lock;
use crate::os::messages::warning;
use crate::table::Giver;
use crate::{Result, UnifiedTensor};

#[derive(Default)]
pub(super) struct ServedTables(Mutex<HashMap<String, Arc<Served>>>);

pub(super) struct Served {
    pub table: UnifiedTensor,
    /// For a table that takes writes: the checksum that each run of its rows has in the store.
    /// Views can write unseen, so unsaved writes are found by comparing checksums.
    saved: Vec<Run>,
    /// How many handles have been given out.
    given: AtomicU64,
    link: Arc<Link>,
}

/// What a table's handles share with the store that gave them out. It goes with the last of either.
struct Link {
    tables: Weak<ServedTables>,
    name: String,
    writes: Arc<AtomicU64>,
    saved_writes: AtomicU64,
}

impl Giver for Link {
    fn closing(&self, handle: &UnifiedTensor) -> Result<()> {
        self.tables.upgrade().map_or(Ok(()), |tables| tables.release(&self.name, handle))
    }

    fn saved(&self, writes: u64) {
        self.saved_writes.fetch_max(writes, Relaxed);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.writes.load(Relaxed) > self.saved_writes.load(Relaxed) {
            let name = &self.name;
            warning!("the loaded table {name:?} is dropped with writes that were never saved");
        }
    }
}

struct Run {
    rows: usize,
    crc32: Option<u32>,
}

fn runs_of(entry: &Entry) -> Vec<Run> {
    let run = |array: &ArrayRecord| Run {
        rows: array.shape[0],
        crc32: u32::from_str_radix(&array.crc32, 16).ok(),
    };
    entry.row_arrays().into_iter().map(run).collect()
}

impl Served {
    fn new(table: UnifiedTensor, entry: Option<&Entry>, link: Arc<Link>) -> Result<Self> {
        let saved = match entry {
            Some(entry) => runs_of(entry),
            None if table.is_writable() && table.has_views() => {
                vec![Run { rows: table.len(), crc32: Some(array_file::checksum(table.host()?)?) }]
            }
            None => Vec::new(),
        };
        Ok(Self { table, saved, given: AtomicU64::new(0), link })
    }

    /// A handle for the user. Closing the last one makes the store let go of the table too.
    pub(super) fn give(&self) -> UnifiedTensor {
        let table = self.table.share().on_close(Arc::clone(&self.link) as _);
        self.given.fetch_add(1, Relaxed);
        table
    }

    fn has_unsaved_writes(&self) -> Result<bool> {
        if !self.table.is_writable() {
            return Ok(false);
        }
        // Shards that were mapped at first have not been read, and so have no checksum. Any write
        // loads them, so once they are loaded they count as written.
        if self.saved.is_empty() {
            return Ok(self.table.has_views());
        }
        let mut first = 0;
        for &Run { rows, crc32 } in &self.saved {
            let run = self.table.host()?.slice_rows(first..first + rows)?;
            if crc32 != Some(array_file::checksum(&run)?) {
                return Ok(true);
            }
            first += rows;
        }
        Ok(false)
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
        let (tables, writes) = (Arc::downgrade(self), table.write_counter());
        let link = Link { tables, name: name.into(), writes, saved_writes: 0.into() };
        Ok(self.insert(name, Served::new(table, entry, link.into())?))
    }

    fn insert(&self, name: &str, served: Served) -> Arc<Served> {
        let served = Arc::new(served);
        lock(&self.0).insert(name.into(), Arc::clone(&served));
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
                "the table {name:?} may have writes that are not saved; it stays in memory though closed, \
                 so take it again and save it in a store to keep them"
            );
            return Ok(());
        }
        served.link.saved(closing.write_count());
        let mut tables = lock(&self.0);
        // Another thread may have taken the table meanwhile, or be about to.
        if Arc::strong_count(&served) == 2
            && served.given.load(Relaxed) == given
            && tables.get(name).is_some_and(|current| Arc::ptr_eq(current, &served))
        {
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
        self.insert(name, Served::new(table, Some(entry), Arc::clone(&served.link)).ok()?);
        Some(())
    }

    pub(super) fn retain(&self, mut is_current: impl FnMut(&str) -> bool) {
        let stale: Vec<_> = lock(&self.0).extract_if(|name, _| !is_current(name)).collect();
        // Not under the lock, since dropping a table may wait for a device.
        drop(stale);
    }
}
