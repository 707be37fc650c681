//! NVIDIA GPUs, through the driver API. Nothing here runs until a CUDA device is asked for.

mod context;
mod declare;
mod driver;
mod events;
mod facts;
mod gpu;
mod launch;
mod module;
mod pins;
mod plan;
mod private_pins;
mod registration;
mod splitter;

pub use private_pins::pinned_private_bytes;

use self::driver::driver;
use self::facts::Facts;
use self::gpu::Gpu;
use super::DeviceInfo;
use super::interface::{Accelerator, Backend};
use crate::Result;

pub(super) struct Cuda;

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let (driver, mut count) = (driver()?, 0);
        // SAFETY: the out-pointer is valid.
        unsafe { driver.cuDeviceGetCount(&mut count) }?;
        (0..count as u32).map(|index| Ok(Facts::of(driver, index)?.info())).collect()
    }

    fn open(&self, index: u32) -> Result<Box<dyn Accelerator>> {
        Ok(Box::new(Gpu::open(driver()?, index)?))
    }
}
