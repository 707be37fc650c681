//! The checksums of rows that were opened without being read.
//!
//! Whoever reads them all later checks them first, so that damage is not copied, and never gets a
//! fresh checksum.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crc32fast::Hasher;

use crate::os::{lock, stop, threads};
use crate::{Error, Result};

const TASK_BYTES: usize = 4 << 20;

const UNCHECKED: u8 = 0;
const SOUND: u8 = 1;
const DAMAGED: u8 = 2;

/// A [`RecordedSum`] as plain values, which can be sent to another process.
pub(crate) type SumParts = (PathBuf, u32, u32);

/// What a file's rows should sum to.
pub(crate) struct RecordedSum {
    path: PathBuf,
    /// The CRC-32 of what the checksum covers before the rows.
    header: u32,
    expected: u32,
    state: AtomicU8,
}

impl RecordedSum {
    pub(crate) fn new(path: &Path, header: &[u8], expected: u32) -> Self {
        Self::from_parts((path.into(), crc32fast::hash(header), expected))
    }

    /// What [`from_parts`](Self::from_parts) takes, unless the rows are known to be sound.
    pub(crate) fn to_parts(&self) -> Option<SumParts> {
        (self.state.load(Relaxed) != SOUND).then(|| (self.path.clone(), self.header, self.expected))
    }

    pub(crate) fn from_parts((path, header, expected): SumParts) -> Self {
        Self { path, header, expected, state: UNCHECKED.into() }
    }

    /// What the check found, if it has been made.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        match self.state.load(Relaxed) {
            UNCHECKED => None,
            SOUND => Some(Ok(())),
            _ => {
                let reason =
                    format!("the data is damaged: its checksum is not {:08x}", self.expected);
                Some(Err(Error::format(&self.path, reason)))
            }
        }
    }

    /// Has `sum` add each part of the `len` bytes of rows to a hasher, unless that was done before.
    pub(crate) fn verify(
        &self,
        len: usize,
        sum: impl Fn(Range<usize>, &mut Hasher) -> Result<()> + Sync,
    ) -> Result<()> {
        if let Some(outcome) = self.outcome() {
            return outcome;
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
        self.state.store(if whole.finalize() == self.expected { SOUND } else { DAMAGED }, Relaxed);
        self.outcome().expect("it has been checked")
    }
}
