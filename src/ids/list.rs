//! A map's ids, in the order of their rows.

use super::held::{Held, prefetch};
use super::raw::{Id, RawIds};
use super::text::Packed;
use crate::Result;
use crate::error::invalid;
use crate::tensor::DType;

#[derive(Clone)]
pub(super) enum List {
    /// The bits of `int64` ids or, unless `signed`, of `uint64` ids.
    Integers { values: Held<u64>, signed: bool },
    /// As in [`Packed`].
    Text { offsets: Held<u64>, bytes: Held<u8> },
}

impl Default for List {
    fn default() -> Self {
        Self::Integers { values: Held::default(), signed: true }
    }
}

impl List {
    /// An empty list for integers of `dtype`, or else for text, with room for `capacity` of them.
    pub(super) fn new(dtype: Option<DType>, capacity: usize) -> Result<Self> {
        let mut words = Held::default();
        let room = words.reserve(capacity + 1)?;
        Ok(match dtype {
            Some(dtype) => Self::Integers { values: words, signed: dtype != DType::U64 },
            None => {
                room.push(0);
                Self::Text { offsets: words, bytes: Held::default() }
            }
        })
    }

    pub(super) fn dtype(&self) -> Option<DType> {
        match self {
            Self::Integers { signed: true, .. } => Some(DType::I64),
            Self::Integers { signed: false, .. } => Some(DType::U64),
            Self::Text { .. } => None,
        }
    }

    #[inline]
    pub(super) fn view(&self) -> ListView<'_> {
        match self {
            Self::Integers { values, signed: true } => {
                ListView::Signed(bytemuck::cast_slice(&values[..]))
            }
            Self::Integers { values, signed: false } => ListView::Unsigned(values),
            Self::Text { offsets, bytes } => ListView::Text(Packed { offsets, bytes, step: 1 }),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.view().len()
    }

    /// Appends `ids`, which are of the list's kind. After an error the list has the same ids.
    pub(super) fn append(&mut self, ids: &[Id<'_>]) -> Result<()> {
        match self {
            Self::Integers { values, signed } => {
                let integers = || {
                    ids.iter().map(|id| match id {
                        Id::Integer(value) => *value,
                        Id::Text(_) => unreachable!("the caller checked the kind"),
                    })
                };
                if let Some(misfit) = integers().find(|&value| !fits(value, *signed)) {
                    if let Some(id) = integers().find(|&id| !fits(id, true) && !fits(id, false)) {
                        return Err(invalid!(
                            "the id {id} does not fit in 64 bits; give it as text"
                        ));
                    }
                    let held = values.iter().map(|&bits| widen(bits, *signed));
                    if let Some(other) = held.chain(integers()).find(|&id| !fits(id, !*signed)) {
                        return Err(invalid!(
                            "the ids {other} and {misfit} cannot be in one map, \
                             since neither int64 nor uint64 holds both"
                        ));
                    }
                    *signed = !*signed;
                }
                values.reserve(ids.len())?.extend(integers().map(|value| value as u64));
            }
            Self::Text { offsets, bytes } => {
                let texts = || {
                    ids.iter().map(|id| match id {
                        Id::Text(text) => *text,
                        Id::Integer(_) => unreachable!("the caller checked the kind"),
                    })
                };
                let offsets = offsets.reserve(ids.len())?;
                let bytes = bytes.reserve(texts().map(<[u8]>::len).sum())?;
                for text in texts() {
                    bytes.extend_from_slice(text);
                    offsets.push(bytes.len() as u64);
                }
            }
        }
        Ok(())
    }

    /// Removes the ids after the first `len`, to undo an append.
    pub(super) fn truncate(&mut self, len: usize) {
        // Appending made the arrays this list's own, so reserving nothing cannot fail.
        const OWN: &str = "the list was appended to";
        match self {
            _ if self.len() == len => {}
            Self::Integers { values, .. } => values.reserve(0).expect(OWN).truncate(len),
            Self::Text { offsets, bytes } => {
                bytes.reserve(0).expect(OWN).truncate(offsets[len] as usize);
                offsets.reserve(0).expect(OWN).truncate(len + 1);
            }
        }
    }
}

fn fits(value: i128, signed: bool) -> bool {
    widen(value as u64, signed) == value
}

fn widen(bits: u64, signed: bool) -> i128 {
    if signed { (bits as i64).into() } else { bits.into() }
}

/// A list's arrays as plain slices, for inner loops.
#[derive(Clone, Copy)]
pub(super) enum ListView<'a> {
    Signed(&'a [i64]),
    Unsigned(&'a [u64]),
    Text(Packed<'a>),
}

impl<'a> ListView<'a> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Signed(values) => values.len(),
            Self::Unsigned(values) => values.len(),
            Self::Text(text) => text.len(),
        }
    }

    #[inline(always)]
    pub(super) fn get(self, row: usize) -> Option<Id<'a>> {
        match self {
            Self::Signed(values) => values.get(row).map(|&value| Id::Integer(value.into())),
            Self::Unsigned(values) => values.get(row).map(|&value| Id::Integer(value.into())),
            Self::Text(text) => text.get(row).map(Id::Text),
        }
    }

    /// Prefetches a row's integer, or the offsets of its text.
    #[inline(always)]
    pub(super) fn prefetch(self, row: usize) {
        match self {
            Self::Signed(values) => prefetch(values, row),
            Self::Unsigned(values) => prefetch(values, row),
            Self::Text(text) => prefetch(text.offsets, row.wrapping_mul(text.step)),
        }
    }

    /// Prefetches the text of rows whose offsets were prefetched earlier.
    #[inline(always)]
    pub(super) fn prefetch_text(self, rows: impl Iterator<Item = usize>) {
        let Self::Text(text) = self else { return };
        for id in rows.filter_map(|row| text.get(row)) {
            prefetch(id, 0);
            prefetch(id, id.len().saturating_sub(1));
        }
    }
}

impl<'a> From<ListView<'a>> for RawIds<'a> {
    fn from(list: ListView<'a>) -> Self {
        match list {
            ListView::Signed(values) => values.into(),
            ListView::Unsigned(values) => values.into(),
            ListView::Text(text) => Self::of_packed(text),
        }
    }
}
