//! A cache of rows within a fixed number of bytes, its index included.
//!
//! The policy is S3-FIFO (Yang and others, SOSP 2023). A new row is on probation in a small queue,
//! and reaches the main one only if it is used again, there or soon after. A scan thus passes
//! through without displacing the rows that matter. Prefetched rows, here called announced, wait in
//! a third queue, so that the prefetch does not count as a use.

use std::io;

use memmap2::MmapMut;

use super::unforked_pages;

const MOST_USES: u8 = 3;
/// A slot, its bucket and its ghost.
const INDEX_BYTES_PER_ROW: usize = size_of::<Slot>() + 2 * size_of::<u32>();

/// Each is a ring of slots through the sentinel with its number.
#[derive(Clone, Copy, PartialEq)]
enum Fifo {
    Probation,
    Main,
    Announced,
}

const FIFOS: [Fifo; 3] = [Fifo::Probation, Fifo::Main, Fifo::Announced];
/// Ends a bucket's chain. Slot 0 is a sentinel, so no row has it.
const END: u32 = 0;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Filled,
    /// Announced, and nobody has begun to read it.
    Wanted,
    ReadingAhead,
    /// Left to the gather that needs it.
    Empty,
}

#[derive(Clone, Copy)]
struct Slot {
    row: u64,
    same_bucket: u32,
    older: u32,
    newer: u32,
    /// The clock when it joined its queue.
    joined: u32,
    queue: Fifo,
    state: State,
    uses: u8,
}

pub(super) enum Lookup<'a> {
    Hit(&'a [u8]),
    /// It is being read ahead right now.
    Coming,
    Miss,
}

pub(super) struct Cache {
    capacity: usize,
    row_bytes: usize,
    rows: MmapMut,
    slots: Vec<Slot>,
    buckets: Vec<u32>,
    /// Fingerprints of rows that lately failed their probation.
    ghosts: Vec<u32>,
    lengths: [usize; FIFOS.len()],
    /// Counts the rows admitted.
    clock: u32,
}

impl Cache {
    /// How many rows fit `budget` bytes.
    pub(super) fn capacity_for(budget: usize, row_bytes: usize) -> usize {
        (budget / (row_bytes + INDEX_BYTES_PER_ROW)).min(i32::MAX as usize)
    }

    pub(super) fn bytes_for(capacity: usize, row_bytes: usize) -> usize {
        capacity * (row_bytes + INDEX_BYTES_PER_ROW)
    }

    /// Takes memory only as it fills.
    pub(super) fn new(capacity: usize, row_bytes: usize) -> io::Result<Self> {
        let rows = unforked_pages(capacity * row_bytes)?;
        // Best effort: a kernel without huge pages refuses it.
        let _ = rows.advise(memmap2::Advice::HugePage);
        let mut slots = Vec::new();
        slots.try_reserve_exact(FIFOS.len() + capacity)?;
        slots.extend(FIFOS.map(|queue| Slot::alone(queue as u32, queue)));
        let zeros =
            || bytemuck::try_zeroed_vec(capacity.max(1)).or(Err(io::ErrorKind::OutOfMemory));
        let (buckets, ghosts) = (zeros()?, zeros()?);
        Ok(Self { capacity, row_bytes, rows, slots, buckets, ghosts, lengths: [0; 3], clock: 0 })
    }

