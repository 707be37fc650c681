//! The crate's `UnifiedTensor`, which Python can close while others still refer to it.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use hostgather::binding::{self, WriteWatch};
use hostgather::{Backing, DiskInfo, GatherOptions, HostTensor, UnifiedTensor};
use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::call::{self, detached, dispose, exception, parse};
use crate::lent::{Loans, lock};

/// A smaller read is over before another thread could make use of the GIL.
const BYTES_WORTH_DETACHING: usize = 32 << 10;

#[pyclass(frozen, module = "hostgather._native")]
pub struct Table {
    /// `None` once closed.
    tensor: Mutex<Option<Arc<UnifiedTensor>>>,
    /// Whether Python may write. A read-only array is still pinned as writable if its memory is.
    pub writable: bool,
    /// Whether the memory is an array's that the program has too.
    #[pyo3(get)]
    is_borrowed: bool,
    /// Whether a row may have to come from a disk.
    is_file: bool,
    /// What one row costs, as the bytes that could be copied in that time.
    row_cost: usize,
    pub loans: Loans,
    keepers: Mutex<Vec<Weak<dyn Keeper>>>,
    writes: OnceLock<WriteWatch>,
}

/// Something that keeps a handle on a table between calls, and with it the pins and the caches.
pub trait Keeper: Send + Sync {
    /// Drops the handle, since the table is being closed.
    fn let_go(&self, py: Python<'_>);
}

/// Keeps a table alive during one call. If another thread closes it meanwhile, dropping this frees
/// it.
pub struct InUse(Option<Arc<UnifiedTensor>>);

impl Deref for InUse {
    type Target = UnifiedTensor;

    #[inline]
    fn deref(&self) -> &UnifiedTensor {
        self.0.as_ref().expect("taken only by drop")
    }
}

impl Drop for InUse {
    #[inline]
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            dispose(last);
        }
    }
}

impl Table {
    pub fn new(tensor: UnifiedTensor, writable: bool) -> Self {
        // Release the GIL: `info` may wait for another thread that is mapping the table for a
        // device.
        let backing = Python::attach(|py| py.detach(|| tensor.info().backing));
        // Even the narrowest row takes a read, a page or a cache line.
        let least_cost = match backing {
            Backing::Disk => 64 << 10,
            Backing::Mapped => 4 << 10,
            _ => 64,
        };
        Self {
            writable: writable && tensor.is_writable(),
            is_borrowed: backing == Backing::Borrowed,
            is_file: matches!(backing, Backing::Disk | Backing::Mapped),
            row_cost: tensor.layout().row_bytes().max(least_cost),
            tensor: Mutex::new(Some(Arc::new(tensor))),
            loans: Loans::default(),
            keepers: Mutex::default(),
            writes: OnceLock::new(),
        }
    }

    /// The table for this call, unless it is closed.
    #[inline]
    pub fn if_open(&self, py: Python<'_>) -> Option<InUse> {
        lock(py, &self.tensor).clone().map(|tensor| InUse(Some(tensor)))
    }

    /// The table for this call.
    pub fn tensor(&self, py: Python<'_>) -> PyResult<InUse> {
        self.shared(py).map(|tensor| InUse(Some(tensor)))
    }

    /// The table, for something that keeps it after the call and [disposes](dispose) of it.
    pub fn shared(&self, py: Python<'_>) -> PyResult<Arc<UnifiedTensor>> {
        lock(py, &self.tensor).clone().ok_or_else(|| PyValueError::new_err("the table is closed"))
    }

    /// Has `keeper` let go when the table is closed.
    pub fn add_keeper(&self, py: Python<'_>, keeper: Weak<dyn Keeper>) {
        let mut keepers = lock(py, &self.keepers);
        keepers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&keeper));
        keepers.push(keeper);
    }

    /// What reading or writing that many rows costs, for [`call::sized`].
    #[inline]
    pub fn cost(&self, rows: usize) -> usize {
        rows.saturating_mul(self.row_cost)
    }

    /// Whether a read of that many rows is too short to let go of the GIL, unless it must wait.
    #[inline]
    pub fn is_brief(&self, rows: usize) -> bool {
        self.cost(rows) < BYTES_WORTH_DETACHING && !self.is_file
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let tensor = self.tensor.get_mut().ok().and_then(Option::take);
        dispose((tensor, std::mem::take(&mut self.loans)));
    }
}

