//! Tracking what has changed in a table, so that a replica can be kept up to date.

use super::DynamicTable;
use super::admission::unknown_in;
use super::arrays::{Given, NamedArrays, array_of};
use crate::error::invalid;
use crate::ids::{IdList, ReusableMap};
use crate::memory::fallible;
use crate::{ArrayRef, Result};

/// Listing this many removals is always cheap, however small the table is.
const FEW_REMOVALS: usize = 4096;

#[derive(Default)]
pub(super) struct Changes {
    /// `None` while the next set will be the whole table, so a table with no replica tracks
    /// nothing.
    since_taken: Option<SinceTaken>,
    /// The number of the last set that was taken, counting from 1.
    pub taken: u64,
    /// The number of the last set that was applied.
    pub applied: u64,
}

#[derive(Default)]
struct SinceTaken {
    is_changed: Vec<bool>,
    removed: IdList,
}

impl Changes {
    pub(super) fn nbytes(&self) -> usize {
        let nbytes = |since: &SinceTaken| since.is_changed.len() + 8 * since.removed.len();
        self.since_taken.as_ref().map_or(0, nbytes)
    }

    /// Reserves room to track `rows` rows, and returns the ids of `leaving` for `note_removed`.
    pub(super) fn prepare(
        &mut self,
        rows: usize,
        leaving: &[usize],
        map: &ReusableMap,
    ) -> Result<IdList> {
        // An empty table may switch between integer and text ids, which one list of removals cannot
        // hold. So the next set is the whole table.
        self.since_taken.take_if(|since| map.len() == 0 && since.removed.len() > 0);
        let Some(since) = &mut self.since_taken else { return Ok(IdList::default()) };
        fallible::lengthen(&mut since.is_changed, rows)?;
        map.ids_of(leaving)
    }

    pub(super) fn note_rows(&mut self, rows: impl Iterator<Item = usize>) {
        if let Some(since) = &mut self.since_taken {
            rows.for_each(|row| since.is_changed[row] = true);
        }
    }

    /// Adds to the list of removed ids. Once that is much longer than the table, or cannot grow,
    /// the next set is the whole table instead.
    pub(super) fn note_removed(&mut self, ids: IdList, table_len: usize) {
        self.since_taken.take_if(|since| {
            since.removed.append(ids).is_err() || since.removed.len() > table_len + FEW_REMOVALS
        });
    }

    /// Restarts the tracking after loading a checkpoint that was saved after set `number`.
    pub(super) fn start_from(&mut self, number: u64) {
        *self = Self { since_taken: None, taken: number, applied: number };
    }
}

impl DynamicTable {
    /// What has changed since the last call, for [`apply_changes`](Self::apply_changes).
    ///
    /// | Name | Contents |
    /// |---|---|
    /// | `ids`, `rows` | The ids that are new or have been trained, in order, and their rows |
    /// | `removed` | The ids that have been removed or evicted |
    /// | `counters` | The number of this set, and 1 if it is the whole table or else 0 |
    ///
    /// It is the whole table the first time, after [`load`](Self::load), and when more ids have been
    /// removed than are left.
    ///
    /// ```
    /// use hostgather::{DynamicOptions, DynamicTable};
    ///
    /// let trained = DynamicTable::new(4, DynamicOptions::new())?;
    /// let served = DynamicTable::new(4, DynamicOptions::new())?;
    /// trained.admit(&["tea", "jam"], None)?;
    /// served.apply_changes(&trained.take_changes()?)?;
    ///
    /// trained.remove(&["tea"])?;
    /// let changes = trained.take_changes()?;
    /// assert_eq!(changes["rows"].shape(), [0, 4]);
    /// served.apply_changes(&changes)?;
    /// assert_eq!(served.len()?, 1);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), after which the next call has these changes too.
    pub fn take_changes(&self) -> Result<NamedArrays> {
        self.change(|contents| {
            let (map, changes) = (&contents.map, &contents.changes);
            let (rows, removed) = match &changes.since_taken {
                None => (contents.sorted_rows()?, map.ids_of(&[])?),
                Some(since) => (since.changed_rows(map)?, since.still_removed(map)?),
            };
            let counters = [changes.taken as i64 + 1, changes.since_taken.is_none().into()];
            let arrays = NamedArrays::from([
                ("ids", map.ids_of(&rows)?.to_array()?),
                ("rows", contents.columns.rows.read(&rows)?),
                ("removed", removed.to_array()?),
                ("counters", array_of(&counters, &[2])?),
            ]);
            let is_changed = fallible::zeroed(map.rows())?;
            contents.changes.since_taken = Some(SinceTaken { is_changed, ..Default::default() });
            contents.changes.taken += 1;
            Ok(arrays)
        })
    }

    /// Applies a set of changes from another table's [`take_changes`](Self::take_changes). A
    /// concurrent read sees all of them or none.
    ///
    /// The sets must come in order. A table that joins later first [loads](Self::load) a checkpoint.
    ///
    /// See the example on [`take_changes`](Self::take_changes).
    ///
    /// # Errors
    /// Nothing has changed after any of these:
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if a set was missed, if the arrays are
    ///   not those of a table of this width, or if the ids would be more than `max_rows`.
    /// - [`WrongDType`](crate::Error::WrongDType) for ids of the other kind, text or integers.
    /// - [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn apply_changes<'a>(
        &self,
        changes: impl IntoIterator<Item = (impl AsRef<str>, impl Into<ArrayRef<'a>>)>,
    ) -> Result<()> {
        let given = Given::new("the changes", changes);
        let (ids, removed) = (given.ids("ids")?, given.ids("removed")?);
        let [number, is_whole] = given.counters()?;
        self.change(|contents| {
            // Applying the last set again does no harm, so a sender may retry.
            let applied = contents.changes.applied;
            if is_whole == 0 && number != applied && number != applied + 1 {
                return Err(invalid!(
                    "these are changes number {number}, but this table needs number {}; apply every \
                     set in order, or load a checkpoint of the table that they come from",
                    applied + 1
                ));
            }
            contents.overwrite(&ids, &given, (is_whole == 0).then_some(&removed))?;
            contents.changes.applied = number;
            Ok(())
        })
    }
}

impl SinceTaken {
    fn changed_rows(&self, map: &ReusableMap) -> Result<Vec<usize>> {
        let changed = || map.live_rows().filter(|&row| self.is_changed[row]);
        let mut rows = fallible::with_capacity(changed().count())?;
        rows.extend(changed());
        map.sort(&mut rows).map(|()| rows)
    }

    /// The distinct removed ids that are still gone.
    fn still_removed(&self, map: &ReusableMap) -> Result<IdList> {
        let removed = self.removed.reader();
        let (rows, _) = map.search(&removed)?;
        Ok(IdList::select(&removed, unknown_in(rows.as_slice()?))?.distinct()?.0)
    }
}
