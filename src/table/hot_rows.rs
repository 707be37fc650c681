//! Choosing the rows to cache, and the index that finds them.

use crate::backend::OnHost;
use crate::error::invalid;
use crate::memory::fallible;
use crate::os::stop;
use crate::{ArrayRef, DType, Error, Result};

const ROWS_PER_ENTRY: usize = 32;
/// The kernels read the cache in aligned words of this size.
const WORD: usize = 16;

/// For each 32 rows: a bit for each that is cached, and the number cached before them.
pub(crate) type Index = Vec<[u32; 2]>;

#[inline]
pub(crate) fn is_cached(index: &Index, row: usize) -> bool {
    index.get(row / ROWS_PER_ENTRY).is_some_and(|[bits, _]| bits >> (row % ROWS_PER_ENTRY) & 1 == 1)
}

/// How a budget is spent: the rows first, then the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allotment {
    pub rows: usize,
    pub index_offset: usize,
    pub bytes: usize,
}

impl Allotment {
    fn index_bytes(table_rows: usize) -> usize {
        table_rows.div_ceil(ROWS_PER_ENTRY) * size_of::<[u32; 2]>()
    }

    /// The most bytes that a cache takes besides its rows.
    pub(crate) fn overhead(table_rows: usize) -> usize {
        Self::index_bytes(table_rows) + WORD
    }

    /// `None` if not even one row fits beside the index.
    pub(crate) fn within(budget: usize, table_rows: usize, row_bytes: usize) -> Option<Self> {
        let index_bytes = Self::index_bytes(table_rows);
        let room = budget.checked_sub(index_bytes)? / WORD * WORD;
        let rows = room.checked_div(row_bytes)?.min(table_rows).min(u32::MAX as usize);
        let index_offset = (rows * row_bytes).next_multiple_of(WORD);
        (rows > 0).then_some(Self { rows, index_offset, bytes: index_offset + index_bytes })
    }
}

/// A score for each row of a table.
pub(crate) struct Scores<'a> {
    values: OnHost<'a>,
    dtype: DType,
}

impl<'a> Scores<'a> {
    pub(crate) fn new(scores: &'a ArrayRef<'a>, table_rows: usize) -> Result<Self> {
        let (dtype, shape) = (scores.view.dtype, &scores.view.shape[..]);
        if !(dtype.is_integer() || matches!(dtype, DType::Bool | DType::F32 | DType::F64)) {
            let expected = "integers, booleans, float32 or float64";
            return Err(Error::WrongDType { what: "scores", expected, found: dtype.name() });
        }
        scores.view.contiguous_bytes("scores")?;
        if shape != [table_rows] {
            return Err(invalid!(
                "scores must have shape [{table_rows}], one for each row, not {shape:?}"
            ));
        }
        let scores = Self { values: OnHost::new(scores, None)?, dtype };
        for_each_row(table_rows, |row| match scores.key(row) {
            Some(_) => Ok(()),
            None => Err(invalid!("the score of row {row} is NaN")),
        })?;
        Ok(scores)
    }

    /// A number that orders as the row's score does.
    #[inline]
    fn key(&self, row: usize) -> Option<u64> {
        const SIGN: u64 = 1 << 63;
        fn signed(score: impl Into<i64>) -> Option<u64> {
            Some(score.into() as u64 ^ SIGN)
        }
        fn float(score: impl Into<f64>) -> Option<u64> {
            let score = score.into() + 0.0;
            let flip = if score < 0.0 { !0 } else { SIGN };
            (!score.is_nan()).then_some(score.to_bits() ^ flip)
        }
        match self.dtype {
            DType::I8 => signed(self.values.read::<i8>(row)),
            DType::I16 => signed(self.values.read::<i16>(row)),
            DType::I32 => signed(self.values.read::<i32>(row)),
            DType::I64 => signed(self.values.read::<i64>(row)),
            DType::U16 => Some(self.values.read::<u16>(row).into()),
            DType::U32 => Some(self.values.read::<u32>(row).into()),
            DType::U64 => Some(self.values.read(row)),
            DType::F32 => float(self.values.read::<f32>(row)),
            DType::F64 => float(self.values.read::<f64>(row)),
            _ => Some(self.values.read::<u8>(row).into()),
        }
    }
}

