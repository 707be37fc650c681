//! What a back end provides.
//!
//! Every function may be called from any thread, and leaves that thread's driver state as it was.
//! In the `unsafe` ones, each handle and address must be a live one of the same device.

use std::fmt;
use std::ptr::NonNull;

use super::{DeviceInfo, Operation, Plan};
use crate::Result;
use crate::error::invalid;
use crate::tensor::{Bounds, Conversion, DType, Float, HostTensor};

/// A family of devices with one driver.
pub(crate) trait Backend: Send + Sync {
    /// The part of its devices' names before the colon.
    fn name(&self) -> &'static str;

    /// The devices in order of their numbers, or why there are none.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;

    /// Called at most once for each device that opens, and only for those that are listed.
    fn open(&self, index: u32) -> Result<Box<dyn Accelerator>>;
}

/// A driver's handle for a stream. 0 is the device's default stream.
pub(crate) type RawStream = usize;
pub(crate) type RawEvent = usize;

/// Equal for two handles only if work on them runs in the order in which it was queued. A handle
/// will not do as it is: a driver may give a new stream that of one whose work is still running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamKey {
    Default,
    Numbered(u64),
    OfThread(std::thread::ThreadId),
    /// Work on a capturing stream runs when, and where, its graph is replayed.
    Capture(RawStream),
}

impl StreamKey {
    pub(crate) fn is_capture(self) -> bool {
        matches!(self, Self::Capture(_))
    }
}

/// A place in device memory. The offset stays apart, as `base` need not be a pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceAddress {
    pub base: u64,
    pub offset: usize,
}

impl DeviceAddress {
    pub(crate) fn plus(self, bytes: usize) -> Self {
        let offset = self.offset + bytes;
        Self { offset, ..self }
    }

    /// The address as one number, for devices whose memory has pointers.
    pub(crate) fn pointer(self) -> u64 {
        self.base + self.offset as u64
    }
}

/// Rows in device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceRows {
    pub start: DeviceAddress,
    pub rows: usize,
    pub row_bytes: usize,
    pub row_stride: usize,
}

/// One open device.
pub(crate) trait Accelerator: Send + Sync {
    /// Device memory, aligned for any type. A shortage is [`Error::OutOfMemory`](crate::Error).
    fn allocate(&self, bytes: usize) -> Result<DeviceAddress>;
    /// No queued work may use the memory.
    unsafe fn free(&self, memory: DeviceAddress);

    /// Page-aligned host memory that the device can copy from and to while the host goes on.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;
    /// No queued work may use the memory.
    unsafe fn free_pinned(&self, memory: NonNull<u8>);

    /// Queues a copy of contiguous rows, which must stay unchanged until it has run.
    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()>;
    /// Queues a copy to pinned memory, which nothing else may touch until it has run.
    unsafe fn download(
        &self,
        from: DeviceAddress,
        pinned: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()>;

    /// A stream that waits for no other.
    fn create_stream(&self) -> Result<RawStream>;
    /// Work already queued still runs.
    unsafe fn destroy_stream(&self, stream: RawStream);
    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey>;

    /// A new event that completes with all the work queued on `stream` so far.
    unsafe fn record(&self, stream: RawStream) -> Result<RawEvent>;
    /// Makes later work on `stream` wait for `event`.
    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool>;
    unsafe fn wait(&self, event: RawEvent) -> Result<()>;
    /// The event need not be complete.
    unsafe fn release_event(&self, event: RawEvent);

    /// Waits for all work on the device, other libraries' included.
    fn synchronize(&self) -> Result<()>;

    /// Whether mappings can do `operation`. The library asks them for no other.
    fn supports(&self, operation: Operation) -> bool {
        operation == Operation::Gather
    }

    /// Whether [`run_after`](Self::run_after) takes the events of the back end's other devices.
    fn waits_across_devices(&self) -> bool {
        false
    }

    /// Lets the device read `table`, which is not empty, in place. An error says why it cannot.
    ///
    /// This may wait for other users of the bytes, so the caller must hold no guard of `access`.
    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>>;
}

/// A table that a device reads in place. It must not be dropped under queued work.
pub(crate) trait Mapping: Send + Sync {
    fn pinning(&self) -> Pinning;

    /// Fixes the table's device address for the mapping's life, because a graph has recorded it.
    /// The caller holds a read guard.
    fn freeze(&self);

    /// Queues a gather of at least one row. The caller holds a read guard.
    unsafe fn gather(&self, gather: &DeviceGather, stream: RawStream) -> Result<()>;

    /// Whether ordering this many ids is likely to save more than it costs.
    fn gains_from_order(&self, _ids: usize) -> bool {
        false
    }

    /// The size of a grouping of this many ids.
    fn grouping_bytes(&self, _ids: usize) -> usize {
        0
    }

    /// Queues the merging and ordering of 1 to [`MOST_GROUPED_IDS`] ids. The grouping serves gathers
    /// of those ids from any table that has as many rows as this one.
    unsafe fn group(
        &self,
        _ids: &DeviceIds,
        _grouping: DeviceAddress,
        _plan: Plan,
        _stream: RawStream,
    ) -> Result<()> {
        Err(lacks(Operation::Order))
    }

