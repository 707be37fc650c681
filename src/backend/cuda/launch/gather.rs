//! Launching gathers, and the filling of caches.

use super::Launcher;
use super::group::GroupingLayout;
use super::joined::{Descriptors, Listed, PartsParams};
use super::parameters::{IdParams, RowParams, number_code, stored_code};
use crate::backend::Plan;
use crate::backend::cuda::declare::{kernels, parameters};
use crate::backend::cuda::driver::Outcome;
use crate::backend::cuda::plan::{Launch, Rows};
use crate::backend::interface::{
    DeviceAddress, DeviceCache, DeviceIds, DeviceOperands, DevicePart, DeviceTable, Number,
};
use crate::backend::work::Work;
use crate::tensor::Conversion;

kernels! {
    struct CopyKernels in "gather" {
        gather_1: RowParams,
        gather_2: RowParams,
        gather_4: RowParams,
        gather_8: RowParams,
        spread: RowParams,
        fill_cache: RowParams,
        scatter: RowParams,
        gather_parts: PartsParams,
        spread_parts: PartsParams,
    }
}

kernels! {
    struct ConvertKernels in "convert" {
        convert: ConvertParams,
        convert_parts: PartsParams,
    }
}

parameters! {
    struct ConvertParams = "Convert" {
        rows: RowParams,
        elements: u64,
        from: u32,
        to: u32,
        from_size_log2: u32,
        to_size_log2: u32,
    }
}

impl ConvertParams {
    fn new(rows: RowParams, Conversion { from, to, elements }: Conversion) -> Self {
        Self {
            rows,
            elements: elements as u64,
            from: stored_code(from),
            to: number_code(Number::Float(to)),
            from_size_log2: from.size().ilog2(),
            to_size_log2: to.size().ilog2(),
        }
    }
}

fn describe(on: &Launcher<'_>, operands: &DeviceOperands<'_>) -> (RowParams, Launch) {
    let DeviceOperands { ids, cache, grouping, brought, plan, .. } = *operands;
    let (table, out) = (Rows::from(operands.tables[0]), Rows::from(operands.output()));
    let ([table, cached], brought) = (table.with_cached(cache), brought.map(Rows::from));
    let mut launch =
        Launch::new(&[table, cached, brought.unwrap_or(table)], out.count, on.sms(plan), plan);
    // Not with a cache, whose hits are faster with more reads in flight.
    if grouping.is_some() && cache.is_none() && plan.loads.is_none() && on.facts.is_behind_pcie() {
        launch.keep_reads_close();
    }
    let id_params = IdParams::new(&ids, table.count, operands.fault.on_device);
    let rows = RowParams {
        cache: cache.map(Into::into).unwrap_or_default(),
        grouping: grouping.map(|at| GroupingLayout::for_ids(ids.count).at(at)).unwrap_or_default(),
        counters: operands.counters.map_or(0, DeviceAddress::pointer),
        brought_count: brought.map_or(0, |rows| rows.count as u32),
        brought: brought.map_or(0, |rows| rows.start),
        ..RowParams::new(id_params, table, out, &launch)
    };
    (rows, launch)
}

/// An ordered gather reads only each id's leader. This copies its row to the id's other positions.
fn describe_repeats(
    on: &Launcher<'_>,
    operands: &DeviceOperands<'_>,
) -> Option<(RowParams, Launch)> {
    let grouping = GroupingLayout::for_ids(operands.ids.count).at(operands.grouping?);
    let out = Rows::from(operands.output());
    let launch = Launch::new(&[out], out.count, on.sms(operands.plan), Plan::default());
    let rows = RowParams::new(IdParams::every_row(out.count), out, out, &launch);
    Some((RowParams { grouping, ..rows }, launch))
}

/// # Safety
/// As for [`work`](super::work).
pub(super) unsafe fn gather(
    on: &Launcher<'_>,
    conversion: Option<Conversion>,
    operands: &DeviceOperands<'_>,
) -> Outcome {
    let ((rows, launch), copy) = (describe(on, operands), &on.kernels.copy);
    let grid = (launch.blocks, launch.threads);
    let by_loads = [&copy.gather_1, &copy.gather_2, &copy.gather_4, &copy.gather_8];
    // SAFETY: the parameters name only the operands, with the sizes that those state. A grouping has
    // an entry for each of the output's rows.
    unsafe {
        match conversion {
            None => on.run(by_loads[launch.loads.ilog2() as usize], grid, &rows),
            Some(conversion) => {
                on.run(&on.kernels.convert.convert, grid, &ConvertParams::new(rows, conversion))
            }
        }?;
        describe_repeats(on, operands).map_or(Ok(()), |(repeats, launch)| {
            on.run(&copy.spread, (launch.blocks, launch.threads), &repeats)
        })
    }
}

/// The parameters of the parts that copy, of those that convert, and of those with repeats to copy.
pub(super) fn list(
    on: &Launcher<'_>,
    parts: &[DevicePart<'_>],
    descriptors: &mut Descriptors,
) -> [Listed; 3] {
    let threads =
        |rows: &RowParams, windows: u32| (rows.ids.count * u64::from(windows)) << rows.lanes_log2;
    let copying = |(rows, launch): (RowParams, Launch)| (rows, threads(&rows, launch.windows));
    let copies = parts.iter().filter(|part| matches!(part.work, Work::Gather(None)));
    let conversions = parts.iter().filter_map(|part| {
        let &Work::Gather(Some(conversion)) = part.work else { return None };
        let (rows, _) = describe(on, &part.operands);
        Some((ConvertParams::new(rows, conversion), threads(&rows, 1)))
    });
    let repeats = parts.iter().filter_map(|part| describe_repeats(on, &part.operands));
    [
        descriptors.list(copies.map(|part| copying(describe(on, &part.operands)))),
        descriptors.list(conversions),
        descriptors.list(repeats.map(copying)),
    ]
}

/// # Safety
/// As for [`Accelerator::fill_cache`](crate::backend::interface::Accelerator::fill_cache).
pub(in crate::backend::cuda) unsafe fn fill_cache(
    on: &Launcher<'_>,
    table: DeviceTable<'_>,
    cache: DeviceCache,
    ids: Option<&DeviceIds>,
) -> Outcome {
    let table = Rows::from(table);
    let ids =
        ids.map_or(IdParams::every_row(table.count), |ids| IdParams::new(ids, table.count, 0));
    let launch = Launch::new(&[table], ids.count, on.sms(Plan::default()), Plan::default());
    let rows = RowParams { cache: cache.into(), ..RowParams::new(ids, table, table, &launch) };
    // SAFETY: the cache was laid out for the table. This kernel writes only that, and not `out`.
    unsafe { on.run(&on.kernels.copy.fill_cache, (launch.blocks, launch.threads), &rows) }
}
