//! Gathering: checking a call's arguments and sending it down its route.
#![allow(unsafe_code)]

use std::cmp::Reverse;

use super::arguments::{OnHost, check_aligned, ids_on, result_shape, stride_of};
use super::batch::Batch;
use super::direct::Request;
use super::link::Link;
use super::{GatherOptions, Route, UnifiedTensor, route, staged};
use crate::backend::cpu::{self, HostRows, Source};
use crate::backend::interface::DeviceRows;
use crate::backend::runtime::{DeviceMemory, Queue};
use crate::backend::{Array, ArrayMut, ArrayRef, Device, DevicePlace, Operation, Place, View};
use crate::error::invalid;
use crate::memory::access::{self, overlap};
use crate::tensor::{Conversion, HostIds};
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
        self.gather_new(&ids.into(), options, &Batch::default())
    }

    /// Like [`gather_with`](Self::gather_with), into the caller's memory, on whichever device that is.
    ///
    /// `out` has the result's type, and its shape or as many elements in one axis. With 1-D
    /// ids it may have gaps between its rows. A bad id on the host leaves it unchanged.
    pub fn gather_into<'a, 'b>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        out: impl Into<ArrayMut<'b>>,
        options: &GatherOptions,
    ) -> Result<()> {
        self.gather_given(&ids.into(), &out.into().view, options)
    }

    /// Gathers the same ids from several tables. Those of one length upload and order them once.
    pub(crate) fn gather_each(
        tables: &[&Self],
        ids: &ArrayRef<'_>,
        options: &GatherOptions,
    ) -> Result<Vec<Array>> {
        // The largest goes first, as the likeliest to want an order that the others can then use.
        let mut turns: Vec<_> = tables.iter().enumerate().collect();
        turns.sort_by_key(|(_, table)| (table.len(), Reverse(table.stored.layout().extent())));
        let mut results = Vec::with_capacity(tables.len());
        for same_length in turns.chunk_by(|(_, a), (_, b)| a.len() == b.len()) {
            let batch = Batch::default();
            for &(index, table) in same_length {
                results.push((index, table.gather_new(ids, options, &batch)?));
            }
        }
        results.sort_by_key(|&(index, _)| index);
        Ok(results.into_iter().map(|(_, rows)| rows).collect())
    }

    #[inline]
    pub(super) fn conversion(&self, options: &GatherOptions) -> Result<Option<Conversion>> {
        Conversion::new(&self.layout, self.encoding, options.dtype.unwrap_or(self.dtype()))
    }

    /// Of a result's row.
    #[inline]
    fn row_bytes(&self, conversion: Option<Conversion>) -> usize {
        conversion
            .map_or(self.layout.row_bytes(), |Conversion { to, elements, .. }| elements * to.size())
    }

    fn gather_new(
        &self,
        ids: &ArrayRef<'_>,
        options: &GatherOptions,
        batch: &Batch,
    ) -> Result<Array> {
        let (shape, dtype) =
            (result_shape(&self.layout, &ids.view)?, options.dtype.unwrap_or(self.dtype()));
        let conversion = self.conversion(options)?;
        let device = options.device.unwrap_or(ids.view.device());
        if device.is_cpu() {
            let ids = self.ids_for_cpu_route(ids, options)?;
            let (ids, rows) =
                (ids.as_ids(&self.layout, options.bounds), Array::on_host(shape, dtype)?);
            // SAFETY: the array is new, and has a row for each id.
            unsafe {
                self.gather_on_cpu(&ids, conversion, rows.as_ptr(), self.row_bytes(conversion))
            }?;
            return Ok(rows);
        }
        let link = self.link(device)?;
        let queue = link.queue(options.stream.as_ref())?;
        queue.refuse_capture("a gather that allocates its result")?;
        link.raise_earlier(&queue)?;
        let mut rows = Array::on_device(shape, dtype, &queue)?;
        let place = ArrayMut::from(&mut rows).view.place.on_device().expect("made on the device");
        let out = self.device_output(place, ids, conversion, self.row_bytes(conversion))?;
        DeviceCall { link: &link, queue, ids, out, conversion, options }.run(self, batch)?;
        Ok(rows)
    }

    fn gather_given(
        &self,
        ids: &ArrayRef<'_>,
        out: &View<'_>,
        options: &GatherOptions,
    ) -> Result<()> {
        let conversion = self.conversion(options)?;
        let stride =
            stride_of(&self.layout, options.dtype.unwrap_or(self.dtype()), &ids.view, out, "out")?;
        self.check_placement(&ids.view, out, options.device)?;
        let place = match out.place {
            Place::Device(place) => place,
            Place::Host(start) => {
                let ids = self.ids_for_cpu_route(ids, options)?;
                let ids = ids.as_ids(&self.layout, options.bounds);
                ids.check()?;
                // SAFETY: `out` was borrowed mutably, has a row for each id, and is not the table.
                return unsafe { self.gather_on_cpu(&ids, conversion, start, stride) };
            }
        };
        conversion.map_or(Ok(()), |_| check_aligned(out, "output"))?;
        let link = self.link(place.device)?;
        let queue = link.queue(options.stream.as_ref())?;
        let out = self.device_output(place, ids, conversion, stride)?;
        let call = DeviceCall { link: &link, queue, ids, out, conversion, options };
        if queue.is_capturing() {
            return call.capture();
        }
        link.raise_earlier(&queue)?;
        call.run(self, &Batch::default())
    }

    fn check_placement(
        &self,
        ids: &View<'_>,
        out: &View<'_>,
        wanted: Option<Device>,
    ) -> Result<()> {
        let (device, addresses) = (out.device(), out.addresses());
        let table = self.stored.in_memory().map_or(0..0, |table| table.addresses());
        match wanted {
            Some(wanted) if wanted != device => {
                Err(invalid!("out is on {device}, but the rows are wanted on {wanted}"))
            }
            _ if device.is_cpu() && overlap(&addresses, &table) => {
                Err(invalid!("out overlaps the table"))
            }
            _ if out.overlaps(ids) => Err(invalid!("out overlaps the ids")),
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
    /// `out` must have a result row for each id, `row_stride` apart, that nothing else touches.
    #[inline]
    unsafe fn gather_on_cpu(
        &self,
        ids: &HostIds<'_>,
        conversion: Option<Conversion>,
        out: *mut u8,
        row_stride: usize,
    ) -> Result<()> {
        let row_bytes = self.row_bytes(conversion);
        self.stored.for_each_part(ids, |table, ids, first| {
            let source = Source { table: table.into(), conversion, first_byte: 0 };
            let out =
                HostRows { start: out.wrapping_add(first * row_stride), row_bytes, row_stride };
            let _reading = access::read(&table.span());
            // SAFETY: the guard keeps the table from changing, and the caller vouches for `out`.
            unsafe { cpu::gather(source, ids, 0..ids.len(), out) }
        })
    }

    fn device_output<'a>(
        &self,
        place: DevicePlace<'a>,
        ids: &ArrayRef<'_>,
        conversion: Option<Conversion>,
        row_stride: usize,
    ) -> Result<DeviceOutput<'a>> {
        let rows = DeviceRows {
            start: place.address,
            rows: ids.view.len(),
            row_bytes: self.row_bytes(conversion),
            row_stride,
        };
        Ok(DeviceOutput { rows, memory: place.memory()? })
    }
}

