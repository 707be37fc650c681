//! Arrays as other runtimes describe them: an address, a shape and strides.

use smallvec::SmallVec;

use crate::error::invalid;
use crate::{Array, ArrayMut, ArrayRef, DType, Device, Layout, Result};

/// The length of each axis.
pub type Shape = SmallVec<[usize; 4]>;
/// The bytes from one index of each axis to the next.
pub type Strides = SmallVec<[isize; 4]>;

/// Where an array's elements are. It does not own them or keep them alive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided {
    /// The first element.
    pub start: *mut u8,
    /// The length of each axis.
    pub shape: Shape,
    /// As long as `shape`.
    pub strides: Strides,
    /// The type of the elements.
    pub dtype: DType,
    /// Whose memory `start` is in.
    pub device: Device,
}

// SAFETY: it holds only an address. The functions that dereference it are unsafe, and state their
// own conditions.
unsafe impl Send for Strided {}
// SAFETY: as above.
unsafe impl Sync for Strided {}

impl From<&Array> for Strided {
    #[inline]
    fn from(array: &Array) -> Self {
        Self::compact(array.as_ptr(), array.shape(), array.dtype(), array.device())
    }
}

impl Strided {
    /// An array without gaps. The strides wrap only for a shape that [`Layout`] refuses.
    #[inline]
    pub fn compact(start: *mut u8, shape: &[usize], dtype: DType, device: Device) -> Self {
        let mut strides = Strides::from_elem(dtype.size() as isize, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].wrapping_mul(shape[axis].max(1) as isize);
        }
        Self { start, shape: Shape::from_slice(shape), strides, dtype, device }
    }

    /// The number of elements, saturating at `usize::MAX`.
    #[inline]
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &length| length.saturating_mul(count))
    }

    /// The size of the axes from `first` on, if they leave no gaps. An axis of one element may have
    /// any stride, and producers put anything there.
    #[inline]
    fn compact_bytes_from(&self, first: usize) -> Option<isize> {
        let mut axes = self.shape.iter().zip(&self.strides).skip(first).rev();
        axes.try_fold(self.dtype.size() as isize, |bytes, (&length, &stride)| {
            (length == 1 || stride == bytes).then(|| bytes.saturating_mul(length as isize))
        })
    }

    /// Whether there are no gaps at all.
    #[inline]
    pub fn is_compact(&self) -> bool {
        self.compact_bytes_from(0).is_some() || self.shape.contains(&0)
    }

    /// Whether each row has no gaps, and the rows follow in order without overlapping.
    pub fn has_contiguous_rows(&self) -> bool {
        self.is_compact() || self.compact_bytes_from(1).is_some_and(|row| self.strides[0] >= row)
    }

    /// The array as rows.
    ///
    /// # Errors
    /// It must have an axis, and [contiguous rows](Self::has_contiguous_rows).
    pub fn layout(&self) -> Result<Layout> {
        let Self { shape, strides, dtype, .. } = self;
        let compact = Layout::new(shape, *dtype)?;
        match self.has_contiguous_rows() {
            true if self.is_compact() => Ok(compact),
            true => compact.with_row_stride(strides[0] as usize),
            false => Err(invalid!(
                "an array of shape {shape:?} with strides of {strides:?} bytes does not have \
                 contiguous rows; make it contiguous"
            )),
        }
    }

    /// The array for a call to read.
    ///
    /// # Safety
    /// The elements must meet the terms of [`ArrayRef::from_raw_parts`].
    #[inline]
    pub unsafe fn as_input(&self) -> Result<ArrayRef<'_>> {
        // SAFETY: the caller answers for the elements, and both uses below span exactly those, from
        // the first to the end of the last.
        let raw = |shape: &[usize], dtype| unsafe {
            ArrayRef::from_raw_parts(self.device, self.start, shape, dtype)
        };
        if self.is_compact() {
            return raw(&self.shape, self.dtype);
        }
        let layout = self.layout()?;
        raw(&[layout.extent()], DType::U8)?.view(0, &layout)
    }

    /// The array for a call to fill.
    ///
    /// # Safety
    /// The elements must meet the terms of [`ArrayMut::from_raw_parts`].
    #[inline]
    pub unsafe fn as_output(&self) -> Result<ArrayMut<'_>> {
        // SAFETY: as in `as_input`. A call leaves the gaps between the rows alone.
        let raw = |shape: &[usize], dtype| unsafe {
            ArrayMut::from_raw_parts(self.device, self.start, shape, dtype)
        };
        if self.is_compact() {
            return raw(&self.shape, self.dtype);
        }
        let layout = self.layout()?;
        raw(&[layout.extent()], DType::U8)?.view(0, &layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row_stride(shape: &[usize], strides: &[isize]) -> Option<usize> {
        let compact = Strided::compact(std::ptr::dangling_mut(), shape, DType::F32, Device::CPU);
        let array = Strided { strides: strides.into(), ..compact };
        array.layout().ok().map(|layout| layout.row_stride())
    }

    #[test]
    fn only_rows_may_have_gaps_between_them() {
        assert_eq!(row_stride(&[5, 3], &[12, 4]), Some(12));
        assert_eq!(row_stride(&[5, 3], &[20, 4]), Some(20));
        assert_eq!(row_stride(&[5], &[8]), Some(8));
        for transposed_repeated_or_reversed in [[4, 20], [0, 4], [8, 4], [-12, 4]] {
            assert_eq!(row_stride(&[5, 3], &transposed_repeated_or_reversed), None);
        }
    }

    #[test]
    fn strides_that_lead_nowhere_do_not_matter() {
        assert_eq!(row_stride(&[1, 3, 1], &[-7, 4, 0]), Some(12));
        assert_eq!(row_stride(&[0, 3], &[1, 1]), Some(12));
    }
}
