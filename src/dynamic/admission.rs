//! A lookup in training: counting unknown ids, giving them rows, and making room for them.

use super::contents::{Contents, Exchange};
use super::first_values;
use super::holds::{Claim, known};
use crate::error::invalid;
use crate::ids::{IdList, Reader, UNKNOWN};
use crate::memory::fallible;
use crate::{Array, Result};

impl Contents {
    /// Gives a row to each unknown id that has now been seen often enough, and returns the rows of
    /// all `ids`. After an error nothing has changed.
    pub(super) fn admit(&mut self, ids: &Reader<'_>) -> Result<Array> {
        let (mut rows, all_known) = self.map.search(ids)?;
        if !all_known {
            let (unknown, places) =
                IdList::select(ids, unknown_in(rows.as_slice()?))?.distinct()?;
            let given = self.admit_unknown(unknown, &places, &rows)?;
            let all: &mut [i64] = bytemuck::cast_slice_mut(rows.as_bytes_mut()?);
            let unknown = all.iter_mut().filter(|row| **row == UNKNOWN);
            unknown.zip(places).for_each(|(row, place)| *row = given[place as usize]);
        }
        self.scores.iter_mut().for_each(|scores| scores.touch(known(&rows)));
        Ok(rows)
    }

    /// The row that each of the distinct `ids` gets, or `UNKNOWN`. `sightings` has an index into
    /// `ids` for each appearance in the batch.
    fn admit_unknown(&mut self, ids: IdList, sightings: &[i64], batch: &Array) -> Result<Vec<i64>> {
        let (needed, limit) = (self.options.admit_after, self.options.max_waiting);
        let fingerprints = ids.fingerprints()?;
        if needed == 1 {
            return self.give_rows(&ids, &fingerprints, batch).map(bytemuck::cast_vec);
        }
        let mut counts =
            fallible::collect(fingerprints.iter().map(|&id| self.sightings.count(id)))?;
        for &place in sightings {
            counts[place as usize] = counts[place as usize].saturating_add(1);
        }
        let due = IdList::select(&ids.reader(), (0..ids.len()).filter(|&at| counts[at] >= needed))?;
        self.sightings.make_room(ids.len() - due.len(), limit)?;
        let mut given = fallible::with_capacity(ids.len())?;
        let mut rows = self.give_rows(&due, &due.fingerprints()?, batch)?.into_iter();
        for (&fingerprint, &count) in fingerprints.iter().zip(&counts) {
            let row = if count >= needed { rows.next() } else { None };
            match row {
                Some(_) => self.sightings.forget(fingerprint),
                None => self.sightings.set(fingerprint, count, limit),
            }
            given.push(row.map_or(UNKNOWN, |row| row as i64));
        }
        Ok(given)
    }

    fn give_rows(
        &mut self,
        ids: &IdList,
        fingerprints: &[u64],
        batch: &Array,
    ) -> Result<Vec<usize>> {
        let (init, seed) = (self.options.init, self.options.seed);
        let rows = self.victims(ids.len(), batch).and_then(|leaving| {
            self.exchange(
                Exchange { leaving: &leaving, arriving: ids, rewritten: &[] },
                #[inline(always)]
                |place, row| first_values::fill(row, init, seed, fingerprints[place]),
            )
        });
        rows.inspect_err(|_| self.forget_candidates())
    }

    /// The rows to evict so that `arriving` more ids fit.
    fn victims(&mut self, arriving: usize, batch: &Array) -> Result<Vec<usize>> {
        let (len, most) = (self.map.len(), self.options.max_rows.unwrap_or(usize::MAX));
        let excess = (len + arriving).saturating_sub(most);
        if excess == 0 {
            return Ok(Vec::new());
        }
        let Some(scores) = &mut self.scores else {
            return Err(invalid!(
                "the table is full: it has {len} ids, max_rows is {most}, and {arriving} more have \
                 come; raise max_rows, remove some ids, or let it drop old ones with evict=\"lru\" \
                 or evict=\"lfu\""
            ));
        };
        let victims = self.holds.with_claims(self.map.rows(), Some(batch), |claims| {
            scores.take_lowest(excess.min(len), &self.map, |row| claims[row] != Claim::AwaitsStep)
        })?;
        match excess - victims.len() {
            0 => Ok(victims),
            short => Err(invalid!(
                "max_rows is {most}, but this batch and the lookups that await their step need {} \
                 rows, and none of those can be evicted; raise max_rows, or look up fewer ids \
                 between two steps",
                most + short
            )),
        }
    }
}

pub(super) fn unknown_in(rows: &[i64]) -> impl Iterator<Item = usize> + Clone {
    (0..rows.len()).filter(|&position| rows[position] == UNKNOWN)
}
