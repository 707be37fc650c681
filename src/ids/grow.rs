//! Adding ids to a map.

use super::index::Index;
use super::list::List;
use super::map::{IdMap, as_rows, repeat};
use super::raw::{Id, RawIds, Reader};
use super::search::{TASK, UNKNOWN, find_all, for_each_batch, insert_all};
use crate::Result;
use crate::backend::Array;
use crate::os::stop;
use crate::tensor::DType;

/// Values that are searched for in parallel before the new ones among them are added in order.
const VALUES_AT_ONCE: usize = 16 * TASK;

impl IdMap {
    /// The map of each distinct value, in order of first appearance.
    ///
    /// ```
    /// use hostgather::IdMap;
    ///
    /// let mut labels = IdMap::from_values(&["cat", "dog", "cat"])?;
    /// assert_eq!(labels.add_values(&["owl", "dog", "owl"])?.as_slice::<i64>()?, [2, 1, 2]);
    /// assert_eq!(labels.len(), 3);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless the values are integers or text, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless they are contiguous.
    pub fn from_values<'a>(values: impl Into<RawIds<'a>>) -> Result<Self> {
        let (mut map, values) = (Self::default(), Reader::new(values.into(), None)?);
        let mut rows = vec![0; VALUES_AT_ONCE.min(values.len())];
        map.prepare_for(&values)?;
        for first in (0..values.len()).step_by(VALUES_AT_ONCE) {
            map.add_some(&values, first, &mut rows[..VALUES_AT_ONCE.min(values.len() - first)])?;
        }
        Ok(map)
    }

    /// Gives the next rows to `raw`, in order. A map from a store is first copied into memory.
    ///
    /// See the example on [`IdMap`].
    ///
    /// # Errors
    /// Those of [`new`](Self::new), where an id that the map holds is a repeat too, and of
    /// [`add_values`](Self::add_values). After any error the map has the ids that it had.
    pub fn extend<'a>(&mut self, raw: impl Into<RawIds<'a>>) -> Result<()> {
        let (raw, len) = (Reader::new(raw.into(), None)?, self.len());
        self.check_kind(&raw)?;
        let added = Self::of_distinct(&raw, len)?;
        if len == 0 {
            *self = added;
            return Ok(());
        }
        let ids = Reader::new(added.ids(), None)?;
        let (rows, _) = self.search(&ids)?;
        let mut rows = rows.as_slice::<i64>()?.iter().enumerate();
        if let Some((position, &row)) = rows.find(|(_, row)| **row != UNKNOWN) {
            return Err(repeat(ids.get(position), row as usize, len + position));
        }
        for_each_batch(&ids, 0..ids.len(), |_, batch| self.list.append(batch))
            .and_then(|()| self.index_from(len))
            .inspect_err(|_| self.list.truncate(len))
    }

    /// The row of each value, as [`to_rows`](Self::to_rows) gives it, once those that the map
    /// did not hold have been given the next rows in order of first appearance.
    ///
    /// See the example on [`from_values`](Self::from_values).
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless the values are of the map's kind, integers
    /// or text. [`InvalidArgument`](crate::Error::InvalidArgument) unless they are contiguous, or
    /// if neither `int64` nor `uint64` holds both them and the map's ids. After an error the map
    /// may have gained some of the values.
    pub fn add_values<'a>(&mut self, values: impl Into<RawIds<'a>>) -> Result<Array> {
        let values = Reader::new(values.into(), None)?;
        self.prepare_for(&values)?;
        let mut rows = Array::on_host(values.shape(), DType::I64)?;
        for (part, rows) in as_rows(&mut rows)?.chunks_mut(VALUES_AT_ONCE).enumerate() {
            self.add_some(&values, part * VALUES_AT_ONCE, rows)?;
        }
        Ok(rows)
    }

    fn prepare_for(&mut self, values: &Reader<'_>) -> Result<()> {
        if self.is_empty() {
            self.list = List::new(values.dtype(), 0)?;
        }
        self.check_kind(values)
    }

    /// Fills `rows` for the values from position `first` on.
    fn add_some(&mut self, values: &Reader<'_>, first: usize, rows: &mut [i64]) -> Result<()> {
        if find_all(&self.index, self.list.view(), values, first, rows)? {
            return Ok(());
        }
        for_each_batch(values, first..first + rows.len(), |start, batch| {
            let rows = &mut rows[start - first..][..batch.len()];
            for (&id, _) in batch.iter().zip(&*rows).filter(|(_, row)| **row == UNKNOWN) {
                self.index.reader().hash(id);
            }
            for (&id, row) in batch.iter().zip(rows).filter(|(_, row)| **row == UNKNOWN) {
                *row = self.add_one(id)? as i64;
            }
            Ok(())
        })
    }

    #[inline]
    fn add_one(&mut self, id: Id<'_>) -> Result<usize> {
        let (slots, list) = (self.index.reader(), self.list.view());
        let (hash, row) = (slots.hash(id), list.len());
        if let Some(known) = slots.find(hash, |row| list.get(row) == Some(id)) {
            return Ok(known);
        }
        self.list.append(&[id])?;
        let entered = match self.index.has_room_for(row + 1) {
            true => self.index.writer().map(|slots| _ = slots.insert(hash, row, self.list.view())),
            false => self.index_from(row),
        };
        entered.inspect_err(|_| self.list.truncate(row)).map(|()| row)
    }

    /// Adds the rows from `first` on, whose ids are new, to the index. After an error it is
    /// unchanged.
    fn index_from(&mut self, first: usize) -> Result<()> {
        let (list, len) = (self.list.view(), self.len());
        if self.index.has_room_for(len) {
            // Not interruptible: stopping halfway would leave slots for rows that the caller then
            // removes.
            stop::obeying(None, || insert_all(&mut self.index, list, first..len))?;
        } else {
            let mut larger = Index::for_len(len)?;
            insert_all(&mut larger, list, 0..len)?;
            self.index = larger;
        }
        Ok(())
    }
}
