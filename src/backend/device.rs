//! Names of devices.

use std::fmt;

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

    /// Whether device memory has flat addresses. If not, an allocation may be an opaque handle.
    #[inline]
    pub(crate) fn has_pointers(self) -> bool {
        self.is_cpu() || self.backend == "cuda"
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
    /// The device, as this library's calls take it.
    pub device: Device,
    /// The vendor's name for it.
    pub name: String,
    /// Its own memory in bytes; for the host, as limited by the cgroup.
    pub memory_bytes: usize,
    /// Whether it can read writable host memory in place.
    pub maps_writable: bool,
    /// Whether it can read a read-only mapping, such as a file's, in place.
    pub maps_read_only: bool,
}
