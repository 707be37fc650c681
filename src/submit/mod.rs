//! The one way in which an operation on tables is run.
//!
//! ```text
//! arguments --check--> TableOperation --route::choose--> cpu:    its CPU form
//!                                                        direct: its launch
//!                                                        staged: its CPU form, then a copy
//! ```
//!
//! An operation's own file checks the arguments and builds the value. Everything that is the same
//! for all operations happens here: guards, ordering, bad ids, fences, capture and caches.
#![allow(unsafe_code)]

mod direct;
mod on_cpu;
mod options;
mod shared_ids;
mod staged;

use std::sync::Arc;

use smallvec::SmallVec;

pub use self::options::{GatherOptions, WriteOptions};
pub(crate) use self::shared_ids::SharedIds;
use crate::Result;
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::DeviceMemory;
use crate::backend::work::{Inputs, Work};
use crate::backend::{Array, ArrayMut, ArrayRef, Device, DevicePlace, View};
use crate::error::invalid;
use crate::memory::access::{Access, overlap};
use crate::os::messages;
use crate::table::device_state::{DeviceState, settle_route};
use crate::table::route::{self, Capture, Demand, MappingStatus};
use crate::table::{Route, UnifiedTensor};
use crate::tensor::{DType, Shape};

/// Something to do to some rows of some tables, with its arguments checked.
///
/// The back ends rely on those checks for the safety of their memory accesses:
/// - The ids have passed `View::check_ids`.
/// - The inputs and the output have the types and the sizes that `work` implies for these ids.
/// - The tables have the same number of rows. Those that are written take writes.
pub(crate) struct TableOperation<'a> {
    pub work: Work,
    /// A bad id is reported through the first. An operation that only reads has no other.
    pub tables: &'a [(&'a UnifiedTensor, Access)],
    pub ids: &'a ArrayRef<'a>,
    pub inputs: Inputs<Input<'a>>,
    /// Every operation that only reads has one.
    pub output: Option<Output<'a>>,
    /// Where the output goes or, for a write, where the input rows are.
    pub device: Device,
    /// Its `device` and `dtype` are not looked at.
    pub options: &'a GatherOptions,
}

#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub array: &'a ArrayRef<'a>,
    /// For rows, the bytes from one to the next. 0 repeats a single row.
    pub row_stride: usize,
}

pub(crate) struct Output<'a> {
    pub rows: usize,
    pub row_bytes: usize,
    pub target: Target<'a>,
}

pub(crate) enum Target<'a> {
    /// A new array of those rows, which `submit` returns.
    New { shape: Shape, dtype: DType },
    /// The view of an [`ArrayMut`].
    Given { view: &'a View<'a>, row_stride: usize },
}

/// An output in device memory.
#[derive(Clone, Copy)]
struct DeviceOutput<'a> {
    rows: DeviceRows,
    /// `None` for another runtime's memory.
    memory: Option<&'a DeviceMemory>,
}

