//! The map from raw ids to rows, and back.

use std::fmt;

use super::index::Index;
use super::list::{List, ListView};
use super::raw::{Id, OwnedIds, RawIds, Reader};
use super::search::{UNKNOWN, find_all, for_each_batch, insert_all};
use super::text::TextIds;
use crate::backend::{Array, ArrayRef, Stream};
use crate::error::invalid;
use crate::tensor::DType;
use crate::{Error, Result};

/// A map from raw ids to the rows of a table, and back.
///
/// Its ids are all text or all 64-bit integers, and no value is reserved. Text stays text: "007"
/// is neither "7" nor 7. Clones share their memory until one of them grows.
///
/// ```
/// use hostgather::{IdMap, OwnedIds};
///
/// let mut items = IdMap::new(&["sku-9", "007", "7"])?;
/// items.extend(&["sku-1"])?;
/// assert_eq!(items.to_rows(&["7", "sku-1"])?.as_slice::<i64>()?, [2, 3]);
/// assert_eq!(items.to_rows_or(&["sku-2"], -1)?.as_slice::<i64>()?, [-1]);
///
/// let OwnedIds::Text(ids) = items.to_ids(&[1])? else { unreachable!() };
/// assert_eq!(ids.get(0), Some("007"));
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct IdMap {
    pub(super) list: List,
    pub(super) index: Index,
}

impl IdMap {
    /// The map in which row `i` has the id `raw[i]`, built on every thread.
    ///
    /// See the example on [`IdMap`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless the ids are integers or text. [`Error::InvalidArgument`] unless
    /// they are 1-D and contiguous, and for a repeat, where it names the id and both rows.
    pub fn new<'a>(raw: impl Into<RawIds<'a>>) -> Result<Self> {
        Self::of_distinct(&Reader::new(raw.into(), None)?, 0)
    }

    /// The map of ids that must be distinct. The error for a repeat numbers the rows from
    /// `first_row`.
    pub(super) fn of_distinct(raw: &Reader<'_>, first_row: usize) -> Result<Self> {
        let len = raw.len();
        if let shape @ ([] | [_, _, ..]) = &raw.shape()[..] {
            return Err(invalid!("the ids of a map must be 1-D, not of shape {shape:?}"));
        }
        let mut map = Self { index: Index::for_len(len)?, list: List::new(raw.dtype(), len)? };
        for_each_batch(raw, 0..len, |_, batch| map.list.append(batch))?;
        if insert_all(&mut map.index, map.list.view(), 0..len)? {
            return Ok(map);
        }
        let ids = Reader::new(map.ids(), None)?;
        let (rows, _) = map.search(&ids)?;
        let mut rows = rows.as_slice::<i64>()?.iter().map(|&row| row as usize).enumerate();
        let (again, first) = rows.find(|(row, lowest)| row != lowest).expect("one is a repeat");
        Err(repeat(ids.get(again), first_row + first, first_row + again))
    }

    /// The number of ids, which is the number of rows.
    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Whether there are no ids. Such a map takes ids of either kind.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The type of integer ids, `int64` or `uint64`, or `None` if the ids are text.
    pub fn dtype(&self) -> Option<DType> {
        self.list.dtype()
    }

    /// Whether the ids are text.
    pub fn is_text(&self) -> bool {
        self.dtype().is_none()
    }

    /// The size of the ids and their index in bytes: about 22 for each id, plus the length of its
    /// text.
    pub fn nbytes(&self) -> usize {
        let text = if let List::Text { bytes, .. } = &self.list { bytes.len() } else { 0 };
        (self.index.slots.len() + self.len()) * size_of::<u64>() + text
    }

    /// All the ids, in the order of their rows.
    pub fn ids(&self) -> RawIds<'_> {
        self.list.view().into()
    }

    /// The row of each id: `int64` on the host, in the shape of `raw`.
    ///
    /// See the example on [`IdMap`].
    ///
    /// # Errors
    /// [`Error::UnknownId`] names the first id that the map does not hold. Text for a map of
    /// integers, the reverse, or ids that are neither, is an [`Error::WrongDType`]. Ids that are
    /// not contiguous are an [`Error::InvalidArgument`].
    pub fn to_rows<'a>(&self, raw: impl Into<RawIds<'a>>) -> Result<Array> {
        self.to_rows_after(raw.into(), None, None)
    }

    /// Like [`to_rows`](Self::to_rows), with `default` as the row of an unknown id.
    ///
    /// See the example on [`IdMap`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] or [`Error::InvalidArgument`], as for [`to_rows`](Self::to_rows).
    pub fn to_rows_or<'a>(&self, raw: impl Into<RawIds<'a>>, default: i64) -> Result<Array> {
        self.to_rows_after(raw.into(), Some(default), None)
    }

    /// Ids on a device are read after the work on `stream`.
    pub(crate) fn to_rows_after(
        &self,
        raw: RawIds<'_>,
        default: Option<i64>,
        stream: Option<&Stream>,
    ) -> Result<Array> {
        let raw = Reader::new(raw, stream)?;
        let (mut found, all_known) = self.search(&raw)?;
        let rows = as_rows(&mut found)?.iter_mut().enumerate();
        for (position, row) in rows.filter(|(_, row)| **row == UNKNOWN).take_while(|_| !all_known) {
            let unknown = || Error::UnknownId { id: raw.get(position).to_string(), position };
            *row = default.ok_or_else(unknown)?;
        }
        Ok(found)
    }

    /// The row of each id or [`UNKNOWN`], and whether all were known.
    pub(super) fn search(&self, raw: &Reader<'_>) -> Result<(Array, bool)> {
        self.check_kind(raw)?;
        let mut rows = Array::on_host(raw.shape(), DType::I64)?;
        let all_known = find_all(&self.index, self.list.view(), raw, 0, as_rows(&mut rows)?)?;
        Ok((rows, all_known))
    }

    /// The id of each row. Integers come in the shape of `rows`, and text in row-major order.
    ///
    /// See the example on [`IdMap`].
    ///
    /// # Errors
    /// - [`Error::IdOutOfRange`] for a row outside the map, and for a negative one, which more
    ///   likely stands for an unknown id than for a row from the end.
    /// - [`Error::WrongDType`] unless the rows are integers.
    /// - [`Error::InvalidArgument`] unless they are contiguous, or if a stored map's text is
    ///   damaged.
    pub fn to_ids<'a>(&self, rows: impl Into<ArrayRef<'a>>) -> Result<OwnedIds> {
        let rows = rows.into();
        if !rows.view.dtype.is_integer() {
            let found = rows.view.dtype.name();
            return Err(Error::WrongDType { what: "rows", expected: "integers", found });
        }
        let (rows, list) = (Reader::new(rows.into(), None)?, self.list.view());
        let Some(dtype) = self.dtype() else {
            let mut ids = TextIds::new();
            for_each_id(list, &rows, |_, id| match id {
                Id::Text(id) => ids.push(str::from_utf8(id).map_err(|_| damaged())?),
                Id::Integer(_) => unreachable!("the list is text"),
            })?;
            return Ok(OwnedIds::Text(ids));
        };
        let mut ids = Array::on_host(rows.shape(), dtype)?;
        let out = as_rows(&mut ids)?;
        for_each_id(list, &rows, |position, id| {
            let Id::Integer(id) = id else { unreachable!("the list is integers") };
            out[position] = id as i64;
            Ok(())
        })?;
        Ok(OwnedIds::Integers(ids))
    }

    pub(super) fn check_kind(&self, raw: &Reader<'_>) -> Result<()> {
        if self.is_empty() { Ok(()) } else { raw.check_kind(self.dtype()) }
    }
}

