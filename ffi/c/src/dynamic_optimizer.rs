//! Training a table that grows.

use std::ffi::c_char;

use hostgather::DynamicOptimizer;

use crate::arguments::{borrow, free, give_handle, read, read_required, text};
use crate::dynamic::{hg_dynamic_table, hg_lookup};
use crate::named_arrays::{self, hg_named_arrays};
use crate::optimizer::{hg_hyperparameters, settings};
use crate::options::hg_write_options;
use crate::pooling::hg_bags;
use crate::status::{call, hg_status};
use crate::view::{self, hg_view};

/// An optimiser whose state grows with its table. A row that goes to another id starts afresh.
///
/// Any number of threads may make any calls on it at once, except hg_dynamic_optimizer_free.
pub struct hg_dynamic_optimizer(DynamicOptimizer);

/// Like hg_optimizer_new, for a table that grows. Free it with hg_dynamic_optimizer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_new(
    table: *const hg_dynamic_table,
    algorithm: *const c_char,
    hyperparameters: *const hg_hyperparameters,
    optimizer: *mut *mut hg_dynamic_optimizer,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, algorithm) = (&borrow(table, "table")?.0, text(algorithm, "algorithm")?);
        let (algorithm, settings) = (algorithm.parse()?, settings(hyperparameters)?);
        give_handle(optimizer, || {
            Ok(hg_dynamic_optimizer(DynamicOptimizer::new(table, algorithm, settings)?))
        })
    })
}

/// Updates a lookup's rows, given the gradient of hg_dynamic_table_gather for the same `bags`, which
/// may be NULL. Ids that had no row, or have been removed since, take no gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_step(
    optimizer: *const hg_dynamic_optimizer,
    lookup: *const hg_lookup,
    bags: *const hg_bags,
    gradients: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let optimizer = &borrow(optimizer, "optimizer")?.0;
        let hg_lookup { lookup, device } = borrow(lookup, "lookup")?;
        let gradients = view::input(gradients, "gradients")?;
        let options = read(options, "options")?.convert([gradients.device, *device])?;
        if bags.is_null() {
            return Ok(optimizer.step(lookup, gradients.array, &options)?);
        }
        let bags = read_required(bags, "bags")?;
        let bags = bags.convert_without_ids(*device, lookup.rows().shape().into())?.bags;
        Ok(optimizer.step_pooled(lookup, &bags, gradients.array, &options)?)
    })
}

/// Changes all the settings from the next step on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_set_hyperparameters(
    optimizer: *const hg_dynamic_optimizer,
    hyperparameters: *const hg_hyperparameters,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(optimizer, "optimizer")?.0.set_hyperparameters(settings(hyperparameters)?)?)
    })
}

/// Gives a copy of the state, by id. Free it with hg_named_arrays_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_save(
    optimizer: *const hg_dynamic_optimizer,
    state: *mut *mut hg_named_arrays,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give_handle(state, || Ok(borrow(optimizer, "optimizer")?.0.save()?.into())) })
}

/// Restores the state from hg_dynamic_optimizer_save. Load the table's checkpoint first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_load(
    optimizer: *const hg_dynamic_optimizer,
    names: *const *const c_char,
    views: *const hg_view,
    count: usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(optimizer, "optimizer")?.0.load(named_arrays::given(names, views, count)?)?)
    })
}

/// Frees an optimiser and its state. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_dynamic_optimizer_free(optimizer: *mut hg_dynamic_optimizer) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(optimizer) }
}
