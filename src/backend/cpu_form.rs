//! Each operation as the CPU does it. This form serves host ids, and every device that lacks the
//! operation or cannot reach the table.

use super::cpu::{self, FloatRows, HostRows, Pooler, Source};
use super::interface::{Number, Update};
use super::rule::Rule;
use super::runtime::Piece;
use super::work::{InputAt, Inputs, Work};
use crate::Result;
use crate::backend::bags::{BagLayout, HostBags, Offsets, read_weights};
use crate::tensor::{Conversion, Float, HostIds};

/// Gets a table in memory, ids into that table, and the position of their first among all the ids.
pub(crate) type PartReader<'a> = dyn FnMut(HostRows, &HostIds<'_>, usize) -> Result<()> + 'a;

/// An operation's tables, as the CPU reaches them.
pub(crate) enum HostTables<'a> {
    /// Calls the reader on the ids' rows, in the ids' order: once for a table in memory, and once
    /// for each window of a table on disk.
    Read(&'a dyn Fn(&mut PartReader<'_>) -> Result<()>),
    Written {
        tables: &'a [HostRows],
        /// The row that each id names, or `NO_ROW`.
        rows: &'a [u64],
    },
}

pub(crate) struct HostOperands<'a> {
    pub tables: HostTables<'a>,
    /// As the call gave them.
    pub ids: &'a HostIds<'a>,
    pub inputs: Inputs<InputAt<*mut u8>>,
    pub out: Option<HostRows>,
}

/// # Safety
/// - The caller holds a guard on each table, a writer's on those that are written.
/// - The inputs and the output have the sizes that `work` implies for these ids.
/// - Nothing else touches the output, and neither it nor an input lies in a written table.
#[inline]
pub(crate) unsafe fn run(work: &Work, operands: &HostOperands<'_>) -> Result<()> {
    match (work, &operands.tables, operands.inputs.rows, operands.out) {
        (&Work::Gather(conversion), HostTables::Read(for_each_part), _, Some(out)) => {
            for_each_part(&mut |table, ids, first| {
                let source = Source { table, conversion, first_byte: 0, is_for_device: false };
                let out = HostRows { start: out.start.wrapping_add(first * out.row_stride), ..out };
                // SAFETY: the table is guarded, and `out` has a row for each id from `first` on.
                unsafe { cpu::gather(source, ids, 0..ids.len(), out) }
            })
        }
        (&Work::Pool(conversion, ref bags), HostTables::Read(for_each_part), _, Some(out)) => {
            // SAFETY: this function's own conditions.
            unsafe { pool(conversion, bags, operands, for_each_part, out) }
        }
        // SAFETY: this function's own conditions.
        (&Work::Step(rule, float, ref bags), ..) => unsafe { step(rule, float, bags, operands) },
        // A step sums an id's repeats in `f32`, where adding them one by one would round each time.
        (&Work::Write(Update::Add(Number::Float(float @ (Float::F16 | Float::BF16)))), ..) => {
            let bags = BagLayout::one_id_each(operands.ids.len());
            // SAFETY: an addition has a row for each id, which is a step's for each of these bags.
            unsafe { step(Rule::ADD, float, &bags, operands) }
        }
        (
            &Work::Write(update),
            &HostTables::Written { tables: &[table], rows },
            Some(values),
            _,
        ) => {
            let values = HostRows { start: values.start, row_stride: values.row_stride, ..table };
            // SAFETY: `rows` are the table's, which is under a writer's guard. The values have a
            // row for each, and lie outside it.
            unsafe { cpu::scatter(table, rows, values, update) };
            Ok(())
        }
        _ => unreachable!("an operation is given the operands that its work needs"),
    }
}

/// Copies and checks the offsets, and copies the weights, so that nothing can change them meanwhile.
///
/// # Safety
/// As for [`run`].
unsafe fn host_bags<'a>(layout: &BagLayout, operands: &HostOperands<'a>) -> Result<HostBags<'a>> {
    let BagLayout { count, even_length, mode, padding_row } = *layout;
    // SAFETY: offsets and weights are contiguous, and are borrowed for the whole call.
    let bytes = |input: InputAt<*mut u8>| unsafe {
        std::slice::from_raw_parts(input.start, input.len * input.dtype.size())
    };
    let (ids, Inputs { offsets, weights, .. }) = (*operands.ids, operands.inputs);
    let offsets = match offsets {
        Some(offsets) => Offsets::read(offsets.dtype, bytes(offsets), ids.len(), count),
        None => Offsets::even(count, even_length.expect("bags have offsets or one length")),
    }?;
    let weights = weights.map(|weights| read_weights(weights.dtype, bytes(weights))).transpose()?;
    Ok(HostBags { ids, offsets, weights, mode, padding_row })
}

/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn pool(
    conversion: Conversion,
    bags: &BagLayout,
    operands: &HostOperands<'_>,
    for_each_part: &dyn Fn(&mut PartReader<'_>) -> Result<()>,
    out: HostRows,
) -> Result<()> {
    // SAFETY: the same conditions.
    let bags = unsafe { host_bags(bags, operands) }?;
    bags.ids.check()?;
    if conversion.elements == 0 {
        return Ok(());
    }
    // SAFETY: `out` has a row for each bag, and nothing else touches it.
    let mut pooler = unsafe { Pooler::new(&bags, conversion, out) }?;
    // SAFETY: each part is guarded, and has the rows that its ids were told.
    for_each_part(&mut |table, ids, first| unsafe { pooler.add_run(table, ids, first) })?;
    pooler.finish();
    Ok(())
}

/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn step(
    rule: Rule,
    float: Float,
    layout: &BagLayout,
    operands: &HostOperands<'_>,
) -> Result<()> {
    let (&HostTables::Written { tables: &[table, ref state @ ..], rows }, Some(given)) =
        (&operands.tables, operands.inputs.rows)
    else {
        unreachable!("a step writes a table, and has gradients")
    };
    let is_pooled = layout.even_length != Some(1) || operands.inputs.weights.is_some();
    // SAFETY: the same conditions.
    let bags = is_pooled.then(|| unsafe { host_bags(layout, operands) }).transpose()?;
    let row_bytes = table.row_bytes / float.size() * given.dtype.size();
    let step = cpu::Step {
        rule,
        table: FloatRows { rows: table, float },
        table_rows: operands.ids.table_rows(),
        state,
        rows: bags.as_ref().map_or(rows, |bags| &rows[..bags.offsets.ids()]),
        padding_row: layout.padding_row,
        bags: bags.as_ref(),
        gradients: FloatRows {
            rows: HostRows { start: given.start, row_bytes, row_stride: given.row_stride },
            float: Float::of(given.dtype).expect("checked to be floats"),
        },
    };
    // SAFETY: the tables are under a writer's guard, `rows` are theirs, and the gradients have a row
    // for each bag, outside them.
    unsafe { step.run() }
}

/// Gathers one piece of a result into `chunk`, so that the next can be gathered while it is copied.
///
/// # Safety
/// The caller holds a guard on the table. `chunk` has room for the piece, whose columns are whole
/// elements, and nothing else touches it.
pub(crate) unsafe fn gather_piece(
    table: HostRows,
    conversion: Option<Conversion>,
    ids: &HostIds<'_>,
    Piece { rows, columns }: Piece,
    chunk: *mut u8,
) -> Result<()> {
    let source = Source { table, conversion, first_byte: columns.start, is_for_device: true };
    let chunk = HostRows { start: chunk, row_bytes: columns.len(), row_stride: columns.len() };
    // SAFETY: those are this function's own conditions.
    unsafe { cpu::gather(source, ids, rows, chunk) }
}
