//! How numbers are stored, and which conversions a gather can make.

use std::fmt;
use std::str::FromStr;

use super::{DType, Layout};
use crate::error::invalid;
use crate::{Error, Result};

/// A narrow encoding of a table of floats. Such a table reports `float32` and is read-only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// `int8-rowwise`: a row is an `f32` scale, then one `i8` for each element, padded with zeros to
    /// a multiple of 4 bytes. An element is its `i8` times the scale, and is off by at most 1/253 of
    /// the row's largest magnitude (or 2^-126, if that is more). Zeros stay exact.
    Int8Rowwise,
}

/// The size of a quantised row's scale, and the unit that its length is padded to.
pub(crate) const SCALE_BYTES: usize = size_of::<f32>();

impl Encoding {
    /// The rows of bytes that encode a table of this shape.
    pub(crate) fn encoded_layout(self, shape: &[usize]) -> Result<Layout> {
        let layout = Layout::new(shape, DType::F32)?;
        let row_bytes = SCALE_BYTES + layout.row_elements().next_multiple_of(SCALE_BYTES);
        Layout::new(&[layout.rows(), row_bytes], DType::U8)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "int8-rowwise" => Ok(Self::Int8Rowwise),
            _ => Err(invalid!("the one quantisation is \"int8-rowwise\", not {text:?}")),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("int8-rowwise")
    }
}

/// A float that a gather can produce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    F64,
    F32,
    F16,
    BF16,
}

/// What a gather can convert from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Float(Float),
    E4M3,
    E5M2,
    Int8Rowwise,
}

impl Float {
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F64 => Some(Self::F64),
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            _ => None,
        }
    }

    /// Like [`of`](Self::of), with an error that names `what` for any other type.
    pub(crate) fn required(dtype: DType, what: &'static str) -> Result<Self> {
        let expected = "float64, float32, float16 or bfloat16";
        Self::of(dtype).ok_or(Error::WrongDType { what, expected, found: dtype.name() })
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F64 => DType::F64,
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
        }
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }
}

impl Stored {
    pub(crate) fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8E4M3Fn => Some(Self::E4M3),
            DType::F8E5M2 => Some(Self::E5M2),
            dtype => Float::of(dtype).map(Self::Float),
        }
    }

    pub(crate) fn size(self) -> usize {
        match self {
            Self::Float(float) => float.size(),
            _ => 1,
        }
    }
}

/// A change of element type on the way out of a table. As in PyTorch, it goes through `f32`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    pub from: Stored,
    pub to: Float,
    /// The number of elements in a row.
    pub elements: usize,
}

impl Conversion {
    /// The conversion for a pooled gather. The default result has the table's type, or `float32` if
    /// a gather cannot produce that.
    pub(crate) fn for_pooling(
        table: &Layout,
        encoding: Option<Encoding>,
        wanted: Option<DType>,
    ) -> Result<Self> {
        let from = match encoding {
            None => Stored::of(table.dtype()),
            Some(Encoding::Int8Rowwise) => Some(Stored::Int8Rowwise),
        };
        let (what, found) = ("a table to pool", table.dtype().name());
        let from = from.ok_or(Error::WrongDType { what, expected: "of real floats", found })?;
        let to = match wanted {
            Some(wanted) => Float::required(wanted, "a pooled result")?,
            None => Float::of(table.dtype()).unwrap_or(Float::F32),
        };
        Ok(Self { from, to, elements: table.row_elements() })
    }

    /// What turns the rows of a table into `wanted`; `None` if they are that already.
    #[inline]
    pub(crate) fn new(
        table: &Layout,
        encoding: Option<Encoding>,
        wanted: DType,
    ) -> Result<Option<Self>> {
        let from = match encoding {
            None if wanted == table.dtype() => return Ok(None),
            None => Stored::of(table.dtype()),
            Some(Encoding::Int8Rowwise) => Some(Stored::Int8Rowwise),
        };
        match from.zip(Float::of(wanted)) {
            Some((from, to)) => Ok(Some(Self { from, to, elements: table.row_elements() })),
            None => Err(invalid!(
                "a gather cannot convert {} to {wanted}: it converts among float64, float32, \
                 float16 and bfloat16, and to them from float8",
                table.dtype()
            )),
        }
    }
}
