//! Telling a file's format, by its content before its name.

use std::path::Path;

use serde_json::Value;

use super::vecs::Vectors;
use super::word2vec::{self, Word2Vec};
use super::{Container, Input, LFS_POINTER, ReadOptions, npy, npz, raw, safetensors, stamp};
use crate::Result;

const HEAD_BYTES: usize = 4096;

pub(crate) fn recognise(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    let input = Input::open(path, options.writable)?;
    Ok(Box::new(stamp::Stamped(by_content(input.clone(), options)?, input)))
}

fn by_content(input: Input, options: &ReadOptions) -> Result<Box<dyn Container>> {
    if options.offset.is_some() {
        return Ok(Box::new(raw::Raw(input)));
    }
    let head = input.head(HEAD_BYTES)?;
    if head.starts_with(npy::MAGIC) {
        return Ok(Box::new(npy::Npy(input)));
    }
    let vectors = match Vectors::open(&input, options) {
        Some(Ok(vectors)) => return Ok(Box::new(vectors)),
        unfit => unfit.and_then(Result::err),
    };
    let named_otherwise = input.has_extension(&["csv", "tsv", "txt", "gz", "arrow", "arrows"]);
    let is_raw = options.shape.is_some() && !named_otherwise;
    Ok(match &head[..] {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Box::new(npz::Npz::open(input)?),
        head if safetensors::matches(head, &input) => {
            Box::new(safetensors::Safetensors::open(input)?)
        }
        [b'P', b'A', b'R', b'1' | b'E', ..] if !is_text(&head) => open_parquet(input, options)?,
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0, ..] => open_ipc(input, options)?,
        // A stream's marker is weak: raw int32 that starts with -1 has it too.
        [0xff, 0xff, 0xff, 0xff, ..] if !is_raw => open_ipc(input, options)?,
        #[cfg(feature = "arrow")]
        _ if !is_raw && super::arrow::is_unmarked_stream(&input) => open_ipc(input, options)?,
        head => {
            if let Some(remedy) = refused(head) {
                return Err(input.damaged(remedy));
            }
            if let Some(vectors) = Word2Vec::open(&input, HEAD_BYTES) {
                return Ok(Box::new(vectors));
            }
            match head {
                _ if is_raw => open_raw(input, head)?,
                _ if is_text(head) || word2vec::counts(head).is_some() => open_csv(input, options)?,
                [0x1f, 0x8b, ..] | [0xff, 0xfe, _, 0, ..] | [0xfe, 0xff, 0, ..] => {
                    open_csv(input, options)?
                }
                _ if options.shape.is_some() => Box::new(raw::Raw(input)),
                _ => {
                    return Err(
                        vectors.unwrap_or_else(|| input.damaged(unrecognised(head, &input)))
                    );
                }
            }
        }
    })
}

pub(super) fn is_text(head: &[u8]) -> bool {
    !head.is_empty()
        && head.iter().all(|&byte| byte >= b' ' || b"\t\n\r\x0c\x1a\x1b".contains(&byte))
}

/// Whether `head` starts a JSON document, or lines of them.
#[cfg_attr(not(feature = "csv"), expect(dead_code))]
pub(super) fn is_json(head: &[u8]) -> bool {
    let is_nested = |value: serde_json::Result<Value>| match value {
        Ok(value) => value.is_array() || value.is_object(),
        Err(error) => error.is_eof(),
    };
    let head = head[..head.len().min(HEAD_BYTES)].trim_ascii_start();
    // Python writes these words, which JSON lacks.
    let text = String::from_utf8_lossy(head).replace("NaN", "0").replace("Infinity", "0");
    text.starts_with(['[', '{'])
        && serde_json::Deserializer::from_str(&text).into_iter().all(is_nested)
}

fn open_raw(input: Input, head: &[u8]) -> Result<Box<dyn Container>> {
    // Being printable is not enough: the bytes of the float 0.7 are "333?". Look for separators
    // too.
    let is_written_numbers = |text: &[u8]| {
        is_text(text)
            && text.iter().any(u8::is_ascii_digit)
            && text.iter().any(|byte| b"\n\r\t ,;|".contains(byte))
            && (text.is_ascii() || text.iter().any(|byte| b"\n\r".contains(byte)))
    };
    let without_zeros = |units: &[u8]| Vec::from_iter(units.iter().copied().filter(|&b| b != 0));
    let kind = match head {
        [0x1f, 0x8b, 8, 0..0x20, ..] => "gzip",
        [0xff, 0xfe, units @ ..] | [0xfe, 0xff, units @ ..]
            if is_written_numbers(&without_zeros(units)) =>
        {
            "text"
        }
        _ if is_written_numbers(head) => "text",
        _ => return Ok(Box::new(raw::Raw(input))),
    };
    Err(input.damaged(format!(
        "it looks like {kind}; leave out shape to open it as that, or give offset=0 to read it as \
         raw binary"
    )))
}

/// Defines a function that opens a format, or says which cargo feature it needs.
macro_rules! optional {
    ($name:ident, $feature:literal, $open:path) => {
        fn $name(input: Input, options: &ReadOptions) -> Result<Box<dyn Container>> {
            #[cfg(feature = $feature)]
            return Ok(Box::new($open(input, options)?));
            #[cfg(not(feature = $feature))]
            {
                let _ = options;
                Err(input.damaged(concat!("reading it needs the cargo feature ", $feature)))
            }
        }
    };
}

optional!(open_parquet, "parquet", super::arrow::open_parquet);
optional!(open_ipc, "arrow", super::arrow::open_ipc);
optional!(open_csv, "csv", super::csv::Csv::open);

pub(super) const TORCH_FILE: &str = "torch.save wrote this pickle, which is never loaded; save \
    the tensor with safetensors.torch.save_file or numpy.save";
const PICKLE: &str = "this is a pickle, which is never loaded; save the array as .npy";

/// If `head` has the signature of a format that we do not read, what to do about it. Only
/// signatures that raw numbers would not match by chance are listed.
fn refused(head: &[u8]) -> Option<&'static str> {
    // HDF5 may start after a block for the user, where MATLAB puts its own header.
    let is_hdf5 = |at| head.get(at..at + 8) == Some(b"\x89HDF\r\n\x1a\n");
    match head {
        _ if [0, 512, 1024, 2048].into_iter().any(is_hdf5) => Some(
            "HDF5 is not supported; save the array as .npy, or give the offset of a contiguous \
             data set, with its dtype and shape",
        ),
        [0x80, 2, 0x8a, 10, 0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, ..] => Some(TORCH_FILE),
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..] => Some(PICKLE),
        _ if head.starts_with(LFS_POINTER) => {
            Some("this is a Git LFS pointer, not the data; run `git lfs pull`")
        }
        _ => None,
    }
}

fn unrecognised(head: &[u8], input: &Input) -> &'static str {
    match head {
        [] => "the file is empty",
        [0x80, 2..=5, ..] => PICKLE,
        [b'F', b'E', b'A', b'1', ..] => "Feather version 1 is not supported; save it as version 2",
        [0xba, 0x16, 0x4f, 0x2f, ..] => {
            "this is a fastText model, which is not read; open its .vec file"
        }
        _ if input.has_extension(&["csv", "tsv", "txt"]) => {
            "it has NUL or other control bytes, so it is not text; save it as UTF-8, or give the \
             dtype and shape of raw binary"
        }
        _ => "not a known format; if it is raw binary, give its dtype and shape",
    }
}
