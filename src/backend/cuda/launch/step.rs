//! Launching an optimiser's step. `kernels/step.cu` says what each kernel does.

use super::Launcher;
use super::group::{GroupingLayout, group};
use super::joined::PartsParams;
use super::parameters::{CacheParams, GroupingParams, IdParams};
use super::pool::{BagParams, WARP, float_code, grid};
use crate::backend::Plan;
use crate::backend::bags::{BagLayout, Pooling};
use crate::backend::cuda::declare::{kernels, parameters};
use crate::backend::cuda::driver::Outcome;
use crate::backend::interface::{DeviceAddress, DeviceIds, DeviceOperands, DeviceTable};
use crate::backend::rule::{Algorithm, Rule};
use crate::tensor::{Bounds, DType, Float, Layout};

kernels! {
    struct StepKernels in "step" {
        step_describe: StepParams,
        step_count: StepParams,
        step_allot: StepParams,
        step_list: StepParams,
        step_winners: StepParams,
        step_apply: StepParams,
        step_describe_parts: PartsParams,
        step_apply_parts: PartsParams,
    }
}

parameters! {
    struct TableParams = "Table" {
        start: u64,
        stride: u64,
    }

    struct RuleParams = "Rule" {
        rounding_seed: u64,
        rounds_stochastically: u32,
        algorithm: u32,
        lr: f32,
        eps: f32,
        rate_m: f32,
        rate_v: f32,
        weight_decay: f32,
        kept: f32,
    }

    struct StepParams = "Step" {
        ids: IdParams,
        bags: BagParams,
        grouping: GroupingParams,
        rule: RuleParams,
        weights: TableParams,
        m: TableParams,
        v: TableParams,
        gradients: TableParams,
        cache: CacheParams,
        totals: u64,
        counts: u64,
        ends: u64,
        keys: u64,
        shares: u64,
        lists: u64,
        winners: u64,
        first_key: u64,
        first_place: u64,
        elements: u64,
        weight_type: u32,
        gradient_type: u32,
        lanes_log2: u32,
        part: u32,
    }
}

impl From<&DeviceTable<'_>> for TableParams {
    fn from(table: &DeviceTable<'_>) -> Self {
        Self { start: table.address, stride: table.host.layout().row_stride() as u64 }
    }
}

impl From<&Rule> for RuleParams {
    fn from(rule: &Rule) -> Self {
        Self {
            rounding_seed: rule.rounding_seed.unwrap_or(0),
            rounds_stochastically: rule.rounding_seed.is_some().into(),
            algorithm: match rule.algorithm {
                Algorithm::Sgd => 0,
                Algorithm::Adagrad => 1,
                Algorithm::RowwiseAdagrad => 2,
                Algorithm::Adam | Algorithm::AdamW => 3,
            },
            lr: rule.lr as f32,
            eps: rule.eps as f32,
            rate_m: rule.rates[0] as f32,
            rate_v: rule.rates[1] as f32,
            weight_decay: rule.weight_decay as f32,
            kept: rule.kept as f32,
        }
    }
}

/// The size of `Share` in step.cu.
const SHARE_BYTES: usize = 12;

/// Where each array in the scratch starts. The totals are at 0, and all before `ends` is cleared.
pub(super) struct Scratch {
    pub places: usize,
    counts: usize,
    ends: usize,
    keys: usize,
    shares: usize,
    lists: usize,
    grouping: usize,
    winners: usize,
    pub bytes: usize,
}

impl Scratch {
    pub(super) fn for_one(bags: &BagLayout, table: &Layout, ids: usize) -> Self {
        Self::new(
            ids,
            if bags.mode == Pooling::Max { bags.count * table.row_elements() } else { 0 },
        )
    }

    pub(super) fn new(places: usize, winners: usize) -> Self {
        let mut end = 16;
        let mut take = |bytes: usize| {
            let start = end;
            end = bytes.next_multiple_of(16).saturating_add(start);
            start
        };
        Self {
            places,
            counts: take(4 * places),
            ends: take(4 * places),
            keys: take(8 * places),
            shares: take(SHARE_BYTES * places),
            lists: take(SHARE_BYTES * places),
            grouping: take(GroupingLayout::for_ids(places).bytes()),
            winners: take(4 * winners),
            bytes: take(0),
        }
    }

