//! An outside back end, seen through the library's own traits.

use std::collections::HashMap;
use std::ptr::NonNull;

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::extension::{self, Description, Queue, unused_stream};
use super::launch::{address, launch, obstacle, operations};
use crate::backend::first_user::FirstUser;
use crate::backend::interface::{
    Accelerator, Backend, DeviceAddress, DeviceOperands, DeviceRows, Mapping, Pinning, RawEvent,
    RawStream, Refusal, StreamKey,
};
use crate::backend::work::{Inputs, Work};
use crate::backend::{Device, DeviceInfo, Operation};
use crate::{Bounds, DType, Error, HostTensor, Result};

type Outside = &'static dyn extension::Backend;

pub(super) struct Adapter {
    name: &'static str,
    backend: Outside,
    first_user: FirstUser,
}

impl Adapter {
    pub(super) fn new(name: &'static str, backend: Outside) -> Self {
        Self { name, backend, first_user: FirstUser::new() }
    }
}

impl Backend for Adapter {
    fn name(&self) -> &'static str {
        self.name
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.first_user.refuse_children(self.name)?;
        self.first_user.claim();
        let info = |(Description { name, memory_bytes }, index)| {
            let (device, maps) =
                (Device::new(self.name, index), self.backend.supports(index, Operation::Gather));
            DeviceInfo { device, name, memory_bytes, maps_writable: maps, maps_read_only: maps }
        };
        Ok(self.backend.devices()?.into_iter().zip(0..).map(info).collect())
    }

    fn open(&self, index: u32) -> Result<Box<dyn Accelerator>> {
        Ok(Box::new(Opened {
            backend: self.backend,
            index,
            operations: operations(self.backend, index),
            plain_pages: Mutex::default(),
            created: Mutex::default(),
        }))
    }
}

struct Opened {
    backend: Outside,
    index: u32,
    operations: Vec<Operation>,
    /// Ordinary pages, by address, that replace pinned memory for a back end that has none.
    plain_pages: Mutex<HashMap<usize, MmapRaw>>,
    /// A key for each stream that we created. Its handle may be reused while its work still runs.
    created: Mutex<HashMap<RawStream, u64>>,
}

impl Opened {
    fn queue(&self, stream: RawStream) -> Queue {
        Queue { device: self.index, stream }
    }
}

// In each unsafe method, the caller's promises are the ones that `extension::Backend` asks for.
impl Accelerator for Opened {
    fn allocate(&self, bytes: usize) -> Result<DeviceAddress> {
        Ok(DeviceAddress { base: self.backend.allocate(self.index, bytes)?, offset: 0 })
    }

    unsafe fn free(&self, memory: DeviceAddress) {
        // SAFETY: the trait requires a live allocation that no work uses.
        unsafe { self.backend.free(self.index, memory.base) }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        if let Some(pinned) = self.backend.allocate_pinned(self.index, bytes)? {
            return Ok(pinned);
        }
        let shortage =
            |error: std::io::Error| Error::OutOfMemory { needed: bytes, reason: error.to_string() };
        let pages = MmapRaw::from(MmapOptions::new().len(bytes).map_anon().map_err(shortage)?);
        let start = NonNull::new(pages.as_mut_ptr()).expect("mmap does not return null");
        self.plain_pages.lock().insert(start.addr().get(), pages);
        Ok(start)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) {
        if self.plain_pages.lock().remove(&memory.addr().get()).is_none() {
            // SAFETY: it is not in `plain_pages`, so the back end allocated it, and the trait
            // requires that no work uses it.
            unsafe { self.backend.free_pinned(self.index, memory) }
        }
    }

    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()> {
        let DeviceRows { start, rows, row_bytes, row_stride } = to;
        let (runs, bytes) =
            if row_stride == row_bytes { (1, rows * row_bytes) } else { (rows, row_bytes) };
        (0..runs).try_for_each(|run| {
            let to = address(start.plus(run * row_stride));
            // SAFETY: each run is among the rows of `to`, which `pinned` holds.
            unsafe { self.backend.upload(self.queue(stream), pinned.add(run * bytes), to, bytes) }
        })
    }

    unsafe fn download(
        &self,
        from: DeviceAddress,
        pinned: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait requires `bytes` on both sides, and a live stream.
        unsafe { self.backend.download(self.queue(stream), address(from), pinned, bytes) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        let stream = self.backend.create_stream(self.index)?;
        self.created.lock().insert(stream, 1 << 63 | unused_stream() as u64);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        self.created.lock().remove(&stream);
        // SAFETY: the trait requires a live stream.
        unsafe { self.backend.destroy_stream(self.queue(stream)) }
    }

    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey> {
        Ok(StreamKey::Numbered(self.created.lock().get(&stream).map_or(stream as u64, |&key| key)))
    }

    unsafe fn record(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the trait requires a live stream.
        unsafe { self.backend.record(self.queue(stream)) }
    }

    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the trait requires that both handles are live.
        unsafe { self.backend.run_after(self.queue(stream), event) }
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the trait requires a live event.
        unsafe { self.backend.is_complete(self.index, event) }
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the trait requires a live event.
        unsafe { self.backend.wait(self.index, event) }
    }

    unsafe fn release_event(&self, event: RawEvent) {
        // SAFETY: the trait requires a live event that is not used again.
        unsafe { self.backend.release_event(self.index, event) }
    }

    fn synchronize(&self) -> Result<()> {
        self.backend.synchronize(self.index)
    }

    fn operations(&self) -> &[Operation] {
        &self.operations
    }

    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>, Refusal> {
        let (backend, device) = (self.backend, self.index);
        if self.operations.is_empty() {
            return Err(Refusal::permanent("its back end has no gather operation"));
        }
        let mapping = backend.map(device, table)?;
        Ok(Box::new(Mapped { backend, device, mapping, table: table.clone() }))
    }

    fn obstacle(
        &self,
        work: &Work,
        table: &HostTensor,
        ids: (DType, Bounds),
        inputs: Inputs<DType>,
    ) -> Option<&'static str> {
        obstacle(work, table, ids, inputs)
    }

    unsafe fn launch(
        &self,
        work: &Work,
        operands: &DeviceOperands<'_>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: this method asks of its caller what `launch` does.
        unsafe { launch(self.backend, self.queue(stream), work, operands) }
    }
}

struct Mapped {
    backend: Outside,
    device: u32,
    mapping: u64,
    table: HostTensor,
}

impl Mapping for Mapped {
    fn address(&self) -> Result<u64> {
        Ok(self.mapping)
    }

    fn pinning(&self) -> Pinning {
        if self.mapping == 0 { Pinning::NotNeeded } else { Pinning::Whole }
    }

    fn is_writable(&self) -> bool {
        self.table.is_writable()
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is not dropped under queued work.
        unsafe { self.backend.unmap(self.device, self.mapping) }
    }
}
