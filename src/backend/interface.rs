//! What a back end provides.
//!
//! Every function may be called from any thread, and leaves that thread's driver state as it was.
//! In the `unsafe` ones, each handle and address must be a live one of the same device.

use std::fmt;
use std::ptr::NonNull;

use super::{DeviceInfo, Plan};
use crate::Result;
use crate::tensor::{Bounds, DType, HostTensor};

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

/// Equal for two handles only if work on them runs in the order in which it was queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamKey {
    Shared(RawStream),
    OfThread(std::thread::ThreadId),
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
    fn stream_key(&self, stream: RawStream) -> StreamKey;
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;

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
            Self::NotNeeded => "not needed",
        })
    }
}
