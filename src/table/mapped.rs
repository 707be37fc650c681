//! A table that one device uses in place, and all that its kernels need.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::device_cache::{Cache, LockedCache};
use super::hot_rows::{Allotment, Index};
use super::pending::PendingWork;
use super::stats::{Counters, Stats};
use crate::Result;
use crate::backend::interface::{
    DeviceAddress, DeviceCache, DeviceTable, FaultSlot, Mapping, Refusal, StreamKey,
};
use crate::backend::runtime::{Context, Faults, LateErrors, Queue};
use crate::error::invalid;
use crate::memory::access::{self, Access};
use crate::os::messages::{self, warning};
use crate::tensor::HostTensor;

/// Locks are taken in this order: a guard of `access`, the faults, a cache, the counters.
pub(crate) struct MappedTable {
    table: HostTensor,
    pending: Arc<PendingWork>,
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

/// What a launch uses of a table. Nothing in it is read or replaced while this lives, so it is kept
/// until the launch's fence is among the table's pending work.
pub(crate) struct Reserved<'a> {
    table: &'a MappedTable,
    pub cache: Option<DeviceCache>,
    faults: MutexGuard<'a, Faults>,
    _cache_lock: Option<LockedCache<'a>>,
}

impl Reserved<'_> {
    pub(crate) fn table(&self) -> &MappedTable {
        self.table
    }

    pub(crate) fn fault_record(
        &mut self,
        queue: &Queue<'_>,
        feature: Option<&Arc<str>>,
    ) -> Result<FaultSlot> {
        self.faults.record_for(queue.key(), feature, self.table.pending.all())
    }

    /// Counts a read of `ids` ids. If only its kernel will know the figures, returns where that counts.
    pub(crate) fn count_read(
        &self,
        queue: &Queue<'_>,
        ids: usize,
        only_it_knows: bool,
    ) -> Result<Option<DeviceAddress>> {
        let mut counters = self.table.resources().counters.lock();
        counters.for_read(queue, ids, only_it_knows || self.cache.is_some())
    }
}

impl MappedTable {
    pub(crate) fn new(table: &HostTensor, context: &Arc<Context>) -> Result<Self, Refusal> {
        let resources = Some(Resources {
            faults: Mutex::new(Faults::new(context.accelerator(), table.layout().rows())?),
            mapping: context.accelerator().map(table)?.into(),
            counters: Mutex::default(),
            context: Arc::clone(context),
        });
        let pending = PendingWork::register(table, context.device());
        Ok(Self { table: table.clone(), pending, resources })
    }

    fn resources(&self) -> &Resources {
        self.resources.as_ref().expect("taken only on drop")
    }

    pub(crate) fn host(&self) -> &HostTensor {
        &self.table
    }

    pub(crate) fn mapping(&self) -> &dyn Mapping {
        &*self.resources().mapping
    }

    pub(crate) fn pending(&self) -> &PendingWork {
        &self.pending
    }

    /// The table as a kernel sees it, which is valid only while the caller holds its guard.
    pub(crate) fn on_device(&self) -> Result<DeviceTable<'_>> {
        Ok(DeviceTable { address: self.mapping().address()?, host: &self.table })
    }

    /// Also readies the cache, for a launch that `uses_cache`. The caller holds a guard, and `queue`
    /// already waits for the table's writes.
    pub(crate) fn reserve(&self, queue: &Queue<'_>, uses_cache: bool) -> Result<Reserved<'_>> {
        let faults = self.resources().faults.lock();
        let mut cache_lock = uses_cache.then(|| self.pending.cache().lock());
        let cache = cache_lock.as_mut().and_then(|locked| locked.as_mut());
        let cache = cache.map(|cache| cache.ready_for(queue, &self.pending)).transpose()?;
        Ok(Reserved { table: self, cache, faults, _cache_lock: cache_lock })
    }

    pub(crate) fn replace_cache(&self, choice: Option<(Allotment, Index)>) -> Result<()> {
        let Resources { mapping, counters, context, .. } = self.resources();
        let _messages = messages::defer();
        let _reading = access::for_host(&[(self.table.span(), Access::Read)])?;
        let mut cache = self.pending.cache().lock();
        if self.pending.is_captured() {
            return Err(invalid!(
                "a graph has captured this table, so its cache cannot change; cache first"
            ));
        }
        // Free the old cache first, so that the device never holds more than the larger budget.
        self.pending.all().wait()?;
        *cache = None;
        if let Some((allotment, index)) = choice {
            counters.lock().prepare(context)?;
            *cache =
                Some(Cache::new(context, &self.table, mapping, &self.pending, allotment, index)?);
        }
        Ok(())
    }

    pub(crate) fn cache_allotment(&self) -> Option<Allotment> {
        self.pending.cache().lock().as_ref().map(Cache::allotment)
    }

    pub(crate) fn cache_index(&self) -> Option<Arc<Index>> {
        self.pending.cache().lock().as_ref().map(Cache::index)
    }

    /// Adds what this device has done to `stats`, waiting for it first. `reset` then starts again.
    pub(crate) fn count(&self, stats: &mut Stats, reset: bool) -> Result<()> {
        let Resources { faults, counters, context, .. } = self.resources();
        let _messages = messages::defer();
        let _no_new_launches = faults.lock();
        self.wait()?;
        counters.lock().add_to(stats, context, self.table.layout().row_bytes(), reset)
    }

    /// Waits for every kernel that uses the table.
    pub(crate) fn wait(&self) -> Result<()> {
        match self.pending.is_captured() {
            true => self.resources().context.accelerator().synchronize(),
            false => self.pending.all().wait(),
        }
    }

    /// Waits for queued work, and marks the table as not captured. No graph may be replayed after
    /// this.
    pub(crate) fn end_replays(&self) -> Result<()> {
        self.wait().map(|()| self.pending.set_captured(false))
    }

    pub(crate) fn late_errors(&self, queue: &Queue<'_>) -> LateErrors {
        self.resources().faults.lock().late_errors(queue.key())
    }

    pub(crate) fn raise_on(&self, queue: &Queue<'_>) -> Result<()> {
        // A graph may be replayed on any stream.
        self.raise(|stream| stream == queue.key() || stream.is_capture())
    }

    pub(crate) fn raise_any(&self) -> Result<()> {
        self.raise(|_| true)
    }

    fn raise(&self, concerns: impl Fn(StreamKey) -> bool) -> Result<()> {
        let _messages = messages::defer();
        self.resources().faults.lock().raise(concerns, self.pending.all())
    }
}

impl Drop for MappedTable {
    fn drop(&mut self) {
        let mut resources = self.resources.take().expect("dropped once");
        let captured = self.pending.is_captured();
        // Take the cache first, so that writes through other tables queue no more work for this
        // one.
        let cache = self.pending.cache().lock().take_if(|_| !captured);
        self.pending.all().settle();
        resources.faults.get_mut().log_unseen(self.pending.all());
        drop(cache);
        if captured {
            warning!(
                "a table that a graph captured was dropped without close(), so it stays pinned"
            );
            std::mem::forget((resources, Arc::clone(&self.pending)));
        }
    }
}
