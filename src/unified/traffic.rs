//! One device's queued work on one table, as the other users of the same bytes see it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::cache::Cache;
use crate::Result;
use crate::backend::Device;
use crate::backend::runtime::InFlight;
use crate::memory::access::{DeviceUser, Span};
use crate::tensor::HostTensor;

/// Others hold it while they hold a guard, so it owns no pin: its owner takes the cache out first.
pub(super) struct Traffic {
    pub device: Device,
    pub all: InFlight,
    pub writes: InFlight,
    /// Whether a graph may run kernels that `all` knows nothing of.
    captured: AtomicBool,
    /// Locked from reading it until the fence of the work that uses it is in `all`.
    pub cache: Mutex<Option<Cache>>,
    pub span: Span,
    grid: Grid,
}

/// Where a table's rows lie.
#[derive(Clone, Copy)]
struct Grid {
    start: usize,
    rows: usize,
    row_bytes: usize,
    row_stride: usize,
}

impl From<&HostTensor> for Grid {
    fn from(table: &HostTensor) -> Self {
        let layout = table.layout();
        Self {
            start: table.as_ptr().addr(),
            rows: layout.rows(),
            row_bytes: layout.row_bytes(),
            row_stride: layout.row_stride(),
        }
    }
}

impl Traffic {
    pub(super) fn new(table: &HostTensor, device: Device) -> Self {
        Self {
            device,
            all: InFlight::default(),
            writes: InFlight::default(),
            captured: AtomicBool::new(false),
            cache: Mutex::new(None),
            span: table.span(),
            grid: table.into(),
        }
    }

    pub(super) fn of(users: Vec<Arc<dyn DeviceUser>>) -> Vec<Arc<Self>> {
        let downcast =
            |user: Arc<dyn DeviceUser>| (user as Arc<dyn Any + Send + Sync>).downcast().ok();
        users.into_iter().filter_map(downcast).collect()
    }

    pub(super) fn is_captured(&self) -> bool {
        self.captured.load(Ordering::Acquire)
    }

    pub(super) fn set_captured(&self, captured: bool) {
        self.captured.store(captured, Ordering::Release);
    }

    /// Whether a row of `other` has bytes in common with this table's row of the same number only,
    /// as when one is some columns of the other.
    pub(super) fn has_the_rows_of(&self, other: &HostTensor) -> bool {
        let (a, b) = (self.grid, Grid::from(other));
        let together = (a.start + a.row_bytes).max(b.start + b.row_bytes) - a.start.min(b.start);
        a.rows == b.rows && a.row_stride == b.row_stride && together <= a.row_stride
    }
}

impl DeviceUser for Traffic {
    fn wait_for_all(&self) -> Result<()> {
        self.all.wait()
    }

    fn wait_for_writes(&self) -> Result<()> {
        self.writes.wait()
    }
}
