//! The hash index from an id to its row. Stores keep it as it is, so none of this may change
//! without a new encoding in `saved.rs`.
//!
//! It is an array of 64-bit slots with linear probing. An id's hash is XXH3-64, with the index's
//! seed, of its UTF-8 text or its 8 little-endian bytes. Probing starts at `hash * slots >> 64`.
//!
//! ```text
//! slot   [ the hash's low 24 bits | row + 1, in 40 bits ]      or 0 if it is empty
//! ```
//!
//! A slot names a row and not an id, so no id is reserved. Its 24 bits of the hash spare nearly
//! every comparison with a wrong id.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::iter::successors;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::held::{Held, prefetch};
use super::list::ListView;
use super::raw::Id;
use crate::Result;
use crate::error::invalid;

const ROW_BITS: u32 = 40;
const ROW_MASK: u64 = (1 << ROW_BITS) - 1;
const MOST_IDS: usize = ROW_MASK as usize;
/// Nearly every id lies within this many slots of where its probing starts.
const WINDOW: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Index {
    pub slots: Held<u64>,
    /// Random, so that nobody can prepare ids that collide.
    pub seed: u64,
}

impl Index {
    /// An empty index for `len` ids. At 14 bytes an id, a search reads under two slots on average.
    pub(super) fn for_len(len: usize) -> Result<Self> {
        if len > MOST_IDS {
            return Err(invalid!("{len} ids are over the limit of a map, {MOST_IDS}"));
        }
        let (slots, seed) = (Held::zeroed(len / 4 * 7 + 16)?, RandomState::new().hash_one(0));
        Ok(Self { slots, seed })
    }

    /// Whether `len` ids leave a fifth of the slots empty. Searches get long beyond that.
    pub(super) fn has_room_for(&self, len: usize) -> bool {
        len <= (self.slots.len() / 5 * 4).min(MOST_IDS)
    }

    #[inline]
    pub(super) fn reader(&self) -> Slots<'_, u64> {
        Slots { slots: &self.slots, seed: self.seed }
    }

    /// The slots, for any number of threads to insert into.
    pub(super) fn writer(&mut self) -> Result<Slots<'_, AtomicU64>> {
        let slots = std::ptr::from_mut(self.slots.reserve(0)?.as_mut_slice());
        // SAFETY: the two types have one layout on 64-bit targets, and the borrow is exclusive.
        Ok(Slots { slots: unsafe { &*(slots as *const [AtomicU64]) }, seed: self.seed })
    }

    /// Takes out those rows of `list`.
    pub(super) fn remove_all(&mut self, rows: &[usize], list: ListView<'_>) -> Result<()> {
        let (slots, mut homes) = (self.writer()?, [0; 32]);
        for rows in rows.chunks(homes.len()) {
            rows.iter().for_each(|&row| list.prefetch(row));
            for (home, &row) in homes.iter_mut().zip(rows) {
                *home = list.get(row).map_or(0, |id| slots.home(slots.hash(id)));
            }
            for &home in &homes[..rows.len()] {
                slots.run_from(home).for_each(|(_, slot)| list.prefetch(row_of(slot)));
            }
            homes.iter().zip(rows).for_each(|(&home, &row)| slots.remove(home, row, list));
        }
        Ok(())
    }
}

pub(super) struct Slots<'a, T> {
    slots: &'a [T],
    seed: u64,
}

impl<T> Slots<'_, T> {
    /// Hashes the id, and prefetches the slots that its probing will read.
    #[inline(always)]
    pub(super) fn hash(&self, id: Id<'_>) -> u64 {
        let hash = id.hash(self.seed);
        prefetch(self.slots, self.home(hash));
        prefetch(self.slots, self.home(hash) + WINDOW - 1);
        hash
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    /// Each slot once, so that a search ends even in a damaged file that has no empty one.
    #[inline(always)]
    fn probes(&self, hash: u64) -> impl Iterator<Item = &T> {
        let (before, from_home) = self.slots.split_at(self.home(hash));
        from_home.iter().chain(before)
    }
}

