//! Each operation as the CPU does it. This form serves host ids, and every device that lacks the
//! operation or cannot reach the table.

mod read;
mod write;

use std::ops::Range;

pub(crate) use self::read::{RunReader, gather_piece, read};
pub(crate) use self::write::{HostWrite, PreparedWrite};
use super::bags::{BagLayout, HostBags, Offsets, Weights};
use super::work::{InputAt, Inputs, Work};
use crate::Result;
use crate::tensor::HostIds;

/// A narrow row still costs a whole cache line.
const LEAST_ROW_COST: usize = 64;

/// A part's ids and inputs. Whoever makes one keeps the inputs readable for as long as it lives, with
/// the sizes that they state.
#[derive(Clone, Copy)]
pub(crate) struct HostOperands<'a> {
    pub ids: HostIds<'a>,
    pub inputs: Inputs<InputAt<*mut u8>>,
}

// SAFETY: the inputs are only read.
unsafe impl Sync for HostOperands<'_> {}

impl<'a> HostOperands<'a> {
    fn offsets(&self) -> Option<HostIds<'a>> {
        let InputAt { start, dtype, len, .. } = self.inputs.offsets?;
        // SAFETY: offsets are contiguous integers, which are readable for as long as the ids.
        Some(unsafe { HostIds::offsets(start, len, dtype, self.ids.len()) })
    }

    /// Copies and checks the offsets, so that nothing can change them meanwhile.
    fn bags(&self, layout: &BagLayout) -> Result<HostBags<'a>> {
        let (offsets, positions) = match self.offsets() {
            Some(offsets) => Offsets::read(offsets, layout),
            None => Offsets::even(layout),
        }?;
        let weights = self.inputs.weights.map(|InputAt { start, dtype, len, .. }| {
            // SAFETY: the weights are contiguous, and that many are readable for as long as the ids.
            let all = unsafe { std::slice::from_raw_parts(start, len * dtype.size()) };
            Weights::read(dtype, &all[positions.start * dtype.size()..positions.end * dtype.size()])
        });
        let BagLayout { mode, padding_row, .. } = *layout;
        let weights = weights.transpose()?;
        Ok(HostBags { ids: self.ids.slice(positions), offsets, weights, mode, padding_row })
    }

    /// The error for the first bad offset or id that `work` would meet, if there is one.
    #[inline]
    pub(crate) fn check(&self, work: &Work) -> Result<()> {
        match work.bags() {
            Some(layout) => self.bags(layout)?.ids.check(),
            None => self.ids.check(),
        }
    }

    /// Checks the offsets of all the bags that `some` are among.
    pub(crate) fn check_all_offsets(&self, some: &BagLayout) -> Result<()> {
        let all = BagLayout { first: 0, count: some.total, ..*some };
        self.offsets().map_or(Ok(()), |offsets| Offsets::read(offsets, &all).map(drop))
    }

    /// How many of the ids `work` takes, if the offsets are right.
    pub(crate) fn id_count(&self, work: &Work) -> usize {
        work.bags().map_or(self.ids.len(), |bags| bags.estimate_ids(self.offsets()))
    }

    /// About how many bytes `work` moves, on a table with rows of `row_bytes`.
    pub(crate) fn cost(&self, work: &Work, row_bytes: usize) -> usize {
        let rows = self.id_count(work) + work.bags().map_or(0, |bags| bags.count / 2);
        rows.saturating_mul(row_bytes.max(LEAST_ROW_COST))
    }

    /// The gather or the pooling that makes only these `rows` of `work`'s output.
    #[inline]
    pub(crate) fn for_rows(&self, work: &Work, rows: Range<usize>) -> (Work, Self) {
        match *work {
            Work::Pool(conversion, bags) => (Work::Pool(conversion, bags.only(rows)), *self),
            work => (work, Self { ids: self.ids.slice(rows), ..*self }),
        }
    }
}
