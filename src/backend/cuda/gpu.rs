//! One open GPU: its memory, streams and events.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUDA_MEMCPY2D, CUevent_flags, CUmemorytype, CUstream_flags};
use parking_lot::Mutex;

use super::context::PrimaryContext;
use super::driver::{Driver, Failure, Outcome, code, handle};
use super::events::Events;
use super::facts::Facts;
use super::launch::{self, GroupingLayout, Kernels, Launcher};
use super::pins::Pin;
use super::plan::WIDEST_ROW;
use super::registration::device_address;
use super::splitter::GpuSplitter;
use crate::backend::interface::{
    Accelerator, DeviceAddress, DeviceCache, DeviceIds, DeviceOperands, DevicePart, DeviceRows,
    DeviceTable, Grouper, Joiner, Mapping, RawEvent, RawStream, Refusal, Splitter, StreamKey,
};
use crate::backend::work::Work;
use crate::backend::{Operation, Plan};
use crate::tensor::{HostTensor, Layout};
use crate::{Error, Result};

const LEGACY_STREAM: RawStream = 1;
const PER_THREAD_STREAM: RawStream = 2;

pub(super) struct Gpu {
    facts: Facts,
    context: PrimaryContext,
    /// Loaded when the first table is mapped, so that staging works even where they do not load.
    kernels: OnceLock<Kernels>,
    /// Held while they are loaded, which can take seconds.
    loading: Mutex<()>,
    events: Events,
    splitter: GpuSplitter,
}

impl Gpu {
    pub(super) fn open(driver: &'static Driver, index: u32) -> Outcome<Self> {
        let facts = Facts::of(driver, index)?;
        let context = PrimaryContext::retain(driver, &facts)?;
        Ok(Self {
            facts,
            context,
            kernels: OnceLock::new(),
            loading: Mutex::default(),
            events: Events::new(context, CUevent_flags::CU_EVENT_DISABLE_TIMING),
            splitter: GpuSplitter::new(context),
        })
    }

    fn load_kernels(&self) -> Result<()> {
        let _turn = self.loading.lock();
        if self.kernels.get().is_none() {
            _ = self.kernels.set(Kernels::load(self.context)?);
        }
        Ok(())
    }

