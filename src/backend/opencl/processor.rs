//! One open device: its memory, queues and events.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use cl3::command_queue;
use cl3::ext::*;
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::api::{Buffer, Handle, Named, discard, number};
use super::facts::Facts;
use super::kernels::Kernels;
use super::mapping::{MappedTable, Tables};
use super::queues::{self, CommandQueues};
use crate::backend::interface::{
    Accelerator, DeviceAddress, DeviceOperands, DeviceRows, Mapping, RawEvent, RawStream, Refusal,
    StreamKey,
};
use crate::backend::work::Work;
use crate::backend::{Device, Operation};
use crate::error::invalid;
use crate::memory::page_size;
use crate::tensor::HostTensor;
use crate::{Error, Result};

pub(super) struct Processor(Arc<Shared>);

/// The state that an open device shares with its mapped tables.
pub(super) struct Shared {
    pub device: Device,
    pub facts: Facts,
    pub context: Handle,
    pub queues: CommandQueues,
    pub tables: Tables,
    /// Whether read-only tables, and writable ones, stay in place, or why not. Each is tested once.
    pub trials: [OnceLock<Result<(), String>>; 2],
    /// Compiled when the first table is mapped, so that staging works even where they do not
    /// compile.
    kernels: Mutex<Option<Kernels>>,
    pinned: Mutex<BTreeMap<usize, Pinned>>,
}

struct Pinned {
    /// Declared first, so that it is dropped before its pages. `None` if the runtime would copy
    /// them.
    buffer: Option<Buffer>,
    pages: MmapRaw,
}

impl Processor {
    pub(super) fn open(device: Device, facts: Facts, context: Option<Handle>) -> Result<Self> {
        let create = || {
            let made =
                cl3::context::create_context(&[facts.id.0], ptr::null(), None, ptr::null_mut());
            made.of("clCreateContext").map(Handle)
        };
        let context = context.map_or_else(create, Ok)?;
        Ok(Self(Arc::new(Shared {
            device,
            queues: CommandQueues::new(context, facts.id)?,
            facts,
            context,
            tables: Tables::default(),
            trials: Default::default(),
            kernels: Mutex::default(),
            pinned: Mutex::default(),
        })))
    }
}

impl Shared {
    pub(super) fn kernels(&self) -> Result<MappedMutexGuard<'_, Kernels>> {
        let mut kernels = self.kernels.lock();
        if kernels.is_none() {
            *kernels = Some(Kernels::build(self.context, &self.facts)?);
        }
        Ok(MutexGuard::map(kernels, |kernels| kernels.as_mut().expect("just built")))
    }

    /// The buffer through which kernels reach some pinned memory, and the offset in it.
    pub(super) fn buffer_over(&self, pinned: usize) -> (Handle, usize) {
        let all = self.pinned.lock();
        let (start, memory) = all.range(..=pinned).next_back().expect("pinned by this device");
        (memory.buffer.as_ref().expect("a device that maps tables has them").0, pinned - start)
    }

    /// The buffer of `address`, after checking that it belongs to this context and has `bytes`
    /// bytes from that offset. A kernel would notice neither mistake in a caller's buffer.
    pub(super) fn buffer_with(&self, address: DeviceAddress, bytes: usize) -> Result<Handle> {
        let buffer = Handle::from_number(address.base as usize);
        let ask = |query| {
            let answer = cl3::memory::get_mem_object_data(buffer.0, query);
            answer.of("clGetMemObjectInfo").map(|answer| number(answer) as usize)
        };
        if ask(CL_MEM_CONTEXT)? != self.context.number() {
            return Err(invalid!("the OpenCL buffer is not of the context of {}", self.device));
        }
        match (ask(CL_MEM_SIZE)?, address.offset + bytes) {
            (size, end) if size < end => {
                Err(invalid!("the OpenCL buffer has {size} bytes, but {end} are needed"))
            }
            _ => Ok(buffer),
        }
    }

    pub(super) fn buffer_of(&self, rows: DeviceRows) -> Result<Handle> {
        self.buffer_with(rows.start, rows.rows.saturating_sub(1) * rows.row_stride + rows.row_bytes)
    }
}

impl Accelerator for Processor {
    fn allocate(&self, bytes: usize) -> Result<DeviceAddress> {
        let Shared { device, facts, context, .. } = &*self.0;
        let shortage = |reason| Error::OutOfMemory { needed: bytes, reason };
        if bytes > facts.largest_buffer {
            return Err(shortage(format!("a buffer on {device} holds {}", facts.largest_buffer)));
        }
        // SAFETY: the context is retained, and there is no host memory.
        let buffer = unsafe {
            cl3::memory::create_buffer(context.0, CL_MEM_READ_WRITE, bytes, ptr::null_mut())
        };
        match buffer {
            Err(CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES | CL_OUT_OF_HOST_MEMORY) => {
                Err(shortage(format!("{device} is out of memory")))
            }
            buffer => {
                let base = Handle(buffer.of("clCreateBuffer")?).number() as u64;
                Ok(DeviceAddress { base, offset: 0 })
            }
        }
    }

