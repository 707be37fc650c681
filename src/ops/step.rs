//! Applying an optimiser's rule to a table and to its state.

use super::arguments::stride_of_rows;
use super::bags::Bags;
use crate::Result;
use crate::backend::ArrayRef;
use crate::backend::rule::Rule;
use crate::backend::work::{Inputs, Work};
use crate::error::invalid;
use crate::submit::{Part, RowSlice, Submission, WriteOptions};
use crate::table::UnifiedTensor;
use crate::tensor::Float;

impl UnifiedTensor {
    /// Takes one step. This table holds floats and takes writes, and `state` is what
    /// `Optimizer::with_state` accepts for the rule's algorithm.
    pub(crate) fn step(
        &self,
        rule: Rule,
        state: &[Self],
        bags: &Bags<'_>,
        gradients: &ArrayRef<'_>,
        options: &WriteOptions,
    ) -> Result<()> {
        let (layout, shape) = bags.check(self.len())?;
        if u32::try_from(layout.count).is_err() {
            return Err(invalid!("a step takes fewer than 2^32 rows of gradients"));
        }
        let (view, what) = (&gradients.view, "the gradients");
        Float::required(view.dtype, what)?;
        let row_stride = stride_of_rows(&self.layout, view.dtype, &shape, view, what)?;
        if !view.device().is_cpu() {
            view.check_aligned("gradients")?;
        }
        let work = Work::Step(rule, Float::required(self.dtype(), "a table to train")?, layout);
        let row_bytes = self.layout.row_elements() * view.dtype.size();
        let rows = RowSlice::whole(layout.count, row_bytes, row_stride);
        let step = Submission {
            parts: &[Part { state, ..Part::new(work, self, &bags.ids, rows) }],
            ids: &bags.ids,
            inputs: Inputs { rows: Some(gradients), ..bags.inputs()? },
            outputs: &[],
            device: view.device(),
            options: &options.0.without_counting_back(),
        };
        step.submit().map(drop)
    }
}
