//! Some raw ids, copied out of a batch or a map.

use smallvec::SmallVec;

use super::index::Index;
use super::list::{List, ListView};
use super::raw::{Id, OwnedIds, Reader};
use super::search::{BATCH, find_all, insert_all};
use super::text::TextIds;
use crate::Result;
use crate::backend::{Array, ArrayRef, Device, OnHost};
use crate::error::invalid;
use crate::memory::fallible;
use crate::tensor::DType;

/// Ends each id in an array of text. UTF-8 never holds this byte.
const END_OF_TEXT: u8 = 0xFF;

#[derive(Default)]
pub(crate) struct IdList(pub(super) List);

impl IdList {
    pub(super) fn collect<'a>(is_text: bool, ids: impl Iterator<Item = Id<'a>>) -> Result<Self> {
        let mut list = List::new((!is_text).then_some(DType::I64), ids.size_hint().0)?;
        let mut batch = SmallVec::<[_; BATCH]>::new();
        for id in ids {
            batch.push(id);
            if batch.len() == BATCH {
                list.append(&batch)?;
                batch.clear();
            }
        }
        list.append(&batch).map(|()| Self(list))
    }

    /// The ids at those positions.
    pub(crate) fn select(ids: &Reader<'_>, positions: impl Iterator<Item = usize>) -> Result<Self> {
        Self::collect(ids.dtype().is_none(), positions.map(|position| ids.get(position)))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_text(&self) -> bool {
        self.0.dtype().is_none()
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = Id<'_>> + Clone {
        let list = self.0.view();
        (0..list.len()).map(move |position| list.get(position).expect("the list is our own"))
    }

    pub(crate) fn reader(&self) -> Reader<'_> {
        Reader::new(self.0.view().into(), None).expect("a list is fit to read")
    }

    /// A hash of each id that is the same in every process and release.
    pub(crate) fn fingerprints(&self) -> Result<Vec<u64>> {
        fallible::collect(self.iter().map(|id| id.hash(0)))
    }

    /// The ids without repeats, in order of first appearance, and each original id's index among
    /// them.
    pub(crate) fn distinct(self) -> Result<(Self, Vec<i64>)> {
        let (list, mut index) = (self.0.view(), Index::for_len(self.len())?);
        if insert_all(&mut index, list, 0..self.len())? {
            let places = fallible::collect((0..self.len()).map(|place| place as i64))?;
            return Ok((self, places));
        }
        let mut places = fallible::zeroed(self.len())?;
        find_all(&index, list, &self.reader(), 0, &mut places)?;
        let firsts = (0..self.len()).filter(|&position| places[position] == position as i64);
        let (distinct, mut next) = (Self::select(&self.reader(), firsts)?, 0..);
        for position in 0..places.len() {
            places[position] = match places[position] as usize {
                first if first == position => next.next().expect("it has no end"),
                first => places[first],
            };
        }
        Ok((distinct, places))
    }

    /// Adds `more` at the end. It fails if the two lists cannot be in one map.
    pub(crate) fn append(&mut self, more: Self) -> Result<()> {
        if self.len() == 0 {
            *self = more;
            return Ok(());
        }
        more.reader().check_kind(self.0.dtype())?;
        self.0.append(&fallible::collect(more.iter())?)
    }

    pub(crate) fn to_owned_ids(&self) -> Result<OwnedIds> {
        let ListView::Text(text) = self.0.view() else {
            return self.to_array().map(OwnedIds::Integers);
        };
        let offsets = fallible::collect(text.offsets.iter().copied())?;
        Ok(OwnedIds::Text(TextIds {
            offsets,
            bytes: fallible::collect(text.bytes.iter().copied())?,
        }))
    }

    /// `int64` or `uint64` for integers. Text is `uint8`, with 0xFF after each id.
    pub(crate) fn to_array(&self) -> Result<Array> {
        let text = match self.0.view() {
            ListView::Signed(values) => return Array::copy_of(values, Device::CPU),
            ListView::Unsigned(values) => return Array::copy_of(values, Device::CPU),
            ListView::Text(text) => text,
        };
        let mut bytes = fallible::with_capacity(text.bytes.len() + text.len())?;
        for id in (0..text.len()).filter_map(|position| text.get(position)) {
            bytes.extend_from_slice(id);
            bytes.push(END_OF_TEXT);
        }
        Array::copy_of(&bytes, Device::CPU)
    }

    /// The reverse of [`to_array`](Self::to_array).
    pub(crate) fn from_array(array: &ArrayRef<'_>) -> Result<Self> {
        if array.view.dtype != DType::U8 {
            let ids = Reader::new(array.clone().into(), None)?;
            return Self::select(&ids, 0..ids.len());
        }
        let (len, on_host) = (array.view.contiguous_bytes("ids")?, OnHost::new(array, None)?);
        let bytes: Vec<u8> = fallible::collect((0..len).map(|at| on_host.read(at)))?;
        let ids = bytes.split_inclusive(|&byte| byte == END_OF_TEXT).map(|id| {
            id.strip_suffix(&[END_OF_TEXT]).filter(|id| str::from_utf8(id).is_ok()).map(Id::Text)
        });
        match ids.clone().position(|id| id.is_none()) {
            None => Self::collect(true, ids.flatten()),
            Some(position) => Err(invalid!("the text of the id at position {position} is damaged")),
        }
    }
}
