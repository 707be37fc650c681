//! Launching the steps of many parts together. `kernels/step.cu` explains places and keys.

use std::collections::HashMap;
use std::ops::Range;

use super::Launcher;
use super::joined::{Descriptors, Listed, descriptor_bytes};
use super::pool::{WARP, grid};
use super::step::{Scratch, StepParams};
use crate::Result;
use crate::backend::Plan;
use crate::backend::cuda::driver::Outcome;
use crate::backend::interface::{DeviceAddress, DevicePart, MOST_GROUPED_IDS};
use crate::backend::work::Work;
use crate::error::invalid;

/// Where each part's ids lie in the scratch.
///
/// Only the device knows how offsets divide the ids, so an id's place is its position. Parts that take
/// the same ids for different tables are put in different copies of that range.
pub(super) struct Places {
    firsts: Vec<usize>,
    count: usize,
}

impl Places {
    pub(super) fn new<'a>(
        parts: impl Iterator<Item = (&'a Work, Range<usize>)> + Clone,
    ) -> Result<Self> {
        let ids = parts.clone().map(|(_, positions)| positions.end).max().unwrap_or(0);
        let mut takers = HashMap::<_, usize>::new();
        let first_place = |(work, positions): (&Work, Range<usize>)| {
            let taken =
                takers.entry((positions.start, work.bags().map(|bags| bags.first))).or_default();
            *taken += 1;
            (*taken - 1).saturating_mul(ids).saturating_add(positions.start)
        };
        let firsts = parts.map(first_place).collect();
        match takers.into_values().max().unwrap_or(0).saturating_mul(ids) {
            count @ ..=MOST_GROUPED_IDS => Ok(Self { firsts, count }),
            count => Err(invalid!("a step of several tables takes at most 2^30 ids, not {count}")),
        }
    }

    pub(super) fn scratch(&self) -> Scratch {
        Scratch::new(self.count, 0)
    }
}

pub(super) struct JoinedStep {
    listed: Listed,
    first: StepParams,
    scratch: Scratch,
    memory: DeviceAddress,
    key_count: u64,
}

impl JoinedStep {
    pub(super) fn new(parts: &[DevicePart<'_>], descriptors: &mut Descriptors) -> Result<Self> {
        let places = Places::new(parts.iter().map(|part| (part.work, part.positions.clone())))?;
        let whole = parts[0].operands.scratch.expect("joined parts have scratch");
        let (scratch, memory) =
            (places.scratch(), whole.plus(descriptor_bytes(parts[0].work, parts.len())));
        let widths = parts.iter().map(|part| part.operands.tables[0].host.layout().row_elements());
        let lanes = (widths.max().unwrap_or(1) as u64).next_power_of_two().min(WARP);

        let (mut steps, mut key_count) = (Vec::with_capacity(parts.len()), 0);
        let table_of = |part: &DevicePart<'_>| part.operands.tables[0].address;
        for sharers in parts.chunk_by(|a, b| table_of(a) == table_of(b)) {
            for DevicePart { work, operands, .. } in sharers {
                let Work::Step(rule, float, bags) = work else {
                    unreachable!("parts are of one kind")
                };
                steps.push(StepParams {
                    first_key: key_count,
                    first_place: places.firsts[steps.len()] as u64,
                    lanes_log2: lanes.ilog2(),
                    part: steps.len() as u32,
                    ..scratch.describe(memory, (rule, *float, bags), operands)
                });
            }
            key_count += sharers[0].operands.tables[0].host.layout().rows() as u64;
        }
        let listed = descriptors.list(steps.iter().map(|step| (*step, step.bags.count)));
        Ok(Self { listed, first: steps[0], scratch, memory, key_count })
    }

    /// # Safety
    /// As for [`joined`](super::joined), and the descriptors have been uploaded.
    pub(super) unsafe fn run(&self, on: &Launcher<'_>, plan: Plan) -> Outcome {
        let (kernels, sms) = (&on.kernels.step, on.sms(plan));
        let (parts, by_bag) = self.listed.on(sms);
        let by_row = grid((self.scratch.places as u64) << self.first.lanes_log2, sms);
        // SAFETY: each part's places lie within the scratch, its keys are below `key_count`, and its
        // other addresses are operands with the sizes that those state.
        unsafe {
            let describe_ids = || on.run(&kernels.step_describe_parts, by_bag, &parts);
            self.scratch.list_shares(
                on,
                (self.memory, self.key_count),
                self.first,
                plan,
                describe_ids,
            )?;
            on.run(&kernels.step_apply_parts, by_row, &parts)
        }
    }
}
