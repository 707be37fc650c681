//! Putting work on a stream so that the memory that it uses outlives it.

use std::ops::Range;
use std::sync::Arc;

use super::ring::CHUNK;
use super::{Context, DeviceMemory, Fence, InFlight};
use crate::backend::interface::{DeviceAddress, DeviceRows, RawStream, StreamKey};
use crate::backend::{Device, Stream};
use crate::{Error, Result};

/// A stream that is known to be live and to belong to the context, for the length of one call.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    pub(super) context: &'a Arc<Context>,
    pub(super) stream: RawStream,
    pub(super) key: StreamKey,
}

/// The part of an upload that one chunk of pinned memory carries.
pub(crate) struct Piece {
    pub rows: Range<usize>,
    /// The bytes of each row: all of them, unless a row is larger than a chunk.
    pub columns: Range<usize>,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(context: &'a Arc<Context>, stream: Option<&'a Stream>) -> Result<Self> {
        let stream = stream.map_or(Ok(0), |stream| stream.raw_on(context.device))?;
        // SAFETY: a `Stream` is live during a call that is given it, and this one is of the device.
        let key = unsafe { context.accelerator.stream_key(stream) }?;
        Ok(Self { context, stream, key })
    }

    pub(crate) fn context(&self) -> &'a Arc<Context> {
        self.context
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.stream
    }

    pub(crate) fn key(&self) -> StreamKey {
        self.key
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.key.is_capture()
    }

    pub(crate) fn refuse_capture(&self, operation: &'static str) -> Result<()> {
        match self.is_capturing() {
            true => Err(Error::Capturing { operation }),
            false => Ok(()),
        }
    }

    pub(crate) fn fence(&self) -> Result<Fence> {
        // SAFETY: a queue's stream is live.
        unsafe { Fence::record(self.context, self.stream, self.key) }
    }

    /// Makes later work wait for `work`, which is on `device`. Only where events cannot reach from
    /// there to here does the host wait.
    pub(crate) fn run_after(&self, work: &InFlight, device: Device) -> Result<()> {
        let Context { device: own, accelerator, .. } = **self.context;
        if device != own
            && !(device.backend() == own.backend() && accelerator.waits_across_devices())
        {
            return work.wait();
        }
        let is_elsewhere = |stream| device != own || stream != self.key;
        // SAFETY: a queue's stream is live, and the events are of a device that it can wait for.
        unsafe { work.precede(self.context, (self.stream, self.key), is_elsewhere) }
    }

    /// Makes later work wait for a fence of the same device.
    pub(super) fn run_after_fence(&self, fence: &Fence) -> Result<()> {
        // SAFETY: a queue's stream is live, and can wait for its own device's events.
        unsafe { fence.precede(self.context, (self.stream, self.key)) }
    }

    /// Makes later work wait for what other streams have queued on `memory`.
    pub(crate) fn follow(&self, memory: &DeviceMemory) -> Result<()> {
        self.run_after(memory.in_flight(), self.context.device)
    }

    /// Queues a copy of `bytes` into `memory`, from `offset` on.
    pub(crate) fn upload_bytes(
        &self,
        bytes: &[u8],
        memory: &DeviceMemory,
        offset: usize,
    ) -> Result<()> {
        assert!(offset + bytes.len() <= memory.capacity());
        let to = DeviceRows {
            start: memory.address().plus(offset),
            rows: bytes.len(),
            row_bytes: 1,
            row_stride: 1,
        };
        let fill = |Piece { rows, .. }, pinned| {
            // SAFETY: `pinned` has room for the piece, and is not `bytes`.
            unsafe { bytes[rows.clone()].as_ptr().copy_to_nonoverlapping(pinned, rows.len()) };
            Ok(())
        };
        // SAFETY: the assertion keeps `to` within `memory`.
        unsafe { self.upload(to, Some(memory), fill) }
    }

    /// Queues a copy of host bytes into new memory on the device.
    pub(crate) fn upload_new(&self, bytes: &[u8]) -> Result<DeviceMemory> {
        let memory = DeviceMemory::take(self, bytes.len())?;
        self.upload_bytes(bytes, &memory, 0).map(|()| memory)
    }

    /// Waits for the stream, and fills `out` from the start of `memory`.
    pub(crate) fn download_bytes(&self, memory: &DeviceMemory, out: &mut [u8]) -> Result<()> {
        assert!(out.len() <= memory.capacity());
        // SAFETY: the assertion keeps the read within `memory`.
        unsafe { self.download(memory.address(), Some(memory), out) }
    }

    /// Runs `enqueue`, whose work uses `memories`, and keeps them from reuse until that has run.
    /// `None` stands for memory that the caller looks after.
    ///
    /// On an error nothing is left in flight.
    pub(crate) fn fenced(
        &self,
        memories: &[Option<&DeviceMemory>],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Fence> {
        let memories = || memories.iter().flatten();
        memories().try_for_each(|memory| self.follow(memory))?;
        let outcome = enqueue();
        let fence = self.fence();
        if let (Err(_), Ok(fence)) = (&outcome, &fence) {
            fence.settle();
        }
        let fence = outcome.and(fence)?;
        memories().for_each(|memory| memory.in_flight().add(&fence));
        Ok(fence)
    }

    /// Queues copies to `to`, piece by piece. `fill` writes each piece's rows, contiguous, to the
    /// pinned memory that it is given, while the piece before is being copied.
    ///
    /// # Safety
    /// `to` must be writable memory of this device: part of `memory`, or else alive until the
    /// stream has run the copies.
    pub(crate) unsafe fn upload(
        &self,
        to: DeviceRows,
        memory: Option<&DeviceMemory>,
        mut fill: impl FnMut(Piece, *mut u8) -> Result<()>,
    ) -> Result<()> {
        let ring = self.context.ring()?;
        for piece in pieces(to.rows, to.row_bytes) {
            let target = DeviceRows {
                start: to.start.plus(piece.rows.start * to.row_stride + piece.columns.start),
                rows: piece.rows.len(),
                row_bytes: piece.columns.len(),
                row_stride: to.row_stride,
            };
            let lease = ring.lease(target.rows * target.row_bytes)?;
            fill(piece, lease.start())?;
            // SAFETY: `target` is part of `to`, and the lease lasts until the copy has run.
            let copy =
                || unsafe { self.context.accelerator.upload(lease.start(), target, self.stream) };
            let copied = self.fenced(&[memory], copy)?;
            lease.end_after(copied);
        }
        Ok(())
    }

    /// Waits for the stream, and fills `out` from `from`.
    ///
    /// # Safety
    /// `from` must be readable memory of this device for the length of `out`.
    pub(crate) unsafe fn download(
        &self,
        from: DeviceAddress,
        memory: Option<&DeviceMemory>,
        out: &mut [u8],
    ) -> Result<()> {
        let (ring, accelerator) = (self.context.ring()?, self.context.accelerator);
        for (index, out) in out.chunks_mut(CHUNK).enumerate() {
            let (lease, from, len) = (ring.lease(out.len())?, from.plus(index * CHUNK), out.len());
            // SAFETY: the source lies within the `out.len()` bytes at `from`. The lease is long
            // enough, and is held across the wait.
            let copy = || unsafe { accelerator.download(from, lease.start(), len, self.stream) };
            self.fenced(&[memory], copy)?.wait()?;
            // SAFETY: the copy has filled the lease, which is not `out`.
            unsafe { lease.start().copy_to_nonoverlapping(out.as_mut_ptr(), len) };
        }
        Ok(())
    }
}

fn pieces(rows: usize, row_bytes: usize) -> impl Iterator<Item = Piece> {
    let split =
        |len: usize, step: usize| (0..len).step_by(step).map(move |at| at..len.min(at + step));
    split(rows, (CHUNK / row_bytes.max(1)).max(1)).flat_map(move |rows| {
        split(row_bytes, CHUNK).map(move |columns| Piece { rows: rows.clone(), columns })
    })
}