    /// # Safety
    /// `stream` must be a live stream of this GPU.
    unsafe fn launch_on<T>(
        &self,
        stream: RawStream,
        launches: impl FnOnce(&Launcher<'_>) -> Outcome<T>,
    ) -> Result<T> {
        let kernels = self.kernels.get().expect("loaded when the table was mapped");
        Ok(self.context.queue(|cuda| {
            // SAFETY: the kernels' context is current, and the stream is one of its own.
            launches(&unsafe { Launcher::new(cuda, kernels, &self.facts, handle(stream)) })
        })?)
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

impl Accelerator for Gpu {
    fn operations(&self) -> &[Operation] {
        launch::OPERATIONS
    }

    fn enter(&self) -> Result<()> {
        Ok(self.context.enter()?)
    }

    fn leave(&self) {
        self.context.leave();
    }

    fn allocate(&self, bytes: usize) -> Result<DeviceAddress> {
        let mut base = 0;
        // SAFETY: the out-pointer is valid.
        let outcome = self.context.call(|cuda| unsafe { cuda.cuMemAlloc_v2(&mut base, bytes) });
        outcome.map_err(|failure| self.shortage(failure, bytes, "memory"))?;
        Ok(DeviceAddress { base, offset: 0 })
    }

    unsafe fn free(&self, memory: DeviceAddress) {
        // SAFETY: the trait requires a live allocation that no work uses.
        self.context.release(|cuda| unsafe { cuda.cuMemFree_v2(memory.base) });
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        let (mut memory, flags) =
            (ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the out-pointer is valid.
        let outcome =
            self.context.call(|cuda| unsafe { cuda.cuMemHostAlloc(&mut memory, bytes, flags) });
        outcome.map_err(|failure| self.shortage(failure, bytes, "pinned host memory"))?;
        Ok(NonNull::new(memory.cast()).expect("the driver reported success"))
    }

    fn address_of_pinned(&self, memory: NonNull<u8>) -> Result<u64> {
        Ok(self.context.call(|cuda| device_address(cuda, memory.addr().get()))?)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>) {
        // SAFETY: the trait requires a live allocation that no work uses.
        self.context.release(|cuda| unsafe { cuda.cuMemFreeHost(memory.as_ptr().cast()) });
    }

    unsafe fn upload(&self, pinned: *const u8, to: DeviceRows, stream: RawStream) -> Result<()> {
        let DeviceRows { start, rows, row_bytes, row_stride } = to;
        let stream = handle(stream);
        // SAFETY: each arm copies just the rows of `to`, which `pinned` holds, on a live stream.
        let copied = self.context.queue(|cuda| unsafe {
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
        Ok(self.context.queue(|cuda| {
            // SAFETY: the trait requires `bytes` on both sides, and a live stream.
            unsafe { cuda.cuMemcpyDtoHAsync_v2(pinned.cast(), from, bytes, stream) }
        })?)
    }

    unsafe fn copy(
        &self,
        from: DeviceAddress,
        to: DeviceAddress,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let (from, to, stream) = (from.pointer(), to.pointer(), handle(stream));
        // SAFETY: the trait requires `bytes` on both sides, and a live stream.
        Ok(self
            .context
            .queue(|cuda| unsafe { cuda.cuMemcpyDtoDAsync_v2(to, from, bytes, stream) })?)
    }

    fn create_stream(&self) -> Result<RawStream> {
        let (mut stream, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the out-pointer is valid.
        self.context.call(|cuda| unsafe { cuda.cuStreamCreate(&mut stream, flags) })?;
        Ok(stream.expose_provenance())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the trait requires a live stream.
        self.context.release(|cuda| unsafe { cuda.cuStreamDestroy_v2(handle(stream)) });
    }

    unsafe fn stream_key(&self, stream: RawStream) -> Result<StreamKey> {
        let (mut capturing, mut id) = (0, 0);
        // SAFETY: the trait requires a live stream, and the out-pointers are valid.
        let key = self.context.queue(|cuda| unsafe {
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
        // SAFETY: the trait requires a live stream, and the event is ours and unused.
        Ok(self.events.take(|cuda, event| unsafe { cuda.cuEventRecord(event, handle(stream)) })?)
    }

    fn record_every_stream(&self) -> Result<Option<RawEvent>> {
        let context = self.context.handle();
        // SAFETY: the context is retained, and the event is one of its own, and unused.
        match self.events.take(|cuda, event| unsafe { cuda.cuCtxRecordEvent(context, event) }) {
            Err(Failure { code: code::NOT_SUPPORTED, .. }) => Ok(None),
            event => Ok(Some(event?)),
        }
    }

    unsafe fn run_after(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the trait requires that both handles are live.
        Ok(self
            .context
            .queue(|cuda| unsafe { cuda.cuStreamWaitEvent(handle(stream), handle(event), 0) })?)
    }

    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the trait requires a live event.
        match self.context.call(|cuda| unsafe { cuda.cuEventQuery(handle(event)) }) {
            Err(Failure { code: code::NOT_READY, .. }) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    unsafe fn wait(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the trait requires a live event.
        Ok(self.context.call(|cuda| unsafe { cuda.cuEventSynchronize(handle(event)) })?)
    }

    unsafe fn release_event(&self, event: RawEvent) {
        // SAFETY: the trait requires a live event that is not used again.
        unsafe { self.events.release(event) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        Ok(self.context.call(|cuda| unsafe { cuda.cuCtxSynchronize() })?)
    }

    fn waits_across_devices(&self) -> bool {
        true
    }

    fn map(&self, table: &HostTensor) -> Result<Box<dyn Mapping>, Refusal> {
        if let Some(obstacle) = self.facts.obstacle() {
            return Err(Refusal::permanent(obstacle));
        }
        if table.layout().row_bytes() > WIDEST_ROW {
            return Err(Refusal::permanent(format!(
                "the kernel takes rows of at most {WIDEST_ROW} bytes"
            )));
        }
        self.load_kernels()?;
        Ok(Box::new(Pin::new(table, &self.facts, self.context)?))
    }

    fn scratch_bytes(&self, work: &Work, table: &Layout, ids: usize) -> usize {
        launch::scratch_bytes(work, table, ids)
    }

    unsafe fn launch(
        &self,
        work: &Work,
        operands: &DeviceOperands<'_>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait requires a live stream, and all that `launch::work` does.
        unsafe { self.launch_on(stream, |on| launch::work(on, work, operands)) }
    }

    fn joiner(&self) -> Option<&dyn Joiner> {
        Some(self)
    }

    fn grouper(&self) -> Option<&dyn Grouper> {
        Some(self)
    }

    fn splitter(&self) -> Option<&dyn Splitter> {
        Some(&self.splitter)
    }

    unsafe fn fill_cache(
        &self,
        table: DeviceTable<'_>,
        cache: DeviceCache,
        ids: Option<&DeviceIds>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait requires a live stream, and all that `launch::fill_cache` does.
        unsafe { self.launch_on(stream, |on| launch::fill_cache(on, table, cache, ids)) }
    }
}

impl Joiner for Gpu {
    fn scratch_bytes(&self, parts: &[(&Work, std::ops::Range<usize>)]) -> Result<usize> {
        launch::joined_scratch_bytes(parts)
    }

    unsafe fn launch(
        &self,
        parts: &[DevicePart<'_>],
        upload: &dyn Fn(&[u8]) -> Result<()>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait requires a live stream, and all that `launch::joined` does.
        unsafe { self.launch_on(stream, |on| Ok(launch::joined(on, parts, upload))) }?
    }
}

impl Grouper for Gpu {
    fn grouping_bytes(&self, ids: usize) -> usize {
        GroupingLayout::for_ids(ids).bytes()
    }

    unsafe fn group(
        &self,
        ids: &DeviceIds,
        table_rows: usize,
        grouping: DeviceAddress,
        plan: Plan,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait requires a live stream, and room for the grouping.
        unsafe {
            self.launch_on(stream, |on| {
                launch::group(on, ids, table_rows as u64, grouping, 0, plan)
            })
        }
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
