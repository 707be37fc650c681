//! The command queues that a device has been given work on.
//!
//! OpenCL cannot wait for a whole device, so each queue is remembered and retained, which also keeps
//! its handle from coming to mean another queue. One of ours is forgotten when its stream is dropped.
//! A caller's is kept for good: its owner may still queue work on an array that we lent, and OpenCL
//! has no dependable way to tell that the owner has let go of it.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cl3::command_queue;
use cl3::ext::*;
use parking_lot::Mutex;

use super::api::{Buffer, Handle, Named, discard, log_failure, number};
use crate::Result;
use crate::backend::interface::RawStream;
use crate::error::invalid;

pub(super) struct CommandQueue {
    pub handle: Handle,
    /// Unique to this queue, whereas a handle may be reused.
    pub number: u64,
    /// One word, by which a gather tells the kernel after it to look for a bad id.
    pub saw_bad_id: Buffer,
}

pub(super) struct CommandQueues {
    context: Handle,
    device: Handle,
    default: Arc<CommandQueue>,
    others: Mutex<Others>,
}

#[derive(Default)]
struct Others {
    live: HashMap<RawStream, Arc<CommandQueue>>,
    /// Dropped streams that may still have work, each with an event after that work if one could be
    /// recorded.
    draining: Vec<(Arc<CommandQueue>, Option<Marker>)>,
}

struct Marker(Handle);

impl CommandQueue {
    /// Takes over one reference to `handle`.
    fn new(context: Handle, handle: Handle) -> Result<Arc<Self>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (flags, mut zero) = (CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, [0u8; 4]);
        // SAFETY: the context is live, and the word is copied by the call.
        let flag = unsafe { Buffer::new(context, flags, zero.as_mut_ptr(), zero.len()) };
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Self { handle, number, saw_bad_id: flag.inspect_err(|_| release(handle))? }))
    }

    /// A new event that completes with the work queued so far, all of which is sent to the device.
    pub(super) fn mark(&self) -> Result<Handle> {
        // SAFETY: the queue is retained.
        let marker =
            unsafe { command_queue::enqueue_marker_with_wait_list(self.handle.0, 0, ptr::null()) };
        let marker = marker.of("clEnqueueMarkerWithWaitList")?;
        command_queue::flush(self.handle.0).of("clFlush").inspect_err(|_| discard(marker))?;
        Ok(Handle(marker))
    }

    pub(super) fn finish(&self) -> Result<()> {
        command_queue::finish(self.handle.0).of("clFinish")
    }
}

impl Drop for CommandQueue {
    fn drop(&mut self) {
        release(self.handle);
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        discard(self.0.0);
    }
}

/// Gives up a reference of ours. Work already queued still runs.
fn release(queue: Handle) {
    // SAFETY: every caller passes a reference that it owns.
    let released = unsafe { command_queue::release_command_queue(queue.0) };
    log_failure(released.of("clReleaseCommandQueue"));
}

pub(super) fn is_complete(event: Handle) -> Result<bool> {
    let status = cl3::event::get_event_data(event.0, CL_EVENT_COMMAND_EXECUTION_STATUS);
    match number(status.of("clGetEventInfo")?) as cl_int {
        failure @ ..0 => Err(failure).of("a queued OpenCL command"),
        status => Ok(status == CL_COMPLETE),
    }
}

fn ask(queue: Handle, query: cl_command_queue_info) -> Result<u64> {
    command_queue::get_command_queue_data(queue.0, query).of("clGetCommandQueueInfo").map(number)
}

fn create(context: Handle, device: Handle) -> Result<Handle> {
    // SAFETY: the device is one of the context's, which is live.
    let queue = unsafe { command_queue::create_command_queue(context.0, device.0, 0) };
    queue.of("clCreateCommandQueue").map(Handle)
}

impl CommandQueues {
    pub(super) fn new(context: Handle, device: Handle) -> Result<Self> {
        let default = CommandQueue::new(context, create(context, device)?)?;
        Ok(Self { context, device, default, others: Mutex::default() })
    }

    pub(super) fn create(&self) -> Result<Handle> {
        create(self.context, self.device)
    }

    /// Takes back a queue from [`create`](Self::create). Its work still runs.
    pub(super) fn destroy(&self, stream: RawStream) {
        let mut others = self.others.lock();
        let is_over = |end: &Marker| !matches!(is_complete(end.0), Ok(false));
        others.draining.retain(|(_, end)| !end.as_ref().is_some_and(is_over));
        if let Some(queue) = others.live.remove(&stream) {
            let end = queue.mark().ok().map(Marker);
            others.draining.push((queue, end));
        }
        release(Handle::from_number(stream));
    }

    /// A temporary queue that is not listed with the others.
    pub(super) fn private(&self) -> Result<Arc<CommandQueue>> {
        CommandQueue::new(self.context, self.create()?)
    }

    /// # Safety
    /// `stream` must be 0 or a live `cl_command_queue`.
    pub(super) unsafe fn get(&self, stream: RawStream) -> Result<Arc<CommandQueue>> {
        if stream == 0 {
            return Ok(Arc::clone(&self.default));
        }
        let (handle, mut others) = (Handle::from_number(stream), self.others.lock());
        if let Some(queue) = others.live.get(&stream) {
            return Ok(Arc::clone(queue));
        }
        self.check(handle)?;
        // SAFETY: the queue is live, which is this function's own condition.
        unsafe { command_queue::retain_command_queue(handle.0) }.of("clRetainCommandQueue")?;
        let queue = CommandQueue::new(self.context, handle)?;
        others.live.insert(stream, Arc::clone(&queue));
        Ok(queue)
    }

    fn check(&self, queue: Handle) -> Result<()> {
        let is = |query, ours: Handle| ask(queue, query).map(|its| its == ours.number() as u64);
        if !is(CL_QUEUE_CONTEXT, self.context)? || !is(CL_QUEUE_DEVICE, self.device)? {
            return Err(invalid!(
                "the OpenCL queue is of another context or device; adopt those as a device first"
            ));
        }
        match ask(queue, CL_QUEUE_PROPERTIES)? & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE {
            0 => Ok(()),
            _ => Err(invalid!("the OpenCL queue must run its commands in order")),
        }
    }

    /// Waits for every queue, even after one fails.
    pub(super) fn finish_all(&self) -> Result<()> {
        let others: Vec<_> = {
            let Others { live, draining } = &*self.others.lock();
            live.values().chain(draining.iter().map(|(queue, _)| queue)).cloned().collect()
        };
        others.iter().map(|queue| queue.finish()).fold(self.default.finish(), Result::and)
    }
}
