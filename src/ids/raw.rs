//! Raw ids as callers give them, and as a map reads them.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::text::{Packed, TextIds};
use crate::backend::{Array, ArrayRef, Device, Place, Stream};
use crate::tensor::{DType, Shape};
use crate::{Error, Result};

/// Raw ids to read: integers of any width and shape, or a list of text.
///
/// Calls take anything that converts to one: whatever converts to an [`ArrayRef`], `&[&str]`,
/// `&[String]`, [`&TextIds`](TextIds) or [`&OwnedIds`](OwnedIds). Integers on a device are copied
/// to the host.
#[derive(Clone)]
pub struct RawIds<'a>(Given<'a>);

#[derive(Clone)]
enum Given<'a> {
    Integers(ArrayRef<'a>),
    Wide(&'a [i128]),
    Text(Text<'a>),
}

#[derive(Clone, Copy)]
enum Text<'a> {
    Slices(&'a [&'a str]),
    Strings(&'a [String]),
    Packed(Packed<'a>),
}

/// Raw ids that the caller owns.
#[derive(Debug)]
pub enum OwnedIds {
    /// An array of integers. Those from a map are `int64` or `uint64`, and on the host.
    Integers(Array),
    /// A list of text.
    Text(TextIds),
}

impl<'a> RawIds<'a> {
    pub(super) fn of_packed(ids: Packed<'a>) -> Self {
        Self(Given::Text(Text::Packed(ids)))
    }

    /// Integers of no fixed width, such as Python's. One that does not fit 64 bits is an unknown
    /// id.
    #[doc(hidden)]
    pub fn of_wide(ids: &'a [i128]) -> Self {
        Self(Given::Wide(ids))
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        match &self.0 {
            Given::Integers(array) => array.view.len(),
            Given::Wide(ids) => ids.len(),
            Given::Text(Text::Slices(ids)) => ids.len(),
            Given::Text(Text::Strings(ids)) => ids.len(),
            Given::Text(Text::Packed(ids)) => ids.len(),
        }
    }

    /// Whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the ids are.
    pub fn device(&self) -> Device {
        match &self.0 {
            Given::Integers(array) => array.view.device(),
            _ => Device::CPU,
        }
    }
}

impl<'a, T: Into<ArrayRef<'a>>> From<T> for RawIds<'a> {
    fn from(ids: T) -> Self {
        Self(Given::Integers(ids.into()))
    }
}

macro_rules! from_lists_of {
    ($($text:ty => $variant:ident),*) => {$(
        impl<'a> From<&'a [$text]> for RawIds<'a> {
            fn from(ids: &'a [$text]) -> Self {
                Self(Given::Text(Text::$variant(ids)))
            }
        }

        impl<'a, const N: usize> From<&'a [$text; N]> for RawIds<'a> {
            fn from(ids: &'a [$text; N]) -> Self {
                ids.as_slice().into()
            }
        }

        impl<'a> From<&'a Vec<$text>> for RawIds<'a> {
            fn from(ids: &'a Vec<$text>) -> Self {
                ids.as_slice().into()
            }
        }
    )*};
}

from_lists_of!(&'a str => Slices, String => Strings);

impl<'a> From<&'a TextIds> for RawIds<'a> {
    fn from(ids: &'a TextIds) -> Self {
        Self::of_packed(ids.packed())
    }
}

impl<'a> From<&'a OwnedIds> for RawIds<'a> {
    fn from(ids: &'a OwnedIds) -> Self {
        match ids {
            OwnedIds::Integers(array) => array.into(),
            OwnedIds::Text(text) => text.into(),
        }
    }
}

impl fmt::Debug for RawIds<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Given::Integers(array) => write!(f, "RawIds({:?})", array.view),
            Given::Wide(ids) => write!(f, "RawIds(integers [{}])", ids.len()),
            Given::Text(_) => write!(f, "RawIds(text [{}])", self.len()),
        }
    }
}

/// One raw id. An integer is held by value, so -1 and 2^64 - 1 differ.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Id<'a> {
    Integer(i128),
    Text(&'a [u8]),
}

impl Id<'_> {
    /// XXH3-64 of its text, or of its 8 little-endian bytes.
    #[inline(always)]
    pub(super) fn hash(self, seed: u64) -> u64 {
        match self {
            Self::Integer(value) => xxh3_64_with_seed(&(value as u64).to_le_bytes(), seed),
            Self::Text(text) => xxh3_64_with_seed(text, seed),
        }
    }
}

