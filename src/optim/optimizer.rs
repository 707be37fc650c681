//! A table, its state, and the count of its steps.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Hyperparameters;
use super::files::{self, StateFiles, StepsFile};
use crate::backend::ArrayRef;
use crate::backend::rule::{Algorithm, Rule};
use crate::error::invalid;
use crate::memory::access::{self, overlap};
use crate::ops::bags::Bags;
use crate::os::lock;
use crate::submit::WriteOptions;
use crate::table::UnifiedTensor;
use crate::tensor::{DType, Float, HostTensor, Layout};
use crate::{Error, Result};

/// Trains a table in place. A step reads and writes only the rows that it names, and their state.
///
/// ```
/// use hostgather::{Algorithm, DType, HostTensor, Hyperparameters, Optimizer, UnifiedTensor};
///
/// let table = UnifiedTensor::from(HostTensor::zeros(&[1000, 2], DType::F32)?);
/// let optimizer = Optimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(0.5))?;
///
/// // The gradients of a repeated id are summed first.
/// optimizer.step(&[7, 7], &[1f32, 2., 3., 4.])?;
/// assert_eq!(table.gather(&[7])?.as_slice::<f32>()?, [-2., -3.]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// Tables of `float16` and `bfloat16` are updated in `float32` and rounded stochastically, so that
/// updates too small for their type are kept on average. Their state is `float32`.
///
/// On the CPU, the result depends only on the arguments, the [`Hyperparameters`] and the number of
/// [`steps`](Self::steps) so far, and not on the number of threads. A GPU sums a repeated id's
/// gradients in no fixed order, so there the last bits may differ.
pub struct Optimizer {
    table: UnifiedTensor,
    algorithm: Algorithm,
    state: Vec<UnifiedTensor>,
    hyperparameters: Mutex<Hyperparameters>,
    steps: AtomicU64,
    steps_file: Option<StepsFile>,
}

impl Optimizer {
    /// An optimiser whose state is in memory and starts at zero, unless `table` maps a file.
    ///
    /// Then the state and the count of steps are in files beside it, such as
    /// `emb.npy.adagrad.sum.npy`. If those exist, training goes on from where it stopped.
    ///
    /// See the example on [`Optimizer`].
    ///
    /// # Errors
    /// - [`Error::ReadOnly`] unless the table takes writes.
    /// - [`Error::WrongDType`] unless it holds floats of 16 bits or more.
    /// - [`Error::InvalidArgument`] for bad settings, or if the state's files are incomplete,
    ///   another table left them, or a process ended in the middle of a step.
    /// - [`Error::Io`] if those files cannot be made or opened, and [`Error::Format`] if one is
    ///   damaged.
    pub fn new(
        table: &UnifiedTensor,
        algorithm: Algorithm,
        settings: Hyperparameters,
    ) -> Result<Self> {
        let (layout, names) = (state_layout(table, algorithm)?, algorithm.state_names());
        settings.check()?;
        let host = table.host()?;
        match host.path().map(|path| files::open_or_create(host, &path, algorithm, &layout)) {
            Some(Ok(StateFiles { tables, steps_file })) => {
                let (steps, steps_file) = (steps_file.count().into(), Some(steps_file));
                let optimizer = Self::assemble(table, algorithm, settings, tables);
                return Ok(Self { steps, steps_file, ..optimizer });
            }
            // An algorithm with no state can train a file in a folder that takes no new ones.
            Some(Err(Error::Io { source, .. }))
                if names.is_empty() && source.kind() == ErrorKind::PermissionDenied => {}
            Some(Err(error)) => return Err(error),
            None => {}
        }
        let zeros = |_| HostTensor::zeros(layout.shape(), layout.dtype()).map(UnifiedTensor::from);
        let state = names.iter().map(zeros).collect::<Result<_>>()?;
        Ok(Self::assemble(table, algorithm, settings, state))
    }

