//! Giving each part of an operation on a device its route, and running them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{NewArrays, Output, Part, RowSlice, Submission};
use crate::Result;
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{DeviceMemory, Queue};
use crate::backend::work::Work;
use crate::backend::{Array, ArrayRef, DevicePlace, Plan};
use crate::memory::access::Access;
use crate::os::messages;
use crate::table::Route;
use crate::table::device_state::{DeviceState, settle_route};
use crate::table::route::{Capture, Demand};

/// A part, with what its tables keep for the device and what has been decided for it.
#[derive(Clone)]
pub(super) struct Planned<'a> {
    pub part: &'a Part<'a>,
    /// In the order of [`Part::tables`].
    pub states: SmallVec<[Arc<DeviceState>; 3]>,
    pub plan: Plan,
    route: Route,
}

impl Planned<'_> {
    /// The plan for a slice of this part, one of `kernels` that run at once.
    pub(super) fn cut_to<'a>(&self, part: &'a Part<'a>, kernels: u32) -> Planned<'a> {
        let plan = self.plan.with_sms_shared_by(kernels);
        Planned { part, states: self.states.clone(), plan, route: self.route }
    }
}

/// A part's output in device memory.
#[derive(Clone, Copy)]
pub(super) struct DeviceOutput<'a> {
    pub rows: DeviceRows,
    /// `None` for another runtime's memory.
    pub memory: Option<&'a DeviceMemory>,
}

impl RowSlice {
    /// `None` if there are no outputs, as for a write.
    pub(super) fn on_device<'a>(
        &self,
        outputs: &[DevicePlace<'a>],
    ) -> Result<Option<DeviceOutput<'a>>> {
        let Some(place) = outputs.get(self.output) else { return Ok(None) };
        let Self { count, row_bytes, row_stride, .. } = *self;
        let rows = DeviceRows {
            start: place.address.plus(self.offset),
            rows: count,
            row_bytes,
            row_stride,
        };
        Ok(Some(DeviceOutput { rows, memory: place.memory()? }))
    }
}

