//! Caching the rows that a loader will visit most.
//!
//! A cached row saves its bytes at every visit and costs its bytes once. So whatever the tables'
//! widths, the budget saves most on the rows with the most visits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use super::Loader;
use crate::graph::Random;
use crate::memory::fallible;
use crate::os::{stop, threads};
use crate::{Array, Result, UnifiedTensor};

/// Counting ends once there are this many visits for each row that the budget could hold.
const VISITS_A_ROW: usize = 128;
/// Or after this many epochs. One alone ranks the rarely visited rows mostly by luck.
const MOST_EPOCHS: u64 = 16;
/// Batches between two checks for enough visits. A fixed number keeps the counts independent of the
/// threads' timing.
const BATCHES_A_ROUND: usize = 16;

/// A table that could have a cache.
struct Candidate<'a> {
    table: &'a Arc<UnifiedTensor>,
    /// The types whose ids it is gathered by.
    types: Vec<usize>,
    /// What a cache costs before it holds any row.
    fixed_bytes: usize,
    row_bytes: usize,
}

impl<B> Loader<B> {
    /// Keeps the rows that this loader will visit most in `nbytes` of its device's memory, and returns
    /// how many that is for each table, in the order in which they were given.
    ///
    /// It counts visits by sampling batches as epochs would, until the counts are steady or for at
    /// most 16 epochs, and gathers nothing. The budget is shared among the tables by the bytes that
    /// it saves. Each table's [cache](UnifiedTensor::cache) on that device is replaced; on the host
    /// there are none.
    ///
    /// See the example on [`from_store`](Loader::from_store).
    ///
    /// # Errors
    /// On the host, none. Otherwise those of
    /// [`Sampler::sample_seeds`](crate::Sampler::sample_seeds), such as
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) for a bad seed, and of
    /// [`UnifiedTensor::cache`], such as [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn cache(&self, nbytes: usize) -> Result<Vec<usize>> {
        let (device, mut cached) = (self.maker.options.device, vec![0; self.tables.all.len()]);
        if device.is_cpu() {
            return Ok(cached);
        }
        let candidates = self.candidates();
        let visits = self.count_visits(&candidates, nbytes)?;
        let levels: Vec<_> = visits.iter().map(|visits| levels(visits)).collect();
        let shares = share(&candidates, &levels, nbytes);
        // The old caches go first, so that the new ones have their memory.
        candidates.iter().try_for_each(|one| one.table.cache(device, 0, None).map(drop))?;
        for ((candidate, visits), rows) in candidates.iter().zip(&visits).zip(shares) {
            let budget =
                if rows == 0 { 0 } else { candidate.fixed_bytes + rows * candidate.row_bytes };
            let rows = candidate.table.cache(device, budget, Some(visits.into()))?;
            let entries = self.tables.all.iter().zip(&mut cached);
            for (_, cached) in
                entries.filter(|(table, _)| Arc::ptr_eq(&table.rows, candidate.table))
            {
                *cached = rows;
            }
        }
        Ok(cached)
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        let mut candidates: Vec<Candidate<'_>> = Vec::new();
        for (type_index, tables) in self.tables.by_type.iter().enumerate() {
            for table in tables.iter().map(|&index| &self.tables.all[index].rows) {
                if let Some(same) = candidates.iter_mut().find(|one| Arc::ptr_eq(one.table, table))
                {
                    same.types.push(type_index);
                } else if let Some((fixed_bytes, row_bytes @ 1..)) = table.cache_cost() {
                    let types = vec![type_index];
                    candidates.push(Candidate { table, types, fixed_bytes, row_bytes });
                }
            }
        }
        candidates
    }

    /// For each candidate, the visits to each row.
    fn count_visits(&self, candidates: &[Candidate<'_>], nbytes: usize) -> Result<Vec<Vec<u32>>> {
        let new = |one: &Candidate<'_>| {
            fallible::collect((0..one.table.len()).map(|_| AtomicU32::new(0)))
        };
        let counts = candidates.iter().map(new).collect::<Result<Vec<_>>>()?;
        let sizes = candidates.iter().map(|one| one.table.len().saturating_mul(one.row_bytes));
        let is_choice = nbytes < sizes.fold(0, usize::saturating_add);
        let (bytes_visited, enough) = (AtomicUsize::new(0), nbytes.saturating_mul(VISITS_A_ROW));
        let count = |epoch, order: Option<&Array>, batch: usize| {
            let positions = self.maker.schedule.positions(batch..batch + 1, order)?;
            let batch = self.maker.sample(&positions, self.maker.seed_of(epoch, batch))?;
            let ids: Vec<_> = batch.ids_by_type().collect();
            for (candidate, counts) in candidates.iter().zip(&counts) {
                for ids in candidate.types.iter().filter_map(|&index| ids[index]) {
                    let (ids, rows) = (ids.as_slice::<i64>()?, counts.len() as i64);
                    // Without a sampler the ids are as the user gave them. A bad one fails its batch later.
                    let rows = ids.iter().map(|&id| if id < 0 { id + rows } else { id } as usize);
                    rows.filter_map(|row| counts.get(row))
                        .for_each(|n| _ = n.fetch_add(1, Relaxed));
                    bytes_visited.fetch_add(ids.len() * candidate.row_bytes, Relaxed);
                }
            }
            stop::check()
        };
        // Use epoch numbers that training will not reach. Shuffle their batches, so that a partial
        // epoch is a fair sample.
        let is_enough = || !is_choice || bytes_visited.load(Relaxed) >= enough;
        for epoch in (0..MOST_EPOCHS).map(|back| u64::MAX - back).take_while(|_| !is_enough()) {
            let (order, mut batches) =
                (self.maker.order(epoch)?, fallible::collect(0..self.len())?);
            Random::new(&[epoch]).shuffle(&mut batches)?;
            for round in batches.chunks(BATCHES_A_ROUND).take_while(|_| !is_enough()) {
                threads::try_for_each(round.len(), |at| count(epoch, order.as_ref(), round[at]))?;
            }
        }
        let plain = |counts: Vec<_>| counts.into_iter().map(AtomicU32::into_inner).collect();
        Ok(counts.into_iter().map(plain).collect())
    }
}

