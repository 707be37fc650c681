//! A model's tables, looked up and trained in one call.

use std::ffi::c_char;

use hostgather::{Collection, CollectionTable, Optimizer};

use crate::arguments::{
    Growing, borrow, choice, device, free, give_handle, list, read, read_all, read_required, text,
};
use crate::optimizer::hg_optimizer;
use crate::options::{hg_gather_options, hg_write_options};
use crate::pooling::hg_bags;
use crate::status::{Failure, Outcome, call, hg_status};
use crate::table::hg_table;
use crate::view::{self, hg_view};

/// Many tables that are looked up, or trained, in one call: one job on the CPU, and on a GPU as many
/// launches as for one table.
///
/// A batch has its ids key by key. Each table serves the keys that it names as its features, and a
/// result has the tables' features in order. Any number of threads may make any calls on it at
/// once, except hg_collection_free.
pub struct hg_collection(Collection);

/// One of a collection's tables.
#[repr(C)]
pub struct hg_collection_table {
    pub size: usize,
    pub table: *const hg_table,
    /// The names of the features whose ids it serves.
    pub features: *const *const c_char,
    pub feature_count: usize,
    /// "sum" or "mean". NULL is "sum".
    pub mode: *const c_char,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_collection_table {}

/// # Safety
/// `names` must be null or hold `count` strings.
unsafe fn texts<'a>(
    names: *const *const c_char,
    count: usize,
    what: &str,
) -> Outcome<Vec<&'a str>> {
    // SAFETY: this function's own condition.
    unsafe { list(names, count, what)?.iter().map(|&name| text(name, what)).collect() }
}

/// # Safety
/// `optimizers` must be null or hold an entry for each table, which is null or live.
unsafe fn optimizers_of<'a>(
    collection: &Collection,
    optimizers: *const *const hg_optimizer,
) -> Outcome<Vec<Option<&'a Optimizer>>> {
    // SAFETY: this function's own condition.
    unsafe {
        let given = list(optimizers, collection.tables().len(), "optimizers")?;
        Ok(given.iter().map(|optimizer| optimizer.as_ref().map(|optimizer| &optimizer.0)).collect())
    }
}

/// Makes a collection of `count` tables, which it keeps open. Free it with hg_collection_free.
///
/// `keys` are a batch's `key_count` keys in order, of which those that no table names are passed
/// over. NULL means the features' names, in the order in which they first appear.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_new(
    tables: *const hg_collection_table,
    count: usize,
    keys: *const *const c_char,
    key_count: usize,
    collection: *mut *mut hg_collection,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let mut members = Vec::new();
        for given in read_all(tables, count, "tables")? {
            let features = texts(given.features, given.feature_count, "features")?;
            let member = CollectionTable::new(&borrow(given.table, "table")?.tensor, features);
            members.push(member.mode(choice(given.mode, "mode")?.unwrap_or_default()));
        }
        let made = Collection::new(members)?;
        give_handle(collection, || match keys.is_null() {
            true => Ok(hg_collection(made)),
            false => Ok(hg_collection(made.with_keys(texts(keys, key_count, "keys")?)?)),
        })
    })
}

/// Pools every feature's bags. `bags` has as many for each key, key after key, and no mode or padding.
///
/// `out` has a row for each bag of a key, with the features side by side. It is float32 unless the
/// options name another type. A bad id's message names its feature.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_gather_pooled(
    collection: *const hg_collection,
    bags: *const hg_bags,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed in both ways.
    call(|| unsafe {
        let collection = &borrow(collection, "collection")?.0;
        let (bags, out) = (read_required(bags, "bags")?, hg_view::read(out, "out")?);
        let bagged = bags.convert_beside(&out)?;
        let result = collection.pooled_layout(&bagged.bags, &Default::default())?;
        let (out, device) = out.output_of_shape(result.shape().into())?;
        let options = read(options, "options")?.convert([device, bagged.device])?;
        Ok(collection.gather_pooled_into(&bagged.bags, out, &options)?)
    })
}

/// Gathers every feature's rows into one axis of `out`: the first feature's, then the second's.
///
/// `ids` has each key's ids in turn, and `ids_per_key` says how many each of the `key_count` keys has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_gather(
    collection: *const hg_collection,
    ids: *const hg_view,
    ids_per_key: *const usize,
    key_count: usize,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed in both ways.
    call(|| unsafe {
        let collection = &borrow(collection, "collection")?.0;
        let (ids, out) = (hg_view::read(ids, "ids")?, hg_view::read(out, "out")?);
        if !out.array.is_null() && out.array == ids.array {
            return Err(Failure::invalid("out overlaps the ids"));
        }
        let (ids, per_key) = (ids.input("ids")?, list(ids_per_key, key_count, "ids_per_key")?);
        let result = collection.gathered_layout(&ids.array, per_key, &Default::default())?;
        let (out, device) = out.output_of_shape(result.shape().into())?;
        let options = read(options, "options")?.convert([device, ids.device])?;
        Ok(collection.gather_into(ids.array, per_key, out, &options)?)
    })
}

/// Takes a step of every table's optimiser, given the gradient of hg_collection_gather_pooled.
///
/// `optimizers` has an entry for each table: NULL for one that is frozen. The gradients of features
/// that share a table are summed first. After a bad id or offset, no table has changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_step_pooled(
    collection: *const hg_collection,
    optimizers: *const *const hg_optimizer,
    bags: *const hg_bags,
    gradients: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let collection = &borrow(collection, "collection")?.0;
        let optimizers = optimizers_of(collection, optimizers)?;
        let bagged = read_required(bags, "bags")?.convert()?;
        let gradients = view::input(gradients, "gradients")?;
        let options = read(options, "options")?.convert([gradients.device, bagged.device])?;
        Ok(collection.step_pooled(&optimizers, &bagged.bags, gradients.array, &options)?)
    })
}

/// Like hg_collection_step_pooled, given the gradient of hg_collection_gather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_step(
    collection: *const hg_collection,
    optimizers: *const *const hg_optimizer,
    ids: *const hg_view,
    ids_per_key: *const usize,
    key_count: usize,
    gradients: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let collection = &borrow(collection, "collection")?.0;
        let optimizers = optimizers_of(collection, optimizers)?;
        let (ids, gradients) = (view::input(ids, "ids")?, view::input(gradients, "gradients")?);
        let per_key = list(ids_per_key, key_count, "ids_per_key")?;
        let options = read(options, "options")?.convert([gradients.device, ids.device])?;
        Ok(collection.step(&optimizers, ids.array, per_key, gradients.array, &options)?)
    })
}

/// Shares `nbytes` of a device's memory among the tables' caches. Tables are cached whole from the
/// smallest up, while they fit, and the others share the rest equally.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_cache(
    collection: *const hg_collection,
    device_name: *const c_char,
    nbytes: usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        Ok(borrow(collection, "collection")?.0.cache(device(device_name)?, nbytes).map(drop)?)
    })
}

/// Frees a collection. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_collection_free(collection: *mut hg_collection) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(collection) }
}
