//! Gathering, writing and caching rows.

use std::ffi::c_char;

use hostgather::{ArrayRef, Device, UnifiedTensor, WriteOptions};

use crate::arguments::{self, borrow, give, read, read_all};
use crate::options::{hg_gather_options, hg_write_options};
use crate::status::{Failure, call, hg_status};
use crate::table::{self, hg_table};
use crate::view::{self, hg_view};

/// Copies the rows that `ids` name to `out`. Each may be on the host or on any device.
///
/// Ids are integers of any width, in any shape. `out` has their shape followed by a row's, or as
/// many elements in one axis, or no shape; and the table's type, unless `options->dtype` converts.
///
/// With `out` on a device, the call returns once the work is queued. A bad id on the host fails
/// this call and leaves `out` alone. One on the device gives a row of zeros, and is reported once:
/// by `options->check`, hg_table_synchronize, hg_table_close, or else by the stream's first call
/// after the kernel has run, which then does nothing else.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_gather(
    table: *const hg_table,
    ids: *const hg_view,
    out: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed in both ways.
    call(|| unsafe {
        let tensor = &borrow(table, "table")?.tensor;
        let (ids, out) = (hg_view::read(ids, "ids")?, hg_view::read(out, "out")?);
        if !ids.array.is_null() && ids.array == out.array {
            return Err(Failure::invalid("out overlaps the ids"));
        }
        let ids = ids.input("ids")?;
        let (out, device) = out.output(&ids.shape, tensor)?;
        let options = read(options, "options")?.convert([device, ids.device])?;
        Ok(tensor.gather_into(ids.array, out, &options)?)
    })
}

/// Like hg_table_gather, from each of `count` tables to the matching one of `outs`, which are all on
/// one device. The ids are uploaded and ordered once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_tables_gather(
    tables: *const *const hg_table,
    count: usize,
    ids: *const hg_view,
    outs: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and one array is not borrowed twice.
    call(|| unsafe {
        let (tables, ids) = (table::tensors(tables, count)?, hg_view::read(ids, "ids")?);
        let (mut outputs, mut device, mut arrays) = (Vec::new(), Device::CPU, vec![ids.array]);
        let ids = ids.input("ids")?;
        for (table, out) in tables.iter().zip(read_all(outs, count, "outs")?) {
            if !out.array.is_null() && arrays.contains(&out.array) {
                return Err(Failure::invalid("an output overlaps the ids, or another output"));
            }
            let output;
            (output, device) = out.output(&ids.shape, table)?;
            outputs.push(output);
            arrays.push(out.array);
        }
        let options = read(options, "options")?.convert([device, ids.device])?;
        Ok(UnifiedTensor::gather_each_into(&tables, &ids.array, &mut outputs, &options)?)
    })
}

/// Says which ids a gather will want soon, so that a table on disk can read their rows in the
/// background. Other tables do nothing. Of the options, only `stream` and `bounds` matter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_prefetch(
    table: *const hg_table,
    ids: *const hg_view,
    options: *const hg_gather_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, ids) = (borrow(table, "table")?, view::input(ids, "ids")?);
        let options = read(options, "options")?.convert([ids.device; 2])?;
        Ok(table.tensor.prefetch_with(ids.array, &options)?)
    })
}

/// # Safety
/// As for [`hg_table_write`].
unsafe fn update(
    table: *const hg_table,
    [ids, rows]: [*const hg_view; 2],
    options: *const hg_write_options,
    apply: impl FnOnce(
        &UnifiedTensor,
        ArrayRef<'_>,
        ArrayRef<'_>,
        &WriteOptions,
    ) -> hostgather::Result<()>,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, given) = (borrow(table, "table")?, read(options, "options")?);
        let (ids, rows) = (view::input(ids, "ids")?, view::input(rows, "rows")?);
        let options = given.convert([rows.device, ids.device])?;
        Ok(apply(&table.tensor, ids.array, rows.array, &options)?)
    })
}

/// Sets the rows that `ids` name. If an id repeats, its last row is the one written, in full.
///
/// `rows` is shaped as a gather's output is, or is a single row, for every id. With `rows` on a
/// device, the call may return once the work is queued. A bad id changes no row at all, and is
/// reported as for a gather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_write(
    table: *const hg_table,
    ids: *const hg_view,
    rows: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    unsafe {
        update(table, [ids, rows], options, |table, ids, rows, how| {
            table.write_with(ids, rows, how)
        })
    }
}

/// Like hg_table_write, but adds `rows` to the table's. All of a repeated id's rows are added.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_index_add(
    table: *const hg_table,
    ids: *const hg_view,
    rows: *const hg_view,
    options: *const hg_write_options,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    unsafe {
        update(table, [ids, rows], options, |table, ids, rows, how| {
            table.index_add_with(ids, rows, how)
        })
    }
}

/// Keeps the rows with the highest scores in `device`'s memory, in at most `bytes`, in place of any
/// earlier choice. `scores` has a number for each row; with NULL, the first rows are kept.
/// `cached_rows`, unless it is NULL, gets their number, which is 0 for a device with no cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_cache(
    table: *const hg_table,
    device: *const c_char,
    bytes: usize,
    scores: *const hg_view,
    cached_rows: *mut usize,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, device) = (borrow(table, "table")?, arguments::device(device)?);
        let scores = view::optional(scores, "scores")?;
        let count = table.tensor.cache(device, bytes, scores)?;
        if cached_rows.is_null() { Ok(()) } else { give(cached_rows, || Ok(count)) }
    })
}

/// Reads the cached rows again. It is needed after a write that did not go through this library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_refresh(table: *const hg_table) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { borrow(table, "table") }?.tensor.refresh()?))
}
