//! What every accelerator needs, built once on the traits of `interface`: knowing when queued work
//! has run, reusing device memory, and copying through pinned memory.
//!
//! A forked child never reaches these types, so they are free to use parking_lot.

mod branch;
#[cfg(feature = "cli")]
pub(crate) mod ceiling;
mod device_memory;
mod device_pool;
mod fault;
mod fence;
mod host_functions;
mod kernel_ids;
mod pinned;
mod queue;
mod ring;
mod timestamp;

use std::marker::PhantomData;
use std::sync::Arc;

pub(crate) use branch::Branch;
pub(crate) use device_memory::DeviceMemory;
pub(crate) use device_pool::run_in_background;
pub(crate) use fault::{Faults, LateErrors};
pub(crate) use fence::{Fence, InFlight};
pub(crate) use kernel_ids::KernelIds;
use parking_lot::Mutex;
use pinned::Pinned;
pub(crate) use queue::{Piece, Queue};
pub(crate) use timestamp::Timestamp;

use self::branch::SideStreams;
use self::device_pool::DevicePool;
use self::ring::Ring;
use super::interface::Accelerator;
use super::{Device, Operation};
use crate::Result;

/// An open accelerator and its pools.
pub(crate) struct Context {
    device: Device,
    accelerator: &'static dyn Accelerator,
    pool: DevicePool,
    ring: Mutex<Option<Arc<Ring>>>,
    /// Those that no call is using, with the last to be used at the end.
    side_streams: Mutex<Vec<SideStreams>>,
}

impl Context {
    pub(super) fn new(
        device: Device,
        accelerator: &'static dyn Accelerator,
        memory_bytes: usize,
    ) -> Self {
        let (ring, side_streams) = Default::default();
        Self { device, accelerator, pool: DevicePool::new(memory_bytes), ring, side_streams }
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn accelerator(&self) -> &'static dyn Accelerator {
        self.accelerator
    }

    pub(crate) fn supports(&self, operation: Operation) -> bool {
        self.accelerator.operations().contains(&operation)
    }

    /// Makes the calls that follow on this thread cheaper, until the result is dropped.
    pub(crate) fn enter(&self) -> Result<Entered> {
        self.accelerator.enter()?;
        Ok(Entered { accelerator: self.accelerator, _same_thread: PhantomData })
    }

    /// Allocated on first use, since a direct gather with device ids copies nothing.
    fn ring(&self) -> Result<Arc<Ring>> {
        match &mut *self.ring.lock() {
            Some(ring) => Ok(Arc::clone(ring)),
            none => Ok(Arc::clone(none.insert(Arc::new(Ring::new(self.accelerator)?)))),
        }
    }
}

pub(crate) struct Entered {
    accelerator: &'static dyn Accelerator,
    _same_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.accelerator.leave();
    }
}
