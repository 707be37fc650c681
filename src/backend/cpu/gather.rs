//! Sharing a gather out among threads, a block of ids at a time.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Mutex;

use super::InstructionSet;
use super::copy::{Block, copy_block};
use super::line::LINE;
use crate::os::{lock, threads};
use crate::tensor::{HostIds, NO_ROW};
use crate::{Error, Result};

/// A block's addresses are kept on the stack.
const MOST_BLOCK_IDS: usize = 1024;
/// Large enough to hide the start of a block, when nothing has been prefetched yet.
const BLOCK_BYTES: usize = 256 << 10;
/// Less than this is done before another thread would have woken.
const BYTES_PER_THREAD: usize = 256 << 10;
/// A smaller result is better left in the caches for its reader.
const STREAMING_BYTES: usize = 4 << 20;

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

impl HostRows {
    #[inline(always)]
    pub(super) fn row(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * self.row_stride)
    }
}

/// How one gather is divided.
#[derive(Debug, PartialEq, Eq)]
struct Schedule {
    block_ids: usize,
    threads: usize,
    stream: bool,
}

impl Schedule {
    #[inline]
    fn new(ids: usize, row_bytes: usize) -> Self {
        // A narrow row still costs a whole line.
        let cost = row_bytes.max(LINE);
        Self {
            block_ids: (BLOCK_BYTES / cost).clamp(1, MOST_BLOCK_IDS),
            threads: (ids.saturating_mul(cost) / BYTES_PER_THREAD).max(1),
            stream: ids * row_bytes >= STREAMING_BYTES,
        }
    }
}

/// Copies the rows that the ids at `positions` name to the first rows of `out`.
///
/// An error names the lowest bad position, and leaves `out` partly written.
///
/// # Safety
/// `table` must have as many rows as `ids` was told, and nothing may write them meanwhile. `out`
/// must have a row of the same size for each position, which nothing else touches.
#[inline]
pub(crate) unsafe fn gather(
    table: HostRows,
    ids: &HostIds<'_>,
    positions: Range<usize>,
    out: HostRows,
) -> Result<()> {
    let Schedule { block_ids, threads, stream } = Schedule::new(positions.len(), table.row_bytes);
    let first_error = Mutex::new(None::<(usize, Error)>);
    threads::for_each(positions.len().div_ceil(block_ids), threads, |block| {
        let first = block * block_ids;
        let mut rows = [MaybeUninit::uninit(); MOST_BLOCK_IDS];
        let rows = &mut rows[..block_ids.min(positions.len() - first)];
        match ids.resolve(positions.start + first, rows) {
            // SAFETY: `resolve` gives rows of the table, and no two blocks share output rows.
            Ok(rows) => unsafe { copy_rows(&table, rows, &out, first, stream) },
            Err(error) => {
                let mut known = lock(&first_error);
                if known.as_ref().is_none_or(|(lowest, _)| block < *lowest) {
                    *known = Some((block, error));
                }
            }
        }
    });
    let first_error = first_error.into_inner().unwrap_or_default();
    first_error.map_or(Ok(()), |(_, error)| Err(error))
}

/// Copies `rows` of `table`, or zeros for [`NO_ROW`], to `out` from its row `first` on.
#[inline]
unsafe fn copy_rows(table: &HostRows, rows: &[u64], out: &HostRows, first: usize, stream: bool) {
    let row_bytes = table.row_bytes;
    if row_bytes > ZEROS.len() {
        // The hardware prefetches runs this long by itself.
        for (index, &row) in rows.iter().enumerate() {
            let out = out.row(first + index);
            // SAFETY: the caller vouches for both rows.
            unsafe {
                match row {
                    NO_ROW => out.write_bytes(0, row_bytes),
                    row => table.row(row as usize).copy_to_nonoverlapping(out, row_bytes),
                }
            }
        }
        return;
    }
    let mut sources = [MaybeUninit::<*const u8>::uninit(); MOST_BLOCK_IDS];
    for (source, &row) in sources.iter_mut().zip(rows) {
        source.write(match row {
            NO_ROW => ZEROS.as_ptr(),
            row => table.row(row as usize),
        });
    }
    let block = Block {
        // SAFETY: a block has no more rows than the array has room for, so that many were written.
        sources: unsafe { std::slice::from_raw_parts(sources.as_ptr().cast(), rows.len()) },
        row_bytes,
        out: out.row(first),
        out_stride: out.row_stride,
        stream,
    };
    // SAFETY: the caller vouches for the rows, and `ZEROS` is at least a row long.
    unsafe { copy_block(&block, InstructionSet::best()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_batches_stay_on_one_thread_and_in_cache() {
        let small = Schedule::new(256, 400);
        assert!(small.threads == 1 && !small.stream);
        let large = Schedule::new(200_000, 400);
        assert!(large.threads > 64 && large.stream);
        assert_eq!(Schedule::new(3, 1 << 30).block_ids, 1);
    }
}
