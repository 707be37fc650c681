//! Where the rows of a file live once it is open.

use std::fmt;
use std::str::FromStr;

use super::{OpenOptions, shared};
use crate::disk::DiskTable;
use crate::error::{invalid, warn_of_fallback};
use crate::format::{self, Monitor, Source};
use crate::os::limits::MemoryLimits;
use crate::{Error, HostTensor, Result, UnifiedTensor};

/// Where the rows of a file live once it is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// For the host, [`Map`](Self::Map), or loaded if the rows must be decoded. For a device,
    /// [`Disk`](Self::Disk) if the table does not fit in memory, else `Map` if the device can pin
    /// that, else [`Shared`](Self::Shared). Ask for [`Load`](Self::Load) if the table must take writes.
    #[default]
    Auto,
    /// The file's own pages. It is an error if the rows must be decoded.
    Map,
    /// Read once, in parallel, into writable memory that the library owns.
    Load,
    /// As `Load`, but read-only, and one copy serves all of this user's processes on the host that
    /// open the same file.
    Shared,
    /// Read as rows are needed, through a cache of [`OpenOptions::disk_cache_bytes`]. It is an
    /// error if the rows must be decoded.
    Disk,
}

impl FromStr for Residency {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "map" => Ok(Self::Map),
            "load" => Ok(Self::Load),
            "shared" => Ok(Self::Shared),
            "disk" => Ok(Self::Disk),
            _ => Err(invalid!("unknown residency {text:?}; use auto, map, load, shared or disk")),
        }
    }
}

impl fmt::Display for Residency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Map => "map",
            Self::Load => "load",
            Self::Shared => "shared",
            Self::Disk => "disk",
        })
    }
}

/// Gives the rows of `source` the home that `options` asks for.
pub(super) fn settle(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let device = options.device_or_host();
    // Before a long load, not after it.
    if !device.is_cpu() {
        crate::backend::registry::context(device)?;
    }
    let host = match (options.residency, options.read.writable) {
        (Residency::Load | Residency::Shared | Residency::Disk, true) => {
            return Err(invalid!(
                "writable sends writes to the file, so it needs residency \"map\"; \
                 a loaded table takes writes without it"
            ));
        }
        (Residency::Load, false) => load(source, options)?,
        (Residency::Map, _) | (Residency::Auto, true) => map(source, options)?,
        (Residency::Shared, false) => shared::open(source, options)?,
        (Residency::Disk, false) => return leave_on_disk(source, options),
        (Residency::Auto, false)
            if !device.is_cpu() && !fits(source) && source.as_plain().is_ok() =>
        {
            // The memory may be short just because another process has this very table.
            match shared::join(source, options)? {
                Some(table) => table,
                None => {
                    let (path, len) = (source.path.display(), source.layout.nbytes());
                    warn_of_fallback!(
                        "{path}: a table of {len} bytes does not fit in memory, so it stays on disk"
                    );
                    return leave_on_disk(source, options);
                }
            }
        }
        (Residency::Auto, false) => {
            if let Ok(plain) = source.as_plain()
                && let Some(mapped) = plain.map(&source.layout, false)?
                && let Some(tensor) = UnifiedTensor::if_direct(mapped, device)?
            {
                return Ok(tensor);
            }
            if device.is_cpu() { load(source, options)? } else { shared::open(source, options)? }
        }
    };
    UnifiedTensor::new(host, device)
}

fn fits(source: &Source) -> bool {
    source.layout.nbytes() <= MemoryLimits::now().available
}

fn leave_on_disk(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let plain = source.as_plain().map_err(|reason| {
        source.damaged(format!("it cannot stay on disk, since {reason}; import it into a store"))
    })?;
    let (file, layout) = (plain.input.file(), source.layout.clone());
    let table =
        DiskTable::open(&source.path, file, plain.offset, layout, options.disk_cache_bytes)?;
    UnifiedTensor::on_disk(table, options.device_or_host())
}

fn map(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    let writable = options.read.writable;
    let plain = source.as_plain().map_err(|reason| {
        source.damaged(format!(
            "it cannot be mapped, since {reason}; use residency \"load\", or import it into a store"
        ))
    })?;
    if writable && plain.checksum.is_some() {
        return Err(source.damaged("it cannot be writable, since that would break its checksum"));
    }
    match plain.map(&source.layout, writable)? {
        Some(mapped) => Ok(mapped),
        None if writable => Err(source.damaged("its file system cannot map it for writing")),
        None => {
            warn_of_fallback!(
                "{}: its file system cannot map it, so it is read",
                source.path.display()
            );
            load(source, options)
        }
    }
}

pub(super) fn load(source: &Source, options: &OpenOptions) -> Result<HostTensor> {
    let layout = &source.layout;
    let monitor = Monitor::new(options.read.progress.as_ref(), layout.nbytes() as u64);
    monitor.advance(0)?;
    format::load(source, options.numa, &monitor)
}
