//! Searching and filling an index, on every thread.
//!
//! Each step of a search misses the cache: the slot, then the row's id, then its text. So ids go in
//! batches, and each step prefetches what the next will read for the whole batch.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::index::Index;
use super::list::ListView;
use super::raw::{Id, Reader};
use crate::Result;
use crate::os::{stop, threads};

/// How many ids are prefetched together.
pub(super) const BATCH: usize = 256;
/// Ids that one thread takes at a time.
pub(super) const TASK: usize = 16 * BATCH;
/// The row of an id that the map does not hold.
pub(crate) const UNKNOWN: i64 = -1;

/// Calls `visit` with the first position and the ids of each batch.
#[inline(always)]
pub(super) fn for_each_batch<'a>(
    ids: &Reader<'a>,
    positions: Range<usize>,
    mut visit: impl FnMut(usize, &[Id<'a>]) -> Result<()>,
) -> Result<()> {
    let mut batch = [Id::Integer(0); BATCH];
    for first in positions.clone().step_by(BATCH) {
        if first.is_multiple_of(TASK) {
            stop::check()?;
        }
        let batch = &mut batch[..BATCH.min(positions.end - first)];
        ids.read(first, batch);
        visit(first, batch)?;
    }
    Ok(())
}

/// Fills `rows` with the rows of the ids from position `first` on, or [`UNKNOWN`], and says
/// whether all were known.
pub(super) fn find_all(
    index: &Index,
    list: ListView<'_>,
    ids: &Reader<'_>,
    first: usize,
    rows: &mut [i64],
) -> Result<bool> {
    let all_known = AtomicBool::new(true);
    threads::for_each_chunk(rows, TASK, |task, rows| {
        let start = first + task * TASK;
        // It fails only when the call is asked to stop, which is checked again below.
        let _ = for_each_batch(ids, start..start + rows.len(), |first, batch| {
            find_batch(index, list, batch, &mut rows[first - start..][..batch.len()]);
            Ok(())
        });
        if rows.contains(&UNKNOWN) {
            all_known.store(false, Relaxed);
        }
    });
    stop::check().map(|()| all_known.into_inner())
}

#[inline(always)]
fn find_batch(index: &Index, list: ListView<'_>, ids: &[Id<'_>], rows: &mut [i64]) {
    let (slots, mut hashes) = (index.reader(), [0; BATCH]);
    let as_row = |found: Option<usize>| found.map_or(UNKNOWN, |row| row as i64);
    for (hash, &id) in hashes.iter_mut().zip(ids) {
        *hash = slots.hash(id);
    }
    for (row, &hash) in rows.iter_mut().zip(&hashes) {
        *row = as_row(slots.likely_row(hash).inspect(|&row| list.prefetch(row)));
    }
    list.prefetch_text(rows.iter().map(|&row| row as usize));
    for ((row, &hash), &id) in rows.iter_mut().zip(&hashes).zip(ids) {
        if *row != UNKNOWN && list.get(*row as usize) != Some(id) {
            *row = as_row(slots.find(hash, |row| list.get(row) == Some(id)));
        }
    }
}

/// Inserts `rows` of `list` into `index`, which has room, and returns whether all their ids were
/// new.
pub(super) fn insert_all(
    index: &mut Index,
    list: ListView<'_>,
    rows: Range<usize>,
) -> Result<bool> {
    insert_each(index, list, rows.len(), |number| Some(rows.start + number))
}

/// Like [`insert_all`], for the rows that `row_at` gives for the numbers below `count`.
pub(super) fn insert_each(
    index: &mut Index,
    list: ListView<'_>,
    count: usize,
    row_at: impl Fn(usize) -> Option<usize> + Sync,
) -> Result<bool> {
    let (slots, all_new) = (index.writer()?, AtomicBool::new(true));
    threads::try_for_each(count.div_ceil(TASK), |task| {
        let (end, mut hashes) = (count.min((task + 1) * TASK), [0; BATCH]);
        for first in (task * TASK..end).step_by(BATCH) {
            let rows = (first..end.min(first + BATCH)).filter_map(&row_at);
            for (hash, row) in hashes.iter_mut().zip(rows.clone()) {
                *hash = list.get(row).map_or(0, |id| slots.hash(id));
            }
            for (&hash, row) in hashes.iter().zip(rows) {
                if !slots.insert(hash, row, list) {
                    all_new.store(false, Relaxed);
                }
            }
        }
        stop::check()
    })?;
    Ok(all_new.into_inner())
}