    /// Queues the copying of the cached rows among `ids`, or of all cached rows, from the table to the
    /// cache. Bad ids are passed over. The caller holds a guard.
    unsafe fn fill_cache(
        &self,
        _cache: DeviceCache,
        _ids: Option<&DeviceIds>,
        _stream: RawStream,
    ) -> Result<()> {
        Err(lacks(Operation::Cache))
    }

    /// Whether the device may write the table. It holds for as long as the caller's guard.
    fn is_writable(&self) -> bool {
        false
    }

    /// The size of [`DeviceWrite::scratch`].
    fn write_scratch_bytes(&self, _ids: usize, _update: Update) -> usize {
        0
    }

    /// Queues a write of 1 to [`MOST_GROUPED_IDS`] rows. The caller holds a write guard.
    unsafe fn write(&self, _write: &DeviceWrite, _stream: RawStream) -> Result<()> {
        Err(lacks(Operation::Write))
    }
}

fn lacks(operation: Operation) -> crate::Error {
    invalid!("the back end has no {operation} operation")
}

/// A grouping counts positions in 32 bits, with room for a table of twice as many slots.
pub(crate) const MOST_GROUPED_IDS: usize = 1 << 30;

/// Contiguous ids in device memory, aligned to their size.
#[derive(Clone, Copy)]
pub(crate) struct DeviceIds {
    pub address: DeviceAddress,
    pub count: usize,
    pub dtype: DType,
    pub bounds: Bounds,
}

/// Some of a table's rows in device memory.
#[derive(Clone, Copy)]
pub(crate) struct DeviceCache {
    /// For each 32 rows, two `u32`: a bit for each that is cached, and the number cached before them.
    pub index: DeviceAddress,
    /// In the table's order, with nothing between them. Whole aligned 16-byte words may be read.
    pub rows: DeviceAddress,
}

/// What a write does to a row.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Update {
    Replace,
    Add(Number),
}

/// Elements that can be added. Integers wrap, so their sign does not matter.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Float(Float),
    Integer { bytes: usize },
}

impl Number {
    /// Complex numbers are pairs of these.
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Complex64 => Some(Self::Float(Float::F32)),
            DType::Complex128 => Some(Self::Float(Float::F64)),
            dtype if dtype.is_integer() => Some(Self::Integer { bytes: dtype.size() }),
            dtype => Float::of(dtype).map(Self::Float),
        }
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::Float(float) => float.size(),
            Self::Integer { bytes } => bytes,
        }
    }
}

pub(crate) struct DeviceWrite {
    pub ids: DeviceIds,
    /// A row for each id. To be added, they and the table are aligned to their elements.
    pub values: DeviceRows,
    pub update: Update,
    pub scratch: DeviceAddress,
    /// As for a gather. Under [`Bounds::Raise`], a bad id also means that no row changes.
    pub fault: NonNull<FaultRecord>,
    pub plan: Plan,
}

pub(crate) struct DeviceGather {
    /// As many as `out` has rows, aligned to their size.
    pub ids: DeviceAddress,
    pub id_dtype: DType,
    pub bounds: Bounds,
    pub out: DeviceRows,
    /// In pinned memory. Under [`Bounds::Raise`], the lowest bad position goes here.
    pub fault: NonNull<FaultRecord>,
    pub plan: Plan,
    /// With one, `out` is aligned to its elements.
    pub conversion: Option<Conversion>,
    pub cache: Option<DeviceCache>,
    /// From [`Mapping::group`], for these ids.
    pub grouping: Option<DeviceAddress>,
    /// Three `u64` to add to: the ids, the cache's hits, and the repeats that were merged. Given
    /// only to a back end that orders or caches.
    pub counters: Option<DeviceAddress>,
}

impl DeviceGather {
    pub(crate) fn device_ids(&self) -> DeviceIds {
        DeviceIds {
            address: self.ids,
            count: self.out.rows,
            dtype: self.id_dtype,
            bounds: self.bounds,
        }
    }
}

/// What a kernel leaves behind when it meets a bad id.
#[repr(C, align(32))]
pub(crate) struct FaultRecord {
    /// `u64::MAX` while there has been none.
    pub position: u64,
    /// Sign-extended if `id_is_signed`.
    pub id: u64,
    pub id_is_signed: u64,
}

/// How a device came to read a table in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// The library pinned the table's storage in one piece.
    Whole,
    /// The driver would take the storage only in this many pieces.
    Chunks(usize),
    /// Something else had pinned it, and must keep it so.
    Foreign,
    /// The device reads memory that is not pinned, through the host's page tables.
    NotNeeded,
}

impl fmt::Display for Pinning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Whole => "whole",
            Self::Chunks(_) => "chunks",
            Self::Foreign => "foreign",
            Self::NotNeeded => "not_needed",
        })
    }
}
