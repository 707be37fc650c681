//! The direct route: kernels read and write the tables in place.

use std::ptr;

use smallvec::SmallVec;

use super::Submission;
use super::kernel_arguments::{Groupings, KernelArguments, KernelArray};
use super::on_device::{Planned, raise_bad_ids};
use crate::Result;
use crate::backend::DevicePlace;
use crate::backend::interface::{DeviceAddress, DeviceOperands, DevicePart, Joiner};
use crate::backend::runtime::{DeviceMemory, Fence, Queue};
use crate::backend::work::Work;
use crate::memory::access::{self, Access, Guard};
use crate::table::device_cache::{self, Written};
use crate::table::device_state::step_together;
use crate::table::mapped::{MappedTable, Reserved};
use crate::table::pending::PendingWork;

impl Planned<'_> {
    /// The table, and then its state.
    fn mapped(&self) -> impl Iterator<Item = &MappedTable> {
        self.states.iter().map(|state| state.mapped().expect("the route is direct"))
    }

    pub(super) fn mapped_table(&self) -> &MappedTable {
        self.mapped().next().expect("a part has a table")
    }
}

/// What a launch gets before it takes its guard.
pub(super) struct Prepared {
    joiner: Option<&'static dyn Joiner>,
    groupings: Groupings,
    scratch: Option<DeviceMemory>,
}

