//! Keeping many reads in flight from one thread, with io_uring.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use io_uring::{IoUring, Probe, opcode, types};
use memmap2::MmapRaw;

use super::plan::{MOST_READ, Read};
use super::unforked_pages;
use crate::os::fork::PerProcess;
use crate::os::lock;

const DEPTH: usize = 256;
const MOST_IDLE: usize = 4;

static IDLE: PerProcess<Mutex<Vec<BufferedRing>>> = PerProcess::new();

struct BufferedRing {
    uring: IoUring,
    /// [`MOST_READ`] bytes for each read in flight. Only the pages that are used take memory.
    buffers: MmapRaw,
}

/// A ring with nothing in flight, for one thread. Back in the pool on drop.
pub(super) struct Ring(Option<BufferedRing>);

impl Ring {
    pub(super) fn take() -> io::Result<Self> {
        if let Some(idle) = lock(IDLE.get()).pop() {
            return Ok(Self(Some(idle)));
        }
        let uring = IoUring::builder().dontfork().build(DEPTH as u32)?;
        let mut probe = Probe::new();
        uring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self(Some(BufferedRing { uring, buffers: unforked_pages(DEPTH * MOST_READ)?.into() })))
    }

    /// Carries out the reads that `next` gives, until one fails or falls short. Each read that it
    /// takes is delivered or put in `unfinished`. An error is about the ring, not the file.
    pub(super) fn run<'a, 'f>(
        mut self,
        file: impl Fn(usize) -> &'f File,
        mut next: impl FnMut() -> Option<Read<'a>>,
        unfinished: &mut Vec<Read<'a>>,
    ) -> io::Result<()> {
        // Leaked on an early exit, since the kernel may then still write to the buffers.
        let mut ring = ManuallyDrop::new(self.0.take().expect("taken only here and on drop"));
        let BufferedRing { uring, buffers } = &mut *ring;
        let buffer = |slot: usize| buffers.as_mut_ptr().wrapping_add(slot * MOST_READ);
        let (mut slots, mut free) = (Vec::<Option<Read<'a>>>::new(), Vec::new());
        loop {
            let mut submissions = uring.submission();
            while unfinished.is_empty()
                && slots.len() - free.len() < DEPTH
                && let Some(read) = next()
            {
                assert!(read.len <= MOST_READ);
                let slot = free.pop().unwrap_or(slots.len());
                let fd = types::Fd(file(read.file).as_raw_fd());
                let entry = opcode::Read::new(fd, buffer(slot), read.len as u32);
                let entry = entry.offset(read.offset).build().user_data(slot as u64);
                // SAFETY: the slot's buffer is long enough, and is neither used nor unmapped until
                // this read has completed.
                unsafe { submissions.push(&entry) }.expect("no more are in flight than it holds");
                slots.resize_with(slots.len().max(slot + 1), || None);
                slots[slot] = Some(read);
            }
            drop(submissions);
            let in_flight = slots.len() - free.len();
            if in_flight == 0 {
                break;
            }
            // Waking for each read would cost more than letting the queue run a little lower.
            if let Err(error) = uring.submit_and_wait(in_flight.div_ceil(4))
                && !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY))
            {
                unfinished.extend(slots.into_iter().flatten());
                return Err(error);
            }
            for completion in uring.completion() {
                let slot = completion.user_data() as usize;
                let read = slots[slot].take().expect("one completion for each read");
                free.push(slot);
                match usize::try_from(completion.result()) {
                    Ok(count) if count >= read.needed => {
                        // SAFETY: the kernel has finished with this buffer, and wrote that much.
                        read.deliver(unsafe { std::slice::from_raw_parts(buffer(slot), count) });
                    }
                    _ => unfinished.push(read),
                }
            }
        }
        self.0 = Some(ManuallyDrop::into_inner(ring));
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let mut idle = lock(IDLE.get());
        if idle.len() < MOST_IDLE {
            idle.extend(self.0.take());
        }
    }
}
