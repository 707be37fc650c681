//! Intel, AMD and integrated GPUs, through OpenCL 1.2. The runtime is loaded when first asked for.

mod api;
mod facts;
mod kernels;
mod mapping;
mod processor;
mod queues;

use std::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use cl3::ext::{CL_CONTEXT_DEVICES, CL_DEVICE_TYPE_ALL};

use self::api::{Handle, Named};
use self::facts::Facts;
use self::processor::Processor;
use super::first_user::FirstUser;
use super::interface::{Accelerator, Backend};
use super::{Device, DeviceInfo};
use crate::error::invalid;
use crate::os::fork::PerProcess;
use crate::os::lock;
use crate::{Error, Result};

pub(super) struct OpenCl;

/// An entry in the list of devices. `context` is the caller's, for one from `Device::from_opencl`.
#[derive(Clone)]
struct Listed {
    facts: Facts,
    context: Option<Handle>,
}

static FIRST_USER: FirstUser = FirstUser::new();
static LISTED: PerProcess<OnceLock<Result<Mutex<Vec<Listed>>, String>>> = PerProcess::new();

/// Every platform's devices, followed by the adopted ones.
fn listed() -> Result<&'static Mutex<Vec<Listed>>> {
    FIRST_USER.refuse_children("opencl")?;
    let unavailable = |reason: &String| Error::DeviceUnavailable {
        device: "opencl".into(),
        reason: reason.clone(),
    };
    LISTED.get().get_or_init(discover).as_ref().map_err(unavailable)
}

fn discover() -> Result<Mutex<Vec<Listed>>, String> {
    if !cl3::is_opencl_runtime_available() {
        return Err("libOpenCL.so.1 was not found; install the device's OpenCL runtime".into());
    }
    FIRST_USER.claim();
    // One broken platform must not hide the others.
    let platforms = cl3::platform::get_platform_ids().unwrap_or_default().into_iter();
    let ids = platforms.flat_map(|platform| {
        cl3::device::get_device_ids(platform, CL_DEVICE_TYPE_ALL).unwrap_or_default()
    });
    let found = ids.filter_map(|id| Facts::of(Handle(id)).ok());
    match found.map(|facts| Listed { facts, context: None }).collect::<Vec<_>>() {
        none if none.is_empty() => {
            Err("no platform has a device; install the device's OpenCL runtime, and see whether \
                 clinfo lists it"
                .into())
        }
        devices => Ok(Mutex::new(devices)),
    }
}

impl Backend for OpenCl {
    fn name(&self) -> &'static str {
        "opencl"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let listed = lock(listed()?);
        Ok(listed
            .iter()
            .zip(0..)
            .map(|(one, index)| one.facts.info(Device::opencl(index)))
            .collect())
    }

    fn open(&self, index: u32) -> Result<Box<dyn Accelerator>> {
        let Listed { facts, context } = lock(listed()?)[index as usize].clone();
        Ok(Box::new(Processor::open(Device::opencl(index), facts, context)?))
    }
}

impl Device {
    /// An OpenCL device, numbered across all platforms in the loader's order.
    pub const fn opencl(index: u32) -> Self {
        Self::new("opencl", index)
    }

    /// A device that works in the caller's OpenCL context, and so takes its queues as
    /// [streams](crate::Stream::from_raw) and its buffers as
    /// [arrays](crate::ArrayRef::from_raw_parts).
    ///
    /// It gets the next free number, or the one that this pair got before. The context is retained
    /// for the life of the process.
    ///
    /// ```no_run
    /// use hostgather::Device;
    ///
    /// # let (context, device_id) = (std::ptr::null_mut(), std::ptr::null_mut());
    /// // SAFETY: `context` came from `clCreateContext`, and has not been released.
    /// let device = unsafe { Device::from_opencl(context, device_id) }?;
    /// assert_eq!(device.backend(), "opencl");
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`] if there is no OpenCL runtime or this process cannot use it,
    /// [`Error::InvalidArgument`] if `device` is not one of the context's, and [`Error::Driver`] if
    /// the runtime refuses a call.
    ///
    /// # Safety
    /// `context` must be a live `cl_context`. `device` is checked to be one of its `cl_device_id`s.
    pub unsafe fn from_opencl(context: *mut c_void, device: *mut c_void) -> Result<Self> {
        let mut listed = lock(listed()?);
        let members =
            cl3::context::get_context_data(context, CL_CONTEXT_DEVICES).of("clGetContextInfo")?;
        if !members.chunks(size_of::<usize>()).any(|id| id == device.addr().to_ne_bytes()) {
            return Err(invalid!("the OpenCL device is not one of the context's"));
        }
        let (context, device) = (Handle(context), Handle(device));
        let same = |one: &Listed| one.context == Some(context) && one.facts.id == device;
        if let Some(index) = listed.iter().position(same) {
            return Ok(Self::opencl(index as u32));
        }
        let facts = Facts::of(device)?;
        // SAFETY: the context is live, which is this function's own condition.
        unsafe { cl3::context::retain_context(context.0) }.of("clRetainContext")?;
        listed.push(Listed { facts, context: Some(context) });
        Ok(Self::opencl(listed.len() as u32 - 1))
    }
}
