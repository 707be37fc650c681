//! Writing rows, and adding to them.

use std::ops::Range;

use super::arguments::{result_shape, stride_of};
use crate::backend::bags::BagLayout;
use crate::backend::interface::{Number, Update};
use crate::backend::rule::Rule;
use crate::backend::work::{Inputs, Work};
use crate::backend::{ArrayRef, View};
use crate::memory::access;
use crate::os::messages;
use crate::submit::{Part, RowSlice, Submission, WriteOptions};
use crate::table::{Route, UnifiedTensor, device_cache};
use crate::tensor::{DType, Float};
use crate::{Error, Result};

impl UnifiedTensor {
    /// Sets the rows that `ids` name. If an id repeats, its last row is the one written, in full.
    ///
    /// `rows` has the table's type, and the shape that a gather of `ids` would give or as many
    /// elements in one axis. A single row, in a row's shape, is written to every id.
    ///
    /// Rows on a device are written from there, straight to the host's memory, and the call returns
    /// once that is queued. Either way, gathers queued earlier on any device read the old rows, and
    /// later ones the new.
    ///
    /// ```
    /// use hostgather::{Bounds, DType, HostTensor, UnifiedTensor, WriteOptions};
    ///
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[3], DType::I32)?);
    /// table.write(&[0, 2], &[10, 30])?;
    /// table.index_add(&[2, 2], &[1, 1])?;
    ///
    /// // With these options, an id of -1 is padding.
    /// let padded = WriteOptions::new().bounds(Bounds::Zero);
    /// table.write_with(&[1, -1], &[20, 99], &padded)?;
    /// table.index_add_with(&[1, -1], &[5, 99], &padded)?;
    /// assert_eq!(table.gather(&[0, 1, 2])?.as_slice::<i32>()?, [10, 25, 32]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// No row changes after any of these:
    /// - [`Error::ReadOnly`] unless the table [takes writes](Self::is_writable).
    /// - [`Error::WrongDType`] unless the ids are integers and `rows` has the table's type.
    /// - [`Error::InvalidArgument`] if `rows` has the wrong shape, or the ids are not contiguous.
    /// - [`Error::IdOutOfRange`] for a bad id. One on a device is raised later, as for
    ///   [`gather`](Self::gather).
    /// - [`Error::Io`] if the table is a sparse file and the disk is full.
    pub fn write<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
    ) -> Result<()> {
        self.write_with(ids, rows, &WriteOptions::new())
    }

    /// Like [`write`](Self::write), with options.
    ///
    /// See the example on [`write`](Self::write).
    ///
    /// # Errors
    /// Those of [`write`](Self::write). If the direct route is demanded, [`Error::InvalidArgument`]
    /// for rows on the host, and [`Error::NoDirectRoute`] if their device cannot write the table in
    /// place.
    pub fn write_with<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.update(&ids.into(), &rows.into(), Update::Replace, options)
    }

    /// Adds `rows` to the rows that `ids` name, as [`write`](Self::write) sets them. All of a
    /// repeated id's rows are added. A negative id is a bad one, as in PyTorch's `index_add_`.
    ///
    /// Integers wrap. For a table of `float16` or `bfloat16`, `rows` may also be `float32`; either
    /// way an id's repeats are summed in `float32`, and its row is rounded once. The CPU adds in the
    /// ids' order. A device sums repeats in no fixed order, so there the last bits may differ. It may
    /// also lose subnormal addends and the sign of a zero.
    ///
    /// See the example on [`write`](Self::write).
    ///
    /// # Errors
    /// Those of [`write`](Self::write), and [`Error::WrongDType`] for a table of `bool` or
    /// `float8`. Rows on a device that are not aligned to their type are an
    /// [`Error::InvalidArgument`].
    pub fn index_add<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        rows: impl Into<ArrayRef<'b>>,
    ) -> Result<()> {
        self.index_add_with(ids, rows, &WriteOptions::new())
    }

    /// Like [`index_add`](Self::index_add), with options.
    ///
    /// See the example on [`write`](Self::write).
    ///
    /// # Errors
    /// Those of [`index_add`](Self::index_add) and [`write_with`](Self::write_with).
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
            &WriteOptions(options.0.without_counting_back()),
        )
    }

    /// Waits until no device uses the table's bytes, through this tensor or any other. Call it
    /// before writing through a view, and [`refresh`](Self::refresh) after.
    ///
    /// ```
    /// use hostgather::{DType, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[2], DType::U8)?);
    /// table.wait_until_writable()?;
    /// // SAFETY: the table has a first byte, and nothing else is using it.
    /// unsafe { table.host()?.as_ptr().write(7) };
    /// table.refresh()?;
    /// assert_eq!(table.gather(&[0])?.as_slice::<u8>()?, [7]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::ReadOnly`] unless the table [takes writes](Self::is_writable).
    pub fn wait_until_writable(&self) -> Result<()> {
        if !self.is_writable() {
            return Err(Error::ReadOnly);
        }
        self.count_write();
        access::write(&self.stored.whole()?.span()).map(drop)
    }

    /// Runs `change`, which writes to the memory of `rows`, as one write by the host.
    pub(crate) fn change_in_place(
        &self,
        rows: Range<usize>,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !self.is_writable() {
            return Err(Error::ReadOnly);
        }
        let table = self.stored.whole()?;
        let _messages = messages::defer();
        let _guard = access::write(&table.span())?;
        table.reserve_range(rows)?;
        let changed = table.buffer().while_intact(change);
        self.count_write();
        changed.and(device_cache::after_write_within(&table.span()))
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
        let (work, dtype) = match (update, values.view.dtype) {
            (Update::Add(Number::Float(float @ (Float::F16 | Float::BF16))), DType::F32) => {
                (Work::Step(Rule::ADD, float, BagLayout::one_id_each(ids.view.len())), DType::F32)
            }
            _ => (Work::Write(update), self.dtype()),
        };
        let row_stride = self.stride_of_values(dtype, &ids.view, &values.view)?;
        let device = values.view.device();
        if let (Update::Add(_), false, None | Some(Route::Direct)) =
            (update, device.is_cpu(), options.0.route)
        {
            values.view.check_aligned("rows")?;
        }
        let row_bytes = self.layout.row_elements() * dtype.size();
        let rows = RowSlice::whole(ids.view.len(), row_bytes, row_stride);
        let write = Submission {
            parts: &[Part::new(work, self, ids, rows)],
            ids,
            inputs: Inputs { rows: Some(values), ..Inputs::NONE },
            outputs: &[],
            device,
            options: &options.0,
        };
        write.submit().map(drop)
    }

    fn stride_of_values(&self, dtype: DType, ids: &View<'_>, values: &View<'_>) -> Result<usize> {
        let is_one_row = values.shape[..] == *self.layout.row_shape() && values.stride.is_none();
        match is_one_row && values.dtype == dtype {
            true => result_shape(&self.layout, ids).map(|_| 0),
            false => stride_of(&self.layout, dtype, ids, values, "the rows to write"),
        }
    }
}
