//! Checkpoints and changes as plain arrays with names.

use std::collections::BTreeMap;

use crate::backend::OnHost;
use crate::error::{invalid, list};
use crate::ids::IdList;
use crate::tensor::{DType, Element};
use crate::{Array, ArrayRef, Device, Result};

/// Arrays on the host, by name, for any file format or transport to carry.
///
/// Ids are `int64` or `uint64`. Text ids are `uint8`: the UTF-8 of each, followed by the byte 0xFF.
pub type NamedArrays = BTreeMap<&'static str, Array>;

pub(super) fn array_of<T: Element>(values: &[T], shape: &[usize]) -> Result<Array> {
    Array::copy_of(ArrayRef::from(values).reshape(shape)?, Device::CPU)
}

/// Named arrays from the caller: a checkpoint, a set of changes, or an optimiser's state.
pub(super) struct Given<'a> {
    /// What errors call them.
    what: &'static str,
    arrays: BTreeMap<String, ArrayRef<'a>>,
}

impl<'a> Given<'a> {
    pub(super) fn new(
        what: &'static str,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Into<ArrayRef<'a>>)>,
    ) -> Self {
        let arrays = arrays.into_iter().map(|(name, array)| (name.as_ref().into(), array.into()));
        Self { what, arrays: arrays.collect() }
    }

    fn get(&self, name: &str) -> Result<&ArrayRef<'a>> {
        self.arrays.get(name).ok_or_else(|| {
            let names: Vec<_> = self.arrays.keys().cloned().collect();
            invalid!("there is no {name:?} in {}, only {}", self.what, list(&names))
        })
    }

    /// The named array as ids. A repeated id is an error.
    pub(super) fn ids(&self, name: &str) -> Result<IdList> {
        match IdList::from_array(self.get(name)?)?.distinct()? {
            (ids, places) if ids.len() == places.len() => Ok(ids),
            _ => Err(invalid!("an id is repeated in {name:?} of {}", self.what)),
        }
    }

    /// The length of an array's first axis.
    pub(super) fn len(&self, name: &str) -> Result<usize> {
        Ok(self.get(name)?.view.shape.first().map_or(0, |&len| len))
    }

    pub(super) fn numbers(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<OnHost<'_>> {
        let array = self.get(name)?;
        let (found, found_shape) = (array.view.dtype, &array.view.shape[..]);
        if (found, found_shape) != (dtype, shape) {
            return Err(invalid!(
                "{name:?} in {} must be {dtype} {shape:?}, and is {found} {found_shape:?}",
                self.what
            ));
        }
        array.view.contiguous_bytes(name)?;
        OnHost::new(array, None)
    }

    /// `N` numbers, none of them negative.
    pub(super) fn counters<const N: usize>(&self) -> Result<[u64; N]> {
        let counters = self.numbers("counters", DType::I64, &[N])?;
        match std::array::from_fn(|place| counters.read::<u64>(place)) {
            counters if counters.iter().all(|&count| count < 1 << 62) => Ok(counters),
            _ => Err(invalid!("\"counters\" in {} is damaged", self.what)),
        }
    }
}

/// Fills `row` from row number `place` of `rows`.
#[inline(always)]
pub(super) fn copy_row(rows: &OnHost<'_>, place: usize, row: &mut [f32]) {
    let first = place * row.len();
    row.iter_mut().zip(first..).for_each(|(value, at)| *value = rows.read(at));
}
