//! How often training has seen the ids that have no row yet, in bounded memory.
//!
//! There are two generations. A sighting moves its id to the young one, and when that is full the
//! old one is forgotten. Ids are known by their fingerprints.

use std::collections::HashMap;

use crate::memory::fallible;
use crate::{Error, Result};

type Counts = HashMap<u64, u32, foldhash::fast::RandomState>;

/// A fingerprint, its count, and 1 if it is in the old generation or else 0.
pub(super) type Entry = [i64; 3];

#[derive(Default)]
pub(super) struct Sightings {
    young: Counts,
    old: Counts,
}

impl Sightings {
    pub(super) fn count(&self, fingerprint: u64) -> u32 {
        self.young.get(&fingerprint).or_else(|| self.old.get(&fingerprint)).map_or(0, |&n| n)
    }

    /// Reserves memory for `more` calls of [`set`](Self::set).
    pub(super) fn make_room(&mut self, more: usize, limit: usize) -> Result<()> {
        let room = limit.saturating_sub(self.young.len());
        reserve(&mut self.young, more.min(room))?;
        let in_next = more.saturating_sub(room).min(limit).saturating_sub(self.old.len());
        reserve(&mut self.old, in_next)
    }

    pub(super) fn set(&mut self, fingerprint: u64, count: u32, limit: usize) {
        if self.young.len() >= limit && !self.young.contains_key(&fingerprint) {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.old.remove(&fingerprint);
        self.young.insert(fingerprint, count);
    }

    pub(super) fn forget(&mut self, fingerprint: u64) {
        self.young.remove(&fingerprint);
        self.old.remove(&fingerprint);
    }

    /// In the order of their fingerprints.
    pub(super) fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = fallible::with_capacity(self.young.len() + self.old.len())?;
        for (age, counts) in [(0, &self.young), (1, &self.old)] {
            entries.extend(counts.iter().map(|(&id, &count)| [id as i64, count.into(), age]));
        }
        entries.sort_unstable();
        Ok(entries)
    }

    pub(super) fn from_entries(entries: impl Iterator<Item = Entry>) -> Result<Self> {
        let mut all = Self::default();
        for [fingerprint, count, age] in entries {
            let counts = if age == 0 { &mut all.young } else { &mut all.old };
            reserve(counts, 1)?;
            counts.insert(fingerprint as u64, count.clamp(0, u32::MAX.into()) as u32);
        }
        Ok(all)
    }
}

fn reserve(counts: &mut Counts, more: usize) -> Result<()> {
    counts.try_reserve(more).map_err(|error| Error::OutOfMemory {
        needed: (counts.len() + more) * size_of::<(u64, u32)>(),
        reason: error.to_string(),
    })
}