    /// An optimiser that keeps its state in the given tables, one for each of
    /// [`Algorithm::state_names`]. To resume training, call [`set_steps`](Self::set_steps) too.
    ///
    /// ```
    /// use hostgather::{Algorithm, DType, HostTensor, Hyperparameters, Optimizer, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[2], DType::F32)?);
    /// let sum = UnifiedTensor::from(HostTensor::from_vec(vec![9f32, 9.], &[2])?);
    /// let settings = Hyperparameters::new(0.1);
    /// let optimizer = Optimizer::with_state(&table, Algorithm::Adagrad, settings, &[&sum])?;
    /// optimizer.set_steps(100)?;
    /// optimizer.step(&[1], &[4f32])?;
    /// optimizer.flush()?;
    /// assert_eq!((sum.host()?.to_vec::<f32>()?, optimizer.steps()), (vec![9., 25.], 101));
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those that [`new`](Self::new) gives for the table and the settings.
    /// [`Error::InvalidArgument`] unless `state` has a table for each name, each writable and apart
    /// from `table` and the others, with the shape and type that [`state`](Self::state) describes.
    pub fn with_state(
        table: &UnifiedTensor,
        algorithm: Algorithm,
        settings: Hyperparameters,
        state: &[&UnifiedTensor],
    ) -> Result<Self> {
        let (layout, names) = (state_layout(table, algorithm)?, algorithm.state_names());
        settings.check()?;
        if state.len() != names.len() {
            return Err(invalid!(
                "{algorithm} keeps the state {names:?}, not {} tables",
                state.len()
            ));
        }
        let mut taken = vec![table.host()?.addresses()];
        for (name, given) in names.iter().zip(state) {
            let (shape, dtype) = (layout.shape(), layout.dtype());
            if (given.shape(), given.dtype()) != (shape, dtype) {
                return Err(invalid!("{name:?} must be {dtype} {shape:?}, and is {given:?}"));
            }
            if !given.is_writable() {
                return Err(invalid!("{name:?} is read-only; give a writable copy of it"));
            }
            let addresses = given.host()?.addresses();
            if taken.iter().any(|other| overlap(other, &addresses)) {
                return Err(invalid!("{name:?} overlaps the table or its other state"));
            }
            taken.push(addresses);
        }
        Ok(Self::assemble(table, algorithm, settings, state.iter().map(|s| s.share()).collect()))
    }

    fn assemble(
        table: &UnifiedTensor,
        algorithm: Algorithm,
        settings: Hyperparameters,
        state: Vec<UnifiedTensor>,
    ) -> Self {
        let (table, hyperparameters) = (table.share(), Mutex::new(settings));
        Self { table, algorithm, state, hyperparameters, steps: 0.into(), steps_file: None }
    }

