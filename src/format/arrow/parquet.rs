//! Parquet, with a task for each row group, or several where there are threads to spare.

use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelector,
};
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::Page;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};

use super::columnar::{Batches, Visit, checked_by_reading};
use super::columns::Selection;
use super::kinds::{is_text, levels};
use super::partitioned::{File, VisitMany, with_partitions};
use super::rows::Rows;
use super::{MOST_METADATA_BYTES, guarded};
use crate::format::input::Reader;
use crate::format::source::CHANGED;
use crate::format::{Container, Decode, Input, ReadOptions, Sink, Source, for_each_part};
use crate::os::threads;
use crate::{Error, Result};

/// The most tasks for one row group. Each must skip the rows before its own, at about a third of
/// the cost of reading them.
const MOST_PARTS: usize = 4;
const LEAST_PART_BYTES: usize = 4 << 20;

struct Parquet {
    input: Input,
    /// With the types that are quickest to decode.
    metadata: ArrowReaderMetadata,
    /// The first of each column's chunks in a row group.
    first_leaves: Vec<usize>,
}

/// The type to decode a column as. The crate decodes lists of a fixed size an element at a time,
/// would pack numbers into a dictionary only for us to unpack it, and can run out of narrow keys.
fn for_decoding(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::FixedSizeList(item, _) => DataType::LargeList(for_decoding(item)),
        DataType::Dictionary(_, value) if is_text(value) => {
            DataType::Dictionary(DataType::Int32.into(), DataType::LargeUtf8.into())
        }
        DataType::Dictionary(_, value) => DataType::clone(value),
        _ => return Arc::clone(field),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

pub(crate) fn open_parquet(input: Input, reading: &ReadOptions) -> Result<impl Container + use<>> {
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
    let declared = guarded(input.path(), load)?;
    let schema = Arc::clone(declared.schema());
    let fields: Fields = schema.fields().iter().map(for_decoding).collect();
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    let retype = || ArrowReaderMetadata::try_new(Arc::clone(declared.metadata()), options);
    let metadata = guarded(input.path(), retype).unwrap_or(declared);

    let (leaves, mut first_leaves) = (metadata.parquet_schema(), vec![0; schema.fields().len()]);
    for leaf in (0..leaves.num_columns()).rev() {
        first_leaves
            .get_mut(leaves.get_column_root_idx(leaf))
            .into_iter()
            .for_each(|first| *first = leaf);
    }
    let file = Parquet { input: input.clone(), metadata, first_leaves };
    Ok(with_partitions(input.path(), schema, file, reading))
}

impl Parquet {
    fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    /// The chunk of a column in each row group, with the group's number of rows.
    fn chunks(&self, column: usize) -> impl Iterator<Item = (&ColumnChunkMetaData, usize)> {
        let leaf = self.first_leaves[column];
        let groups = self.groups().iter();
        groups
            .filter_map(move |group| Some((group.columns().get(leaf)?, group.num_rows() as usize)))
    }

    /// Arrow's C++ library before version 3 compressed version 2 pages, but flagged them as not
    /// compressed. The crate believes the flag, and would take the packed bytes for values.
    fn refuse_mislabelled_pages(&self, column: usize) -> Result<()> {
        let writer = self.metadata.metadata().file_metadata().created_by().unwrap_or_default();
        if !writer.starts_with("parquet-cpp version 1.") {
            return Ok(());
        }
        let (input, path) = (Arc::new(self.input.clone()), self.input.path());
        for (chunk, rows) in self.chunks(column) {
            if chunk.compression() == Compression::UNCOMPRESSED {
                continue;
            }
            let open = || SerializedPageReader::new(Arc::clone(&input), chunk, rows, None);
            let mut pages = guarded(path, open)?;
            while let Some(page) = guarded(path, || pages.next().transpose())? {
                match page {
                    // One writer keeps to one version of page.
                    Page::DataPage { .. } => return Ok(()),
                    Page::DataPageV2 { is_compressed: false, .. } => {
                        return Err(self.input.damaged(format!(
                            "{} flags its compressed pages as not compressed; read the file with a \
                             current pyarrow, and write it again",
                            writer.trim()
                        )));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// The crate reads Spark's INT96 times as nanoseconds, which wrap round outside 1677 to 2262.
    fn refuse_wrapping_times(&self, column: usize) -> Result<()> {
        const TIMES_AT_ONCE: usize = 1 << 16;
        let (field, path) = (self.metadata.schema().field(column), self.input.path());
        let leaf = levels(field.data_type()).last();
        if !matches!(leaf, Some(DataType::Timestamp(TimeUnit::Nanosecond, _))) {
            return Ok(());
        }
        for (chunk, rows) in self.chunks(column).filter(|own| own.0.column_type() == Type::INT96) {
            let open =
                || SerializedPageReader::new(Arc::new(self.input.clone()), chunk, rows, None);
            let pages = Box::new(guarded(path, open)?);
            let mut reader = ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), pages);
            loop {
                let (mut nulls, mut lists, mut times) = (Vec::new(), Vec::new(), Vec::new());
                let read = || {
                    reader.read_records(
                        TIMES_AT_ONCE,
                        Some(&mut nulls),
                        Some(&mut lists),
                        &mut times,
                    )
                };
                if guarded(path, read)?.0 == 0 {
                    break;
                } else if times
                    .iter()
                    .any(|time| time.to_seconds().saturating_abs() >= i64::MAX / 1_000_000_000)
                {
                    return Err(self.input.damaged(format!(
                        "column {:?} has an INT96 time outside 1677 to 2262, which nanoseconds \
                         cannot hold; write it again in microseconds",
                        field.name()
                    )));
                }
            }
        }
        Ok(())
    }

    fn refuse_misread(&self, column: usize) -> Result<()> {
        self.refuse_mislabelled_pages(column).and_then(|()| self.refuse_wrapping_times(column))
    }

    /// The crate refuses to skip deltas that wrap round, although it reads them.
    fn can_skip_rows(&self) -> bool {
        let chunks = self.groups().iter().flat_map(|group| group.columns());
        chunks.flat_map(|chunk| chunk.encodings()).all(|used| used != Encoding::DELTA_BINARY_PACKED)
    }

    /// Gives `take` the columns at `indices` of a row group, or of its `rows`, `step` rows at a
    /// time, until it returns false. Returns whether it read to the end.
    fn read_group(
        &self,
        group: usize,
        rows: Option<Range<usize>>,
        indices: &[usize],
        step: usize,
        mut take: impl FnMut(Vec<ArrayRef>) -> Result<bool>,
    ) -> Result<bool> {
        let (input, metadata, path) =
            (self.input.clone(), self.metadata.clone(), self.input.path());
        // The crate gives each column once, in the schema's order.
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let start = || {
            let mask = ProjectionMask::roots(metadata.parquet_schema(), sorted.iter().copied());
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
            let column = |&index| batch.column(sorted.partition_point(|&at| at < index)).clone();
            if batch.num_rows() > 0 && !take(indices.iter().map(column).collect())? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl File for Parquet {
    fn len(&self) -> usize {
        usize::try_from(self.metadata.metadata().file_metadata().num_rows()).unwrap_or(0)
    }

    fn read(&self, columns: &[usize], step: usize, visit: &mut VisitMany<'_>) -> Result<()> {
        columns.iter().try_for_each(|&column| self.refuse_misread(column))?;
        for group in 0..self.groups().len() {
            if !self.read_group(group, None, columns, step, &mut *visit)? {
                break;
            }
        }
        Ok(())
    }
}

impl Batches for Parquet {
    const FORMAT: &'static str = "parquet";

    fn scan(&self, column: usize, step: usize, visit: &mut Visit<'_>) -> Result<()> {
        self.read(&[column], step, &mut |arrays| visit(&arrays[0]))
    }

    fn rows(self: &Arc<Self>, selection: &Selection) -> Result<Source> {
        let mut starts = vec![0usize];
        for group in self.groups() {
            let rows = usize::try_from(group.num_rows()).unwrap_or(usize::MAX);
            starts.push(starts[starts.len() - 1].saturating_add(rows));
        }
        let count = starts[starts.len() - 1];
        if i64::try_from(count) != Ok(self.metadata.metadata().file_metadata().num_rows()) {
            return Err(self.input.damaged("its row groups do not add up to its number of rows"));
        }
        let indices = selection.indices();
        indices.iter().try_for_each(|&column| self.refuse_misread(column))?;
        let rows = Rows::new(selection, count, self.measure(selection)?)?;
        let is_held =
            (indices.iter().flat_map(|&column| self.chunks(column))).all(|(chunk, count)| {
                rows.values_needed(count).max(count) <= chunk.num_values() as usize
            });
        let (layout, groups) =
            (rows.layout.clone(), Groups { file: Arc::clone(self), rows, starts });
        let source = Source::encoded(self.input.path(), layout, "it is Parquet", groups);
        if is_held { Ok(source) } else { checked_by_reading(source) }
    }
}

struct Groups {
    file: Arc<Parquet>,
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
        let bytes_a_group = rows.layout.nbytes() / groups.max(1);
        let indices = rows.selection.indices();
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
            file.read_group(group, wanted, &indices, step, |columns| {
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
