//! Filling pinned memory in a stream's order, so that the caller waits for nothing.
//!
//! Two slots take turns: while one is copied, a host function fills the other. Events order the
//! two, and all that touches a slot or the downloads is queued here, so the host never waits to
//! reuse either.
//!
//! A host function runs on a thread of the driver's, while any other thread may be waiting for the
//! device with any lock held. So it calls no driver, logs nothing and frees no device's resources. Its
//! only locks are those of its own loops and of the pool of host memory, whose holders never wait.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use super::branch::SideStream;
use super::{Context, Fence, Pinned, Queue};
use crate::Result;
use crate::backend::interface::{Accelerator, DeviceAddress};
use crate::os::{stop, threads};

/// A host function costs some 70 µs, and sixteen cores fill this in three times that. Larger slots
/// were no faster on an H200.
pub(super) const SLOT: usize = 8 << 20;
const LEAST_DOWNLOADS: usize = 1 << 20;
const DOWNLOAD_ALIGNMENT: usize = 256;

type Call = Box<dyn Fn() + Send + Sync>;

pub(super) struct HostFunctions {
    accelerator: &'static dyn Accelerator,
    stream: SideStream,
    slots: Pinned,
    /// The last copies from each slot, with that of the slot whose turn is next at the front.
    copied: [(usize, Option<Fence>); 2],
    /// Buffers and sizes. Only the last is used; freeing the older ones would wait for the device.
    downloads: Vec<(Pinned, usize)>,
    downloaded_bytes: usize,
    /// Oldest first, each with the fence after it. Owned here, since the driver may never run a call.
    queued: VecDeque<(Arc<Call>, Fence)>,
}

impl HostFunctions {
    pub(super) fn new(accelerator: &'static dyn Accelerator) -> Result<Self> {
        // Starting the pool can log, which a host function must not.
        threads::on_pool(|| threads::for_each(2, 2, |_| ()));
        Ok(Self {
            accelerator,
            stream: SideStream::new(accelerator)?,
            slots: Pinned::allocate(accelerator, 2 * SLOT)?,
            copied: [(0, None), (SLOT, None)],
            downloads: Vec::new(),
            downloaded_bytes: 0,
            queued: VecDeque::new(),
        })
    }

    pub(super) fn queue<'a>(&self, context: &'a Arc<Context>) -> Queue<'a> {
        self.stream.queue(context)
    }

    /// Readies it for a call whose downloads have these sizes.
    pub(super) fn prepare(&mut self, sizes: &[usize]) -> Result<()> {
        let bytes: usize = sizes.iter().map(|size| size.next_multiple_of(DOWNLOAD_ALIGNMENT)).sum();
        while self.queued.front().is_some_and(|(_, fence)| fence.has_passed()) {
            self.queued.pop_front();
        }
        self.downloaded_bytes = 0;
        if self.downloads.last().is_none_or(|&(_, size)| size < bytes) {
            let size = bytes.max(LEAST_DOWNLOADS).next_power_of_two();
            self.downloads.push((Pinned::allocate(self.accelerator, size)?, size));
        }
        Ok(())
    }

    /// # Safety
    /// `from` must be readable for `bytes` until the stream has run the copy.
    pub(super) unsafe fn download(
        &mut self,
        context: &Arc<Context>,
        from: DeviceAddress,
        bytes: usize,
    ) -> Result<*mut u8> {
        let (memory, size) = self.downloads.last().expect("made by `prepare`");
        assert!(self.downloaded_bytes + bytes <= *size);
        let to = memory.start().as_ptr().wrapping_add(self.downloaded_bytes);
        self.downloaded_bytes += bytes.next_multiple_of(DOWNLOAD_ALIGNMENT);
        if bytes > 0 {
            // SAFETY: the assertion keeps `to` within the memory, whose earlier readers are host
            // functions of the same stream.
            unsafe { self.accelerator.download(from, to, bytes, self.queue(context).raw()) }?;
        }
        Ok(to)
    }

    /// Queues `fill` of a slot, and after it lets `copy` queue the copies from that on `copies`.
    ///
    /// # Safety
    /// `fill` must keep the rules at the top of this file, and not unwind. What it reads must be
    /// valid until it has run.
    pub(super) unsafe fn send(
        &mut self,
        copies: &Queue<'_>,
        fill: impl Fn(*mut u8) + Send + Sync + 'static,
        copy: impl FnOnce(*const u8) -> Result<()>,
    ) -> Result<()> {
        let (queue, (offset, last_copied)) = (self.queue(copies.context), &self.copied[0]);
        last_copied.iter().try_for_each(|fence| queue.run_after_fence(fence))?;
        let slot = self.slots.start().as_ptr().wrapping_add(*offset);
        let address = slot.expose_provenance();
        let call: Arc<Call> =
            Arc::new(Box::new(move || fill(std::ptr::with_exposed_provenance_mut(address))));

        let splitter = self.accelerator.splitter().expect("only such a device is asked");
        let argument = Arc::as_ptr(&call).cast_mut().cast();
        // SAFETY: the caller answers for `fill`. `call` is kept until the fence has passed, and
        // after an error `fenced` leaves nothing in flight.
        let filled =
            queue.fenced(&[], || unsafe { splitter.call_on_host(queue.raw(), run, argument) })?;
        self.queued.push_back((call, filled.clone()));

        copies.run_after_fence(&filled)?;
        self.copied[0].1 = Some(copies.fenced(&[], || copy(slot))?);
        self.copied.swap(0, 1);
        Ok(())
    }
}

/// # Safety
/// `call` must point to a live [`Call`].
unsafe extern "C" fn run(call: *mut c_void) {
    // SAFETY: the function's own condition.
    let call = unsafe { &*call.cast::<Call>() };
    // A driver may borrow any thread for this, even one in the middle of a call of ours.
    stop::obeying(None, || threads::on_pool(call));
}

impl Drop for HostFunctions {
    fn drop(&mut self) {
        let filled = self.queued.iter().map(|(_, fence)| fence);
        filled.chain(self.copied.iter().flat_map(|(_, fence)| fence)).for_each(Fence::settle);
    }
}
