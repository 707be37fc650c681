//! The library's operations, as calls of an outside back end.

use std::mem::offset_of;

use super::extension::{Address, Backend, BadId, Bags, Batch, Offsets, Queue, Rule};
use crate::backend::Operation;
use crate::backend::bags::BagLayout;
use crate::backend::interface::{
    BAD_OFFSET, DeviceAddress, DeviceOperands, DeviceRows, FaultRecord, Update,
};
use crate::backend::rule::Algorithm;
use crate::backend::work::{Inputs, Work};
use crate::tensor::Float;
use crate::{Bounds, DType, HostTensor, Result};

// A `BadId` is the start of a `FaultRecord`.
const _: () = assert!(
    offset_of!(BadId, position) == offset_of!(FaultRecord, position)
        && offset_of!(BadId, id) == offset_of!(FaultRecord, id)
        && offset_of!(BadId, id_is_signed) == offset_of!(FaultRecord, id_is_signed)
        && BadId::OFFSET == BAD_OFFSET
);

/// The operations that [`Backend`] has a method for.
const OFFERED: [Operation; 5] =
    [Operation::Gather, Operation::Write, Operation::IndexAdd, Operation::Pool, Operation::Step];

/// The operations that the library may ask of this device. Without the gather there are none.
pub(super) fn operations(backend: &dyn Backend, device: u32) -> Vec<Operation> {
    let has = |operation| backend.supports(device, operation);
    OFFERED.into_iter().filter(|&one| has(Operation::Gather) && has(one)).collect()
}

/// The unsigned type to pass signed ids as under [`Bounds::Strict`], or `None` if no change is
/// needed.
///
/// Back ends know only [`Bounds::Raise`]. Read as unsigned, a negative id is past the end of the
/// table, so they report it.
fn as_unsigned(id_dtype: DType, bounds: Bounds) -> Option<DType> {
    let unsigned = match id_dtype {
        DType::I8 => DType::U8,
        DType::I16 => DType::U16,
        DType::I32 => DType::U32,
        DType::I64 => DType::U64,
        _ => return None,
    };
    (bounds == Bounds::Strict).then_some(unsigned)
}

/// Why the back end's method cannot take `work`, or `None` if it can.
pub(super) fn obstacle(
    work: &Work,
    table: &HostTensor,
    (id_dtype, bounds): (DType, Bounds),
    inputs: Inputs<DType>,
) -> Option<&'static str> {
    if as_unsigned(id_dtype, bounds).is_some()
        && table.layout().rows() as u64 > 1 << (8 * id_dtype.size() - 1)
    {
        return Some("its back end cannot tell negative ids of so narrow a type from rows");
    }
    let gives_f32 = match work {
        Work::Pool(conversion, _) => conversion.to == Float::F32,
        Work::Step(rule, ..) if rule.kept != 1.0 => {
            return Some("its back end has no decoupled weight decay");
        }
        Work::Step(..) => true,
        Work::Gather(_) | Work::Write(_) => return None,
    };
    let mut floats = [Some(table.dtype()), inputs.rows, inputs.weights].into_iter().flatten();
    let alignment = table.as_ptr().addr() | table.layout().row_stride();
    let fits = gives_f32 && floats.all(|dtype| dtype == DType::F32) && alignment.is_multiple_of(4);
    (!fits).then_some("its back end pools and trains only aligned float32")
}

/// # Safety
/// As for [`Accelerator::launch`](crate::backend::interface::Accelerator::launch).
pub(super) unsafe fn launch(
    backend: &dyn Backend,
    queue: Queue,
    work: &Work,
    operands: &DeviceOperands<'_>,
) -> Result<()> {
    let unsigned = as_unsigned(operands.ids.dtype, operands.ids.bounds);
    let signed_bits = unsigned.map_or(0, |dtype| 8 * dtype.size() as u64);
    // SAFETY: the record is live, its owner keeps it locked during a launch, and no back end touches
    // this field.
    unsafe { (*operands.fault.on_host.as_ptr()).signed_bits = signed_bits };
    let (reading, writing) =
        (|| batch(operands, operands.output()), || batch(operands, operands.values()));
    // SAFETY: the tables are guarded, the arrays have their sizes, and `obstacle` checked the types.
    unsafe {
        match work {
            Work::Gather(_) => backend.gather(queue, &reading()),
            Work::Write(Update::Replace) => backend.write(queue, &writing()),
            Work::Write(Update::Add(_)) => backend.index_add(queue, &writing()),
            Work::Pool(_, layout) => backend.pool(queue, &reading(), &bags(operands, layout)),
            Work::Step(rule, _, layout) => {
                let state = operands.tables[1..].iter().map(|table| (table.host, table.address));
                let rule = Rule {
                    // `obstacle` refuses weight decay, and AdamW without it is Adam.
                    algorithm: match rule.algorithm {
                        Algorithm::AdamW => Algorithm::Adam,
                        other => other,
                    },
                    lr: rule.lr,
                    eps: rule.eps,
                    weight_decay: rule.weight_decay,
                    rates: rule.rates,
                    state: &state.collect::<Vec<_>>(),
                };
                backend.step(queue, &writing(), &bags(operands, layout), &rule)
            }
        }
    }
}

pub(super) fn address(DeviceAddress { base, offset }: DeviceAddress) -> Address {
    Address { memory: base, offset }
}

fn batch<'a>(operands: &DeviceOperands<'a>, rows: DeviceRows) -> Batch<'a> {
    let (table, ids) = (operands.tables[0], operands.ids);
    Batch {
        table: table.host,
        mapping: table.address,
        count: ids.count,
        ids: address(ids.address),
        id_dtype: as_unsigned(ids.dtype, ids.bounds).unwrap_or(ids.dtype),
        bounds: if ids.bounds.raises() { Bounds::Raise } else { ids.bounds },
        rows: address(rows.start),
        row_stride: rows.row_stride,
        bad_id: operands.fault.on_host.cast(),
    }
}

fn bags(operands: &DeviceOperands<'_>, layout: &BagLayout) -> Bags {
    let Inputs { offsets, weights, .. } = operands.inputs;
    Bags {
        count: layout.count,
        offsets: offsets.map(|at| Offsets {
            start: address(at.start),
            dtype: at.dtype,
            count: at.len,
        }),
        even_length: layout.even_length.unwrap_or(0),
        mode: layout.mode,
        weights: weights.map(|at| address(at.start)),
        padding_row: layout.padding_row,
    }
}
