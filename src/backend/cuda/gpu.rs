//! One open GPU: its memory, streams and events.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUDA_MEMCPY2D, CUevent_flags, CUmemorytype, CUstream_flags};
use parking_lot::Mutex;

use super::context::PrimaryContext;
use super::driver::{Driver, Failure, Outcome, code};
use super::facts::Facts;
use super::mapping::MappedTable;
use super::module::Kernels;
use crate::backend::Operation;
use crate::backend::interface::{
    Accelerator, DeviceAddress, DeviceRows, Mapping, RawEvent, RawStream, StreamKey,
};
use crate::tensor::HostTensor;
use crate::{Error, Result};

const LEGACY_STREAM: RawStream = 1;
const PER_THREAD_STREAM: RawStream = 2;
const MOST_SPARE_EVENTS: usize = 1024;

pub(super) struct Gpu {
    facts: Facts,
    context: PrimaryContext,
    /// Loaded with the first table, so that a GPU that they do not suit can still be staged to.
    kernels: Mutex<Option<Arc<Kernels>>>,
    spare_events: Mutex<Vec<RawEvent>>,
}

impl Gpu {
    pub(super) fn open(driver: &'static Driver, index: u32) -> Outcome<Self> {
        let facts = Facts::of(driver, index)?;
        let context = PrimaryContext::retain(driver, &facts)?;
        Ok(Self { facts, context, kernels: Mutex::default(), spare_events: Mutex::default() })
    }

    fn kernels(&self) -> Result<Arc<Kernels>> {
        match &mut *self.kernels.lock() {
            Some(kernels) => Ok(Arc::clone(kernels)),
            none => Ok(Arc::clone(none.insert(Arc::new(Kernels::load(self.context)?)))),
        }
    }

    fn shortage(&self, failure: Failure, needed: usize, of: &str) -> Error {
        match failure.code {
            code::OUT_OF_MEMORY => Error::OutOfMemory {
                needed,
                reason: format!("{} is out of {of}", self.facts.device),
            },
            _ => failure.into(),
        }
    }
}

/// The driver's handle that `raw` stands for.
pub(super) fn handle<T>(raw: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(raw)
}

impl Accelerator for Gpu {
    fn allocate(&self, bytes: usize) -> Result<DeviceAddress> {
        let mut base = 0;
        // SAFETY: the out-pointer is valid.
        let outcome = self.context.enter(|cuda| unsafe { cuda.cuMemAlloc_v2(&mut base, bytes) });
        outcome.map_err(|failure| self.shortage(failure, bytes, "memory"))?;
        Ok(DeviceAddress { base, offset: 0 })
    }

