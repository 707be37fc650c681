//! Gathering, writing and caching rows.

use std::ffi::{c_char, c_void};

use hostgather::{ArrayRef, Device, GatherOptions, Stream, UnifiedTensor, WriteOptions};

use crate::arguments::{self, Growing, borrow, give, read, text};
use crate::codes::{self, hg_bounds, hg_dtype, hg_route};
use crate::status::{Failure, Outcome, call, hg_status};
use crate::table::hg_table;
use crate::view::{self, hg_view};

/// How to gather.
#[repr(C)]
pub struct hg_gather_options {
    pub size: usize,
    /// A stream of the output's device or, if that is the host, of the ids'. NULL is the default one.
    pub stream: *mut c_void,
    /// Converts to this type in the same pass: among the floats, and to them from float8.
    pub dtype: hg_dtype,
    pub bounds: hg_bounds,
    /// With HG_ROUTE_DIRECT, what would be a fall-back is an error.
    pub route: hg_route,
    /// Not 0 to wait for a kernel that was given device ids, so that this call reports a bad one.
    pub check: u32,
    /// The most multiprocessors that the kernel may occupy. 0 leaves it to the library.
    pub max_sms: u64,
    /// A plan as text, such as "sms=16,loads=4", or NULL.
    pub plan: *const c_char,
}

/// How to write.
#[repr(C)]
pub struct hg_write_options {
    pub size: usize,
    /// A stream of the rows' device or, if that is the host, of the ids'. NULL is the default one.
    pub stream: *mut c_void,
    pub bounds: hg_bounds,
    /// With HG_ROUTE_DIRECT the rows' device must write them, and with HG_ROUTE_CPU the CPU does.
    pub route: hg_route,
    /// Not 0 to wait for a kernel that was given device ids, so that this call reports a bad one.
    pub check: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_gather_options {}
// SAFETY: as above.
unsafe impl Growing for hg_write_options {}

/// # Safety
/// `handle` must be null or a live stream of the first of `devices` that is not the host.
unsafe fn stream(handle: *mut c_void, devices: [Device; 2]) -> Option<Stream> {
    let device = devices.into_iter().find(|device| !device.is_cpu())?;
    // SAFETY: the caller vouches for it.
    Some(unsafe { Stream::from_raw(device, handle.expose_provenance()) })
}

impl hg_gather_options {
    /// # Safety
    /// The plan and the stream must be what the header says.
    unsafe fn convert(&self, devices: [Device; 2]) -> Outcome<GatherOptions> {
        let mut options =
            GatherOptions::new().bounds(codes::bounds(self.bounds)?).check(self.check != 0);
        if let Some(dtype) = codes::optional_dtype(self.dtype)? {
            options = options.dtype(dtype);
        }
        if let Some(route) = codes::route(self.route)? {
            options = options.route(route);
        }
        if self.max_sms != 0 {
            options = options.max_sms(self.max_sms.try_into().unwrap_or(u32::MAX));
        }
        if !self.plan.is_null() {
            // SAFETY: the caller vouches for the string.
            options = options.plan(unsafe { text(self.plan, "plan") }?.parse()?);
        }
        // SAFETY: the caller vouches for the stream.
        if let Some(stream) = unsafe { stream(self.stream, devices) } {
            options = options.stream(&stream);
        }
        Ok(options)
    }
}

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
        let (out, device) =
            out.output(ids.shape.iter().chain(&tensor.shape()[1..]).copied().collect())?;
        let options = read(options, "options")?.convert([device, ids.device])?;
        Ok(tensor.gather_into(ids.array, out, &options)?)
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
        let mut options =
            WriteOptions::new().bounds(codes::bounds(given.bounds)?).check(given.check != 0);
        if let Some(route) = codes::route(given.route)? {
            options = options.route(route);
        }
        if let Some(stream) = stream(given.stream, [rows.device, ids.device]) {
            options = options.stream(&stream);
        }
        Ok(apply(&table.tensor, ids.array, rows.array, &options)?)
    })
}

/// Sets the rows that `ids` name. Of repeated ids the last wins, whole.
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
        let scores = (!scores.is_null()).then(|| view::input(scores, "scores")).transpose()?;
        let count = table.tensor.cache(device, bytes, scores.map(|scores| scores.array))?;
        if cached_rows.is_null() { Ok(()) } else { give(cached_rows, || Ok(count)) }
    })
}

/// Reads the cached rows again. It is needed after a write that did not go through this library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_refresh(table: *const hg_table) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { borrow(table, "table") }?.tensor.refresh()?))
}
