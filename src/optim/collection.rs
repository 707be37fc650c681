//! One step of the optimisers of a collection's tables.

use super::Optimizer;
use crate::Result;
use crate::backend::ArrayRef;
use crate::error::invalid;
use crate::ops::bags::Bags;
use crate::ops::collection::{Collection, Lookups, TableStep};
use crate::submit::WriteOptions;
use crate::table::UnifiedTensor;

impl Collection {
    /// Takes a step of every table's optimiser, given the gradient of what
    /// [`gather_pooled`](Self::gather_pooled) gave for `bags`.
    ///
    /// `optimizers` has an entry for each table, in order: `None` for one that is frozen. The
    /// gradients of features that share a table are summed before its rows change.
    ///
    /// ```
    /// use hostgather::*;
    ///
    /// let items = UnifiedTensor::from(HostTensor::zeros(&[2, 1], DType::F32)?);
    /// let collection = Collection::new([CollectionTable::new(&items, ["seen", "bought"])])?;
    /// let sgd = Optimizer::new(&items, Algorithm::Sgd, Hyperparameters::new(1.0))?;
    /// let options = WriteOptions::new();
    ///
    /// let bags = Bags::new(&[0, 1, 1]).offsets(&[0, 2]);
    /// collection.step_pooled(&[Some(&sgd)], &bags, &[-1f32, -10.], &options)?;
    /// collection.step(&[Some(&sgd)], &[0], &[0, 1], &[-100f32], &options)?;
    /// assert_eq!(items.gather(&[0, 1])?.as_slice::<f32>()?, [101., 11.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`gather_pooled`](Self::gather_pooled) for the bags, and of
    /// [`Optimizer::step_pooled`] for any of the tables.
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless each optimiser is its table's, or if
    /// two tables share memory. After a bad id or offset, no row of any table has changed.
    pub fn step_pooled<'a, 'b>(
        &self,
        optimizers: &[Option<&Optimizer>],
        bags: &'a Bags<'a>,
        gradients: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.step_optimizers(optimizers, Lookups::Pooled(bags), &gradients.into(), options)
    }

    /// Like [`step_pooled`](Self::step_pooled), given the gradient of what [`gather`](Self::gather)
    /// gave.
    ///
    /// # Errors
    /// Those of [`step_pooled`](Self::step_pooled), and of [`gather`](Self::gather) for the ids.
    pub fn step<'a, 'b>(
        &self,
        optimizers: &[Option<&Optimizer>],
        ids: impl Into<ArrayRef<'a>>,
        ids_per_key: &[usize],
        gradients: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        let ids = ids.into();
        self.step_optimizers(
            optimizers,
            Lookups::Plain(&ids, ids_per_key),
            &gradients.into(),
            options,
        )
    }

    fn step_optimizers<'a>(
        &self,
        optimizers: &[Option<&'a Optimizer>],
        lookups: Lookups<'_>,
        gradients: &ArrayRef<'_>,
        options: &WriteOptions,
    ) -> Result<()> {
        let fits = |(table, optimizer): (&UnifiedTensor, &Option<&Optimizer>)| {
            optimizer.is_none_or(|optimizer| optimizer.trains(table))
        };
        let count = self.tables().len();
        if optimizers.len() != count || !self.tables().zip(optimizers).all(fits) {
            return Err(invalid!(
                "give each of the {count} tables its own optimiser, or none, in order"
            ));
        }
        let step_of = |optimizer: &'a Optimizer| TableStep {
            rule: optimizer.count_step(),
            state: optimizer.state_tables(),
        };
        let steps: Vec<_> = optimizers.iter().map(|optimizer| optimizer.map(step_of)).collect();
        let trained = || optimizers.iter().flatten().copied();
        let in_files: Vec<_> = trained().filter(|optimizer| optimizer.is_in_files()).collect();
        recording_all(&in_files, &|| self.step_tables(&steps, lookups, gradients, options))
            .inspect_err(|_| trained().for_each(Optimizer::uncount_step))
    }
}

fn recording_all(optimizers: &[&Optimizer], step: &dyn Fn() -> Result<()>) -> Result<()> {
    match optimizers {
        [] => step(),
        [first, others @ ..] => first.recording(|| recording_all(others, step)),
    }
}
