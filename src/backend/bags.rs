//! Bags: runs of ids whose rows are pooled into one. `kernels/bags.cuh` has the same rules for CUDA.

use std::borrow::Cow;
use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::str::FromStr;

use crate::error::invalid;
use crate::memory::fallible;
use crate::tensor::number::Number;
use crate::tensor::{DType, HostIds};
use crate::{Error, Result};

/// How the rows of a bag become one row. An empty bag gives zeros in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Their sum, each times its weight if there are weights.
    #[default]
    Sum,
    /// Their mean.
    Mean,
    /// The largest in each column.
    Max,
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "sum" => Ok(Self::Sum),
            "mean" => Ok(Self::Mean),
            "max" => Ok(Self::Max),
            _ => Err(invalid!("mode must be \"sum\", \"mean\" or \"max\", not {text:?}")),
        }
    }
}

impl fmt::Display for Pooling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
        })
    }
}

/// The settings for dividing ids into bags and pooling them. Offsets and weights come separately.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BagLayout {
    /// This part covers bags `first..first + count`, of `total` in the whole call.
    pub first: usize,
    pub count: usize,
    pub total: usize,
    /// The number of ids in every bag, if there are no offsets.
    pub even_length: Option<usize>,
    pub mode: Pooling,
    /// A row that bags leave out, as though its id were not there.
    pub padding_row: Option<u64>,
}

impl BagLayout {
    /// Each of `count` ids as a bag of its own.
    pub(crate) fn one_id_each(count: usize) -> Self {
        let (even_length, mode) = (Some(1), Pooling::Sum);
        Self { first: 0, count, total: count, even_length, mode, padding_row: None }
    }

    pub(crate) fn is_all(&self) -> bool {
        self.count == self.total
    }

    /// A range of these bags, numbered from `first`.
    pub(crate) fn only(self, bags: Range<usize>) -> Self {
        assert!(bags.end <= self.count);
        Self { first: self.first + bags.start, count: bags.len(), ..self }
    }

    /// How many ids these bags have, if their offsets are right.
    pub(crate) fn estimate_ids(&self, offsets: Option<HostIds<'_>>) -> usize {
        let Some(offsets) = offsets else { return self.count * self.even_length.unwrap_or(0) };
        let ids = offsets.table_rows() - 1;
        let at = |index: usize| match index < offsets.len() {
            true => offsets.resolve_leniently(index, &mut [MaybeUninit::uninit()]).0[0] as usize,
            false => ids,
        };
        at(self.first + self.count).min(ids).saturating_sub(at(self.first))
    }
}

/// Where each bag starts among the ids, and where the last one ends. They never fall.
pub(crate) struct Offsets(Vec<usize>);

impl Offsets {
    /// Offsets for bags of equal length, and the positions of those bags' ids in the call. The
    /// offsets count from the start of those positions.
    pub(crate) fn even(bags: &BagLayout) -> Result<(Self, Range<usize>)> {
        let len = bags.even_length.expect("bags have offsets or one length");
        let starts = fallible::collect((0..bags.count + 1).map(|bag| bag * len))?;
        Ok((Self(starts), bags.first * len..(bags.first + bags.count) * len))
    }

    /// Copies and checks the [offsets](HostIds::offsets) of `bags`, and returns them as
    /// [`even`](Self::even) does. An offset that ends the last bag must equal the number of ids:
    /// given a smaller one, PyTorch pools the remaining ids in some modes and drops them in others.
    pub(crate) fn read(offsets: HostIds<'_>, bags: &BagLayout) -> Result<(Self, Range<usize>)> {
        let (first, end, ids) = (bags.first, bags.first + bags.count, offsets.table_rows() - 1);
        let given = offsets.rows_at(first..offsets.len().min(end + 1))?;
        let mut starts: Vec<usize> = bytemuck::cast_vec(given);
        if starts.len() == bags.count {
            fallible::reserve(&mut starts, 1)?;
            starts.push(if bags.total == 0 { 0 } else { ids });
        }
        let least = |index: usize| match index {
            _ if first + index == bags.total && bags.total < offsets.len() => ids,
            0 => 0,
            _ => starts[index - 1],
        };
        let is_wrong = |index: usize| {
            !(least(index)..=if first + index == 0 { 0 } else { ids }).contains(&starts[index])
        };
        // An offset that falls, or that is `NO_ROW`, sets the top bit. This uses vectors on any CPU.
        let pairs = starts.iter().zip(&starts[1..]);
        let signs = pairs.fold(0, |signs, (&start, &next)| signs | next | next.wrapping_sub(start));
        if is_wrong(0) || is_wrong(bags.count) || signs.cast_signed() < 0 {
            let index = (0..=bags.count).position(is_wrong).expect("one is wrong");
            return Err(Error::BadOffset { index: first + index });
        }
        let positions = starts[0]..starts[bags.count];
        if positions.start > 0 {
            starts.iter_mut().for_each(|start| *start -= positions.start);
        }
        Ok((Self(starts), positions))
    }

