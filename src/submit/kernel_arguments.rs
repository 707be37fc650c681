//! An operation's ids and inputs where a kernel can read them, and the ids' groupings.

use smallvec::SmallVec;

use super::on_device::Planned;
use super::{Part, Submission};
use crate::Result;
use crate::backend::bags::Offsets;
use crate::backend::interface::{DeviceAddress, DeviceIds, MOST_GROUPED_IDS};
use crate::backend::runtime::{DeviceMemory, KernelIds, Queue};
use crate::backend::work::{Inputs, Work};
use crate::backend::{ArrayRef, DevicePlace, OnHost};

/// An array that a kernel can read.
pub(super) enum KernelArray<'a> {
    /// With our own memory that it is part of, if it is.
    InPlace(DeviceAddress, Option<&'a DeviceMemory>),
    Uploaded(DeviceMemory),
}

impl KernelArray<'_> {
    pub(super) fn address(&self) -> DeviceAddress {
        match self {
            Self::InPlace(address, _) => *address,
            Self::Uploaded(memory) => memory.address(),
        }
    }

    pub(super) fn memory(&self) -> Option<&DeviceMemory> {
        match self {
            Self::InPlace(_, memory) => *memory,
            Self::Uploaded(memory) => Some(memory),
        }
    }
}

pub(super) struct KernelArguments<'a> {
    pub ids: KernelArray<'a>,
    pub inputs: Inputs<KernelArray<'a>>,
}

impl KernelArguments<'_> {
    /// The memories of these and of the outputs, for [`Queue::fenced`].
    pub(super) fn memories_with<'a>(
        &'a self,
        outputs: &[DevicePlace<'a>],
    ) -> Result<SmallVec<[Option<&'a DeviceMemory>; 8]>> {
        let own = self.inputs.iter().chain([&self.ids]).map(|array| Ok(array.memory()));
        own.chain(outputs.iter().map(|output| output.memory())).collect()
    }
}

/// Groupings of the first so many ids, for tables of so many rows.
#[derive(Default)]
pub(super) struct Groupings(SmallVec<[((usize, usize), DeviceMemory); 1]>);

impl Groupings {
    fn fitting(&self, part: &Part<'_>) -> Option<&DeviceMemory> {
        let sizes = (part.ids.len(), part.table.len());
        self.0.iter().find(|(known, _)| *known == sizes).map(|(_, memory)| memory)
    }

    /// A table reuses the grouping that another asked for, unless its plan forbids ordering.
    pub(super) fn of(&self, Planned { part, plan, .. }: &Planned<'_>) -> Option<&DeviceMemory> {
        self.fitting(part).filter(|_| plan.order != Some(false))
    }

    pub(super) fn memories(&self) -> impl Iterator<Item = Option<&DeviceMemory>> {
        self.0.iter().map(|(_, memory)| Some(memory))
    }
}

