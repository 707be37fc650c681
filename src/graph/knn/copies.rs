//! Setting aside the copies of a point that cannot be anybody's neighbour.
//!
//! No box can tell identical points apart, so the tree would compare each with all the others. But
//! ties go to the lower row, so only the first `k + 1` copies of a point can be chosen. A later
//! copy has the same neighbours as the last of those.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use foldhash::fast::RandomState;

use super::leaf::Real;
use super::tree::Points;
use crate::memory::fallible;
use crate::os::stop;
use crate::{Error, Result};

/// A point as a hash key. Its coordinates are finite, and 0 equals -0.
#[derive(PartialEq)]
struct Row<'a, T>(&'a [T]);

impl<T: Real> Eq for Row<'_, T> {}

impl<T: Real> Hash for Row<'_, T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().for_each(|&value| hasher.write_u64((value.into() + 0.0).to_bits()));
    }
}

/// Moves the first `k + 1` copies of each point to the front of `members`, which are in rising order.
/// Returns each of the other points, with the last copy of it that was kept.
pub(super) fn set_aside<T: Real>(
    points: &Points<'_, T>,
    members: &mut [usize],
    k: usize,
) -> Result<Vec<[usize; 2]>> {
    // For each distinct point, how many copies have been kept, and the last of them.
    let mut places = HashMap::<_, [usize; 2], _>::with_hasher(RandomState::default());
    places.try_reserve(members.len()).map_err(|_| Error::OutOfMemory {
        needed: members.len() * size_of::<(Row<'_, T>, [usize; 2])>(),
        reason: "the system refused".into(),
    })?;
    let mut copies = Vec::new();
    for at in 0..members.len() {
        if at.is_multiple_of(1 << 12) {
            stop::check()?;
        }
        let point = members[at];
        let [count, last] = places.entry(Row(points.row(point))).or_default();
        if *count <= k {
            (*count, *last) = (*count + 1, point);
            members[at - copies.len()] = point;
        } else {
            fallible::reserve(&mut copies, 1)?;
            copies.push([point, *last]);
        }
    }
    Ok(copies)
}
