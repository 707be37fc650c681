//! Sharing a gather out among threads, a block of ids at a time.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::InstructionSet;
use super::ahead::{LEAST_SHARE_BYTES, MOST_BLOCK_IDS, PADDING, for_each_block};
use super::convert::{self, convert_block};
use super::copy::{self, copy_block};
use super::line::{LINE, streams_slowly};
use crate::Result;
use crate::os::threads::{self, Shares};
use crate::tensor::{Conversion, HostIds, HostTensor, NO_ROW};

/// A smaller result is better left in the caches for its reader.
const STREAMING_BYTES: usize = 16 << 20;
const STREAMING_BYTES_FOR_A_DEVICE: usize = 256 << 10;

/// Streaming spares a third of the memory traffic. From about this many threads on, that is worth
/// more than the speed of a core that streams slowly.
const THREADS_THAT_FILL_MEMORY: usize = 12;

/// The source for ids that name no row. Wider rows than this are copied one by one.
static ZEROS: [u8; 16 << 10] = [0; 16 << 10];

/// Rows in host memory.
#[derive(Clone, Copy)]
pub(crate) struct HostRows {
    pub start: *mut u8,
    pub row_bytes: usize,
    pub row_stride: usize,
}

// SAFETY: it is only an address; the functions that use it say who may touch which rows.
unsafe impl Sync for HostRows {}
// SAFETY: as above.
unsafe impl Send for HostRows {}

impl HostRows {
    /// Any index gives an address that may be prefetched.
    #[inline(always)]
    pub(super) fn row(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index.wrapping_mul(self.row_stride))
    }
}

impl From<&HostTensor> for HostRows {
    #[inline]
    fn from(table: &HostTensor) -> Self {
        Self {
            start: table.as_ptr(),
            row_bytes: table.layout().row_bytes(),
            row_stride: table.layout().row_stride(),
        }
    }
}

/// A table, and what is to be made of each row.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub table: HostRows,
    pub conversion: Option<Conversion>,
    /// The byte of a whole result row at which the output's rows start. They may also end early.
    pub first_byte: usize,
    /// Only a device will read the result, so it need not stay in the CPU's caches.
    pub is_for_device: bool,
}

#[inline]
fn should_stream(result_bytes: usize, is_for_device: bool) -> bool {
    result_bytes >= if is_for_device { STREAMING_BYTES_FOR_A_DEVICE } else { STREAMING_BYTES }
        && (!streams_slowly() || threads::count() >= THREADS_THAT_FILL_MEMORY)
}

/// Copies the rows that the ids at `positions` name to the first rows of `out`.
///
/// An error names the lowest bad position, and leaves `out` partly written.
///
/// # Safety
/// The table must have as many rows as `ids` was told, and nothing may write them meanwhile. `out`
/// must have a row for each position, which nothing else touches: whole elements of a result row.
#[inline]
pub(crate) unsafe fn gather(
    source: Source,
    ids: &HostIds<'_>,
    positions: Range<usize>,
    out: HostRows,
) -> Result<()> {
    // A narrow row still costs a whole line.
    let (count, cost) = (positions.len(), out.row_bytes.max(LINE));
    let stream = should_stream(count * out.row_bytes, source.is_for_device);
    let ids = &ids.slice(positions);
    threads::for_bytes(count.saturating_mul(cost), |threads| {
        let shares = Shares::new(count, LEAST_SHARE_BYTES / cost, threads);
        threads::try_for_each_on(shares.count(), threads, |share| {
            for_each_block(ids, shares.get(share), cost, |block, rows| {
                let out = HostRows { start: out.row(block.start), ..out };
                // SAFETY: they are rows of the table, and no two blocks share output rows.
                unsafe { fill_rows(&source, rows, out, stream) };
                Ok(())
            })
        })
    })
}

/// Makes the rows of `out` from `rows` of the table, or from zeros for [`NO_ROW`].
///
/// # Safety
/// Up to their [`PADDING`], `rows` must be readable rows of the table, and `out` writable for as many.
#[inline]
unsafe fn fill_rows(source: &Source, rows: &[u64], out: HostRows, stream: bool) {
    let HostRows { start, row_bytes, row_stride: out_stride } = out;
    let is_short_copy = source.conversion.is_none() && row_bytes <= ZEROS.len();
    let zeros = if is_short_copy { ZEROS.as_ptr() } else { std::ptr::null() };
    let skipped = if source.conversion.is_none() { source.first_byte } else { 0 };
    let mut sources = [MaybeUninit::<*const u8>::uninit(); MOST_BLOCK_IDS + PADDING];
    for (address, &row) in sources.iter_mut().zip(rows) {
        address.write(match row {
            NO_ROW => zeros,
            row => source.table.row(row as usize).wrapping_add(skipped),
        });
    }
    // SAFETY: that many were just written.
    let sources: &[*const u8] =
        unsafe { std::slice::from_raw_parts(sources.as_ptr().cast(), rows.len()) };
    let instructions = InstructionSet::best();

    // SAFETY: the caller checked the table's rows and lent the output's, and `ZEROS` is used only if long enough.
    unsafe {
        if let Some(whole) = source.conversion {
            let conversion = Conversion { elements: row_bytes / whole.to.size(), ..whole };
            let skip = source.first_byte / whole.to.size();
            convert_block(
                convert::Block { sources, conversion, skip, out: start, out_stride },
                instructions,
            );
        } else if is_short_copy {
            copy_block(
                &copy::Block { sources, row_bytes, out: start, out_stride, stream },
                instructions,
            );
        } else {
            // The hardware prefetches runs this long by itself.
            for (index, source) in sources[..rows.len() - PADDING].iter().enumerate() {
                match source.is_null() {
                    true => out.row(index).write_bytes(0, row_bytes),
                    false => source.copy_to_nonoverlapping(out.row(index), row_bytes),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_results_leave_the_cache() {
        assert!(!should_stream(4 << 20, false) && !should_stream(512, true));
        assert!(streams_slowly() || should_stream(80 << 20, false) && should_stream(4 << 20, true));
    }
}
