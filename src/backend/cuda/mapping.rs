//! A table that one GPU reads and writes in place: choosing kernels and launching them.

use std::sync::Arc;

use super::context::PrimaryContext;
use super::driver::{Driver, Outcome};
use super::facts::Facts;
use super::gpu::handle;
use super::grouping::{Job, Scratch};
use super::launch::{AccumulateParams, ConvertParams, IdParams, RowParams, number_code};
use super::module::Kernels;
use super::pins::Pin;
use super::plan::{self, Launch, Rows, WIDEST_ROW};
use super::registration::device_address;
use crate::backend::Plan;
use crate::backend::interface::{
    DeviceAddress, DeviceCache, DeviceGather, DeviceIds, DeviceWrite, Mapping, Number, Pinning,
    RawStream, Update,
};
use crate::tensor::{HostTensor, Layout};
use crate::{Error, Result};

pub(super) struct MappedTable {
    pin: Pin,
    layout: Layout,
    context: PrimaryContext,
    kernels: Arc<Kernels>,
    sms: u32,
    behind_pcie: bool,
}

impl MappedTable {
    pub(super) fn new(
        table: &HostTensor,
        facts: &Facts,
        context: PrimaryContext,
        kernels: Arc<Kernels>,
    ) -> Result<Self> {
        let refused = |reason| Error::NoDirectRoute { device: facts.device.to_string(), reason };
        if table.layout().row_bytes() > WIDEST_ROW {
            return Err(refused(format!("the kernel takes rows of at most {WIDEST_ROW} bytes")));
        }
        Ok(Self {
            pin: Pin::new(table, facts, context).map_err(refused)?,
            layout: table.layout().clone(),
            context,
            kernels,
            sms: facts.sms,
            behind_pcie: facts.is_behind_pcie(),
        })
    }

    fn rows(&self) -> Result<Rows> {
        Ok(Rows {
            start: self.pin.address()?,
            count: self.layout.rows() as u64,
            stride: self.layout.row_stride() as u64,
            bytes: self.layout.row_bytes() as u64,
        })
    }

    fn sms(&self, plan: Plan) -> u32 {
        plan.sms.unwrap_or_else(|| plan::default_sms(self.sms, self.behind_pcie)).min(self.sms)
    }

    /// Copies each leader's row of a grouped gather to the other positions of its id.
    unsafe fn spread(
        &self,
        cuda: &Driver,
        gather: &DeviceGather,
        grouping: DeviceAddress,
        stream: RawStream,
    ) -> Outcome {
        let out = Rows::from(gather.out);
        let launch = Launch::new(&[out], out.count, self.sms(gather.plan), Plan::default());
        let mut parameter = RowParams::new(IdParams::every_row(gather.out.rows), out, out, &launch);
        parameter.grouping = Scratch::for_ids(gather.out.rows).at(grouping);
        // SAFETY: the parameter is the kernel's, and the caller vouches for the rest.
        unsafe {
            self.kernels.spread.launch(
                cuda,
                launch.blocks,
                launch.threads,
                &parameter,
                handle(stream),
            )
        }
    }

    /// Adds a grouped batch to `table`, with `sums` as the space for its repeats.
    unsafe fn accumulate(
        &self,
        cuda: &Driver,
        table: Rows,
        write: &DeviceWrite,
        number: Number,
        stream: RawStream,
    ) -> Outcome {
        let (scratch, elements) =
            (Scratch::for_ids(write.ids.count), table.bytes / number.size() as u64);
        let sums = write.scratch.pointer() + scratch.bytes().next_multiple_of(SUM_ALIGNMENT) as u64;
        let lanes = elements.next_power_of_two().min(32);
        let parameter = AccumulateParams {
            ids: IdParams::new(&write.ids, self.layout.rows(), 0),
            grouping: scratch.at(write.scratch),
            table: table.start,
            table_stride: table.stride,
            values: write.values.start.pointer(),
            values_stride: write.values.row_stride as u64,
            sums,
            elements,
            number: number_code(number),
            lanes_log2: lanes.ilog2(),
        };
        let (threads, stream) = (plan::MOST_THREADS, handle(stream));
        let blocks = (write.ids.count as u64 * lanes)
            .div_ceil(threads.into())
            .min(self.sms(write.plan).into()) as u32;
        // SAFETY: the scratch has room for the sums, as `write_scratch_bytes` says. The parameter
        // is the kernels', and the caller vouches for the rest.
        unsafe {
            cuda.cuMemsetD8Async(sums, 0, self.sum_bytes(write.ids.count, number), stream)?;
            self.kernels.sum_repeats.launch(cuda, blocks, threads, &parameter, stream)?;
            self.kernels.add_rows.launch(cuda, blocks, threads, &parameter, stream)
        }
    }

    /// Elements narrower than 4 bytes are summed in 4.
    fn sum_bytes(&self, ids: usize, number: Number) -> usize {
        ids.saturating_mul(self.layout.row_bytes() / number.size())
            .saturating_mul(number.size().max(4))
    }
}

const SUM_ALIGNMENT: usize = 128;

impl Mapping for MappedTable {
    fn pinning(&self) -> Pinning {
        self.pin.pinning()
    }

