//! Reporting where a table lives, and how each device reads it.

use super::{Route, UnifiedTensor};
use crate::backend::{Device, Operation, Pinning};
use crate::disk::{DiskInfo, DiskTable};
use crate::memory::Backing;
use crate::tensor::Encoding;

/// Where a table lives, and how each device reads it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableInfo {
    /// Where the bytes live.
    pub backing: Backing,
    /// Whether the table takes writes.
    pub writable: bool,
    /// How the rows are stored, if they are quantised.
    pub encoding: Option<Encoding>,
    /// How much of the storage was put on huge pages. Known only if the library allocated it.
    pub huge_page_bytes: Option<usize>,
    /// How a table on disk is read.
    pub disk: Option<DiskInfo>,
    /// The devices that this process has tried to map the table for.
    pub mappings: Vec<MappingInfo>,
}

/// How one device reads a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MappingInfo {
    /// The device.
    pub device: Device,
    /// The route that a gather takes unless another is demanded.
    pub route: Route,
    /// How the table is pinned, if it is.
    pub pinning: Option<Pinning>,
    /// Why the route is not the direct one, and what would help.
    pub fallback_reason: Option<String>,
    /// What the device was asked for and could not do, although it reads the table in place.
    pub declined: Vec<Operation>,
    /// The rows in its [cache](UnifiedTensor::cache).
    pub cached_rows: usize,
    /// The cache's size, with its index.
    pub cache_bytes: usize,
}

impl UnifiedTensor {
    /// Where the table lives, and how each device reads it. This calls no driver.
    pub fn info(&self) -> TableInfo {
        let memory = self.stored.in_memory();
        TableInfo {
            backing: self.stored.backing(),
            writable: self.is_writable(),
            encoding: self.encoding,
            huge_page_bytes: memory.and_then(|table| table.buffer().huge_page_bytes()),
            disk: self.stored.on_disk().map(DiskTable::info),
            mappings: self.states().iter().filter_map(|state| state.info()).collect(),
        }
    }
}
