//! Memory that grows without a copy.
//!
//! It is one memfd. Growing lengthens the file and maps it again, so the old addresses and the new
//! show the same pages, and work that is queued on the old ones stays right.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::{Buffer, Owner};
use crate::memory::{HUGE_PAGE, Supply};
use crate::os::limits::MemoryLimits;
use crate::{Error, Result};

/// Zeros, of which only the first part has pages yet.
pub(crate) struct Growing {
    supply: Arc<Supply>,
    buffer: Buffer,
    /// Bytes from the start that are known to have their pages.
    taken: usize,
}

impl Growing {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::over(Supply::growable(len.max(1))?, len, 0)
    }

    /// The same bytes, followed by zeros up to `len`.
    pub(crate) fn longer(&self, len: usize) -> Result<Self> {
        Self::over(self.supply.longer(len)?, len, self.taken / HUGE_PAGE * HUGE_PAGE)
    }

    fn over(supply: Supply, len: usize, taken: usize) -> Result<Self> {
        let file = supply.file().metadata().map_err(|error| Error::io("grow a table", error))?;
        let (supply, file_id) = (Arc::new(supply), Some((file.dev(), file.ino())));
        let owner = Owner::Growing(Arc::clone(&supply));
        Ok(Self { buffer: Buffer::new(supply.start(), len, true, file_id, owner), supply, taken })
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Must precede the first use of the first `len` bytes, so that a shortage is an error.
    pub(crate) fn take(&mut self, len: usize) -> Result<()> {
        if len > self.taken {
            let end = len.next_multiple_of(HUGE_PAGE).min(self.buffer.0.len);
            MemoryLimits::now().check(end - self.taken)?;
            self.supply.take_on_every_thread(self.taken..end)?;
            self.taken = end;
        }
        Ok(())
    }
}