/// As messages name it: text is in quotes, so that "7" and 7 look different.
impl fmt::Display for Id<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_BYTES_SHOWN: usize = 200;
        match *self {
            Self::Integer(id) => id.fmt(f),
            Self::Text(id) => {
                let (shown, rest) = id.split_at(id.len().min(MOST_BYTES_SHOWN));
                let more = if rest.is_empty() { "" } else { "..." };
                write!(f, "{:?}{more}", String::from_utf8_lossy(shown))
            }
        }
    }
}

/// Raw ids that have been checked, and that the CPU can read.
pub(crate) struct Reader<'a> {
    ids: RawIds<'a>,
    /// The host's copy, if the ids are integers on a device.
    copy: Option<Array>,
}

impl<'a> Reader<'a> {
    /// Ids on a device are copied after the work on `stream`.
    pub(crate) fn new(ids: RawIds<'a>, stream: Option<&Stream>) -> Result<Self> {
        let Given::Integers(array) = &ids.0 else { return Ok(Self { ids, copy: None }) };
        if !array.view.dtype.is_integer() {
            let found = array.view.dtype.name();
            return Err(Error::WrongDType { what: "ids", expected: "integers or text", found });
        }
        array.view.contiguous_bytes("ids")?;
        let copy = array.view.place.on_device().map(|_| array.to_host(stream)).transpose()?;
        Ok(Self { ids, copy })
    }

    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    /// The type of the integers, or `None` for text.
    pub(super) fn dtype(&self) -> Option<DType> {
        match &self.ids.0 {
            Given::Integers(array) => Some(array.view.dtype),
            Given::Wide(_) => Some(DType::I64),
            Given::Text(_) => None,
        }
    }

    /// Fails unless the ids are of the map's kind: integers if `dtype` is `Some`, and otherwise
    /// text.
    pub(super) fn check_kind(&self, dtype: Option<DType>) -> Result<()> {
        let wrong =
            |expected, found| Error::WrongDType { what: "ids for this map", expected, found };
        match (dtype, self.dtype()) {
            _ if self.len() == 0 => Ok(()),
            (Some(_), None) => Err(wrong("integers", "text")),
            (None, Some(_)) => Err(wrong("text", "integers")),
            _ => Ok(()),
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match &self.ids.0 {
            Given::Integers(array) => array.view.shape.clone(),
            _ => Shape::from_slice(&[self.len()]),
        }
    }

    /// Fills `out` with the ids from position `first` on.
    ///
    /// Another language's thread may be changing an array, so two readings need not agree.
    #[inline]
    pub(super) fn read(&self, first: usize, out: &mut [Id<'a>]) {
        let positions = first..first + out.len();
        assert!(positions.end <= self.len());
        match &self.ids.0 {
            Given::Integers(array) => self.read_integers(array, positions, out),
            Given::Wide(ids) => fill(out, positions, |at| Id::Integer(ids[at])),
            Given::Text(Text::Slices(ids)) => fill(out, positions, |at| Id::Text(ids[at].as_ref())),
            Given::Text(Text::Strings(ids)) => {
                fill(out, positions, |at| Id::Text(ids[at].as_ref()));
            }
            Given::Text(Text::Packed(ids)) => {
                fill(out, positions, |at| Id::Text(ids.get(at).unwrap_or_default()));
            }
        }
    }

    pub(super) fn get(&self, position: usize) -> Id<'a> {
        let mut id = [Id::Integer(0)];
        self.read(position, &mut id);
        id[0]
    }

    #[inline]
    fn read_integers(&self, array: &ArrayRef<'_>, positions: Range<usize>, out: &mut [Id<'a>]) {
        let start = match (&self.copy, array.view.place) {
            (Some(copy), _) => copy.as_ptr(),
            (None, Place::Host(start)) => start,
            (None, Place::Device(_)) => unreachable!("`new` copied it"),
        };
        macro_rules! read_as {
            ($($dtype:ident $rust:ty),*) => {
                match array.view.dtype {
                    $(DType::$dtype => fill(out, positions, |at| {
                        // SAFETY: `new` checked that the integers are contiguous, and `read` that
                        // the position is among them.
                        Id::Integer(unsafe { start.cast::<$rust>().add(at).read_unaligned() }.into())
                    }),)*
                    _ => unreachable!("`new` checked the type"),
                }
            };
        }
        read_as!(I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64);
    }
}

#[inline(always)]
fn fill<'a>(out: &mut [Id<'a>], positions: Range<usize>, id_at: impl Fn(usize) -> Id<'a>) {
    out.iter_mut().zip(positions).for_each(|(id, at)| *id = id_at(at));
}
