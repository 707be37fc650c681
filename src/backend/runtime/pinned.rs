//! Host memory that the driver allocated.

use std::ptr::NonNull;

use crate::Result;
use crate::backend::interface::Accelerator;

/// Its owner must see to it that no queued work uses it by the time that it is dropped.
pub(crate) struct Pinned {
    accelerator: &'static dyn Accelerator,
    start: NonNull<u8>,
}

// SAFETY: it only hands out the address; the users of each part agree among themselves.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub(crate) fn allocate(accelerator: &'static dyn Accelerator, bytes: usize) -> Result<Self> {
        let start = accelerator.allocate_pinned(bytes)?;
        Ok(Self { accelerator, start })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory came from this accelerator, and its owner has waited for the work.
        unsafe { self.accelerator.free_pinned(self.start) };
    }
}
