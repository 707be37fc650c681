//! Plans for bringing rows to a device, and finding the fastest.

use std::ffi::c_char;

use crate::arguments::{self, borrow, give, read, text};
use crate::options::hg_gather_options;
use crate::status::{call, hg_status};
use crate::table::hg_table;
use crate::view::{self, hg_view};

/// Gives the plan of the table's gathers to `device`, as text that is valid until the table is
/// closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_plan(
    table: *const hg_table,
    device: *const c_char,
    plan: *mut *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, device) = (borrow(table, "table")?, arguments::device(device)?);
        give(plan, || Ok(table.strings.keep(&table.tensor.plan(device).to_string())))
    })
}

/// Uses a plan that hg_table_tune found earlier, or "auto". Every plan gives the same rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_set_plan(
    table: *const hg_table,
    device: *const c_char,
    plan: *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, device) = (borrow(table, "table")?, arguments::device(device)?);
        Ok(table.tensor.set_plan(device, text(plan, "plan")?.parse()?)?)
    })
}

/// Times plans for gathering `ids`, a typical batch, to `device`, and keeps the fastest, which
/// hg_table_plan then gives. That may take the whole GPU; `options->max_sms` leaves room for training.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_tune(
    table: *const hg_table,
    ids: *const hg_view,
    device: *const c_char,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, device) = (borrow(table, "table")?, arguments::device(device)?);
        let ids = view::input(ids, "ids")?;
        let options = read(options, "options")?.convert([device, ids.device])?.device(device);
        Ok(table.tensor.tune(ids.array, &options).map(drop)?)
    })
}
