//! A table's id maps, and gathering by raw id.

use std::ptr;

use hostgather::{IdMap, UnifiedTensor, binding};

use crate::arguments::{borrow, give, give_handle, read};
use crate::id_map::{Raw, hg_id_map, hg_raw_ids};
use crate::options::hg_gather_options;
use crate::status::{call, hg_status};
use crate::table::hg_table;
use crate::view::hg_view;

/// Makes another handle on the table, whose rows `map` names as it is now. Close each of the two.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_with_id_map(
    table: *const hg_table,
    map: *const hg_id_map,
    other: *mut *mut hg_table,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (tensor, map) = (&borrow(table, "table")?.tensor, &borrow(map, "map")?.0);
        give_handle(other, || Ok(binding::share(tensor).with_id_map(map.clone())?.into()))
    })
}

/// # Safety
/// As for [`hg_table_id_map`].
unsafe fn give_map(
    table: *const hg_table,
    map: *mut *mut hg_id_map,
    pick: fn(&UnifiedTensor) -> Option<&IdMap>,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        match pick(&borrow(table, "table")?.tensor) {
            Some(found) => give_handle(map, || Ok(hg_id_map(found.clone()))),
            None => give(map, || Ok(ptr::null_mut())),
        }
    })
}

/// Gives the raw ids of the table's rows, or NULL if it has none. Free it with hg_id_map_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_id_map(
    table: *const hg_table,
    map: *mut *mut hg_id_map,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    unsafe { give_map(table, map, UnifiedTensor::id_map) }
}

/// Like hg_table_id_map, for the labels of a table of category codes. A code is a row of the map.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_categories(
    table: *const hg_table,
    map: *mut *mut hg_id_map,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    unsafe { give_map(table, map, UnifiedTensor::categories) }
}

/// Like hg_table_gather, by raw id. An unknown id fails this call with HG_UNKNOWN_ID or, with
/// HG_BOUNDS_ZERO, gives a row of zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_lookup(
    table: *const hg_table,
    raw: *const hg_raw_ids,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms. The ids are done with before `out` is borrowed
    // for the gather, so the two may even be one array.
    call(|| unsafe {
        let (tensor, raw) = (&borrow(table, "table")?.tensor, Raw::read(raw)?);
        let out = hg_view::read(out, "out")?;
        let options = read(options, "options")?.convert([out.device()?, raw.ids().device()])?;
        let rows = tensor.rows_of(raw.ids(), &options)?;
        let (out, _) = out.output(rows.shape(), tensor)?;
        Ok(tensor.gather_into(&rows, out, &options)?)
    })
}
