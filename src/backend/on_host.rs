//! Reading an array with the CPU, wherever it is.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Array, ArrayRef, Place, Stream, View};
use crate::memory::Pooled;
use crate::tensor::{Bounds, DType, HostIds, Layout};
use crate::{Error, Result};

/// An array's elements in host memory: where they were, or copied from their device.
pub(crate) struct OnHost<'a> {
    array: &'a View<'a>,
    start: *mut u8,
    _copy: Option<Copy>,
}

// SAFETY: it stands for `&[u8]`. Nothing writes through `start`.
unsafe impl Sync for OnHost<'_> {}

#[expect(dead_code, reason = "it only keeps the bytes alive")]
enum Copy {
    Downloaded(Array),
    Snapshot(Pooled),
}

impl<'a> OnHost<'a> {
    #[inline]
    pub(crate) fn new(array: &'a ArrayRef<'a>, stream: Option<&Stream>) -> Result<Self> {
        let (start, _copy) = match array.view.place {
            Place::Host(start) => (start, None),
            Place::Device(_) => {
                // Copy the gaps between rows too, so that the stride stays valid.
                let extent = Layout::new(&[array.view.extent], DType::U8)?;
                let copy = array.clone().view(0, &extent)?.to_host(stream)?;
                (copy.as_ptr(), Some(Copy::Downloaded(copy)))
            }
        };
        Ok(Self { array: &array.view, start, _copy })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.array.extent
    }

    /// The same elements in memory of their own, for when the original is about to be written.
    pub(crate) fn snapshot(&self) -> Result<Self> {
        let copy = Pooled::take(self.array.extent)?;
        // SAFETY: `self` borrows or owns the whole extent, and the new copy has the same size.
        unsafe { self.start.copy_to_nonoverlapping(copy.start(), self.array.extent) };
        Ok(Self { array: self.array, start: copy.start(), _copy: Some(Copy::Snapshot(copy)) })
    }

    /// One element of a contiguous array.
    #[inline(always)]
    pub(crate) fn read<T: bytemuck::Pod>(&self, index: usize) -> T {
        assert!(index < self.array.extent / size_of::<T>());
        // SAFETY: the assertion keeps the read within the extent, which `self` borrows or owns.
        unsafe { self.start.cast::<T>().add(index).read_unaligned() }
    }

    /// The array as ids into `table`. It must have passed [`View::check_ids`].
    #[inline]
    pub(crate) fn as_ids(&self, table: &Layout, bounds: Bounds) -> HostIds<'_> {
        self.as_ids_at(0..self.array.len(), table.rows(), bounds)
    }

    /// The ids at `positions`. Errors number them from 0, and not from `positions.start`.
    #[inline]
    pub(crate) fn as_ids_at(
        &self,
        positions: Range<usize>,
        table_rows: usize,
        bounds: Bounds,
    ) -> HostIds<'_> {
        let View { dtype, stride, extent, .. } = *self.array;
        assert!(dtype.is_integer() && stride.is_none() && positions.end * dtype.size() <= extent);
        let start = self.start.wrapping_add(positions.start * dtype.size());
        // SAFETY: the assertion keeps them among the contiguous integers that `self` borrows or owns.
        unsafe { HostIds::new(start, positions.len(), dtype, table_rows, bounds) }
    }

    /// The array as the offsets of bags among `ids` ids.
    pub(crate) fn as_offsets(&self, ids: usize) -> HostIds<'_> {
        let View { dtype, stride, .. } = *self.array;
        assert!(dtype.is_integer() && stride.is_none());
        // SAFETY: `self` borrows or owns that many contiguous integers.
        unsafe { HostIds::offsets(self.start, self.array.len(), dtype, ids) }
    }
}

impl View<'_> {
    /// An error unless the array can be ids.
    #[inline]
    pub(crate) fn check_ids(&self) -> Result<()> {
        if !self.dtype.is_integer() {
            let found = self.dtype.name();
            return Err(Error::WrongDType { what: "ids", expected: "integers", found });
        }
        self.contiguous_bytes("ids").map(drop)
    }
}

impl Bounds {
    /// The row that each id names in a table of `table_rows` rows, or -1 if it names none. The
    /// result is `int64` on the host, in the shape of the ids.
    ///
    /// ```
    /// use hostgather::Bounds;
    ///
    /// assert_eq!(Bounds::Raise.rows_of(&[-1, 2], 10)?.as_slice::<i64>()?, [9, 2]);
    /// assert_eq!(Bounds::Zero.rows_of(&[-1, 12], 10)?.as_slice::<i64>()?, [-1, -1]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDType`] unless the ids are integers, [`Error::InvalidArgument`] unless they
    /// are contiguous, and [`Error::IdOutOfRange`] as from a gather.
    pub fn rows_of<'a>(self, ids: impl Into<ArrayRef<'a>>, table_rows: usize) -> Result<Array> {
        let ids = ids.into();
        ids.view.check_ids()?;
        let rows = Array::on_host(ids.view.shape.clone(), DType::I64)?;
        let start = rows.as_ptr().cast::<MaybeUninit<u64>>();
        // SAFETY: the array is new and aligned, and has an element of this size for each id.
        let out = unsafe { std::slice::from_raw_parts_mut(start, ids.view.len()) };
        OnHost::new(&ids, None)?.as_ids_at(0..out.len(), table_rows, self).resolve(0, out)?;
        Ok(rows)
    }
}
