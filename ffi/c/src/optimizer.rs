//! Training a table in place.

use std::ffi::c_char;

use hostgather::{Hyperparameters, Optimizer};

use crate::arguments::{
    Growing, borrow, fill, free, give, give_handle, item, read, read_required, static_name, text,
};
use crate::options::hg_write_options;
use crate::pooling::hg_bags;
use crate::status::{Outcome, call, hg_status};
use crate::table::{hg_table, tensors};
use crate::view::{self, hg_view};

/// Trains a table in place. A step reads and writes only the rows that it names, and their state.
///
/// Any number of threads may make any calls on it at once, except hg_optimizer_free.
pub struct hg_optimizer(pub(crate) Optimizer);

/// An optimiser's settings.
#[repr(C)]
pub struct hg_hyperparameters {
    pub size: usize,
    /// The learning rate.
    pub lr: f64,
    /// Each row that a step names has this multiple of itself added to its gradient.
    pub weight_decay: f64,
    /// Keeps a divisor from being zero. NULL is 1e-10 for "adagrad", and 1e-8 for the others.
    pub eps: *const f64,
    /// Adam's two rates. NULL is 0.9 and 0.999.
    pub betas: *const f64,
    /// The seed for the stochastic rounding of float16 and bfloat16 rows.
    pub seed: u64,
}

/// An optimiser's progress.
#[repr(C)]
pub struct hg_optimizer_info {
    pub size: usize,
    /// The steps taken. A checkpoint needs it, beside the table and the state.
    pub steps: u64,
    /// The number of tables that hold its state.
    pub state_count: usize,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_hyperparameters {}
// SAFETY: as above.
unsafe impl Growing for hg_optimizer_info {}

/// # Safety
/// `given` must be null or what the header says.
pub(crate) unsafe fn settings(given: *const hg_hyperparameters) -> Outcome<Hyperparameters> {
    // SAFETY: `eps` is null or points to a number, and `betas` to two.
    unsafe {
        let given = read_required(given, "hyperparameters")?;
        let mut settings = Hyperparameters::new(given.lr);
        (settings.weight_decay, settings.seed) = (given.weight_decay, given.seed);
        settings.eps = given.eps.as_ref().copied();
        if let Some(&betas) = given.betas.cast::<[f64; 2]>().as_ref() {
            settings.betas = betas.into();
        }
        Ok(settings)
    }
}

/// Makes an optimiser for a writable table of floats. Free it with hg_optimizer_free.
///
/// `algorithm` is "sgd", "adagrad", "rowwise-adagrad", "adam" or "adamw". Its state starts at zero,
/// in memory or, if the table maps a file, in files beside that, from which a later run goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_new(
    table: *const hg_table,
    algorithm: *const c_char,
    hyperparameters: *const hg_hyperparameters,
    optimizer: *mut *mut hg_optimizer,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (tensor, algorithm) = (&borrow(table, "table")?.tensor, text(algorithm, "algorithm")?);
        let (algorithm, settings) = (algorithm.parse()?, settings(hyperparameters)?);
        give_handle(optimizer, || Ok(hg_optimizer(Optimizer::new(tensor, algorithm, settings)?)))
    })
}

/// Like hg_optimizer_new, to resume from a checkpoint: `state` has `count` writable tables, in the
/// order of hg_optimizer_state, and `steps` have been taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_resume(
    table: *const hg_table,
    algorithm: *const c_char,
    hyperparameters: *const hg_hyperparameters,
    state: *const *const hg_table,
    count: usize,
    steps: u64,
    optimizer: *mut *mut hg_optimizer,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (tensor, state) = (&borrow(table, "table")?.tensor, tensors(state, count)?);
        let (algorithm, settings) =
            (text(algorithm, "algorithm")?.parse()?, settings(hyperparameters)?);
        give_handle(optimizer, || {
            let resumed = Optimizer::with_state(tensor, algorithm, settings, &state)?;
            resumed.set_steps(steps)?;
            Ok(hg_optimizer(resumed))
        })
    })
}

/// Updates the rows that `ids` name. A repeated id's gradients are summed first.
///
/// `gradients` is of any float type, and is shaped as a gather's output is. If it is on a device,
/// the call may return once the work is queued. A bad id changes nothing, and is reported as for a
/// gather from the table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_step(
    optimizer: *const hg_optimizer,
    ids: *const hg_view,
    gradients: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let optimizer = &borrow(optimizer, "optimizer")?.0;
        let (ids, gradients) = (view::input(ids, "ids")?, view::input(gradients, "gradients")?);
        let options = read(options, "options")?.convert([gradients.device, ids.device])?;
        Ok(optimizer.step_with(ids.array, gradients.array, &options)?)
    })
}

/// Like hg_optimizer_step, given the gradient of hg_table_gather_pooled: a row for each bag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_step_pooled(
    optimizer: *const hg_optimizer,
    bags: *const hg_bags,
    gradients: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let optimizer = &borrow(optimizer, "optimizer")?.0;
        let bagged = read_required(bags, "bags")?.convert()?;
        let gradients = view::input(gradients, "gradients")?;
        let options = read(options, "options")?.convert([gradients.device, bagged.device])?;
        Ok(optimizer.step_pooled(&bagged.bags, gradients.array, &options)?)
    })
}

/// Changes all the settings from the next step on, as a schedule for the learning rate does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_set_hyperparameters(
    optimizer: *const hg_optimizer,
    hyperparameters: *const hg_hyperparameters,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(optimizer, "optimizer")?.0.set_hyperparameters(settings(hyperparameters)?)?)
    })
}

/// Describes an optimiser.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_get_info(
    optimizer: *const hg_optimizer,
    info: *mut hg_optimizer_info,
) -> hg_status {
    let describe = |optimizer: &Optimizer| hg_optimizer_info {
        size: 0,
        steps: optimizer.steps(),
        state_count: optimizer.algorithm().state_names().len(),
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || Ok(describe(&borrow(optimizer, "optimizer")?.0))) })
}

/// Gives one of the state's tables itself, to be closed with hg_table_close. `name`, unless it is
/// NULL, gets static text such as "sum".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_state(
    optimizer: *const hg_optimizer,
    index: usize,
    name: *mut *const c_char,
    table: *mut *mut hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let mut state = borrow(optimizer, "optimizer")?.0.state();
        let own_name = item(&state, index, "state")?.0;
        give_handle(table, || Ok(state.swap_remove(index).1.into()))?;
        if name.is_null() { Ok(()) } else { give(name, || Ok(static_name(own_name))) }
    })
}

/// Waits for queued steps and, if the table is a file, until it and its state are on disk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_flush(optimizer: *const hg_optimizer) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { borrow(optimizer, "optimizer") }?.0.flush()?))
}

/// Frees an optimiser. The table keeps its trained rows. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_optimizer_free(optimizer: *mut hg_optimizer) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(optimizer) }
}
