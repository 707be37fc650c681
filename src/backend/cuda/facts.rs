//! What a GPU can do. Asking creates no context, so it costs no device memory.

use std::ffi::CStr;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};

use super::driver::{Driver, Outcome};
use crate::backend::{Device, DeviceInfo};

/// The kernels are compiled for Volta.
const OLDEST_ARCHITECTURE: i32 = 7;

#[derive(Clone, Debug)]
pub(super) struct Facts {
    pub device: Device,
    pub handle: CUdevice,
    name: String,
    memory_bytes: usize,
    architecture: i32,
    pub sms: u32,
    pub max_pitch: usize,
    addresses_host_memory: bool,
    pub registers: bool,
    pub registers_read_only: bool,
    /// Kernels can read any host memory, through the host's own page tables (Grace Hopper).
    pub shares_page_tables: bool,
    integrated: bool,
}

impl Facts {
    pub(super) fn of(driver: &Driver, index: u32) -> Outcome<Self> {
        let (mut handle, mut memory_bytes, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: the out-pointers are valid, and the name's length leaves its last NUL in place.
        unsafe {
            driver.cuDeviceGet(&mut handle, index as i32)?;
            driver.cuDeviceTotalMem_v2(&mut memory_bytes, handle)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, handle)?;
        }
        let number = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the out-pointer is valid.
            unsafe { driver.cuDeviceGetAttribute(&mut value, attribute as u32, handle) }
                .map(|()| value)
        };
        let flag = |attribute| number(attribute).map(|value| value != 0);
        Ok(Self {
            device: Device::cuda(index),
            handle,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            memory_bytes,
            architecture: number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            sms: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as u32,
            max_pitch: number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH)? as usize,
            addresses_host_memory: flag(Attribute::CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY)?
                && flag(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)?,
            registers: flag(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?,
            registers_read_only: flag(
                Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
            )?,
            shares_page_tables: flag(
                Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
            )?,
            integrated: flag(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?,
        })
    }

    /// Why no kernel of ours can read host memory on this GPU, if that is so.
    pub(super) fn obstacle(&self) -> Option<&'static str> {
        match (self.architecture >= OLDEST_ARCHITECTURE, self.addresses_host_memory) {
            (false, _) => Some("the kernels need compute capability 7.0 or later"),
            (_, false) => Some("the GPU cannot map host memory"),
            _ => None,
        }
    }

    /// Whether host memory is across PCIe, which a few multiprocessors can fill.
    pub(super) fn is_behind_pcie(&self) -> bool {
        !(self.shares_page_tables || self.integrated)
    }

    pub(super) fn info(&self) -> DeviceInfo {
        let maps = |pins: bool| self.obstacle().is_none() && (pins || self.shares_page_tables);
        DeviceInfo {
            device: self.device,
            name: self.name.clone(),
            memory_bytes: self.memory_bytes,
            maps_writable: maps(self.registers),
            maps_read_only: maps(self.registers && self.registers_read_only),
        }
    }
}
