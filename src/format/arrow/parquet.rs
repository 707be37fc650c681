//! Parquet, with a task for each row group, or several where there are threads to spare.

use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelector,
};
use parquet::basic::Encoding;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use super::columns::{self, Selection, item};
use super::rows::Rows;
use super::{MOST_METADATA_BYTES, guarded};
use crate::format::input::Reader;
use crate::format::source::CHANGED;
use crate::format::{Container, Decode, Input, ReadOptions, Sink, Source, for_each_part};
use crate::os::threads;
use crate::{Error, Result};

/// Each part of a row group has to skip those before it, at about a third of the cost of reading them.
const MOST_PARTS: usize = 4;
const LEAST_PART_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(crate) struct Parquet {
    input: Input,
    metadata: ArrowReaderMetadata,
    /// The same, with the types that are quickest to decode.
    for_reading: ArrowReaderMetadata,
}

/// The crate decodes lists of a fixed size an element at a time. Their lengths are checked here.
fn without_fixed_sizes(field: &FieldRef) -> FieldRef {
    match field.data_type() {
        DataType::FixedSizeList(item, _) => {
            let list = DataType::LargeList(without_fixed_sizes(item));
            Arc::new(Field::clone(field).with_data_type(list))
        }
        _ => Arc::clone(field),
    }
}

impl Parquet {
    pub(crate) fn open(input: Input) -> Result<Self> {
        let footer = match input.bytes(input.len().saturating_sub(8), 8)?[..] {
            [a, b, c, d, b'P', b'A', b'R', b'1'] => u32::from_le_bytes([a, b, c, d]) as usize,
            [.., b'P', b'A', b'R', b'E'] => return Err(input.damaged("it is encrypted")),
            _ => return Err(input.damaged("truncated: it does not end with Parquet's footer")),
        };
        if footer > MOST_METADATA_BYTES {
            let reason =
                format!("its footer of {footer} bytes is over the limit, {MOST_METADATA_BYTES}");
            return Err(input.damaged(reason));
        }
        let load = || ArrowReaderMetadata::load(&input, ArrowReaderOptions::new());
        let metadata = guarded(input.path(), load)?;
        let fields: Fields = metadata.schema().fields().iter().map(without_fixed_sizes).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let retype = || ArrowReaderMetadata::try_new(Arc::clone(metadata.metadata()), options);
        let for_reading = guarded(input.path(), retype).unwrap_or_else(|_| metadata.clone());
        Ok(Self { input, metadata, for_reading })
    }

    /// The crate refuses to skip deltas that wrap round, although it reads them.
    fn can_skip_rows(&self) -> bool {
        let chunks = self.metadata.metadata().row_groups().iter().flat_map(|group| group.columns());
        chunks.flat_map(|chunk| chunk.encodings()).all(|used| used != Encoding::DELTA_BINARY_PACKED)
    }

    /// Gives `take` the selected columns of a row group, or of its `rows`, `step` rows at a time,
    /// until it says no.
    fn read_group(
        &self,
        group: usize,
        rows: Option<Range<usize>>,
        selection: &Selection,
        step: usize,
        mut take: impl FnMut(Vec<ArrayRef>) -> Result<bool>,
    ) -> Result<()> {
        let (Self { input, for_reading: metadata, .. }, path) = (self.clone(), self.input.path());
        let start = || {
            let mask = ProjectionMask::roots(metadata.parquet_schema(), selection.projection());
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(input, metadata);
            let builder = match &rows {
                Some(rows) => {
                    let picks =
                        vec![RowSelector::skip(rows.start), RowSelector::select(rows.len())];
                    builder.with_row_selection(picks.into())
                }
                None => builder,
            };
            builder.with_projection(mask).with_row_groups(vec![group]).with_batch_size(step).build()
        };
        let place = |error: Error| match error {
            Error::Format { reason, .. } => {
                Error::format(path, format!("row group {group}: {reason}"))
            }
            error => error,
        };
        let mut batches = guarded(path, start).map_err(place)?;
        while let Some(batch) = guarded(path, || batches.next().transpose()).map_err(place)? {
            if !take(selection.arrange(&batch))? {
                break;
            }
        }
        Ok(())
    }
}

impl Container for Parquet {
    fn format(&self) -> &'static str {
        "parquet"
    }

    fn keys(&self) -> Vec<String> {
        columns::keys(self.metadata.schema())
    }

    fn has_columns(&self) -> bool {
        true
    }

    #[cfg(feature = "cli")]
    fn is_ambiguous(&self) -> bool {
        columns::obvious(self.metadata.schema()).is_none()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let selection = Selection::new(self.input.path(), self.metadata.schema(), options)?;
        let file = self.metadata.metadata();
        let mut starts = vec![0usize];
        for group in file.row_groups() {
            let rows = usize::try_from(group.num_rows()).unwrap_or(usize::MAX);
            starts.push(starts[starts.len() - 1].saturating_add(rows));
        }
        let rows = starts[starts.len() - 1];
        if i64::try_from(rows) != Ok(file.file_metadata().num_rows()) {
            return Err(self.input.damaged("its row groups do not add up to its number of rows"));
        }
        let mut lengths = selection.declared_lengths();
        if item(selection.fields[0].data_type()).is_some()
            && let Some(group) = starts.windows(2).position(|pair| pair[0] < pair[1])
        {
            self.read_group(group, None, &selection, 1, |first| {
                lengths = selection.measure(&first)?;
                Ok(false)
            })?;
        }
        let layout = selection.layout(rows, &lengths)?;
        let rows = Rows { selection: selection.clone(), lengths, row_bytes: layout.row_bytes() };
        Ok(selection.source(layout, "it is Parquet", Groups { file: self.clone(), rows, starts }))
    }
}

struct Groups {
    file: Parquet,
    rows: Rows,
    /// The first row of each group, and the end of the last.
    starts: Vec<usize>,
}

impl Decode for Groups {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let Self { file, rows, starts } = self;
        // A list's levels take as much room again, and all of it should stay in the cache.
        let step = if rows.lengths.is_empty() { rows.step() } else { rows.step().div_ceil(8) };
        let groups = starts.len() - 1;
        let bytes_a_group = starts[groups] * rows.row_bytes / groups.max(1);
        let parts = match bytes_a_group / LEAST_PART_BYTES {
            0 | 1 => 1,
            _ if !file.can_skip_rows() => 1,
            most => (threads::count() / groups).clamp(1, most.min(MOST_PARTS)),
        };
        for_each_part(groups * parts, |task| {
            let (group, part) = (task / parts, task % parts);
            let edge = |part| (starts[group + 1] - starts[group]) * part / parts;
            let (mut row, end) = (starts[group] + edge(part), starts[group] + edge(part + 1));
            // The last part asks for a row too many, to notice a group with more than it declares.
            let wanted =
                (parts > 1).then(|| edge(part)..edge(part + 1) + usize::from(part + 1 == parts));
            file.read_group(group, wanted, &rows.selection, step, |columns| {
                let first = row;
                row += columns[0].len();
                if row <= end {
                    rows.write(&columns, first, sink)?;
                }
                Ok(row <= end)
            })?;
            if row == end { Ok(()) } else { Err(file.input.damaged(CHANGED)) }
        })
    }
}

impl Length for Input {
    fn len(&self) -> u64 {
        Input::len(self)
    }
}

/// The crate's own reader for a `File` moves a cursor that all threads share.
impl ChunkReader for Input {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(self.reader(start..self.len())))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes(start, length).map(Bytes::from).map_err(|e| ParquetError::External(e.into()))
    }
}
