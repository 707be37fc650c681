//! The checksums of rows that were opened without being read.
//!
//! Whoever reads them all later checks them first, so that damage is not copied, and never gets a
//! fresh checksum.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use crc32fast::Hasher;

use crate::os::{lock, stop, threads};
use crate::{Error, Result};

const TASK_BYTES: usize = 4 << 20;
/// How much a small read checks once a check is due. No call then stalls for a large table's sake.
pub(crate) const CHECK_STEP_BYTES: usize = 64 << 20;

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
    /// How many tasks' bytes have been summed, in the high half, and the CRC-32 up to there. It is no
    /// mutex, which a fork could leave locked.
    progress: AtomicU64,
}

impl RecordedSum {
    pub(crate) fn new(path: &Path, header: &[u8], expected: u32) -> Self {
        Self::from_parts((path.into(), crc32fast::hash(header), expected))
    }

    /// What [`from_parts`](Self::from_parts) takes, unless the rows are known to be sound.
    pub(crate) fn to_parts(&self) -> Option<SumParts> {
        (!self.is_sound()).then(|| (self.path.clone(), self.header, self.expected))
    }

    pub(crate) fn from_parts((path, header, expected): SumParts) -> Self {
        Self { path, header, expected, state: UNCHECKED.into(), progress: u64::from(header).into() }
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.state.load(Relaxed) == SOUND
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

    /// Goes on with the check of the `len` bytes of rows, for about `budget` bytes, and takes those
    /// from it. `sum` adds a part of the rows to a hasher. Damage shows when the last part is summed.
    pub(crate) fn verify(
        &self,
        len: usize,
        budget: &mut usize,
        sum: impl Fn(Range<usize>, &mut Hasher) -> Result<()> + Sync,
    ) -> Result<()> {
        if let Some(outcome) = self.outcome() {
            return outcome;
        }
        let (progress, tasks) = (self.progress.load(Relaxed), len.div_ceil(TASK_BYTES));
        let (done, crc) = ((progress >> 32) as usize, progress as u32);
        let count = (tasks - done).min(budget.div_ceil(TASK_BYTES));
        let start_of = |task: usize| len.min((done + task) * TASK_BYTES);
        let parts = Mutex::new(vec![Hasher::new(); count]);
        threads::try_for_each(count, |task| {
            stop::check()?;
            let mut hasher = Hasher::new();
            sum(start_of(task)..start_of(task + 1), &mut hasher)?;
            lock(&parts)[task] = hasher;
            Ok::<(), Error>(())
        })?;
        *budget = budget.saturating_sub(start_of(count) - start_of(0));
        let mut whole = Hasher::new_with_initial(crc);
        lock(&parts).iter().for_each(|part| whole.combine(part));
        let crc = whole.finalize();
        self.progress.fetch_max(((done + count) as u64) << 32 | u64::from(crc), Relaxed);
        if done + count == tasks {
            self.state.store(if crc == self.expected { SOUND } else { DAMAGED }, Relaxed);
        }
        self.outcome().unwrap_or(Ok(()))
    }
}
