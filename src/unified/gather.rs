//! Gathering: checking a call's arguments and sending it down its route.
#![allow(unsafe_code)]

use super::arguments::{OnHost, result_shape, rows_of, stride_of};
use super::direct::DeviceIds;
use super::link::Link;
use super::{GatherOptions, Route, UnifiedTensor, route, staged};
use crate::backend::cpu::{self, HostRows};
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{DeviceMemory, Queue};
use crate::backend::{Array, ArrayMut, ArrayRef, Device, DevicePlace, Place, View};
use crate::error::invalid;
use crate::memory::access::{self, overlap};
use crate::tensor::HostIds;
use crate::{Error, Result};

/// Writable device memory with a row for each id.
pub(super) struct DeviceOutput<'a> {
    pub rows: DeviceRows,
    /// `None` for another runtime's memory.
    pub memory: Option<&'a DeviceMemory>,
}

impl UnifiedTensor {
    /// The rows that `ids` name, on the device where the ids are.
    ///
    /// Ids are integers of any width in any shape, and the result's shape is theirs followed by a
    /// row's. On a device the call returns once the work is queued.
    ///
    /// # Errors
    /// A bad id on the host is an [`Error::IdOutOfRange`] from this call. One on a device gives a
    /// row of zeros, and the error is raised once, later: by [`GatherOptions::check`],
    /// [`synchronize`](Self::synchronize), [`close`](Self::close), or the first call on that stream
    /// after the kernel has run, which then does nothing else.
    pub fn gather<'a>(&self, ids: impl Into<ArrayRef<'a>>) -> Result<Array> {
        self.gather_with(ids, &GatherOptions::new())
    }

    /// Like [`gather`](Self::gather), with options.
    pub fn gather_with<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        options: &GatherOptions,
    ) -> Result<Array> {
        self.gather_new(&ids.into(), options)
    }

    /// Like [`gather_with`](Self::gather_with), into the caller's memory, on whichever device that is.
    ///
    /// `out` has the table's type, and the result's shape or as many elements in one axis. With 1-D
    /// ids it may have gaps between its rows. A bad id on the host leaves it unchanged.
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.gather_given(&ids.into(), &out.into().view, options)
    }

    fn gather_new(&self, ids: &ArrayRef<'_>, options: &GatherOptions) -> Result<Array> {
        let shape = result_shape(&self.host, &ids.view)?;
        let row_bytes = self.host.layout().row_bytes();
        let device = options.device.unwrap_or(ids.view.device());
        if device.is_cpu() {
            let ids = self.ids_for_cpu_route(ids, options)?;
            let rows = Array::on_host(shape, self.dtype())?;
            // SAFETY: the array is new, and has a row for each id.
            unsafe {
                self.gather_on_cpu(
                    &ids.as_ids(&self.host, options.bounds),
                    rows.as_ptr(),
                    row_bytes,
                )
            }?;
            return Ok(rows);
        }
        let link = self.link(device)?;
        let queue = link.queue(options.stream.as_ref())?;
        queue.refuse_capture("a gather that allocates its result")?;
        link.raise_earlier(&queue)?;
        let mut rows = Array::on_device(shape, self.dtype(), &queue)?;
        let place = ArrayMut::from(&mut rows).view.place.on_device().expect("made on the device");
        let out = self.device_output(place, ids, row_bytes)?;
        self.gather_on_device(&link, &queue, ids, &out, options)?;
        Ok(rows)
    }

    fn gather_given(
        &self,
        ids: &ArrayRef<'_>,
        out: &View<'_>,
        options: &GatherOptions,
    ) -> Result<()> {
        let stride = stride_of(&self.host, &ids.view, out, "out")?;
        self.check_placement(&ids.view, out, options.device)?;
        let place = match out.place {
            Place::Device(place) => place,
            Place::Host(start) => {
                let ids = self.ids_for_cpu_route(ids, options)?;
                let ids = ids.as_ids(&self.host, options.bounds);
                ids.check()?;
                // SAFETY: `out` was borrowed mutably, has a row for each id, and is not the table.
                return unsafe { self.gather_on_cpu(&ids, start, stride) };
            }
        };
        let link = self.link(place.device)?;
        let queue = link.queue(options.stream.as_ref())?;
        let out = self.device_output(place, ids, stride)?;
        if queue.is_capturing()? {
            return capture(&link, &queue, ids, &out, options);
        }
        link.raise_earlier(&queue)?;
        self.gather_on_device(&link, &queue, ids, &out, options)
    }

    fn check_placement(
        &self,
        ids: &View<'_>,
        out: &View<'_>,
        wanted: Option<Device>,
    ) -> Result<()> {
        let (device, addresses) = (out.device(), out.addresses());
        match wanted {
            Some(wanted) if wanted != device => {
                Err(invalid!("out is on {device}, but the rows are wanted on {wanted}"))
            }
            _ if device.is_cpu() && overlap(&addresses, &self.host.addresses()) => {
                Err(invalid!("out overlaps the table"))
            }
            _ if device == ids.device() && overlap(&addresses, &ids.addresses()) => {
                Err(invalid!("out overlaps the ids"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn ids_for_cpu_route<'a>(
        &self,
        ids: &'a ArrayRef<'a>,
        options: &GatherOptions,
    ) -> Result<OnHost<'a>> {
        route::choose(Device::CPU, options.route, || None)?;
        self.bring_to_host(ids, options.stream.as_ref())
    }

    /// # Safety
    /// `out` must have a row for each id, `stride` apart, that nothing else touches.
    #[inline]
    unsafe fn gather_on_cpu(&self, ids: &HostIds<'_>, out: *mut u8, stride: usize) -> Result<()> {
        let table = rows_of(&self.host);
        let out = HostRows { start: out, row_stride: stride, ..table };
        let _reading = access::read(&self.host.span());
        // SAFETY: the guard keeps the table from changing, and the caller vouches for `out`.
        unsafe { cpu::gather(table, ids, 0..ids.len(), out) }
    }

    fn device_output<'a>(
        &self,
        place: DevicePlace<'a>,
        ids: &ArrayRef<'_>,
        row_stride: usize,
    ) -> Result<DeviceOutput<'a>> {
        let rows = DeviceRows {
            start: place.address,
            rows: ids.view.len(),
            row_bytes: self.host.layout().row_bytes(),
            row_stride,
        };
        Ok(DeviceOutput { rows, memory: place.memory()? })
    }

    fn gather_on_device(
        &self,
        link: &Link,
        queue: &Queue<'_>,
        ids: &ArrayRef<'_>,
        out: &DeviceOutput<'_>,
        options: &GatherOptions,
    ) -> Result<()> {
        let (route, plan) = (link.route(options.route)?, options.plan_within_budget()?);
        let direct = link.direct().filter(|_| route == Route::Direct);
        if out.rows.rows == 0 {
            return Ok(());
        }
        if let Some(direct) = direct
            && let Some(ids) = ids_on(link.device(), ids, options)?
        {
            let gathered = direct.gather(queue, &ids, out, plan)?;
            return match options.check {
                true => gathered.wait().and_then(|()| direct.raise_on(queue)),
                false => Ok(()),
            };
        }
        let ids = OnHost::new(ids, options.stream.as_ref())?;
        let ids = ids.as_ids(&self.host, options.bounds);
        match direct {
            Some(direct) => direct.gather_host_ids(queue, &ids, out, plan),
            // An empty table comes this way too: its ids are checked, and its rows are zeros.
            None => staged::gather(&self.host, queue, &ids, out),
        }
    }
}

