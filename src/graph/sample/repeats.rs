//! Which edges have the same two ends as an earlier one.
//!
//! Finding them takes longer than the rest of a LABOR draw, so a column's are kept once a draw has
//! needed them. Finding them all in advance would read the whole graph.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::list::List;
use crate::Result;
use crate::backend::cpu::prefetch_near;
use crate::graph::csc::Edges;
use crate::memory::fallible;
use crate::os::stop;

const EMPTY: u32 = u32::MAX;

/// A bit for each edge. A column's first edge is no repeat, so its bit says whether the others are
/// known. Threads that look at one column together set the same bits.
pub(super) struct Repeats(Vec<AtomicU64>);

impl Repeats {
    pub(super) fn new(edges: usize) -> Result<Self> {
        fallible::collect((0..edges / 64 + 2).map(|_| AtomicU64::new(0))).map(Self)
    }

    #[inline]
    pub(super) fn prefetch(&self, at: usize) {
        prefetch_near(self.0.as_ptr().wrapping_add(at / 64).cast());
    }

    /// Sets the bits of a column, unless they are known. `table` is scratch memory.
    ///
    /// Above 2^32 nodes a few other edges count as repeats too, which leaves a draw uniform.
    #[inline]
    pub(super) fn find(
        &self,
        edges: Edges<'_>,
        column: Range<usize>,
        table: &mut List<u32>,
    ) -> Result<()> {
        let (first_word, first_bit) = (&self.0[column.start / 64], 1 << (column.start % 64));
        if first_word.load(Acquire) & first_bit != 0 {
            return Ok(());
        }
        table.set_len(0);
        let slots = table.grow((3 * column.len()).next_power_of_two())?;
        slots.fill(EMPTY);
        for at in column {
            if at.is_multiple_of(1 << 16) {
                stop::check()?;
            }
            if !insert(slots, (edges.get(at)[0] as u32).min(EMPTY - 1)) {
                self.0[at / 64].fetch_or(1 << (at % 64), Relaxed);
            }
        }
        first_word.fetch_or(first_bit, Release);
        Ok(())
    }

    /// The bits of `count` edges, from 1 to 64, at the place `first` in the column at `start`.
    #[inline]
    pub(super) fn among(&self, start: usize, first: usize, count: usize) -> u64 {
        let at = start + first;
        let [low, high] = [0, 1].map(|next| u128::from(self.0[at / 64 + next].load(Relaxed)));
        ((high << 64 | low) >> (at % 64)) as u64 & u64::MAX >> (64 - count) & !u64::from(first == 0)
    }
}

/// Adds `source` to a hash table of a power of two of slots, and returns whether it was new.
#[inline(always)]
fn insert(slots: &mut [u32], source: u32) -> bool {
    let mut at = (u64::from(source).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    loop {
        let slot = &mut slots[at & (slots.len() - 1)];
        if (*slot == EMPTY) | (*slot == source) {
            return std::mem::replace(slot, source) == EMPTY;
        }
        at += 1;
    }
}