    fn freeze(&self) {
        self.pin.freeze();
    }

    unsafe fn gather(&self, gather: &DeviceGather, stream: RawStream) -> Result<()> {
        let table = self.rows()?;
        let cached = gather.cache.map_or(table, |cache| Rows {
            start: cache.rows.pointer(),
            stride: table.bytes,
            ..table
        });
        let launch = Launch::new(
            &[table, cached],
            gather.out.rows as u64,
            self.sms(gather.plan),
            gather.plan,
        );
        let (blocks, threads) = (launch.blocks, launch.threads);
        let launched = self.context.enter(|cuda| {
            let fault = device_address(cuda, gather.fault.addr().get())?;
            let ids = IdParams::new(&gather.device_ids(), self.layout.rows(), fault);
            let mut rows = RowParams::new(ids, table, gather.out.into(), &launch);
            rows.cache = gather.cache.map(Into::into).unwrap_or_default();
            rows.grouping = gather
                .grouping
                .map(|memory| Scratch::for_ids(gather.out.rows).at(memory))
                .unwrap_or_default();
            rows.counters = gather.counters.map_or(0, DeviceAddress::pointer);
            // SAFETY: the context is current and each parameter is its kernel's. The pin holds the
            // table, and the caller vouches for the rest of the memory and for the stream.
            unsafe {
                match gather.conversion {
                    None => self.kernels.gather(launch.loads).launch(
                        cuda,
                        blocks,
                        threads,
                        &rows,
                        handle(stream),
                    ),
                    Some(conversion) => self.kernels.convert.launch(
                        cuda,
                        blocks,
                        threads,
                        &ConvertParams::new(rows, conversion),
                        handle(stream),
                    ),
                }?;
                gather
                    .grouping
                    .map_or(Ok(()), |grouping| self.spread(cuda, gather, grouping, stream))
            }
        });
        Ok(launched?)
    }

    fn gains_from_order(&self, ids: usize) -> bool {
        plan::gains_from_order(
            self.layout.extent() as u64,
            self.layout.row_bytes() as u64,
            ids as u64,
        )
    }

    fn grouping_bytes(&self, ids: usize) -> usize {
        Scratch::for_ids(ids).bytes()
    }

    unsafe fn group(
        &self,
        ids: &DeviceIds,
        memory: DeviceAddress,
        plan: Plan,
        stream: RawStream,
    ) -> Result<()> {
        let job =
            Job { ids, table_rows: self.layout.rows(), memory, fault: 0, sms: self.sms(plan) };
        // SAFETY: the context is current, and the caller vouches for the rest.
        Ok(self.context.enter(|cuda| unsafe { job.queue(cuda, &self.kernels, handle(stream)) })?)
    }

    unsafe fn fill_cache(
        &self,
        cache: DeviceCache,
        ids: Option<&DeviceIds>,
        stream: RawStream,
    ) -> Result<()> {
        let (table, table_rows) = (self.rows()?, self.layout.rows());
        let ids =
            ids.map_or(IdParams::every_row(table_rows), |ids| IdParams::new(ids, table_rows, 0));
        let launch = Launch::new(&[table], ids.count(), self.sms(Plan::default()), Plan::default());
        let mut parameter = RowParams::new(ids, table, table, &launch);
        parameter.cache = cache.into();
        Ok(self.context.enter(|cuda| {
            // SAFETY: as in `gather`. This kernel writes the cache, and has no use for `out`.
            unsafe {
                self.kernels.fill_cache.launch(
                    cuda,
                    launch.blocks,
                    launch.threads,
                    &parameter,
                    handle(stream),
                )
            }
        })?)
    }

    fn is_writable(&self) -> bool {
        self.pin.is_writable()
    }

    fn write_scratch_bytes(&self, ids: usize, update: Update) -> usize {
        let grouping = self.grouping_bytes(ids);
        match update {
            Update::Replace => grouping,
            Update::Add(number) => {
                grouping.next_multiple_of(SUM_ALIGNMENT).saturating_add(self.sum_bytes(ids, number))
            }
        }
    }

    unsafe fn write(&self, write: &DeviceWrite, stream: RawStream) -> Result<()> {
        let (table, table_rows, sms) = (self.rows()?, self.layout.rows(), self.sms(write.plan));
        // SAFETY: as in `gather`; the caller has seen to it that the pin takes writes.
        let launched = self.context.enter(|cuda| unsafe {
            let fault = device_address(cuda, write.fault.addr().get())?;
            Job { ids: &write.ids, table_rows, memory: write.scratch, fault, sms }.queue(
                cuda,
                &self.kernels,
                handle(stream),
            )?;
            if let Update::Add(number) = write.update {
                return self.accumulate(cuda, table, write, number, stream);
            }
            let values = Rows::from(write.values);
            let launch = Launch::new(&[values], values.count, sms, Plan::default());
            let mut parameter =
                RowParams::new(IdParams::new(&write.ids, table_rows, 0), values, table, &launch);
            parameter.grouping = Scratch::for_ids(write.ids.count).at(write.scratch);
            self.kernels.scatter.launch(
                cuda,
                launch.blocks,
                launch.threads,
                &parameter,
                handle(stream),
            )
        });
        Ok(launched?)
    }
}
