//! From rows in order to the reads that fetch them.

use std::ops::Range;

/// The longest read. The kernel joins neighbours that are submitted together.
pub(super) const MOST_READ: usize = 64 << 10;
/// Reading through a gap of this size costs less than another request.
const MOST_GAP: u64 = 4 << 10;

/// Where a run of rows lies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    /// Which of the table's files.
    pub file: usize,
    pub first_row: u64,
    /// Where the run's first row starts in the file.
    pub offset: u64,
    /// Not 0.
    pub row_bytes: usize,
    /// What each read's offset and length must be a multiple of: a power of two, at most
    /// [`MOST_READ`].
    pub alignment: usize,
}

/// One aligned read, and the part of the output that it fills.
pub(super) struct Read<'a> {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
    /// The bytes up to the last that is wanted. The file may end before `len` does.
    pub needed: usize,
    pieces: Pieces<'a>,
    out: &'a mut [u8],
}

impl Read<'_> {
    /// Picks the rows out of `bytes`, the file from `offset` on.
    pub(super) fn deliver(self, bytes: &[u8]) {
        let mut out = self.out;
        for piece in self.pieces {
            let len = out.len().min((piece.end - piece.start) as usize);
            let into = out.split_off_mut(..len).expect("no longer than the rest");
            into.copy_from_slice(&bytes[(piece.start - self.offset) as usize..][..len]);
            if out.is_empty() {
                break;
            }
        }
    }
}

/// The bytes of the file that some rows take, less the first `done` of the first row.
#[derive(Clone, Copy)]
struct Pieces<'a> {
    geometry: Geometry,
    rows: &'a [u64],
    done: u64,
}

impl Iterator for Pieces<'_> {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        let row_bytes = self.geometry.row_bytes as u64;
        let start = self.geometry.offset
            + (self.rows.split_off_first()? - self.geometry.first_row) * row_bytes;
        Some(start + std::mem::take(&mut self.done)..start + row_bytes)
    }
}

/// The reads that fill an output with rows, in the file's order.
struct Plan<'a> {
    rest: Pieces<'a>,
    out: &'a mut [u8],
}

impl<'a> Plan<'a> {
    /// `rows` ascend without repeats, and `out` is as long as they are together.
    fn new(geometry: Geometry, rows: &'a [u64], out: &'a mut [u8]) -> Self {
        assert_eq!(out.len(), rows.len() * geometry.row_bytes);
        Self { rest: Pieces { geometry, rows, done: 0 }, out }
    }
}

/// The reads for `rows` of a table that lies in `runs`, both in ascending order.
pub(super) fn reads<'a>(
    runs: &'a [Geometry],
    mut rows: &'a [u64],
    mut out: &'a mut [u8],
) -> impl Iterator<Item = Read<'a>> {
    let next_plan = move || {
        let first = *rows.first()?;
        let after = runs.partition_point(|run| run.first_row <= first);
        let end = runs.get(after).map_or(u64::MAX, |next| next.first_row);
        let (run, own) =
            (runs[after - 1], rows.split_off(..rows.partition_point(|&row| row < end))?);
        Some(Plan::new(run, own, out.split_off_mut(..own.len() * run.row_bytes)?))
    };
    std::iter::from_fn(next_plan).flatten()
}

impl<'a> Iterator for Plan<'a> {
    type Item = Read<'a>;

    fn next(&mut self) -> Option<Read<'a>> {
        let (pieces, Geometry { file, row_bytes, alignment, .. }) = (self.rest, self.rest.geometry);
        let align_down = |at: u64| at & !(alignment as u64 - 1);
        let offset = align_down({ pieces }.next()?.start);
        let limit = offset + MOST_READ as u64;
        let (mut end, mut taken) = (offset, 0);
        for piece in pieces {
            let near = end.next_multiple_of(alignment as u64) + MOST_GAP;
            if piece.start >= limit || align_down(piece.start) > near {
                break;
            }
            end = piece.end.min(limit);
            taken += (end - piece.start) as usize;
        }
        let done = pieces.done as usize + taken;
        self.rest.rows = &pieces.rows[done / row_bytes..];
        self.rest.done = (done % row_bytes) as u64;
        let needed = (end - offset) as usize;
        let out = self.out.split_off_mut(..taken).expect("checked in `new`");
        Some(Read { file, offset, len: needed.next_multiple_of(alignment), needed, pieces, out })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_rows_share_a_read_and_far_ones_do_not() {
        let geometry =
            Geometry { file: 0, first_row: 0, offset: 128, row_bytes: 400, alignment: 512 };
        let mut out = [0; 1600];
        let reads = Plan::new(geometry, &[0, 1, 9, 1000], &mut out);
        let reads: Vec<_> = reads.map(|read| (read.offset, read.len)).collect();
        assert_eq!(reads, [(0, 4608), (399_872, 1024)]);
    }

    #[test]
    fn aligned_reads_deliver_rows_of_any_width() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut file = vec![0; 1 << 20];
        random.fill(&mut file);
        for row_bytes in [1, 3, 400, 512, 4097, MOST_READ, 3 * MOST_READ + 1] {
            for (alignment, one_in) in [(1, 2), (512, 1), (512, 40), (4096, 3), (MOST_READ, 2)] {
                let offset = random.usize(..5000);
                let count = ((file.len() - offset) / row_bytes).min(100_000);
                let rows: Vec<_> = (0..count as u64).filter(|_| random.u8(..one_in) == 0).collect();
                let mut out = vec![0; rows.len() * row_bytes];
                let geometry =
                    Geometry { file: 0, first_row: 0, offset: offset as u64, row_bytes, alignment };
                for read in Plan::new(geometry, &rows, &mut out) {
                    let (start, len, needed) = (read.offset as usize, read.len, read.needed);
                    assert!(start % alignment == 0 && len % alignment == 0 && len <= MOST_READ);
                    read.deliver(&file[start..start + needed]);
                }
                let row = |&row: &u64| &file[offset + row as usize * row_bytes..][..row_bytes];
                assert!(out.iter().eq(rows.iter().flat_map(row)), "{geometry:?}");
            }
        }
    }
}
