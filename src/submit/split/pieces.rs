//! Cutting the CPU's share of a read into pieces that fit pinned memory.
//!
//! A piece is filled by one host function, and holds a segment of each part that it covers.

use std::ops::Range;

use super::Share;

/// The kernel reads wider rows at the link's rate, and a piece has room for one more of these.
pub(super) const WIDEST_ROW: usize = 256 << 10;
const ID_BYTES: usize = size_of::<u64>();
const ALIGNMENT: usize = 256;
/// Smaller pieces would not repay their copy and the waking of threads.
const LEAST_PIECE_BYTES: usize = 1 << 20;
/// With two, one copy overlaps a fill. Each further piece costs 30 to 70 µs in threads and calls.
const PIECES_WANTED: usize = 2;
/// Room for more misses than the last batch had. The kernel reads any further ones in place.
const SPARE_MISSES: (f64, usize) = (1.25, 256);

/// What the CPU sends for some rows of a part's output.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cargo {
    /// Those rows, which are copied straight to the output.
    Finished { row_bytes: usize },
    /// An id for each, and the table's rows as they are stored, but for those that a cache has. A
    /// kernel makes the output from them.
    Stored { row_bytes: usize, miss_rate: f64 },
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Segment {
    /// Which of the shares it is of.
    pub share: usize,
    /// Of the part's output.
    pub rows: Range<usize>,
    /// Where it starts in its piece.
    pub offset: usize,
    /// Where its rows start, which is after its ids if it has any.
    pub rows_offset: usize,
    /// How many rows there is room for.
    pub room: usize,
    pub end: usize,
}

impl Cargo {
    /// The bytes of an id, if there are ids; those of a row; and the rows to expect for each id.
    fn sizes(self) -> (usize, usize, f64) {
        match self {
            Self::Finished { row_bytes } => (0, row_bytes, 1.0),
            Self::Stored { row_bytes, miss_rate } => {
                (ID_BYTES, row_bytes, (miss_rate * SPARE_MISSES.0).min(1.0))
            }
        }
    }

    fn bytes_a_row(self) -> f64 {
        let (id_bytes, row_bytes, rows_an_id) = self.sizes();
        id_bytes as f64 + row_bytes as f64 * rows_an_id
    }
}

/// Rows have 1 to [`WIDEST_ROW`] bytes. No piece is longer than `most_bytes`.
pub(super) fn cut(shares: &[Share], most_bytes: usize) -> Vec<Vec<Segment>> {
    let bytes =
        shares.iter().map(|Share { rows, cargo, .. }| rows.len() as f64 * cargo.bytes_a_row());
    let wanted = (bytes.sum::<f64>() as usize / PIECES_WANTED)
        .clamp(LEAST_PIECE_BYTES, most_bytes - 2 * WIDEST_ROW);
    let (mut pieces, mut offset) = (Vec::<Vec<Segment>>::new(), wanted);
    for (share, Share { rows, cargo, .. }) in shares.iter().enumerate() {
        let (id_bytes, row_bytes, rows_an_id) = cargo.sizes();
        let mut first = rows.start;
        while first < rows.end {
            if offset >= wanted {
                pieces.push(Vec::new());
                offset = 0;
            }
            let fitting = ((wanted - offset) as f64 / cargo.bytes_a_row()).ceil() as usize;
            let count = fitting.min(rows.end - first);
            let rows_offset = offset + (count * id_bytes).next_multiple_of(ALIGNMENT);
            let expected = (count as f64 * rows_an_id) as usize + SPARE_MISSES.1;
            let room = count.min(expected).min((most_bytes - rows_offset) / row_bytes);
            let end = rows_offset + room * row_bytes;
            let segment =
                Segment { share, rows: first..first + count, offset, rows_offset, room, end };
            pieces.last_mut().expect("just pushed").push(segment);
            (first, offset) = (first + count, end.next_multiple_of(ALIGNMENT));
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fit_and_hold_every_row_once() {
        const MOST: usize = 4 << 20;
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let share = |part| {
                let row_bytes = (WIDEST_ROW >> random.u32(..18)) - random.usize(..2);
                let cargo = match random.bool() {
                    true => Cargo::Finished { row_bytes },
                    false => Cargo::Stored { row_bytes, miss_rate: random.f64() * random.f64() },
                };
                Share { part, rows: 7..7 + random.usize(..(20 << 20) / row_bytes), cargo }
            };
            let shares: Vec<_> = (0..4).map(share).collect();
            let mut next = [7; 4];
            for piece in cut(&shares, MOST) {
                let mut end = 0;
                for segment in piece {
                    assert!(end <= segment.offset && segment.end <= MOST, "{segment:?}");
                    assert!(segment.rows.start == next[segment.share] && segment.room > 0);
                    let is_finished = matches!(shares[segment.share].cargo, Cargo::Finished { .. });
                    assert!(!is_finished || segment.room == segment.rows.len());
                    (end, next[segment.share]) = (segment.end, segment.rows.end);
                }
            }
            assert!(shares.iter().all(|share| next[share.part] == share.rows.end));
        }
    }
}
