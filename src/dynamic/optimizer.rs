//! Training a table that grows.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::admission::unknown_in;
use super::arrays::{Given, NamedArrays, array_of, copy_row};
use super::holds::known;
use super::lookup::{Lookup, of_rows};
use super::{DynamicTable, next_number};
use crate::error::invalid;
use crate::memory::fallible;
use crate::os::lock;
use crate::tensor::DType;
use crate::{Algorithm, ArrayRef, Bags, Bounds, Hyperparameters, Result, WriteOptions};

/// An [`Optimizer`](crate::Optimizer) for a [`DynamicTable`]. Its state grows with the table, and a
/// row that goes to another id starts afresh.
///
/// See the example on [`DynamicTable`].
pub struct DynamicOptimizer {
    table: DynamicTable,
    /// The key of its state among the table's columns.
    number: u64,
    algorithm: Algorithm,
    hyperparameters: Mutex<Hyperparameters>,
    /// Changes only under the table's lock.
    steps: AtomicU64,
}

impl DynamicOptimizer {
    /// An optimiser whose state starts at zero.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for bad settings, and
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the state does not fit.
    pub fn new(
        table: &DynamicTable,
        algorithm: Algorithm,
        settings: Hyperparameters,
    ) -> Result<Self> {
        Self::with_first_state(table, algorithm, settings, 0.0)
    }

    /// Like [`new`](Self::new), but the state starts at `first`, like Adagrad's
    /// `initial_accumulator_value` in PyTorch.
    #[doc(hidden)]
    pub fn with_first_state(
        table: &DynamicTable,
        algorithm: Algorithm,
        settings: Hyperparameters,
        first: f32,
    ) -> Result<Self> {
        settings.check()?;
        let (number, dim) = (next_number(), [table.dim()]);
        let row_shape = if algorithm == Algorithm::RowwiseAdagrad { &[][..] } else { &dim };
        table.change(|contents| {
            let new = |_| contents.columns.new_state(row_shape, first, contents.map.rows());
            let state = algorithm.state_names().iter().map(new).collect::<Result<_>>()?;
            contents.columns.state.insert(number, state);
            Ok(())
        })?;
        let hyperparameters = Mutex::new(settings);
        Ok(Self { table: table.clone(), number, algorithm, hyperparameters, steps: 0.into() })
    }

