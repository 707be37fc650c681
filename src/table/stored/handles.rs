//! What a store needs to know of the tables that it saves and gives out.

use std::sync::Arc;

use super::{Joining, Pieces, Stored};
use crate::tensor::Encoding;
use crate::{Device, Result, UnifiedTensor};

/// Called with a handle as it is closed.
pub(crate) type OnClose = Arc<dyn Fn(&UnifiedTensor) -> Result<()> + Send + Sync>;

impl UnifiedTensor {
    pub(crate) fn on_close(self, on_close: OnClose) -> Self {
        Self { on_close: Some(on_close), ..self }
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
