//! Listing devices, and adding to them.

use std::ffi::{c_char, c_void};

use hostgather::Device;

use crate::arguments::{self, Growing, fill, give, present, static_name};
use crate::status::{Failure, call, hg_status};

/// A device that is present. The strings are static.
#[repr(C)]
pub struct hg_device_info {
    pub size: usize,
    /// Its name in this library's calls, such as "cuda:0".
    pub device: *const c_char,
    /// The vendor's name for it.
    pub name: *const c_char,
    /// Its own memory; for the host, as limited by the cgroup.
    pub memory_bytes: usize,
    /// Whether it is expected to read writable host memory in place.
    pub maps_writable: u32,
    /// The same for a read-only mapping, such as a file's.
    pub maps_read_only: u32,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl Growing for hg_device_info {}

/// Counts the host and every accelerator that is present. This loads the drivers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_device_count(count: *mut usize) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { give(count, || Ok(hostgather::devices().len())) })
}

/// Describes one of them. Number 0 is the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_device_get_info(index: usize, info: *mut hg_device_info) -> hg_status {
    let describe = || {
        let devices = hostgather::devices();
        let missing =
            || Failure::invalid(format!("device {index} of {} was asked for", devices.len()));
        let found = devices.get(index).ok_or_else(missing)?;
        Ok(hg_device_info {
            size: 0,
            device: static_name(found.device),
            name: static_name(&found.name),
            memory_bytes: found.memory_bytes,
            maps_writable: found.maps_writable.into(),
            maps_read_only: found.maps_read_only.into(),
        })
    };
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe { fill(info, describe) })
}

/// Names a device that works in the caller's cl_context, on one of its cl_device_ids, and so takes
/// that context's in-order queues as streams and its buffers as views. The context is retained for
/// the life of the process. The same pair always gets the same name, which is static.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_device_from_opencl(
    context: *mut c_void,
    device_id: *mut c_void,
    device: *mut *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms.
    call(|| unsafe {
        present(context, "context")?;
        give(device, || Ok(static_name(Device::from_opencl(context, device_id)?)))
    })
}

/// Loads a back end from a shared library (see hostgather_backend.h), for the life of the process.
/// A path with no slash is looked for where the dynamic linker looks. `name`, unless it is NULL,
/// gets the static name that its devices have before the colon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hg_load_backend(
    path: *const c_char,
    name: *mut *const c_char,
) -> hg_status {
    // SAFETY: the caller keeps the header's terms, and asks for the library's code to be run.
    call(|| unsafe {
        let loaded = hostgather::load_backend(arguments::path(path)?)?;
        if name.is_null() { Ok(()) } else { give(name, || Ok(static_name(loaded))) }
    })
}
