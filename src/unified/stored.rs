//! Where a table's bytes are, and how the CPU gets at them.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::arguments::result_shape;
use super::{GatherOptions, UnifiedTensor};
use crate::Result;
use crate::backend::{ArrayRef, Device};
use crate::disk::{DiskTable, Fetched};
use crate::error::invalid;
use crate::tensor::{Bounds, DType, HostIds, HostTensor, Layout};

/// Cheap to clone.
#[derive(Clone)]
pub(super) enum Stored {
    Memory(HostTensor),
    Disk(Arc<DiskTable>),
}

impl Stored {
    pub(super) fn layout(&self) -> &Layout {
        match self {
            Self::Memory(table) => table.layout(),
            Self::Disk(table) => table.layout(),
        }
    }

    #[inline]
    pub(super) fn in_memory(&self) -> Option<&HostTensor> {
        match self {
            Self::Memory(table) => Some(table),
            Self::Disk(_) => None,
        }
    }

    pub(super) fn on_disk(&self) -> Option<&DiskTable> {
        match self {
            Self::Memory(_) => None,
            Self::Disk(table) => Some(table),
        }
    }

    /// The table, for work that needs all of it in memory.
    pub(super) fn whole(&self) -> Result<&HostTensor> {
        self.in_memory().ok_or_else(|| invalid!("a table on disk has no views; gather its rows"))
    }

    /// Presents `ids` as one or more runs of ids into tables in memory. `gather` gets each table,
    /// its ids, and the position of their first among `ids`.
    #[inline]
    pub(super) fn for_each_part(
        &self,
        ids: &HostIds<'_>,
        mut gather: impl FnMut(&HostTensor, &HostIds<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        let table = match self {
            Self::Memory(table) => return gather(table, ids, 0),
            Self::Disk(table) => table,
        };
        ids.check()?;
        table.windows(ids.len()).try_for_each(|positions| {
            let Fetched { rows, places } = table.fetch(ids, positions.clone())?;
            let (start, count) = (places.as_ptr().cast(), rows.layout().rows());
            // SAFETY: `places` holds that many `u64`, and outlives the ids.
            let ids = unsafe { HostIds::new(start, places.len(), DType::U64, count, Bounds::Zero) };
            gather(&rows, &ids, positions.start)
        })
    }
}

impl UnifiedTensor {
    pub(crate) fn on_disk(table: DiskTable, device: Device) -> Result<Self> {
        let layout = table.layout().clone();
        Self::unmapped(Stored::Disk(Arc::new(table)), layout, None, device).mapped()
    }

    /// Says which ids a gather will want soon. A table on disk reads their rows into its cache in
    /// the background, from the first id on, up to half of the cache. Others do nothing.
    ///
    /// It is a hint: bad ids and failed reads are left for the gather to report.
    pub fn prefetch<'a>(&self, ids: impl Into<ArrayRef<'a>>) -> Result<()> {
        self.prefetch_with(ids, &GatherOptions::new())
    }

    /// Like [`prefetch`](Self::prefetch), with the bounds rule and the stream of `options`.
    pub fn prefetch_with<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        options: &GatherOptions,
    ) -> Result<()> {
        let ids = ids.into();
        result_shape(&self.layout, &ids.view)?;
        let Some(table) = self.stored.on_disk() else { return Ok(()) };
        let ids = self.bring_to_host(&ids, options.stream.as_ref())?;
        table.prefetch(&ids.as_ids(&self.layout, options.bounds))
    }

    /// The descriptor and the offset of the rows of a table on disk, with which another process can
    /// open the same file whatever has become of its name. A quantised table has none.
    #[doc(hidden)]
    pub fn disk_fd(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.stored.on_disk().filter(|_| self.encoding.is_none()).map(DiskTable::fd)
    }
}