/// The ids as a kernel on `device` reads them, if that is where they are.
fn ids_on<'a>(
    device: Device,
    ids: &ArrayRef<'a>,
    options: &GatherOptions,
) -> Result<Option<DeviceIds<'a>>> {
    let Some(place) = ids.view.place.on_device().filter(|place| place.device == device) else {
        return Ok(None);
    };
    let dtype = ids.view.dtype;
    if !ids.view.addresses().start.is_multiple_of(dtype.size()) {
        return Err(invalid!("{dtype} ids on a device must be aligned to {} bytes", dtype.size()));
    }
    Ok(Some(DeviceIds {
        address: place.address,
        memory: place.memory()?,
        dtype,
        bounds: options.bounds,
    }))
}

fn capture(
    link: &Link,
    queue: &Queue<'_>,
    ids: &ArrayRef<'_>,
    out: &DeviceOutput<'_>,
    options: &GatherOptions,
) -> Result<()> {
    let refuse = |operation| Err(Error::Capturing { operation });
    match (link.direct(), ids_on(link.device(), ids, options)?) {
        _ if options.check => refuse("a gather that waits to check its ids"),
        _ if options.route.is_some_and(|route| route != Route::Direct) => {
            refuse("a gather by the CPU")
        }
        (None, _) => refuse("a gather from a table that is not mapped for the device"),
        (_, None) => refuse("a gather whose ids are not on the device"),
        _ if out.rows.rows == 0 => Ok(()),
        (Some(direct), Some(ids)) => {
            direct.capture(queue, &ids, out, options.plan_within_budget()?)
        }
    }
}
