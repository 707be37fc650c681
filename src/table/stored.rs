//! Where a table's bytes are, and how the CPU gets at them.
#![allow(unsafe_code)]

mod handles;
mod pieces;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub(crate) use self::handles::{Giver, OnClose};
pub(crate) use self::pieces::Joining;
use self::pieces::Pieces;
use super::UnifiedTensor;
use crate::Result;
use crate::backend::Device;
use crate::disk::{DiskTable, Fetched};
use crate::error::invalid;
use crate::memory::Backing;
use crate::os::stop;
use crate::tensor::{Bounds, DType, HostIds, HostTensor, Layout, MappedPieces};

/// Cheap to clone.
#[derive(Clone)]
pub(crate) enum Stored {
    Memory(HostTensor),
    Pieces(Arc<Pieces>),
    Disk(Arc<DiskTable>),
}

impl Stored {
    pub(crate) fn layout(&self) -> &Layout {
        match self {
            Self::Memory(table) => table.layout(),
            Self::Pieces(pieces) => pieces.mapped.layout(),
            Self::Disk(table) => table.layout(),
        }
    }

    /// The table, if its rows are in one piece of memory now.
    #[inline]
    pub(crate) fn in_memory(&self) -> Option<&HostTensor> {
        match self {
            Self::Memory(table) => Some(table),
            Self::Pieces(pieces) => pieces.joined(),
            Self::Disk(_) => None,
        }
    }

    pub(crate) fn on_disk(&self) -> Option<&DiskTable> {
        match self {
            Self::Disk(table) => Some(table),
            _ => None,
        }
    }

    /// The table, for work that needs all of it in one piece. This may load it.
    #[inline]
    pub(crate) fn whole(&self) -> Result<&HostTensor> {
        match self {
            Self::Memory(table) => table.buffer().check_intact().map(|()| table),
            Self::Pieces(pieces) => pieces.join(),
            Self::Disk(_) => Err(invalid!("a table on disk has no views; gather its rows")),
        }
    }

    /// Checks the files, a part a call, once reads have added up to the table's size. The check
    /// then costs no more than they did.
    #[inline]
    fn count_rows_read(&self, rows: usize) -> Result<()> {
        let bytes = || rows.saturating_mul(self.layout().row_bytes());
        match self {
            Self::Memory(table) => table.buffer().count_read(bytes),
            Self::Pieces(pieces) => pieces.mapped.count_read(bytes),
            Self::Disk(table) => table.verify_if_read(bytes()),
        }
    }

    /// Why no device can read the table in place, if the user opened it that way. That is no
    /// fallback.
    pub(crate) fn why_staged(&self) -> Option<&'static str> {
        match self {
            Self::Pieces(pieces) if matches!(pieces.joining, Joining::Never) => {
                Some("it is mapped from several files")
            }
            Self::Disk(_) => Some("it is on disk"),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        match self {
            Self::Memory(table) => table.is_writable(),
            Self::Pieces(pieces) => matches!(pieces.joining, Joining::Writable(_)),
            Self::Disk(_) => false,
        }
    }

    pub(crate) fn backing(&self) -> Backing {
        match self {
            Self::Disk(_) => Backing::Disk,
            _ => self.in_memory().map_or(Backing::Mapped, HostTensor::backing),
        }
    }

    /// Presents `ids` as one or more runs of ids into tables in memory. `gather` gets each table,
    /// its ids, and the position of their first among `ids`. It must read only the rows that those
    /// ids name, since the table's other rows may mean nothing.
    #[inline]
    pub(crate) fn for_each_run(
        &self,
        ids: &HostIds<'_>,
        mut gather: impl FnMut(&HostTensor, &HostIds<'_>, usize) -> Result<()>,
    ) -> Result<()> {
        self.count_rows_read(ids.len())?;
        match self.in_memory() {
            Some(table) if !table.buffer().reads_take_space() => {
                table.buffer().while_intact(|| gather(table, ids, 0))
            }
            _ => self.for_each_located_run(ids, &mut |table, rows, first| {
                let (start, count) = (rows.as_ptr().cast(), table.layout().rows());
                // SAFETY: `rows` holds that many `u64`, and outlives the ids.
                let ids =
                    unsafe { HostIds::new(start, rows.len(), DType::U64, count, Bounds::Zero) };
                gather(table, &ids, first)
            }),
        }
    }

    fn for_each_located_run(&self, ids: &HostIds<'_>, gather: &mut GatherRows<'_>) -> Result<()> {
        match (self.in_memory(), self) {
            (Some(sparse), _) | (_, Self::Memory(sparse)) => {
                let rows = ids.rows_at(0..ids.len())?;
                sparse.reserve_rows(&rows)?;
                sparse.buffer().while_intact(|| gather(sparse, &rows, 0))
            }
            (None, Self::Pieces(pieces)) => {
                let mut rows = ids.rows_at(0..ids.len())?;
                pieces.mapped.read(&mut rows, |table, rows| gather(table, rows, 0))
            }
            (None, Self::Disk(table)) => {
                ids.check()?;
                table.windows(ids.len()).try_for_each(|positions| {
                    stop::check()?;
                    let Fetched { rows, places } = table.fetch(ids, positions.clone())?;
                    gather(&rows, &places, positions.start)
                })?;
                table.verify_if_read(0)
            }
        }
    }
}

/// Takes a table, rows of it, and the position of the first among a call's ids.
type GatherRows<'a> = dyn FnMut(&HostTensor, &[u64], usize) -> Result<()> + 'a;

impl UnifiedTensor {
    pub(crate) fn on_disk(table: DiskTable, device: Device) -> Result<Self> {
        let layout = table.layout().clone();
        Self::unmapped(Stored::Disk(Arc::new(table)), layout, None, device).mapped()
    }

    pub(crate) fn of_pieces(
        pieces: MappedPieces,
        joining: Joining,
        device: Device,
    ) -> Result<Self> {
        let layout = pieces.layout().clone();
        let pieces = Arc::new(Pieces::new(Arc::new(pieces), joining));
        Self::unmapped(Stored::Pieces(pieces), layout, None, device).mapped()
    }

    /// Whether [`host`](Self::host) gives the table without loading anything.
    #[doc(hidden)]
    pub fn has_views(&self) -> bool {
        self.encoding.is_none() && self.stored.in_memory().is_some()
    }

    /// The descriptor and the offset of the rows of a table on disk, with which another process can
    /// open the same file whatever has become of its name. A quantised table has none, nor has
    /// one in several pieces.
    #[doc(hidden)]
    pub fn disk_fd(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.stored.on_disk().filter(|_| self.encoding.is_none()).and_then(DiskTable::fd)
    }
}
