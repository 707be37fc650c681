//! How to open a file or a store.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::Residency;
use crate::format::{Progress, ReadOptions, fill_value};
use crate::tensor::number::Number;
use crate::{DType, Device, Numa};

/// How to open a file or a store.
///
/// ```
/// use hostgather::{DType, OpenOptions, Residency};
///
/// let raw = OpenOptions::new().dtype(DType::F32).shape(&[-1, 128]).residency(Residency::Load);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct OpenOptions {
    pub(crate) read: ReadOptions,
    pub(super) residency: Residency,
    pub(super) numa: Numa,
    pub(super) disk_cache_bytes: Option<usize>,
    device: Option<Device>,
}

impl OpenOptions {
    /// The file's only table, read-only, for the host, at [`Residency::Auto`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Which table: a member, a tensor, a column or a store's entry.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.read.key = Some(key.into());
        self
    }

    /// The number columns of an Arrow, Parquet or CSV file that make up a row, in order.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.read.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// The column of an Arrow, Parquet or text file that holds each row's raw id, as integers or
    /// text. It becomes the table's [`id_map`](crate::UnifiedTensor::id_map).
    pub fn id_column(mut self, name: impl Into<String>) -> Self {
        self.read.id_column = Some(name.into());
        self
    }

    /// The value of nulls and empty cells, which the table's type must hold. Without one they are
    /// an error, except where the file's writer meant NaN.
    pub fn fill(mut self, value: f64) -> Self {
        self.read.fill = Some(fill_value(value));
        self
    }

    /// Like [`fill`](Self::fill), for an integer that a float cannot hold exactly.
    pub fn fill_integer(mut self, value: i128) -> Self {
        self.read.fill = Some(Number::Integer(value));
        self
    }

    /// The element type of raw binary, of raw items such as NumPy's bfloat16, or of text.
    /// A file that declares another type is refused.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.read.dtype = Some(dtype);
        self
    }

    /// The shape of raw binary, or another shape for any table. One axis may be -1.
    pub fn shape(mut self, shape: &[i64]) -> Self {
        self.read.shape = Some(shape.into());
        self
    }

    /// Reads the file as raw binary from this byte on, whatever it looks like. The table may then
    /// end before the file does.
    pub fn offset(mut self, offset: u64) -> Self {
        self.read.offset = Some(offset);
        self
    }

    /// Whether the first row of a CSV file names the columns. Detected if not given.
    pub fn header(mut self, header: bool) -> Self {
        self.read.header = Some(header);
        self
    }

    /// Whether the last row of a CSV file is a total or a note, to leave out. If not given, one that
    /// is labelled as a total is an error.
    pub fn footer(mut self, footer: bool) -> Self {
        self.read.footer = Some(footer);
        self
    }

    /// The field separator of a CSV file: a character, or `"::"`. A space stands for any run of
    /// blanks. Detected if not given.
    pub fn separator(mut self, separator: impl Into<String>) -> Self {
        self.read.separator = Some(separator.into());
        self
    }

    /// Whether a `"` at the start of a CSV field quotes it, or is a plain character. If not given,
    /// it quotes, but a field that seems to swallow rows is an error.
    pub fn quotes(mut self, quotes: bool) -> Self {
        self.read.quotes = Some(quotes);
        self
    }

    /// The decimal mark of a CSV file, `.` or `,`. Detected if not given.
    pub fn decimal(mut self, decimal: char) -> Self {
        self.read.decimal = Some(decimal);
        self
    }

    /// How many lines of a CSV file come before its header or data. Detected if not given.
    pub fn skip_lines(mut self, lines: usize) -> Self {
        self.read.skip_lines = Some(lines);
        self
    }

    /// Whether a CSV row whose cells are all empty is a spacer to skip, and not missing values.
    /// In a file of one column, a blank line is such a row.
    pub fn skip_empty_rows(mut self, skip: bool) -> Self {
        self.read.skip_empty_rows = skip;
        self
    }

    /// Where the rows live.
    pub fn residency(self, residency: Residency) -> Self {
        Self { residency, ..self }
    }

    /// The most that a table left on disk keeps in memory, in each process. By default 1 GiB, or a
    /// sixteenth of the available memory if that is less.
    pub fn disk_cache_bytes(self, bytes: usize) -> Self {
        Self { disk_cache_bytes: Some(bytes), ..self }
    }

    /// Maps the file so that writes to the table reach it. The residency must be `Map` or `Auto`.
    pub fn writable(mut self, writable: bool) -> Self {
        self.read.writable = writable;
        self
    }

    /// The NUMA nodes for a table that is loaded.
    pub fn numa(self, numa: Numa) -> Self {
        Self { numa, ..self }
    }

    /// The device to map the table for.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Calls `report` during long work, on the calling thread, up to 20 times a second. If it
    /// breaks, the call fails with [`Error::Interrupted`](crate::Error::Interrupted) and leaves
    /// nothing changed.
    pub fn progress(
        mut self,
        report: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.read.progress = Some(Arc::new(report));
        self
    }

    pub(super) fn device_or_host(&self) -> Device {
        self.device.unwrap_or(Device::CPU)
    }
}

impl fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenOptions")
            .field("key", &self.read.key)
            .field("dtype", &self.read.dtype)
            .field("shape", &self.read.shape)
            .field("residency", &self.residency)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
