//! A table that one device reads in place, through as many buffers as its size needs.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cl3::ext::{CL_MEM_HOST_NO_ACCESS, CL_MEM_READ_ONLY, CL_MEM_READ_WRITE, cl_mem_flags};
use parking_lot::Mutex;

use super::api::Buffer;
use super::kernels::{self, Argument, Gather};
use super::processor::Shared;
use super::queues::CommandQueue;
use crate::backend::interface::{DeviceOperands, Mapping, Pinning, RawStream, Refusal};
use crate::memory::page_size;
use crate::tensor::{Bounds, DType, HostTensor};
use crate::{Error, Result};

/// A device's mapped tables. OpenCL has no addresses, so a table is found by a number of ours.
#[derive(Default)]
pub(super) struct Tables(Mutex<HashMap<u64, Arc<[Segment]>>>);

pub(super) struct MappedTable {
    segments: Arc<[Segment]>,
    /// Declared after the segments, so that it is dropped after them.
    _table: HostTensor,
    device: Arc<Shared>,
}

struct Segment {
    buffer: Buffer,
    /// The bytes of the table that it holds, and where in the buffer they start.
    bytes: Range<usize>,
    offset: usize,
}

impl MappedTable {
    pub(super) fn new(device: &Arc<Shared>, table: &HostTensor) -> Result<Self, Refusal> {
        let flags = device.facts.in_place.map_err(Refusal::permanent)?;
        let writable = table.is_writable();
        let trial = || match stays_in_place(device, flags, writable) {
            Ok(true) => Ok(()),
            Ok(false) => Err("its OpenCL runtime would work on a copy of the table".into()),
            Err(error) => Err(error.to_string()),
        };
        device.trials[usize::from(writable)]
            .get_or_init(trial)
            .clone()
            .map_err(Refusal::permanent)?;
        let checked = || -> Result<Self> {
            let mapped = Self::wrap(device, flags, table)?;
            // A runtime may pin a buffer only at its first use. Use each now, while a failure can
            // still fall back to staging.
            let (queue, sink) = (device.queues.private()?, sink(device, flags)?);
            mapped.segments.iter().try_for_each(|segment| mapped.peek(&queue, segment, &sink.0))?;
            Ok(mapped)
        };
        Ok(checked()?)
    }

    fn wrap(device: &Arc<Shared>, flags: cl_mem_flags, table: &HostTensor) -> Result<Self> {
        let (addresses, flags) =
            (table.addresses(), flags | CL_MEM_READ_ONLY | CL_MEM_HOST_NO_ACCESS);
        let segment = |pages: Range<usize>| {
            let held = pages.start.max(addresses.start)..pages.end.min(addresses.end);
            let start = table.as_ptr().with_addr(pages.start);
            Ok(Segment {
                // SAFETY: each of the pages has a byte of the table, which outlives the buffer.
                buffer: unsafe { Buffer::new(device.context, flags, start, pages.len()) }?,
                bytes: held.start - addresses.start..held.end - addresses.start,
                offset: held.start - pages.start,
            })
        };
        let pieces = split(addresses.clone(), device.facts.largest_buffer, page_size());
        let segments = pieces.map(segment).collect::<Result<_>>()?;
        let mapped = Self { segments, _table: table.clone(), device: Arc::clone(device) };
        device.tables.0.lock().insert(mapped.number(), Arc::clone(&mapped.segments));
        Ok(mapped)
    }

    fn number(&self) -> u64 {
        self.segments.as_ptr().addr() as u64
    }

    /// Has a kernel copy the segment's first byte of the table to the start of `to`, and waits.
    fn peek(&self, queue: &CommandQueue, segment: &Segment, to: &Buffer) -> Result<()> {
        use Argument::{Buffer, Number};
        let arguments = [Buffer(segment.buffer.0), Number(segment.offset), Buffer(to.0)];
        // SAFETY: those are the kernel's arguments, and each buffer has that byte.
        unsafe { self.device.kernels()?.peek.launch(queue.handle, (1, 1), &arguments) }?;
        queue.finish()
    }
}

/// Cuts `bytes` into ranges for buffers. They are whole pages, since Intel's runtime silently
/// copies unaligned memory, and they never overlap, which OpenCL leaves undefined.
fn split(bytes: Range<usize>, largest: usize, page: usize) -> impl Iterator<Item = Range<usize>> {
    let (step, end) = ((largest / page).max(1) * page, bytes.end.next_multiple_of(page));
    (bytes.start / page * page..end).step_by(step).map(move |at| at..end.min(at + step))
}

/// A page for kernels to write to. The buffer is first, so that it is dropped first.
fn sink(device: &Shared, flags: cl_mem_flags) -> Result<(Buffer, HostTensor)> {
    let (page, flags) = (HostTensor::zeros(&[page_size()], DType::U8)?, flags | CL_MEM_READ_WRITE);
    // SAFETY: the page is that long, and is returned with the buffer.
    Ok((unsafe { Buffer::new(device.context, flags, page.as_ptr(), page_size()) }?, page))
}

