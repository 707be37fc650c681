//! Saving a growing table, and loading it.

use super::DynamicTable;
use super::admission::unknown_in;
use super::arrays::{Given, NamedArrays, array_of, copy_row};
use super::contents::{Contents, Exchange};
use super::holds::known;
use super::sightings::Sightings;
use crate::error::invalid;
use crate::ids::{IdList, UNKNOWN};
use crate::memory::fallible;
use crate::tensor::DType;
use crate::{ArrayRef, Result};

impl DynamicTable {
    /// A checkpoint: a copy of all that training needs to resume, except the options and the
    /// optimisers' state.
    ///
    /// | Name | Contents |
    /// |---|---|
    /// | `ids`, `rows` | The ids, in order, and their rows |
    /// | `scores` | For each id, its lookups and the time of the last. Empty unless the table may evict |
    /// | `waiting` | For each id that has no row yet, a hash of it, its sightings, and their age |
    /// | `counters` | The time, and the number of the last set of changes |
    ///
    /// ```
    /// use hostgather::{DynamicOptions, DynamicTable};
    ///
    /// let table = DynamicTable::new(4, DynamicOptions::new())?;
    /// table.admit(&[30, 10], None)?;
    /// let checkpoint = table.save()?;
    /// assert_eq!(checkpoint["ids"].as_slice::<i64>()?, [10, 30]);
    ///
    /// let resumed = DynamicTable::new(4, DynamicOptions::new())?;
    /// resumed.load(&checkpoint)?;
    /// assert_eq!(resumed.len()?, 2);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the copy does not fit.
    pub fn save(&self) -> Result<NamedArrays> {
        self.read(|contents| {
            let (rows, waiting) = (contents.sorted_rows()?, contents.sightings.entries()?);
            let (scores, clock) = match &contents.scores {
                None => (Vec::new(), 0),
                Some(all) => {
                    let of_row = |&row: &usize| [all.uses[row].into(), all.last_use[row] as i64];
                    (fallible::collect(rows.iter().map(of_row))?, all.clock)
                }
            };
            let number = contents.changes.taken.max(contents.changes.applied);
            Ok(NamedArrays::from([
                ("ids", contents.map.ids_of(&rows)?.to_array()?),
                ("rows", contents.columns.rows.read(&rows)?),
                ("scores", array_of(scores.as_flattened(), &[scores.len(), 2])?),
                ("waiting", array_of(waiting.as_flattened(), &[waiting.len(), 3])?),
                ("counters", array_of(&[clock as i64, number as i64], &[2])?),
            ]))
        })
    }

    /// Replaces the table's contents with a checkpoint from [`save`](Self::save). Load each
    /// optimiser's state afterwards.
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// Those of [`apply_changes`](Self::apply_changes), except that no order is required.
    pub fn load<'a>(
        &self,
        checkpoint: impl IntoIterator<Item = (impl AsRef<str>, impl Into<ArrayRef<'a>>)>,
    ) -> Result<()> {
        let given = Given::new("the checkpoint", checkpoint);
        let (ids, [clock, number]) = (given.ids("ids")?, given.counters()?);
        let scored = if given.len("scores")? == 0 { 0 } else { ids.len() };
        let scores = given.numbers("scores", DType::I64, &[scored, 2])?;
        let count = given.len("waiting")?;
        let waiting = given.numbers("waiting", DType::I64, &[count, 3])?;
        let sightings = Sightings::from_entries((0..count).map(|place| waiting.read(place)))?;
        self.change(|contents| {
            let rows = contents.overwrite(&ids, &given, None)?;
            contents.sightings = sightings;
            contents.changes.start_from(number);
            if let Some(all) = &mut contents.scores {
                for (place, row) in rows.into_iter().enumerate() {
                    let [uses, last]: [u64; 2] =
                        if scored > 0 { scores.read(place) } else { [0; 2] };
                    all.uses[row] = uses.try_into().unwrap_or(u32::MAX);
                    all.last_use[row] = last.min(clock);
                }
                all.clock = clock;
            }
            Ok(())
        })
    }
}

impl Contents {
    /// Sets the rows of `ids` from the "rows" array of `given`, and returns their row numbers. It
    /// also removes the ids in `removed` or, if that is `None`, every other id.
    pub(super) fn overwrite(
        &mut self,
        ids: &IdList,
        given: &Given<'_>,
        removed: Option<&IdList>,
    ) -> Result<Vec<usize>> {
        let dim = self.columns.rows.row_shape()[0];
        let values = given.numbers("rows", DType::F32, &[ids.len(), dim])?;
        let (found, _) = self.map.search(&ids.reader())?;
        let mut rewritten = fallible::with_capacity(ids.len())?;
        rewritten.extend(known(&found));
        let leaving = self.rows_to_go(removed, &rewritten)?;

        let found = found.as_slice::<i64>()?;
        let arriving = IdList::select(&ids.reader(), unknown_in(found))?;
        let len = self.map.len() - leaving.len() + arriving.len();
        if let Some(most) = self.options.max_rows.filter(|&most| len > most) {
            return Err(invalid!("the table would have {len} ids, but its max_rows is {most}"));
        }
        let mut places = fallible::with_capacity(ids.len())?;
        places.extend(unknown_in(found).chain((0..ids.len()).filter(|&at| found[at] != UNKNOWN)));
        let mut rows = fallible::collect(found.iter().map(|&row| row as usize))?;
        let exchange = Exchange { leaving: &leaving, arriving: &arriving, rewritten: &rewritten };
        let new_rows =
            self.exchange(exchange, |number, row| copy_row(&values, places[number], row))?;
        self.forget_candidates();
        places.iter().zip(new_rows).for_each(|(&place, row)| rows[place] = row);
        Ok(rows)
    }

    /// The rows to free: those of `removed`, or all if that is `None`, minus `staying`.
    fn rows_to_go(&self, removed: Option<&IdList>, staying: &[usize]) -> Result<Vec<usize>> {
        let mut rows = fallible::with_capacity(removed.map_or(self.map.len(), IdList::len))?;
        match removed {
            Some(ids) => rows.extend(known(&self.map.search(&ids.reader())?.0)),
            None => rows.extend(self.map.live_rows()),
        }
        if !rows.is_empty() {
            let mut staying = fallible::collect(staying.iter().copied())?;
            staying.sort_unstable();
            rows.retain(|row| staying.binary_search(row).is_err());
        }
        Ok(rows)
    }
}
