//! What a store needs to know of the tables that it saves and gives out.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::{Joining, Pieces, Stored};
use crate::memory::{Backing, RecordedSum, SumParts};
use crate::tensor::Encoding;
use crate::{Device, Result, UnifiedTensor};

/// What the store that gave a table out wants to hear of it.
pub(crate) trait Giver: Send + Sync {
    /// This handle is being closed.
    fn closing(&self, handle: &UnifiedTensor) -> Result<()>;
    /// The table has been saved, in any store, as it was after this many writes.
    fn saved(&self, writes: u64);
}

pub(crate) type OnClose = Arc<dyn Giver>;

impl UnifiedTensor {
    pub(crate) fn on_close(self, on_close: OnClose) -> Self {
        Self { on_close: Some(on_close), ..self }
    }

    pub(crate) fn note_saved(&self, writes: u64) {
        self.on_close.iter().for_each(|giver| giver.saved(writes));
    }

    /// The count of writes, which outlasts the table and does not keep it open.
    pub(crate) fn write_counter(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.write_count)
    }

    /// Counts rows that are read through a view towards [checking](Self::verify_checksums) the table.
    ///
    /// # Errors
    /// [`Format`](crate::Error::Format) if a file is found to be damaged.
    #[doc(hidden)]
    pub fn count_rows_read(&self, rows: usize) -> Result<()> {
        self.stored.count_rows_read(rows)
    }

    /// Checks a table that was opened without being read against its files' checksums, once. Whoever
    /// copies all of its rows calls this first.
    ///
    /// # Errors
    /// [`Format`](crate::Error::Format) if a file is damaged.
    #[doc(hidden)]
    pub fn verify_checksums(&self) -> Result<()> {
        match &self.stored {
            Stored::Memory(table) => table.verify_checksum(),
            Stored::Pieces(pieces) => pieces.mapped.verify_checksums(),
            Stored::Disk(table) => table.verify_checksums(),
        }
    }

    /// The checksum that a table in one file has yet to pass, to send with its descriptor.
    #[doc(hidden)]
    pub fn pending_checksum(&self) -> Option<SumParts> {
        match &self.stored {
            Stored::Memory(table) => table.buffer().checksum_of(table.addresses())?.to_parts(),
            Stored::Pieces(_) => None,
            Stored::Disk(table) => table.only_checksum()?.get()?.to_parts(),
        }
    }

    /// Gives a table that was opened by descriptor its [checksum](Self::pending_checksum).
    #[doc(hidden)]
    pub fn expect_checksum(&self, parts: SumParts) {
        let sum = RecordedSum::from_parts(parts);
        match &self.stored {
            Stored::Memory(table) if table.backing() == Backing::Mapped && !table.is_writable() => {
                let bytes = 0..table.buffer().addresses().len();
                table.buffer().record_checksums(vec![(bytes, sum)]);
            }
            Stored::Disk(table) => _ = table.only_checksum().map(|place| place.set(sum)),
            _ => {}
        }
    }

    /// Whether both are [handles](Self::share) on one tensor.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.devices, &other.devices)
    }

    /// How many handles this tensor has.
    pub(crate) fn handles(&self) -> usize {
        Arc::strong_count(&self.devices)
    }

    /// Whether both read the same memory or the same open files, in the same way.
    pub(crate) fn has_same_rows(&self, other: &Self) -> bool {
        let is_same_storage = match (&self.stored, &other.stored) {
            (Stored::Disk(own), Stored::Disk(other)) => Arc::ptr_eq(own, other),
            (Stored::Pieces(own), Stored::Pieces(other)) => Arc::ptr_eq(own, other),
            (own, other) => {
                own.in_memory().zip(other.in_memory()).is_some_and(|(a, b)| a.is_same(b))
            }
        };
        is_same_storage && (&self.layout, self.encoding) == (&other.layout, other.encoding)
    }

    pub(crate) fn encoding(&self) -> Option<Encoding> {
        self.encoding
    }

    /// The rows as they are stored, so the bytes of a quantised table. Mapped pieces stay pieces:
    /// [`host`](Self::host) on the result never loads anything.
    #[doc(hidden)]
    pub fn as_stored(&self) -> Self {
        let stored = match (self.stored.in_memory(), &self.stored) {
            (Some(table), _) => Stored::Memory(table.clone()),
            (None, Stored::Pieces(pieces)) => {
                Stored::Pieces(Arc::new(Pieces::new(Arc::clone(&pieces.mapped), Joining::Never)))
            }
            (None, other) => other.clone(),
        };
        Self::unmapped(stored, self.stored.layout().clone(), None, Device::CPU)
    }
}
