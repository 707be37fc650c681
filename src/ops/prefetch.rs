//! Reading a disk table's rows ahead of their gather.

use super::arguments::result_shape;
use crate::Result;
use crate::backend::ArrayRef;
use crate::submit::GatherOptions;
use crate::table::UnifiedTensor;

impl UnifiedTensor {
    /// Says which ids a gather will want soon. A table on disk reads their rows into its cache in
    /// the background, from the first id on, up to half of the cache. Others do nothing.
    ///
    /// It is a hint: bad ids and failed reads are left for the gather to report.
    ///
    /// ```
    /// use hostgather::{Bounds, DType, GatherOptions, OpenOptions, Residency};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("x.npy");
    /// hostgather::create_npy(&path, &[1000, 2], DType::F32)?;
    /// let table = hostgather::open(&path, &OpenOptions::new().residency(Residency::Disk))?;
    /// table.prefetch(&[7, 900])?;
    /// table.prefetch_with(&[1007], &GatherOptions::new().bounds(Bounds::Remainder))?;
    /// assert_eq!(table.gather(&[7, 900])?.as_slice::<f32>()?, [0.; 4]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) unless the ids are integers, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless they are contiguous. For a table
    /// on disk, ids on a device are copied to the host, which first raises an
    /// [`IdOutOfRange`](crate::Error::IdOutOfRange) that an earlier call left on the stream.
    pub fn prefetch<'a>(&self, ids: impl Into<ArrayRef<'a>>) -> Result<()> {
        self.prefetch_with(ids, &GatherOptions::new())
    }

    /// Like [`prefetch`](Self::prefetch), with the bounds rule and the stream of `options`.
    ///
    /// See the example on [`prefetch`](Self::prefetch).
    ///
    /// # Errors
    /// Those of [`prefetch`](Self::prefetch).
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
}
