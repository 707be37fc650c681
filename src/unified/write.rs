//! Writing rows, and adding to them.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::arguments::{OnHost, check_aligned, ids_on, result_shape, stride_of};
use super::batch::Batch;
use super::cache::{self, Written};
use super::traffic::Traffic;
use super::{Route, UnifiedTensor, WriteOptions};
use crate::backend::cpu::{self, HostRows};
use crate::backend::interface::{DeviceRows, MOST_GROUPED_IDS, Number, Update};
use crate::backend::{ArrayRef, DevicePlace, Operation, View};
use crate::error::invalid;
use crate::memory::Pooled;
use crate::memory::access::{self, overlap};
use crate::{Error, Result};

/// A write, with its arguments checked.
struct Call<'a> {
    ids: &'a ArrayRef<'a>,
    values: &'a ArrayRef<'a>,
    /// Of the values. 0 repeats a single row.
    row_stride: usize,
    update: Update,
    options: &'a WriteOptions,
}

impl UnifiedTensor {
    /// Sets the rows that `ids` name. Of repeated ids the last wins, whole.
    ///
    /// `rows` has the table's type, and the shape that a gather of `ids` would give or as many
    /// elements in one axis. A single row, in a row's shape, is written to every id.
    ///
    /// Rows on a device are written from there, straight to the host's memory, and the call returns
    /// once that is queued. Either way, gathers queued earlier on any device read the old rows, and
    /// later ones the new.
    ///
    /// # Errors
    /// [`Error::ReadOnly`], or [`Error::IdOutOfRange`]; no row changes then. A bad id on a device is
    /// raised later, as for [`gather`](Self::gather).
    pub fn write<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
    ) -> Result<()> {
        self.write_with(ids, rows, &WriteOptions::new())
    }

    /// Like [`write`](Self::write), with options.
    pub fn write_with<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.update(&ids.into(), &rows.into(), Update::Replace, options)
    }

    /// Adds `rows` to the rows that `ids` name, as [`write`](Self::write) sets them. All of a
    /// repeated id's rows are added.
    ///
    /// Integers wrap. The CPU adds floats one by one in the ids' order, rounding each time. A device
    /// first sums an id's repeats, in no fixed order and in at least `float32`, so where ids repeat
    /// the last bits may differ. It may also lose subnormal addends and the sign of a zero.
    pub fn index_add<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
    ) -> Result<()> {
        self.index_add_with(ids, rows, &WriteOptions::new())
    }

    /// Like [`index_add`](Self::index_add), with options.
    pub fn index_add_with<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        let expected = "of integers, complex numbers or floats of 16 bits or more";
        let wrong =
            Error::WrongDType { what: "a table to add to", expected, found: self.dtype().name() };
        self.update(
            &ids.into(),
            &rows.into(),
            Update::Add(Number::of(self.dtype()).ok_or(wrong)?),
            options,
        )
    }

    fn update(
        &self,
        ids: &ArrayRef<'_>,
        values: &ArrayRef<'_>,
        update: Update,
        options: &WriteOptions,
    ) -> Result<()> {
        if !self.is_writable() {
            return Err(Error::ReadOnly);
        }
        let call = Call {
            ids,
            values,
            row_stride: self.stride_of_values(&ids.view, &values.view)?,
            update,
            options,
        };
        let done = match (values.view.place.on_device(), options.route) {
            (Some(place), None | Some(Route::Direct)) => self.update_from_device(&call, place)?,
            (None, Some(Route::Direct)) => {
                return Err(invalid!("the direct route writes rows that are on a device"));
            }
            _ => false,
        };
        if done { Ok(()) } else { self.update_on_cpu(&call) }
    }

    fn stride_of_values(&self, ids: &View<'_>, values: &View<'_>) -> Result<usize> {
        let is_one_row = values.shape[..] == *self.layout.row_shape() && values.stride.is_none();
        match is_one_row && values.dtype == self.dtype() {
            true => result_shape(&self.layout, ids).map(|_| 0),
            false => stride_of(&self.layout, self.dtype(), ids, values, "the rows to write"),
        }
    }

    /// Returns whether the device could do it.
    fn update_from_device(&self, call: &Call<'_>, place: DevicePlace<'_>) -> Result<bool> {
        let Call { ids, values, row_stride, update, options } = *call;
        let link = self.link(place.device)?;
        let queue = link.queue(options.stream.as_ref())?;
        queue.refuse_capture("a write")?;
        link.raise_earlier(&queue)?;
        let (operation, unit) = match update {
            Update::Replace => (Operation::Write, 1),
            Update::Add(number) => check_aligned(&values.view, "rows")
                .map(|()| (Operation::IndexAdd, number.size()))?,
        };
        let (count, decline) =
            (ids.view.len(), |why| link.decline(operation, options.route, why).map(|()| false));
        let Some(direct) = link.direct_for(operation, options.route)?.filter(|_| count > 0) else {
            return Ok(false);
        };
        if !(self.stored.whole()?.as_ptr().addr() | self.layout.row_stride()).is_multiple_of(unit) {
            return decline("the table's elements are not aligned");
        }
        if count > MOST_GROUPED_IDS {
            return decline("there are more than 2^30 ids");
        }

        let batch = Batch::default();
        let ids = match ids_on(place.device, ids, options.bounds)? {
            Some(ids) => ids,
            None => batch.upload(
                &queue,
                &OnHost::new(ids, options.stream.as_ref())?.as_ids(&self.layout, options.bounds),
            )?,
        };
        let rows = DeviceRows {
            start: place.address,
            rows: count,
            row_bytes: self.layout.row_bytes(),
            row_stride,
        };
        let plan = *link.plan.lock();
        match direct.write(&queue, &ids, (rows, place.memory()?), update, plan)? {
            None => decline("the table is pinned read-only, or is a file on disk"),
            Some(written) if options.check => {
                written.wait().and_then(|()| direct.raise_on(&queue)).map(|()| true)
            }
            Some(_) => Ok(true),
        }
    }

    fn update_on_cpu(&self, call: &Call<'_>) -> Result<()> {
        let Call { ids, values, row_stride, update, options } = *call;
        let ids = self.bring_to_host(ids, options.stream.as_ref())?;
        let on_host = self.bring_to_host(values, options.stream.as_ref())?;

        let ids = ids.as_ids(&self.layout, options.bounds);
        let mut rows = vec![MaybeUninit::uninit(); ids.len()];
        let rows = ids.resolve(0, &mut rows)?;
        if rows.is_empty() {
            return Ok(());
        }

        let stored = self.stored.whole()?;
        let (table, span) = (HostRows::from(stored), stored.span());
        let mut source = HostRows { start: on_host.start(), row_stride, ..table };
        let guard = access::write(&span)?;
        // Through raw parts, the values may be some of the very rows that are about to change.
        let snapshot;
        if values.view.device().is_cpu() && overlap(&values.view.addresses(), &stored.addresses()) {
            snapshot = Pooled::take(values.view.extent)?;
            // SAFETY: the view borrows its whole extent, and the snapshot is new and as long.
            unsafe { source.start.copy_to_nonoverlapping(snapshot.start(), values.view.extent) };
            source.start = snapshot.start();
        }
        // SAFETY: `resolve` gives rows of the table, which is writable and ours under the guard.
        // The source has a row for each and lies outside it.
        unsafe { cpu::scatter(table, rows, source, update) };
        cache::after_write(&Traffic::of(guard.devices(&span)), stored, Written::ByHost(rows));
        Ok(())
    }
}