impl Submission<'_> {
    /// Queues the parts, or records them in the graph that `queue` is capturing. Returns `false`,
    /// with nothing changed, if a table to write turns out to be pinned read-only.
    pub(super) fn launch(
        &self,
        parts: &[&Planned<'_>],
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<bool> {
        // Memory comes before the guard, since getting it may wait.
        let arguments = self.arguments_on_device(parts, self.ids.view.len(), queue)?;
        let prepared = self.prepare_launch(parts, &arguments, queue)?;

        let tables = distinct(parts.iter().flat_map(|planned| planned.mapped()));
        let guard = order_after_conflicts(queue, &tables, self.access())?;
        let is_writable = |table: &&MappedTable| table.mapping().is_writable();
        if self.access() == Access::Write && !tables.iter().all(is_writable) {
            return Ok(false);
        }
        if self.access() == Access::Write && tables.len() > 1 {
            step_together(parts.iter().flat_map(|planned| &planned.states));
        }
        // SAFETY: the guard is held, the stream waits for conflicting work, and written tables are writable.
        let launched = unsafe { self.queue_kernels(parts, &arguments, &prepared, queue, outputs) };
        drop(guard);
        launched?.map_or(Ok(()), |fence| self.check_if_asked(parts, &fence, queue)).map(|()| true)
    }

    /// Gets the memory that the kernels need, and queues the groupings.
    pub(super) fn prepare_launch(
        &self,
        parts: &[&Planned<'_>],
        arguments: &KernelArguments<'_>,
        queue: &Queue<'_>,
    ) -> Result<Prepared> {
        // Joined parts need their descriptors uploaded, which a graph cannot hold.
        let joiner = queue.context().accelerator().joiner();
        // Only a joined step checks the offsets of the bags that no part takes.
        let leaves_bags = (parts.iter())
            .any(|planned| matches!(planned.part.work, Work::Step(.., bags) if !bags.is_all()));
        let joiner = joiner.filter(|_| (parts.len() > 1 || leaves_bags) && !queue.is_capturing());
        let groupings = self.group_ids(parts, &arguments.ids, queue)?;
        Ok(Prepared { joiner, groupings, scratch: take_scratch(parts, joiner, queue)? })
    }

    /// Returns a fence that is among the tables' pending work, unless `queue` is capturing.
    ///
    /// # Safety
    /// The caller holds a guard on the tables, the stream waits for conflicting work, and written
    /// tables are writable. The arguments and `prepared` were made for these parts.
    pub(super) unsafe fn queue_kernels(
        &self,
        parts: &[&Planned<'_>],
        arguments: &KernelArguments<'_>,
        &Prepared { joiner, ref groupings, ref scratch }: &Prepared,
        queue: &Queue<'_>,
        outputs: &[DevicePlace<'_>],
    ) -> Result<Option<Fence>> {
        let tables = || parts.iter().flat_map(|planned| planned.mapped());
        tables().try_for_each(|table| table.host().buffer().check_intact())?;
        let mut reserved = reserve(parts, queue)?;
        let mut memories = arguments.memories_with(outputs)?;
        memories.extend(groupings.memories().chain([scratch.as_ref()]));
        let mut described = SmallVec::<[DevicePart<'_>; 1]>::with_capacity(parts.len());
        for planned in parts {
            let (part, grouping) = (planned.part, groupings.of(planned));
            let operands = DeviceOperands {
                out: part.rows.on_device(outputs)?.map(|out| out.rows),
                scratch: scratch.as_ref().map(DeviceMemory::address),
                ..self.device_operands(planned, arguments, grouping, &mut reserved, queue)?
            };
            described.push(DevicePart { work: &part.work, positions: part.ids.clone(), operands });
        }
        // SAFETY:
        // - This function's own conditions.
        // - The sizes are checked as `Submission` says, and the scratch is as large as was asked.
        // - The memory outlives the work. `fenced` keeps our own arrays from reuse, and a table waits
        //   for its pending work before it goes. Other arrays, and those in a graph, are covered by
        //   the conditions of `from_raw_parts` and `Stream::from_raw`.
        let launch = || unsafe { launch_parts(&described, joiner, scratch.as_ref(), queue) };

        if queue.is_capturing() {
            // The tables, their caches and their records now stay where they are until `close`.
            for table in tables() {
                table.mapping().freeze();
                table.pending().set_captured(true);
            }
            return launch().map(|()| None);
        }
        let mut launched = queue.fenced(&memories, launch);
        if let Ok(fence) = &launched {
            tables().for_each(|table| table.pending().add(fence, self.access()));
        }
        drop(reserved);
        if self.access() == Access::Write {
            launched = self.note_write(parts, &arguments.ids, queue, launched);
        }
        launched.map(Some)
    }

    /// Waits for `launched` and raises its bad id, if the options ask for that.
    pub(super) fn check_if_asked(
        &self,
        parts: &[&Planned<'_>],
        launched: &Fence,
        queue: &Queue<'_>,
    ) -> Result<()> {
        // Ids from the host have been checked already.
        if self.options.check && self.arrays_read().any(|array| array.device() == self.device) {
            launched.wait()?;
            raise_bad_ids(parts.iter().copied(), queue)?;
        }
        Ok(())
    }

    /// All but the output and the scratch. The caller holds the guard.
    fn device_operands<'a>(
        &self,
        planned: &'a Planned<'_>,
        arguments: &KernelArguments<'_>,
        grouping: Option<&DeviceMemory>,
        reserved: &mut [Reserved<'_>],
        queue: &Queue<'_>,
    ) -> Result<DeviceOperands<'a>> {
        let (part, table) = (planned.part, ptr::from_ref(planned.mapped_table()));
        let index = reserved.partition_point(|other| ptr::from_ref(other.table()) < table);
        let reserved = &mut reserved[index];
        let takes_some_bags = part.work.bags().is_some_and(|bags| !bags.is_all());
        let counters = match self.access() {
            Access::Read => {
                reserved.count_read(queue, part.ids.len(), grouping.is_some() || takes_some_bags)?
            }
            Access::Write => None,
        };
        let starts = arguments.inputs.map(KernelArray::address);
        Ok(DeviceOperands {
            tables: planned.mapped().map(MappedTable::on_device).collect::<Result<_>>()?,
            ids: self.ids_of(part, &arguments.ids).raw,
            inputs: part.inputs_at(&self.inputs, starts, DeviceAddress::plus),
            out: None,
            scratch: None,
            fault: reserved.fault_record(queue, part.feature)?,
            cache: reserved.cache,
            grouping: grouping.map(DeviceMemory::address),
            brought: None,
            counters,
            plan: planned.plan,
        })
    }

    /// Updates the caches after a launch that wrote, and returns a fence that covers both. It does
    /// so even if the launch failed, since its kernels may have run all the same.
    fn note_write(
        &self,
        parts: &[&Planned<'_>],
        ids: &KernelArray<'_>,
        queue: &Queue<'_>,
        launched: Result<Fence>,
    ) -> Result<Fence> {
        let (mut any_filled, mut caches) = (false, Ok(()));
        for planned in parts {
            planned.part.tables().for_each(|table| table.count_write());
            let ids = &self.ids_of(planned.part, ids);
            let is_step = matches!(planned.part.work, Work::Step(..)) && launched.is_ok();
            let updated = is_step.then(|| planned.mapped_table().pending());
            for (index, table) in planned.mapped().enumerate() {
                let work = table.pending().conflicting_with(Access::Read);
                let updated = updated.filter(|_| index == 0);
                let written = Written::ByDevice { queue, ids, work, updated };
                let filled = device_cache::after_write(table.host(), written);
                any_filled |= !matches!(filled, Ok(false));
                caches = caches.and(filled.map(drop));
            }
        }
        if !any_filled {
            return launched;
        }
        // The caches' kernels read the ids too, so the operation is not over until they have run.
        let fence = launched.and_then(|_| queue.fence())?;
        let written = parts.iter().flat_map(|planned| planned.mapped());
        written.for_each(|table| table.pending().add(&fence, Access::Read));
        caches.map(|()| fence)
    }
}

/// The tables once each, in the order of their addresses.
pub(super) fn distinct<'a>(
    tables: impl Iterator<Item = &'a MappedTable>,
) -> SmallVec<[&'a MappedTable; 3]> {
    let mut tables: SmallVec<[_; 3]> = tables.collect();
    tables.sort_unstable_by_key(|&table| ptr::from_ref(table));
    tables.dedup_by_key(|table| ptr::from_ref(*table));
    tables
}

/// Reserves the parts' tables in the order of their addresses, so that two calls cannot deadlock.
fn reserve<'a>(
    parts: &[&'a Planned<'_>],
    queue: &Queue<'_>,
) -> Result<SmallVec<[Reserved<'a>; 1]>> {
    let uses_cache = !matches!(parts[0].part.work, Work::Write(_));
    let tables = distinct(parts.iter().map(|planned| planned.mapped_table()));
    tables.into_iter().map(|table| table.reserve(queue, uses_cache)).collect()
}

fn take_scratch(
    parts: &[&Planned<'_>],
    joiner: Option<&dyn Joiner>,
    queue: &Queue<'_>,
) -> Result<Option<DeviceMemory>> {
    let bytes = match joiner {
        Some(joiner) => {
            let parts = parts.iter().map(|Planned { part, .. }| (&part.work, part.ids.clone()));
            joiner.scratch_bytes(&parts.collect::<Vec<_>>())?
        }
        // Parts that are launched in turn can use the same scratch.
        None => parts.iter().fold(0, |most, Planned { part, .. }| {
            let (accelerator, table) = (queue.context().accelerator(), part.table.stored.layout());
            most.max(accelerator.scratch_bytes(&part.work, table, part.ids.len()))
        }),
    };
    if bytes == 0 {
        return Ok(None);
    }
    queue.refuse_capture("an operation that needs scratch memory")?;
    DeviceMemory::take(queue, bytes).map(Some)
}

/// # Safety
/// As for [`Accelerator::launch`](crate::backend::interface::Accelerator::launch), for each part.
/// The scratch is from [`take_scratch`].
unsafe fn launch_parts(
    parts: &[DevicePart<'_>],
    joiner: Option<&dyn Joiner>,
    scratch: Option<&DeviceMemory>,
    queue: &Queue<'_>,
) -> Result<()> {
    let accelerator = queue.context().accelerator();
    // SAFETY: this function's own conditions.
    unsafe {
        match joiner.zip(scratch) {
            Some((joiner, scratch)) => {
                joiner.launch(parts, &|bytes| queue.upload_bytes(bytes, scratch, 0), queue.raw())
            }
            None => parts
                .iter()
                .try_for_each(|part| accelerator.launch(part.work, &part.operands, queue.raw())),
        }
    }
}

/// Takes one guard on all the tables, and makes `queue` wait for the device work that conflicts.
pub(super) fn order_after_conflicts(
    queue: &Queue<'_>,
    tables: &[&MappedTable],
    access: Access,
) -> Result<Guard> {
    let spans: SmallVec<[_; 3]> =
        tables.iter().map(|table| (table.host().span(), access)).collect();
    // A graph can wait for nothing outside itself, so the host waits in its place.
    if queue.is_capturing() {
        return access::for_host(&spans);
    }
    let guard = access::for_device(&spans)?;
    if access::a_device_has_written() {
        for (span, _) in &spans {
            for other in PendingWork::on(span) {
                queue.run_after(other.conflicting_with(access), other.device())?;
            }
        }
    }
    Ok(guard)
}
