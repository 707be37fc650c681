//! Opening a path at a residency, and keeping tables in a store.

pub(crate) mod convert;
mod describe;
mod options;
mod residency;

use std::path::Path;

pub(crate) use describe::{container, describe};
pub use options::OpenOptions;
pub use residency::Residency;

use crate::{Result, UnifiedTensor};

/// Opens one table from a file or a directory, whose format is recognised by content.
///
/// ```no_run
/// use hostgather::{Device, OpenOptions};
///
/// let options = OpenOptions::new().key("features").device(Device::cuda(0));
/// let features = hostgather::open("cora.npz", &options)?;
/// # Ok::<(), hostgather::Error>(())
/// ```
pub fn open(path: impl AsRef<Path>, options: &OpenOptions) -> Result<UnifiedTensor> {
    let container = container(path.as_ref(), &options.read)?;
    residency::settle(&describe(&*container, &options.read)?, options)
}
