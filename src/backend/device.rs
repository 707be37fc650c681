//! Names of devices.

use std::fmt;
use std::str::FromStr;

use super::{Operation, registry};
use crate::error::invalid;
use crate::{Error, Result};

/// The host, or one accelerator. It is only a name: making one does not touch a driver.
///
/// It parses from `cpu`, `cuda:N`, `opencl:N`, a [registered](crate::register_backend) back end's
/// name with `:N`, or `auto` (see [`Device::auto`]). Without `:N`, a name means the first device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    backend: &'static str,
    index: u32,
}

impl Device {
    /// The host.
    pub const CPU: Self = Self::new("cpu", 0);

    /// An NVIDIA GPU, numbered as CUDA numbers them.
    pub const fn cuda(index: u32) -> Self {
        Self::new("cuda", index)
    }

    /// The first CUDA GPU if there is one, or else the host. This loads the driver.
    ///
    /// Other devices are used only by name, since few frameworks can take rows in their memory.
    pub fn auto() -> Self {
        registry::describe(Self::cuda(0)).map_or(Self::CPU, |info| info.device)
    }

    pub(crate) const fn new(backend: &'static str, index: u32) -> Self {
        Self { backend, index }
    }

    /// The part of the name before the colon.
    pub fn backend(self) -> &'static str {
        self.backend
    }

    /// The device's number within its back end.
    pub fn index(self) -> u32 {
        self.index
    }

    /// Whether this is the host.
    #[inline]
    pub fn is_cpu(self) -> bool {
        self.backend == "cpu"
    }

    /// Whether the device does `operation` itself, and not through the CPU. This opens it.
    pub fn supports(self, operation: Operation) -> Result<bool> {
        match self.is_cpu() {
            true => Ok(!matches!(operation, Operation::Order | Operation::Cache)),
            false => Ok(registry::context(self)?.accelerator().supports(operation)),
        }
    }

    /// Whether its memory is one space of addresses. Elsewhere each allocation may be a mere handle.
    #[inline]
    pub(crate) fn has_pointers(self) -> bool {
        self.is_cpu() || self.backend == "cuda"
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
        let Some(backend) = registry::backend(name) else {
            let known: String =
                registry::backends().map(|b| format!("{}[:N], ", b.name())).collect();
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

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_cpu() {
            true => f.pad("cpu"),
            false => f.pad(&format!("{}:{}", self.backend, self.index)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A device that is present.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What to call it in this library.
    pub device: Device,
    /// What its maker calls it.
    pub name: String,
    /// Its own memory in bytes; for the host, as limited by the cgroup.
    pub memory_bytes: usize,
    /// Whether it can read writable host memory in place.
    pub maps_writable: bool,
    /// Whether it can read a read-only mapping, such as a file's, in place.
    pub maps_read_only: bool,
}
