//! Launching many parts together. `kernels/parts.cuh` says how blocks share them.

use std::ops::Range;

use super::Launcher;
use super::gather::{self, ConvertParams};
use super::joined_step::{JoinedStep, Places};
use super::parameters::RowParams;
use super::pool::{self, PoolParams, grid};
use super::step::StepParams;
use crate::Result;
use crate::backend::Plan;
use crate::backend::cuda::declare::parameters;
use crate::backend::cuda::driver::Outcome;
use crate::backend::cuda::module::Kernel;
use crate::backend::interface::{DeviceAddress, DevicePart};
use crate::backend::work::Work;

parameters! {
    struct PartsParams = "Parts" {
        parameters: u64,
        count: u32,
        slices: u32,
    }
}

/// The parameters of some parts for one kernel, and the threads that each could keep busy.
pub(super) struct Listed {
    at: DeviceAddress,
    threads: Vec<u64>,
}

/// The parameters of every part, as they will lie at the start of the scratch.
pub(super) struct Descriptors {
    scratch: DeviceAddress,
    bytes: Vec<u8>,
}

impl Descriptors {
    pub(super) fn list<P: bytemuck::NoUninit>(
        &mut self,
        parts: impl Iterator<Item = (P, u64)>,
    ) -> Listed {
        let at = self.scratch.plus(self.bytes.len());
        let add = |(parameter, threads)| {
            self.bytes.extend_from_slice(bytemuck::bytes_of(&parameter));
            threads
        };
        Listed { at, threads: parts.map(add).collect() }
    }
}

impl Listed {
    /// The parameter and the grid for a launch on at most `sms` multiprocessors.
    pub(super) fn on(&self, sms: u32) -> (PartsParams, (u32, u32)) {
        let in_all = self.threads.iter().fold(0u64, |sum, &threads| sum.saturating_add(threads));
        let (_, threads) = grid(in_all, sms);
        let most = self.threads.iter().max().map_or(1, |most| most.div_ceil(threads.into()));
        let (count, slices) = (self.threads.len() as u32, most.clamp(1, sms.into()) as u32);
        let parts = PartsParams { parameters: self.at.pointer(), count, slices };
        (parts, ((count * slices).min(sms), threads))
    }

    /// # Safety
    /// The parameters must have been uploaded, be of the kernel's kind, and name only valid memory.
    unsafe fn run(&self, on: &Launcher<'_>, kernel: &Kernel<PartsParams>, sms: u32) -> Outcome {
        if self.threads.is_empty() {
            return Ok(());
        }
        let (parts, grid) = self.on(sms);
        // SAFETY: this function's own conditions.
        unsafe { on.run(kernel, grid, &parts) }
    }
}

/// The room for the parts' parameters. A step's own scratch comes after it.
pub(super) fn descriptor_bytes(work: &Work, parts: usize) -> usize {
    let each = match work {
        Work::Gather(_) => size_of::<ConvertParams>() + size_of::<RowParams>(),
        Work::Pool(..) => size_of::<PoolParams>(),
        Work::Step(..) => size_of::<StepParams>(),
        Work::Write(_) => unreachable!("a write has one part"),
    };
    (parts * each).next_multiple_of(16)
}

pub(in crate::backend::cuda) fn joined_scratch_bytes(
    parts: &[(&Work, Range<usize>)],
) -> Result<usize> {
    let own = match parts[0].0 {
        Work::Step(..) => Places::new(parts.iter().cloned())?.scratch().bytes,
        _ => 0,
    };
    Ok(descriptor_bytes(parts[0].0, parts.len()) + own)
}

/// # Safety
/// As for [`Joiner::launch`](crate::backend::interface::Joiner::launch).
pub(in crate::backend::cuda) unsafe fn joined(
    on: &Launcher<'_>,
    parts: &[DevicePart<'_>],
    upload: &dyn Fn(&[u8]) -> Result<()>,
) -> Result<()> {
    let scratch = parts[0].operands.scratch.expect("joined parts have scratch");
    let mut descriptors = Descriptors { scratch, bytes: Vec::new() };
    let sms = parts.iter().map(|part| on.sms(part.operands.plan)).min().expect("there are parts");
    let kernels = on.kernels;
    let launches = match parts[0].work {
        Work::Step(..) => {
            let steps = JoinedStep::new(parts, &mut descriptors)?;
            upload(&descriptors.bytes)?;
            // SAFETY: this function's own conditions, and the parameters have been uploaded.
            return Ok(unsafe { steps.run(on, Plan { sms: Some(sms), ..Plan::default() }) }?);
        }
        Work::Pool(..) => {
            let pools = parts.iter().map(|DevicePart { work, operands, .. }| match work {
                Work::Pool(conversion, bags) => pool::describe(*conversion, bags, operands),
                _ => unreachable!("parts are of one kind"),
            });
            vec![(&kernels.pool.pool_parts, descriptors.list(pools))]
        }
        _ => {
            let [copies, conversions, repeats] = gather::list(on, parts, &mut descriptors);
            vec![
                (&kernels.copy.gather_parts, copies),
                (&kernels.convert.convert_parts, conversions),
                (&kernels.copy.spread_parts, repeats),
            ]
        }
    };
    upload(&descriptors.bytes)?;
    // SAFETY: each list is of its kernel's kind, has been uploaded, and names only the operands.
    Ok(launches.iter().try_for_each(|(kernel, listed)| unsafe { listed.run(on, kernel, sms) })?)
}