impl Submission<'_> {
    pub(super) fn submit_to_device(&self) -> Result<NewArrays> {
        let _messages = messages::defer();
        let mut parts = SmallVec::<[Planned<'_>; 1]>::with_capacity(self.parts.len());
        for part in self.parts {
            let states = part.tables().map(|table| table.state_on(self.device));
            let states: SmallVec<[_; 3]> = states.collect::<Result<_>>()?;
            let plan = self.options.plan_within_budget(states[0].plan())?;
            parts.push(Planned { part, states, plan, route: Route::Direct });
        }
        let first = Arc::clone(&parts[0].states[0]);
        let _entered = first.context().enter()?;
        let queue = first.queue(self.options.stream.as_ref())?;
        let capture = match queue.is_capturing() {
            true => self.capture_obstacle().map_or(Capture::Possible, Capture::Impossible),
            false => raise_bad_ids(&parts, &queue).map(|()| Capture::No)?,
        };
        self.choose_routes(&mut parts, capture)?;

        let mut new = NewArrays::new();
        for output in self.outputs {
            if let Output::New { shape, dtype } = output {
                new.push(Array::on_device(shape.clone(), *dtype, &queue)?);
            }
        }
        parts.retain(|planned| !planned.part.is_empty());
        self.run_parts(&mut parts, &queue, &self.output_places(&new), capture)?;
        Ok(new)
    }

    fn output_places<'a>(&'a self, new: &'a NewArrays) -> SmallVec<[DevicePlace<'a>; 1]> {
        let mut new = new.iter().map(|array| ArrayRef::from(array).view.place);
        let place_of = |output: &Output<'a>| match output {
            Output::New { .. } => new.next()?.on_device(),
            Output::Given(view) => view.place.on_device(),
        };
        let places = self.outputs.iter().map(place_of);
        places.map(|place| place.expect("an output is on the operation's device")).collect()
    }

    fn choose_routes(&self, parts: &mut [Planned<'_>], capture: Capture) -> Result<()> {
        for Planned { part, states, plan, route } in &mut *parts {
            let prefers_staged = plan.route == Some(Route::Staged) && self.access() == Access::Read;
            let demand = Demand { capture, prefers_staged, ..self.demand(part) };
            *route = settle_route(states, &demand, || self.obstacle(part, states))?;
            // A kernel would have no byte to read, but ids must still be checked and empty bags zeroed.
            let reads_nothing = part.rows.row_bytes == 0 || part.ids.is_empty();
            if reads_nothing && self.access() == Access::Read && matches!(capture, Capture::No) {
                *route = Route::Staged;
            }
        }
        Ok(())
    }

    fn run_parts(
        &self,
        parts: &mut [Planned<'_>],
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
        capture: Capture,
    ) -> Result<()> {
        loop {
            // All the parts of a write take one route, so that a bad id in any stops them all.
            if parts.iter().any(|planned| planned.route == Route::Cpu) {
                return self.write_on_cpu();
            }
            let direct = parts.iter().filter(|planned| planned.route == Route::Direct);
            let direct: SmallVec<[_; 1]> = direct.collect();
            if direct.is_empty() || self.plan_and_launch(&direct, queue, outputs)? {
                break;
            }
            // Another table's pin made ours read-only between the choice and the launch.
            drop(direct);
            self.choose_routes(parts, capture)?;
        }
        let mut staged = parts.iter().filter(|planned| planned.route == Route::Staged).peekable();
        if staged.peek().is_some() {
            let arguments = self.arguments_on_host()?;
            for Planned { part, states, .. } in staged {
                let out = part.rows.on_device(outputs)?.expect("only results are staged");
                self.stage(part, &arguments, &states[0], queue, out)?;
            }
        }
        Ok(())
    }

    /// What about this operation a graph cannot hold, whatever the route.
    fn capture_obstacle(&self) -> Option<&'static str> {
        match self.outputs {
            [] => Some("a write"),
            [Output::New { .. }, ..] => Some("a gather that allocates its result"),
            _ if self.options.check => Some("a gather that waits to check its ids"),
            _ if self.arrays_read().any(|array| array.device() != self.device) => {
                Some("a gather whose ids are not on the device")
            }
            _ => None,
        }
    }

    /// Why the device cannot do a part, although it has mapped the tables and has the operation.
    fn obstacle(&self, part: &Part<'_>, states: &[Arc<DeviceState>]) -> Option<&'static str> {
        if part.is_empty() {
            return None;
        }
        let accelerator = states[0].context().accelerator();
        let needs_joining = match part.work {
            Work::Step(..) if self.parts.len() > 1 => true,
            ref work => work.bags().is_some_and(|bags| !bags.is_all()),
        };
        if needs_joining && accelerator.joiner().is_none() {
            return Some("its back end takes one table at a time");
        }
        let ids = (self.ids.view.dtype, self.options.bounds);
        let types = self.inputs.map(|input| input.view.dtype);
        states.iter().find_map(|state| {
            let mapped = state.mapped()?;
            let is_refused = self.access() == Access::Write && !mapped.mapping().is_writable();
            let read_only =
                is_refused.then_some("the table is pinned read-only, or is a file on disk");
            let back_ends = || accelerator.obstacle(&part.work, mapped.host(), ids, types);
            part.work.obstacle(mapped.host(), part.ids.len()).or_else(back_ends).or(read_only)
        })
    }
}

/// Raises a bad id that an earlier kernel left on `queue`. One id can be bad for several tables, so
/// this clears the records of them all, and returns the first.
pub(super) fn raise_bad_ids<'a, 'b: 'a>(
    parts: impl IntoIterator<Item = &'a Planned<'b>>,
    queue: &Queue<'_>,
) -> Result<()> {
    let mut first = Ok(());
    for planned in parts {
        first = first.and(planned.states[0].raise_earlier(queue));
    }
    first
}
