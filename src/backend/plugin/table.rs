//! The table of functions that a loadable back end exports. `hostgather_backend.h` is generated
//! from this file, comments included.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

/// A back end must have the library's version. Appending a function to the table does not change it.
pub const HG_BACKEND_ABI_VERSION: u32 = 2;

/// What an allocation returns when memory is short. If `allocate` does, the library frees its idle
/// memory and tries again.
pub const HG_BACKEND_OUT_OF_MEMORY: i32 = -12;

/// Ids from -N to N-1 name rows, negative ones counting from the end. Others are reported.
pub const HG_BACKEND_BOUNDS_RAISE: u32 = 0;
/// Ids from 0 to N-1 name rows. Others are not reported.
pub const HG_BACKEND_BOUNDS_ZERO: u32 = 1;
/// The row is the id modulo N, never negative.
pub const HG_BACKEND_BOUNDS_REMAINDER: u32 = 2;

/// A bag's row is the sum of its members' rows, each times its weight if there are weights.
pub const HG_BACKEND_POOL_SUM: u32 = 0;
/// A bag's row is the sum of its members' rows, divided by their number.
pub const HG_BACKEND_POOL_MEAN: u32 = 1;
/// A bag's row has its members' largest value in each column, or NaN if one of them has NaN there.
pub const HG_BACKEND_POOL_MAX: u32 = 2;

/// w -= lr g
pub const HG_BACKEND_SGD: u32 = 0;
/// state[0] += g g, then w -= lr g / (sqrt(state[0]) + eps)
pub const HG_BACKEND_ADAGRAD: u32 = 1;
/// Adagrad with one float of state for each row, to which the mean of g g is added.
pub const HG_BACKEND_ROWWISE_ADAGRAD: u32 = 2;
/// state[0] += rates[0] (g - state[0]) and state[1] += rates[1] (g g - state[1]), then
/// w -= lr state[0] / (sqrt(state[1]) + eps)
pub const HG_BACKEND_ADAM: u32 = 3;

/// Added to the index of a bad offset, to report it as the position of a bad id.
pub const HG_BACKEND_BAD_OFFSET: u64 = 0x4000000000000000;

/// One device, for the back end to fill in.
#[repr(C)]
pub struct hg_backend_device {
    /// The size of this struct, set by the library.
    pub size: usize,
    /// The vendor's name for it. The string must stay valid after the call.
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

/// How a batch's ids are divided into bags. The batch then has a row on the device for each bag.
///
/// A bag's members are its ids, except those that name `padding_row`. An id that names no row
/// counts as a row of zeros. An offset is bad if it is the first and is not 0, is less than the one
/// before, is more than the number of ids, or ends the last bag and is less than that number. It is
/// reported under any bounds, and empties its bags.
#[repr(C)]
pub struct hg_backend_bags {
    /// The size of this struct.
    pub size: usize,
    /// The number of bags.
    pub count: usize,
    /// The device memory that says where each bag starts among the ids, or 0.
    pub offsets: u64,
    /// Where the offsets start in it: a multiple of `offset_bytes`.
    pub offsets_offset: usize,
    /// The number of offsets: `count`, in which case the last bag ends with the ids, or `count` +
    /// 1.
    pub offset_count: usize,
    /// 1, 2, 4 or 8.
    pub offset_bytes: usize,
    /// 1 or 0.
    pub offset_is_signed: u32,
    /// One of HG_BACKEND_POOL_*.
    pub mode: u32,
    /// Without offsets, the number of ids in each bag.
    pub even_length: usize,
    /// The device memory that holds a float for each id, or 0.
    pub weights: u64,
    /// Where the weights start in it.
    pub weights_offset: usize,
    /// A row that bags leave out, or UINT64_MAX.
    pub padding_row: u64,
}

/// What a step does to a row w, where g is the sum of its gradients plus weight_decay times w.
#[repr(C)]
pub struct hg_backend_rule {
    /// The size of this struct.
    pub size: usize,
    /// HG_BACKEND_SGD, or one of the three after it.
    pub algorithm: u32,
    /// How many tables of state it has.
    pub state_count: u32,
    /// The learning rate. For Adam it includes the correction for the state's bias.
    pub lr: f64,
    /// Keeps a divisor from being zero.
    pub eps: f64,
    /// The multiple of w that is added to g.
    pub weight_decay: f64,
    /// For Adam, 1 - beta for each of its betas.
    pub rates: [f64; 2],
    /// Writable tables of floats, with a row for each of the table's.
    pub state: [*const hg_backend_table; 2],
    /// What `map` gave for them, or 0.
    pub state_mappings: [u64; 2],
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

    /// A message for an error code that this thread was just given, or NULL. It is copied at once.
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
    /// Queues a copy of each row on the device to its id's row of the table. If an id repeats, its
    /// last row is the one written, in full. An id that names no row is passed over, but if it is
    /// to be reported, no row changes at all. It needs `gather`. Without it, the rows are
    /// downloaded and the CPU writes.
    pub write: Option<
        unsafe extern "C" fn(device: u32, stream: usize, batch: *const hg_backend_batch) -> i32,
    >,
    /// Like `write`, but every row is added. The elements are aligned integers, which wrap, or
    /// complex numbers, or floats of 16 bits or more.
    pub index_add: Option<
        unsafe extern "C" fn(device: u32, stream: usize, batch: *const hg_backend_batch) -> i32,
    >,

    /// Queues the pooling of each bag's rows, in the order of its ids, into its row on the device.
    /// An empty bag gives zeros. The table and the rows hold aligned floats; other types never come
    /// here. It needs `gather`. Without it, the CPU pools and the rows are uploaded.
    pub pool: Option<
        unsafe extern "C" fn(
            device: u32,
            stream: usize,
            batch: *const hg_backend_batch,
            bags: *const hg_backend_bags,
        ) -> i32,
    >,
    /// Queues an optimiser's step, given the gradient of `pool` as the rows on the device. The rule
    /// is applied once to each row that is a member of a bag. For HG_BACKEND_POOL_MAX, a column's
    /// gradient goes to the first member that was largest there. If anything is reported, no row and
    /// no state changes. The types are as for `pool`, and it needs `gather`. Without it, the
    /// gradients are downloaded and the CPU takes the step.
    pub step: Option<
        unsafe extern "C" fn(
            device: u32,
            stream: usize,
            batch: *const hg_backend_batch,
            bags: *const hg_backend_bags,
            rule: *const hg_backend_rule,
        ) -> i32,
    >,
}
