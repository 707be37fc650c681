//! Ids on a device, with the memory that must outlive the kernels that read them.

use super::DeviceMemory;
use crate::backend::interface::DeviceIds;
use crate::tensor::{Bounds, DType};

/// Ids that a kernel can read.
#[derive(Clone, Copy)]
pub(crate) struct KernelIds<'a> {
    pub raw: DeviceIds,
    /// `None` for another runtime's memory.
    pub memory: Option<&'a DeviceMemory>,
}

impl<'a> KernelIds<'a> {
    /// Ids that the host has applied the bounds rule to: rows, and `NO_ROW`, which is outside any table.
    pub(crate) fn resolved(memory: &'a DeviceMemory, count: usize) -> Self {
        let raw =
            DeviceIds { address: memory.address(), count, dtype: DType::U64, bounds: Bounds::Zero };
        Self { raw, memory: Some(memory) }
    }
}
