//! The arguments that say how to read a file.

use std::path::Path;

use crate::error::invalid;
use crate::format::fill_value;
use crate::tensor::number::Number;
use crate::{DType, Device, Numa, OpenOptions, Residency, Result, UnifiedTensor};

/// How to find a table in a file.
#[derive(clap::Args)]
#[command(next_help_heading = "Reading the source")]
pub(super) struct ReadArguments {
    /// Which table, where there are several: a member, a tensor, a column or a store's entry.
    /// `import` and `info` take more than one
    #[arg(long)]
    pub key: Vec<String>,
    /// The number columns that make up a row (Arrow, Parquet, CSV)
    #[arg(long, value_delimiter = ',', value_name = "A,B", conflicts_with = "key")]
    columns: Option<Vec<String>>,
    /// The column of raw ids, which become the table's id map (Arrow, Parquet, text)
    #[arg(long, value_name = "NAME")]
    id_column: Option<String>,
    /// The value of nulls and empty cells, such as 0 or nan
    #[arg(long, value_parser = number, allow_hyphen_values = true, value_name = "VALUE")]
    fill: Option<Number>,
    /// The element type of raw binary, raw items or text, such as float32
    #[arg(long)]
    dtype: Option<DType>,
    /// The shape of raw binary; one length may be -1
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, value_name = "R,C")]
    shape: Option<Vec<i64>>,
    /// Read the file as raw binary from this byte on
    #[arg(long, value_name = "BYTES")]
    offset: Option<u64>,
    /// CSV: whether the first row names the columns [default: detected]
    #[arg(long)]
    header: Option<bool>,
    /// CSV: whether the last row is a total or a note, to leave out
    #[arg(long)]
    footer: Option<bool>,
    /// CSV: what separates the fields, such as ';', '::' or tab [default: detected]
    #[arg(long, value_name = "TEXT")]
    separator: Option<String>,
    /// CSV: whether a " at the start of a field quotes it
    #[arg(long)]
    quotes: Option<bool>,
    /// CSV: the decimal mark [default: detected]
    #[arg(long, value_name = "CHAR")]
    decimal: Option<char>,
    /// CSV: lines before the header or the data [default: detected]
    #[arg(long, value_name = "N")]
    skip_lines: Option<usize>,
    /// CSV: skip rows whose cells are all empty
    #[arg(long)]
    skip_empty_rows: bool,
}

fn separator(text: &str) -> &str {
    match text {
        "tab" | "\\t" => "\t",
        "space" => " ",
        _ => text,
    }
}

fn number(text: &str) -> Result<Number, std::num::ParseFloatError> {
    text.parse().map(Number::Integer).or_else(|_| text.parse().map(fill_value))
}

impl ReadArguments {
    /// The options for opening. They have a key only if exactly one was given.
    pub(super) fn options(&self) -> OpenOptions {
        let mut options = OpenOptions::new();
        let read = &mut options.read;
        read.key = self.key.first().filter(|_| self.key.len() == 1).cloned();
        (read.columns, read.id_column) = (self.columns.clone(), self.id_column.clone());
        read.fill = self.fill;
        (read.dtype, read.shape, read.offset) = (self.dtype, self.shape.clone(), self.offset);
        (read.header, read.footer, read.quotes) = (self.header, self.footer, self.quotes);
        read.separator = self.separator.as_deref().map(|text| separator(text).into());
        (read.decimal, read.skip_lines) = (self.decimal, self.skip_lines);
        read.skip_empty_rows = self.skip_empty_rows;
        options
    }
}

/// How to find a table in a file, and where to keep its rows. Flatten it in last.
#[derive(clap::Args)]
pub(super) struct SourceArguments {
    /// Where the rows live: auto, map, load, shared or disk
    #[arg(long, default_value_t)]
    residency: Residency,
    /// The size of the row cache of a table left on disk [default: at most 1 GiB]
    #[arg(long, value_name = "BYTES")]
    disk_cache_bytes: Option<usize>,
    /// The NUMA nodes for a loaded table
    #[arg(long, default_value_t)]
    numa: Numa,
    #[command(flatten)]
    read: ReadArguments,
}

impl SourceArguments {
    pub(super) fn open(&self, path: &Path, device: Device) -> Result<UnifiedTensor> {
        if self.read.key.len() > 1 {
            return Err(invalid!("--key may be given only once here"));
        }
        let mut options = self.read.options().residency(self.residency).numa(self.numa);
        if let Some(bytes) = self.disk_cache_bytes {
            options = options.disk_cache_bytes(bytes);
        }
        crate::open(path, &options.device(device))
    }
}