/// For each count of visits, the number of rows that have it.
fn levels(visits: &[u32]) -> BTreeMap<u32, usize> {
    let mut levels = BTreeMap::from([(0, visits.iter().filter(|&&count| count == 0).count())]);
    visits
        .iter()
        .filter(|&&count| count > 0)
        .for_each(|&count| *levels.entry(count).or_default() += 1);
    levels
}

/// How many rows of each candidate to cache. A table gets no cache if the bytes of that cache's
/// index save more when spent on other tables.
fn share(
    candidates: &[Candidate<'_>],
    levels: &[BTreeMap<u32, usize>],
    nbytes: usize,
) -> Vec<usize> {
    let of_table = |(index, levels): (usize, &BTreeMap<u32, usize>)| {
        levels.clone().into_iter().map(move |(visits, rows)| (visits, index, rows))
    };
    let mut ranked: Vec<_> = levels.iter().enumerate().flat_map(of_table).collect();
    ranked.sort_unstable_by(|a, b| b.cmp(a));
    let fill = |is_cached: &[bool]| {
        let (mut shares, mut saved, mut left) = (vec![0; candidates.len()], 0, nbytes);
        for &(visits, index, rows) in ranked.iter().filter(|level| is_cached[level.1]) {
            let Candidate { fixed_bytes, row_bytes, .. } = candidates[index];
            let entry = if shares[index] == 0 { fixed_bytes } else { 0 };
            let rows = rows.min(left.saturating_sub(entry) / row_bytes);
            left -= if rows == 0 { 0 } else { entry + rows * row_bytes };
            shares[index] += rows;
            saved += u128::from(visits) * (rows * row_bytes) as u128;
        }
        (saved, shares)
    };
    let mut is_cached = vec![true; candidates.len()];
    let mut best = fill(&is_cached);
    for index in 0..candidates.len() {
        is_cached[index] = false;
        match fill(&is_cached) {
            without if without.0 > best.0 => best = without,
            _ => is_cached[index] = true,
        }
    }
    best.1
}
