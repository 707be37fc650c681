//! What a back end provides.
//!
//! Every function may be called from any thread, and leaves that thread's driver state as it was.
//!
//! # Safety
//! Every `unsafe` function here has these conditions, beside its own:
//! - Each stream, event and address is a live one of the same device.
//! - Memory that queued work names stays valid until that work has run.

mod operands;
mod splitter;

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;

pub(crate) use self::operands::*;
pub(crate) use self::splitter::Splitter;
use super::work::{Inputs, Work};
use super::{DeviceInfo, Operation, Plan};
use crate::error::invalid;
use crate::tensor::{Bounds, DType, HostTensor, Layout};
use crate::{Error, Result};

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

/// A stream's identity: work under equal keys runs in the order in which it was queued. A handle
/// cannot serve, since a driver may reuse that of a destroyed stream whose work is still running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamKey {
    Default,
    Numbered(u64),
    OfThread(std::thread::ThreadId),
    /// Work on a capturing stream runs when, and where, its graph is replayed.
    Capture(RawStream),
    /// Not one stream, but all of a device's.
    Every,
}

impl StreamKey {
    pub(crate) fn is_capture(self) -> bool {
        matches!(self, Self::Capture(_))
    }
}

/// One open device.
pub(crate) trait Accelerator: Send + Sync {
    /// What the device does to a mapped table. The library asks it for nothing else.
    fn operations(&self) -> &[Operation];

    /// Readies the calling thread for a run of calls, so that each need not do it again. Every
    /// success is followed by one [`leave`](Self::leave) on the same thread.
    fn enter(&self) -> Result<()> {
        Ok(())
    }
    fn leave(&self) {}

    /// Device memory, aligned for any type. A shortage is [`Error::OutOfMemory`].
    fn allocate(&self, bytes: usize) -> Result<DeviceAddress>;
    /// # Safety
    /// No queued work uses the memory.
    unsafe fn free(&self, memory: DeviceAddress);

    /// Page-aligned host memory that the device can copy from and to while the host goes on.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;
    /// The address at which a kernel finds pinned memory.
    fn address_of_pinned(&self, memory: NonNull<u8>) -> Result<u64> {
        Ok(memory.addr().get() as u64)
    }
    /// # Safety
    /// No queued work uses the memory.
    unsafe fn free_pinned(&self, memory: NonNull<u8>);

    /// Queues a copy of contiguous rows to the device.
    ///
    /// # Safety
    /// `pinned` holds as many bytes as `to`, and they stay unchanged until the copy has run.
    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()>;
    /// Queues a copy to the host.
    ///
    /// # Safety
    /// Both sides hold `bytes`, and nothing else touches `pinned` until the copy has run.
    unsafe fn download(
        &self,
        from: DeviceAddress,
        pinned: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()>;
    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both sides hold `bytes`, and do not overlap.
    unsafe fn copy(
        &self,
        _from: DeviceAddress,
        _to: DeviceAddress,
        _bytes: usize,
        _stream: RawStream,
    ) -> Result<()> {
        Err(invalid!("the back end cannot copy within a device"))
    }

    /// A stream that waits for no other.
    fn create_stream(&self) -> Result<RawStream>;
    /// Work already queued still runs.
    ///
    /// # Safety
    /// The handle is not used again.
    unsafe fn destroy_stream(&self, stream: RawStream);
    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey>;

    /// A new event that completes with all the work queued on `stream` so far.
    unsafe fn record(&self, stream: RawStream) -> Result<RawEvent>;
    /// A new event that completes with all the work queued on the device so far, other libraries'
    /// included, or `None` if the driver has no such thing. It breaks any capture under way.
    fn record_every_stream(&self) -> Result<Option<RawEvent>> {
        Ok(None)
    }
    /// Makes later work on `stream` wait for `event`.
    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Whether [`run_after`](Self::run_after) takes the events of the back end's other devices.
    fn waits_across_devices(&self) -> bool {
        false
    }
    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool>;
    unsafe fn wait(&self, event: RawEvent) -> Result<()>;
    /// The event need not be complete.
    ///
    /// # Safety
    /// The handle is not used again.
    unsafe fn release_event(&self, event: RawEvent);

    /// Waits for all work on the device, other libraries' included.
    fn synchronize(&self) -> Result<()>;

    /// Lets the device use `table`, which is not empty, in place.
    ///
    /// This may wait for other users of the bytes, so the caller must hold no guard of `access`.
    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>, Refusal>;

    /// Why the device cannot do `work` on `table` with inputs of these types, although it has the
    /// operation.
    fn obstacle(
        &self,
        _work: &Work,
        _table: &HostTensor,
        _ids: (DType, Bounds),
        _inputs: Inputs<DType>,
    ) -> Option<&'static str> {
        None
    }

