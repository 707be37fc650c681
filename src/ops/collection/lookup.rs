//! Looking up every feature of a batch, with pooling or without.

use std::ops::Range;

use super::{Collection, Feature};
use crate::Result;
use crate::backend::bags::{BagLayout, Pooling};
use crate::backend::work::{Inputs, Work};
use crate::backend::{Array, ArrayMut, ArrayRef, View};
use crate::error::invalid;
use crate::ops::arguments::stride_of_rows;
use crate::ops::bags::Bags;
use crate::submit::{GatherOptions, Output, Part, RowSlice, Submission};
use crate::tensor::{Conversion, DType, Layout};

/// A feature's share of a batch: its ids or bags, and its rows of the result or of the gradient.
pub(super) struct Share<'a> {
    pub feature: Feature<'a>,
    pub ids: Range<usize>,
    /// `None` without pooling.
    pub bags: Option<BagLayout>,
    pub rows: RowSlice,
}

/// A batch, divided among the features.
pub(super) struct Divided<'a> {
    pub shares: Vec<Share<'a>>,
    /// Of the result, or of the gradient.
    pub layout: Layout,
}

impl Collection {
    /// Pools every feature's bags. The result has a row for each bag of a key, with the features side
    /// by side, and is `float32` unless the options ask for another type.
    ///
    /// `bags` has the same number of bags for each key, key after key. It takes no mode and no
    /// padding. Weights are only for collections whose tables all sum.
    ///
    /// See the example on [`Collection`].
    ///
    /// # Errors
    /// Those of [`UnifiedTensor::gather_pooled`](crate::UnifiedTensor::gather_pooled) for any of the
    /// tables, and [`InvalidArgument`](crate::Error::InvalidArgument) unless the bags are as said. A
    /// bad id's error names its feature, and gives its position among all the ids.
    pub fn gather_pooled(&self, bags: &Bags<'_>, options: &GatherOptions) -> Result<Array> {
        Ok(self.pool(bags, None, options)?.expect("a new output is returned"))
    }

