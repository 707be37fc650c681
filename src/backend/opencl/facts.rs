//! A device's properties, and whether it may be able to read host memory in place.

use cl3::ext::*;

use super::api::{Handle, Named, number, text};
use crate::Result;
use crate::backend::{Device, DeviceInfo};

const NVIDIA: u64 = 0x10DE;

#[derive(Clone)]
pub(super) struct Facts {
    pub id: Handle,
    pub name: String,
    pub memory_bytes: usize,
    pub largest_buffer: usize,
    /// Work-items in a group of one dimension.
    pub largest_group: usize,
    pub compute_units: usize,
    pub is_cpu: bool,
    /// The flags with which a buffer over host memory may stay there, or why it cannot.
    pub in_place: Result<cl_mem_flags, &'static str>,
}

impl Facts {
    pub(super) fn of(id: Handle) -> Result<Self> {
        let ask = |query| cl3::device::get_device_data(id.0, query).of("clGetDeviceInfo");
        let count = |query| ask(query).map(|answer| number(answer) as usize);
        let (vendor, extensions) = (ask(CL_DEVICE_VENDOR_ID)?, ask(CL_DEVICE_EXTENSIONS)?);
        let mut along_x = ask(CL_DEVICE_MAX_WORK_ITEM_SIZES)?;
        along_x.truncate(size_of::<usize>());
        Ok(Self {
            id,
            name: text(ask(CL_DEVICE_NAME)?),
            memory_bytes: count(CL_DEVICE_GLOBAL_MEM_SIZE)?,
            largest_buffer: count(CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
            largest_group: count(CL_DEVICE_MAX_WORK_GROUP_SIZE)?.min(number(along_x) as usize),
            compute_units: count(CL_DEVICE_MAX_COMPUTE_UNITS)?,
            is_cpu: number(ask(CL_DEVICE_TYPE)?) & CL_DEVICE_TYPE_CPU != 0,
            in_place: in_place(number(vendor), &text(extensions)),
        })
    }

    pub(super) fn info(&self, device: Device) -> DeviceInfo {
        DeviceInfo {
            device,
            name: self.name.clone(),
            memory_bytes: self.memory_bytes,
            maps_writable: self.in_place.is_ok(),
            maps_read_only: self.in_place.is_ok(),
        }
    }
}

/// The buffer flags that should keep host memory in place. No query says whether a runtime copies
/// anyway, so `stays_in_place` tests that.
fn in_place(vendor: u64, extensions: &str) -> Result<cl_mem_flags, &'static str> {
    if vendor == NVIDIA {
        return Err("NVIDIA's OpenCL copies host memory to the device; use the cuda device");
    }
    // Without this flag, an Intel GPU with memory of its own takes a copy.
    let forced = extensions.split(' ').any(|name| name == "cl_intel_mem_force_host_memory");
    Ok(CL_MEM_USE_HOST_PTR | if forced { CL_MEM_FORCE_HOST_MEMORY_INTEL } else { 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_copies_are_avoided() {
        assert!(in_place(NVIDIA, "").is_err());
        assert_eq!(in_place(0x1002, "cl_khr_fp64"), Ok(CL_MEM_USE_HOST_PTR));
        let intel = in_place(0x8086, "cl_khr_fp16 cl_intel_mem_force_host_memory");
        assert_eq!(intel, Ok(CL_MEM_USE_HOST_PTR | 1 << 20));
    }
}
