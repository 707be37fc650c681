//! The forms in which a loader takes its tables and its seeds.

use std::sync::Arc;

use super::{Batch, TypedTables};
use crate::{ArrayRef, LinkSeeds, NodeSeeds, Result, Seeds, TypedBatch, UnifiedTensor};

/// A loader's tables. Pairs of a name and a table give [`Batch`]es, and [`TypedTables`] give
/// [`TypedBatch`]es.
pub trait IntoTables {
    /// The form of the loader's batches.
    type Batch;

    /// Whether such a batch can hold several types of node or edge.
    #[doc(hidden)]
    const HAS_TYPES: bool;

    #[doc(hidden)]
    fn into_tables(self) -> TypedTables;

    #[doc(hidden)]
    fn present(batch: TypedBatch) -> Self::Batch;
}

impl<Name: Into<String>, T: IntoIterator<Item = (Name, Arc<UnifiedTensor>)>> IntoTables for T {
    type Batch = Batch;
    const HAS_TYPES: bool = false;

    fn into_tables(self) -> TypedTables {
        self.into_iter().fold(TypedTables::new(), |all, (name, table)| all.nodes("", name, table))
    }

    fn present(batch: TypedBatch) -> Batch {
        Batch::of(batch)
    }
}

impl IntoTables for &TypedTables {
    type Batch = TypedBatch;
    const HAS_TYPES: bool = true;

    fn into_tables(self) -> TypedTables {
        self.clone()
    }

    fn present(batch: TypedBatch) -> TypedBatch {
        batch
    }
}

/// A loader's seeds: [`NodeSeeds`], [`LinkSeeds`], or just ids or a mask.
pub trait IntoSeeds {
    /// The seeds.
    ///
    /// See the examples on [`Loader`](crate::Loader).
    ///
    /// # Errors
    /// For ids or a mask, those of [`NodeSeeds::new`].
    fn into_seeds(self) -> Result<Seeds>;
}

impl<'a, T: Into<ArrayRef<'a>>> IntoSeeds for T {
    fn into_seeds(self) -> Result<Seeds> {
        NodeSeeds::new(self).map(Seeds::from)
    }
}

impl IntoSeeds for Seeds {
    fn into_seeds(self) -> Result<Seeds> {
        Ok(self)
    }
}

impl IntoSeeds for NodeSeeds {
    fn into_seeds(self) -> Result<Seeds> {
        Ok(self.into())
    }
}

impl IntoSeeds for LinkSeeds {
    fn into_seeds(self) -> Result<Seeds> {
        Ok(self.into())
    }
}
