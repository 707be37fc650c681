//! Checking mapped files against their checksums.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::{Backing, Buffer, Bytes};
use crate::memory::access::BySpan;
use crate::memory::{CHECK_STEP_BYTES, RecordedSum};
use crate::os::fork::PerProcess;
use crate::os::limits::MemoryLimits;
use crate::{Error, Result};

/// The buffers that have checksums, for those who borrow their bytes through a view.
static WITH_CHECKSUMS: PerProcess<BySpan<Bytes>> = PerProcess::new();

pub(super) struct Checksums {
    /// Each file's range of the buffer, and its checksum.
    files: Vec<(Range<usize>, RecordedSum)>,
    /// How many more bytes may be read before the check of the files begins.
    allowance: AtomicUsize,
    are_all_sound: AtomicBool,
    fit_in_memory: OnceLock<bool>,
}

impl Checksums {
    /// How much a read of `bytes` checks once the allowance is spent. Files larger than memory get
    /// nothing: the reads may all have been of cached rows, which a check would evict.
    fn budget(&self, bytes: usize) -> usize {
        let fit = self.fit_in_memory.get_or_init(|| {
            let size: usize = self.files.iter().map(|(bytes, _)| bytes.len()).sum();
            size <= CHECK_STEP_BYTES || size <= MemoryLimits::now().available
        });
        if *fit { bytes.max(CHECK_STEP_BYTES) } else { 0 }
    }
}

impl Buffer {
    /// Gives some ranges of a mapped buffer, counted from its start, their checksums.
    pub(crate) fn record_checksums(&self, sums: Vec<(Range<usize>, RecordedSum)>) {
        let allowance = sums.iter().map(|(bytes, _)| bytes.len()).sum::<usize>().into();
        let (are_all_sound, fit_in_memory) = Default::default();
        let sums = Checksums { files: sums, allowance, are_all_sound, fit_in_memory };
        if !sums.files.is_empty() && self.0.checksums.set(sums).is_ok() {
            WITH_CHECKSUMS.get().insert(self.span(0..self.0.len), Arc::downgrade(&self.0));
        }
    }

    /// The checksum of exactly these `addresses`, if they have one.
    pub(crate) fn checksum_of(&self, addresses: Range<usize>) -> Option<&RecordedSum> {
        let [(bytes, sum)] = &self.0.checksums.get()?.files[..] else { return None };
        (addresses == self.addresses() && bytes.len() == addresses.len()).then_some(sum)
    }

    /// Counts `bytes` that are about to be read. Once they add up to the size of the files, each
    /// call checks a part of those. After damage has been found, by any call, this always fails.
    #[inline]
    pub(crate) fn count_read(&self, bytes: impl FnOnce() -> usize) -> Result<()> {
        match self.0.checksums.get() {
            Some(sums) if !sums.are_all_sound.load(Relaxed) => self.use_allowance(sums, bytes()),
            _ => Ok(()),
        }
    }

    fn use_allowance(&self, sums: &Checksums, bytes: usize) -> Result<()> {
        let spend = |left: usize| Some(left.saturating_sub(bytes));
        if sums.allowance.fetch_update(Relaxed, Relaxed, spend).is_ok_and(|left| left > bytes) {
            return Ok(());
        }
        self.verify_addresses(&self.addresses(), sums.budget(bytes))?;
        if sums.files.iter().all(|(_, sum)| sum.is_sound()) {
            sums.are_all_sound.store(true, Relaxed);
        }
        Ok(())
    }

    /// Checks each file of which `bytes` cover half or more. A smaller part is not worth the read.
    pub(crate) fn verify(&self, bytes: Range<usize>) -> Result<()> {
        let wanted = self.start().addr() + bytes.start..self.start().addr() + bytes.end;
        if self.backing() != Backing::Borrowed {
            return self.verify_addresses(&wanted, usize::MAX);
        }
        let mut lenders = WITH_CHECKSUMS.get().find(&self.span(bytes)).into_iter().map(Self);
        lenders.try_for_each(|lender| lender.verify_addresses(&wanted, usize::MAX))
    }

    fn verify_addresses(&self, wanted: &Range<usize>, mut budget: usize) -> Result<()> {
        let Some(sums) = self.0.checksums.get() else { return Ok(()) };
        for (bytes, sum) in &sums.files {
            let (start, len) = (self.start().wrapping_add(bytes.start), bytes.len());
            let shared = wanted.start.max(start.addr())..wanted.end.min(start.addr() + len);
            if shared.len() < len / 2 || budget == 0 && sum.outcome().is_none() {
                continue;
            }
            self.while_intact(|| {
                sum.verify(len, &mut budget, |part, hasher| {
                    let part_start = self.start().wrapping_add(bytes.start + part.start);
                    // SAFETY: the part lies in the mapping, and a file that has a checksum is never
                    // mapped for writing.
                    hasher.update(unsafe { std::slice::from_raw_parts(part_start, part.len()) });
                    Ok(())
                })
            })
            .inspect_err(|error| {
                if matches!(error, Error::Format { .. }) {
                    sums.allowance.store(0, Relaxed);
                }
            })?;
        }
        Ok(())
    }
}
