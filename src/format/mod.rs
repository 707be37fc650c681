//! One reader for each file format, all behind [`Container`].

#[cfg(feature = "arrow")]
pub(crate) mod arrow;
#[cfg(feature = "csv")]
pub(crate) mod csv;
mod details;
mod fortran;
mod input;
mod names;
pub(crate) mod npy;
mod npz;
mod partitions;
mod piece;
mod progress;
mod raw;
mod recognise;
mod safetensors;
mod sink;
mod source;
mod spool;
mod stamp;
mod vecs;
mod word2vec;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

#[cfg(any(feature = "arrow", feature = "csv"))]
use details::holds_unread_numbers;
pub(crate) use details::{Details, Ids};
use details::{IdValues, word_as_text};
pub(crate) use input::Input;
pub(crate) use names::Names;
pub(crate) use partitions::{PartitionValues, Partitions};
pub(crate) use piece::Piece;
pub use progress::Progress;
pub(crate) use progress::{Monitor, ProgressFn};
pub(crate) use recognise::recognise;
pub(crate) use sink::{Checksums, Shifted, Sink, Writer, load};
pub(crate) use source::Plain;
pub(crate) use source::{BATCH_BYTES, Checksum, Decode, Source, Typing, for_each_part};
pub(crate) use spool::Spool;
pub(crate) use stamp::Stamp;

use crate::error::list;
use crate::tensor::number::Number;
use crate::{DType, Error, IdMap, Result};

/// Deflate cannot shrink anything further than this.
const BEST_RATIO: u64 = 1032;
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What the caller says about a file, beyond what the file says itself.
#[derive(Clone, Default)]
pub(crate) struct ReadOptions {
    pub key: Option<String>,
    pub columns: Option<Vec<String>>,
    pub id_column: Option<String>,
    pub fill: Option<Number>,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<i64>>,
    pub offset: Option<u64>,
    pub header: Option<bool>,
    pub footer: Option<bool>,
    pub separator: Option<String>,
    pub quotes: Option<bool>,
    pub decimal: Option<char>,
    pub skip_lines: Option<usize>,
    pub skip_empty_rows: bool,
    pub writable: bool,
    pub progress: Option<ProgressFn>,
    /// Set by a data set whose text pandas wrote: every cell is a value, and an empty one is NaN.
    pub is_from_pandas: bool,
    /// Set for a shard of a text category: the labels of all the shards, so that codes agree.
    #[cfg_attr(not(feature = "arrow"), expect(dead_code))]
    pub categories: Option<IdMap>,
    /// Set for the shards of a partitioned table.
    pub partitions: Option<Arc<Partitions>>,
}

/// Shows every option that can change which bytes are read.
impl fmt::Debug for ReadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[rustfmt::skip]
        let Self {
            key, columns, id_column, fill, dtype, shape, offset, header, footer, separator, quotes,
            decimal, skip_lines, skip_empty_rows, is_from_pandas, partitions, writable: _,
            progress: _, categories: _,
        } = self;
        let text = (header, footer, separator, quotes, decimal, skip_lines, skip_empty_rows);
        let inner = (is_from_pandas, partitions.as_ref().map(|partitions| &partitions.columns));
        (key, columns, id_column, fill, dtype, shape, offset, text, inner).fmt(f)
    }
}

impl ReadOptions {
    pub(crate) fn with_key(&self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self.clone() }
    }
}

/// A file or a directory that holds tables.
pub(crate) trait Container: Send + Sync {
    /// The format's name.
    fn format(&self) -> &'static str;

    /// The names of the tables. A format that holds one nameless table has none.
    fn keys(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether the keys are columns, of which one table may take several.
    fn has_columns(&self) -> bool {
        false
    }

    /// Whether the columns make no one table unless the caller picks among them.
    fn is_ambiguous(&self, _options: &ReadOptions) -> bool {
        false
    }

    /// Whether an [unreadable](Self::unreadable) column holds numbers, and not names or notes.
    fn has_unread_numbers(&self, _column: &str) -> Result<bool> {
        Ok(false)
    }

    /// The columns that make no table, each with the reason.
    fn unreadable(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The table that `options` picks. An unknown key is [`Error::MissingKey`].
    fn table(&self, options: &ReadOptions) -> Result<Source>;
}

/// The place in `keys` of the one asked for, or of the only one.
pub(crate) fn choose(path: &Path, keys: &[String], key: Option<&str>) -> Result<usize> {
    let reason =
        match (key, keys) {
            (Some(key), _) => {
                return keys.iter().position(|known| known == key).ok_or_else(|| {
                    Error::MissingKey { path: path.into(), key: key.into(), known: keys.into() }
                });
            }
            (None, [_]) => return Ok(0),
            (None, []) => "it holds no table".into(),
            (None, _) => format!("it holds several tables, so give a key: {}", list(keys)),
        };
    Err(Error::Format { path: path.into(), reason })
}

/// A fill value. A whole float counts as an integer, so that an integer column keeps its type.
pub(crate) fn fill_value(value: f64) -> Number {
    let is_whole = value.fract() == 0.0 && value.abs() < 2f64.powi(53);
    if is_whole { Number::Integer(value as i128) } else { Number::Float(value) }
}

/// Refuses a key for a format that has none.
fn expect_no_key(input: &Input, options: &ReadOptions) -> Result<()> {
    match &options.key {
        Some(key) => choose(input.path(), &[], Some(key)).map(drop),
        None => Ok(()),
    }
}
