//! The table of functions that a loadable back end exports. `hostgather_backend.h` is generated
//! from this file, comments included.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

/// Changes only if a table of today's would stop working. New functions are appended instead.
pub const HG_BACKEND_ABI_VERSION: u32 = 1;

/// An allocation's result for a shortage. After one of `allocate`, the library frees its idle
/// memory and tries again.
pub const HG_BACKEND_OUT_OF_MEMORY: i32 = -12;

/// Ids from -N to N-1 name rows, negative ones counting from the end. Others are reported.
pub const HG_BACKEND_BOUNDS_RAISE: u32 = 0;
/// Ids from 0 to N-1 name rows. Others are not reported.
pub const HG_BACKEND_BOUNDS_ZERO: u32 = 1;
/// The row is the id modulo N, never negative.
pub const HG_BACKEND_BOUNDS_REMAINDER: u32 = 2;

/// One device, for the back end to fill in.
#[repr(C)]
pub struct hg_backend_device {
    /// The size of this struct, set by the library.
    pub size: usize,
    /// What its maker calls it. The text must stay where it is.
    pub name: *const c_char,
    /// The size of its own memory.
    pub memory_bytes: usize,
}

/// A table in host memory. It is never empty.
#[repr(C)]
pub struct hg_backend_table {
    /// The size of this struct.
    pub size: usize,
    /// The first row, at any alignment.
    pub data: *mut c_void,
    /// N, the number of rows.
    pub rows: usize,
    /// The size of one row.
    pub row_bytes: usize,
    /// Bytes from the start of one row to the start of the next.
    pub row_stride: usize,
    /// 0 if the pages may be read-only.
    pub writable: u64,
    /// The type of the elements as NumPy and PyTorch name it, such as "float32" or "bfloat16".
    pub dtype: *const c_char,
}

/// The first bad id. Store one only if its position is lower than the one that is there. This
/// struct will never change.
#[repr(C)]
pub struct hg_backend_bad_id {
    /// Its place among the ids, or UINT64_MAX while there has been none.
    pub position: u64,
    /// The id, sign-extended if its type is signed.
    pub id: u64,
    /// 1 if its type is signed, or else 0.
    pub id_is_signed: u64,
}

/// A table, some ids, and a row on the device for each. This struct and `table` last only for the
/// call; the memory that they name stays until the work has run.
#[repr(C)]
pub struct hg_backend_batch {
    /// The size of this struct.
    pub size: usize,
    /// The table.
    pub table: *const hg_backend_table,
    /// What `map` gave for it, or 0.
    pub mapping: u64,
    /// The number of ids, at least 1.
    pub count: usize,
    /// The device memory that holds the ids, contiguous.
    pub ids: u64,
    /// Where they start in it: a multiple of `id_bytes`.
    pub ids_offset: usize,
    /// 1, 2, 4 or 8.
    pub id_bytes: usize,
    /// 1 or 0.
    pub id_is_signed: u32,
    /// One of HG_BACKEND_BOUNDS_*.
    pub bounds: u32,
    /// The device memory that holds the rows.
    pub rows: u64,
    /// Where the first starts in it, at any alignment.
    pub rows_offset: usize,
    /// Bytes from the start of one of them to the start of the next. To write one row many times,
    /// it is 0.
    pub row_stride: usize,
    /// Where a bad id is reported. It is pinned memory, which this stream has to itself.
    pub bad_id: *mut hg_backend_bad_id,
}

/// A back end. Leave NULL what it lacks.
///
/// Any function may be called from several threads at once. One that returns int32_t returns 0 for
/// success, HG_BACKEND_OUT_OF_MEMORY, or a code of its own. Devices are numbered from 0. Stream 0
/// is the device's default one, and work on one stream must run in order. No function may call
/// hostgather.
#[repr(C)]
pub struct hg_backend {
    /// HG_BACKEND_ABI_VERSION.
    pub abi_version: u32,
    /// sizeof(hg_backend).
    pub size: u32,
    /// The part of its devices' names before the colon: [a-z][a-z0-9_]*.
    pub name: *const c_char,

