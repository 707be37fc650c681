//! Tables by name.

use std::ffi::{CString, c_char};

use hostgather::FeatureStore;

use crate::arguments::{
    self, borrow, c_string, free, give, give_handle, item, list, present, text,
};
use crate::open::{hg_open_options, open_options};
use crate::status::{Outcome, call, hg_status};
use crate::table::{hg_table, tensors};

/// Tables by name: a store's directory or, read-only, any file or data set that holds several.
///
/// Calls that take it as const may run on several threads at once. The others must run alone.
pub struct hg_store {
    pub(crate) store: FeatureStore,
    keys: Vec<CString>,
}

impl From<FeatureStore> for hg_store {
    fn from(store: FeatureStore) -> Self {
        Self { keys: keys_of(&store), store }
    }
}

fn keys_of(store: &FeatureStore) -> Vec<CString> {
    store.keys().iter().map(|key| c_string(key)).collect()
}

/// # Safety
/// `store` must be null, or live and not in use elsewhere.
pub(crate) unsafe fn change(
    store: *mut hg_store,
    apply: impl FnOnce(&mut FeatureStore) -> hostgather::Result<()>,
) -> Outcome {
    // SAFETY: it is null, which `present` refuses, or live and ours alone.
    let hg_store { store, keys } = unsafe { present(store, "store")?.as_mut() };
    let outcome = apply(store);
    *keys = keys_of(store);
    Ok(outcome?)
}

/// Opens a store. The options apply to each table when it is first used. Close it with
/// hg_store_close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_open(
    path: *const c_char,
    options: *const hg_open_options,
    store: *mut *mut hg_store,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        give_handle(store, || {
            Ok(FeatureStore::open(arguments::path(path)?, &open_options(options)?)?.into())
        })
    })
}

/// Like hg_store_open, but first makes an empty store at `path`, which must be new or an empty
/// directory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_create(
    path: *const c_char,
    options: *const hg_open_options,
    store: *mut *mut hg_store,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        give_handle(store, || {
            Ok(FeatureStore::create(arguments::path(path)?, &open_options(options)?)?.into())
        })
    })
}

/// Counts the entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_count(store: *const hg_store, count: *mut usize) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give(count, || Ok(borrow(store, "store")?.keys.len())) })
}

/// Gives the name of one entry, which is valid until the next call that takes the store as
/// non-const.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_key(
    store: *const hg_store,
    index: usize,
    key: *mut *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let keys = &borrow(store, "store")?.keys;
        give(key, || Ok(item(keys, index, "entry")?.as_ptr()))
    })
}

/// Gives a table, which stays valid whatever happens to the store. Close it with hg_table_close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_get(
    store: *const hg_store,
    key: *const c_char,
    table: *mut *mut hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        give_handle(table, || Ok(borrow(store, "store")?.store.get(text(key, "key")?)?.into()))
    })
}

/// Saves a copy of a table, atomically, in place of any entry of that name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_insert(
    store: *mut hg_store,
    key: *const c_char,
    table: *const hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (key, tensor) = (text(key, "key")?, &borrow(table, "table")?.tensor);
        change(store, |store| store.insert_table(key, tensor))
    })
}

/// Saves copies of `count` tables, each under its key, all or none. The copies show the tables as
/// they all were at one moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_update(
    store: *mut hg_store,
    keys: *const *const c_char,
    tables: *const *const hg_table,
    count: usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, by which both arrays have `count` items.
    call(|| unsafe {
        let keys = list(keys, count, "keys")?.iter().map(|&key| text(key, "a key"));
        let named = keys.zip(tensors(tables, count)?).map(|(key, table)| Ok((key?, table)));
        let named = named.collect::<Outcome<Vec<_>>>()?;
        change(store, |store| store.update(&named))
    })
}

/// Adds the rows of `rows` to the end of a stored table, atomically and without rewriting it. If
/// that has raw ids, `rows` must have its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_append(
    store: *mut hg_store,
    key: *const c_char,
    rows: *const hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (key, rows) = (text(key, "key")?, &borrow(rows, "rows")?.tensor);
        change(store, |store| store.append(key, rows))
    })
}

/// Deletes an entry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_remove(store: *mut hg_store, key: *const c_char) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let key = text(key, "key")?;
        change(store, |store| store.remove(key))
    })
}

/// Frees the handle. The tables that it gave stay open. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_store_close(store: *mut hg_store) {
    // SAFETY: the caller keeps the header's terms.
    unsafe { free(store) }
}
