//! The bags of a pooled gather or of a step, and the checks on them.

use crate::backend::ArrayRef;
use crate::backend::bags::{BagLayout, Pooling};
use crate::backend::work::Inputs;
use crate::error::invalid;
use crate::tensor::{Float, Shape};
use crate::{Error, Result};

/// Ids that are divided into bags, and how each bag's rows become one row. It holds the arguments of
/// PyTorch's `embedding_bag`.
///
/// ```text
/// ids       4 9 2 7 7 1
/// offsets   0     3 3        three bags: [4 9 2], [] and [7 7 1]
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Bags<'a> {
    pub(super) ids: ArrayRef<'a>,
    offsets: Option<ArrayRef<'a>>,
    weights: Option<ArrayRef<'a>>,
    mode: Pooling,
    include_last_offset: bool,
    padding_idx: Option<i64>,
    has_one_id_each: bool,
}

impl<'a> Bags<'a> {
    /// Bags whose rows are summed. Unless they get [`offsets`](Self::offsets), the ids need two axes
    /// or more, and the last is a bag.
    pub fn new(ids: impl Into<ArrayRef<'a>>) -> Self {
        Self {
            ids: ids.into(),
            offsets: None,
            weights: None,
            mode: Pooling::Sum,
            include_last_offset: false,
            padding_idx: None,
            has_one_id_each: false,
        }
    }

    /// Bags for a [`DynamicTable`](crate::DynamicTable), whose calls take the ids as a separate
    /// argument.
    pub fn of_raw_ids() -> Self {
        Self::new(&[0i64; 0])
    }

    pub(crate) fn with_ids(&self, ids: impl Into<ArrayRef<'a>>) -> Self {
        Self { ids: ids.into(), ..self.clone() }
    }

    pub(crate) fn has_padding(&self) -> bool {
        self.padding_idx.is_some()
    }

    /// Where each bag starts among 1-D ids. They are integers that start at 0 and never fall.
    pub fn offsets(self, offsets: impl Into<ArrayRef<'a>>) -> Self {
        Self { offsets: Some(offsets.into()), ..self }
    }

    /// Whether the offsets end with the end of the last bag, which must be the number of ids.
    pub fn include_last_offset(self, include_last_offset: bool) -> Self {
        Self { include_last_offset, ..self }
    }

    /// How a bag's rows become one.
    pub fn mode(self, mode: Pooling) -> Self {
        Self { mode, ..self }
    }

    /// A float for each id, by which its row is multiplied. Only for [`Pooling::Sum`].
    pub fn weights(self, weights: impl Into<ArrayRef<'a>>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// A row that bags leave out, also from the count that a mean divides by. A negative number
    /// counts from the end.
    pub fn padding_idx(self, padding_idx: i64) -> Self {
        Self { padding_idx: Some(padding_idx), ..self }
    }

    /// Makes each id a bag of its own, where there are no offsets: a step with no pooling.
    #[doc(hidden)]
    pub fn one_id_each(self) -> Self {
        Self { has_one_id_each: true, ..self }
    }

    /// Checks the bags for a table of `table_rows` rows. Also returns the leading axes of the
    /// result.
    pub(super) fn check(&self, table_rows: usize) -> Result<(BagLayout, Shape)> {
        self.ids.view.check_ids()?;
        let (shape, even_length) = self.division()?;
        self.check_weights()?;
        let count = shape.iter().product();
        let padding_row = self.padding_idx.map(|id| padding_row(id, table_rows)).transpose()?;
        let mode = self.mode;
        Ok((BagLayout { first: 0, count, total: count, even_length, mode, padding_row }, shape))
    }

    /// Checks bags for a collection. They take no mode, since each table has its own, and no
    /// `padding_idx`.
    pub(super) fn check_for_collection(&self) -> Result<BagLayout> {
        match (self.mode, self.padding_idx) {
            (Pooling::Sum, None) => self.check(0).map(|(layout, _)| layout),
            _ => Err(invalid!("a collection's bags take no mode and no padding_idx")),
        }
    }

    pub(super) fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    /// The leading axes of the result and, if there are no offsets, the number of ids in each bag.
    fn division(&self) -> Result<(Shape, Option<usize>)> {
        let ids = &self.ids.view.shape[..];
        let Some(ArrayRef { view: offsets }) = &self.offsets else {
            return match ids {
                _ if self.has_one_id_each => Ok((ids.into(), Some(1))),
                [] | [_] => Err(invalid!("ids of shape {ids:?} need offsets, or an axis of bags")),
                [bags @ .., length] => Ok((bags.into(), Some(*length))),
            };
        };
        if !offsets.dtype.is_integer() {
            let found = offsets.dtype.name();
            return Err(Error::WrongDType { what: "offsets", expected: "integers", found });
        }
        offsets.contiguous_bytes("offsets")?;
        let ([_], &[offsets]) = (ids, &offsets.shape[..]) else {
            let offsets = &offsets.shape[..];
            return Err(invalid!(
                "ids and offsets must be 1-D, not of shapes {ids:?} and {offsets:?}"
            ));
        };
        match offsets.checked_sub(self.include_last_offset.into()) {
            Some(bags) => Ok((Shape::from_slice(&[bags]), None)),
            None => Err(invalid!("with include_last_offset there must be at least one offset")),
        }
    }

    fn check_weights(&self) -> Result<()> {
        let Some(ArrayRef { view: weights }) = &self.weights else { return Ok(()) };
        if self.mode != Pooling::Sum {
            return Err(invalid!("weights need the mode \"sum\", not \"{}\"", self.mode));
        }
        Float::required(weights.dtype, "weights")?;
        weights.contiguous_bytes("weights")?;
        let (ids, shape) = (&self.ids.view, &weights.shape[..]);
        match shape == &ids.shape[..] || shape == [ids.len()] {
            true => Ok(()),
            false => Err(invalid!(
                "weights must have the ids' shape {:?}, not {shape:?}",
                &ids.shape[..]
            )),
        }
    }

    /// The offsets and the weights of bags that have passed [`check`](Self::check).
    pub(super) fn inputs(&self) -> Result<Inputs<&ArrayRef<'a>>> {
        for (array, what) in [(&self.offsets, "offsets"), (&self.weights, "weights")] {
            let on_device = array.as_ref().filter(|array| !array.view.device().is_cpu());
            on_device.map_or(Ok(()), |array| array.view.check_aligned(what))?;
        }
        Ok(Inputs { rows: None, offsets: self.offsets.as_ref(), weights: self.weights.as_ref() })
    }
}

fn padding_row(id: i64, table_rows: usize) -> Result<u64> {
    let row = if id < 0 { (table_rows as u64).checked_add_signed(id) } else { Some(id as u64) };
    row.filter(|&row| row < table_rows as u64).ok_or_else(|| {
        invalid!("padding_idx {id} is out of range for a table of {table_rows} rows")
    })
}
