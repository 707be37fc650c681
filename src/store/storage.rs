//! The type or encoding that an import is asked to store tables in, and the values that it spares.

use super::convert::{self, Exact};
use super::quantize;
use crate::format::Source;
use crate::{DType, Encoding, Result};

/// A table or a column whose name has one of these words holds keys, not measurements.
const KEY_WORDS: [&str; 8] =
    ["id", "ids", "index", "indices", "label", "labels", "split", "splits"];
/// So does one whose name ends with one of these. An "edge-feat" does not.
const LAST_KEY_WORDS: [&str; 2] = ["edge", "edges"];

#[derive(Clone, Copy, Debug)]
pub(super) enum Storage {
    Plain(DType),
    Quantized(Encoding),
}

impl Storage {
    /// Converts the table `name`. Rounding an integer, an id or a label is an error.
    pub(super) fn apply(self, name: &str, rows: Source) -> Result<Source> {
        let exact = exact_values(name, &rows);
        match self {
            Self::Plain(dtype) => convert::converted_keeping(rows, dtype, exact),
            Self::Quantized(encoding)
                if matches!(exact, Exact::None) || rows.quantized.is_some() =>
            {
                quantize::quantized(rows, encoding)
            }
            Self::Quantized(encoding) => Err(rows.damaged(format!(
                "{name:?} holds integers, ids or labels, which {encoding} would round; import \
                 those as they are"
            ))),
        }
    }

    /// Whether a table that the user did not pick, but that came with the rest, stays as it is.
    pub(super) fn spares(self, name: &str, rows: &Source) -> bool {
        let rounds = !matches!(self, Self::Plain(dtype) if is_whole(dtype));
        rounds && (matches!(exact_values(name, rows), Exact::All) || name == "y")
    }
}

fn exact_values(name: &str, rows: &Source) -> Exact {
    let dtype = rows.quantized.as_ref().map_or(&rows.layout, |(_, read)| read).dtype();
    let columns: Vec<_> = rows.columns.iter().map(|column| names_keys(column)).collect();
    if is_whole(dtype) || names_keys(name) {
        Exact::All
    } else if columns.contains(&true) && columns.len() == rows.layout.row_elements() {
        Exact::Columns(columns)
    } else {
        Exact::None
    }
}

fn is_whole(dtype: DType) -> bool {
    dtype.is_integer() || dtype == DType::Bool
}

fn names_keys(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic()).filter(|w| !w.is_empty());
    words.clone().any(|word| KEY_WORDS.contains(&word))
        || words.next_back().is_some_and(|word| LAST_KEY_WORDS.contains(&word))
}
