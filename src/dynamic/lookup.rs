//! Finding raw ids' rows, and reading them.

use std::fmt;
use std::sync::Arc;

use super::DynamicTable;
use super::holds::Hold;
use crate::error::invalid;
use crate::ids::{RawIds, Reader};
use crate::{Array, ArrayMut, Bags, Bounds, Device, GatherOptions, Result, Stream, UnifiedTensor};

/// The rows that some raw ids had when they were looked up, to gather and then to train.
///
/// Until its step, none of its ids is evicted. Until it is dropped, none of its rows goes to another
/// id, so a gradient never reaches the wrong one. Clones are the same lookup.
#[derive(Clone)]
pub struct Lookup {
    pub(super) hold: Arc<Hold>,
    table_number: u64,
    /// The device that the raw ids were on.
    device: Device,
}

impl Lookup {
    /// The rows' numbers: `int64` on the host, in the shape of the ids, and -1 for an id with none.
    pub fn rows(&self) -> &Array {
        &self.hold.rows
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lookup({:?})", self.rows().shape())
    }
}

/// What to read from a [`DynamicTable`]. Calls take anything that converts to one.
#[derive(Clone, Debug)]
pub enum Wanted<'a> {
    /// Raw ids, which are found and read in one go. Nothing is added or counted.
    Raw(RawIds<'a>),
    /// The rows of an earlier lookup.
    Found(&'a Lookup),
}

impl<'a, T: Into<RawIds<'a>>> From<T> for Wanted<'a> {
    fn from(ids: T) -> Self {
        Self::Raw(ids.into())
    }
}

impl<'a> From<&'a Lookup> for Wanted<'a> {
    fn from(lookup: &'a Lookup) -> Self {
        Self::Found(lookup)
    }
}

