//! The direct route: kernels read and write the table in place.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::batch::Batch;
use super::cache::{self, Cache, Written};
use super::gather::DeviceOutput;
use super::hot_rows::{Allotment, Index};
use super::stats::{Counters, Stats};
use super::traffic::Traffic;
use crate::Result;
use crate::backend::interface::{
    DeviceGather, DeviceIds, DeviceRows, DeviceWrite, FaultRecord, MOST_GROUPED_IDS, Mapping,
    StreamKey, Update,
};
use crate::backend::runtime::{Context, DeviceMemory, Faults, Fence, Queue};
use crate::backend::{Operation, Pinning, Plan};
use crate::error::invalid;
use crate::memory::access;
use crate::tensor::{Bounds, Conversion, DType, HostTensor};

/// A table that one device uses in place.
///
/// Locks are taken in this order: a guard of `access`, the faults, a cache, the counters.
pub(super) struct Direct {
    table: HostTensor,
    traffic: Arc<Traffic>,
    /// `None` only while dropping.
    resources: Option<Resources>,
}

/// What kernels use, and so what must outlive them.
struct Resources {
    mapping: Arc<dyn Mapping>,
    faults: Mutex<Faults>,
    counters: Mutex<Counters>,
    context: Arc<Context>,
}

/// Ids that a kernel can read.
#[derive(Clone, Copy)]
pub(super) struct Ids<'a> {
    pub raw: DeviceIds,
    /// `None` for another runtime's memory.
    pub memory: Option<&'a DeviceMemory>,
}

impl<'a> Ids<'a> {
    /// Ids that the host has applied the rule to: rows, and `NO_ROW`, which is outside any table.
    pub(super) fn resolved(memory: &'a DeviceMemory, count: usize) -> Self {
        let raw =
            DeviceIds { address: memory.address(), count, dtype: DType::U64, bounds: Bounds::Zero };
        Self { raw, memory: Some(memory) }
    }
}

/// A gather of at least one row.
pub(super) struct Request<'a> {
    pub ids: Ids<'a>,
    pub out: &'a DeviceOutput<'a>,
    pub conversion: Option<Conversion>,
    pub plan: Plan,
}

impl Request<'_> {
    fn describe(&self, fault: NonNull<FaultRecord>) -> DeviceGather {
        DeviceGather {
            ids: self.ids.raw.address,
            id_dtype: self.ids.raw.dtype,
            bounds: self.ids.raw.bounds,
            out: self.out.rows,
            fault,
            plan: self.plan,
            conversion: self.conversion,
            cache: None,
            grouping: None,
            counters: None,
        }
    }
}

impl Direct {
    pub(super) fn map(table: &HostTensor, context: &Arc<Context>) -> Result<Self> {
        let resources = Some(Resources {
            faults: Mutex::new(Faults::new(context.accelerator(), table.layout().rows())?),
            mapping: context.accelerator().map(table)?.into(),
            counters: Mutex::default(),
            context: Arc::clone(context),
        });
        let traffic = Arc::new(Traffic::new(table, context.device()));
        access::watch(table.span(), &traffic);
        Ok(Self { table: table.clone(), traffic, resources })
    }

    fn resources(&self) -> &Resources {
        self.resources.as_ref().expect("taken only on drop")
    }

    pub(super) fn pinning(&self) -> Pinning {
        self.resources().mapping.pinning()
    }

    pub(super) fn gather(
        &self,
        queue: &Queue<'_>,
        request: &Request<'_>,
        batch: &Batch,
    ) -> Result<Fence> {
        let Resources { mapping, faults, counters, .. } = self.resources();
        let Request { ids, out, plan, .. } = request;
        let grouping =
            batch.grouping(self.orders(ids.raw.count, *plan), || self.group(queue, ids, *plan))?;

        let span = self.table.span();
        let guard = access::queue_read(&span);
        for writer in Traffic::of(guard.writing_devices(&span)) {
            queue.run_after(&writer.writes, writer.device)?;
        }
        let (mut faults, mut cache) = (faults.lock(), self.traffic.cache.lock());
        let mut gather = request.describe(faults.record_for(queue.key(), &self.traffic.all)?);
        gather.cache =
            cache.as_mut().map(|cache| cache.ready_for(queue, &self.traffic)).transpose()?;
        gather.grouping = grouping.map(DeviceMemory::address);
        gather.counters = counters.lock().for_gather(
            queue,
            ids.raw.count,
            cache.is_some() || grouping.is_some(),
        )?;
        // SAFETY: the guard is held, and `submit` keeps the library's own ids and output from reuse.
        // For others the caller of `from_raw_parts` vouches. `traffic` keeps all the rest.
        let launch = || unsafe { mapping.gather(&gather, queue.raw()) };
        let fence = queue.submit(&[ids.memory, out.memory, grouping], launch)?;
        self.traffic.all.add(&fence);
        Ok(fence)
    }

    /// Whether a gather of this many ids merges and orders them, or `None` if it cannot.
    pub(super) fn orders(&self, ids: usize, plan: Plan) -> Option<bool> {
        let Resources { mapping, context, .. } = self.resources();
        let able = context.accelerator().supports(Operation::Order) && ids <= MOST_GROUPED_IDS;
        (able && plan.order != Some(false))
            .then(|| plan.order.unwrap_or_else(|| mapping.gains_from_order(ids)))
    }

    fn group(&self, queue: &Queue<'_>, ids: &Ids<'_>, plan: Plan) -> Result<DeviceMemory> {
        let mapping = &self.resources().mapping;
        let memory = DeviceMemory::take(queue, mapping.grouping_bytes(ids.raw.count))?;
        // SAFETY: the memory is as large as the mapping asked, and the ids are as for a gather.
        let group = || unsafe { mapping.group(&ids.raw, memory.address(), plan, queue.raw()) };
        queue.submit(&[ids.memory, Some(&memory)], group)?;
        Ok(memory)
    }

