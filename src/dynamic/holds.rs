//! Which rows are held by lookups that are still alive, and so may not be evicted or reused.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::memory::fallible;
use crate::os::lock;
use crate::{Array, Result};

/// The rows of one lookup.
pub(super) struct Hold {
    /// `int64`, with -1 for an id that has no row.
    pub rows: Array,
    pub has_stepped: AtomicBool,
}

/// The row numbers in `rows`, skipping the -1 of unknown ids.
pub(super) fn known(rows: &Array) -> impl Iterator<Item = usize> + Clone {
    let rows = rows.as_slice::<i64>().expect("rows are found on the host");
    rows.iter().filter_map(|&row| usize::try_from(row).ok())
}

/// How strongly live lookups hold a row. Each level includes the one before.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim {
    #[default]
    None,
    /// The row may not go to another id: a second step with the same gradient would change that
    /// id's values.
    Stepped,
    /// The row's id may not be evicted.
    AwaitsStep,
}

#[derive(Default)]
pub(super) struct Holds {
    /// Has its own lock, since lookups add to it while they hold only the table's read lock.
    all: Mutex<Vec<Weak<Hold>>>,
    /// Scratch, all `None` between calls. Reusing it keeps a call's cost independent of the table's
    /// size.
    claims: Vec<Claim>,
}

impl Holds {
    pub(super) fn add(&self, rows: Array) -> Arc<Hold> {
        let (hold, mut all) = (Arc::new(Hold { rows, has_stepped: false.into() }), lock(&self.all));
        if all.len() == all.capacity() {
            all.retain(|hold| hold.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.push(Arc::downgrade(&hold));
        hold
    }

    /// Runs `work` with the claims on rows `0..rows`. The rows of `batch` count as awaiting a step.
    pub(super) fn with_claims<T>(
        &mut self,
        rows: usize,
        batch: Option<&Array>,
        work: impl FnOnce(&[Claim]) -> Result<T>,
    ) -> Result<T> {
        fallible::lengthen(&mut self.claims, rows)?;
        let live: Vec<_> = lock(&self.all).iter().filter_map(Weak::upgrade).collect();
        let claim_of = |hold: &Hold| match hold.has_stepped.load(Relaxed) {
            true => Claim::Stepped,
            false => Claim::AwaitsStep,
        };
        let held = live.iter().map(|hold| (&hold.rows, claim_of(hold)));
        let held = held.chain(batch.map(|rows| (rows, Claim::AwaitsStep)));
        for (rows, claim) in held.clone() {
            known(rows).for_each(|row| self.claims[row] = self.claims[row].max(claim));
        }
        let outcome = work(&self.claims);
        held.flat_map(|(rows, _)| known(rows)).for_each(|row| self.claims[row] = Claim::None);
        outcome
    }

    pub(super) fn nbytes(&self) -> usize {
        self.claims.len()
    }
}
