//! One device's queued work on one table, as the other users of the same bytes see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::device_cache::CacheSlot;
use crate::Result;
use crate::backend::Device;
use crate::backend::runtime::{Fence, InFlight};
use crate::memory::access::{self, Access, BySpan, DeviceWork, Span};
use crate::os::fork::PerProcess;
use crate::tensor::HostTensor;

static EVERY_TABLES: PerProcess<BySpan<PendingWork>> = PerProcess::new();

/// Other threads hold this under a guard, where no pin may be dropped. The cache holds a pin, so
/// the owner must take the cache out before it drops its own reference.
pub(crate) struct PendingWork {
    device: Device,
    span: Span,
    all: InFlight,
    writes: InFlight,
    /// Whether a graph may run kernels that `all` knows nothing of.
    captured: AtomicBool,
    cache: CacheSlot,
}

impl PendingWork {
    /// From now on, every user of the table's bytes finds it.
    pub(crate) fn register(table: &HostTensor, device: Device) -> Arc<Self> {
        let pending = Arc::new(Self {
            device,
            span: table.span(),
            all: InFlight::default(),
            writes: InFlight::default(),
            captured: AtomicBool::new(false),
            cache: CacheSlot::default(),
        });
        access::watch(table.span(), Arc::downgrade(&pending) as _);
        EVERY_TABLES.get().insert(table.span(), Arc::downgrade(&pending));
        pending
    }

    /// That of every device and every table that shares a byte with `span`.
    pub(crate) fn on(span: &Span) -> SmallVec<[Arc<Self>; 2]> {
        EVERY_TABLES.get().find(span)
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    pub(crate) fn cache(&self) -> &CacheSlot {
        &self.cache
    }

    pub(crate) fn all(&self) -> &InFlight {
        &self.all
    }

    /// The work that must end before `access` begins.
    pub(crate) fn conflicting_with(&self, access: Access) -> &InFlight {
        match access {
            Access::Read => &self.writes,
            Access::Write => &self.all,
        }
    }

    pub(crate) fn add(&self, fence: &Fence, access: Access) {
        self.all.add(fence);
        if access == Access::Write {
            self.writes.add(fence);
        }
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.captured.load(Ordering::Acquire)
    }

    pub(crate) fn set_captured(&self, captured: bool) {
        self.captured.store(captured, Ordering::Release);
    }
}

impl DeviceWork for PendingWork {
    fn wait_before(&self, access: Access) -> Result<()> {
        self.conflicting_with(access).wait()
    }

    fn has_finished_writing(&self) -> bool {
        self.writes.is_known_passed(|_| true)
    }
}
