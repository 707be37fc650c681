//! Launching pooled gathers. `kernels/pool.cu` explains stretches.

use super::Launcher;
use super::joined::PartsParams;
use super::parameters::{IdParams, RowParams, stored_code};
use crate::backend::bags::{BagLayout, Pooling};
use crate::backend::cuda::declare::{kernels, parameters};
use crate::backend::cuda::driver::Outcome;
use crate::backend::cuda::plan::{Launch, MOST_THREADS, Rows, reach};
use crate::backend::interface::{DeviceAddress, DeviceIds, DeviceOperands};
use crate::tensor::{Bounds, Conversion, Float, NO_ROW, Stored};

const WORD: u64 = 16;
pub(super) const WARP: u64 = 32;

kernels! {
    struct PoolKernels in "pool" {
        pool: PoolParams,
        pool_parts: PartsParams,
    }
}

parameters! {
    struct BagParams = "Bags" {
        offsets: IdParams,
        first: u64,
        count: u64,
        total: u64,
        even_length: u64,
        weights: u64,
        padding_row: u64,
        weight_type: u32,
        mode: u32,
    }

    struct PoolParams = "Pool" {
        rows: RowParams,
        bags: BagParams,
        elements: u64,
        stretches: u64,
        stretch_bytes: u32,
        from: u32,
        to: u32,
        from_size_log2: u32,
    }
}

impl BagParams {
    pub(super) fn new(bags: &BagLayout, operands: &DeviceOperands<'_>) -> Self {
        let (offsets, weights) = (operands.inputs.offsets, operands.inputs.weights);
        let offsets = offsets.map(|offsets| DeviceIds {
            address: offsets.start,
            count: offsets.len,
            dtype: offsets.dtype,
            bounds: Bounds::Zero,
        });
        Self {
            offsets: offsets.map(|offsets| IdParams::new(&offsets, 0, 0)).unwrap_or_default(),
            first: bags.first as u64,
            count: bags.count as u64,
            total: bags.total as u64,
            even_length: bags.even_length.unwrap_or(0) as u64,
            weights: weights.map_or(0, |weights| weights.start.pointer()),
            padding_row: bags.padding_row.unwrap_or(NO_ROW),
            weight_type: weights.and_then(|weights| Float::of(weights.dtype)).map_or(0, float_code),
            mode: match bags.mode {
                Pooling::Sum => 0,
                Pooling::Mean => 1,
                Pooling::Max => 2,
            },
        }
    }
}

pub(super) fn float_code(float: Float) -> u32 {
    stored_code(Stored::Float(float))
}

/// The blocks and threads for `work` threads' worth of items, spread over all of `sms`.
pub(super) fn grid(work: u64, sms: u32) -> (u32, u32) {
    let threads = work.div_ceil(sms.into()).clamp(WARP, MOST_THREADS.into()).next_power_of_two();
    (work.div_ceil(threads).clamp(1, sms.into()) as u32, threads as u32)
}

/// The lanes of a group, and the bytes of a row that it takes, for rows in any of `sources`.
fn stretch(sources: &[Rows]) -> (u64, u64) {
    let reach = reach(sources, WORD);
    match reach.div_ceil(WORD).next_power_of_two() {
        lanes @ ..=WARP => (lanes, lanes * WORD),
        _ if reach == sources[0].bytes => (WARP, WARP * WORD),
        // The last lane only reads the word that the lane before it shifts in.
        _ => (WARP, (WARP - 1) * WORD),
    }
}

/// The kernel's parameter, and the threads that it could keep busy.
pub(super) fn describe(
    Conversion { from, to, elements }: Conversion,
    bags: &BagLayout,
    operands: &DeviceOperands<'_>,
) -> (PoolParams, u64) {
    let DeviceOperands { ids, cache, .. } = *operands;
    let (table, out) = (Rows::from(operands.tables[0]), Rows::from(operands.output()));
    let (lanes, stretch_bytes) = stretch(&table.with_cached(cache));
    let stretches = table.bytes.div_ceil(stretch_bytes);
    let window = Launch {
        blocks: 0,
        threads: 0,
        loads: 0,
        lanes: lanes as u32,
        windows: 1,
        window_align: WORD as u32,
    };
    let id_params = IdParams::new(&ids, table.count, operands.fault.on_device);
    let parameter = PoolParams {
        rows: RowParams {
            cache: cache.map(Into::into).unwrap_or_default(),
            counters: operands.counters.map_or(0, DeviceAddress::pointer),
            ..RowParams::new(id_params, table, out, &window)
        },
        bags: BagParams::new(bags, operands),
        elements: elements as u64,
        stretches,
        stretch_bytes: stretch_bytes as u32,
        from: stored_code(from),
        to: float_code(to),
        from_size_log2: from.size().ilog2(),
    };
    (parameter, out.count.saturating_mul(stretches * lanes))
}

/// # Safety
/// As for [`work`](super::work).
pub(super) unsafe fn pool(
    on: &Launcher<'_>,
    conversion: Conversion,
    bags: &BagLayout,
    operands: &DeviceOperands<'_>,
) -> Outcome {
    let (parameter, threads) = describe(conversion, bags, operands);
    // SAFETY: the parameter names only the operands, with the sizes that those state, and the kernel
    // checks each offset against the number of ids.
    unsafe { on.run(&on.kernels.pool.pool, grid(threads, on.sms(operands.plan)), &parameter) }
}
