//! Walking a block's rows while prefetching the next.
//!
//! A prefetch that misses in the TLB holds up retirement until its page is found, so only the walks
//! within one reorder window overlap. Narrow rows therefore want the fewest instructions a row, and
//! wide ones, of which a window holds less than one, want their pages asked for in bursts.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::HostRows;
use super::line::{LINE, Prefetcher, prefetch_near};
use crate::Result;
use crate::os::stop;
use crate::tensor::HostIds;

/// Enough to hide the start of a share, when nothing has been prefetched yet.
pub(super) const LEAST_SHARE_BYTES: usize = 128 << 10;
/// A block's rows are kept on the stack.
pub(super) const MOST_BLOCK_IDS: usize = 512;
/// A block is walked once for each tile of a pooled row, and so should fit the second-level cache.
const MOST_BLOCK_BYTES: usize = 256 << 10;
/// What a core reads in about twice the time that memory takes to answer.
const BYTES_AHEAD: usize = 8 << 10;
/// Lines prefetched ahead of the one being copied, unless the prefetcher [is deep](Prefetcher::is_deep).
pub(super) const LINES_AHEAD: usize = 32;
/// How many entries follow those of a block's rows, so that looking ahead needs no bounds check.
/// They are only prefetched, and may be anything.
pub(super) const PADDING: usize = 64;
/// A row's first line is prefetched this much earlier than the rest, to start its page walk.
const TRANSLATION_LEAD: usize = 4;
const BURST_ROWS: usize = 16;
const LEAST_BURST_ROW_BYTES: usize = 1024;

/// How many rows of `row_bytes` to prefetch.
#[inline(always)]
pub(super) fn rows_ahead(row_bytes: usize) -> usize {
    (BYTES_AHEAD / row_bytes.max(1)).clamp(2, PADDING)
}

/// The same stretch of bytes in any row of a table, to be prefetched with the fewest instructions.
#[derive(Clone, Copy)]
pub(super) struct Stretch(HostRows);

impl Stretch {
    #[inline(always)]
    pub(super) fn new(table: HostRows, bytes: Range<usize>) -> Self {
        let start = table.start.wrapping_add(bytes.start);
        Self(HostRows { start, row_bytes: bytes.len(), ..table })
    }

    /// `lines` is how many cache lines it fills, where that is a constant.
    #[inline(always)]
    pub(super) fn ask(self, row: usize, lines: Option<usize>, prefetcher: Prefetcher) {
        let (start, bytes) = (self.0.row(row), self.0.row_bytes);
        prefetcher.chosen_once(
            #[inline(always)]
            move |prefetcher| {
                let Some(lines) = lines else { return prefetcher.ask_for_row(start, bytes) };
                for line in 0..lines {
                    prefetcher.ask(start.wrapping_add(line * LINE));
                }
                // It may end in one more line. Asking twice costs less than finding out.
                prefetcher.ask(start.wrapping_add(bytes).wrapping_sub(1));
            },
        );
    }
}

/// Resolves the ids at `positions` a block at a time, and calls `visit` with each block's positions
/// and rows. The rows end with [`PADDING`], which is those of the next block as far as there is one.
///
/// With no positions, there is one empty block. An error names the lowest bad position.
#[inline(always)]
pub(super) fn for_each_block(
    ids: &HostIds<'_>,
    Range { mut start, end }: Range<usize>,
    row_bytes: usize,
    mut visit: impl FnMut(Range<usize>, &mut [u64]) -> Result<()>,
) -> Result<()> {
    let block_ids = (MOST_BLOCK_BYTES / row_bytes.max(1)).clamp(PADDING, MOST_BLOCK_IDS);
    let mut rows = [MaybeUninit::uninit(); MOST_BLOCK_IDS + PADDING];
    loop {
        stop::check()?;
        let count = block_ids.min(end - start);
        let (rows, known) = (&mut rows[..count + PADDING], (count + PADDING).min(end - start));
        let last = ids.resolve(start, &mut rows[..known])?.last().copied();
        rows[known..].fill(MaybeUninit::new(last.unwrap_or(0)));
        let next = ids.addresses(start + known..end.min(start + known + block_ids));
        let lines = (0..next.end.addr() - next.start.addr()).step_by(LINE);
        lines.for_each(|at| prefetch_near(next.start.wrapping_add(at)));
        // SAFETY: every element has been written.
        visit(start..start + count, unsafe { &mut *(std::ptr::from_mut(rows) as *mut [u64]) })?;
        start += count;
        if start == end {
            return Ok(());
        }
    }
}

/// Calls `copy` with the address of each row, and of the row whose lines it should ask for.
/// `sources` ends with [`PADDING`].
#[inline(always)]
pub(super) fn for_each_row(
    sources: &[*const u8],
    row_bytes: usize,
    prefetcher: Prefetcher,
    mut copy: impl FnMut(*const u8, *const u8),
) {
    let (near, far) = if prefetcher.is_deep() {
        (rows_ahead(row_bytes), rows_ahead(row_bytes))
    } else {
        let near = (LINES_AHEAD * LINE).div_ceil(row_bytes.max(LINE)).min(LINES_AHEAD);
        (near, (TRANSLATION_LEAD * (near + 1)).min(PADDING))
    };
    let rows = &sources[..sources.len() - PADDING];
    for &source in rows.iter().take(near) {
        prefetcher.ask_for_row(source, row_bytes.min(LINES_AHEAD * LINE));
    }
    let windows = sources.windows(PADDING + 1);
    if row_bytes < LEAST_BURST_ROW_BYTES {
        rows.iter().take(far).skip(near).for_each(|&source| prefetcher.ask(source));
        for window in windows {
            prefetcher.ask(window[far]);
            copy(window[0], window[near]);
        }
        return;
    }
    for (index, window) in windows.enumerate() {
        if index % BURST_ROWS == 0 {
            window[near + 1..][..BURST_ROWS].iter().for_each(|&source| prefetcher.ask(source));
        }
        copy(window[0], window[near]);
    }
}
