//! How each of Arrow's types is read.

use arrow_schema::{DataType, Field, FieldRef, TimeUnit};

use crate::DType;

const MOST_LIST_DEPTH: usize = 32;
/// A field's metadata has this key, with the type's code, if the Arrow crates do not know its type.
pub(super) const UNKNOWN_TYPE: &str = "hostgather.unknown_type";

/// The types that Arrow and we both have.
pub(super) const NUMBERS: [(DataType, DType); 12] = [
    (DataType::Boolean, DType::Bool),
    (DataType::Int8, DType::I8),
    (DataType::Int16, DType::I16),
    (DataType::Int32, DType::I32),
    (DataType::Int64, DType::I64),
    (DataType::UInt8, DType::U8),
    (DataType::UInt16, DType::U16),
    (DataType::UInt32, DType::U32),
    (DataType::UInt64, DType::U64),
    (DataType::Float16, DType::F16),
    (DataType::Float32, DType::F32),
    (DataType::Float64, DType::F64),
];

/// The element of a list of any kind.
pub(super) fn item(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::FixedSizeList(item, _)
        | DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => Some(item),
        _ => None,
    }
}

/// A column's own type, and then that of each level of its lists.
pub(super) fn levels(data_type: &DataType) -> impl Iterator<Item = &DataType> {
    std::iter::successors(Some(data_type), |outer| item(outer).map(|item| item.data_type()))
}

pub(super) fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

/// How a column reads.
#[derive(Clone, Copy)]
pub(super) struct Kind {
    pub dtype: DType,
    /// How many lists its values are in.
    pub depth: usize,
    pub meaning: Meaning,
    /// Whether the array holds indices into a dictionary of the values.
    pub is_dictionary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    Number,
    /// A count of this unit.
    Time(&'static str),
    /// The code of a label in a text category.
    Code,
}

impl Kind {
    pub(super) fn of(data_type: &DataType) -> Option<Self> {
        let (depth, leaf) = levels(data_type).enumerate().take(MOST_LIST_DEPTH + 1).last()?;
        let (value, is_dictionary) = match leaf {
            DataType::Dictionary(_, value) => (&**value, true),
            value => (value, false),
        };
        let time = |unit: &TimeUnit| {
            Meaning::Time(match unit {
                TimeUnit::Second => "s",
                TimeUnit::Millisecond => "ms",
                TimeUnit::Microsecond => "us",
                TimeUnit::Nanosecond => "ns",
            })
        };
        let (dtype, meaning) = match value {
            DataType::Date32 => (DType::I32, Meaning::Time("days")),
            DataType::Date64 => (DType::I64, Meaning::Time("ms")),
            DataType::Time32(unit) => (DType::I32, time(unit)),
            DataType::Timestamp(unit, _) | DataType::Duration(unit) | DataType::Time64(unit) => {
                (DType::I64, time(unit))
            }
            _ if is_text(value) && is_dictionary && depth == 0 => (DType::I32, Meaning::Code),
            _ => (NUMBERS.iter().find(|number| number.0 == *value)?.1, Meaning::Number),
        };
        Some(Self { dtype, depth, meaning, is_dictionary })
    }

    pub(super) fn is_float(self) -> bool {
        matches!(self.dtype, DType::F16 | DType::F32 | DType::F64)
    }
}

/// Why a column that has no [`Kind`] makes no table.
pub(super) fn why_unreadable(field: &Field) -> String {
    match (field.metadata().get(UNKNOWN_TYPE), field.data_type()) {
        (Some(code), _) => format!("holds the unknown type {code:?}"),
        (_, DataType::Null) => "holds only nulls, of no type".into(),
        (_, text) if is_text(text) => {
            "holds text, not numbers; id_column reads it as raw ids".into()
        }
        (_, other) => format!("holds {other}, not numbers"),
    }
}
