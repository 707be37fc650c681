//! Arrow IPC, as a file (Feather) or as a stream.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;
use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::FileDecoder;
use arrow_ipc::{Block, MetadataVersion, root_as_footer, root_as_message};
use arrow_schema::SchemaRef;

use super::columns::{self, Selection};
use super::ipc_buffers::{Batch, Packed};
use super::rows::Rows;
use super::{MOST_METADATA_BYTES, guarded};
use crate::format::{Container, Decode, Input, ReadOptions, Sink, Source, for_each_part};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Ipc {
    input: Input,
    schema: SchemaRef,
    /// Those that have rows.
    batches: Arc<[Batch]>,
}

impl Ipc {
    pub(crate) fn open(input: Input) -> Result<Self> {
        let (mut schema, mut batches) = (None, Vec::new());
        let mut read_message = |at, schema: &mut Option<SchemaRef>| -> Result<Option<u64>> {
            let Some((header, body)) = message(&input, at)? else { return Ok(None) };
            let damaged = |error| input.damaged(format!("the message at byte {at}: {error}"));
            let message = root_as_message(&header).map_err(damaged)?;
            let len = message.bodyLength() as u64;
            input.check_holds(body, len)?;
            if let Some(found) = message.header_as_schema().filter(|_| schema.is_none()) {
                *schema = Some(read_schema(&input, found)?);
            } else if let Some(batch) = message.header_as_record_batch() {
                batches.push(Batch::new(&input, at, body..body + len, batch)?);
            }
            Ok(Some(body + len))
        };
        if input.head(6)? == b"ARROW1" {
            let footer = read_footer(&input)?;
            let footer = root_as_footer(&footer)
                .map_err(|error| input.damaged(format!("in the footer: {error}")))?;
            schema = footer.schema().map(|found| read_schema(&input, found)).transpose()?;
            for block in footer.recordBatches().into_iter().flatten() {
                read_message(block.offset() as u64, &mut schema)?
                    .ok_or_else(|| input.damaged("the footer names a batch that is not there"))?;
            }
        } else {
            let mut next = Some(0);
            while let Some(at) = next.filter(|&at| at < input.len()) {
                next = read_message(at, &mut schema)?;
            }
        }
        let schema = schema.ok_or_else(|| input.damaged("it has no schema"))?;
        batches.retain(|batch| batch.rows > 0);
        Ok(Self { input, schema, batches: batches.into() })
    }

    /// Reads a whole batch into memory, for what [`Packed`] cannot stream or cannot explain.
    fn arrays(&self, batch: &Batch, selection: &Selection) -> Result<Vec<ArrayRef>> {
        batch.check_fits_memory(&self.input)?;
        let (start, body) = (batch.message, &batch.body);
        let bytes = Buffer::from(self.input.bytes(start, (body.end - start) as usize)?);
        let block = Block::new(0, (body.start - start) as i32, (body.end - body.start) as i64);
        // This version stands for any.
        let decoder = FileDecoder::new(self.schema.clone(), MetadataVersion::V1)
            .with_projection(selection.projection());
        match guarded(self.input.path(), || decoder.read_record_batch(&block, &bytes))? {
            Some(arrays) if arrays.num_rows() == batch.rows => Ok(selection.arrange(&arrays)),
            _ => Err(self.input.damaged(format!("the batch at byte {start} is damaged"))),
        }
    }
}

fn read_schema(input: &Input, schema: arrow_ipc::Schema<'_>) -> Result<SchemaRef> {
    if !schema.endianness().equals_to_target_endianness() {
        return Err(input.damaged("it was written in the other byte order"));
    }
    guarded(input.path(), || try_fb_to_schema(schema)).map(Arc::new)
}

fn read_footer(input: &Input) -> Result<Vec<u8>> {
    let end = input.len().saturating_sub(10);
    let tail = input.bytes(end, 10)?;
    if !tail.ends_with(b"ARROW1") {
        return Err(input.damaged("truncated: it does not end with Arrow's footer"));
    }
    let len = metadata_len(input, &tail)?;
    input.bytes(end.saturating_sub(len as u64), len)
}

fn metadata_len(input: &Input, bytes: &[u8]) -> Result<usize, Error> {
    match u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize {
        len @ ..=MOST_METADATA_BYTES => Ok(len),
        len => Err(input
            .damaged(format!("a header of {len} bytes is over the limit, {MOST_METADATA_BYTES}"))),
    }
}

/// The header of the message at `at` and where its body starts, or `None` for the end mark.
fn message(input: &Input, mut at: u64) -> Result<Option<(Vec<u8>, u64)>> {
    // Writers before Arrow 0.15 left this marker out.
    if input.bytes(at, 4)? == [0xff; 4] {
        at += 4;
    }
    match metadata_len(input, &input.bytes(at, 4)?)? {
        0 => Ok(None),
        len => Ok(Some((input.bytes(at + 4, len)?, at + 4 + len as u64))),
    }
}

impl Container for Ipc {
    fn format(&self) -> &'static str {
        "arrow"
    }

    fn keys(&self) -> Vec<String> {
        columns::keys(&self.schema)
    }

    fn has_columns(&self) -> bool {
        true
    }

    #[cfg(feature = "cli")]
    fn is_ambiguous(&self) -> bool {
        columns::obvious(&self.schema).is_none()
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let input = &self.input;
        let selection = Selection::new(input.path(), &self.schema, options)?;
        let first = self.batches.first();
        let packed = first.and_then(|batch| Packed::find(input, &self.schema, batch, &selection));
        let lengths = match (first, &packed) {
            (_, Some(packed)) => packed.lengths.clone(),
            (Some(batch), None) => selection.measure(&self.arrays(batch, &selection)?)?,
            (None, None) => selection.declared_lengths(),
        };
        let mut starts = vec![0usize];
        for batch in self.batches.iter() {
            starts.push(starts[starts.len() - 1].saturating_add(batch.rows));
        }
        let layout = selection.layout(starts[starts.len() - 1], &lengths)?;
        let reason = match (&self.batches[..], packed.and_then(|packed| packed.in_place())) {
            ([], _) => return Ok(selection.label(Source::plain(input, 0, layout)?)),
            ([_], Some(offset)) => {
                return Ok(selection.label(Source::plain(input, offset, layout)?));
            }
            ([batch, ..], _) if batch.is_compressed() => "it is compressed",
            ([_], None) => "its values are not laid out as rows",
            _ => "it is in several batches",
        };
        let rows = Rows { selection: selection.clone(), lengths, row_bytes: layout.row_bytes() };
        Ok(selection.source(layout, reason, Batches { file: self.clone(), rows, starts }))
    }
}

struct Batches {
    file: Ipc,
    rows: Rows,
    starts: Vec<usize>,
}

impl Decode for Batches {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let Self { file, rows, starts } = self;
        for_each_part(file.batches.len(), |index| {
            let batch = &file.batches[index];
            match Packed::find(&file.input, &file.schema, batch, &rows.selection) {
                Some(packed) if packed.lengths == rows.lengths => {
                    packed.write(rows, starts[index], sink)
                }
                _ => rows.write(&file.arrays(batch, &rows.selection)?, starts[index], sink),
            }
        })
    }
}
