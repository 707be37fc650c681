//! Reading tables while nothing can write them.

use super::HostTensor;
use crate::Result;
use crate::memory::access::{self, Access, Guard};

/// Tables as they all were at one moment. Their writers wait until this is dropped, and the thread
/// that holds it must ask for no other guard.
pub(crate) struct Frozen<'a> {
    tables: &'a [&'a HostTensor],
    _reading: Guard,
}

impl<'a> Frozen<'a> {
    pub(crate) fn new(tables: &'a [&'a HostTensor]) -> Result<Self> {
        tables.iter().try_for_each(|table| table.prepare_to_read_all())?;
        let spans: Vec<_> = tables.iter().map(|table| (table.span(), Access::Read)).collect();
        Ok(Self { tables, _reading: access::for_host(&spans)? })
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = FrozenTable<'_>> {
        self.tables.iter().copied().map(FrozenTable)
    }
}

/// One of the tables, for as long as they are frozen.
#[derive(Clone, Copy)]
pub(crate) struct FrozenTable<'a>(&'a HostTensor);

impl FrozenTable<'_> {
    pub(crate) fn nbytes(self) -> usize {
        self.0.layout.nbytes()
    }

    /// Fills `out` with the bytes of the rows from `at` on, not counting what lies between rows.
    pub(crate) fn copy(self, at: usize, out: &mut [u8]) -> Result<()> {
        self.0.buffer.while_intact(|| {
            // SAFETY: this borrows the `Frozen`, whose guard covers the table.
            unsafe { self.0.copy_bytes(at, out) };
            Ok(())
        })
    }
}
