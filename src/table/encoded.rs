//! Tables whose rows are stored narrower than they are read.

use super::UnifiedTensor;
use crate::Result;
use crate::backend::Device;
use crate::error::invalid;
use crate::tensor::{DType, Encoding, HostTensor, Layout};

impl UnifiedTensor {
    /// Wraps rows of bytes that are already encoded, as [`encoded`](Self::encoded) gives them.
    ///
    /// See the example on [`quantize`](Self::quantize).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless `encoded` is `uint8`, with rows as
    /// long as `encoding` makes those of `row_shape`.
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable), as for [`new`](Self::new).
    pub fn from_encoded(
        encoded: HostTensor,
        encoding: Encoding,
        row_shape: &[usize],
        device: Device,
    ) -> Result<Self> {
        Self { device, ..encoded.into() }.decoded_as(encoding, row_shape)?.mapped()
    }

    /// This table of bytes, read as quantised rows.
    pub(crate) fn decoded_as(self, encoding: Encoding, row_shape: &[usize]) -> Result<Self> {
        let layout = Layout::new(&[&[self.len()], row_shape].concat(), DType::F32)?;
        let expected = encoding.encoded_layout(layout.shape())?;
        if (self.dtype(), self.shape()) != (DType::U8, expected.shape()) {
            return Err(invalid!(
                "{encoding} rows of shape {row_shape:?} are stored as uint8 {:?}, not {} {:?}",
                expected.shape(),
                self.dtype(),
                self.shape()
            ));
        }
        Ok(Self { layout, encoding: Some(encoding), ..self })
    }

    /// A quantised table's encoding, and its rows as they are stored.
    pub fn encoded(&self) -> Option<(Encoding, &HostTensor)> {
        self.encoding.zip(self.stored.in_memory())
    }
}