    /// Updates the lookup's rows, as [`Optimizer::step_with`](crate::Optimizer::step_with) does. Ids
    /// that had no row, or have been removed since, take no gradient.
    ///
    /// See the example on [`DynamicTable`].
    ///
    /// # Errors
    /// Those of [`Optimizer::step_with`](crate::Optimizer::step_with) for the gradients, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for another table's lookup.
    pub fn step<'a>(
        &self,
        lookup: &Lookup,
        gradients: impl Into<ArrayRef<'a>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.step_pooled(lookup, &Bags::of_raw_ids().one_id_each(), gradients, options)
    }

    /// Like [`step`](Self::step), given the gradient of [`DynamicTable::gather_pooled`].
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// Those of [`step`](Self::step), and of [`DynamicTable::gather_pooled`] for the bags.
    pub fn step_pooled<'a>(
        &self,
        lookup: &Lookup,
        bags: &Bags<'_>,
        gradients: impl Into<ArrayRef<'a>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.step_joined(&[lookup], &of_rows(bags, lookup.rows())?, gradients.into(), options)
    }

    /// One step for several lookups. The ids of `bags` must be among their [rows](Lookup::rows).
    #[doc(hidden)]
    pub fn step_joined(
        &self,
        lookups: &[&Lookup],
        bags: &Bags<'_>,
        gradients: ArrayRef<'_>,
        options: &WriteOptions,
    ) -> Result<()> {
        lookups.iter().try_for_each(|lookup| self.table.check_own(lookup))?;
        let options = options.clone().bounds(Bounds::Zero);
        self.table.change(|contents| {
            let (columns, step) = (&contents.columns, self.steps() + 1);
            let state: Vec<_> =
                columns.state[&self.number].iter().map(|c| c.table.share()).collect();
            let rule = self.hyperparameters().rule(self.algorithm, step);
            columns.rows.table.step(rule, &state, bags, &gradients, &options)?;
            self.steps.store(step, Relaxed);
            for lookup in lookups {
                lookup.hold.has_stepped.store(true, Relaxed);
                contents.changes.note_rows(known(lookup.rows()));
            }
            Ok(())
        })
    }

    /// The settings of the next step.
    pub fn hyperparameters(&self) -> Hyperparameters {
        *lock(&self.hyperparameters)
    }

    /// Changes the settings from the next step on.
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if one is out of its range.
    pub fn set_hyperparameters(&self, settings: Hyperparameters) -> Result<()> {
        settings.check().map(|()| *lock(&self.hyperparameters) = settings)
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// A copy of the state: `ids` in order, an array for each of [`Algorithm::state_names`], and the
    /// number of steps in `counters`.
    ///
    /// ```
    /// use hostgather::*;
    ///
    /// let table = DynamicTable::new(1, DynamicOptions::new())?;
    /// let optimizer = DynamicOptimizer::new(&table, Algorithm::Adagrad, Hyperparameters::new(0.1))?;
    /// let (lookup, bag) = (table.admit(&[5, 9], None)?, Bags::of_raw_ids().offsets(&[0]));
    /// optimizer.step_pooled(&lookup, &bag, &[3f32], &WriteOptions::new())?;
    /// let state = optimizer.save()?;
    /// assert_eq!(state["sum"].as_slice::<f32>()?, [9., 9.]);
    ///
    /// let resumed = DynamicOptimizer::new(&table, Algorithm::Adagrad, Hyperparameters::new(0.1))?;
    /// resumed.load(&state)?;
    /// resumed.set_hyperparameters(Hyperparameters::new(0.01))?;
    /// assert_eq!(resumed.steps(), 1);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the copy does not fit.
    pub fn save(&self) -> Result<NamedArrays> {
        self.table.read(|contents| {
            let (names, state) =
                (self.algorithm.state_names(), &contents.columns.state[&self.number]);
            let rows = if names.is_empty() { Vec::new() } else { contents.sorted_rows()? };
            let mut arrays = NamedArrays::from([
                ("ids", contents.map.ids_of(&rows)?.to_array()?),
                ("counters", array_of(&[self.steps() as i64], &[1])?),
            ]);
            for (name, column) in names.iter().zip(state) {
                arrays.insert(name, column.read(&rows)?);
            }
            Ok(arrays)
        })
    }

    /// Restores the state from the result of [`save`](Self::save). Ids that are not in it start
    /// afresh.
    ///
    /// See the example on [`save`](Self::save).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the arrays are not those of this
    /// algorithm and width, or name an id that the table lacks. Nothing has changed then.
    pub fn load<'a>(
        &self,
        state: impl IntoIterator<Item = (impl AsRef<str>, impl Into<ArrayRef<'a>>)>,
    ) -> Result<()> {
        let given = Given::new("the optimiser's state", state);
        let (ids, [steps]) = (given.ids("ids")?, given.counters()?);
        self.table.change(|contents| {
            let (map, state) = (&contents.map, &contents.columns.state[&self.number]);
            let mut values = Vec::new();
            for (name, column) in self.algorithm.state_names().iter().zip(state) {
                let shape = [&[ids.len()], column.row_shape()].concat();
                values.push(given.numbers(name, DType::F32, &shape)?);
            }
            let (found, _) = map.search(&ids.reader())?;
            if let missing @ 1.. = unknown_in(found.as_slice()?).count() {
                return Err(invalid!(
                    "the optimiser's state is for {missing} ids that the table does not have; load \
                     the table's checkpoint from the same moment first"
                ));
            }
            let rows = bytemuck::cast_slice(found.as_slice::<i64>()?);
            let afresh = fallible::collect(0..if ids.len() < map.len() { map.rows() } else { 0 })?;
            let _guard = contents.columns.guard()?;
            for (column, values) in state.iter().zip(&values) {
                // SAFETY: distinct ids have distinct rows. The table's lock keeps other calls out,
                // and the guard has waited for devices.
                unsafe {
                    column.reset(&afresh);
                    column.fill(rows, |place, row| copy_row(values, place, row));
                }
            }
            self.steps.store(steps, Relaxed);
            Ok(())
        })
    }
}

impl Drop for DynamicOptimizer {
    fn drop(&mut self) {
        // It fails only in a forked child, which must leave its parent's memory alone.
        let _ = self.table.change(|contents| Ok(contents.columns.state.remove(&self.number)));
    }
}

impl fmt::Debug for DynamicOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DynamicOptimizer({}, {} steps, {:?})", self.algorithm, self.steps(), self.table)
    }
}
