//! One table, served to the host and to any number of devices.

mod cache;
pub(crate) mod device_cache;
pub(crate) mod device_state;
mod encoded;
pub(crate) mod hot_rows;
mod id_maps;
mod info;
pub(crate) mod mapped;
pub(crate) mod pending;
pub(crate) mod route;
pub(crate) mod stats;
mod stored;
mod writes;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use id_maps::IdMaps;
pub use info::{MappingInfo, TableInfo};
pub use route::Route;
pub use stats::Stats;
pub(crate) use stored::{Giver, Joining};
pub use writes::WriteWatch;

use self::device_state::DeviceState;
use self::stored::{OnClose, Stored};
use crate::Result;
use crate::backend::{ArrayRef, Device, OnHost, Operation, Place, Stream};
use crate::error::invalid;
use crate::memory::access::{self, Access};
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::tensor::{DType, Encoding, HostTensor, Layout};

/// Until one was, a call on the CPU need not lock a table's list of devices.
static A_DEVICE_WAS_USED: AtomicBool = AtomicBool::new(false);

/// A table in host memory whose rows can be gathered from the host and from any device.
///
/// ```
/// use hostgather::{Array, Device, HostTensor, UnifiedTensor};
///
/// let device = Device::auto();
/// let table = HostTensor::from_vec((0..8).map(|x| x as f32).collect(), &[4, 2])?;
/// let features = UnifiedTensor::new(table, device)?;
///
/// // Ids on a GPU are gathered by a kernel that reads the host's memory in place.
/// let ids = Array::copy_of(&[3i64, 0], device)?;
/// let rows = features.gather(&ids)?;
/// assert_eq!((rows.device(), rows.shape()), (device, &[2, 2][..]));
/// assert_eq!(rows.to_vec::<f32>()?, [6.0, 7.0, 0.0, 1.0]);
///
/// // Ids on the host are gathered by the CPU.
/// assert_eq!(features.gather(&[-1])?.as_slice::<f32>()?, [6.0, 7.0]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// Any number of threads may gather and write at once, through any number of tensors that wrap the
/// same bytes: a gather sees each write whole or not at all. Dropping a tensor waits for its queued
/// work. A forked child can use an inherited tensor on the CPU, and never calls a driver for it.
pub struct UnifiedTensor {
    pub(crate) stored: Stored,
    /// Of the rows as they are read, which is that of `stored` unless they are quantised.
    pub(crate) layout: Layout,
    pub(crate) encoding: Option<Encoding>,
    device: Device,
    id_maps: IdMaps,
    /// One for each device that has been asked for something.
    devices: Arc<PerProcess<Mutex<Vec<Arc<DeviceState>>>>>,
    write_count: Arc<AtomicU64>,
    /// Set by the store that gave this handle out.
    on_close: Option<OnClose>,
}

