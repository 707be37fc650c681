//! Writing rows by id.

use super::HostRows;
use super::line::prefetch;
use crate::os::threads;
use crate::tensor::NO_ROW;

/// Every thread reads all the ids, so each must have enough to write to be worth that.
const BYTES_PER_THREAD: usize = 1 << 20;
const ROWS_AHEAD: usize = 16;

/// Copies row `i` of `values` to row `rows[i]` of `table`, skipping [`NO_ROW`].
///
/// Each table row belongs to one thread, which takes the ids in order, so of repeated ids the last
/// wins, whole.
///
/// # Safety
/// `rows` must be rows of `table`, which nothing else touches meanwhile. `values` must have a row of
/// the same size for each, outside the table.
pub(crate) unsafe fn scatter(table: HostRows, rows: &[u64], values: HostRows) {
    let parts = match rows.len().saturating_mul(table.row_bytes) / BYTES_PER_THREAD {
        0 | 1 => 1,
        worthwhile => worthwhile.min(threads::count()),
    };
    let (table, values) = (&table, &values);
    threads::for_each(parts, parts, |part| {
        let is_mine = |row: u64| row != NO_ROW && owner(row, parts) == part;
        for (index, &row) in rows.iter().enumerate().filter(|&(_, &row)| is_mine(row)) {
            if let Some(&ahead) = rows.get(index + ROWS_AHEAD).filter(|&&row| row != NO_ROW) {
                prefetch(table.row(ahead as usize));
            }
            // SAFETY: the caller vouches for both rows, and no other thread has this table row.
            unsafe {
                values.row(index).copy_to_nonoverlapping(table.row(row as usize), table.row_bytes)
            };
        }
    });
}

/// Spreads runs of 16 rows evenly whatever the ids' pattern; runs, so that threads share few lines.
fn owner(row: u64, parts: usize) -> usize {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let hash = (row / 16).wrapping_mul(GOLDEN_RATIO) >> 32;
    ((hash * parts as u64) >> 32) as usize
}