/// The row of a slot that is not empty, if its bits of the hash are those of `hash`.
#[inline(always)]
fn row_in(slot: u64, hash: u64) -> Option<usize> {
    (slot & !ROW_MASK == hash << ROW_BITS).then(|| row_of(slot))
}

impl Slots<'_, u64> {
    /// The likely row of an id with this hash, without comparing ids. `None` if no id has the hash.
    #[inline(always)]
    pub(super) fn likely_row(&self, hash: u64) -> Option<usize> {
        // A probing loop ends at a branch that the CPU mispredicts, so search the window without
        // one. XOR clears the top bits of just the slots that match the hash, and the minimum finds
        // one.
        let window = self.slots[self.home(hash)..].first_chunk::<WINDOW>();
        match window.and_then(|slots| slots.iter().map(|slot| slot ^ hash << ROW_BITS).min()) {
            Some(row_and_one @ 1..=ROW_MASK) => Some(row_and_one as usize - 1),
            _ => self.find(hash, |_| true),
        }
    }

    /// The first row that may hold an id with this hash and that `is_right` accepts.
    #[inline(always)]
    pub(super) fn find(&self, hash: u64, is_right: impl Fn(usize) -> bool) -> Option<usize> {
        let (mut at, len) = (self.home(hash), self.slots.len());
        for _ in 0..len {
            match self.slots[at] {
                0 => break,
                slot => match row_in(slot, hash) {
                    Some(row) if is_right(row) => return Some(row),
                    _ => at = if at + 1 == len { 0 } else { at + 1 },
                },
            }
        }
        None
    }
}

/// `slot` must not be empty.
#[inline(always)]
fn row_of(slot: u64) -> usize {
    ((slot & ROW_MASK) as usize).wrapping_sub(1)
}

impl Slots<'_, AtomicU64> {
    /// The places and the contents of the slots up to the next empty one.
    #[inline(always)]
    fn run_from(&self, first: usize) -> impl Iterator<Item = (usize, u64)> {
        let next = |&at: &usize| Some(if at + 1 == self.slots.len() { 0 } else { at + 1 });
        let slots = successors(Some(first), next).map(|at| (at, self.slots[at].load(Relaxed)));
        slots.take_while(|&(_, slot)| slot != 0)
    }

    /// Removes `row`, and shifts later slots back so that the gap ends no search early. No other
    /// thread may be using the slots.
    #[inline(always)]
    fn remove(&self, home: usize, row: usize, list: ListView<'_>) {
        let mut run = self.run_from(home);
        let Some((mut gap, _)) = run.find(|&(_, slot)| row_of(slot) == row) else { return };
        for (at, slot) in run {
            let home = list.get(row_of(slot)).map_or(0, |id| self.home(id.hash(self.seed)));
            // A slot may move back into the gap only if that is not before its home, counting with
            // wraparound.
            if at.wrapping_sub(gap) <= at.wrapping_sub(home) {
                self.slots[gap].store(slot, Relaxed);
                gap = at;
            }
        }
        self.slots[gap].store(0, Relaxed);
    }

    /// Inserts `row` of `list`, whose id has this hash, and returns whether the id is new. If
    /// several rows have the same id, the lowest wins, whatever the order of insertion.
    #[inline(always)]
    pub(super) fn insert(&self, hash: u64, row: usize, list: ListView<'_>) -> bool {
        let own = hash << ROW_BITS | (row as u64 + 1);
        for slot in self.probes(hash) {
            let other = match slot.load(Relaxed) {
                0 => slot.compare_exchange(0, own, Relaxed, Relaxed).unwrap_or_else(|taken| taken),
                other => other,
            };
            if other == 0 {
                return true;
            }
            if row_in(other, hash).is_some_and(|other| list.get(other) == list.get(row)) {
                slot.fetch_min(own, Relaxed);
                return false;
            }
        }
        false
    }
}
