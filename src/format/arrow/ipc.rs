//! Arrow IPC, as a file (Feather) or as a stream.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_ipc::convert::try_fb_to_schema;
use arrow_ipc::reader::read_dictionary;
use arrow_ipc::{root_as_footer, root_as_message};
use arrow_schema::{DataType, SchemaRef};

use super::columnar::{Batches, Visit, checked_by_reading};
use super::columns::{Column, Selection};
use super::ipc_batch::{Batch, Dictionaries};
use super::ipc_buffers::Packed;
use super::kinds::{item, levels};
use super::partitioned::{File, VisitMany, with_partitions};
use super::rows::Rows;
use super::{MOST_METADATA_BYTES, guarded};
use crate::format::{Container, Decode, Input, Piece, ReadOptions, Sink, Source, for_each_part};
use crate::os::stop;
use crate::{DType, Error, Result};

/// Starts each message, unless it was written before Arrow 0.15.
const MARKER: [u8; 4] = [0xff; 4];
const END_MARK_BYTES: u64 = 8;

struct Ipc {
    input: Input,
    schema: SchemaRef,
    /// Those that have rows, each with the number of `dictionaries` that come before it.
    batches: Vec<(Batch, usize)>,
    /// The messages that set or extend a dictionary, each with that dictionary's id.
    dictionaries: Vec<(Batch, i64)>,
}

/// Whether a file starts as streams did before Arrow 0.15: with a schema, but no marker.
pub(crate) fn is_unmarked_stream(input: &Input) -> bool {
    // Messages end on a multiple of eight bytes, and a schema's is reached by a small offset.
    let is_likely = input
        .head(8)
        .is_ok_and(|head| matches!(head[..], [low, _, _, _, 4..=64, 0, 0, 0] if low % 8 == 4));
    let is_schema =
        |header: &[u8]| root_as_message(header).is_ok_and(|m| m.header_as_schema().is_some());
    is_likely && matches!(message(input, 0), Ok(Some((header, _))) if is_schema(&header))
}

