//! Turning an operation into kernel launches. Each family of kernels has a file here, with its
//! parameter structs, its entry points and the function that launches them.

mod gather;
mod group;
mod joined;
mod joined_step;
mod parameters;
mod pool;
mod step;
mod write;

use cudarc::driver::sys::CUstream;

pub(super) use self::gather::fill_cache;
pub(super) use self::group::{GroupingLayout, group};
pub(super) use self::joined::{joined, joined_scratch_bytes};
use super::context::PrimaryContext;
use super::driver::{Driver, Outcome};
use super::facts::Facts;
use super::module::Kernel;
use super::plan::default_sms;
use crate::Result;
use crate::backend::interface::DeviceOperands;
use crate::backend::work::Work;
use crate::backend::{Operation, Plan};
use crate::tensor::Layout;

pub(super) const OPERATIONS: &[Operation] = &[
    Operation::Gather,
    Operation::Convert,
    Operation::Order,
    Operation::Cache,
    Operation::Write,
    Operation::IndexAdd,
    Operation::Pool,
    Operation::Step,
];

/// One GPU's kernels. They are loaded together, so that no later call has to wait for the compiler.
pub(super) struct Kernels {
    copy: gather::CopyKernels,
    convert: gather::ConvertKernels,
    group: group::GroupKernels,
    add: write::AddKernels,
    pool: pool::PoolKernels,
    step: step::StepKernels,
}

impl Kernels {
    pub(super) fn load(context: PrimaryContext) -> Result<Self> {
        Ok(Self {
            copy: gather::CopyKernels::load(context)?,
            convert: gather::ConvertKernels::load(context)?,
            group: group::GroupKernels::load(context)?,
            add: write::AddKernels::load(context)?,
            pool: pool::PoolKernels::load(context)?,
            step: step::StepKernels::load(context)?,
        })
    }
}

pub(super) fn scratch_bytes(work: &Work, table: &Layout, ids: usize) -> usize {
    match *work {
        Work::Gather(_) | Work::Pool(..) => 0,
        Work::Step(_, _, ref bags) => step::Scratch::for_one(bags, table, ids).bytes,
        Work::Write(update) => write::scratch_bytes(update, table, ids),
    }
}

/// # Safety
/// As for [`Accelerator::launch`](crate::backend::interface::Accelerator::launch).
pub(super) unsafe fn work(
    on: &Launcher<'_>,
    work: &Work,
    operands: &DeviceOperands<'_>,
) -> Outcome {
    // SAFETY: each of these has this function's conditions.
    unsafe {
        match *work {
            Work::Gather(conversion) => gather::gather(on, conversion, operands),
            Work::Write(update) => write::write(on, update, operands),
            Work::Pool(conversion, ref bags) => pool::pool(on, conversion, bags, operands),
            Work::Step(ref rule, float, ref bags) => step::step(on, rule, float, bags, operands),
        }
    }
}

/// A live stream whose context is current, and that context's kernels.
pub(super) struct Launcher<'a> {
    cuda: &'a Driver,
    kernels: &'a Kernels,
    facts: &'a Facts,
    stream: CUstream,
}

impl<'a> Launcher<'a> {
    /// # Safety
    /// The context of `kernels` must be current, and `stream` one of its own, while this lives.
    pub(super) unsafe fn new(
        cuda: &'a Driver,
        kernels: &'a Kernels,
        facts: &'a Facts,
        stream: CUstream,
    ) -> Self {
        Self { cuda, kernels, facts, stream }
    }

    /// The most multiprocessors that a kernel may occupy.
    fn sms(&self, plan: Plan) -> u32 {
        let all = self.facts.sms;
        plan.sms.unwrap_or_else(|| default_sms(all, self.facts.is_behind_pcie())).min(all)
    }

    /// # Safety
    /// The memory that `parameter` names must have the sizes that it states, and stay valid until
    /// the kernel has run.
    unsafe fn run<P>(
        &self,
        kernel: &Kernel<P>,
        (blocks, threads): (u32, u32),
        parameter: &P,
    ) -> Outcome {
        // SAFETY: `new` was promised the context and the stream, and this function the memory.
        unsafe { kernel.launch(self.cuda, blocks, threads, parameter, self.stream) }
    }

    /// Queues the zeroing of device memory.
    ///
    /// # Safety
    /// The memory must be that long, and stay valid until it has been cleared.
    unsafe fn clear(&self, start: u64, bytes: usize) -> Outcome {
        // SAFETY: `clear` requires of its caller what `fill` does.
        unsafe { self.fill(start, 0, bytes) }
    }

    /// # Safety
    /// As for [`clear`](Self::clear).
    unsafe fn fill(&self, start: u64, byte: u8, bytes: usize) -> Outcome {
        // SAFETY: `new` was promised the context and the stream, and this function the memory.
        unsafe { self.cuda.cuMemsetD8Async(start, byte, bytes, self.stream) }
    }
}