    /// Looks a row up, which counts as a use. After a miss the caller must read the row: any
    /// read-ahead that has not begun is cancelled.
    pub(super) fn get(&mut self, row: u64) -> Lookup<'_> {
        let Some(index) = self.find(row) else { return Lookup::Miss };
        let slot = &mut self.slots[index];
        match (slot.state, slot.queue) {
            (State::ReadingAhead, _) => return Lookup::Coming,
            (State::Wanted | State::Empty, _) => {
                slot.state = State::Empty;
                return Lookup::Miss;
            }
            (State::Filled, Fifo::Announced) => self.settle(index),
            (State::Filled, _) => slot.uses = MOST_USES.min(slot.uses + 1),
        }
        Lookup::Hit(self.bytes(index))
    }

    /// Keeps a row that a gather has read.
    pub(super) fn put(&mut self, row: u64, bytes: &[u8]) {
        let Some(index) = self.find(row).or_else(|| self.admit(row)) else { return };
        self.fill(index, bytes);
        if self.slots[index].queue == Fifo::Announced {
            self.settle(index);
        }
    }

    /// The most rows that may await their use at once.
    pub(super) fn most_announced(&self) -> usize {
        self.capacity / 2
    }

    /// Keeps room for a row until it is used. Returns whether it has yet to be read.
    pub(super) fn announce(&mut self, row: u64) -> bool {
        let Some(index) = self.find(row).or_else(|| self.admit(row)) else { return false };
        let slot = &mut self.slots[index];
        if slot.state == State::Empty {
            slot.state = State::Wanted;
        }
        let wanted = slot.state == State::Wanted;
        match slot.queue {
            Fifo::Main => self.requeue(index, Fifo::Main),
            Fifo::Announced => self.requeue(index, Fifo::Announced),
            Fifo::Probation => {
                // It has been used once, so its next use promotes it to the main queue.
                slot.uses = 1;
                self.requeue(index, Fifo::Announced);
            }
        }
        wanted
    }

    /// Returns whether an announced row is still wanted; if so, [`end_read_ahead`] must follow.
    ///
    /// [`end_read_ahead`]: Self::end_read_ahead
    pub(super) fn begin_read_ahead(&mut self, row: u64) -> bool {
        let index = self.find(row).filter(|&index| self.slots[index].state == State::Wanted);
        index.map(|index| self.slots[index].state = State::ReadingAhead).is_some()
    }

    /// `bytes` is `None` if the read failed.
    pub(super) fn end_read_ahead(&mut self, row: u64, bytes: Option<&[u8]>) {
        let index = self.find(row).filter(|&index| self.slots[index].state == State::ReadingAhead);
        match (index, bytes) {
            (Some(index), Some(bytes)) => self.fill(index, bytes),
            (Some(index), None) => self.slots[index].state = State::Empty,
            (None, _) => {}
        }
    }

    fn bytes(&mut self, index: usize) -> &mut [u8] {
        &mut self.rows[(index - FIFOS.len()) * self.row_bytes..][..self.row_bytes]
    }

    fn fill(&mut self, index: usize, bytes: &[u8]) {
        self.bytes(index).copy_from_slice(bytes);
        self.slots[index].state = State::Filled;
    }

    /// A row's bucket, which is also the place of its ghost, and its fingerprint.
    fn hash(&self, row: u64) -> (usize, u32) {
        let mixed = u128::from(row ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        let hash = (mixed as u64 ^ (mixed >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (((hash >> 32) as usize * self.buckets.len()) >> 32, hash as u32 | 1)
    }

    fn find(&self, row: u64) -> Option<usize> {
        let mut index = self.buckets[self.hash(row).0];
        while index != END && self.slots[index as usize].row != row {
            index = self.slots[index as usize].same_bucket;
        }
        (index != END).then_some(index as usize)
    }

    /// Gives a new row an empty slot among the announced. `None` if the cache holds nothing.
    fn admit(&mut self, row: u64) -> Option<usize> {
        let (bucket, fingerprint) = self.hash(row);
        let uses = u8::from(self.ghosts[bucket] == fingerprint);
        let mut index = self.slots.len();
        if self.capacity == 0 {
            return None;
        } else if index < FIFOS.len() + self.capacity {
            self.slots.push(Slot::alone(index as u32, Fifo::Announced));
        } else {
            index = self.evict();
        }
        let same_bucket = std::mem::replace(&mut self.buckets[bucket], index as u32);
        self.slots[index] =
            Slot { row, same_bucket, uses, state: State::Empty, ..self.slots[index] };
        self.clock = self.clock.wrapping_add(1);
        self.link(index, Fifo::Announced);
        Some(index)
    }

    /// Takes one row out of the full cache, and returns its slot.
    fn evict(&mut self) -> usize {
        loop {
            let queue = self.queue_to_shorten();
            let index = self.oldest(queue);
            let Slot { row, uses, same_bucket, .. } = self.slots[index];
            if uses > 0 && queue != Fifo::Announced {
                self.slots[index].uses = if queue == Fifo::Main { uses - 1 } else { 0 };
                self.requeue(index, Fifo::Main);
                continue;
            }
            self.unlink(index);
            let (bucket, fingerprint) = self.hash(row);
            if queue == Fifo::Probation {
                self.ghosts[bucket] = fingerprint;
            }
            let mut before = self.buckets[bucket] as usize;
            if before == index {
                self.buckets[bucket] = same_bucket;
                return index;
            }
            while self.slots[before].same_bucket as usize != index {
                before = self.slots[before].same_bucket as usize;
            }
            self.slots[before].same_bucket = same_bucket;
            return index;
        }
    }

    fn queue_to_shorten(&self) -> Fifo {
        let [probation, main, announced] = self.lengths;
        // A row that has waited while the whole cache could turn over is not going to be used.
        let waited = self.clock.wrapping_sub(self.slots[self.oldest(Fifo::Announced)].joined);
        if announced > self.most_announced() || announced > 0 && waited as usize > self.capacity {
            Fifo::Announced
        } else if probation > self.capacity / 10 || main == 0 {
            Fifo::Probation
        } else {
            Fifo::Main
        }
    }

    /// Moves an announced row at its first use: to the main queue if it was used before, else to
    /// probation.
    fn settle(&mut self, index: usize) {
        let known = std::mem::take(&mut self.slots[index].uses) > 0;
        self.requeue(index, if known { Fifo::Main } else { Fifo::Probation });
    }

    fn oldest(&self, queue: Fifo) -> usize {
        self.slots[queue as usize].newer as usize
    }

    fn requeue(&mut self, index: usize, queue: Fifo) {
        self.unlink(index);
        self.link(index, queue);
    }

    fn link(&mut self, index: usize, queue: Fifo) {
        let older = std::mem::replace(&mut self.slots[queue as usize].older, index as u32);
        self.slots[older as usize].newer = index as u32;
        let slot = &mut self.slots[index];
        (slot.older, slot.newer, slot.queue, slot.joined) =
            (older, queue as u32, queue, self.clock);
        self.lengths[queue as usize] += 1;
    }

    fn unlink(&mut self, index: usize) {
        let Slot { older, newer, queue, .. } = self.slots[index];
        self.slots[older as usize].newer = newer;
        self.slots[newer as usize].older = older;
        self.lengths[queue as usize] -= 1;
    }
}

impl Slot {
    fn alone(index: u32, queue: Fifo) -> Self {
        let (older, newer, state) = (index, index, State::Empty);
        Self { row: 0, same_bucket: END, older, newer, joined: 0, queue, state, uses: 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Gathers `rows`, each of which holds its own number, and counts the hits.
    fn hits(cache: &mut Cache, rows: Range<u64>) -> usize {
        let hit = |&row: &u64| match cache.get(row) {
            Lookup::Hit(bytes) => {
                assert_eq!(bytes, row.to_ne_bytes());
                true
            }
            _ => {
                cache.put(row, &row.to_ne_bytes());
                false
            }
        };
        rows.filter(hit).count()
    }

    fn read_ahead(cache: &mut Cache, rows: Range<u64>) {
        for row in rows {
            if cache.announce(row) && cache.begin_read_ahead(row) {
                cache.end_read_ahead(row, Some(&row.to_ne_bytes()));
            }
        }
    }

    #[test]
    fn a_scan_spares_the_rows_that_were_used_twice_even_if_it_is_announced() {
        let mut cache = Cache::new(1000, 8).unwrap();
        assert_eq!((hits(&mut cache, 0..500), hits(&mut cache, 0..500)), (0, 500));
        assert_eq!(hits(&mut cache, 1000..50_000), 0);
        for start in (50_000..90_000).step_by(300) {
            read_ahead(&mut cache, start..start + 300);
            assert_eq!(hits(&mut cache, start..start + 300), 300);
        }
        assert_eq!(hits(&mut cache, 0..500), 500);
    }

    #[test]
    fn new_favourites_displace_old_ones_and_hints_that_came_to_nothing() {
        let mut cache = Cache::new(1000, 8).unwrap();
        (0..3).for_each(|_| _ = hits(&mut cache, 0..900));
        read_ahead(&mut cache, 5000..5500);
        (0..12).for_each(|_| _ = hits(&mut cache, 1000..1800));
        assert_eq!(hits(&mut cache, 1000..1800), 800);
    }

    #[test]
    fn any_sequence_of_calls_gives_each_row_its_own_bytes() {
        let mut random = fastrand::Rng::with_seed(8);
        for capacity in [0, 1, 2, 3, 11, 64] {
            let mut cache = Cache::new(capacity, 8).unwrap();
            for _ in 0..20_000 {
                let row = random.u64(..100);
                match random.u8(..6) {
                    0 => _ = cache.announce(row),
                    1 => _ = cache.begin_read_ahead(row),
                    2 => cache.end_read_ahead(row, random.bool().then_some(&row.to_ne_bytes())),
                    _ => _ = hits(&mut cache, row..row + 1),
                }
                assert!(cache.lengths.iter().sum::<usize>() <= capacity);
            }
        }
    }
}