impl Submission<'_> {
    /// Uploads those that are not on the device; of the ids, only the first `needed_ids`. Ids and
    /// offsets that pass the host are checked there, since a kernel could only report a bad one later.
    pub(super) fn arguments_on_device(
        &self,
        parts: &[&Planned<'_>],
        needed_ids: usize,
        queue: &Queue<'_>,
    ) -> Result<KernelArguments<'_>> {
        let from_host = |array| -> Result<_> {
            let is_elsewhere = |array: &&ArrayRef<'_>| array.view.device() != self.device;
            let array = Some(array).filter(is_elsewhere);
            array.map(|array| OnHost::new(array, self.options.stream.as_ref())).transpose()
        };
        let (ids, inputs) = (from_host(self.ids)?, self.inputs.try_map(|&input| from_host(input))?);
        let offsets = inputs.offsets.as_ref().and_then(Option::as_ref);
        for Planned { part, .. } in parts {
            self.check_on_host(part, ids.as_ref(), offsets).map_err(|error| part.name_in(error))?;
        }
        if ids.is_none() {
            self.ids.view.check_aligned("ids")?;
        }
        Ok(KernelArguments {
            ids: on_device(queue, self.ids, &ids, needed_ids * self.ids.view.dtype.size())?,
            inputs: self
                .inputs
                .zip(&inputs)
                .try_map(|&(array, copy)| on_device(queue, array, copy, array.view.extent))?,
        })
    }

    fn check_on_host(
        &self,
        part: &Part<'_>,
        ids: Option<&OnHost<'_>>,
        offsets: Option<&OnHost<'_>>,
    ) -> Result<()> {
        let positions = match (part.work.bags(), offsets) {
            (Some(bags), Some(offsets)) => {
                Offsets::read(offsets.as_offsets(part.ids.len()), bags)?.1
            }
            // Only the device knows which ids are this table's.
            (Some(bags), None) if self.inputs.offsets.is_some() && !bags.is_all() => return Ok(()),
            _ => 0..part.ids.len(),
        };
        ids.map_or(Ok(()), |ids| {
            let ids = ids.as_ids_at(part.ids.clone(), part.table.len(), self.options.bounds);
            ids.slice(positions).check()
        })
    }

    pub(super) fn ids_of<'a>(&self, part: &Part<'_>, ids: &'a KernelArray<'_>) -> KernelIds<'a> {
        let (dtype, bounds) = (self.ids.view.dtype, self.options.bounds);
        let address = ids.address().plus(part.ids.start * dtype.size());
        let raw = DeviceIds { address, count: part.ids.len(), dtype, bounds };
        KernelIds { raw, memory: ids.memory() }
    }

    /// Parts with ids of their own are not ordered, as each would need launches of its own.
    pub(super) fn can_order(&self) -> bool {
        let count = self.ids.view.len();
        let takes_all =
            |part: &Part<'_>| matches!(part.work, Work::Gather(_)) && part.ids.len() == count;
        count <= MOST_GROUPED_IDS && self.parts.iter().all(takes_all)
    }

    /// Queues the groupings that gathers should read through.
    ///
    /// A gather gives the same rows without one, so it goes on unordered when the device is full.
    pub(super) fn group_ids(
        &self,
        parts: &[&Planned<'_>],
        ids: &KernelArray<'_>,
        queue: &Queue<'_>,
    ) -> Result<Groupings> {
        let mut groupings = Groupings::default();
        // Under capture, a grouping's memory would have to live as long as the graph.
        let is_allowed = self.can_order() && !queue.is_capturing();
        let Some(grouper) = queue.context().accelerator().grouper().filter(|_| is_allowed) else {
            return Ok(groupings);
        };
        for &&Planned { part, plan, .. } in parts {
            let (table, count) = (part.table.stored.layout(), part.ids.len());
            if plan.order == Some(true)
                && groupings.fitting(part).is_none()
                && let Some(memory) =
                    DeviceMemory::take_if_spare(queue, grouper.grouping_bytes(count))?
            {
                let ids = self.ids_of(part, ids);
                // SAFETY: the memory is as large as the grouper asked, and the count is within its
                // limit. `fenced` keeps it, and ids of our own, from reuse until the work has run.
                let group = || unsafe {
                    grouper.group(&ids.raw, table.rows(), memory.address(), plan, queue.raw())
                };
                queue.fenced(&[ids.memory, Some(&memory)], group)?;
                groupings.0.push(((count, table.rows()), memory));
            }
        }
        Ok(groupings)
    }
}

/// `copy` is there unless the array is on the queue's device.
fn on_device<'a>(
    queue: &Queue<'_>,
    array: &ArrayRef<'a>,
    copy: &Option<OnHost<'_>>,
    needed_bytes: usize,
) -> Result<KernelArray<'a>> {
    let Some(copy) = copy else {
        let place = array.view.place.on_device().expect("it has no copy");
        return Ok(KernelArray::InPlace(place.address, place.memory()?));
    };
    // SAFETY: `copy` borrows or owns the whole extent for the whole call. The bytes are only copied,
    // and the kernel checks ids and offsets again.
    let bytes = unsafe { std::slice::from_raw_parts(copy.start(), array.view.extent) };
    queue.upload_new(&bytes[..needed_bytes]).map(KernelArray::Uploaded)
}