    /// The parameter of a step that has this scratch, in `memory`, to itself.
    pub(super) fn describe(
        &self,
        memory: DeviceAddress,
        (rule, float, bags): (&Rule, Float, &BagLayout),
        operands: &DeviceOperands<'_>,
    ) -> StepParams {
        let (table, state) = operands.tables.split_first().expect("a step has a table");
        let (layout, gradients) =
            (table.host.layout(), operands.inputs.rows.expect("and gradients"));
        let (at, elements) = (|offset| memory.plus(offset).pointer(), layout.row_elements() as u64);
        StepParams {
            ids: IdParams::new(&operands.ids, layout.rows() as u64, operands.fault.on_device),
            bags: BagParams::new(bags, operands),
            grouping: GroupingLayout::for_ids(self.places).at(memory.plus(self.grouping)),
            rule: rule.into(),
            weights: table.into(),
            m: state.first().map(Into::into).unwrap_or_default(),
            v: state.last().map(Into::into).unwrap_or_default(),
            gradients: TableParams {
                start: gradients.start.pointer(),
                stride: gradients.row_stride as u64,
            },
            cache: operands.cache.map(Into::into).unwrap_or_default(),
            totals: at(0),
            counts: at(self.counts),
            ends: at(self.ends),
            keys: at(self.keys),
            shares: at(self.shares),
            lists: at(self.lists),
            winners: at(self.winners),
            first_key: 0,
            first_place: 0,
            elements,
            weight_type: float_code(float),
            gradient_type: float_code(Float::of(gradients.dtype).expect("checked to be floats")),
            lanes_log2: elements.next_power_of_two().min(WARP).ilog2(),
            part: 0,
        }
    }

    /// Clears the scratch, has `describe_ids` fill in its keys, and lists each distinct key's shares.
    ///
    /// # Safety
    /// `memory` must hold this scratch, `any` must be a parameter that names it, and no key may reach
    /// `key_count`.
    pub(super) unsafe fn list_shares(
        &self,
        on: &Launcher<'_>,
        (memory, key_count): (DeviceAddress, u64),
        any: StepParams,
        plan: Plan,
        describe_ids: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let (address, count) = (memory.plus(self.keys), self.places);
        let keys = DeviceIds { address, count, dtype: DType::U64, bounds: Bounds::Zero };
        let all = StepParams { ids: IdParams::every_row(count as u64), ..any };
        let (kernels, grid) = (&on.kernels.step, grid(count as u64, on.sms(plan)));
        // SAFETY: these touch only the scratch's arrays, each with an entry for each place.
        unsafe {
            on.clear(memory.pointer(), self.ends)?;
            on.fill(address.pointer(), 0xFF, 8 * count)?;
            describe_ids()?;
            group(on, &keys, key_count, memory.plus(self.grouping), 0, plan)?;
            on.run(&kernels.step_count, grid, &all)?;
            on.run(&kernels.step_allot, grid, &all)?;
            on.run(&kernels.step_list, grid, &all)
        }
    }
}

/// # Safety
/// As for [`work`](super::work).
pub(super) unsafe fn step(
    on: &Launcher<'_>,
    rule: &Rule,
    float: Float,
    bags: &BagLayout,
    operands: &DeviceOperands<'_>,
) -> Outcome {
    let (DeviceOperands { ids, plan, .. }, layout) = (operands, operands.tables[0].host.layout());
    let memory = operands.scratch.expect("a step has scratch");
    let (scratch, kernels) = (Scratch::for_one(bags, layout, ids.count), &on.kernels.step);
    let parameter = scratch.describe(memory, (rule, float, bags), operands);
    // SAFETY: the scratch has the arrays that `Scratch` lays out, and the other addresses are operands
    // with the sizes that those state. The tables' mappings are writable.
    unsafe {
        let run = |kernel, threads| on.run(kernel, grid(threads, on.sms(*plan)), &parameter);
        let describe_ids = || run(&kernels.step_describe, bags.count as u64);
        scratch.list_shares(on, (memory, layout.rows() as u64), parameter, *plan, describe_ids)?;
        if bags.mode == Pooling::Max {
            run(&kernels.step_winners, bags.count as u64 * parameter.elements)?;
        }
        run(&kernels.step_apply, (ids.count as u64) << parameter.lanes_log2)
    }
}