pub(crate) fn open_ipc(input: Input, options: &ReadOptions) -> Result<impl Container + use<>> {
    let (mut schema, mut batches, mut dictionaries) = (None, Vec::new(), Vec::new());
    let mut read_message = |at, schema: &mut Option<SchemaRef>| -> Result<Option<u64>> {
        stop::check()?;
        let Some((header, start)) = message(&input, at)? else { return Ok(None) };
        let damaged = |error| input.damaged(format!("the message at byte {at}: {error}"));
        let message = root_as_message(&header).map_err(damaged)?;
        let len = message.bodyLength() as u64;
        input.check_holds(start, len)?;
        let batch = |header| Batch::new(&input, at, start..start + len, header, message.version());
        if let Some(found) = message.header_as_schema().filter(|_| schema.is_none()) {
            *schema = Some(read_schema(&input, found)?);
        } else if let Some(header) = message.header_as_record_batch() {
            batches.push((batch(header)?, dictionaries.len()));
        } else if let Some(dictionary) = message.header_as_dictionary_batch()
            && let Some(header) = dictionary.data()
        {
            dictionaries.push((batch(header)?, dictionary.id()));
        } else {
            let kind = message.header_type();
            return Err(
                input.damaged(format!("the message at byte {at} is no batch, but {kind:?}"))
            );
        }
        Ok(Some(start + len))
    };
    if input.head(6)? == b"ARROW1" {
        let footer = read_footer(&input)?;
        let footer = root_as_footer(&footer)
            .map_err(|error| input.damaged(format!("in the footer: {error}")))?;
        schema = footer.schema().map(|found| read_schema(&input, found)).transpose()?;
        let mut named = HashSet::new();
        for block in [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten()
        {
            if !named.insert(block.offset()) {
                return Err(input.damaged("the footer names a batch twice"));
            }
            read_message(block.offset() as u64, &mut schema)?
                .ok_or_else(|| input.damaged("the footer names a batch that is not there"))?;
        }
    } else {
        let mut next = Some(0);
        while let Some(at) = next.filter(|&at| at < input.len()) {
            next = read_message(at, &mut schema)?;
            if next.is_none() && input.bytes(at + END_MARK_BYTES, 4).is_ok_and(|b| b == MARKER) {
                return Err(input.damaged("it holds several streams; give each a file of its own"));
            }
        }
    }
    let schema = schema.ok_or_else(|| input.damaged("it has no schema"))?;
    let has_values = |batch: &Batch| batch.nodes.first().is_some_and(|first| first.length() != 0);
    if let Some((batch, _)) = batches.iter().find(|(batch, _)| batch.rows == 0 && has_values(batch))
    {
        return Err(batch.damaged(&input));
    }
    batches.retain(|(batch, _)| batch.rows > 0);
    batches.iter_mut().for_each(|(batch, _)| batch.find_columns(&schema));
    let file = Ipc { input: input.clone(), schema: Arc::clone(&schema), batches, dictionaries };
    Ok(with_partitions(input.path(), schema, file, options))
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
    if input.bytes(at, 4)? == MARKER {
        at += 4;
    }
    match metadata_len(input, &input.bytes(at, 4)?)? {
        0 => Ok(None),
        len => Ok(Some((input.bytes(at + 4, len)?, at + 4 + len as u64))),
    }
}

impl Ipc {
    /// Reads columns a batch at a time and in order, since a stream may change its dictionaries.
    fn read_in_order(
        &self,
        indices: &[usize],
        mut take: impl FnMut(Vec<ArrayRef>) -> Result<bool>,
    ) -> Result<()> {
        let leaf = |&index: &usize| {
            let field = &self.schema.fields()[index];
            std::iter::successors(Some(field), |outer| item(outer.data_type())).last()
        };
        #[expect(deprecated, reason = "the crate's decoder finds dictionaries by these ids too")]
        let ids: HashSet<_> = indices.iter().filter_map(|index| leaf(index)?.dict_id()).collect();
        let (mut dictionaries, mut applied) = (Dictionaries::new(), 0);
        for (batch, before) in &self.batches {
            for (update, _) in
                self.dictionaries[applied..*before].iter().filter(|(_, id)| ids.contains(id))
            {
                self.apply(update, &mut dictionaries)?;
            }
            applied = *before;
            if !take(batch.arrays(&self.input, &self.schema, indices, &dictionaries)?)? {
                break;
            }
        }
        Ok(())
    }

    fn apply(&self, update: &Batch, dictionaries: &mut Dictionaries) -> Result<()> {
        let (input, body) = (&self.input, &update.body);
        update.check_fits_memory(input, 0..update.buffers.len())?;
        let header = message(input, update.message)?.unwrap_or_default().0;
        let header = root_as_message(&header).ok().and_then(|m| m.header_as_dictionary_batch());
        let header = header.ok_or_else(|| update.damaged(input))?;
        let body = input.bytes(body.start, (body.end - body.start) as usize)?.into();
        let read = || read_dictionary(&body, header, &self.schema, dictionaries, &update.version);
        guarded(input.path(), read)
    }

    /// Whether a batch's buffers have room for the values of its rows.
    fn holds(&self, batch: &Batch, column: &Column, rows: &Rows) -> Result<bool> {
        let [_, end] = batch.column(&self.input, column.index)?;
        let values = batch.stored(&self.input, end.buffer - 1);
        let values = values.ok_or_else(|| batch.damaged(&self.input))?;
        let bits = match column.kind.dtype {
            _ if column.kind.is_dictionary => 8,
            DType::Bool => 1,
            dtype => 8 * dtype.size(),
        };
        // Views may share their values.
        let is_view = |level| matches!(level, &DataType::ListView(_) | &DataType::LargeListView(_));
        Ok(levels(column.field.data_type()).any(is_view)
            || rows.values_needed(batch.rows).saturating_mul(bits).div_ceil(8) as u64 <= values.len)
    }

    /// The rows of a batch where they lie, if they can be mapped.
    fn in_place(&self, batch: &Batch, rows: &Rows) -> Option<Source> {
        if batch.codec.is_some() && self.batches.len() > 1 {
            return None;
        }
        let packed = Packed::find(&self.input, batch, &rows.selection)?;
        let offset = packed.in_place().filter(|_| packed.lengths == rows.lengths)?;
        let layout = rows.selection.layout(batch.rows, &rows.lengths).ok()?;
        Source::plain(&self.input, offset, layout).ok()
    }
}

impl File for Ipc {
    fn len(&self) -> usize {
        self.batches.iter().map(|(batch, _)| batch.rows).fold(0, usize::saturating_add)
    }

    fn read(&self, columns: &[usize], _: usize, visit: &mut VisitMany<'_>) -> Result<()> {
        self.read_in_order(columns, visit)
    }
}

impl Batches for Ipc {
    const FORMAT: &'static str = "arrow";

    fn scan(&self, column: usize, _: usize, visit: &mut Visit<'_>) -> Result<()> {
        self.read_in_order(&[column], |arrays| visit(&arrays[0]))
    }

    fn rows(self: &Arc<Self>, selection: &Selection) -> Result<Source> {
        let (input, batches) = (&self.input, || self.batches.iter().map(|(batch, _)| batch));
        let lengths = match batches().next().and_then(|first| Packed::find(input, first, selection))
        {
            Some(packed) => packed.lengths,
            None => self.measure(selection)?,
        };
        let mut starts = vec![0usize];
        batches()
            .for_each(|batch| starts.push(starts[starts.len() - 1].saturating_add(batch.rows)));
        let rows = Rows::new(selection, starts[starts.len() - 1], lengths)?;
        let mut is_held = true;
        for batch in batches() {
            for column in &selection.columns {
                is_held &= self.holds(batch, column, &rows)?;
            }
        }
        let parts: Option<Vec<_>> = batches().map(|batch| self.in_place(batch, &rows)).collect();
        let (layout, mut parts) = (rows.layout.clone(), parts.unwrap_or_default());
        let reason = match &self.batches[..] {
            [] => return Source::plain(input, 0, layout),
            [_] if !parts.is_empty() => return Ok(parts.remove(0)),
            [(first, _), ..] if first.codec.is_some() => "it is compressed",
            _ if parts.is_empty() => "its values are not laid out as rows",
            _ => "it is in several batches",
        };
        let pieces = parts.iter().map(Piece::held).collect::<Result<_>>()?;
        let table = Table { file: Arc::clone(self), rows, starts };
        let source = Source { pieces, ..Source::encoded(input.path(), layout, reason, table) };
        if is_held { Ok(source) } else { checked_by_reading(source) }
    }
}

struct Table {
    file: Arc<Ipc>,
    rows: Rows,
    /// The first row of each batch.
    starts: Vec<usize>,
}

impl Decode for Table {
    fn decode(&self, sink: &dyn Sink) -> Result<()> {
        let Self { file, rows, starts } = self;
        let (Ipc { input, schema, .. }, indices) = (&**file, rows.selection.indices());
        if rows.selection.columns.iter().any(|column| column.kind.is_dictionary) {
            let mut starts = starts.iter();
            return file.read_in_order(&indices, |arrays| {
                rows.write(&arrays, *starts.next().expect("one for each batch"), sink)
                    .map(|()| true)
            });
        }
        for_each_part(file.batches.len(), |index| {
            let (batch, start) = (&file.batches[index].0, starts[index]);
            match Packed::find(input, batch, &rows.selection) {
                Some(packed) if packed.lengths == rows.lengths => packed.write(rows, start, sink),
                _ => rows.write(
                    &batch.arrays(input, schema, &indices, &Dictionaries::new())?,
                    start,
                    sink,
                ),
            }
        })
    }
}
