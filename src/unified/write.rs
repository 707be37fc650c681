//! Writing rows.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::arguments::{result_shape, rows_of, stride_of};
use super::{UnifiedTensor, WriteOptions};
use crate::backend::cpu::{self, HostRows};
use crate::backend::{ArrayRef, View};
use crate::memory::Pooled;
use crate::memory::access::{self, overlap};
use crate::{Error, Result};

impl UnifiedTensor {
    /// Sets the rows that `ids` name. Of repeated ids the last wins, whole.
    ///
    /// `rows` has the table's type, and the shape that a gather of `ids` would give or as many
    /// elements in one axis. A single row, in a row's shape, is written to every id.
    ///
    /// The CPU does the writing, after the gathers already queued on any device have read the old
    /// rows. Ids and rows on a device are copied to the host first.
    ///
    /// # Errors
    /// [`Error::ReadOnly`], or [`Error::IdOutOfRange`]; no row changes then.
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
        self.write_rows(&ids.into(), &rows.into(), options)
    }

    fn write_rows(
        &self,
        ids: &ArrayRef<'_>,
        values: &ArrayRef<'_>,
        options: &WriteOptions,
    ) -> Result<()> {
        if !self.host.is_writable() {
            return Err(Error::ReadOnly);
        }
        let row_stride = self.stride_of_values(&ids.view, &values.view)?;
        let ids = self.bring_to_host(ids, options.stream.as_ref())?;
        let on_host = self.bring_to_host(values, options.stream.as_ref())?;

        let ids = ids.as_ids(&self.host, options.bounds);
        let mut rows = vec![MaybeUninit::uninit(); ids.len()];
        let rows = ids.resolve(0, &mut rows)?;

        let table = rows_of(&self.host);
        let mut source = HostRows { start: on_host.start(), row_stride, ..table };
        let _writing = access::write(&self.host.span())?;
        // Through raw parts, the values may be some of the very rows that are about to change.
        let snapshot;
        if values.view.device().is_cpu()
            && overlap(&values.view.addresses(), &self.host.addresses())
        {
            snapshot = Pooled::take(values.view.extent)?;
            // SAFETY: the view borrows its whole extent, and the snapshot is new and as long.
            unsafe { source.start.copy_to_nonoverlapping(snapshot.start(), values.view.extent) };
            source.start = snapshot.start();
        }
        // SAFETY: `resolve` gives rows of the table, which is writable and ours under the guard.
        // The source has a row for each and lies outside it.
        unsafe { cpu::scatter(table, rows, source) };
        Ok(())
    }

    /// A stride of 0 repeats a single row.
    fn stride_of_values(&self, ids: &View<'_>, values: &View<'_>) -> Result<usize> {
        let is_one_row =
            values.shape[..] == *self.host.layout().row_shape() && values.stride.is_none();
        match is_one_row && values.dtype == self.dtype() {
            true => result_shape(&self.host, ids).map(|_| 0),
            false => stride_of(&self.host, ids, values, "the rows to write"),
        }
    }
}
