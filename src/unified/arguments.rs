//! Checks and conversions that gathers and writes share.
#![allow(unsafe_code)]

use super::UnifiedTensor;
use super::direct::Ids;
use crate::backend::interface::DeviceIds;
use crate::backend::{Array, ArrayRef, Device, Place, Stream, View};
use crate::error::invalid;
use crate::tensor::{Bounds, DType, HostIds, Layout, Shape};
use crate::{Error, Result};

/// Checks that `ids` can be ids, and returns the shape of the rows that they name.
#[inline]
pub(super) fn result_shape(table: &Layout, ids: &View<'_>) -> Result<Shape> {
    if !ids.dtype.is_integer() {
        return Err(Error::WrongDType {
            what: "ids",
            expected: "integers",
            found: ids.dtype.name(),
        });
    }
    ids.contiguous_bytes("ids")?;
    let mut shape = ids.shape.clone();
    shape.extend_from_slice(table.row_shape());
    Ok(shape)
}

/// Checks that `rows` has one of the table's rows, as `dtype`, for each of `ids`, and returns their stride.
///
/// A flat array of the right length will do, so that a plain slice needs no reshaping.
#[inline]
pub(super) fn stride_of(
    table: &Layout,
    dtype: DType,
    ids: &View<'_>,
    rows: &View<'_>,
    what: &'static str,
) -> Result<usize> {
    let shape = result_shape(table, ids)?;
    rows.dtype.expect(dtype, what)?;
    let elements = shape.iter().try_fold(1, |count: usize, &axis| count.checked_mul(axis));
    let is_flat = rows.shape.len() == 1 && rows.stride.is_none() && elements == Some(rows.len());
    if rows.shape != shape && !is_flat {
        return Err(invalid!("{what} must have shape {:?}, not {:?}", &shape[..], &rows.shape[..]));
    }
    match rows.stride {
        None => Ok(table.row_elements() * dtype.size()),
        Some(stride) if ids.shape.len() == 1 => Ok(stride),
        Some(_) => Err(invalid!("{what} must be contiguous unless the ids are 1-D")),
    }
}

/// An error unless a kernel can address the elements of `array`.
pub(super) fn check_aligned(array: &View<'_>, what: &str) -> Result<()> {
    let (dtype, size) = (array.dtype, array.dtype.size().min(8));
    match (array.addresses().start | array.stride.unwrap_or(0)).is_multiple_of(size) {
        true => Ok(()),
        false => Err(invalid!("{dtype} {what} on a device must be aligned to {size} bytes")),
    }
}

/// The ids as a kernel on `device` reads them, if that is where they are.
pub(super) fn ids_on<'a>(
    device: Device,
    ids: &ArrayRef<'a>,
    bounds: Bounds,
) -> Result<Option<Ids<'a>>> {
    let Some(place) = ids.view.place.on_device().filter(|place| place.device == device) else {
        return Ok(None);
    };
    check_aligned(&ids.view, "ids")?;
    let raw =
        DeviceIds { address: place.address, count: ids.view.len(), dtype: ids.view.dtype, bounds };
    Ok(Some(Ids { raw, memory: place.memory()? }))
}

/// An array's elements in host memory: where they were, or copied from their device.
pub(super) struct OnHost<'a> {
    array: &'a View<'a>,
    start: *mut u8,
    _copy: Option<Array>,
}

impl<'a> OnHost<'a> {
    #[inline]
    pub(super) fn new(array: &'a ArrayRef<'a>, stream: Option<&Stream>) -> Result<Self> {
        let (start, _copy) = match array.view.place {
            Place::Host(start) => (start, None),
            Place::Device(_) => {
                // The gaps come too, so that the stride still holds.
                let extent = Layout::new(&[array.view.extent], DType::U8)?;
                let copy = array.clone().view(0, &extent)?.to_host(stream)?;
                (copy.as_ptr(), Some(copy))
            }
        };
        Ok(Self { array: &array.view, start, _copy })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    /// The array as ids into `table`. It must have passed [`result_shape`].
    #[inline]
    pub(super) fn as_ids(&self, table: &Layout, bounds: Bounds) -> HostIds<'_> {
        let View { dtype, stride, .. } = *self.array;
        assert!(dtype.is_integer() && stride.is_none());
        // SAFETY: `self` borrows or owns that many contiguous integers.
        unsafe { HostIds::new(self.start, self.array.len(), dtype, table.rows(), bounds) }
    }
}

impl UnifiedTensor {
    /// Makes `array` readable by the CPU. If it is on a device, this is a call on `stream`, and so
    /// first raises what an earlier gather left there.
    #[inline]
    pub(super) fn bring_to_host<'a>(
        &self,
        array: &'a ArrayRef<'a>,
        stream: Option<&Stream>,
    ) -> Result<OnHost<'a>> {
        if let Place::Device(place) = array.view.place {
            let link = self.link(place.device)?;
            let queue = link.queue(stream)?;
            queue.refuse_capture("copying to the host")?;
            link.raise_earlier(&queue)?;
        }
        OnHost::new(array, stream)
    }
}
