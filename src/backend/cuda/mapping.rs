//! A table that one GPU reads in place.

use std::sync::Arc;

use super::context::PrimaryContext;
use super::facts::Facts;
use super::gpu::handle;
use super::launch::GatherParams;
use super::module::Kernels;
use super::pins::Pin;
use super::plan::{self, Launch, Rows, WIDEST_ROW};
use super::registration::device_address;
use crate::backend::interface::{DeviceGather, Mapping, Pinning, RawStream};
use crate::tensor::{HostTensor, Layout};
use crate::{Error, Result};

pub(super) struct MappedTable {
    pin: Pin,
    layout: Layout,
    context: PrimaryContext,
    kernels: Arc<Kernels>,
    sms: u32,
    default_sms: u32,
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
            default_sms: plan::default_sms(facts.sms, facts.is_behind_pcie()),
        })
    }
}

impl Mapping for MappedTable {
    fn pinning(&self) -> Pinning {
        self.pin.pinning()
    }

    fn freeze(&self) {
        self.pin.freeze();
    }

    unsafe fn gather(&self, gather: &DeviceGather, stream: RawStream) -> Result<()> {
        let start = self.pin.address()?;
        let rows = Rows {
            start,
            stride: self.layout.row_stride() as u64,
            bytes: self.layout.row_bytes() as u64,
        };
        let sms = gather.plan.sms.unwrap_or(self.default_sms).min(self.sms);
        let launch = Launch::new(rows, gather.out.rows as u64, sms, gather.plan);
        let launched = self.context.enter(|cuda| {
            let fault = device_address(cuda, gather.fault.addr().get())?;
            let parameter = GatherParams::new(start, &self.layout, gather, fault, &launch);
            let kernel = self.kernels.gather(launch.loads);
            // SAFETY: the context is current and the parameter is the kernel's. The pin holds the
            // table, and the caller vouches for the rest of the memory and for the stream.
            unsafe {
                kernel.launch(cuda, launch.blocks, launch.threads, &parameter, handle(stream))
            }
        });
        Ok(launched?)
    }
}
