//! Applying optimisers' rules to all of a collection's tables at once.

use super::Collection;
use super::lookup::{Divided, Share, check_rows};
use crate::Result;
use crate::backend::ArrayRef;
use crate::backend::bags::BagLayout;
use crate::backend::rule::Rule;
use crate::backend::work::{Inputs, Work};
use crate::error::invalid;
use crate::ops::bags::Bags;
use crate::submit::{Part, Submission, WriteOptions};
use crate::table::UnifiedTensor;
use crate::tensor::Float;

/// The batch that a step's gradients belong to.
#[derive(Clone, Copy)]
pub(crate) enum Lookups<'a> {
    Pooled(&'a Bags<'a>),
    /// The ids, and how many each key has.
    Plain(&'a ArrayRef<'a>, &'a [usize]),
}

/// One table's rule, and state that `Optimizer::with_state` accepts for it.
pub(crate) struct TableStep<'a> {
    pub rule: Rule,
    pub state: &'a [UnifiedTensor],
}

impl Collection {
    /// Takes one step on every table. `steps` has an entry for each: `None` if it is frozen. The
    /// others must hold floats and take writes.
    pub(crate) fn step_tables(
        &self,
        steps: &[Option<TableStep<'_>>],
        lookups: Lookups<'_>,
        gradients: &ArrayRef<'_>,
        options: &WriteOptions,
    ) -> Result<()> {
        let (view, what) = (&gradients.view, "the gradients");
        Float::required(view.dtype, what)?;
        let (Divided { shares, layout }, ids, inputs) = match lookups {
            Lookups::Pooled(bags) => {
                (self.divide_bags(bags, view.dtype, view.stride)?, &bags.ids, bags.inputs()?)
            }
            Lookups::Plain(ids, per_key) => {
                (self.divide_ids(ids, per_key, view.dtype)?, ids, Inputs::NONE)
            }
        };
        check_rows(view, &layout, what)?;
        self.check_apart(steps)?;

        let (mut parts, mut gradient_rows) = (Vec::with_capacity(shares.len()), 0);
        for Share { feature, ids, bags, rows } in shares {
            let Some(TableStep { rule, state }) = steps[feature.table_index] else { continue };
            let (table, float) =
                (feature.table, Float::required(feature.table.dtype(), "a table to train")?);
            let work = Work::Step(rule, float, bags.unwrap_or(BagLayout::one_id_each(ids.len())));
            gradient_rows += rows.count;
            parts.push(Part { work, table, state, ids, rows, feature: Some(feature.name) });
        }
        if u32::try_from(gradient_rows).is_err() {
            return Err(invalid!("a step takes fewer than 2^32 rows of gradients"));
        }
        if parts.is_empty() {
            return Ok(());
        }
        let step = Submission {
            parts: &parts,
            ids,
            inputs: Inputs { rows: Some(gradients), ..inputs },
            outputs: &[],
            device: view.device(),
            options: &options.0.without_counting_back(),
        };
        step.submit().map(drop)
    }

    /// Tables are updated at the same time, so no two may have the same bytes.
    fn check_apart(&self, steps: &[Option<TableStep<'_>>]) -> Result<()> {
        let mut written = Vec::with_capacity(3 * steps.len());
        for (table, step) in self.tables().zip(steps) {
            for table in step.iter().flat_map(|step| [table].into_iter().chain(step.state)) {
                written.push(table.host()?.addresses());
            }
        }
        written.retain(|addresses| !addresses.is_empty());
        written.sort_unstable_by_key(|addresses| addresses.start);
        match written.windows(2).all(|pair| pair[0].end <= pair[1].start) {
            true => Ok(()),
            false => Err(invalid!(
                "two of the tables to train share memory; give one table the features of both"
            )),
        }
    }
}