    unsafe fn free(&self, memory: DeviceAddress) {
        drop(Buffer(Handle::from_number(memory.base as usize)));
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let len = bytes.max(1).next_multiple_of(page_size());
        let pages = MmapOptions::new().len(len).map_anon().map(MmapRaw::from);
        let pages =
            pages.map_err(|error| Error::OutOfMemory { needed: len, reason: error.to_string() })?;
        let start = pages.as_mut_ptr();
        let wrap = |flags| {
            // SAFETY: the pages are that long, and `Pinned` drops them after the buffer.
            unsafe { Buffer::new(self.0.context, flags | CL_MEM_READ_WRITE, start, len) }
        };
        let buffer = self.0.facts.in_place.ok().map(wrap).transpose()?;
        self.0.pinned.lock().insert(start.addr(), Pinned { buffer, pages });
        Ok(NonNull::new(start).expect("mmap does not return null"))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) {
        let freed = self.0.pinned.lock().remove(&memory.addr().get());
        debug_assert!(freed.is_some_and(|freed| freed.pages.as_mut_ptr() == memory.as_ptr()));
    }

    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()> {
        let DeviceRows { start, rows, row_bytes, row_stride } = to;
        let (buffer, from, none) = (self.0.buffer_of(to)?.0, pinned.cast(), ptr::null());
        // SAFETY: each arm copies just the rows of `to`, which `pinned` holds, on a live queue.
        unsafe {
            let queue = self.0.queues.get(stream)?.handle.0;
            if rows == 1 || row_stride == row_bytes {
                let (offset, bytes) = (start.offset, rows * row_bytes);
                command_queue::enqueue_write_buffer(
                    queue, buffer, CL_FALSE, offset, bytes, from, 0, none,
                )
                .of("clEnqueueWriteBuffer")
            } else {
                let shapes = [[start.offset, 0, 0], [0; 3], [row_bytes, rows, 1]];
                let [origin, host_origin, region] = shapes.each_ref().map(|shape| shape.as_ptr());
                command_queue::enqueue_write_buffer_rect(
                    queue,
                    buffer,
                    CL_FALSE,
                    origin,
                    host_origin,
                    region,
                    row_stride,
                    0,
                    row_bytes,
                    0,
                    from,
                    0,
                    none,
                )
                .of("clEnqueueWriteBufferRect")
            }
        }
        .map(discard)
    }

    unsafe fn download(
        &self,
        from: DeviceAddress,
        pinned: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let (buffer, to, none) = (self.0.buffer_with(from, bytes)?.0, pinned.cast(), ptr::null());
        // SAFETY: the trait requires `bytes` on both sides, and a live queue.
        let queued = unsafe {
            let (queue, offset) = (self.0.queues.get(stream)?.handle.0, from.offset);
            command_queue::enqueue_read_buffer(queue, buffer, CL_FALSE, offset, bytes, to, 0, none)
        };
        queued.of("clEnqueueReadBuffer").map(discard)
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.0.queues.create().map(Handle::number)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        self.0.queues.destroy(stream);
    }

    /// Every call asks for the key first, so a queue of the wrong device is refused here.
    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey> {
        // SAFETY: the trait requires a live queue.
        unsafe { self.0.queues.get(stream) }.map(|queue| StreamKey::Numbered(queue.number))
    }

    unsafe fn record(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the trait requires a live queue.
        unsafe { self.0.queues.get(stream) }?.mark().map(Handle::number)
    }

    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let event = Handle::from_number(event).0;
        // SAFETY: the trait requires that both handles are live.
        let queued = unsafe {
            let queue = self.0.queues.get(stream)?.handle.0;
            command_queue::enqueue_barrier_with_wait_list(queue, 1, &event)
        };
        queued.of("clEnqueueBarrierWithWaitList").map(discard)
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        queues::is_complete(Handle::from_number(event))
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        cl3::event::wait_for_events(&[Handle::from_number(event).0]).of("clWaitForEvents")
    }

    unsafe fn release_event(&self, event: RawEvent) {
        discard(Handle::from_number(event).0);
    }

    fn synchronize(&self) -> Result<()> {
        self.0.queues.finish_all()
    }

    fn operations(&self) -> &[Operation] {
        &[Operation::Gather]
    }

    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>, Refusal> {
        Ok(Box::new(MappedTable::new(&self.0, table)?))
    }

    unsafe fn launch(
        &self,
        work: &Work,
        operands: &DeviceOperands<'_>,
        stream: RawStream,
    ) -> Result<()> {
        assert_eq!(work.operation(), Operation::Gather);
        // SAFETY: `launch` is given a live queue, and operands that outlive the work.
        unsafe { self.0.gather(operands, stream) }
    }
}
