//! Element types. A gather moves bytes, so a type is little more than a name and a size.

use std::fmt;
use std::str::FromStr;

use crate::error::invalid;
use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident $name:literal $short:literal $size:literal,)*) => {
        /// The type of a table's elements, in the host's byte order.
        ///
        /// It prints as NumPy and PyTorch name it (`float32`), and parses from that or from the
        /// short form (`f32`).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// The name that NumPy and PyTorch use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl FromStr for DType {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text {
                    $($name | $short => Ok(Self::$variant),)*
                    _ => Err(invalid!("unknown dtype {text:?}; use one of {}", [$($name),*].join(", "))),
                }
            }
        }
    };
}

dtypes! {
    Bool "bool" "bool_" 1,
    I8 "int8" "i8" 1,
    I16 "int16" "i16" 2,
    I32 "int32" "i32" 4,
    I64 "int64" "i64" 8,
    U8 "uint8" "u8" 1,
    U16 "uint16" "u16" 2,
    U32 "uint32" "u32" 4,
    U64 "uint64" "u64" 8,
    F16 "float16" "f16" 2,
    BF16 "bfloat16" "bf16" 2,
    F32 "float32" "f32" 4,
    F64 "float64" "f64" 8,
    Complex64 "complex64" "c64" 8,
    Complex128 "complex128" "c128" 16,
    F8E4M3Fn "float8_e4m3fn" "e4m3fn" 1,
    F8E5M2 "float8_e5m2" "e5m2" 1,
}

impl DType {
    /// Whether ids may have this type.
    pub const fn is_integer(self) -> bool {
        self.is_signed_integer() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether it is a floating-point type, and not a complex one.
    pub(crate) const fn is_real_float(self) -> bool {
        !self.is_integer() && !matches!(self, Self::Bool | Self::Complex64 | Self::Complex128)
    }

    pub(crate) const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// An error about `what` unless this is `expected`.
    pub(crate) fn expect(self, expected: Self, what: &'static str) -> Result<()> {
        if self == expected {
            return Ok(());
        }
        Err(Error::WrongDType { what, expected: expected.name(), found: self.name() })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust number that has a [`DType`]. Elements of the other types are handled as bytes.
pub trait Element: sealed::PlainBytes {
    /// The matching type.
    const DTYPE: DType;
}

mod sealed {
    pub trait PlainBytes: bytemuck::Pod + Send + Sync {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::PlainBytes for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    usize => U64, f32 => F32, f64 => F64
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        }
        assert_eq!("bf16".parse::<DType>().unwrap(), DType::BF16);
        assert!("float".parse::<DType>().unwrap_err().to_string().contains("float32"));
    }
}
