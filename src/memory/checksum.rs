//! The checksums of rows that were opened without being read.
//!
//! Whoever reads them all later checks them first, so that damage is not copied, and never gets a
//! fresh checksum.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crc32fast::Hasher;

use crate::os::{lock, stop, threads};
use crate::{Error, Result};

const TASK_BYTES: usize = 4 << 20;

/// What a file's rows should sum to.
pub(crate) struct RecordedSum {
    path: PathBuf,
    /// The CRC-32 of what the checksum covers before the rows.
    header: u32,
    expected: u32,
    has_passed: AtomicBool,
}

impl RecordedSum {
    pub(crate) fn new(path: &Path, header: &[u8], expected: u32) -> Self {
        let header = crc32fast::hash(header);
        Self { path: path.into(), header, expected, has_passed: false.into() }
    }

    /// Has `sum` add each part of the `len` bytes of rows to a hasher, unless they passed before.
    pub(crate) fn verify(
        &self,
        len: usize,
        sum: impl Fn(Range<usize>, &mut Hasher) -> Result<()> + Sync,
    ) -> Result<()> {
        if self.has_passed.load(Relaxed) {
            return Ok(());
        }
        let parts = Mutex::new(vec![Hasher::new(); len.div_ceil(TASK_BYTES)]);
        threads::try_for_each(len.div_ceil(TASK_BYTES), |part| {
            stop::check()?;
            let (start, mut hasher) = (part * TASK_BYTES, Hasher::new());
            sum(start..len.min(start + TASK_BYTES), &mut hasher)?;
            lock(&parts)[part] = hasher;
            Ok::<(), Error>(())
        })?;
        let mut whole = Hasher::new_with_initial(self.header);
        lock(&parts).iter().for_each(|part| whole.combine(part));
        if whole.finalize() != self.expected {
            let reason = format!("the data is damaged: its checksum is not {:08x}", self.expected);
            return Err(Error::format(&self.path, reason));
        }
        self.has_passed.store(true, Relaxed);
        Ok(())
    }
}
