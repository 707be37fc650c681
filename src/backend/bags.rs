//! Bags: runs of ids whose rows are pooled into one. `kernels/bags.cuh` has the same rules for CUDA.

use std::fmt;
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

/// How ids are divided into bags and pooled, apart from the arrays that say so.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BagLayout {
    pub count: usize,
    /// How many ids each has, if there are no offsets.
    pub even_length: Option<usize>,
    pub mode: Pooling,
    /// A row that bags leave out, as though its id were not there.
    pub padding_row: Option<u64>,
}

impl BagLayout {
    /// Each of `count` ids as a bag of its own.
    pub(crate) fn one_id_each(count: usize) -> Self {
        Self { count, even_length: Some(1), mode: Pooling::Sum, padding_row: None }
    }
}

/// Where each bag starts among the ids, and where the last one ends. They never fall.
pub(crate) struct Offsets(Vec<usize>);

impl Offsets {
    /// `bags` bags of `len` ids each.
    pub(crate) fn even(bags: usize, len: usize) -> Result<Self> {
        fallible::collect((0..bags + 1).map(|bag| bag * len)).map(Self)
    }

    /// Copies and checks the integers in `bytes`. The last bag ends with the last of `ids` ids.
    /// If there is one more offset than `bags`, it must say so.
    pub(crate) fn read(dtype: DType, bytes: &[u8], ids: usize, bags: usize) -> Result<Self> {
        let mut offsets = fallible::with_capacity(bags + 1)?;
        let mut allowed = 0..=0;
        for (index, offset) in bytes.chunks_exact(dtype.size()).enumerate() {
            match Number::read(dtype, offset) {
                Number::Integer(offset) if allowed.contains(&offset) => {
                    allowed = offset..=ids as i128;
                    offsets.push(offset as usize);
                }
                _ => return Err(Error::BadOffset { index }),
            }
        }
        // PyTorch pools the ids after a short last offset in some modes and not in others.
        if offsets.get(bags).is_some_and(|&end| end != ids) {
            return Err(Error::BadOffset { index: bags });
        }
        offsets.resize(bags + 1, if bags == 0 { 0 } else { ids });
        Ok(Self(offsets))
    }

    pub(crate) fn bags(&self) -> usize {
        self.0.len() - 1
    }

    /// How many ids are in a bag.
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

    /// How many bags end at or before `position`.
    pub(crate) fn ended_by(&self, position: usize) -> usize {
        self.0[1..].partition_point(|&end| end <= position)
    }

    /// Share number `share` of `bags`, cut into `shares` that have about as many ids and bags each.
    pub(crate) fn share(&self, bags: &Range<usize>, share: usize, shares: usize) -> Range<usize> {
        let work_before = |bag: usize| self.0[bag] - self.0[bags.start] + bag - bags.start;
        let first_bag = |share: usize| {
            let work = work_before(bags.end).div_ceil(shares) * share;
            let (mut low, mut high) = (bags.start, bags.end);
            while low < high {
                let middle = low.midpoint(high);
                (low, high) =
                    if work_before(middle) < work { (middle + 1, high) } else { (low, middle) };
            }
            low
        };
        first_bag(share)..first_bag(share + 1)
    }
}

/// Copies the floats in `bytes`.
pub(crate) fn read_weights(dtype: DType, bytes: &[u8]) -> Result<Vec<f64>> {
    let weights = bytes.chunks_exact(dtype.size());
    match dtype {
        // The usual type gets a loop of its own.
        DType::F32 => fallible::collect(
            bytes.as_chunks().0.iter().map(|&weight| f32::from_ne_bytes(weight).into()),
        ),
        _ => fallible::collect(weights.map(|weight| Number::read(dtype, weight).float())),
    }
}

/// Bags in host memory.
pub(crate) struct HostBags<'a> {
    /// If there are no bags, they are in none.
    pub ids: HostIds<'a>,
    pub offsets: Offsets,
    /// One for each id.
    pub weights: Option<Vec<f64>>,
    pub mode: Pooling,
    pub padding_row: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_every_bag_once() {
        let starts: [i32; 9] = [0, 0, 0, 50, 51, 51, 60, 99, 100];
        let offsets = Offsets::read(DType::I32, bytemuck::cast_slice(&starts), 100, 9).unwrap();
        for bags in [0..9, 2..7, 4..4] {
            for shares in 1..20 {
                let each = (0..shares).flat_map(|share| offsets.share(&bags, share, shares));
                assert!(each.eq(bags.clone()), "{bags:?} in {shares}");
            }
        }
    }
}