/// What [`UnifiedTensor::host`] costs, which loads a table that is in several files.
fn loading_cost(tensor: &UnifiedTensor) -> usize {
    if tensor.has_views() { 0 } else { tensor.layout().nbytes() }
}

fn whole<'a>(py: Python<'_>, tensor: &'a UnifiedTensor) -> PyResult<&'a HostTensor> {
    call::sized(py, loading_cost(tensor), || tensor.host())
}

fn describe_disk(py: Python<'_>, disk: DiskInfo) -> PyResult<Bound<'_, PyDict>> {
    let entries = PyDict::new(py);
    entries.set_item("cache_bytes", disk.cache_bytes)?;
    entries.set_item("direct_io", disk.direct_io)?;
    entries.set_item("io_uring", disk.io_uring)?;
    entries.set_item("fallback_reason", disk.fallback_reason)?;
    entries.set_item("hits", disk.hits)?;
    entries.set_item("misses", disk.misses)?;
    entries.set_item("reads", disk.reads)?;
    entries.set_item("bytes_read", disk.bytes_read)?;
    Ok(entries)
}

#[pymethods]
impl Table {
    fn is_captured(&self, py: Python<'_>) -> PyResult<bool> {
        let tensor = self.tensor(py)?;
        Ok(py.detach(|| tensor.is_captured()))
    }

    /// The shape, the type and its size, and the encoding of a quantised table.
    fn layout(&self, py: Python<'_>) -> PyResult<(Vec<usize>, &str, usize, Option<String>)> {
        let tensor = self.tensor(py)?;
        let encoding = py.detach(|| tensor.info().encoding).map(|encoding| encoding.to_string());
        Ok((tensor.shape().into(), tensor.dtype().name(), tensor.dtype().size(), encoding))
    }

    fn has_views(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.tensor(py)?.has_views())
    }

    /// The table's own memory, once the writes that devices have queued are in it.
    fn memory(&self, py: Python<'_>) -> PyResult<Array> {
        let tensor = self.tensor(py)?;
        let host = whole(py, &tensor)?.clone();
        call::sized(py, 0, || tensor.wait_until_readable())?;
        Ok(Array::of_table(host, self.writable))
    }

    /// Another table over the same bytes, mapped for `device`.
    fn to(&self, py: Python<'_>, device: &str) -> PyResult<Self> {
        let (tensor, device) = (self.tensor(py)?, parse(device)?);
        Ok(Self::new(detached(py, || tensor.to(device))?, self.writable))
    }

    /// A table of some of the columns, mapped when a device first needs it.
    fn columns(&self, py: Python<'_>, start: usize, stop: usize) -> PyResult<Self> {
        let part = whole(py, &*self.tensor(py)?)?.slice_columns(start..stop);
        Ok(Self::new(part.map_err(exception)?.into(), self.writable))
    }

    /// The descriptor, offset and row stride with which another process can map the table.
    fn descriptor(&self, py: Python<'_>) -> PyResult<Option<(i32, u64, usize)>> {
        let tensor = self.tensor(py)?;
        let host = call::sized(py, loading_cost(&tensor), || Ok(tensor.host().ok()))?;
        let shared = host.and_then(HostTensor::shared_fd);
        Ok(shared.map(|(fd, offset)| (fd.as_raw_fd(), offset, tensor.layout().row_stride())))
    }

    /// The descriptor and offset with which another process can open a table that is on disk.
    fn disk_descriptor(&self, py: Python<'_>) -> PyResult<Option<(i32, u64)>> {
        Ok(self.tensor(py)?.disk_fd().map(|(fd, offset)| (fd.as_raw_fd(), offset)))
    }

    fn prefetch(&self, py: Python<'_>, ids: &Array, bounds: &str) -> PyResult<()> {
        let (tensor, options) = (self.tensor(py)?, GatherOptions::new().bounds(parse(bounds)?));
        // SAFETY: the call has read the ids when it returns.
        let ids = unsafe { ids.as_input()? };
        detached(py, || tensor.prefetch_with(ids, &options))
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let tensor = self.tensor(py)?;
        let info = py.detach(|| tensor.info());
        let describe = |mapping: &hostgather::MappingInfo| {
            let entry = PyDict::new(py);
            entry.set_item("device", mapping.device.to_string())?;
            entry.set_item("route", mapping.route.to_string())?;
            entry.set_item("pinning", mapping.pinning.map(|pinning| pinning.to_string()))?;
            entry.set_item("fallback_reason", &mapping.fallback_reason)?;
            let declined: Vec<_> = mapping.declined.iter().map(ToString::to_string).collect();
            entry.set_item("declined", declined)?;
            entry.set_item("cached_rows", mapping.cached_rows)?;
            entry.set_item("cache_bytes", mapping.cache_bytes)?;
            Ok(entry)
        };
        let mappings = info.mappings.iter().map(describe).collect::<PyResult<Vec<_>>>()?;
        let entries = PyDict::new(py);
        entries.set_item("backing", info.backing.to_string())?;
        entries.set_item("writable", self.writable)?;
        entries.set_item("huge_page_bytes", info.huge_page_bytes)?;
        entries.set_item("encoding", info.encoding.map(|encoding| encoding.to_string()))?;
        entries.set_item("disk", info.disk.map(|disk| describe_disk(py, disk)).transpose()?)?;
        entries.set_item("mappings", mappings)?;
        Ok(entries)
    }

    fn check_writable(&self) -> PyResult<()> {
        if self.writable { Ok(()) } else { Err(exception(hostgather::Error::ReadOnly)) }
    }

    /// Copies `values[i]` to `block`, a view of the table, moved by `shifts[i]` bytes. It is one write.
    fn assign(
        &self,
        py: Python<'_>,
        block: &Array,
        shifts: PyReadonlyArray1<'_, i64>,
        values: &Array,
    ) -> PyResult<()> {
        let (tensor, shifts) = (self.tensor(py)?, shifts.as_slice()?);
        self.check_writable()?;
        let bytes = values.count().saturating_mul(values.dtype.size());
        // SAFETY: an `Array` keeps its elements readable while it is borrowed. `_assigning.py`, the
        // only caller, slices the block from the table and takes the shifts from checked ids.
        call::sized(py, bytes, || unsafe { binding::assign(&tensor, block, shifts, values) })
    }

    /// A number that rises with each of the library's writes to the bytes, from the first call on.
    fn write_version(&self, py: Python<'_>) -> PyResult<u64> {
        if let Some(writes) = self.writes.get() {
            return Ok(writes.version());
        }
        let writes = WriteWatch::new(&*self.tensor(py)?);
        Ok(self.writes.get_or_init(|| writes).version())
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let tensor = self.tensor(py)?;
        detached(py, || tensor.flush())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let (tensor, loans) = (self.tensor(py)?, self.loans.take_all(py));
        detached(py, || {
            drop(loans);
            tensor.synchronize()
        })
    }

    fn is_closed(&self, py: Python<'_>) -> bool {
        lock(py, &self.tensor).is_none()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let (tensor, loans) = (lock(py, &self.tensor).take(), self.loans.take_all(py));
        let keepers = std::mem::take(&mut *lock(py, &self.keepers));
        keepers.iter().filter_map(Weak::upgrade).for_each(|keeper| keeper.let_go(py));
        detached(py, || {
            drop(loans);
            match tensor.map(Arc::try_unwrap) {
                Some(Ok(tensor)) => tensor.close(),
                // Another thread is in a call, and lets the pins go when that ends.
                Some(Err(tensor)) => tensor.synchronize(),
                None => Ok(()),
            }
        })
    }
}
