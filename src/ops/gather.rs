//! Gathering rows by id.

use super::arguments::{result_shape, stride_of};
use crate::Result;
use crate::backend::work::{Inputs, Work};
use crate::backend::{Array, ArrayMut, ArrayRef, View};
use crate::error::invalid;
use crate::submit::{GatherOptions, NewArrays, Output, Part, RowSlice, Submission};
use crate::table::UnifiedTensor;
use crate::tensor::Conversion;

impl UnifiedTensor {
    /// The rows that `ids` name, on the device where the ids are.
    ///
    /// Ids are integers of any width in any shape, and the result's shape is theirs followed by a
    /// row's. On a device the call returns once the work is queued.
    ///
    /// See the example on [`UnifiedTensor`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless the ids are integers, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless they are contiguous and, on a
    /// device, aligned. A table on disk gives [`Io`](crate::Error::Io) if a read fails, and
    /// [`Format`](crate::Error::Format) if its file has been cut short.
    ///
    /// A bad id on the host is an [`IdOutOfRange`](crate::Error::IdOutOfRange) from this call. One
    /// on a device gives a row of zeros, and the error is raised once, later: by
    /// [`GatherOptions::check`], [`synchronize`](Self::synchronize), [`close`](Self::close), or the
    /// first call on that stream after the kernel has run, which then does nothing else.
    pub fn gather<'a>(&self, ids: impl Into<ArrayRef<'a>>) -> Result<Array> {
        self.gather_with(ids, &GatherOptions::new())
    }

    /// Like [`gather`](Self::gather), with options.
    ///
    /// ```
    /// use hostgather::{Bounds, DType, GatherOptions, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 3.], &[3])?);
    /// let padded = GatherOptions::new().bounds(Bounds::Zero).dtype(DType::F64);
    /// assert_eq!(table.gather_with(&[2, -1], &padded)?.as_slice::<f64>()?, [3., 0.]);
    ///
    /// let mut out = [0f64; 2];
    /// table.gather_into(&[1, 0], &mut out, &padded)?;
    /// assert_eq!(out, [2., 1.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`gather`](Self::gather), and:
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) for a type that the rows do not convert
    ///   to, a route that does not lead to their device, or a `max_sms` of 0 on a device.
    /// - [`NoDirectRoute`](crate::Error::NoDirectRoute) if that route is demanded of a device that
    ///   cannot take it.
    pub fn gather_with<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        options: &GatherOptions,
    ) -> Result<Array> {
        Ok(self.gather_one(&ids.into(), None, options)?.pop().expect("a new output is returned"))
    }

    /// Like [`gather_with`](Self::gather_with), into the caller's memory, on whichever device that is.
    ///
    /// `out` has the result's type, and its shape or as many elements in one axis. With 1-D
    /// ids it may have gaps between its rows. A bad id on the host leaves it unchanged.
    ///
    /// See the example on [`gather_with`](Self::gather_with).
    ///
    /// # Errors
    /// Those of [`gather_with`](Self::gather_with), and:
    /// - [`WrongDType`](crate::Error::WrongDType) if `out` has another type than the result.
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if it has another shape, overlaps the
    ///   ids or the table, is not on the device that `options` name, or is on a device and not
    ///   aligned for a conversion.
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.gather_one(&ids.into(), Some(&out.into().view), options).map(drop)
    }

    /// Gathers the same ids from several tables. That is one job on the CPU, and one launch on a GPU.
    ///
    /// ```
    /// use hostgather::{ArrayRef, GatherOptions, HostTensor, UnifiedTensor};
    ///
    /// let x = UnifiedTensor::from(HostTensor::from_vec(vec![0.5f32, 1.5], &[2])?);
    /// let y = UnifiedTensor::from(HostTensor::from_vec(vec![7i64, 8], &[2])?);
    /// let (ids, options) = (ArrayRef::from(&[1]), GatherOptions::new());
    /// let rows = UnifiedTensor::gather_each(&[&x, &y], &ids, &options)?;
    /// assert_eq!(rows[1].as_slice::<i64>()?, [8]);
    ///
    /// let (mut row, mut label) = ([0f32], [0i64]);
    /// let mut outs = [(&mut row).into(), (&mut label).into()];
    /// UnifiedTensor::gather_each_into(&[&x, &y], &ids, &mut outs, &options)?;
    /// assert_eq!((row, label), ([1.5], [8]));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`gather_with`](Self::gather_with) for any of the tables, such as
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) for an id that the shortest lacks.
    pub fn gather_each(
        tables: &[&Self],
        ids: &ArrayRef<'_>,
        options: &GatherOptions,
    ) -> Result<Vec<Array>> {
        gather_many(tables, ids, None, options).map(NewArrays::into_vec)
    }

    /// Like [`gather_each`](Self::gather_each), into an array of the caller's for each table.
    ///
    /// See the example on [`gather_each`](Self::gather_each).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless there are as many arrays as
    /// tables, all on one device. Also those of [`gather_into`](Self::gather_into) for any of the
    /// tables.
    pub fn gather_each_into(
        tables: &[&Self],
        ids: &ArrayRef<'_>,
        outs: &mut [ArrayMut<'_>],
        options: &GatherOptions,
    ) -> Result<()> {
        if outs.len() != tables.len()
            || outs.iter().any(|out| out.view.device() != outs[0].view.device())
        {
            return Err(invalid!(
                "{} tables need as many outputs, all on one device",
                tables.len()
            ));
        }
        gather_many(tables, ids, Some(outs), options).map(drop)
    }

    #[inline]
    pub(super) fn conversion(&self, options: &GatherOptions) -> Result<Option<Conversion>> {
        Conversion::new(&self.layout, self.encoding, options.dtype.unwrap_or(self.dtype()))
    }

    #[inline]
    fn gather_one(
        &self,
        ids: &ArrayRef<'_>,
        out: Option<&View<'_>>,
        options: &GatherOptions,
    ) -> Result<NewArrays> {
        let (part, output) = self.check_gather(ids, out, options)?;
        let device = options.device_of_rows(&ids.view, out)?;
        Submission {
            parts: &[part],
            ids,
            inputs: Inputs::NONE,
            outputs: &[output],
            device,
            options,
        }
        .submit()
    }

    #[inline]
    fn check_gather<'a>(
        &'a self,
        ids: &ArrayRef<'_>,
        out: Option<&'a View<'a>>,
        options: &GatherOptions,
    ) -> Result<(Part<'a>, Output<'a>)> {
        let dtype = options.dtype.unwrap_or(self.dtype());
        let conversion = self.conversion(options)?;
        let row_bytes = self.layout.row_elements() * dtype.size();
        let (output, row_stride) = match out {
            None => {
                (Output::New { shape: result_shape(&self.layout, &ids.view)?, dtype }, row_bytes)
            }
            Some(view) => {
                let row_stride = stride_of(&self.layout, dtype, &ids.view, view, "out")?;
                if conversion.is_some() && !view.device().is_cpu() {
                    view.check_aligned("output")?;
                }
                (Output::Given(view), row_stride)
            }
        };
        let rows = RowSlice::whole(ids.view.len(), row_bytes, row_stride);
        Ok((Part::new(Work::Gather(conversion), self, ids, rows), output))
    }
}

/// `outs` has an array for each table, all on one device.
fn gather_many(
    tables: &[&UnifiedTensor],
    ids: &ArrayRef<'_>,
    outs: Option<&[ArrayMut<'_>]>,
    options: &GatherOptions,
) -> Result<NewArrays> {
    if tables.is_empty() {
        return Ok(NewArrays::new());
    }
    UnifiedTensor::check_ids_agree(tables)?;
    let out = |index: usize| outs.map(|outs| &outs[index].view);
    let (mut parts, mut outputs) =
        (Vec::with_capacity(tables.len()), Vec::with_capacity(tables.len()));
    for (index, table) in tables.iter().enumerate() {
        let (part, output) = table.check_gather(ids, out(index), options)?;
        parts.push(Part { rows: RowSlice { output: index, ..part.rows }, ..part });
        outputs.push(output);
    }
    let device = options.device_of_rows(&ids.view, out(0))?;
    Submission { parts: &parts, ids, inputs: Inputs::NONE, outputs: &outputs, device, options }
        .submit()
}
