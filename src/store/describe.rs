//! From a path and the caller's options to a [`Source`].

use std::path::Path;

use super::{convert, directory};
use crate::Result;
use crate::error::invalid;
use crate::format::{self, Container, ReadOptions, Source, Typing};

/// Recognises a file or a directory.
pub(crate) fn container(path: &Path, options: &ReadOptions) -> Result<Box<dyn Container>> {
    if path.is_dir() {
        directory::recognise(path, options)
    } else {
        format::recognise(path, options)
    }
}

/// The table that `options` picks, in the type and the shape that they give.
pub(crate) fn describe(container: &dyn Container, options: &ReadOptions) -> Result<Source> {
    if options.columns.is_some() && (options.key.is_some() || !container.has_columns()) {
        return Err(invalid!("columns applies to Arrow, Parquet and CSV, in place of a key"));
    }
    let source = container.table(options)?;
    if options.dtype.is_some() || options.shape.is_some() {
        source.refuse_quantized("given another dtype or shape")?;
    }
    let source = match (source.typing, options.dtype) {
        (Typing::Inferred, Some(dtype)) => convert::converted(source, dtype)?,
        (_, dtype) => source.reinterpret(dtype)?,
    };
    match &options.shape {
        Some(shape) => source.reshape(shape),
        None => Ok(source),
    }
}
