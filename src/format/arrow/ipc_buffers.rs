//! Finding a column's values in an IPC batch, so that they can be mapped, or streamed in bounded
//! memory however large the batch is.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use arrow_ipc::CompressionType;
use arrow_schema::{DataType, Schema};

use super::columns::{Selection, element, item};
use super::rows::Rows;
use crate::format::{Input, Sink};
use crate::os::limits::MemoryLimits;
use crate::{DType, Result};

/// A record batch's header, checked against the file.
pub(super) struct Batch {
    pub message: u64,
    pub body: Range<u64>,
    pub rows: usize,
    /// The length of each array, depth first; `None` if it has nulls.
    nodes: Vec<Option<usize>>,
    buffers: Vec<Range<u64>>,
    /// The number of extra buffers in each column of string views.
    variadic: Vec<i64>,
    codec: Option<CompressionType>,
}

impl Batch {
    pub(super) fn new(
        input: &Input,
        message: u64,
        body: Range<u64>,
        header: arrow_ipc::RecordBatch<'_>,
    ) -> Result<Self> {
        let damaged = || input.damaged(format!("the batch at byte {message} is damaged"));
        let buffer = |buffer: &arrow_ipc::Buffer| {
            let start = body.start.checked_add(buffer.offset() as u64)?;
            let end = start.checked_add(buffer.length() as u64)?;
            (end <= body.end).then_some(start..end)
        };
        let node = |node: &arrow_ipc::FieldNode| {
            usize::try_from(node.length()).ok().filter(|_| node.null_count() == 0)
        };
        let buffers = header.buffers().into_iter().flatten().map(buffer);
        Ok(Self {
            message,
            rows: header.length().try_into().map_err(|_| damaged())?,
            nodes: header.nodes().into_iter().flatten().map(node).collect(),
            buffers: buffers.collect::<Option<_>>().ok_or_else(damaged)?,
            variadic: header.variadicBufferCounts().into_iter().flatten().collect(),
            codec: header.compression().map(|compression| compression.codec()),
            body,
        })
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.codec.is_some()
    }

    /// An error unless the batch fits in memory, both as it is and unpacked.
    pub(super) fn check_fits_memory(&self, input: &Input) -> Result<()> {
        let sizes = self.buffers.iter().filter_map(|bytes| self.stored(input, bytes));
        let unpacked = sizes.filter(|stored| stored.codec.is_some()).map(|stored| stored.len);
        let needed = unpacked.fold(self.body.end - self.message, u64::saturating_add);
        MemoryLimits::now().check(needed as usize).map_err(|error| {
            input.damaged(format!("the batch at byte {} is too large: {error}", self.message))
        })
    }

    fn stored(&self, input: &Input, bytes: &Range<u64>) -> Option<Stored> {
        let plain = |bytes: Range<u64>| Stored { len: bytes.end - bytes.start, bytes, codec: None };
        if self.codec.is_none() || bytes.is_empty() {
            return Some(plain(bytes.clone()));
        }
        // Each buffer starts with its unpacked size, or with -1 if packing it did not pay.
        let mut len = [0; 8];
        input.reader(bytes.clone()).read_exact(&mut len).ok()?;
        let bytes = bytes.start + 8..bytes.end;
        Some(match u64::from_le_bytes(len) {
            u64::MAX => plain(bytes),
            len => Stored { bytes, len, codec: self.codec },
        })
    }
}

/// One buffer in the file.
struct Stored {
    bytes: Range<u64>,
    /// Once unpacked.
    len: u64,
    codec: Option<CompressionType>,
}

impl Stored {
    fn reader(&self, input: &Input) -> io::Result<Box<dyn Read>> {
        let bytes = input.reader(self.bytes.clone());
        Ok(match self.codec {
            None => Box::new(bytes),
            Some(CompressionType::LZ4_FRAME) => Box::new(lz4_flex::frame::FrameDecoder::new(bytes)),
            Some(CompressionType::ZSTD) => Box::new(zstd::Decoder::new(bytes)?),
            Some(_) => return Err(io::Error::other("its compression is unknown")),
        })
    }
}

/// A place among a batch's arrays and buffers.
#[derive(Clone, Copy, Default)]
struct Cursor {
    node: usize,
    buffer: usize,
    view: usize,
}

impl Cursor {
    /// Passes one column, unless it is of a kind whose buffers are not counted here.
    fn skip(&mut self, data_type: &DataType, batch: &Batch) -> Option<()> {
        use DataType::*;
        self.node += 1;
        self.buffer += match data_type {
            Union(..) | RunEndEncoded(..) => return None,
            Null => 0,
            FixedSizeList(..) | Struct(_) => 1,
            Binary | LargeBinary | Utf8 | LargeUtf8 | ListView(_) | LargeListView(_) => 3,
            BinaryView | Utf8View => {
                self.view += 1;
                2 + u32::try_from(*batch.variadic.get(self.view - 1)?).ok()? as usize
            }
            _ => 2,
        };
        match data_type {
            Struct(fields) => {
                fields.iter().try_for_each(|field| self.skip(field.data_type(), batch))
            }
            Map(entries, _) => self.skip(entries.data_type(), batch),
            other => item(other).map_or(Some(()), |item| self.skip(item.data_type(), batch)),
        }
    }
}