impl UnifiedTensor {
    /// Wraps `host`, without a copy, and maps it for `device`. Other devices get it when they first
    /// need it, so with [`Device::CPU`] no driver is touched until then.
    ///
    /// A device that is present but cannot read the table in place is no error. It is served by
    /// [`Route::Staged`], with one warning in the log and the reason in [`info`](Self::info).
    ///
    /// See the example on [`UnifiedTensor`].
    ///
    /// # Errors
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable) if `device` is not present, or cannot
    /// be used from this process.
    pub fn new(host: HostTensor, device: Device) -> Result<Self> {
        Self { device, ..host.into() }.mapped()
    }

    /// Like [`new`](Self::new), but gives `None`, and no warning, in place of the staged route.
    pub(crate) fn if_direct(host: HostTensor, device: Device) -> Result<Option<Self>> {
        let tensor = Self { device, ..host.into() };
        let direct = device.is_cpu()
            || tensor.state_on(device)?.mapped_for(Operation::Gather, Some(Route::Direct)).is_ok();
        Ok(direct.then_some(tensor))
    }

    fn unmapped(
        stored: Stored,
        layout: Layout,
        encoding: Option<Encoding>,
        device: Device,
    ) -> Self {
        let (id_maps, devices) = (IdMaps::default(), Arc::new(PerProcess::new()));
        Self {
            stored,
            layout,
            encoding,
            device,
            id_maps,
            devices,
            write_count: Arc::default(),
            on_close: None,
        }
    }

    fn mapped(self) -> Result<Self> {
        if !self.device.is_cpu() {
            self.state_on(self.device)?.mapped_for(Operation::Gather, None)?;
            // Raises damage that pinning found.
            self.count_rows_read(0)?;
        }
        Ok(self)
    }

    /// Another tensor over the same bytes and the same pin, mapped for `device`. It has its own
    /// caches, plans and statistics.
    ///
    /// ```
    /// use hostgather::{DType, Device, HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::zeros(&[2], DType::I32)?);
    /// let other = table.to(Device::CPU)?;
    /// other.write(&[1], &[7])?;
    /// other.synchronize()?;
    /// other.close()?;
    /// assert_eq!(table.host()?.to_vec::<i32>()?, [0, 7]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable), as for [`new`](Self::new).
    pub fn to(&self, device: Device) -> Result<Self> {
        Self { device, devices: Arc::new(PerProcess::new()), ..self.share() }.mapped()
    }

    /// Another handle on this very tensor, with its caches, plans and pending errors.
    pub(crate) fn share(&self) -> Self {
        Self {
            stored: self.stored.clone(),
            layout: self.layout.clone(),
            id_maps: self.id_maps.clone(),
            devices: Arc::clone(&self.devices),
            write_count: Arc::clone(&self.write_count),
            on_close: self.on_close.clone(),
            ..*self
        }
    }

    /// The table itself, for views and copies. One in several files may be
    /// [loaded](crate::Residency::Auto) for this.
    ///
    /// See the example on [`to`](Self::to).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the rows are not in memory as they are
    /// read: the table is quantised, on disk, or in several files at
    /// [`Residency::Map`](crate::Residency::Map). [`OutOfMemory`](crate::Error::OutOfMemory) if it
    /// must be loaded and does not fit.
    pub fn host(&self) -> Result<&HostTensor> {
        match self.encoding {
            None => self.stored.whole(),
            Some(encoding) => {
                Err(invalid!("a table stored as {encoding} has no views; gather its rows"))
            }
        }
    }

    /// The shape and type of the rows as they are read.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether the table takes writes.
    pub fn is_writable(&self) -> bool {
        self.stored.is_writable() && self.encoding.is_none()
    }

    /// The device that the tensor was made for. Rows go where their ids are, whatever this is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of rows, followed by the shape of one.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.layout.rows()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Waits for the work that this tensor has queued on any device, and raises a bad id that one of
    /// them met, here or in a table that takes its steps together with this one. If several streams
    /// have met one, each call raises one of them.
    ///
    /// See the example on [`to`](Self::to).
    ///
    /// # Errors
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) for such an id, or
    /// [`BadOffset`](crate::Error::BadOffset) for a bad offset in a pooled call.
    pub fn synchronize(&self) -> Result<()> {
        self.states().iter().try_for_each(|state| state.wait())?;
        self.raise_unseen()
    }

    /// Waits for the writes that devices have queued, so that a view shows them.
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize), for the kernels that have run by then.
    #[doc(hidden)]
    pub fn wait_until_readable(&self) -> Result<()> {
        if let Some(table) = self.stored.in_memory() {
            drop(access::for_host(&[(table.span(), Access::Read)])?);
        }
        self.raise_unseen()
    }

    /// Raises a bad id that a kernel has already met, on any device and stream.
    pub(crate) fn raise_unseen(&self) -> Result<()> {
        self.states().iter().try_for_each(|state| state.raise_unseen())
    }

    /// Whether a graph has captured a gather, and so may read the table at any time.
    #[doc(hidden)]
    pub fn is_captured(&self) -> bool {
        let states = self.states();
        states
            .iter()
            .filter_map(|state| state.mapped())
            .any(|mapped| mapped.pending().is_captured())
    }

    /// How many writes and optimiser steps this tensor, and those made from it by [`to`](Self::to),
    /// have run or queued in this process.
    #[doc(hidden)]
    pub fn write_count(&self) -> u64 {
        self.write_count.load(Ordering::Relaxed)
    }

    pub(crate) fn count_write(&self) {
        self.write_count.fetch_add(1, Ordering::Relaxed);
    }

    /// Synchronises, and then waits until the writes to a writable file are on disk.
    ///
    /// See the example on [`create_npy`](crate::create_npy).
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize), and of [`HostTensor::flush`], such as
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for a loaded copy of a file.
    pub fn flush(&self) -> Result<()> {
        self.synchronize()?;
        self.stored.in_memory().map_or(Ok(()), HostTensor::flush)
    }

    /// Waits for queued work, gives up the pins, and raises a bad id that nobody has seen.
    ///
    /// Dropping does the same but can only log such an id, and keeps a table that a graph has
    /// captured for the life of the process, since the graph may still be replayed.
    ///
    /// See the example on [`to`](Self::to).
    ///
    /// # Errors
    /// Those of [`synchronize`](Self::synchronize). The tensor is gone all the same.
    pub fn close(self) -> Result<()> {
        self.on_close.iter().try_for_each(|giver| giver.closing(&self))?;
        // Another handle on a store's table may still have a graph to replay.
        if Arc::strong_count(&self.devices) == 1 {
            let states = self.states();
            states
                .iter()
                .filter_map(|state| state.mapped())
                .try_for_each(|mapped| mapped.end_replays())?;
        }
        self.synchronize()
    }

    /// Makes `array` readable by the CPU. If it is on a device, this is a call on `stream`, and so
    /// first raises what an earlier gather left there.
    #[inline]
    pub(crate) fn bring_to_host<'a>(
        &self,
        array: &'a ArrayRef<'a>,
        stream: Option<&Stream>,
    ) -> Result<OnHost<'a>> {
        if let Place::Device(place) = array.view.place {
            let state = self.state_on(place.device)?;
            let queue = state.queue(stream)?;
            queue.refuse_capture("copying to the host")?;
            state.raise_earlier(&queue)?;
        }
        OnHost::new(array, stream)
    }

    /// Whether any device has used the table.
    #[inline]
    pub(crate) fn is_on_a_device(&self) -> bool {
        A_DEVICE_WAS_USED.load(Ordering::Acquire) && !lock(self.devices.get()).is_empty()
    }

    pub(crate) fn states(&self) -> Vec<Arc<DeviceState>> {
        lock(self.devices.get()).clone()
    }

    pub(crate) fn state_on(&self, device: Device) -> Result<Arc<DeviceState>> {
        let mut states = lock(self.devices.get());
        if let Some(state) = states.iter().find(|state| state.device() == device) {
            return Ok(Arc::clone(state));
        }
        A_DEVICE_WAS_USED.store(true, Ordering::Release);
        let state = Arc::new(DeviceState::open(self.stored.clone(), device)?);
        states.push(Arc::clone(&state));
        Ok(state)
    }
}

impl From<HostTensor> for UnifiedTensor {
    /// A tensor that is mapped for no device until one needs it.
    fn from(host: HostTensor) -> Self {
        let layout = host.layout().clone();
        Self::unmapped(Stored::Memory(host), layout, None, Device::CPU)
    }
}

impl fmt::Debug for UnifiedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UnifiedTensor({} {:?}, {})", self.dtype(), self.shape(), self.device)
    }
}