    /// Like [`gather_pooled`](Self::gather_pooled), into the caller's memory, which an error may leave
    /// partly written. With every array on one device, it can be captured.
    ///
    /// # Errors
    /// Those of [`gather_pooled`](Self::gather_pooled), and those that
    /// [`gather_into`](crate::UnifiedTensor::gather_into) gives for `out`.
    pub fn gather_pooled_into<'b>(
        &self,
        bags: &Bags<'_>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.pool(bags, Some(&out.into().view), options).map(drop)
    }

    /// The rows of every feature's ids, in one 1-D array: the first feature's rows, then the second's.
    /// It is `float32` unless the options ask for another type.
    ///
    /// `ids` has each key's ids in turn, and `ids_per_key` says how many those are.
    ///
    /// See the example on [`Collection`].
    ///
    /// # Errors
    /// Those of [`gather_with`](crate::UnifiedTensor::gather_with) for any of the tables, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless `ids_per_key` has a count for each
    /// key and they add up. A negative id is a bad one. Its error names its feature, and gives its
    /// position among that feature's ids.
    pub fn gather<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        ids_per_key: &[usize],
        options: &GatherOptions,
    ) -> Result<Array> {
        Ok(self.copy(&ids.into(), ids_per_key, None, options)?.expect("a new output is returned"))
    }

    /// Like [`gather`](Self::gather), into the caller's memory.
    ///
    /// # Errors
    /// Those of [`gather`](Self::gather), and those that
    /// [`gather_into`](crate::UnifiedTensor::gather_into) gives for `out`.
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        ids_per_key: &[usize],
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.copy(&ids.into(), ids_per_key, Some(&out.into().view), options).map(drop)
    }

    /// The shape and the type of [`gather_pooled`](Self::gather_pooled)'s result, for a binding that
    /// allocates it.
    #[doc(hidden)]
    pub fn pooled_layout(&self, bags: &Bags<'_>, options: &GatherOptions) -> Result<Layout> {
        let (_, per_key) = self.check_bags(bags)?;
        Layout::new(&[per_key, self.pooled_width()], result_dtype(options))
    }

    /// Likewise for [`gather`](Self::gather).
    #[doc(hidden)]
    pub fn gathered_layout(
        &self,
        ids: &ArrayRef<'_>,
        ids_per_key: &[usize],
        options: &GatherOptions,
    ) -> Result<Layout> {
        Ok(self.divide_ids(ids, ids_per_key, result_dtype(options))?.layout)
    }

    fn pool(
        &self,
        bags: &Bags<'_>,
        out: Option<&View<'_>>,
        options: &GatherOptions,
    ) -> Result<Option<Array>> {
        let divided =
            self.divide_bags(bags, result_dtype(options), out.and_then(|out| out.stride))?;
        look_up(divided, &bags.ids, bags.inputs()?, out, options)
    }

    fn copy(
        &self,
        ids: &ArrayRef<'_>,
        ids_per_key: &[usize],
        out: Option<&View<'_>>,
        options: &GatherOptions,
    ) -> Result<Option<Array>> {
        let divided = self.divide_ids(ids, ids_per_key, result_dtype(options))?;
        look_up(divided, ids, Inputs::NONE, out, options)
    }

    /// All the bags, and how many each key has.
    fn check_bags(&self, bags: &Bags<'_>) -> Result<(BagLayout, usize)> {
        let all = bags.check_for_collection()?;
        if bags.has_weights() && self.tables.iter().any(|member| member.mode != Pooling::Sum) {
            return Err(invalid!("weights need the mode \"sum\" in every table"));
        }
        match all.count.is_multiple_of(self.key_count) {
            true => Ok((all, all.count / self.key_count)),
            false => Err(invalid!(
                "{} keys cannot have {} bags in all: each has as many",
                self.key_count,
                all.count
            )),
        }
    }

    /// `row_stride` is that of the result or the gradient, if it has gaps.
    pub(super) fn divide_bags(
        &self,
        bags: &Bags<'_>,
        dtype: DType,
        row_stride: Option<usize>,
    ) -> Result<Divided<'_>> {
        let (all, count) = self.check_bags(bags)?;
        let layout = Layout::new(&[count, self.pooled_width()], dtype)?;
        let (row_stride, mut end) = (row_stride.unwrap_or(layout.row_bytes()), 0);
        let mut shares = Vec::with_capacity(self.key_of.len());
        for feature in self.features() {
            let (offset, row_bytes) = (end, feature.table.layout.row_elements() * dtype.size());
            end += row_bytes;
            let own = all.only(feature.key * count..(feature.key + 1) * count);
            shares.push(Share {
                ids: 0..bags.ids.view.len(),
                bags: Some(BagLayout { mode: feature.mode, ..own }),
                rows: RowSlice { output: 0, offset, count, row_bytes, row_stride },
                feature,
            });
        }
        Ok(Divided { shares, layout })
    }

    pub(super) fn divide_ids(
        &self,
        ids: &ArrayRef<'_>,
        ids_per_key: &[usize],
        dtype: DType,
    ) -> Result<Divided<'_>> {
        ids.view.check_ids()?;
        let mut starts = vec![0usize];
        for &count in ids_per_key {
            starts.push(count.saturating_add(starts[starts.len() - 1]));
        }
        let (keys, count) = (self.key_count, ids.view.len());
        if (ids_per_key.len(), starts[ids_per_key.len()]) != (keys, count) {
            return Err(invalid!(
                "ids_per_key must have {keys} counts that add up to the {count} ids"
            ));
        }
        let mut end = 0usize;
        let mut shares = Vec::with_capacity(self.key_of.len());
        for feature in self.features() {
            let (count, row_bytes) =
                (ids_per_key[feature.key], feature.table.layout.row_elements() * dtype.size());
            let rows = RowSlice { offset: end, ..RowSlice::whole(count, row_bytes, row_bytes) };
            // A sum too large for an array is refused by its layout, below.
            end = end.saturating_add(count.saturating_mul(row_bytes));
            shares.push(Share {
                ids: starts[feature.key]..starts[feature.key + 1],
                bags: None,
                rows,
                feature,
            });
        }
        Ok(Divided { shares, layout: Layout::new(&[end.div_ceil(dtype.size())], dtype)? })
    }
}

fn result_dtype(options: &GatherOptions) -> DType {
    options.dtype.unwrap_or(DType::F32)
}

/// An error unless `array` is laid out as `expected`, or has as many elements in one axis.
pub(super) fn check_rows(array: &View<'_>, expected: &Layout, what: &'static str) -> Result<()> {
    let places = &expected.shape()[..1];
    stride_of_rows(expected, expected.dtype(), places, array, what)?;
    if expected.shape().len() == 1 {
        array.contiguous_bytes(what)?;
    }
    if array.device().is_cpu() { Ok(()) } else { array.check_aligned(what) }
}

fn look_up(
    Divided { shares, layout }: Divided<'_>,
    ids: &ArrayRef<'_>,
    inputs: Inputs<&ArrayRef<'_>>,
    out: Option<&View<'_>>,
    options: &GatherOptions,
) -> Result<Option<Array>> {
    let dtype = layout.dtype();
    let output = match out {
        None => Output::New { shape: layout.shape().into(), dtype },
        Some(view) => check_rows(view, &layout, "out").map(|()| Output::Given(view))?,
    };
    let mut parts = Vec::with_capacity(shares.len());
    for Share { feature: Feature { name, table, .. }, ids, bags, rows } in shares {
        let work = match bags {
            Some(bags) => Work::Pool(
                Conversion::for_pooling(&table.layout, table.encoding, Some(dtype))?,
                bags,
            ),
            None => Work::Gather(Conversion::new(&table.layout, table.encoding, dtype)?),
        };
        parts.push(Part { work, table, state: &[], ids, rows, feature: Some(name) });
    }
    let (device, options) =
        (options.device_of_rows(&ids.view, out)?, &options.without_counting_back());
    let lookup = Submission { parts: &parts, ids, inputs, outputs: &[output], device, options };
    lookup.submit().map(|mut new| new.pop())
}