impl DynamicTable {
    /// Looks up a batch for training. Each id counts as seen, and gets a row once it has been seen
    /// [often enough](super::DynamicOptions::admit_after).
    ///
    /// Ids on a device are copied to the host, so the call waits for the work on `stream`.
    ///
    /// See the example on [`DynamicTable`].
    ///
    /// # Errors
    /// Nothing has changed after any of these:
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if the table is full and cannot evict
    ///   enough, and for ids that [`IdMap::add_values`](crate::IdMap::add_values) refuses.
    /// - [`WrongDType`](crate::Error::WrongDType) unless the ids are of the table's kind, integers or
    ///   text. An empty table takes either.
    /// - [`OutOfMemory`](crate::Error::OutOfMemory) if the table cannot grow.
    pub fn admit<'a>(&self, ids: impl Into<RawIds<'a>>, stream: Option<&Stream>) -> Result<Lookup> {
        let (device, ids) = on_host(ids.into(), stream)?;
        let hold =
            self.change(|contents| contents.admit(&ids).map(|rows| contents.holds.add(rows)))?;
        Ok(Lookup { hold, table_number: self.shared.number, device })
    }

    /// Like [`admit`](Self::admit), but nothing is added or counted. It trains only the known ids.
    ///
    /// ```
    /// use hostgather::{DynamicOptions, DynamicTable};
    ///
    /// let table = DynamicTable::new(4, DynamicOptions::new())?;
    /// table.admit(&[7], None)?;
    /// assert_eq!(table.find(&[8, 7], None)?.rows().as_slice::<i64>()?, [-1, 0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType), as for [`admit`](Self::admit), and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the ids are contiguous.
    pub fn find<'a>(&self, ids: impl Into<RawIds<'a>>, stream: Option<&Stream>) -> Result<Lookup> {
        let (device, ids) = on_host(ids.into(), stream)?;
        let hold = self.read(|contents| Ok(contents.holds.add(contents.map.search(&ids)?.0)))?;
        Ok(Lookup { hold, table_number: self.shared.number, device })
    }

    /// The rows, as [`UnifiedTensor::gather_with`] gives them. An id with no row reads as zeros.
    ///
    /// See the example on [`DynamicTable`].
    ///
    /// # Errors
    /// Those of [`find`](Self::find) and of [`UnifiedTensor::gather_with`].
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for another table's lookup.
    pub fn gather<'a>(&self, ids: impl Into<Wanted<'a>>, options: &GatherOptions) -> Result<Array> {
        self.read_rows(ids.into(), None, options, |table, rows, options| {
            table.gather_with(rows, options)
        })
    }

    /// Like [`gather`](Self::gather), into the caller's memory.
    ///
    /// See the example on [`gather_pooled`](Self::gather_pooled).
    ///
    /// # Errors
    /// Those of [`gather`](Self::gather) and of [`UnifiedTensor::gather_into`].
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<Wanted<'a>>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        let out = out.into();
        self.read_rows(ids.into(), Some(out.view.device()), options, |table, rows, options| {
            table.gather_into(rows, out, options)
        })
    }

    /// One row for each bag, as [`UnifiedTensor::gather_pooled`] gives. An id with no row is a row of
    /// zeros in its bag.
    ///
    /// ```
    /// use hostgather::{Bags, DynamicOptions, DynamicTable, GatherOptions, Init};
    ///
    /// let ones = DynamicOptions::new().init(Init::Uniform { low: 1.0, high: 1.0 });
    /// let (table, options) = (DynamicTable::new(1, ones)?, GatherOptions::new());
    /// let lookup = table.admit(&["tea", "jam", "tea"], None)?;
    /// let bags = Bags::of_raw_ids().offsets(&[0, 2]);
    /// assert_eq!(table.gather_pooled(&lookup, &bags, &options)?.as_slice::<f32>()?, [2., 1.]);
    ///
    /// let mut out = [0f32; 2];
    /// table.gather_pooled_into(&["tea", "ham", "ham"], &bags, &mut out, &options)?;
    /// assert_eq!(out, [1., 0.]);
    /// table.gather_into(&["ham", "jam"], &mut out, &options)?;
    /// assert_eq!(out, [0., 1.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`gather`](Self::gather) and of [`UnifiedTensor::gather_pooled`].
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for bags with a `padding_idx`.
    pub fn gather_pooled<'a>(
        &self,
        ids: impl Into<Wanted<'a>>,
        bags: &Bags<'_>,
        options: &GatherOptions,
    ) -> Result<Array> {
        self.read_rows(ids.into(), None, options, |table, rows, options| {
            table.gather_pooled(&of_rows(bags, rows)?, options)
        })
    }

    /// Like [`gather_pooled`](Self::gather_pooled), into the caller's memory.
    ///
    /// See the example on [`gather_pooled`](Self::gather_pooled).
    ///
    /// # Errors
    /// Those of [`gather_pooled`](Self::gather_pooled) and of [`UnifiedTensor::gather_pooled_into`].
    pub fn gather_pooled_into<'a, 'b>(
        &self,
        ids: impl Into<Wanted<'a>>,
        bags: &Bags<'_>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        let out = out.into();
        self.read_rows(ids.into(), Some(out.view.device()), options, |table, rows, options| {
            table.gather_pooled_into(&of_rows(bags, rows)?, out, options)
        })
    }

    /// Runs `read` with the rows' numbers, under the same lock that found them.
    fn read_rows<T>(
        &self,
        wanted: Wanted<'_>,
        out: Option<Device>,
        options: &GatherOptions,
        read: impl FnOnce(&UnifiedTensor, &Array, &GatherOptions) -> Result<T>,
    ) -> Result<T> {
        let for_ids_on = |device| {
            options.clone().bounds(Bounds::Zero).device(options.device.or(out).unwrap_or(device))
        };
        match wanted {
            Wanted::Found(lookup) => {
                self.check_own(lookup)?;
                let options = for_ids_on(lookup.device);
                self.read(|contents| read(&contents.columns.rows.table, lookup.rows(), &options))
            }
            Wanted::Raw(ids) => {
                let (device, ids) = on_host(ids, options.stream.as_ref())?;
                self.read(|contents| {
                    let (rows, _) = contents.map.search(&ids)?;
                    read(&contents.columns.rows.table, &rows, &for_ids_on(device))
                })
            }
        }
    }

    pub(super) fn check_own(&self, lookup: &Lookup) -> Result<()> {
        match lookup.table_number == self.shared.number {
            true => Ok(()),
            false => Err(invalid!("the lookup was made in another table")),
        }
    }
}

fn on_host<'a>(ids: RawIds<'a>, stream: Option<&Stream>) -> Result<(Device, Reader<'a>)> {
    Ok((ids.device(), Reader::new(ids, stream)?))
}

pub(super) fn of_rows<'a>(bags: &Bags<'a>, rows: &'a Array) -> Result<Bags<'a>> {
    match bags.has_padding() {
        true => Err(invalid!("bags of raw ids take no padding_idx")),
        false => Ok(bags.with_ids(rows)),
    }
}
