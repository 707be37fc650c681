//! A new table that is a file from the start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::folder;
use crate::format::npy;
use crate::os::permissions::FileMode;
use crate::os::stop;
use crate::{DType, Error, HostTensor, Layout, Result};

/// The most that one system call reserves, so that a long wait can be interrupted.
const STEP_BYTES: u64 = 64 << 20;

/// Makes a new .npy file of zeros and maps it, so that writes to the table reach the file.
///
/// The file gets all of its disk space now, and can be larger than memory.
///
/// ```
/// use hostgather::{DType, OpenOptions, UnifiedTensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("embeddings.npy");
/// let table = UnifiedTensor::from(hostgather::create_npy(&path, &[1000, 2], DType::F32)?);
/// table.write(&[7], &[1f32, 2.])?;
/// table.flush()?;
///
/// let again = hostgather::open(&path, &OpenOptions::new())?;
/// assert_eq!(again.gather(&[7])?.as_slice::<f32>()?, [1., 2.]);
/// # Ok::<(), hostgather::Error>(())
/// ```
///
/// # Errors
/// [`Error::Io`] if `path` exists or cannot be made, or the disk has too little room.
/// [`Error::InvalidArgument`] for a shape that [`Layout::new`] refuses, or with more axes than a
/// .npy file holds. No new file is left then.
pub fn create_npy(path: impl AsRef<Path>, shape: &[usize], dtype: DType) -> Result<HostTensor> {
    create_npy_with_mode(path.as_ref(), &Layout::new(shape, dtype)?, None)
}

/// Without a `mode`, the umask decides who may use the file.
pub(crate) fn create_npy_with_mode(
    path: &Path,
    layout: &Layout,
    mode: Option<FileMode>,
) -> Result<HostTensor> {
    let header = npy::header(layout.shape(), layout.dtype(), folder::ROWS_OFFSET)?;
    let failed = |error| Error::at("create", path, error);
    let mut file =
        mode.map_or_else(|| File::create_new(path), |mode| mode.create(path)).map_err(failed)?;
    let fill = || {
        let (offset, len) = (header.len() as u64, layout.nbytes() as u64);
        reserve(&file, offset + len, failed)?;
        file.write_all(&header).and_then(|()| file.sync_all()).map_err(failed)?;
        folder::sync(path.parent().unwrap_or(path))?;
        HostTensor::map_file(file, offset, layout.clone(), true)
    };
    fill().inspect_err(|_| _ = fs::remove_file(path))
}

fn reserve(file: &File, len: u64, failed: impl Fn(io::Error) -> Error) -> Result<()> {
    // Asking anyway would fill the disk for a moment, and could make other programs fail.
    let disk = rustix::fs::fstatvfs(file).map_err(|error| failed(error.into()))?;
    if disk.f_blocks > 0 && len > disk.f_bfree.saturating_mul(disk.f_frsize) {
        return Err(failed(Errno::NOSPC.into()));
    }
    for start in (0..len).step_by(STEP_BYTES as usize) {
        stop::check()?;
        let step = STEP_BYTES.min(len - start);
        match rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start, step)) {
            // The file is then sparse, and each write takes its own space first.
            Err(Errno::OPNOTSUPP) => return file.set_len(len).map_err(failed),
            outcome => outcome.map_err(|error| failed(error.into()))?,
        }
    }
    Ok(())
}
