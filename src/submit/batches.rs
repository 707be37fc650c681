//! Joining the small pieces of a job on many tables into the tasks that threads claim.
//!
//! Neighbouring pieces have neighbouring descriptions and results. Threads that took them in turn
//! would spend more time on passing those cache lines to each other than on the rows.

use std::ops::Range;

/// Small enough that threads which join at different times finish together.
const MOST_BATCH_BYTES: usize = 1 << 20;

/// Divides pieces that move these numbers of bytes into consecutive ranges of about equal cost.
pub(super) fn batches(
    costs: impl Iterator<Item = usize> + Clone,
    threads: usize,
) -> Vec<Range<usize>> {
    let bytes = costs.clone().fold(0, usize::saturating_add);
    let wanted = bytes.div_ceil(MOST_BATCH_BYTES).max(1).next_multiple_of(threads);
    let each = bytes.div_ceil(wanted).max(1);
    let (mut batches, mut before, mut next) = (Vec::<Range<usize>>::new(), 0usize, 0);
    for (piece, cost) in costs.enumerate() {
        // A piece goes to the batch that its middle falls in.
        let middle = before.saturating_add(cost / 2);
        match batches.last_mut() {
            Some(open) if middle < next => open.end += 1,
            _ => {
                batches.push(piece..piece + 1);
                next = (middle / each + 1).saturating_mul(each);
            }
        }
        before = before.saturating_add(cost);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_pieces_are_joined_and_large_ones_are_not() {
        let of = |costs: &[usize], threads| batches(costs.iter().copied(), threads);
        assert_eq!(of(&[100; 9], 3), [0..3, 3..6, 6..9]);
        assert_eq!(of(&[300, 100, 100, 100], 2), [0..1, 1..4]);
        assert_eq!(of(&[MOST_BATCH_BYTES; 3], 1), [0..1, 1..2, 2..3]);
        assert_eq!(of(&[0, 0, 0], 2).into_iter().flatten().collect::<Vec<_>>(), [0, 1, 2]);
        assert!(of(&[], 2).is_empty());
    }
}
