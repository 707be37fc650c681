//! Importing edges between raw ids.

use std::path::PathBuf;

use hostgather::EdgeOptions;
use pyo3::prelude::*;

use crate::options::Options;
use crate::store::Store;

/// `maps` has the names of the nodes' map and of the targets', and whether ids stay text.
#[pyfunction]
pub fn import_edges(
    py: Python<'_>,
    store: &Store,
    paths: Vec<PathBuf>,
    names: Vec<String>,
    maps: (Option<String>, Option<String>, bool),
    reading: Options,
    replace: bool,
) -> PyResult<Vec<String>> {
    let (nodes, targets, text_ids) = maps;
    let options = EdgeOptions::new()
        .reading(reading.build()?)
        .names(names)
        .text_ids(text_ids)
        .replace(replace);
    let options = nodes.into_iter().fold(options, EdgeOptions::nodes);
    let options = targets.into_iter().fold(options, EdgeOptions::targets);
    let imported = store.write(py, |store| store.import_edges(&paths, &options))?;
    Ok(imported.tables.into_iter().map(|(name, _)| name).collect())
}
