//! Opening a path at a residency, and keeping tables in a store.

mod append;
mod array_file;
#[cfg(feature = "arrow")]
mod arrow;
mod convert;
mod describe;
mod directory;
#[cfg(feature = "csv")]
mod edges;
mod feature_store;
mod folder;
mod id_maps;
mod import;
mod manifest;
mod new_file;
mod options;
mod overlap;
mod quantize;
mod relay;
mod residency;
mod save;
mod served;
mod shards;
mod shared;
mod snapshot;
mod storage;
mod writer;

use std::path::Path;

#[cfg(feature = "arrow")]
pub use arrow::{from_arrow, from_arrow_stream};
pub(crate) use describe::{container, describe};
#[cfg(feature = "cli")]
pub(crate) use directory::{check_matched, stated_nodes};
#[cfg(all(feature = "cli", feature = "csv"))]
pub(crate) use edges::NumberedEdges;
#[cfg(feature = "csv")]
pub use edges::{EdgeOptions, ImportedEdges};
pub use feature_store::FeatureStore;
pub(crate) use folder::ROWS_OFFSET;
#[cfg(feature = "cli")]
pub(crate) use import::Import;
pub use import::ImportOptions;
pub use new_file::create_npy;
pub(crate) use new_file::create_npy_with_mode;
pub use options::OpenOptions;
pub use residency::Residency;
pub(crate) use writer::NewEntry;

use crate::format::Source;
use crate::{Result, UnifiedTensor};

/// Opens one table from a file or a directory, whose format is recognised by content.
///
/// ```
/// use hostgather::{DType, OpenOptions, Residency};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("x.npy");
/// hostgather::create_npy(&path, &[3, 2], DType::F32)?;
/// let table = hostgather::open(&path, &OpenOptions::new().residency(Residency::Load))?;
/// assert_eq!((table.shape(), table.is_writable()), (&[3, 2][..], true));
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// - [`Io`](crate::Error::Io) if a file cannot be opened, read or mapped.
/// - [`Format`](crate::Error::Format) if it is damaged or of no known format, holds several tables
///   and no key was given, or cannot be read as `options` ask, such as in that type or at that
///   residency.
/// - [`MissingKey`](crate::Error::MissingKey) for a key or a column that it lacks.
/// - [`InvalidArgument`](crate::Error::InvalidArgument) for options that are malformed or do not go
///   together, such as `writable` with [`Residency::Load`].
/// - [`OutOfMemory`](crate::Error::OutOfMemory) if the table must be loaded and does not fit.
/// - [`Interrupted`](crate::Error::Interrupted) if the [progress callback](OpenOptions::progress)
///   breaks.
pub fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<UnifiedTensor> {
    open_shards(&[path], options)
}

/// Opens several files as one table, with their rows in the order of `paths`.
///
/// To take the Arrow or Parquet files of a directory in natural order, [`open`] the directory.
///
/// ```
/// use hostgather::{DType, OpenOptions};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let shards = [folder.path().join("a.npy"), folder.path().join("b.npy")];
/// hostgather::create_npy(&shards[0], &[3, 2], DType::F32)?;
/// hostgather::create_npy(&shards[1], &[4, 2], DType::F32)?;
/// assert_eq!(hostgather::open_shards(&shards, &OpenOptions::new())?.shape(), [7, 2]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// Those of [`open`]. [`InvalidArgument`](crate::Error::InvalidArgument) if there are no paths, and
/// [`Format`](crate::Error::Format) if the shards differ in their type, row shape or columns, or
/// one of several is quantised.
pub fn open_shards(paths: &[impl AsRef<Path>], options: &OpenOptions) -> Result<UnifiedTensor> {
    let container = shards::container_of(paths, &options.read)?;
    open_source(&describe(&*container, &options.read)?, options)
}

fn open_source(source: &Source, options: &OpenOptions) -> Result<UnifiedTensor> {
    let id_maps = source.id_maps()?;
    let stored = residency::settle(source, options)?;
    let table = match &source.quantized {
        Some((encoding, layout)) => stored.decoded_as(*encoding, layout.row_shape())?,
        None => stored,
    };
    table.with_id_maps(id_maps)
}
