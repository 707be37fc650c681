//! Work beside a caller's stream: the CPU fills pinned memory, and a stream of ours copies it.
//!
//! ```text
//! caller's stream   --fork---kernel------------------------------------join--
//! host functions       \--download--fill 0--fill 1--fill 2            /
//! copies                                  \-copy 0 \-copy 1 \-copy 2-/
//! ```
//!
//! Where the ids are on the host, the calling thread fills, and there are no host functions.

use std::sync::Arc;

use super::host_functions::{self, HostFunctions};
use super::ring::CHUNK;
use super::{Context, Queue};
use crate::Result;
use crate::backend::interface::{Accelerator, DeviceAddress, RawStream, StreamKey};

/// A device keeps about this many sets of streams. Callers' streams beyond that share them.
const MOST_IDLE: usize = 8;

/// A stream that lasts as long as its context.
pub(super) struct SideStream {
    accelerator: &'static dyn Accelerator,
    raw: RawStream,
    key: StreamKey,
}

impl SideStream {
    pub(super) fn new(accelerator: &'static dyn Accelerator) -> Result<Self> {
        let raw = accelerator.create_stream()?;
        let mut stream = Self { accelerator, raw, key: StreamKey::Default };
        // SAFETY: the stream is new.
        stream.key = unsafe { accelerator.stream_key(raw) }?;
        Ok(stream)
    }

    pub(super) fn queue<'a>(&self, context: &'a Arc<Context>) -> Queue<'a> {
        Queue { context, stream: self.raw, key: self.key }
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and no queue of it outlives the context, which owns it.
        unsafe { self.accelerator.destroy_stream(self.raw) };
    }
}

/// The streams of a branch. A caller's stream gets the same ones each time, so that its work never
/// waits behind that of another.
pub(super) struct SideStreams {
    user: StreamKey,
    copies: SideStream,
    host_functions: Option<HostFunctions>,
}

/// One call's use of side streams. Dropping it unjoined waits for their work.
pub(crate) struct Branch<'a> {
    caller: Queue<'a>,
    /// `None` only while dropping.
    streams: Option<SideStreams>,
    fills_in_stream: bool,
    is_open: bool,
}

impl<'a> Branch<'a> {
    /// Gets all the memory that it will need. Host functions do the filling if there are
    /// `downloads`, which are the sizes of all that it will [`download`](Self::download).
    pub(crate) fn new(caller: &Queue<'a>, downloads: Option<&[usize]>) -> Result<Self> {
        let (context, user) = (caller.context, caller.key);
        let mut idle = context.side_streams.lock();
        let own = idle.iter().position(|streams| streams.user == user);
        let known = own.or((idle.len() >= MOST_IDLE).then_some(0)).map(|index| idle.remove(index));
        drop(idle);
        let streams = match known {
            Some(streams) => SideStreams { user, ..streams },
            None => SideStreams {
                user,
                copies: SideStream::new(context.accelerator)?,
                host_functions: None,
            },
        };
        let fills_in_stream = downloads.is_some();
        let mut branch =
            Self { caller: *caller, streams: Some(streams), fills_in_stream, is_open: false };
        match (downloads, &mut branch.streams_mut().host_functions) {
            (None, _) => _ = context.ring()?,
            (Some(sizes), Some(known)) => known.prepare(sizes)?,
            (Some(sizes), none) => {
                none.insert(HostFunctions::new(context.accelerator)?).prepare(sizes)?
            }
        }
        Ok(branch)
    }

    pub(crate) fn fills_in_stream(&self) -> bool {
        self.fills_in_stream
    }

    /// The most that one [`send`](Self::send) takes.
    pub(crate) fn most_piece_bytes(&self) -> usize {
        if self.fills_in_stream { host_functions::SLOT } else { CHUNK }
    }

    fn streams(&self) -> &SideStreams {
        self.streams.as_ref().expect("taken only on drop")
    }

    fn streams_mut(&mut self) -> &mut SideStreams {
        self.streams.as_mut().expect("taken only on drop")
    }

    fn host_functions(&mut self) -> &mut HostFunctions {
        self.streams_mut().host_functions.as_mut().expect("made by `new`")
    }

    pub(crate) fn copies(&self) -> Queue<'a> {
        self.streams().copies.queue(self.caller.context)
    }

    fn queues(&self) -> impl Iterator<Item = Queue<'a>> {
        let host_functions =
            self.streams().host_functions.as_ref().filter(|_| self.fills_in_stream);
        host_functions
            .map(|known| known.queue(self.caller.context))
            .into_iter()
            .chain([self.copies()])
    }

    /// Makes the branch wait for the caller's work so far, and for none that follows.
    pub(crate) fn fork(&mut self) -> Result<()> {
        self.is_open = true;
        let fork = self.caller.fence()?;
        self.queues().try_for_each(|queue| queue.run_after_fence(&fork))
    }

    /// Queues a copy to the host. The fills of this branch may read it at the address returned.
    ///
    /// # Safety
    /// `from` must be readable for `bytes`, and unchanged, from the fork to the join.
    pub(crate) unsafe fn download(&mut self, from: DeviceAddress, bytes: usize) -> Result<*mut u8> {
        let context = self.caller.context;
        // SAFETY: the same condition.
        unsafe { self.host_functions().download(context, from, bytes) }
    }

    /// Has `fill` write `bytes` of pinned memory, now or in the stream, and `copy` queue the copies
    /// of them on [`copies`](Self::copies).
    ///
    /// # Safety
    /// If host functions fill, `fill` must keep their rules and report its own errors, and what it
    /// reads must stay valid and unchanged from the fork to the join.
    pub(crate) unsafe fn send(
        &mut self,
        bytes: usize,
        fill: impl Fn(*mut u8) -> Result<()> + Send + Sync + 'static,
        copy: impl FnOnce(*const u8) -> Result<()>,
    ) -> Result<()> {
        assert!(bytes <= self.most_piece_bytes());
        let copies = self.copies();
        if self.fills_in_stream {
            // SAFETY: the same conditions.
            return unsafe {
                self.host_functions().send(&copies, move |slot| _ = fill(slot), copy)
            };
        }
        let ring = copies.context.ring()?;
        let lease = ring.lease(bytes)?;
        fill(lease.start())?;
        let copied = copies.fenced(&[], || copy(lease.start()))?;
        lease.end_after(copied);
        Ok(())
    }

    /// Makes the caller's later work wait for the branch. Each fill comes before its copies.
    pub(crate) fn join(mut self) -> Result<()> {
        self.caller.run_after_fence(&self.copies().fence()?)?;
        self.is_open = false;
        Ok(())
    }
}

impl Drop for Branch<'_> {
    fn drop(&mut self) {
        if self.is_open {
            // If recording a fence fails, it has already waited for the work.
            self.queues().filter_map(|queue| queue.fence().ok()).for_each(|fence| fence.settle());
        }
        self.caller.context.side_streams.lock().extend(self.streams.take());
    }
}