    /// Updates the rows that `ids` name. Gathers see the step whole or not at all.
    ///
    /// `gradients` has the shape that a gather of `ids` would give, or as many elements in one axis.
    /// It may be of `float64`, `float32`, `float16` or `bfloat16`, whatever the table's type. If it
    /// is on a GPU, that GPU updates the table in place, and the call returns once that is queued.
    ///
    /// See the example on [`Optimizer`].
    ///
    /// # Errors
    /// - [`Error::WrongDType`] unless the ids are integers and the gradients have one of those
    ///   types.
    /// - [`Error::InvalidArgument`] if the gradients have the wrong shape, or are on a device and
    ///   not aligned; or if the ids are not contiguous, or number 2^32 or more.
    /// - [`Error::IdOutOfRange`] for a bad id; no row and no state changes then. One on a device is
    ///   raised later, as for [`UnifiedTensor::gather`], and by then the step has been counted.
    /// - [`Error::Io`] if the table or its state is a sparse file and the disk is full.
    pub fn step<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        gradients: impl Into<ArrayRef<'b>>,
    ) -> Result<()> {
        self.step_with(ids, gradients, &WriteOptions::new())
    }

    /// Like [`step`](Self::step), with options.
    ///
    /// See the example on [`step_pooled`](Self::step_pooled).
    ///
    /// # Errors
    /// Those of [`step`](Self::step). If the direct route is demanded, [`Error::InvalidArgument`]
    /// for gradients on the host, and [`Error::NoDirectRoute`] if their device cannot take the step
    /// itself.
    pub fn step_with<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        gradients: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        self.step_pooled(&Bags::new(ids).one_id_each(), gradients, options)
    }

    /// Like [`step_with`](Self::step_with), given the gradient of a
    /// [pooled gather](UnifiedTensor::gather_pooled) of `bags`: a row for each bag.
    ///
    /// For [`Pooling::Max`](crate::Pooling::Max), each element of a bag's gradient goes to the first
    /// of its rows that holds the largest value now.
    ///
    /// ```
    /// use hostgather::*;
    ///
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[3], DType::F32)?);
    /// let optimizer = Optimizer::new(&table, Algorithm::Sgd, Hyperparameters::new(1.0))?;
    /// let bag = Bags::new(&[0, 1]).offsets(&[0]);
    /// optimizer.step_pooled(&bag, &[2f32], &WriteOptions::new())?;
    ///
    /// optimizer.set_hyperparameters(Hyperparameters::new(0.5))?;
    /// optimizer.step_with(&[2, -1], &[2f32, 9.], &WriteOptions::new().bounds(Bounds::Zero))?;
    /// assert_eq!(table.host()?.to_vec::<f32>()?, [-2., -2., -1.]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`step_with`](Self::step_with), and the [`Error::WrongDType`] or
    /// [`Error::InvalidArgument`] that [`gather_pooled`](UnifiedTensor::gather_pooled) gives for
    /// `bags`.
    pub fn step_pooled<'b>(
        &self,
        bags: &Bags<'_>,
        gradients: impl Into<ArrayRef<'b>>,
        options: &WriteOptions,
    ) -> Result<()> {
        let (rule, gradients) = (self.count_step(), gradients.into());
        self.recording(|| self.table.step(rule, &self.state, bags, &gradients, options))
            .inspect_err(|_| self.uncount_step())
    }

    /// The next step's rule. It is counted beforehand, so that steps on several threads get numbers
    /// of their own.
    pub(super) fn count_step(&self) -> Rule {
        let step = self.steps.fetch_add(1, Relaxed).wrapping_add(1);
        self.hyperparameters().rule(self.algorithm, step)
    }

    /// For a step that has failed.
    pub(super) fn uncount_step(&self) {
        self.steps.fetch_sub(1, Relaxed);
    }

    pub(super) fn state_tables(&self) -> &[UnifiedTensor] {
        &self.state
    }

    pub(super) fn is_in_files(&self) -> bool {
        self.steps_file.is_some()
    }

    /// Whether `table` has the very rows that this trains.
    pub(super) fn trains(&self, table: &UnifiedTensor) -> bool {
        let rows = |table: &UnifiedTensor| table.host().ok().map(|host| host.as_ptr());
        table.is_writable()
            && table.layout() == self.table.layout()
            && rows(table) == rows(&self.table)
    }

    /// Runs `step`. If the table is a file, a kill before the step has ended leaves a sign of that.
    pub(super) fn recording(&self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(file) = &self.steps_file else { return step() };
        file.during_step(|| {
            step()?;
            // A GPU can write a file that is in memory, and its step is only queued.
            drop(access::read(&self.table.host()?.span()));
            self.record_steps()
        })
    }

    fn record_steps(&self) -> Result<()> {
        self.steps_file.as_ref().map_or(Ok(()), |file| file.set_count(self.steps()))
    }

    /// How it changes a row.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The settings of the next step.
    pub fn hyperparameters(&self) -> Hyperparameters {
        *lock(&self.hyperparameters)
    }

    /// Changes the settings from the next step on, as a schedule for the learning rate does.
    ///
    /// See the example on [`step_pooled`](Self::step_pooled).
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if one is out of its range. None changes then.
    pub fn set_hyperparameters(&self, settings: Hyperparameters) -> Result<()> {
        settings.check().map(|()| *lock(&self.hyperparameters) = settings)
    }

    /// How many steps have been taken. Adam's formula and the rounding of 16-bit rows depend on it.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Sets the count of steps, to resume training from a checkpoint.
    ///
    /// See the example on [`with_state`](Self::with_state).
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `steps` is 2^63 or more.
    pub fn set_steps(&self, steps: u64) -> Result<()> {
        if steps > i64::MAX as u64 {
            return Err(invalid!("the count of steps must be less than 2^63, not {steps}"));
        }
        self.steps.store(steps, Relaxed);
        self.record_steps()
    }

    /// The state's tables themselves, with their names.
    ///
    /// They are `float64` for a table of that type, and otherwise `float32`. Each has the table's
    /// shape, except that row-wise Adagrad's has one number for each row.
    pub fn state(&self) -> Vec<(&'static str, UnifiedTensor)> {
        let names = self.algorithm.state_names().iter().copied();
        names.zip(self.state.iter().map(UnifiedTensor::share)).collect()
    }

    /// Waits for queued steps and, if the table is a file, until it and its state are on disk.
    ///
    /// See the example on [`with_state`](Self::with_state).
    ///
    /// # Errors
    /// Those of [`UnifiedTensor::flush`]: [`Error::IdOutOfRange`] for a bad id that a queued step
    /// met, [`Error::Io`] if a file cannot be written, and [`Error::InvalidArgument`] if the table
    /// is a loaded copy of one.
    pub fn flush(&self) -> Result<()> {
        [&self.table].into_iter().chain(&self.state).try_for_each(UnifiedTensor::flush)?;
        self.steps_file.as_ref().map_or(Ok(()), StepsFile::flush)
    }
}

/// Checks that `table` can be trained, and gives the layout of each of its state's tables.
fn state_layout(table: &UnifiedTensor, algorithm: Algorithm) -> Result<Layout> {
    if !table.is_writable() {
        return Err(Error::ReadOnly);
    }
    let dtype = match Float::required(table.dtype(), "a table to train")? {
        Float::F64 => DType::F64,
        _ => DType::F32,
    };
    let axes = if algorithm == Algorithm::RowwiseAdagrad { 1 } else { table.shape().len() };
    Layout::new(&table.shape()[..axes], dtype)
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Optimizer({}, {} steps, {:?})", self.algorithm, self.steps(), self.table)
    }
}
