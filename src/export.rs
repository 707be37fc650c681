//! Handing rows to another library by DLPack.

use std::ptr::NonNull;

use crate::binding::{Refusal, Strided};
use crate::dlpack::Versioned;
use crate::{Array, Error, Result};

impl Array {
    /// The array as a DLPack `DLManagedTensorVersioned`, without a copy.
    ///
    /// The tensor owns the array. Whoever takes it calls its deleter once, on any thread. For an
    /// array on a device, first give the consumer's stream to [`use_on`](Self::use_on).
    ///
    /// ```
    /// use hostgather::{HostTensor, UnifiedTensor};
    ///
    /// let table = UnifiedTensor::from(HostTensor::from_vec(vec![1f32, 2., 3., 4.], &[2, 2])?);
    /// let managed = table.gather(&[1])?.into_dlpack()?.as_ptr();
    /// // SAFETY: the tensor is live until its deleter is called, and holds `float32`.
    /// unsafe {
    ///     let tensor = &(*managed).tensor;
    ///     assert_eq!(std::slice::from_raw_parts(tensor.shape, 2), [1, 2]);
    ///     assert_eq!(*tensor.data.cast::<[f32; 2]>(), [3., 4.]);
    ///     (*managed).deleter.unwrap()(managed);
    /// }
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless the array is on the host or on a CUDA device.
    pub fn into_dlpack(self) -> Result<NonNull<Versioned>> {
        let refused =
            |(Refusal::Type(why) | Refusal::Description(why))| Error::InvalidArgument(why);
        Strided::from(&self).to_dlpack(0, || self).map_err(refused)
    }
}
