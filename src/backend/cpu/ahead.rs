//! Walking a block's rows while asking for those to come.
//!
//! A prefetch that misses in the TLB holds up retirement until its page is found, so only the walks
//! within one reorder window overlap. Narrow rows therefore want the fewest instructions a row, and
//! wide ones, of which a window holds less than one, want their pages asked for in bursts.

use super::line::{LINE, Prefetcher};

/// Lines asked for ahead of the one being copied: enough to cover memory's latency.
pub(super) const LINES_AHEAD: usize = 32;
/// How many addresses follow those of a block's rows, so that looking ahead needs no bounds check.
/// They are only prefetched, and may be anything.
pub(super) const PADDING: usize = 64;
/// A row's first line is asked for this much earlier than the rest, to have its page found by then.
const TRANSLATION_LEAD: usize = 4;
const BURST_ROWS: usize = 16;
const LEAST_BURST_ROW_BYTES: usize = 1024;

/// Calls `copy` with the address of each row, and of the row whose lines it should ask for.
/// `sources` ends with [`PADDING`].
#[inline(always)]
pub(super) fn for_each_row(
    sources: &[*const u8],
    row_bytes: usize,
    prefetcher: Prefetcher,
    mut copy: impl FnMut(*const u8, *const u8),
) {
    let near = (LINES_AHEAD * LINE).div_ceil(row_bytes.max(LINE)).min(LINES_AHEAD);
    let far = (TRANSLATION_LEAD * (near + 1)).min(PADDING);
    let rows = &sources[..sources.len() - PADDING];
    for &source in rows.iter().take(near) {
        let head = row_bytes.min(LINES_AHEAD * LINE);
        (0..head).step_by(LINE).for_each(|at| prefetcher.ask(source.wrapping_add(at)));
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
