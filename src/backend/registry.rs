//! The back ends that exist, and the devices that this process has opened.

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::interface::{Accelerator, Backend};
use super::runtime::Context;
use super::{Device, DeviceInfo, Operation};
use crate::error::invalid;
use crate::os::fork::PerProcess;
use crate::os::limits::{MemoryLimits, text};
use crate::os::lock;
use crate::{Error, Result};

static OPENED: PerProcess<Mutex<HashMap<Device, Opened>>> = PerProcess::new();

struct Opened {
    /// Never closed: a driver's context is shared with the rest of the program.
    accelerator: &'static dyn Accelerator,
    memory_bytes: usize,
    /// Its pools are freed with the last table, array or stream on the device.
    context: Weak<Context>,
}

const BUILT_IN: &[&dyn Backend] = &[
    &super::cuda::Cuda,
    #[cfg(feature = "opencl")]
    &super::opencl::OpenCl,
];

/// Filled from the front and read without a lock, so that a forked child can parse any name.
static ADDED: [OnceLock<Box<dyn Backend>>; 64] = [const { OnceLock::new() }; 64];

pub(crate) fn backends() -> impl Iterator<Item = &'static dyn Backend> {
    let added = ADDED.iter().map_while(|slot| slot.get().map(Box::as_ref));
    BUILT_IN.iter().copied().chain(added)
}

/// Adds the back end that `make` gives for `name`, if that name is free.
pub(super) fn add(name: String, make: impl FnOnce(&'static str) -> Box<dyn Backend>) -> Result<()> {
    static ADDING: PerProcess<Mutex<()>> = PerProcess::new();
    let _turn = lock(ADDING.get());
    if ["cpu", "auto", "opencl"].contains(&name.as_str()) || backend(&name).is_some() {
        return Err(invalid!("the device name {name:?} is taken"));
    }
    let slot = ADDED.iter().find(|slot| slot.get().is_none());
    let slot = slot.ok_or_else(|| invalid!("at most {} back ends can be added", ADDED.len()))?;
    slot.get_or_init(|| make(name.leak()));
    Ok(())
}

pub(crate) fn backend(name: &str) -> Option<&'static dyn Backend> {
    backends().find(|backend| backend.name() == name)
}

/// The host, then every accelerator that is present. This loads the drivers.
///
/// `hostgather doctor` says why a device is missing, and so does the error from trying to use it.
///
/// ```
/// use hostgather::Device;
///
/// let present: Vec<_> = hostgather::devices().iter().map(|info| info.device).collect();
/// assert_eq!(present[0], Device::CPU);
/// assert!(present.contains(&Device::auto()));
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    let accelerators = backends().flat_map(|backend| backend.devices().unwrap_or_default());
    std::iter::once(host()).chain(accelerators).collect()
}

/// Describes one device, loading only its own driver.
pub(crate) fn describe(device: Device) -> Result<DeviceInfo> {
    let Some(backend) = backend(device.backend()) else {
        return Ok(host());
    };
    let mut devices = backend.devices()?.into_iter();
    let count = devices.len();
    devices.nth(device.index() as usize).ok_or_else(|| Error::DeviceUnavailable {
        device: device.to_string(),
        reason: format!("the driver shows {count} device(s), numbered from 0"),
    })
}

fn host() -> DeviceInfo {
    let cpuinfo = text(Path::new("/proc/cpuinfo"));
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    DeviceInfo {
        device: Device::CPU,
        name: model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into(),
        memory_bytes: MemoryLimits::now().total,
        maps_writable: true,
        maps_read_only: true,
    }
}

/// The device's shared context. The first call opens the device.
pub(crate) fn context(device: Device) -> Result<Arc<Context>> {
    use std::collections::hash_map::Entry::{Occupied, Vacant};

    let backend =
        backend(device.backend()).ok_or_else(|| invalid!("{device} is not an accelerator"))?;
    let mut opened = lock(OPENED.get());
    let opened = match opened.entry(device) {
        Occupied(entry) => entry.into_mut(),
        Vacant(entry) => entry.insert(Opened {
            memory_bytes: describe(device)?.memory_bytes,
            accelerator: Box::leak(backend.open(device.index())?),
            context: Weak::new(),
        }),
    };
    Ok(opened.context.upgrade().unwrap_or_else(|| {
        let context = Arc::new(Context::new(device, opened.accelerator, opened.memory_bytes));
        opened.context = Arc::downgrade(&context);
        context
    }))
}

impl Device {
    /// The first CUDA GPU if there is one, or else the host. This loads the driver.
    ///
    /// Other devices are used only by name, since few frameworks can take rows in their memory.
    ///
    /// See the example on [`devices`].
    pub fn auto() -> Self {
        describe(Self::cuda(0)).map_or(Self::CPU, |info| info.device)
    }

    /// Whether the device does `operation` itself, and not through the CPU. This opens it.
    ///
    /// ```
    /// use hostgather::{Device, Operation};
    ///
    /// assert!(Device::CPU.supports(Operation::Pool)?);
    /// assert!(!Device::CPU.supports(Operation::Cache)?);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::DeviceUnavailable`] if it is not present, or cannot be used from this process.
    pub fn supports(self, operation: Operation) -> Result<bool> {
        match self.is_cpu() {
            true => Ok(!matches!(operation, Operation::Order | Operation::Cache)),
            false => Ok(context(self)?.supports(operation)),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" | "cpu:0" => return Ok(Self::CPU),
            "auto" => return Ok(Self::auto()),
            _ => {}
        }
        let (name, index) = text.split_once(':').unwrap_or((text, "0"));
        let Some(backend) = backend(name) else {
            let known: String = backends().map(|b| format!("{}[:N], ", b.name())).collect();
            return Err(invalid!("unknown device {text:?}; use cpu, {known}or auto"));
        };
        match index.parse() {
            Ok(index) => Ok(Self::new(backend.name(), index)),
            Err(_) => {
                Err(invalid!("device {text:?} needs a number after the colon, as in {name}:0"))
            }
        }
    }
}
