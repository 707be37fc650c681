//! The options for opening files, stores and Arrow data.

use hostgather::{Numa, OpenOptions};
use pyo3::prelude::*;

use crate::call::parse;

/// A dict, from which any key but `device` may be missing.
#[derive(FromPyObject)]
pub struct Options {
    #[pyo3(item)]
    device: String,
    #[pyo3(item, default)]
    residency: Option<String>,
    #[pyo3(item, default)]
    numa: Option<u32>,
    #[pyo3(item, default)]
    writable: bool,
    #[pyo3(item, default)]
    disk_cache_bytes: Option<usize>,
    #[pyo3(item, default)]
    key: Option<String>,
    #[pyo3(item, default)]
    columns: Option<Vec<String>>,
    #[pyo3(item, default)]
    id_column: Option<String>,
    #[pyo3(item, default)]
    fill: Option<f64>,
    #[pyo3(item, default)]
    fill_integer: Option<i128>,
    #[pyo3(item, default)]
    dtype: Option<String>,
    #[pyo3(item, default)]
    shape: Option<Vec<i64>>,
    #[pyo3(item, default)]
    offset: Option<u64>,
    #[pyo3(item, default)]
    header: Option<bool>,
    #[pyo3(item, default)]
    footer: Option<bool>,
    #[pyo3(item, default)]
    separator: Option<String>,
    #[pyo3(item, default)]
    quotes: Option<bool>,
    #[pyo3(item, default)]
    decimal: Option<char>,
    #[pyo3(item, default)]
    skip_lines: Option<usize>,
    #[pyo3(item, default)]
    skip_empty_rows: bool,
}

pub fn numa_of(node: Option<u32>) -> Numa {
    node.map_or(Numa::Interleave, Numa::Node)
}

/// Builders with arguments that may not have been given.
pub trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<T> Given for T {}

impl Options {
    pub fn build(self) -> PyResult<OpenOptions> {
        Ok(OpenOptions::new()
            .device(parse(&self.device)?)
            .numa(numa_of(self.numa))
            .writable(self.writable)
            .skip_empty_rows(self.skip_empty_rows)
            .given(self.residency.as_deref().map(parse).transpose()?, OpenOptions::residency)
            .given(self.dtype.as_deref().map(parse).transpose()?, OpenOptions::dtype)
            .given(self.disk_cache_bytes, OpenOptions::disk_cache_bytes)
            .given(self.key, OpenOptions::key)
            .given(self.columns, OpenOptions::columns)
            .given(self.id_column, OpenOptions::id_column)
            .given(self.fill, OpenOptions::fill)
            .given(self.fill_integer, OpenOptions::fill_integer)
            .given(self.shape.as_deref(), OpenOptions::shape)
            .given(self.offset, OpenOptions::offset)
            .given(self.header, OpenOptions::header)
            .given(self.footer, OpenOptions::footer)
            .given(self.separator, OpenOptions::separator)
            .given(self.quotes, OpenOptions::quotes)
            .given(self.decimal, OpenOptions::decimal)
            .given(self.skip_lines, OpenOptions::skip_lines))
    }
}
