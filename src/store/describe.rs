//! From a path and the caller's options to a [`Source`].

use std::path::Path;

use super::{convert, directory};
use crate::error::invalid;
use crate::format::{self, Container, ReadOptions, Source, Typing};
use crate::table::IdMaps;
use crate::{Error, Result};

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
    if let Some(name) = options.id_column.as_ref().filter(|_| source.details.ids.is_none()) {
        return Err(source.damaged(format!(
            "it has no column {name:?}; id_column applies to Arrow, Parquet and text"
        )));
    }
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

impl Source {
    /// Reads the table's raw ids. Whoever opens or imports a table calls this once.
    pub(crate) fn id_maps(&self) -> Result<IdMaps> {
        let ids = self.details.ids.as_ref().map(|ids| ids.read()?.into_map()).transpose();
        let maps = ids.map(|ids| {
            let mut maps = IdMaps::new(ids, self.details.categories.clone());
            (maps.unit, maps.columns) = (self.details.unit.clone(), self.columns[..].into());
            maps
        });
        maps.and_then(|maps| maps.check_rows(self.layout.rows()).map(|()| maps)).map_err(|error| {
            match error {
                Error::InvalidArgument(reason) => self.damaged(reason),
                error => error,
            }
        })
    }
}