/// Selected columns with no nulls and even lists, so that each is just its buffer of values.
pub(super) struct Packed<'a> {
    input: &'a Input,
    rows: usize,
    pub lengths: Vec<usize>,
    values: Vec<Stored>,
}

impl<'a> Packed<'a> {
    pub(super) fn find(
        input: &'a Input,
        schema: &Schema,
        batch: &Batch,
        selection: &Selection,
    ) -> Option<Self> {
        if selection.mixed || selection.dtype == DType::Bool {
            return None;
        }
        let mut cursors = vec![Cursor::default()];
        for field in &schema.fields()[..*selection.indices.iter().max()?] {
            let mut cursor = *cursors.last()?;
            cursor.skip(field.data_type(), batch)?;
            cursors.push(cursor);
        }
        let mut packed = Self { input, rows: batch.rows, lengths: Vec::new(), values: Vec::new() };
        for (&index, field) in selection.indices.iter().zip(&selection.fields) {
            packed.add(field.data_type(), cursors[index], batch)?;
        }
        Some(packed)
    }

    fn add(&mut self, mut data_type: &DataType, mut at: Cursor, batch: &Batch) -> Option<()> {
        let (input, mut count) = (self.input, batch.rows);
        // The buffer after an array's bitmap of nulls.
        let data = |at: Cursor| batch.stored(input, batch.buffers.get(at.buffer + 1)?);
        loop {
            batch.nodes.get(at.node)?.filter(|&len| len == count)?;
            let Some(item) = item(data_type) else { break };
            let (length, buffers) = match data_type {
                DataType::FixedSizeList(_, length) => (usize::try_from(*length).ok()?, 1),
                DataType::List(_) => (even_step::<4>(input, &data(at)?, count)?, 2),
                DataType::LargeList(_) => (even_step::<8>(input, &data(at)?, count)?, 2),
                _ => return None,
            };
            self.lengths.push(length);
            (data_type, count) = (item.data_type(), count.checked_mul(length)?);
            (at.node, at.buffer) = (at.node + 1, at.buffer + buffers);
        }
        let needed = count.checked_mul(element(data_type)?.0.size())?;
        self.values.push(data(at).filter(|values| values.len >= needed as u64)?);
        Some(())
    }

    /// Where the rows lie in the file, if they can be mapped.
    pub(super) fn in_place(&self) -> Option<u64> {
        match &self.values[..] {
            [Stored { bytes, codec: None, .. }] => Some(bytes.start),
            _ => None,
        }
    }

    pub(super) fn write(&self, rows: &Rows, first_row: usize, sink: &dyn Sink) -> Result<()> {
        if rows.row_bytes == 0 {
            return Ok(());
        }
        let failed = |error| self.input.failed(error);
        let readers = self.values.iter().map(|values| values.reader(self.input).map_err(failed));
        let mut readers = readers.collect::<Result<Vec<_>>>()?;
        let (size, mut columns) = (rows.selection.dtype.size(), Vec::new());
        for start in (0..self.rows).step_by(rows.step()) {
            let (count, row) = (rows.step().min(self.rows - start), first_row + start);
            if let [only] = &mut readers[..] {
                let (at, len) = (row * rows.row_bytes, count * rows.row_bytes);
                sink.fill(at, len, &mut |out| only.read_exact(out).map_err(failed))?;
                continue;
            }
            columns.resize(count * rows.row_bytes, 0);
            for (reader, column) in readers.iter_mut().zip(columns.chunks_mut(count * size)) {
                reader.read_exact(column).map_err(failed)?;
            }
            rows.put(&columns.chunks(count * size).collect::<Vec<_>>(), size, row, sink)?;
        }
        Ok(())
    }
}

/// The length of `count` lists whose offsets, `N` bytes wide, start at 0 and rise evenly.
fn even_step<const N: usize>(input: &Input, offsets: &Stored, count: usize) -> Option<usize> {
    let mut offsets = BufReader::with_capacity(1 << 16, offsets.reader(input).ok()?);
    let mut next = || {
        let mut offset = [0; 8];
        offsets.read_exact(&mut offset[..N]).ok().map(|()| usize::from_le_bytes(offset))
    };
    let (0, step) = (next()?, next()?) else { return None };
    (2..=count)
        .all(|index| next().is_some_and(|at| index.checked_mul(step) == Some(at)))
        .then_some(step)
}
