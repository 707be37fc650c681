//! Asking about a table, waiting for it, and closing it.

use std::ffi::{c_char, c_void};
use std::ptr;

use hostgather::{Route, UnifiedTensor};

use crate::arguments::{self, Growing, Strings, borrow, fill, list, take_handle};
use crate::codes::{self, HG_ROUTE_AUTO, hg_dtype, hg_operations, hg_route};
use crate::status::{Outcome, call, hg_status};

/// A table in host memory, whose rows can be gathered from the host and from any device.
///
/// Any number of threads may make any calls on it at once, except hg_table_close. A gather sees
/// each write whole or not at all. A forked child can use it on the CPU.
pub struct hg_table {
    pub(crate) tensor: UnifiedTensor,
    pub(crate) strings: Strings,
}

impl From<UnifiedTensor> for hg_table {
    fn from(tensor: UnifiedTensor) -> Self {
        Self { tensor, strings: Strings::default() }
    }
}

/// # Safety
/// `tables` must be null or hold `count` handles, each null or live.
pub(crate) unsafe fn tensors<'a>(
    tables: *const *const hg_table,
    count: usize,
) -> Outcome<Vec<&'a UnifiedTensor>> {
    // SAFETY: this function asks what `list` and `borrow` do.
    unsafe {
        let tensor = |&table: &*const hg_table| Ok(&borrow(table, "a table")?.tensor);
        list(tables, count, "tables")?.iter().map(tensor).collect()
    }
}

/// A table's description. The pointers are valid until it is closed.
#[repr(C)]
pub struct hg_table_info {
    pub size: usize,
    pub dtype: hg_dtype,
    pub ndim: u32,
    /// The number of rows, followed by the shape of one.
    pub shape: *const i64,
    /// The size of one row, as a gather without conversion gives it.
    pub row_bytes: usize,
    /// The first row, or NULL if the table is quantised or on disk. Call hg_table_synchronize
    /// before touching the rows, and hg_table_refresh after changing them.
    pub data: *mut c_void,
    /// Bytes from the start of one row there to the start of the next.
    pub row_stride: usize,
    /// Whether the table takes writes.
    pub writable: u64,
}

/// How one device uses a table.
#[repr(C)]
pub struct hg_mapping_info {
    pub size: usize,
    /// The route of a gather, or HG_ROUTE_AUTO if the table has not been mapped for the device yet.
    pub route: hg_route,
    /// What the device was asked for and could not do, although it reads the table in place.
    pub declined: hg_operations,
    /// Why the route is HG_ROUTE_STAGED, or NULL. It is valid until the table is closed.
    pub fallback_reason: *const c_char,
    /// The rows in the device's cache.
    pub cached_rows: usize,
    /// The cache's size, with its index.
    pub cache_bytes: usize,
}

/// What a table's gathers have brought to devices. Those on the CPU are not counted.
#[repr(C)]
pub struct hg_stats {
    pub size: usize,
    /// Ids gathered.
    pub rows: u64,
    /// Of those, repeats that an ordered gather copied on the device.
    pub merged_rows: u64,
    /// Of the others, those that a cache served.
    pub cache_hits: u64,
    /// The size of the remaining rows, in the form in which they crossed the link.
    pub link_bytes: u64,
    /// Of the rows, those that the CPU read, on the split and staged routes.
    pub cpu_rows: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_table_info {}
// SAFETY: as above.
unsafe impl Growing for hg_mapping_info {}
// SAFETY: as above.
unsafe impl Growing for hg_stats {}

/// Describes a table. This calls no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_get_info(
    table: *const hg_table,
    info: *mut hg_table_info,
) -> hg_status {
    let describe = |tensor: &UnifiedTensor| hg_table_info {
        size: 0,
        dtype: codes::of_dtype(tensor.dtype()),
        ndim: tensor.shape().len() as u32,
        // No length exceeds `isize::MAX`, so the bits are the same.
        shape: tensor.shape().as_ptr().cast(),
        row_bytes: tensor.layout().row_bytes(),
        data: tensor.host().map_or(ptr::null_mut(), |host| host.as_ptr().cast()),
        row_stride: tensor.layout().row_stride(),
        writable: tensor.is_writable().into(),
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, || Ok(describe(&borrow(table, "table")?.tensor))) })
}

/// Says how `device` uses the table. This calls no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_get_mapping(
    table: *const hg_table,
    device: *const c_char,
    info: *mut hg_mapping_info,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let (table, device) = (borrow(table, "table")?, arguments::device(device)?);
        let mappings = table.tensor.info().mappings;
        let found = mappings.iter().find(|mapping| mapping.device == device);
        let route = found.map(|found| found.route).or(device.is_cpu().then_some(Route::Cpu));
        let reason = found.and_then(|found| found.fallback_reason.as_deref());
        fill(info, || {
            Ok(hg_mapping_info {
                size: 0,
                route: route.map_or(HG_ROUTE_AUTO, codes::of_route),
                declined: found.map_or(0, |found| codes::of_operations(&found.declined)),
                fallback_reason: reason.map_or(ptr::null(), |reason| table.strings.keep(reason)),
                cached_rows: found.map_or(0, |found| found.cached_rows),
                cache_bytes: found.map_or(0, |found| found.cache_bytes),
            })
        })
    })
}

/// Waits for the table's gathers, and counts them. If `reset` is not 0, counting starts again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_stats(
    table: *const hg_table,
    reset: u32,
    stats: *mut hg_stats,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        let tensor = &borrow(table, "table")?.tensor;
        fill(stats, || {
            let counts = if reset == 0 { tensor.stats() } else { tensor.reset_stats() }?;
            let hostgather::Stats { rows, merged_rows, cache_hits, link_bytes, cpu_rows, .. } =
                counts;
            Ok(hg_stats { size: 0, rows, merged_rows, cache_hits, link_bytes, cpu_rows })
        })
    })
}

/// Waits until no device is using the table, and reports a bad id that one of them met.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_synchronize(table: *const hg_table) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { borrow(table, "table") }?.tensor.synchronize()?))
}

/// Synchronises, and then waits until the writes to a writable file are on disk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_flush(table: *const hg_table) -> hg_status {
    call(|| {
        // SAFETY: the caller keeps the header's terms.
        Ok(unsafe { borrow(table, "table") }?.tensor.flush()?)
    })
}

/// Waits for queued work and frees the table, even if it returns an error for a bad id that has not
/// been reported yet. No other call on the table may be running, and no graph that captured it may
/// be replayed again. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_table_close(table: *mut hg_table) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| Ok(unsafe { take_handle(table) }.map_or(Ok(()), |table| table.tensor.close())?))
}
