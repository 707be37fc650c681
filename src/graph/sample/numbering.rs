//! Numbering a sample's nodes of one type in the order in which they are met.

use super::list::List;
use crate::Result;
use crate::backend::cpu::prefetch_near;
use crate::error::invalid;

const EMPTY: u32 = u32::MAX;
/// A direct table, with a slot for every key, has no collisions. It is used if it has at most this
/// many times the slots of a hash table.
const MOST_SLOTS_PER_HASHED: usize = 8;

/// A node is known by a key: its id, with its subgraph in the bits above if the sample is disjoint.
pub(super) struct Numbering {
    /// The key that has each number.
    keys: List<u64>,
    /// No key is this high.
    key_limit: usize,
    table: Table,
}

/// From keys to numbers. Its size follows the sample's and not the graph's.
enum Table {
    /// Linear probing, in a power of two of slots. Each has a key's low half and its number.
    Hashed(List<[u32; 2]>),
    /// A number for every key.
    Direct(List<u32>),
}

impl Numbering {
    pub(super) fn new(key_limit: usize) -> Self {
        Self { keys: List::default(), key_limit, table: Table::Hashed(List::default()) }
    }

    pub(super) fn keys(&self) -> &[u64] {
        &self.keys
    }

    /// Numbers the seeds by position, before any other call. A repeated seed keeps its first number
    /// for lookups.
    pub(super) fn add_seeds(&mut self, keys: impl ExactSizeIterator<Item = u64>) -> Result<()> {
        check_count(self.keys.len() + keys.len())?;
        self.keys.grow(keys.len())?.iter_mut().zip(keys).for_each(|(to, key)| *to = key);
        Ok(())
    }

    /// Gets ready to look up keys, of which up to `more` may be new.
    pub(super) fn make_room(&mut self, more: usize) -> Result<()> {
        let more = more.min(self.key_limit);
        check_count(self.keys.len() + more)?;
        self.keys.reserve(more + 1)?;
        let wanted = (2 * self.key_limit.min(self.keys.len() + more)).max(2).next_power_of_two();
        if !matches!(&self.table, Table::Hashed(slots) if slots.len() < wanted) {
            return Ok(());
        }
        let (keys, is_wide) = (&self.keys[..], self.is_wide());
        let numbered = keys.iter().zip(0..keys.len() as u32).rev();
        if self.key_limit <= MOST_SLOTS_PER_HASHED * wanted {
            let mut table = List::default();
            let numbers = table.grow(self.key_limit)?;
            numbers.fill(EMPTY);
            numbered.for_each(|(&key, number)| numbers[key as usize] = number);
            self.table = Table::Direct(table);
        } else {
            let mut table = List::default();
            let slots = table.grow(wanted)?;
            slots.fill([EMPTY; 2]);
            for (&key, number) in numbered {
                slots[find(slots, key, is_wide.then_some(keys))] = [key as u32, number];
            }
            self.table = Table::Hashed(table);
        }
        Ok(())
    }

    /// Starts to fetch the slots of `keys`, so that their cache misses overlap.
    #[inline]
    pub(super) fn prefetch(&self, keys: &[u64]) {
        match &self.table {
            Table::Direct(numbers) => {
                let start = numbers.as_ptr();
                keys.iter().for_each(|&key| prefetch_near(start.wrapping_add(key as usize).cast()));
            }
            Table::Hashed(slots) => {
                let (start, len) = (slots.as_ptr(), slots.len());
                keys.iter()
                    .for_each(|&key| prefetch_near(start.wrapping_add(home(key, len)).cast()));
            }
        }
    }

    /// Sets `out` to the numbers of `keys`. Those that are new get the next numbers.
    pub(super) fn number(&mut self, keys: &[u64], out: &mut [u32]) {
        let (mut count, is_wide) = (self.keys.len() as u32, self.is_wide());
        let known = self.keys.capacity_mut();
        // Whether a key is new cannot be predicted, so both cases take the same path: each key is
        // written after the last, and stays there only if it is new.
        let mut settle = |key, slot: &mut u32, known: &mut [u64]| {
            *slot = count.min(*slot);
            known[count as usize] = key;
            count += u32::from(*slot == count);
            *slot
        };
        match &mut self.table {
            Table::Direct(numbers) => {
                let numbers = &mut numbers[..];
                for (&key, out) in keys.iter().zip(out) {
                    *out = settle(key, &mut numbers[key as usize], known);
                }
            }
            Table::Hashed(slots) => {
                let slots = &mut slots[..];
                for (&key, out) in keys.iter().zip(out) {
                    let at = find(slots, key, is_wide.then_some(known));
                    slots[at][0] = key as u32;
                    *out = settle(key, &mut slots[at][1], known);
                }
            }
        }
        self.keys.set_len(count as usize);
    }

    /// The number of `key`, if it has one.
    pub(super) fn get(&self, key: u64) -> Option<u32> {
        let number = match &self.table {
            Table::Direct(numbers) => numbers[key as usize],
            Table::Hashed(slots) => {
                slots[find(slots, key, self.is_wide().then_some(&self.keys))][1]
            }
        };
        (number != EMPTY).then_some(number)
    }

    /// Whether two keys can have the same low half.
    fn is_wide(&self) -> bool {
        self.key_limit > 1 << 32
    }
}

fn check_count(nodes: usize) -> Result<()> {
    match nodes < EMPTY as usize {
        true => Ok(()),
        false => Err(invalid!("{nodes} nodes of one type are too many for one sample")),
    }
}

#[inline(always)]
fn home(key: u64, slots: usize) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - slots.trailing_zeros())) as usize
}

/// The slot that holds `key`, or the empty one where it belongs. Wide keys need `whole_keys`.
#[inline(always)]
fn find(slots: &[[u32; 2]], key: u64, whole_keys: Option<&[u64]>) -> usize {
    let mut at = home(key, slots.len());
    loop {
        let [half, number] = slots[at];
        // One branch for both outcomes that end the search, so that it is nearly always taken.
        if (half ^ key as u32).min(number ^ EMPTY) == 0
            && whole_keys.is_none_or(|keys| keys.get(number as usize).is_none_or(|&k| k == key))
        {
            return at;
        }
        at = (at + 1) & (slots.len() - 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_table_numbers_keys_by_first_appearance() {
        // With the last spacing, all keys have the same low half.
        for spacing in [1, 1 << 20, 1 << 32] {
            let mut random = fastrand::Rng::with_seed(spacing);
            let mut numbering = Numbering::new(500 * spacing as usize);
            let mut expected = vec![7 * spacing, 3 * spacing, 7 * spacing];
            numbering.add_seeds(expected.iter().copied()).unwrap();
            for count in [1, 5, 40, 900] {
                let keys: Vec<_> = (0..count).map(|_| random.u64(0..499) * spacing).collect();
                let mut numbers = vec![0; count];
                numbering.make_room(count).unwrap();
                numbering.number(&keys, &mut numbers);
                for (key, number) in keys.into_iter().zip(numbers) {
                    expected.extend((!expected.contains(&key)).then_some(key));
                    assert_eq!(expected.iter().position(|&k| k == key), Some(number as usize));
                    assert_eq!(numbering.get(key), Some(number));
                }
                assert_eq!((numbering.keys(), numbering.get(499 * spacing)), (&expected[..], None));
            }
        }
    }
}