    /// The size of [`DeviceOperands::scratch`] for `work` on so many ids of such a table.
    fn scratch_bytes(&self, _work: &Work, _table: &Layout, _ids: usize) -> usize {
        0
    }

    /// Queues `work`, which is one of the device's [`operations`](Self::operations).
    ///
    /// # Safety
    /// - The caller holds a guard on each table. On those that are written it is a writer's, and
    ///   their mappings are writable.
    /// - The inputs, the output and the scratch have the sizes that `work` implies for these ids.
    /// - The stream already waits for all earlier work that conflicts with this.
    unsafe fn launch(
        &self,
        work: &Work,
        operands: &DeviceOperands<'_>,
        stream: RawStream,
    ) -> Result<()>;

    /// `Some` if the device can run many parts in one launch, and work on a range of a call's bags.
    fn joiner(&self) -> Option<&dyn Joiner> {
        None
    }

    /// `Some` if the device has [`Operation::Order`].
    fn grouper(&self) -> Option<&dyn Grouper> {
        None
    }

    /// `Some` if the device can take [`Route::Split`](super::Route::Split).
    fn splitter(&self) -> Option<&dyn Splitter> {
        None
    }

    /// For [`Operation::Cache`]: queues the copying of the cached rows among `ids`, or of all cached
    /// rows, from the table to the cache. Bad ids are passed over.
    ///
    /// # Safety
    /// The caller holds a guard on the table, and the cache was laid out for it.
    unsafe fn fill_cache(
        &self,
        _table: DeviceTable<'_>,
        _cache: DeviceCache,
        _ids: Option<&DeviceIds>,
        _stream: RawStream,
    ) -> Result<()> {
        Err(invalid!("the back end has no cache"))
    }
}

/// Runs several parts of one kind in a number of launches that does not depend on how many they are.
pub(crate) trait Joiner {
    /// The size of the one scratch for parts with this work, on these positions among the ids.
    fn scratch_bytes(&self, parts: &[(&Work, Range<usize>)]) -> Result<usize>;

    /// Queues the parts. `upload` queues a copy of bytes to the start of the scratch.
    ///
    /// # Safety
    /// As for [`Accelerator::launch`], for each part. No part is empty. Parts that write the same
    /// table are adjacent, and do not use max pooling.
    unsafe fn launch(
        &self,
        parts: &[DevicePart<'_>],
        upload: &dyn Fn(&[u8]) -> Result<()>,
        stream: RawStream,
    ) -> Result<()>;
}

/// Makes groupings: a batch's ids with the repeats merged, roughly in the table's order.
pub(crate) trait Grouper {
    fn grouping_bytes(&self, ids: usize) -> usize;

    /// Queues the grouping of `ids`. It serves gathers from any table of `table_rows` rows.
    ///
    /// # Safety
    /// There are 1 to [`MOST_GROUPED_IDS`] ids, and `grouping` holds
    /// [`grouping_bytes`](Self::grouping_bytes).
    unsafe fn group(
        &self,
        ids: &DeviceIds,
        table_rows: usize,
        grouping: DeviceAddress,
        plan: Plan,
        stream: RawStream,
    ) -> Result<()>;
}

/// A table's pin, and its address on one device. It must not be dropped under queued work.
pub(crate) trait Mapping: Send + Sync {
    /// The table's first byte, or the back end's handle for the table. It is valid only while the
    /// caller holds its guard, since another table over the same bytes may widen the pin.
    fn address(&self) -> Result<u64>;

    fn pinning(&self) -> Pinning;

    /// Whether the device may write the table. This too is valid only under the caller's guard.
    fn is_writable(&self) -> bool;

    /// Fixes the address for the mapping's life, because a CUDA graph has recorded it. The caller
    /// holds a guard.
    fn freeze(&self) {}
}

/// Why a device cannot use a table in place.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The cause and its remedy, for the user.
    pub reason: String,
    /// Whether a later try may succeed, as after a shortage of memory.
    pub is_temporary: bool,
}

impl Refusal {
    pub(crate) fn permanent(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_temporary: false }
    }

    pub(crate) fn temporary(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_temporary: true }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::NoDirectRoute { reason, .. } => Self::permanent(reason),
            error => Self::temporary(error.to_string()),
        }
    }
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
