//! Everything under a growing table's lock, and the one way in which its ids come and go.
#![allow(unsafe_code)]

use super::DynamicOptions;
use super::changes::Changes;
use super::columns::Columns;
use super::holds::{Claim, Holds};
use super::scores::Scores;
use super::sightings::Sightings;
use crate::Result;
use crate::ids::{IdList, ReusableMap};
use crate::memory::fallible;

pub(super) struct Contents {
    pub options: DynamicOptions,
    pub map: ReusableMap,
    pub columns: Columns,
    pub holds: Holds,
    /// Kept only if the table may evict.
    pub scores: Option<Scores>,
    pub sightings: Sightings,
    pub changes: Changes,
    /// Rows that have had an id, and have none now.
    free: Vec<usize>,
}

/// One atomic update of the table: ids to remove, ids to add, and rows to overwrite.
pub(super) struct Exchange<'a> {
    /// Distinct live rows whose ids are removed.
    pub leaving: &'a [usize],
    /// Distinct ids that the map does not hold.
    pub arriving: &'a IdList,
    /// Distinct live rows that keep their ids and their state, and get other values.
    pub rewritten: &'a [usize],
}

impl Contents {
    pub(super) fn new(dim: usize, options: DynamicOptions) -> Result<Self> {
        let (map, holds, sightings, changes, free) = Default::default();
        let (columns, scores) = (Columns::new(dim)?, options.evict.map(Scores::new));
        Ok(Self { options, map, columns, holds, scores, sightings, changes, free })
    }

    pub(super) fn nbytes(&self) -> usize {
        self.map.rows() * self.columns.row_bytes()
            + self.map.nbytes()
            + self.holds.nbytes()
            + self.scores.as_ref().map_or(0, Scores::nbytes)
            + self.changes.nbytes()
            + size_of_val(&self.free[..])
    }

    pub(super) fn forget_candidates(&mut self) {
        self.scores.iter_mut().for_each(Scores::forget_candidates);
    }

    /// The live rows, in the order of their ids.
    pub(super) fn sorted_rows(&self) -> Result<Vec<usize>> {
        let mut rows = fallible::with_capacity(self.map.len())?;
        rows.extend(self.map.live_rows());
        self.map.sort(&mut rows).map(|()| rows)
    }

    /// Applies the whole exchange or, after an error, none of it. Returns the rows of `arriving`.
    ///
    /// `fill` writes each row, given its place among `arriving` and then `rewritten`.
    pub(super) fn exchange(
        &mut self,
        Exchange { leaving, arriving, rewritten }: Exchange<'_>,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<Vec<usize>> {
        let (free_before, used) = (self.free.len(), self.map.rows());
        fallible::reserve(&mut self.free, leaving.len())?;
        let mut rows = fallible::with_capacity(arriving.len() + rewritten.len())?;
        let reused = self.find_reusable(arriving.len(), leaving)?;
        let free_row = |place: usize| match place.checked_sub(free_before) {
            Some(place) => leaving[place],
            None => self.free[place],
        };
        let now_used = used + arriving.len() - reused.len();
        rows.extend((used..now_used).chain(reused.iter().map(|&place| free_row(place))));

        self.columns.make_room(now_used)?;
        self.scores.as_mut().map_or(Ok(()), |scores| scores.make_room(now_used))?;
        let removed = self.changes.prepare(now_used, leaving, &self.map)?;
        // No device can be using a row that has never had an id, so those need no wait.
        let must_wait = !(reused.is_empty() && rewritten.is_empty());
        let _guard = must_wait.then(|| self.columns.guard()).transpose()?;
        self.map.exchange(leaving, arriving, &rows)?;

        self.free.extend(leaving);
        reused.iter().for_each(|&place| _ = self.free.swap_remove(place));
        self.scores.iter_mut().for_each(|scores| scores.reset(&rows));
        for state in self.columns.state.values().flatten() {
            let are_zeros = if state.first_value == 0.0 { now_used - used } else { 0 };
            // SAFETY: the rows are distinct, and `&mut self` keeps other calls out. Devices have been
            // waited for, unless the rows are all new.
            unsafe { state.reset(&rows[are_zeros..]) };
        }
        rows.extend(rewritten);
        // SAFETY: as above; rewritten rows are live, so they are none of the others.
        unsafe { self.columns.rows.fill(&rows, fill) };
        self.changes.note_rows(rows.iter().copied());
        self.changes.note_removed(removed, self.map.len());
        rows.truncate(arriving.len());
        Ok(rows)
    }

    /// Up to `count` rows that no lookup holds, as descending indices into `free` + `leaving`.
    fn find_reusable(&mut self, count: usize, leaving: &[usize]) -> Result<Vec<usize>> {
        let all = self.free.len() + leaving.len();
        let mut places = fallible::with_capacity(count.min(all))?;
        if count.min(all) > 0 {
            let from_last = (0..all).rev().zip(self.free.iter().chain(leaving).rev());
            self.holds.with_claims(self.map.rows(), None, |claims| {
                let unclaimed = from_last.filter(|&(_, &row)| claims[row] == Claim::None);
                places.extend(unclaimed.map(|(place, _)| place).take(count));
                Ok(())
            })?;
        }
        Ok(places)
    }
}
