//! One reader for each file format, all behind [`Container`].

#[cfg(feature = "arrow")]
pub(crate) mod arrow;
#[cfg(feature = "csv")]
mod csv;
mod fortran;
mod input;
pub(crate) mod npy;
mod npz;
mod progress;
mod raw;
mod safetensors;
mod sink;
mod source;
mod stamp;

use std::fmt;
use std::path::Path;

pub(crate) use input::Input;
pub use progress::Progress;
pub(crate) use progress::{Monitor, ProgressFn};
pub(crate) use sink::{Checksums, Sink, Writer, load};
pub(crate) use source::{BATCH_BYTES, Checksum, Decode, Source, Typing, for_each_part};
pub(crate) use stamp::Stamp;

use crate::error::list;
use crate::{DType, Error, Result};

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// What the caller says about a file, beyond what the file says itself.
#[derive(Clone, Default)]
pub(crate) struct ReadOptions {
    pub key: Option<String>,
    pub columns: Option<Vec<String>>,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<i64>>,
    pub offset: Option<u64>,
    pub header: Option<bool>,
    pub separator: Option<char>,
    pub decimal: Option<char>,
    pub skip_lines: Option<usize>,
    pub skip_empty_rows: bool,
    pub writable: bool,
    pub progress: Option<ProgressFn>,
}

/// Shows every option that can change which bytes are read.
impl fmt::Debug for ReadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[rustfmt::skip]
        let Self {
            key, columns, dtype, shape, offset, header, separator, decimal, skip_lines,
            skip_empty_rows, writable: _, progress: _,
        } = self;
        let text = (header, separator, decimal, skip_lines, skip_empty_rows);
        (key, columns, dtype, shape, offset, text).fmt(f)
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
    #[cfg(feature = "cli")]
    fn is_ambiguous(&self) -> bool {
        false
    }

    /// The table that `options` picks.
    fn table(&self, options: &ReadOptions) -> Result<Source>;
}

/// Recognises a file, by its content before its name.
pub(crate) fn recognise(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    let input = Input::open(path, options.writable)?;
    Ok(Box::new(stamp::Stamped(by_content(input.clone(), options)?, input)))
}

fn by_content(input: Input, options: &ReadOptions) -> Result<Box<dyn Container>> {
    if options.offset.is_some() {
        return Ok(Box::new(raw::Raw(input)));
    }
    let head = input.head(4096)?;
    let named_otherwise = input.has_extension(&["csv", "tsv", "txt", "gz", "arrow", "arrows"]);
    let is_raw = options.shape.is_some() && !named_otherwise;
    Ok(match &head[..] {
        head if head.starts_with(npy::MAGIC) => Box::new(npy::Npy(input)),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Box::new(npz::Npz::open(input)?),
        head if safetensors::matches(head, &input) => {
            Box::new(safetensors::Safetensors::open(input)?)
        }
        [b'P', b'A', b'R', b'1' | b'E', ..] if !is_text(&head) => open_parquet(input)?,
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0, ..] => open_ipc(input)?,
        // A stream's marker is weak: raw int32 that starts with -1 has it too.
        [0xff, 0xff, 0xff, 0xff, ..] if !is_raw => open_ipc(input)?,
        head if head.starts_with(LFS_POINTER) => return Err(input.damaged(unrecognised(head))),
        head if is_raw => match unlike_raw(head) {
            None => Box::new(raw::Raw(input)),
            Some(kind) => {
                return Err(input.damaged(format!(
                    "it looks like {kind}; leave out shape to open it as that, or give offset=0 \
                     to read it as raw binary"
                )));
            }
        },
        head if is_text(head) => open_csv(input, options)?,
        [0x1f, 0x8b, ..] | [0xff, 0xfe, _, 0, ..] | [0xfe, 0xff, 0, ..] => {
            open_csv(input, options)?
        }
        _ if options.shape.is_some() => Box::new(raw::Raw(input)),
        head => return Err(input.damaged(unrecognised(head))),
    })
}

fn is_text(head: &[u8]) -> bool {
    !head.is_empty() && head.iter().all(|&byte| byte >= b' ' || b"\t\n\r\x0c\x1a".contains(&byte))
}

/// What a file seems to be, if the signs are too strong for raw numbers to show them by chance.
fn unlike_raw(head: &[u8]) -> Option<&'static str> {
    // A repeated float can be all printable, as 0.7 is "333?", so it takes more than that.
    let is_written_numbers = |text: &[u8]| {
        is_text(text)
            && text.iter().any(u8::is_ascii_digit)
            && text.iter().any(|byte| b"\n\r\t ,;|".contains(byte))
            && (text.is_ascii() || text.iter().any(|byte| b"\n\r".contains(byte)))
    };
    match head {
        [0x1f, 0x8b, 8, 0..0x20, ..] => Some("gzip"),
        [0xff, 0xfe, units @ ..] | [0xfe, 0xff, units @ ..] => {
            let text: Vec<_> = units.iter().copied().filter(|&byte| byte != 0).collect();
            is_written_numbers(&text).then_some("text")
        }
        _ => is_written_numbers(head).then_some("text"),
    }
}

/// Defines a function that opens a format, or says which cargo feature it needs.
macro_rules! optional {
($name:ident($input:ident $(, $options:ident)?), $feature:literal, $open:path) => {
fn $name($input: Input $(, $options: &ReadOptions)?) -> Result<Box<dyn Container>> {
#[cfg(feature = $feature)]
return Ok(Box::new($open($input $(, $options)?)?));
#[cfg(not(feature = $feature))]
{
$(let _ = $options;)?
Err($input.damaged(concat!("reading it needs the cargo feature ", $feature)))
}
}
};
}

optional!(open_parquet(input), "parquet", arrow::Parquet::open);
optional!(open_ipc(input), "arrow", arrow::Ipc::open);
optional!(open_csv(input, options), "csv", csv::Csv::open);

fn unrecognised(head: &[u8]) -> &'static str {
    match head {
        [] => "the file is empty",
        [0x80, 2..=5, ..] => "this is a pickle, which is never loaded; save the array as .npy",
        [b'F', b'E', b'A', b'1', ..] => "Feather version 1 is not supported; save it as version 2",
        [0x89, b'H', b'D', b'F', ..] => "HDF5 is not supported; save the array as .npy",
        _ if head.starts_with(LFS_POINTER) => {
            "this is a Git LFS pointer, not the data; run `git lfs pull`"
        }
        _ => "not a known format; if it is raw binary, give its dtype and shape",
    }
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

/// Refuses a key for a format that has none.
fn expect_no_key(input: &Input, options: &ReadOptions) -> Result<()> {
    match &options.key {
        Some(key) => choose(input.path(), &[], Some(key)).map(drop),
        None => Ok(()),
    }
}