    /// Records a gather in the graph that `queue` is capturing. It is never ordered, which would
    /// need memory for as long as the graph lives.
    pub(super) fn capture(&self, queue: &Queue<'_>, request: &Request<'_>) -> Result<()> {
        let Resources { mapping, faults, counters, .. } = self.resources();
        let _reading = access::read(&self.table.span());
        let mut gather =
            request.describe(faults.lock().record_for(queue.key(), &self.traffic.all)?);
        let mut cache = self.traffic.cache.lock();
        gather.cache = cache.as_mut().map(|cache| cache.ready_now(&self.traffic)).transpose()?;
        gather.counters = counters.lock().for_graph()?;
        mapping.freeze();
        self.traffic.set_captured(true);
        // SAFETY: the guard is held, and the table, the cache and the records now stay until
        // `end_replays`. Only a stream from `Stream::from_raw` or its handle can capture, and
        // whoever made it do so vouches for the ids and the output.
        unsafe { mapping.gather(&gather, queue.raw()) }
    }

    /// Queues a write of at least one row, or returns `None` if the table is pinned read-only.
    pub(super) fn write(
        &self,
        queue: &Queue<'_>,
        ids: &Ids<'_>,
        values: (DeviceRows, Option<&DeviceMemory>),
        update: Update,
        plan: Plan,
    ) -> Result<Option<Fence>> {
        let Resources { mapping, faults, .. } = self.resources();
        let scratch =
            DeviceMemory::take(queue, mapping.write_scratch_bytes(ids.raw.count, update))?;
        let span = self.table.span();
        let guard = access::queue_write(&span);
        if !mapping.is_writable() {
            return Ok(None);
        }
        let users = Traffic::of(guard.devices(&span));
        users.iter().try_for_each(|user| queue.run_after(&user.all, user.device))?;

        let mut faults = faults.lock();
        let fault = faults.record_for(queue.key(), &self.traffic.all)?;
        let write = DeviceWrite {
            ids: ids.raw,
            values: values.0,
            update,
            scratch: scratch.address(),
            fault,
            plan,
        };
        // SAFETY: as for a gather; the guard is a writer's, and the mapping takes writes.
        let launch = || unsafe { mapping.write(&write, queue.raw()) };
        let outcome = queue.submit(&[ids.memory, values.1, Some(&scratch)], launch);
        if let Ok(fence) = &outcome {
            self.traffic.all.add(fence);
            self.traffic.writes.add(fence);
        }
        drop(faults);
        // Even after an error, since the kernel may have run all the same.
        cache::after_write(
            &users,
            &self.table,
            Written::ByDevice { queue, ids, work: &self.traffic.writes },
        );
        // The caches' kernels read the ids too, so the write is not over until they have run.
        let fence = outcome.and_then(|_| queue.fence())?;
        self.traffic.all.add(&fence);
        Ok(Some(fence))
    }

    pub(super) fn replace_cache(&self, choice: Option<(Allotment, Index)>) -> Result<()> {
        let Resources { mapping, counters, context, .. } = self.resources();
        let _reading = access::read(&self.table.span());
        let mut cache = self.traffic.cache.lock();
        if self.traffic.is_captured() {
            return Err(invalid!(
                "a graph has captured this table, so its cache cannot change; cache first"
            ));
        }
        // The old one goes first, so that the device never holds more than the larger budget.
        self.traffic.all.wait()?;
        *cache = None;
        if let Some((allotment, index)) = choice {
            counters.lock().prepare(context)?;
            *cache = Some(Cache::new(context, mapping, &self.traffic, allotment, &index)?);
        }
        Ok(())
    }

    pub(super) fn cache_allotment(&self) -> Option<Allotment> {
        self.traffic.cache.lock().as_ref().map(|cache| cache.allotment)
    }

    /// Adds what this device has done to `stats`, waiting for it first. `reset` then starts again.
    pub(super) fn count(&self, stats: &mut Stats, reset: bool) -> Result<()> {
        let Resources { faults, counters, context, .. } = self.resources();
        let _no_new_gathers = faults.lock();
        self.wait()?;
        counters.lock().add_to(stats, context, self.table.layout().row_bytes(), reset)
    }

    /// Waits for every kernel that uses the table.
    pub(super) fn wait(&self) -> Result<()> {
        match self.traffic.is_captured() {
            true => self.resources().context.accelerator().synchronize(),
            false => self.traffic.all.wait(),
        }
    }

    /// Waits, on the caller's word that no graph will read the table again.
    pub(super) fn end_replays(&self) -> Result<()> {
        self.wait().map(|()| self.traffic.set_captured(false))
    }

    pub(super) fn raise_on(&self, queue: &Queue<'_>) -> Result<()> {
        // A graph may be replayed on any stream.
        let concerns = |stream: StreamKey| stream == queue.key() || stream.is_capture();
        self.resources().faults.lock().raise(concerns, &self.traffic.all)
    }

    pub(super) fn raise_any(&self) -> Result<()> {
        self.resources().faults.lock().raise(|_| true, &self.traffic.all)
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        let mut resources = self.resources.take().expect("dropped once");
        let captured = self.traffic.is_captured();
        // Once the cache is out of their reach, other tables' writes queue no more work for this one.
        let cache = self.traffic.cache.lock().take_if(|_| !captured);
        self.traffic.all.settle();
        resources.faults.get_mut().log_unseen(&self.traffic.all);
        drop(cache);
        if captured {
            log::warn!(
                "a table that a graph captured was dropped without close(), so it stays pinned"
            );
            std::mem::forget((resources, Arc::clone(&self.traffic)));
        }
    }
}