    unsafe fn free(&self, memory: DeviceAddress) {
        // SAFETY: the caller vouches that it is a live allocation which no work uses.
        self.context.release(|cuda| unsafe { cuda.cuMemFree_v2(memory.base) });
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let (mut memory, flags) =
            (ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the out-pointer is valid.
        let outcome =
            self.context.enter(|cuda| unsafe { cuda.cuMemHostAlloc(&mut memory, bytes, flags) });
        outcome.map_err(|failure| self.shortage(failure, bytes, "pinned host memory"))?;
        Ok(NonNull::new(memory.cast()).expect("the driver reported success"))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) {
        // SAFETY: the caller vouches that it is a live allocation which no work uses.
        self.context.release(|cuda| unsafe { cuda.cuMemFreeHost(memory.as_ptr().cast()) });
    }

    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()> {
        let DeviceRows { start, rows, row_bytes, row_stride } = to;
        let stream = handle(stream);
        // SAFETY: each arm copies the rows that the caller vouches for, on the caller's stream.
        let copied = self.context.enter(|cuda| unsafe {
            if rows == 1 || row_stride == row_bytes {
                cuda.cuMemcpyHtoDAsync_v2(start.pointer(), pinned.cast(), rows * row_bytes, stream)
            } else if row_stride <= self.facts.max_pitch {
                cuda.cuMemcpy2DAsync_v2(&pitched_copy(pinned.cast(), to), stream)
            } else {
                (0..rows).try_for_each(|row| {
                    let (to, from) = (start.plus(row * row_stride), pinned.add(row * row_bytes));
                    cuda.cuMemcpyHtoDAsync_v2(to.pointer(), from.cast(), row_bytes, stream)
                })
            }
        });
        Ok(copied?)
    }

    unsafe fn download(
        &self,
        from: DeviceAddress,
        pinned: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let (from, stream) = (from.pointer(), handle(stream));
        Ok(self.context.enter(|cuda| {
            // SAFETY: the caller vouches for both ranges and for the stream.
            unsafe { cuda.cuMemcpyDtoHAsync_v2(pinned.cast(), from, bytes, stream) }
        })?)
    }

    fn create_stream(&self) -> Result<RawStream> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the out-pointer is valid.
        self.context.enter(|cuda| unsafe { cuda.cuStreamCreate(&mut stream, flags) })?;
        Ok(stream.expose_provenance())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller vouches for the stream.
        self.context.release(|cuda| unsafe { cuda.cuStreamDestroy_v2(handle(stream)) });
    }

    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey> {
        let (mut capturing, mut id) = (0, 0);
        // SAFETY: the caller vouches for the stream, and the out-pointers are valid.
        let key = self.context.enter(|cuda| unsafe {
            cuda.cuStreamIsCapturing(handle(stream), &mut capturing)?;
            match stream {
                // Asking for the id would invalidate the capture.
                _ if capturing != 0 => Ok(StreamKey::Capture(stream)),
                0 | LEGACY_STREAM => Ok(StreamKey::Default),
                PER_THREAD_STREAM => Ok(StreamKey::OfThread(std::thread::current().id())),
                _ => cuda.cuStreamGetId(handle(stream), &mut id).map(|()| StreamKey::Numbered(id)),
            }
        });
        key.map_err(|failure| match failure.code {
            code::STREAM_CAPTURE_IMPLICIT => Error::Capturing {
                operation: "work on the default stream, while a stream that it waits for captures,",
            },
            _ => failure.into(),
        })
    }

    unsafe fn record(&self, stream: RawStream) -> Result<RawEvent> {
        let mut event: sys::CUevent = handle(self.spare_events.lock().pop().unwrap_or(0));
        // SAFETY: the caller vouches for the stream; the event is new, or ours and unused.
        let recorded = self.context.enter(|cuda| unsafe {
            if event.is_null() {
                cuda.cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)?;
            }
            cuda.cuEventRecord(event, handle(stream))
        });
        if recorded.is_err() && !event.is_null() {
            self.spare_events.lock().push(event.expose_provenance());
        }
        Ok(recorded.map(|()| event.expose_provenance())?)
    }

    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller vouches for both handles.
        Ok(self
            .context
            .enter(|cuda| unsafe { cuda.cuStreamWaitEvent(handle(stream), handle(event), 0) })?)
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        match self.context.enter(|cuda| unsafe { cuda.cuEventQuery(handle(event)) }) {
            Err(Failure { code: code::NOT_READY, .. }) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        Ok(self.context.enter(|cuda| unsafe { cuda.cuEventSynchronize(handle(event)) })?)
    }

    unsafe fn release_event(&self, event: RawEvent) {
        let mut spare = self.spare_events.lock();
        // Recording it again does not change what the streams that wait on it wait for.
        if spare.len() < MOST_SPARE_EVENTS {
            return spare.push(event);
        }
        drop(spare);
        // SAFETY: the caller vouches for the event, and gives it up.
        self.context.release(|cuda| unsafe { cuda.cuEventDestroy_v2(handle(event)) });
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        Ok(self.context.enter(|cuda| unsafe { cuda.cuCtxSynchronize() })?)
    }

    fn supports(&self, _: Operation) -> bool {
        true
    }

    fn waits_across_devices(&self) -> bool {
        true
    }

    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>> {
        if let Some(obstacle) = self.facts.obstacle() {
            return Err(Error::NoDirectRoute {
                device: self.facts.device.to_string(),
                reason: obstacle.into(),
            });
        }
        Ok(Box::new(MappedTable::new(table, &self.facts, self.context, self.kernels()?)?))
    }
}

fn pitched_copy(from: *const c_void, to: DeviceRows) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: from,
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: to.row_bytes,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: to.start.pointer(),
        dstArray: ptr::null_mut(),
        dstPitch: to.row_stride,
        WidthInBytes: to.row_bytes,
        Height: to.rows,
    }
}
