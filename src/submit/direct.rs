//! The direct route: a kernel reads and writes the tables in place.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{DeviceOutput, Input, SharedIds, TableOperation};
use crate::Result;
use crate::backend::interface::{DeviceAddress, DeviceOperands};
use crate::backend::runtime::{DeviceMemory, Fence, KernelIds, Queue};
use crate::backend::work::Work;
use crate::backend::{OnHost, Plan};
use crate::memory::access::{self, Access, Guard};
use crate::table::device_cache::{self, Written};
use crate::table::device_state::DeviceState;
use crate::table::mapped::MappedTable;
use crate::table::pending::PendingWork;

type Tables<'a> = SmallVec<[(&'a MappedTable, Access); 3]>;

/// An input that a kernel can read.
enum KernelInput<'a> {
    /// With our own memory that it is part of, if it is.
    InPlace(DeviceAddress, Option<&'a DeviceMemory>),
    Uploaded(DeviceMemory),
}

impl KernelInput<'_> {
    fn place(&self) -> (DeviceAddress, Option<&DeviceMemory>) {
        match self {
            Self::InPlace(address, memory) => (*address, *memory),
            Self::Uploaded(memory) => (memory.address(), Some(memory)),
        }
    }
}

impl TableOperation<'_> {
    /// Queues the operation, or records it in the graph that `queue` is capturing. Returns `false`,
    /// with nothing changed, if a table to write turns out to be pinned read-only.
    pub(super) fn launch(
        &self,
        states: &[Arc<DeviceState>],
        queue: &Queue<'_>,
        out: Option<DeviceOutput<'_>>,
        plan: Plan,
        shared: &SharedIds,
    ) -> Result<bool> {
        let mapped = states.iter().map(|state| state.mapped().expect("the route is direct"));
        let tables: Tables<'_> =
            mapped.zip(self.tables).map(|(table, &(_, access))| (table, access)).collect();
        let (first, accelerator) = (tables[0].0, queue.context().accelerator());
        let layout = first.host().layout();

        // Memory comes before the guard, since getting it may wait.
        let ids = shared.on_device(queue, self.ids, layout, self.options)?;
        let inputs =
            self.inputs.try_map(|input| Ok((self.input_on_device(queue, input)?, input)))?;
        // A graph is never ordered, which would need memory for as long as the graph lives.
        let grouping = match self.work {
            Work::Gather(_) if !queue.is_capturing() => {
                shared.grouping(queue, &ids, layout, plan)?
            }
            _ => None,
        };
        let scratch = match accelerator.scratch_bytes(&self.work, layout, ids.raw.count) {
            0 => None,
            bytes => {
                queue.refuse_capture("an operation that needs scratch memory")?;
                Some(DeviceMemory::take(queue, bytes)?)
            }
        };

        let guard = order_after_conflicts(queue, &tables)?;
        let written = || {
            tables.iter().filter(|(_, access)| *access == Access::Write).map(|&(table, _)| table)
        };
        if !written().all(|table| table.mapping().is_writable()) {
            return Ok(false);
        }
        let addresses = tables.iter().map(|(table, _)| table.on_device());
        let addresses = addresses.collect::<Result<SmallVec<[_; 3]>>>()?;
        let reserved = match self.access() {
            Access::Read => first.reserve_for_read(queue, ids.raw.count, grouping.is_some()),
            Access::Write => first.reserve_for_write(queue),
        }?;
        let operands = DeviceOperands {
            tables: &addresses,
            ids: ids.raw,
            inputs: inputs.map(|(on_device, input)| input.at(on_device.place().0)),
            out: out.map(|out| out.rows),
            scratch: scratch.as_ref().map(DeviceMemory::address),
            fault: reserved.fault,
            cache: reserved.cache,
            grouping: grouping.map(DeviceMemory::address),
            counters: reserved.counters,
            plan,
        };
        // SAFETY:
        // - The guard is held, the stream waits for conflicting work, and written tables are writable.
        // - The sizes are checked as `TableOperation` says, and the scratch is as large as was asked.
        // - The memory outlives the work. `fenced` keeps our own arrays from reuse, and a table waits
        //   for its pending work before it goes. Other arrays, and those in a graph, are covered by
        //   the conditions of `from_raw_parts` and `Stream::from_raw`.
        let launch = || unsafe { accelerator.launch(&self.work, &operands, queue.raw()) };

        if queue.is_capturing() {
            // The table, its cache and its records now stay where they are until `close`.
            first.mapping().freeze();
            first.pending().set_captured(true);
            return launch().map(|()| true);
        }
        let mut memories: SmallVec<[_; 8]> =
            inputs.iter().map(|(input, _)| input.place().1).collect();
        memories.extend([ids.memory, out.and_then(|out| out.memory), grouping, scratch.as_ref()]);
        let mut launched = queue.fenced(&memories, launch);
        if let Ok(fence) = &launched {
            tables.iter().for_each(|(table, access)| table.pending().add(fence, *access));
        }
        drop(reserved);
        if self.access() == Access::Write {
            self.count_write();
            launched = update_caches(queue, written(), &ids, launched);
        }
        drop(guard);

        let launched = launched?;
        // Ids from the host have been checked already.
        if self.options.check && self.arrays_read().any(|array| array.device() == self.device) {
            launched.wait()?;
            first.raise_on(queue)?;
        }
        Ok(true)
    }

    fn input_on_device<'a>(&self, queue: &Queue<'_>, input: &Input<'a>) -> Result<KernelInput<'a>> {
        let view = &input.array.view;
        if let Some(place) = view.place.on_device().filter(|place| place.device == self.device) {
            return Ok(KernelInput::InPlace(place.address, place.memory()?));
        }
        let on_host = OnHost::new(input.array, self.options.stream.as_ref())?;
        // SAFETY: `on_host` borrows or owns the whole extent, which nothing changes during the call.
        let bytes = unsafe { std::slice::from_raw_parts(on_host.start(), view.extent) };
        queue.upload_new(bytes).map(KernelInput::Uploaded)
    }
}

/// Takes one guard on all the tables, and makes `queue` wait for the device work that conflicts.
fn order_after_conflicts(queue: &Queue<'_>, tables: &Tables<'_>) -> Result<Guard> {
    let spans: SmallVec<[_; 3]> =
        tables.iter().map(|(table, access)| (table.host().span(), *access)).collect();
    // A graph can wait for nothing outside itself, so the host waits in its place.
    if queue.is_capturing() {
        return access::for_host(&spans);
    }
    let guard = access::for_device(&spans)?;
    if access::a_device_has_written() {
        for (span, access) in &spans {
            for other in PendingWork::on(span) {
                queue.run_after(other.conflicting_with(*access), other.device())?;
            }
        }
    }
    Ok(guard)
}

/// Keeps the caches true after a launch that wrote, and returns a fence that covers both. It does
/// so even if the launch failed, since its kernels may have run all the same.
fn update_caches<'a>(
    queue: &Queue<'_>,
    written: impl Iterator<Item = &'a MappedTable> + Clone,
    ids: &KernelIds<'_>,
    launched: Result<Fence>,
) -> Result<Fence> {
    let mut any_cached = false;
    for table in written.clone() {
        let work = table.pending().conflicting_with(Access::Read);
        any_cached |=
            device_cache::after_write(table.host(), Written::ByDevice { queue, ids, work });
    }
    if !any_cached {
        return launched;
    }
    // The caches' kernels read the ids too, so the operation is not over until they have run.
    let fence = launched.and_then(|_| queue.fence())?;
    written.for_each(|table| table.pending().add(&fence, Access::Read));
    Ok(fence)
}