impl TableOperation<'_> {
    /// Runs the operation, or queues it if a device does it. Returns the output if that is new.
    #[inline]
    pub(crate) fn submit(&self) -> Result<Option<Array>> {
        self.submit_sharing(&SharedIds::default())
    }

    /// Like [`submit`](Self::submit), for one of several operations that have the same ids.
    #[inline]
    pub(crate) fn submit_sharing(&self, shared: &SharedIds) -> Result<Option<Array>> {
        self.check_output_is_apart()?;
        if self.device.is_cpu() {
            route::choose(&self.demand(), &MappingStatus::Untried)?;
            return self.run_on_cpu();
        }
        self.submit_to_device(shared)
    }

    fn submit_to_device(&self, shared: &SharedIds) -> Result<Option<Array>> {
        let _messages = messages::defer();
        let states = self.tables.iter().map(|(table, _)| table.state_on(self.device));
        let states = states.collect::<Result<SmallVec<[_; 3]>>>()?;
        let first = &states[0];
        let _entered = first.context().enter()?;
        let queue = first.queue(self.options.stream.as_ref())?;
        let plan = self.options.plan_within_budget(first.plan())?;
        let capture = match queue.is_capturing() {
            true => self.capture_obstacle().map_or(Capture::Possible, Capture::Impossible),
            false => first.raise_earlier(&queue).map(|()| Capture::No)?,
        };
        let prefers_staged = plan.staged == Some(true) && self.access() == Access::Read;
        let demand = Demand { capture, prefers_staged, ..self.demand() };
        let mut route = settle_route(&states, &demand, || self.obstacle(&states))?;

        let mut new = match &self.output {
            Some(Output { target: Target::New { shape, dtype }, .. }) => {
                Some(Array::on_device(shape.clone(), *dtype, &queue)?)
            }
            _ => None,
        };
        if self.is_empty() {
            return Ok(new);
        }
        let new_place = new.as_mut().and_then(|new| ArrayMut::from(new).view.place.on_device());
        let out = self.output.as_ref().map(|output| output.on_device(new_place)).transpose()?;
        // A kernel would have no byte to read, but ids must still be checked and empty bags zeroed.
        let reads_nothing =
            out.is_some_and(|out| out.rows.row_bytes == 0 || self.ids.view.len() == 0);
        if reads_nothing && !queue.is_capturing() {
            route = Route::Staged;
        }
        // Another table's pin can make ours read-only between the choice and the launch.
        while route == Route::Direct && !self.launch(&states, &queue, out, plan, shared)? {
            route = settle_route(&states, &demand, || self.obstacle(&states))?;
        }
        match route {
            Route::Direct => {}
            Route::Staged => self.stage(first, &queue, out.expect("only results are staged"))?,
            Route::Cpu => _ = self.run_on_cpu()?,
        }
        Ok(new)
    }

    #[inline]
    fn first_table(&self) -> &UnifiedTensor {
        self.tables[0].0
    }

    /// `Write` if any table is written.
    #[inline]
    fn access(&self) -> Access {
        match self.tables.iter().any(|&(_, access)| access == Access::Write) {
            true => Access::Write,
            false => Access::Read,
        }
    }

    fn is_empty(&self) -> bool {
        self.output.as_ref().map_or(self.ids.view.len(), |output| output.rows) == 0
    }

    #[inline]
    fn demand(&self) -> Demand {
        let read = Demand::to_read(self.device, self.work.operation());
        Demand { access: self.access(), route: self.options.route, ..read }
    }

    fn arrays_read(&self) -> impl Iterator<Item = &View<'_>> {
        self.inputs.iter().map(|input| &input.array.view).chain([&self.ids.view])
    }

    #[inline]
    fn check_output_is_apart(&self) -> Result<()> {
        let Some(Output { target: Target::Given { view: out, .. }, .. }) = self.output else {
            return Ok(());
        };
        let table = self.first_table().stored.in_memory().map_or(0..0, |table| table.addresses());
        if self.device.is_cpu() && overlap(&out.addresses(), &table) {
            return Err(invalid!("out overlaps the table"));
        }
        if out.overlaps(&self.ids.view) {
            return Err(invalid!("out overlaps the ids"));
        }
        match self.inputs.iter().any(|input| out.overlaps(&input.array.view)) {
            true => Err(invalid!("out overlaps the offsets or the weights")),
            false => Ok(()),
        }
    }

    /// What about this operation a graph cannot hold, whatever the route.
    fn capture_obstacle(&self) -> Option<&'static str> {
        match &self.output {
            None => Some("a write"),
            Some(Output { target: Target::New { .. }, .. }) => {
                Some("a gather that allocates its result")
            }
            _ if self.options.check => Some("a gather that waits to check its ids"),
            _ if self.arrays_read().any(|array| array.device() != self.device) => {
                Some("a gather whose ids are not on the device")
            }
            _ => None,
        }
    }

    /// Why the device cannot do this, although it has mapped the tables and has the operation.
    fn obstacle(&self, states: &[Arc<DeviceState>]) -> Option<&'static str> {
        let mut tables = states.iter().zip(self.tables).filter(|_| !self.is_empty());
        tables.find_map(|(state, &(_, access))| {
            let mapped = state.mapped()?;
            let is_refused = access == Access::Write && !mapped.mapping().is_writable();
            let read_only =
                is_refused.then_some("the table is pinned read-only, or is a file on disk");
            let (table, types) = (mapped.host(), self.inputs.map(|input| input.array.view.dtype));
            let ids = (self.ids.view.dtype, self.options.bounds);
            let back_ends =
                || state.context().accelerator().obstacle(&self.work, table, ids, types);
            self.work.obstacle(table, self.ids.view.len()).or_else(back_ends).or(read_only)
        })
    }

    /// Makes `array` readable by the CPU, after the work on the call's stream.
    #[inline]
    fn bring_to_host<'a>(&self, array: &'a ArrayRef<'a>) -> Result<crate::backend::OnHost<'a>> {
        self.first_table().bring_to_host(array, self.options.stream.as_ref())
    }
}

impl Output<'_> {
    #[inline]
    fn row_stride(&self) -> usize {
        match self.target {
            Target::New { .. } => self.row_bytes,
            Target::Given { row_stride, .. } => row_stride,
        }
    }

    /// `new` is where the array for [`Target::New`] has been made.
    fn on_device<'a>(&'a self, new: Option<DevicePlace<'a>>) -> Result<DeviceOutput<'a>> {
        let place = match self.target {
            Target::New { .. } => new,
            Target::Given { view, .. } => view.place.on_device(),
        };
        let place = place.expect("the output is on the operation's device");
        let (rows, row_bytes, row_stride) = (self.rows, self.row_bytes, self.row_stride());
        let rows = DeviceRows { start: place.address, rows, row_bytes, row_stride };
        Ok(DeviceOutput { rows, memory: place.memory()? })
    }
}