/// A gather to a device, with its arguments checked.
struct DeviceCall<'a> {
    link: &'a Link,
    queue: Queue<'a>,
    ids: &'a ArrayRef<'a>,
    out: DeviceOutput<'a>,
    conversion: Option<Conversion>,
    options: &'a GatherOptions,
}

impl DeviceCall<'_> {
    fn operation(&self) -> Operation {
        self.conversion.map_or(Operation::Gather, |_| Operation::Convert)
    }

    fn run(&self, table: &UnifiedTensor, batch: &Batch) -> Result<()> {
        let Self { link, queue, ids, out, conversion, options } = self;
        let plan = options.plan_within_budget(*link.plan.lock())?;
        let route = options.route.or((plan.staged == Some(true)).then_some(Route::Staged));
        // Rows of no bytes are staged, which checks their ids and copies nothing.
        let direct = link.direct_for(self.operation(), route)?.filter(|_| out.rows.row_bytes > 0);
        if out.rows.rows == 0 {
            return Ok(());
        }
        let request = |ids| Request { ids, out, conversion: *conversion, plan };
        if let Some(direct) = direct
            && let Some(ids) = ids_on(link.device(), ids, options.bounds)?
        {
            let gathered = direct.gather(queue, &request(ids), batch)?;
            return match options.check {
                true => gathered.wait().and_then(|()| direct.raise_on(queue)),
                false => Ok(()),
            };
        }
        let ids = OnHost::new(ids, options.stream.as_ref())?;
        let ids = ids.as_ids(&table.layout, options.bounds);
        if let Some(direct) = direct {
            return direct.gather(queue, &request(batch.upload(queue, &ids)?), batch).map(drop);
        }
        table.stored.for_each_part(&ids, |table, ids, first| {
            let start = out.rows.start.plus(first * out.rows.row_stride);
            let rows = DeviceRows { start, rows: ids.len(), ..out.rows };
            staged::gather(table, *conversion, queue, ids, &DeviceOutput { rows, ..*out })
        })?;
        link.staged.add(&queue.fence()?);
        link.count_staged(out.rows.rows, out.rows.row_bytes);
        Ok(())
    }

    fn capture(&self) -> Result<()> {
        let Self { link, queue, ids, out, conversion, options } = self;
        let (refuse, plan) = (
            |operation| Err(Error::Capturing { operation }),
            options.plan_within_budget(*link.plan.lock())?,
        );
        let by_the_cpu = options.route.is_some_and(|route| route != Route::Direct)
            || !link.supports(self.operation());
        match (link.direct(), ids_on(link.device(), ids, options.bounds)?) {
            _ if options.check => refuse("a gather that waits to check its ids"),
            _ if by_the_cpu => refuse("a gather by the CPU"),
            (None, _) => refuse("a gather from a table that is not mapped for the device"),
            (_, None) => refuse("a gather whose ids are not on the device"),
            _ if out.rows.rows == 0 => Ok(()),
            (Some(direct), Some(ids)) => {
                direct.capture(queue, &Request { ids, out, conversion: *conversion, plan })
            }
        }
    }
}