/// Indexes the `count` best-scoring rows. Ties go to the lower row; with no scores, all rows tie.
pub(crate) fn choose(
    table_rows: usize,
    count: usize,
    scores: Option<&Scores<'_>>,
) -> Result<Index> {
    let key = |row| scores.and_then(|scores| scores.key(row)).unwrap_or(0);
    let (threshold, mut ties) = match scores {
        Some(_) if count < table_rows => lowest_of_the_best(table_rows, key, count)?,
        _ => (0, count),
    };
    let mut index: Index = fallible::zeroed(table_rows.div_ceil(ROWS_PER_ENTRY))?;
    let mut chosen = 0;
    for_each_row(table_rows, |row| {
        let ([bits, chosen_before], bit) = (&mut index[row / ROWS_PER_ENTRY], row % ROWS_PER_ENTRY);
        if bit == 0 {
            *chosen_before = chosen;
        }
        // Never choose more than `count`, even if another language's thread is changing the scores.
        let (key, has_room) = (key(row), (chosen as usize) < count);
        if has_room && (key > threshold || key == threshold && ties > 0) {
            ties -= usize::from(key == threshold);
            *bits |= 1 << bit;
            chosen += 1;
        }
        Ok(())
    })?;
    Ok(index)
}

/// The lowest of the `count` highest keys, and how many of them equal it.
///
/// It settles 16 bits in each pass, so a billion rows need no copy and no sort.
fn lowest_of_the_best(
    table_rows: usize,
    key: impl Fn(usize) -> u64,
    mut count: usize,
) -> Result<(u64, usize)> {
    let mut threshold = 0;
    for shift in [48, 32, 16, 0] {
        let mut histogram = vec![0usize; 1 << 16];
        for_each_row(table_rows, |row| {
            let key = key(row);
            let is_candidate = (key ^ threshold) >> shift >> 16 == 0;
            histogram[usize::from((key >> shift) as u16)] += usize::from(is_candidate);
            Ok(())
        })?;
        let mut digit = histogram.len() - 1;
        while digit > 0 && histogram[digit] < count {
            count -= histogram[digit];
            digit -= 1;
        }
        threshold |= (digit as u64) << shift;
    }
    Ok((threshold, count))
}

/// A pass over every row that Ctrl-C can stop.
fn for_each_row(table_rows: usize, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
    const STRETCH: usize = 1 << 20;
    (0..table_rows).step_by(STRETCH).try_for_each(|first| {
        stop::check()?;
        (first..table_rows.min(first + STRETCH)).try_for_each(&mut visit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen<'a>(scores: impl Into<ArrayRef<'a>>, count: usize) -> Vec<usize> {
        let scores = scores.into();
        let rows = scores.view.len();
        let index = choose(rows, count, Some(&Scores::new(&scores, rows).unwrap())).unwrap();
        (0..rows).filter(|row| index[row / 32][0] >> (row % 32) & 1 == 1).collect()
    }

    #[test]
    fn the_highest_scores_win_and_then_the_first_rows() {
        assert_eq!(chosen(&[5i32, -9, 7, 5, 5, 0], 3), [0, 2, 3]);
        assert_eq!(chosen(&[-0.5f32, -0.0, f32::NEG_INFINITY, 0.0, -0.25], 3), [1, 3, 4]);
        assert_eq!(chosen(&[u64::MAX - 1, u64::MAX, 0], 1), [1]);
        assert_eq!(chosen(&[0u8, 1, 0], 3), [0, 1, 2]);
        let mut random = fastrand::Rng::with_seed(1);
        let scores: Vec<i64> = (0..1000).map(|_| random.i64(..) >> random.u32(..64)).collect();
        let mut best: Vec<_> = (0..1000).collect();
        best.sort_by_key(|&row| std::cmp::Reverse(scores[row]));
        best[..520].sort();
        assert_eq!(chosen(&scores, 520), best[..520]);
    }

    #[test]
    fn the_index_counts_against_the_budget() {
        assert_eq!(Allotment::within(0, 100, 10), None);
        assert_eq!(Allotment::within(47, 100, 10), None);
        assert_eq!(
            Allotment::within(100, 100, 10),
            Some(Allotment { rows: 6, index_offset: 64, bytes: 96 })
        );
        assert_eq!(Allotment::within(usize::MAX, 100, 10).unwrap().rows, 100);
    }
}
