//! Checking mapped files against their checksums.

use std::ops::Range;
use std::sync::Arc;

use super::{Backing, Buffer, Bytes};
use crate::Result;
use crate::memory::RecordedSum;
use crate::memory::access::BySpan;
use crate::os::fork::PerProcess;

/// The buffers that have checksums, for those who borrow their bytes through a view.
static WITH_CHECKSUMS: PerProcess<BySpan<Bytes>> = PerProcess::new();

impl Buffer {
    /// Gives some ranges of a mapped buffer, counted from its start, their checksums.
    pub(crate) fn record_checksums(&self, sums: Vec<(Range<usize>, RecordedSum)>) {
        if !sums.is_empty() && self.0.checksums.set(sums).is_ok() {
            WITH_CHECKSUMS.get().insert(self.span(0..self.0.len), Arc::downgrade(&self.0));
        }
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
        for (bytes, sum) in self.0.checksums.get().into_iter().flatten() {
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
            })?;
        }
        Ok(())
    }
}