/// Tests that the runtime does not copy host memory: the host and a kernel must see each other's
/// writes with no transfer command between them.
fn stays_in_place(device: &Arc<Shared>, flags: cl_mem_flags, writable: bool) -> Result<bool> {
    let memory = HostTensor::zeros(&[1 << 20], DType::U8)?;
    let (file, offset) = memory.shared_fd().expect("allocated memory can be shared");
    let file =
        file.try_clone_to_owned().map_err(|error| Error::io("share a trial table", error))?;
    let table = HostTensor::map_file(file.into(), offset, memory.layout().clone(), writable)?;
    let mapped = MappedTable::wrap(device, flags, &table)?;
    let (queue, sink) = (device.queues.private()?, sink(device, flags)?);
    for value in [1, 2] {
        // SAFETY: both tensors are ours alone and not empty, and no kernel is running on them.
        unsafe { memory.as_ptr().write_volatile(value) };
        mapped.peek(&queue, &mapped.segments[0], &sink.0)?;
        // SAFETY: as above.
        if unsafe { sink.1.as_ptr().read_volatile() } != value {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Mapping for MappedTable {
    fn pinning(&self) -> Pinning {
        match self.segments.len() {
            1 => Pinning::Whole,
            count => Pinning::Chunks(count),
        }
    }

    fn address(&self) -> Result<u64> {
        Ok(self.number())
    }

    fn is_writable(&self) -> bool {
        false
    }
}

impl Drop for MappedTable {
    fn drop(&mut self) {
        self.device.tables.0.lock().remove(&self.number());
    }
}

impl Shared {
    /// # Safety
    /// `stream` must be 0 or a live queue, and the fault record must outlive the queued work.
    pub(super) unsafe fn gather(
        &self,
        operands: &DeviceOperands<'_>,
        stream: RawStream,
    ) -> Result<()> {
        use Argument::{Buffer, Number};
        let (device, table, rows) = (self, operands.tables[0], operands.output());
        let (layout, segments) =
            (table.host.layout(), Arc::clone(&self.tables.0.lock()[&table.address]));
        let (count, id_bytes) = (operands.ids.count, operands.ids.dtype.size());
        let ids = device.buffer_with(operands.ids.address, count * id_bytes)?;
        let out = device.buffer_of(rows)?;
        let (faults, fault_offset) = device.buffer_over(operands.fault.on_host.addr().get());
        // SAFETY: the queue is live, which is this function's own condition.
        let queue = unsafe { device.queues.get(stream) }?;
        let flag = queue.saw_bad_id.0;

        // Held to the end, so that no other gather comes between this one and its report.
        let mut kernels = device.kernels()?;
        let group = kernels.group;
        let (lanes, groups) =
            kernels::shape(&device.facts, group, (count, layout.row_bytes()), operands.plan);
        let all = &Gather {
            ids_offset: operands.ids.address.offset,
            count,
            id_bytes,
            id_is_signed: operands.ids.dtype.is_signed_integer().into(),
            bounds: match operands.ids.bounds {
                Bounds::Raise => 0,
                Bounds::Zero => 1,
                Bounds::Remainder => 2,
                Bounds::Strict => 3,
            },
            table_rows: layout.rows(),
            row_bytes: layout.row_bytes(),
            row_stride: layout.row_stride(),
            out_offset: rows.start.offset,
            out_stride: rows.row_stride,
            lanes,
        };
        for Segment { buffer, bytes, offset } in segments.iter() {
            let arguments = [
                Argument::Gather(all),
                Buffer(ids),
                Buffer(out),
                Buffer(flag),
                Buffer(buffer.0),
                Number(*offset),
                Number(bytes.start),
                Number(bytes.end),
            ];
            // SAFETY: those are the kernel's arguments. The sizes of the ids and the output were
            // checked, and it reads no byte of the table outside the segment.
            unsafe { kernels.gather.launch(queue.handle, (groups, group), &arguments) }?;
        }
        if !operands.ids.bounds.raises() {
            return Ok(());
        }
        let word = Number(fault_offset / size_of::<u64>());
        let arguments = [Argument::Gather(all), Buffer(ids), Buffer(flag), Buffer(faults), word];
        // SAFETY: as above, and the record outlives the work.
        unsafe { kernels.report.launch(queue.handle, (1, group), &arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_are_whole_pages_within_the_limit() {
        let segments = |bytes, largest| split(bytes, largest, 10).collect::<Vec<_>>();
        assert_eq!(segments(13..81, 35), [10..40, 40..70, 70..90]);
        assert_eq!(segments(19..21, 10), [10..20, 20..30]);
        assert_eq!(segments(10..40, 30).len(), 1);
    }
}
