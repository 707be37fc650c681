//! One piece of an operation.

use std::ops::Range;
use std::sync::Arc;

use crate::Error;
use crate::backend::ArrayRef;
use crate::backend::work::{InputAt, Inputs, Work};
use crate::table::UnifiedTensor;

/// Some work on one table, for a range of the ids and a slice of the output.
#[derive(Clone)]
pub(crate) struct Part<'a> {
    pub work: Work,
    pub table: &'a UnifiedTensor,
    /// An optimiser's tables, with as many rows as `table`.
    pub state: &'a [UnifiedTensor],
    /// A bad id's position counts from the start of this range. A part with offsets or weights has
    /// all the ids, and its work says which of the bags it takes.
    pub ids: Range<usize>,
    pub rows: RowSlice,
    /// The name that an error gives, in an operation on a collection.
    pub feature: Option<&'a Arc<str>>,
}

/// The rows that a part fills in an output or, if it writes, takes from [`Inputs::rows`].
#[derive(Clone, Copy)]
pub(crate) struct RowSlice {
    /// Which of the outputs.
    pub output: usize,
    /// The bytes before the first row.
    pub offset: usize,
    pub count: usize,
    pub row_bytes: usize,
    /// 0 repeats a single input row.
    pub row_stride: usize,
}

impl RowSlice {
    /// The rows of a whole array.
    #[inline]
    pub(crate) fn whole(count: usize, row_bytes: usize, row_stride: usize) -> Self {
        Self { output: 0, offset: 0, count, row_bytes, row_stride }
    }
}

impl<'a> Part<'a> {
    /// A part that takes all of `ids`.
    #[inline]
    pub(crate) fn new(
        work: Work,
        table: &'a UnifiedTensor,
        ids: &ArrayRef<'_>,
        rows: RowSlice,
    ) -> Self {
        Self { work, table, state: &[], ids: 0..ids.view.len(), rows, feature: None }
    }

    /// The read that makes only the first `count` rows of this one's output.
    pub(super) fn first_rows(&self, count: usize) -> Self {
        let part = Self { rows: RowSlice { count, ..self.rows }, ..self.clone() };
        match self.work {
            Work::Pool(conversion, bags) => {
                Self { work: Work::Pool(conversion, bags.only(0..count)), ..part }
            }
            _ => Self { ids: self.ids.start..self.ids.start + count, ..part },
        }
    }

    /// The table, and then its state.
    #[inline]
    pub(super) fn tables(&self) -> impl Iterator<Item = &'a UnifiedTensor> + use<'a> {
        [self.table].into_iter().chain(self.state)
    }

    pub(super) fn has_table_of(&self, other: &Self) -> bool {
        std::ptr::eq(self.table, other.table)
    }

    /// Whether a device would have nothing to do.
    pub(super) fn is_empty(&self) -> bool {
        match self.work {
            Work::Gather(_) | Work::Pool(..) => self.rows.count == 0,
            Work::Write(_) | Work::Step(..) => self.ids.is_empty() || self.rows.count == 0,
        }
    }

    /// Adds the feature's name to the error for a bad id.
    #[cold]
    pub(super) fn name_in(&self, error: Error) -> Error {
        error.in_feature(self.feature)
    }

    /// This part's view of the inputs, which `starts` locates on the host or on a device.
    #[inline]
    pub(super) fn inputs_at<Address: Copy>(
        &self,
        arrays: &Inputs<&ArrayRef<'_>>,
        starts: Inputs<Address>,
        plus: impl Fn(Address, usize) -> Address,
    ) -> Inputs<InputAt<Address>> {
        let at = |array: Option<&ArrayRef<'_>>, start: Option<Address>, row_stride| {
            let view = &array?.view;
            Some(InputAt { start: start?, dtype: view.dtype, len: view.len(), row_stride })
        };
        let first_row = starts.rows.map(|start| plus(start, self.rows.offset));
        Inputs {
            rows: at(arrays.rows, first_row, self.rows.row_stride),
            offsets: at(arrays.offsets, starts.offsets, 0),
            weights: at(arrays.weights, starts.weights, 0),
        }
    }
}
