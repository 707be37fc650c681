//! Checking mapped files against their checksums.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::{Backing, Buffer, Bytes};
use crate::memory::RecordedSum;
use crate::memory::access::BySpan;
use crate::os::fork::PerProcess;
use crate::{Error, Result};

/// The buffers that have checksums, for those who borrow their bytes through a view.
static WITH_CHECKSUMS: PerProcess<BySpan<Bytes>> = PerProcess::new();

pub(super) struct Checksums {
    /// Each file's range of the buffer, and its checksum.
    files: Vec<(Range<usize>, RecordedSum)>,
    /// How many more bytes may be read before every file is checked.
    allowance: AtomicUsize,
    are_all_sound: AtomicBool,
}

impl Buffer {
    /// Gives some ranges of a mapped buffer, counted from its start, their checksums.
    pub(crate) fn record_checksums(&self, sums: Vec<(Range<usize>, RecordedSum)>) {
        let allowance = sums.iter().map(|(bytes, _)| bytes.len()).sum::<usize>().into();
        let sums = Checksums { files: sums, allowance, are_all_sound: false.into() };
        if !sums.files.is_empty() && self.0.checksums.set(sums).is_ok() {
            WITH_CHECKSUMS.get().insert(self.span(0..self.0.len), Arc::downgrade(&self.0));
        }
    }

    /// The checksum of exactly these `addresses`, if they have one.
    pub(crate) fn checksum_of(&self, addresses: Range<usize>) -> Option<&RecordedSum> {
        let [(bytes, sum)] = &self.0.checksums.get()?.files[..] else { return None };
        (addresses == self.addresses() && bytes.len() == addresses.len()).then_some(sum)
    }

    /// Counts `bytes` that are about to be read. Once they add up to the size of the files, those
    /// are checked. After damage has been found, by any call, this always fails.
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
        self.verify_addresses(&self.addresses())?;
        sums.are_all_sound.store(true, Relaxed);
        Ok(())
    }

    /// Checks each file of which `bytes` cover half or more. A smaller part is not worth the read.
    pub(crate) fn verify(&self, bytes: Range<usize>) -> Result<()> {
        let wanted = self.start().addr() + bytes.start..self.start().addr() + bytes.end;
        if self.backing() != Backing::Borrowed {
            return self.verify_addresses(&wanted);
        }
        let mut lenders = WITH_CHECKSUMS.get().find(&self.span(bytes)).into_iter().map(Self);
        lenders.try_for_each(|lender| lender.verify_addresses(&wanted))
    }

    fn verify_addresses(&self, wanted: &Range<usize>) -> Result<()> {
        let Some(sums) = self.0.checksums.get() else { return Ok(()) };
        for (bytes, sum) in &sums.files {
            let (start, len) = (self.start().wrapping_add(bytes.start), bytes.len());
            let shared = wanted.start.max(start.addr())..wanted.end.min(start.addr() + len);
            if shared.len() < len / 2 {
                continue;
            }
            self.while_intact(|| {
                sum.verify(len, |part, hasher| {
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
