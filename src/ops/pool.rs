//! Gathering one row for each bag of ids.

use super::arguments::stride_of_rows;
use super::bags::Bags;
use crate::Result;
use crate::backend::bags::BagLayout;
use crate::backend::work::Work;
use crate::backend::{Array, ArrayMut, View};
use crate::submit::{GatherOptions, Output, Part, RowSlice, Submission};
use crate::table::UnifiedTensor;
use crate::tensor::{Conversion, Layout, Shape};

impl UnifiedTensor {
    /// One row for each bag, as PyTorch's `embedding_bag` gives, on the device where the ids are.
    ///
    /// ```
    /// use hostgather::{Bags, GatherOptions, HostTensor, Pooling, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 4., 8.], &[4, 1])?);
    /// let bags = Bags::new(&[0, 1, 3]).offsets(&[0, 2]).mode(Pooling::Mean);
    /// let rows = table.gather_pooled(&bags, &GatherOptions::new())?;
    /// assert_eq!(rows.as_slice::<f32>()?, [1.5, 8.0]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// The bags' own rows are never stored. They are added in the order of their ids, in `float32` or
    /// in a `float64` table's own type, so every route gives the same bits. The result has the
    /// table's type, or `float32` for a table of `float8`, unless the options ask for another.
    ///
    /// # Errors
    /// - [`WrongDType`](crate::Error::WrongDType) unless the table holds real floats, the ids and
    ///   the offsets are integers, and the weights and the result are floats of 16 bits or more.
    /// - [`InvalidArgument`](crate::Error::InvalidArgument) if the parts of `bags` do not fit
    ///   together as [`Bags`] describes, or its `padding_idx` names no row.
    /// - [`BadOffset`](crate::Error::BadOffset) for offsets that do not start at 0, that fall, or
    ///   that do not end with the ids. On a device such a bag gives zeros, and the error is raised
    ///   later.
    /// - Otherwise those of [`gather_with`](Self::gather_with), with a bad id raised in the same
    ///   way. A negative id is a bad one.
    pub fn gather_pooled(&self, bags: &Bags<'_>, options: &GatherOptions) -> Result<Array> {
        Ok(self.pool(bags, None, options)?.expect("a new output is returned"))
    }

    /// Like [`gather_pooled`](Self::gather_pooled), into the caller's memory, as
    /// [`gather_into`](Self::gather_into) does. With every array on one device, it can be captured.
    ///
    /// ```
    /// use hostgather::{Bags, GatherOptions, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 4.], &[3, 1])?);
    /// let (bags, mut sums) = (Bags::new(&[0, 1, 2]).offsets(&[0, 2]), [0f32; 2]);
    /// table.gather_pooled_into(&bags, &mut sums, &GatherOptions::new())?;
    /// assert_eq!(sums, [3., 4.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`gather_pooled`](Self::gather_pooled), and those that
    /// [`gather_into`](Self::gather_into) gives for `out`. It is also an
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `out` overlaps the offsets or the
    /// weights.
    pub fn gather_pooled_into<'b>(
        &self,
        bags: &Bags<'_>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.pool(bags, Some(&out.into().view), options).map(drop)
    }

    /// The shape and the type of a pooled gather's result, for a binding that allocates it.
    #[doc(hidden)]
    pub fn pooled_layout(&self, bags: &Bags<'_>, options: &GatherOptions) -> Result<Layout> {
        self.check_pool(bags, options).map(|(.., result)| result)
    }

    fn check_pool(
        &self,
        bags: &Bags<'_>,
        options: &GatherOptions,
    ) -> Result<(Conversion, BagLayout, Shape, Layout)> {
        let conversion = Conversion::for_pooling(&self.layout, self.encoding, options.dtype)?;
        let (layout, shape) = bags.check(self.len())?;
        let result =
            Layout::new(&[&shape, self.layout.row_shape()].concat(), conversion.to.dtype())?;
        Ok((conversion, layout, shape, result))
    }

    fn pool(
        &self,
        bags: &Bags<'_>,
        out: Option<&View<'_>>,
        options: &GatherOptions,
    ) -> Result<Option<Array>> {
        let (conversion, layout, shape, result) = self.check_pool(bags, options)?;
        let row_bytes = conversion.elements * conversion.to.size();
        let (output, row_stride) = match out {
            None => {
                (Output::New { shape: result.shape().into(), dtype: result.dtype() }, row_bytes)
            }
            Some(view) => {
                let row_stride = stride_of_rows(&self.layout, result.dtype(), &shape, view, "out")?;
                if !view.device().is_cpu() {
                    view.check_aligned("output")?;
                }
                (Output::Given(view), row_stride)
            }
        };
        let rows = RowSlice::whole(layout.count, row_bytes, row_stride);
        let pool = Submission {
            parts: &[Part::new(Work::Pool(conversion, layout), self, &bags.ids, rows)],
            ids: &bags.ids,
            inputs: bags.inputs()?,
            outputs: &[output],
            device: options.device_of_rows(&bags.ids.view, out)?,
            options: &options.without_counting_back(),
        };
        pool.submit().map(|mut new| new.pop())
    }
}