    pub(crate) fn bags(&self) -> usize {
        self.0.len() - 1
    }

    /// The number of ids in all the bags together.
    pub(crate) fn ids(&self) -> usize {
        self.0[self.bags()]
    }

    /// The position of a bag's first id. For the bag after the last, it is where the last ends.
    #[inline(always)]
    pub(crate) fn start(&self, bag: usize) -> usize {
        self.0[bag]
    }

    #[inline(always)]
    pub(crate) fn positions(&self, bag: usize) -> Range<usize> {
        self.0[bag]..self.0[bag + 1]
    }

    /// The position after each of `bags`.
    #[inline(always)]
    pub(crate) fn ends(&self, bags: Range<usize>) -> &[usize] {
        &self.0[1..][bags]
    }

    /// How many bags end at or before `position`.
    pub(crate) fn ended_by(&self, position: usize) -> usize {
        self.0[1..].partition_point(|&end| end <= position)
    }

    /// How many rows pooling `bags` reads and writes.
    #[inline]
    pub(crate) fn rows_moved(&self, bags: &Range<usize>) -> usize {
        self.0[bags.end] - self.0[bags.start] + bags.len()
    }

    /// The bags that begin within `rows`, a range counted as in [`rows_moved`](Self::rows_moved).
    pub(crate) fn share(&self, bags: &Range<usize>, rows: Range<usize>) -> Range<usize> {
        let first_bag = |row: usize| {
            let (mut low, mut high) = (bags.start, bags.end);
            while low < high {
                let middle = low.midpoint(high);
                let is_before = self.rows_moved(&(bags.start..middle)) < row;
                (low, high) = if is_before { (middle + 1, high) } else { (low, middle) };
            }
            low
        };
        first_bag(rows.start)..first_bag(rows.end)
    }
}

/// A weight for each id.
pub(crate) enum Weights<'a> {
    /// From any float that `f32` holds exactly.
    Single(Cow<'a, [f32]>),
    Double(Vec<f64>),
}

impl<'a> Weights<'a> {
    /// The floats in `bytes`. Aligned `f32`, the usual type, is not copied.
    pub(crate) fn read(dtype: DType, bytes: &'a [u8]) -> Result<Self> {
        let each = bytes.chunks_exact(dtype.size()).map(|one| Number::read(dtype, one).float());
        Ok(match (dtype, bytemuck::try_cast_slice(bytes)) {
            (DType::F32, Ok(weights)) => Self::Single(Cow::Borrowed(weights)),
            (DType::F64, _) => Self::Double(fallible::collect(each)?),
            _ => Self::Single(fallible::collect(each.map(|weight| weight as f32))?.into()),
        })
    }

    #[inline(always)]
    pub(crate) fn get(&self, position: usize) -> f64 {
        match self {
            Self::Single(weights) => weights[position].into(),
            Self::Double(weights) => weights[position],
        }
    }

    /// Where a weight lies, so that it can be prefetched.
    #[inline(always)]
    pub(crate) fn address(&self, position: usize) -> *const u8 {
        match self {
            Self::Single(weights) => weights.as_ptr().wrapping_add(position).cast(),
            Self::Double(weights) => weights.as_ptr().wrapping_add(position).cast(),
        }
    }

    fn into_doubles(self) -> Result<Vec<f64>> {
        match self {
            Self::Single(weights) => fallible::collect(weights.iter().map(|&one| one.into())),
            Self::Double(weights) => Ok(weights),
        }
    }
}

/// The bags of one part, in host memory.
pub(crate) struct HostBags<'a> {
    pub ids: HostIds<'a>,
    pub offsets: Offsets,
    pub weights: Option<Weights<'a>>,
    pub mode: Pooling,
    pub padding_row: Option<u64>,
}

impl HostBags<'_> {
    /// Appends another part's offsets and weights, but not its ids: the step that calls this has
    /// already resolved the ids of both parts.
    pub(crate) fn append(&mut self, more: Self) -> Result<()> {
        let (before, starts) = (self.offsets.ids(), &more.offsets.0[1..]);
        fallible::reserve(&mut self.offsets.0, starts.len())?;
        self.offsets.0.extend(starts.iter().map(|start| before + start));
        if let Some((weights, more)) = self.weights.take().zip(more.weights) {
            let (mut weights, more) = (weights.into_doubles()?, more.into_doubles()?);
            fallible::reserve(&mut weights, more.len())?;
            weights.extend(more);
            self.weights = Some(Weights::Double(weights));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_every_bag_once() {
        let offsets = Offsets(vec![0, 0, 0, 50, 51, 51, 60, 99, 100, 100]);
        for bags in [0..9, 2..7, 4..4] {
            for len in 1..120 {
                let starts = (0..offsets.rows_moved(&bags)).step_by(len);
                let each = starts.flat_map(|start| offsets.share(&bags, start..start + len));
                assert!(each.eq(bags.clone()), "{bags:?} in shares of {len}");
            }
        }
    }
}
