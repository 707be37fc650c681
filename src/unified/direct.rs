//! The direct route: a kernel reads the table in place.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::gather::DeviceOutput;
use crate::Result;
use crate::backend::interface::{
    Accelerator, DeviceAddress, DeviceGather, DeviceRows, FaultRecord, Mapping,
};
use crate::backend::runtime::{Context, DeviceMemory, Faults, Fence, InFlight, Piece, Queue};
use crate::backend::{Pinning, Plan};
use crate::memory::access::{self, PendingReads, Span};
use crate::tensor::{Bounds, DType, HostIds, HostTensor};

/// A table that one device reads in place.
pub(super) struct Direct {
    accelerator: &'static dyn Accelerator,
    span: Span,
    in_flight: Arc<InFlight>,
    /// Whether a graph may run kernels that `in_flight` knows nothing of.
    captured: AtomicBool,
    /// `None` only while dropping.
    resources: Option<Resources>,
}

/// What kernels use, and so what must outlive them.
struct Resources {
    mapping: Box<dyn Mapping>,
    faults: Mutex<Faults>,
}

/// Contiguous, aligned ids in the device's memory, one for each output row.
pub(super) struct DeviceIds<'a> {
    pub address: DeviceAddress,
    pub memory: Option<&'a DeviceMemory>,
    pub dtype: DType,
    pub bounds: Bounds,
}

impl Direct {
    pub(super) fn map(table: &HostTensor, context: &Context) -> Result<Self> {
        let accelerator = context.accelerator();
        let faults = Mutex::new(Faults::new(accelerator, table.layout().rows())?);
        let mapping = accelerator.map(table)?;
        let in_flight = Arc::default();
        access::watch(table.span(), &in_flight);
        Ok(Self {
            accelerator,
            span: table.span(),
            in_flight,
            captured: AtomicBool::new(false),
            resources: Some(Resources { mapping, faults }),
        })
    }

    fn resources(&self) -> &Resources {
        self.resources.as_ref().expect("taken only on drop")
    }

    pub(super) fn pinning(&self) -> Pinning {
        self.resources().mapping.pinning()
    }

    /// Queues a gather of at least one row.
    pub(super) fn gather(
        &self,
        queue: &Queue<'_>,
        ids: &DeviceIds<'_>,
        out: &DeviceOutput<'_>,
        plan: Plan,
    ) -> Result<Fence> {
        let Resources { mapping, faults } = self.resources();
        let _reading = access::read(&self.span);
        let mut faults = faults.lock();
        let fault = faults.record_for(queue.key(), false, &self.in_flight)?;
        let gather = describe(ids, out, fault, plan);
        // SAFETY: the guard is held, and `submit` keeps the library's own ids and output from reuse.
        // For others the caller of `from_raw_parts` vouches. `in_flight` keeps the table.
        let launch = || unsafe { mapping.gather(&gather, queue.raw()) };
        let fence = queue.submit(&[ids.memory, out.memory], launch)?;
        self.in_flight.add(&fence);
        Ok(fence)
    }

    /// Uploads host ids, at least one, and queues their gather.
    pub(super) fn gather_host_ids(
        &self,
        queue: &Queue<'_>,
        ids: &HostIds<'_>,
        out: &DeviceOutput<'_>,
        plan: Plan,
    ) -> Result<()> {
        const ID: usize = size_of::<u64>();
        let memory = DeviceMemory::take(queue, ids.len().saturating_mul(ID))?;
        let address = memory.address();
        let to = DeviceRows { start: address, rows: ids.len(), row_bytes: ID, row_stride: ID };
        let resolve = |Piece { rows, .. }, pinned: *mut u8| {
            // SAFETY: `pinned` is aligned, has room for the piece, and is lent to this call alone.
            let resolved = unsafe {
                std::slice::from_raw_parts_mut(pinned.cast::<MaybeUninit<u64>>(), rows.len())
            };
            ids.resolve(rows.start, resolved).map(drop)
        };
        // SAFETY: `to` is within `memory`.
        unsafe { queue.upload(to, Some(&memory), resolve) }?;
        // The rule has been applied. What is left is rows, and `NO_ROW`, which is outside the table.
        let ids =
            DeviceIds { address, memory: Some(&memory), dtype: DType::U64, bounds: Bounds::Zero };
        self.gather(queue, &ids, out, plan).map(drop)
    }

    /// Records a gather of at least one row in the graph that `queue` is capturing.
    pub(super) fn capture(
        &self,
        queue: &Queue<'_>,
        ids: &DeviceIds<'_>,
        out: &DeviceOutput<'_>,
        plan: Plan,
    ) -> Result<()> {
        let Resources { mapping, faults } = self.resources();
        let _reading = access::read(&self.span);
        let fault = faults.lock().record_for(queue.key(), true, &self.in_flight)?;
        mapping.freeze();
        self.captured.store(true, Ordering::Release);
        // SAFETY: the guard is held, and the table and the record now stay until `end_replays`.
        // Only a stream from `Stream::from_raw` or its handle can capture, and whoever made it do
        // so vouches for the ids and the output.
        unsafe { mapping.gather(&describe(ids, out, fault, plan), queue.raw()) }
    }

    /// Waits for every kernel that reads the table.
    pub(super) fn wait(&self) -> Result<()> {
        match self.captured.load(Ordering::Acquire) {
            true => self.accelerator.synchronize(),
            false => self.in_flight.wait(),
        }
    }

    /// Waits, on the caller's word that no graph will read the table again.
    pub(super) fn end_replays(&self) -> Result<()> {
        self.wait().map(|()| self.captured.store(false, Ordering::Release))
    }

    pub(super) fn raise_on(&self, queue: &Queue<'_>) -> Result<()> {
        let key = queue.key();
        self.resources().faults.lock().raise(|stream| stream == key, &self.in_flight)
    }

    pub(super) fn raise_any(&self) -> Result<()> {
        self.resources().faults.lock().raise(|_| true, &self.in_flight)
    }
}

fn describe(
    ids: &DeviceIds<'_>,
    out: &DeviceOutput<'_>,
    fault: NonNull<FaultRecord>,
    plan: Plan,
) -> DeviceGather {
    DeviceGather {
        ids: ids.address,
        id_dtype: ids.dtype,
        bounds: ids.bounds,
        out: out.rows,
        fault,
        plan,
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        let mut resources = self.resources.take().expect("dropped once");
        self.in_flight.settle();
        resources.faults.get_mut().log_unseen(&self.in_flight);
        if *self.captured.get_mut() {
            log::warn!(
                "a table that a graph captured was dropped without close(), so it stays pinned"
            );
            std::mem::forget(resources);
        }
    }
}
