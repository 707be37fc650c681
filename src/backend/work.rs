//! What an operation does to rows, and the arrays that it does it with.
//!
//! A [`Work`] holds only settings. Its arrays come beside it, as the operands of the CPU or of a
//! device, once `submit` has put them where they are needed.

use super::Operation;
use super::interface::{MOST_GROUPED_IDS, Update};
use super::rule::Rule;
use crate::Result;
use crate::backend::bags::BagLayout;
use crate::tensor::{Conversion, DType, Float, HostTensor};

#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Copies each id's row to the output.
    Gather(Option<Conversion>),
    /// Updates each id's row with one of the input rows.
    Write(Update),
    /// Makes an output row from the rows of each bag.
    Pool(Conversion, BagLayout),
    /// Applies a rule to a table of that float, and to its state, given an input row for each bag.
    Step(Rule, Float, BagLayout),
}

impl Work {
    /// What a back end must support to do this in place.
    pub(crate) fn operation(&self) -> Operation {
        match self {
            Self::Gather(None) => Operation::Gather,
            Self::Gather(Some(_)) => Operation::Convert,
            Self::Write(Update::Replace) => Operation::Write,
            Self::Write(Update::Add(_)) => Operation::IndexAdd,
            Self::Pool(..) => Operation::Pool,
            Self::Step(..) => Operation::Step,
        }
    }

    #[inline]
    pub(crate) fn bags(&self) -> Option<&BagLayout> {
        match self {
            Self::Pool(_, bags) | Self::Step(_, _, bags) => Some(bags),
            Self::Gather(_) | Self::Write(_) => None,
        }
    }

    /// Why no kernel can do this to `table` with so many ids, if that is so.
    pub(crate) fn obstacle(&self, table: &HostTensor, ids: usize) -> Option<&'static str> {
        let alignment = table.as_ptr().addr() | table.layout().row_stride();
        let unit = match self {
            Self::Write(Update::Add(number)) => number.size(),
            Self::Step(..) => table.dtype().size(),
            _ => 1,
        };
        match self {
            _ if !alignment.is_multiple_of(unit) => Some("the table's elements are not aligned"),
            Self::Step(_, Float::F64, _) => Some("no kernel trains a table of float64"),
            Self::Write(_) | Self::Step(..) if ids > MOST_GROUPED_IDS => {
                Some("there are more than 2^30 ids")
            }
            _ => None,
        }
    }
}

/// The arrays that an operation reads, apart from its ids and tables.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<T> {
    /// Values to write, or gradients.
    pub rows: Option<T>,
    /// Where each bag of ids starts.
    pub offsets: Option<T>,
    /// One for each id.
    pub weights: Option<T>,
}

impl<T> Inputs<T> {
    pub(crate) const NONE: Self = Self { rows: None, offsets: None, weights: None };

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.rows, &self.offsets, &self.weights].into_iter().flatten()
    }

    #[inline]
    pub(crate) fn map<'a, U>(&'a self, mut change: impl FnMut(&'a T) -> U) -> Inputs<U> {
        Inputs {
            rows: self.rows.as_ref().map(&mut change),
            offsets: self.offsets.as_ref().map(&mut change),
            weights: self.weights.as_ref().map(&mut change),
        }
    }

    pub(crate) fn zip<U>(self, other: &Inputs<U>) -> Inputs<(T, &U)> {
        Inputs {
            rows: self.rows.zip(other.rows.as_ref()),
            offsets: self.offsets.zip(other.offsets.as_ref()),
            weights: self.weights.zip(other.weights.as_ref()),
        }
    }

    #[inline]
    pub(crate) fn try_map<'a, U>(
        &'a self,
        mut change: impl FnMut(&'a T) -> Result<U>,
    ) -> Result<Inputs<U>> {
        Ok(Inputs {
            rows: self.rows.as_ref().map(&mut change).transpose()?,
            offsets: self.offsets.as_ref().map(&mut change).transpose()?,
            weights: self.weights.as_ref().map(&mut change).transpose()?,
        })
    }
}

/// One of the [`Inputs`], at an address of the host or of a device.
#[derive(Clone, Copy)]
pub(crate) struct InputAt<Address> {
    pub start: Address,
    pub dtype: DType,
    /// The number of elements.
    pub len: usize,
    /// For [`Inputs::rows`], the bytes from one row to the next. 0 repeats a single row.
    pub row_stride: usize,
}