/// Calls `visit` with each position among `rows`, and the id of the row there.
fn for_each_id<'a>(
    list: ListView<'a>,
    rows: &Reader<'_>,
    mut visit: impl FnMut(usize, Id<'a>) -> Result<()>,
) -> Result<()> {
    for_each_batch(rows, 0..rows.len(), |first, batch| {
        let rows = batch.iter().map(|row| match row {
            Id::Integer(row) => *row,
            Id::Text(_) => unreachable!("rows are integers"),
        });
        rows.clone().for_each(|row| list.prefetch(row as usize));
        list.prefetch_text(rows.clone().map(|row| row as usize));
        (first..).zip(rows).try_for_each(|(position, row)| {
            if !(0..list.len() as i128).contains(&row) {
                return Err(Error::IdOutOfRange {
                    id: row,
                    position,
                    rows: list.len(),
                    feature: None,
                });
            }
            visit(position, list.get(row as usize).ok_or_else(damaged)?)
        })
    })
}

/// The elements of a host array of 64-bit integers.
pub(super) fn as_rows(array: &mut Array) -> Result<&mut [i64]> {
    array.as_bytes_mut().map(bytemuck::cast_slice_mut)
}

pub(super) fn repeat(id: Id<'_>, first: usize, again: usize) -> Error {
    invalid!("the id {id} is repeated, in rows {first} and {again}")
}

fn damaged() -> Error {
    invalid!("the id map's text is damaged; run `hostgather verify` on its store")
}

impl fmt::Debug for IdMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IdMap({} ids, {})", self.len(), self.dtype().map_or("text", DType::name))
    }
}
