//! The one way in which an operation on tables is run.
//!
//! ```text
//! arguments --check--> Submission --route::choose--> cpu:    one job of the CPU's threads
//!                      a list of parts               direct: one launch, under one guard and one fence
//!                                                    split:  that launch, beside the CPU on a share of the rows
//!                                                    staged: the CPU, then a copy
//! ```
//!
//! An operation's own file in `ops` checks the arguments and builds the parts. Everything that is the
//! same for all operations happens here: guards, ordering, bad ids, fences, capture and caches.
#![allow(unsafe_code)]

mod batches;
mod cpu_reads;
mod cpu_writes;
mod direct;
mod host_arguments;
mod kernel_arguments;
mod on_device;
mod options;
mod part;
mod planner;
mod split;
mod staged;

use smallvec::SmallVec;

pub use self::options::{GatherOptions, WriteOptions};
pub(crate) use self::part::{Part, RowSlice};
use crate::backend::work::Inputs;
use crate::backend::{Array, ArrayRef, Device, View};
use crate::error::invalid;
use crate::memory::access::{Access, overlap};
use crate::table::route::{self, Demand, MappingStatus};
use crate::tensor::{DType, Shape};
use crate::{Error, Result};

/// An operation with its arguments checked. Its parts share the ids and the other inputs.
///
/// The back ends rely on those checks for the safety of their memory accesses:
/// - The ids have passed `View::check_ids`, and each part's range lies within them.
/// - The inputs and each part's rows have the types and the sizes that its work implies.
/// - No two parts that read have output bytes in common.
/// - There is at least one part. Several are all gathers, all pooling, or all steps.
/// - Parts that write the same table are next to each other and have the same rule. Their tables
///   take writes, and overlap no other part's.
pub(crate) struct Submission<'a> {
    pub parts: &'a [Part<'a>],
    pub ids: &'a ArrayRef<'a>,
    pub inputs: Inputs<&'a ArrayRef<'a>>,
    /// None for an operation that writes.
    pub outputs: &'a [Output<'a>],
    /// Where the outputs go or, for a write, where the input rows are.
    pub device: Device,
    /// Its `device` and `dtype` are not looked at.
    pub options: &'a GatherOptions,
}

pub(crate) enum Output<'a> {
    /// A new array, which `submit` returns.
    New { shape: Shape, dtype: DType },
    /// The view of an [`ArrayMut`](crate::ArrayMut).
    Given(&'a View<'a>),
}

/// An array for each [`Output::New`].
pub(crate) type NewArrays = SmallVec<[Array; 1]>;

impl Submission<'_> {
    /// Runs the operation, or queues it if a device does it.
    #[inline]
    pub(crate) fn submit(&self) -> Result<NewArrays> {
        self.check_outputs_are_apart()?;
        if self.options.never_waits && !self.is_all_in_host_memory() {
            return Err(Error::WouldWait);
        }
        if !self.device.is_cpu() {
            return self.submit_to_device();
        }
        route::choose(&self.demand(&self.parts[0]), &MappingStatus::Untried)?;
        match self.access() {
            Access::Read => self.read_on_cpu(),
            Access::Write => self.write_on_cpu().map(|()| NewArrays::new()),
        }
    }

    #[inline]
    fn access(&self) -> Access {
        if self.outputs.is_empty() { Access::Write } else { Access::Read }
    }

    #[inline]
    fn demand(&self, part: &Part<'_>) -> Demand {
        let read = Demand::to_read(self.device, part.work.operation());
        Demand { access: self.access(), route: self.options.route, ..read }
    }

    fn arrays_read(&self) -> impl Iterator<Item = &View<'_>> {
        self.inputs.iter().map(|input| &input.view).chain([&self.ids.view])
    }

    #[inline]
    fn is_all_in_host_memory(&self) -> bool {
        let mut tables = self.parts.iter().flat_map(Part::tables);
        self.device.is_cpu()
            && self.arrays_read().all(|array| array.device().is_cpu())
            && tables.all(|table| table.stored.in_memory().is_some())
    }

    #[inline]
    fn check_outputs_are_apart(&self) -> Result<()> {
        for output in self.outputs {
            let Output::Given(out) = output else { continue };
            let mut tables = self.parts.iter().filter_map(|part| part.table.stored.in_memory());
            if self.device.is_cpu()
                && tables.any(|table| overlap(&out.addresses(), &table.addresses()))
            {
                return Err(invalid!(
                    "out overlaps the table; gather without out, and then write the rows"
                ));
            }
            if out.overlaps(&self.ids.view) {
                return Err(invalid!("out overlaps the ids"));
            }
            if self.inputs.iter().any(|input| out.overlaps(&input.view)) {
                return Err(invalid!("out overlaps the offsets or the weights"));
            }
        }
        Ok(())
    }
}