    /// Required. The answer must not change.
    pub device_count: Option<unsafe extern "C" fn(count: *mut u32) -> i32>,
    /// Required.
    pub describe: Option<unsafe extern "C" fn(device: u32, out: *mut hg_backend_device) -> i32>,
    /// Required. Device memory, aligned for any type, as a pointer or a handle that is not 0.
    pub allocate: Option<unsafe extern "C" fn(device: u32, bytes: usize, memory: *mut u64) -> i32>,
    /// Required. No queued work uses the memory.
    pub deallocate: Option<unsafe extern "C" fn(device: u32, memory: u64)>,
    /// Required. Queues a copy from the host.
    pub upload: Option<
        unsafe extern "C" fn(
            device: u32,
            stream: usize,
            host: *const c_void,
            memory: u64,
            offset: usize,
            bytes: usize,
        ) -> i32,
    >,
    /// Required. Queues a copy to the host.
    pub download: Option<
        unsafe extern "C" fn(
            device: u32,
            stream: usize,
            host: *mut c_void,
            memory: u64,
            offset: usize,
            bytes: usize,
        ) -> i32,
    >,

    /// Words for a code that this thread was just given, or NULL. They are copied at once.
    pub error_message: Option<unsafe extern "C" fn(code: i32) -> *const c_char>,

    /// Page-aligned host memory for copies and bad ids. Without it, the library uses plain memory.
    pub allocate_pinned:
        Option<unsafe extern "C" fn(device: u32, bytes: usize, memory: *mut *mut c_void) -> i32>,
    /// Goes with `allocate_pinned`.
    pub deallocate_pinned: Option<unsafe extern "C" fn(device: u32, memory: *mut c_void)>,

    /// Waits for all work on the device. Without it, work must be done when a call returns.
    pub synchronize: Option<unsafe extern "C" fn(device: u32) -> i32>,
    /// A new stream, not 0. Without it the library makes up numbers, so a back end that looks at
    /// `stream` must have it.
    pub create_stream: Option<unsafe extern "C" fn(device: u32, stream: *mut usize) -> i32>,
    /// Goes with `create_stream`. Work already queued must still run.
    pub destroy_stream: Option<unsafe extern "C" fn(device: u32, stream: usize)>,
    /// A new event that completes with the work queued so far. It needs `synchronize`, which the
    /// library otherwise calls in its place.
    pub record: Option<unsafe extern "C" fn(device: u32, stream: usize, event: *mut usize) -> i32>,
    /// Goes with `record`. Stores 1 or 0, and never waits.
    pub is_complete: Option<unsafe extern "C" fn(device: u32, event: usize, done: *mut u32) -> i32>,
    /// Goes with `record`.
    pub wait: Option<unsafe extern "C" fn(device: u32, event: usize) -> i32>,
    /// Goes with `record`. The event need not be complete.
    pub release_event: Option<unsafe extern "C" fn(device: u32, event: usize)>,
    /// Makes later work on the stream wait for an event of `record`. Without it, the host waits.
    pub run_after: Option<unsafe extern "C" fn(device: u32, stream: usize, event: usize) -> i32>,

    /// Lets the device use a table in place. It stores 0 only if nothing had to be pinned. After a
    /// failure the table's rows are staged. Tables may overlap or repeat, and each mapping must
    /// stand until its own `unmap`.
    pub map: Option<
        unsafe extern "C" fn(device: u32, table: *const hg_backend_table, mapping: *mut u64) -> i32,
    >,
    /// Goes with `map`. No queued work uses the table.
    pub unmap: Option<unsafe extern "C" fn(device: u32, mapping: u64)>,

    /// Queues a copy of each id's row from the table to the rows on the device. An id that names
    /// no row gives zeros. Without it, the CPU gathers and the rows are uploaded.
    pub gather: Option<
        unsafe extern "C" fn(device: u32, stream: usize, batch: *const hg_backend_batch) -> i32,
    >,
    /// Queues a copy of each row on the device to its id's row of the table. Of repeated ids the
    /// last wins, whole. An id that names no row is passed over, but if it is to be reported, no row
    /// changes at all. It needs `gather`. Without it, the rows are downloaded and the CPU writes.
    pub write: Option<
        unsafe extern "C" fn(device: u32, stream: usize, batch: *const hg_backend_batch) -> i32,
    >,
    /// Like `write`, but every row is added. The elements are aligned integers, which wrap, or
    /// complex numbers, or floats of 16 bits or more.
    pub index_add: Option<
        unsafe extern "C" fn(device: u32, stream: usize, batch: *const hg_backend_batch) -> i32,
    >,
}
