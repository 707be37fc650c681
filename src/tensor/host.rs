//! A table in host memory.
#![allow(unsafe_code)]

mod file;
mod frozen;
mod pieces;

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::ptr::NonNull;

pub(crate) use self::frozen::{Frozen, FrozenTable};
pub(crate) use self::pieces::MappedPieces;
use super::{DType, Element, Layout};
use crate::Result;
use crate::error::invalid;
use crate::memory::access::{self, Access, Span};
use crate::memory::{Backing, Buffer, Numa, Pooled, Supply, fallible};
use crate::os::threads;

/// Rows in host memory that is allocated, borrowed or mapped from a file.
///
/// Clones and views share the bytes. To gather from them or write to them, wrap the tensor in a
/// [`UnifiedTensor`](crate::UnifiedTensor). Since any clone may be written through, a tensor lends
/// no slices: it copies out, under a lock that covers every wrapper of the same bytes.
///
/// ```
/// use hostgather::HostTensor;
///
/// let table = HostTensor::from_vec((0..12).collect::<Vec<i32>>(), &[4, 3])?;
/// let corner = table.slice_rows(2..4)?.slice_columns(1..3)?;
/// assert_eq!(corner.to_vec::<i32>()?, [7, 8, 10, 11]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone)]
pub struct HostTensor {
    buffer: Buffer,
    /// Where the first row starts in `buffer`. All of `layout` fits after it.
    offset: usize,
    layout: Layout,
}

impl HostTensor {
    /// Allocates a table of zeros: shareable, on huge pages where the kernel grants them, and with
    /// every page committed, so that a shortage is an [`OutOfMemory`](crate::Error::OutOfMemory)
    /// now and not a signal later.
    ///
    /// See the example on [`build`](Self::build).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for a shape that [`Layout::new`] refuses,
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the table does not fit, and
    /// [`Io`](crate::Error::Io) if the system refuses shared memory for another reason.
    pub fn zeros(shape: &[usize], dtype: DType) -> Result<Self> {
        Self::build(shape, dtype, Numa::default(), |_| Ok(()))
    }

    /// Allocates as [`zeros`](Self::zeros) does, on the given nodes, and has `fill` write the rows
    /// in place before anything else can see them.
    ///
    /// ```
    /// use hostgather::{DType, HostTensor, Numa};
    ///
    /// let sevens = HostTensor::build(&[2, 2], DType::U8, Numa::default(), |bytes| {
    ///     bytes.fill(7);
    ///     Ok(())
    /// })?;
    /// assert_eq!(sevens.copy(Numa::default())?.to_bytes(), [7; 4]);
    /// assert_eq!(HostTensor::zeros(&[2, 2], DType::U8)?.to_bytes(), [0; 4]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`zeros`](Self::zeros), [`InvalidArgument`](crate::Error::InvalidArgument) for a
    /// NUMA node that has no memory, and any that `fill` returns.
    pub fn build(
        shape: &[usize],
        dtype: DType,
        numa: Numa,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        Self::build_in_parts(shape, dtype, numa, |bytes, supply| {
            supply.take_all()?;
            fill(bytes)
        })
    }

    /// Like [`build`](Self::build), but `fill` commits the pages through the `Supply` as it reaches
    /// them.
    pub(crate) fn build_in_parts(
        shape: &[usize],
        dtype: DType,
        numa: Numa,
        fill: impl FnOnce(&mut [u8], &Supply) -> Result<()>,
    ) -> Result<Self> {
        let layout = Layout::new(shape, dtype)?;
        Ok(Self::whole(Buffer::allocate(layout.nbytes(), numa, fill)?, layout))
    }

    /// Takes over a vector's memory, without a copy.
    ///
    /// See the example on [`HostTensor`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless `shape` has at least one axis, and
    /// as many elements as `values`.
    pub fn from_vec<T: Element>(mut values: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = Layout::new(shape, T::DTYPE)?;
        let len = size_of_val(values.as_slice());
        if layout.nbytes() != len {
            return Err(invalid!("{} values do not have the shape {shape:?}", values.len()));
        }
        // SAFETY: the vector becomes the owner. Moving it leaves its elements where they are, and
        // nothing reaches them through it again.
        unsafe { Self::from_raw_parts(values.as_mut_ptr().cast(), len, true, values) }?
            .view(0, layout)
    }

    /// Borrows `len` bytes as a 1-D table of `uint8`, to be shaped with [`view`](Self::view).
    ///
    /// Pass the whole allocation even if only a part is wanted. It is what gets pinned, and CUDA
    /// refuses copies of memory that is only partly pinned.
    ///
    /// ```
    /// use hostgather::{DType, HostTensor, Layout};
    ///
    /// let mut bytes = vec![1u8, 2, 3, 4, 5];
    /// // SAFETY: the vector becomes the owner, and moving it leaves its bytes where they are.
    /// let all = unsafe { HostTensor::from_raw_parts(bytes.as_mut_ptr(), 5, true, bytes) }?;
    /// let table = all.view(1, Layout::new(&[2, 2], DType::U8)?)?;
    /// assert_eq!(table.to_vec::<u8>()?, [2, 3, 4, 5]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `start` is null and `len` is not 0, or
    /// `len` is above `isize::MAX`.
    ///
    /// # Safety
    /// Until the library drops `owner`, which may happen on any thread, the bytes must stay where
    /// they are, initialised, readable, and writable if `writable`. Any access that does not go
    /// through this library must not race with one that does, queued device work included. The
    /// bytes are known by address alone, so access by another mapping of them counts as such.
    pub unsafe fn from_raw_parts(
        start: *mut u8,
        len: usize,
        writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let layout = Layout::new(&[len], DType::U8)?;
        let start = match NonNull::new(start) {
            Some(start) => start,
            None if len == 0 => NonNull::dangling(),
            None => return Err(invalid!("a table of {len} bytes cannot start at null")),
        };
        // SAFETY: this function requires of its caller what `Buffer::borrow` does.
        let buffer = unsafe { Buffer::borrow(start, len, writable, Box::new(owner)) };
        Ok(Self::whole(buffer, layout))
    }

    /// A read-only table in `memory`, which the library has allocated in some process.
    pub(crate) fn attach(
        memory: File,
        layout: Layout,
        membership: Option<Box<dyn Send + Sync>>,
    ) -> Result<Self> {
        Ok(Self::whole(Buffer::attach(memory, layout.extent(), membership)?, layout))
    }

    /// A read-only table in `bytes`.
    pub(crate) fn from_pooled(bytes: Pooled, layout: Layout) -> Result<Self> {
        // SAFETY: the block becomes the owner. Moving it leaves its bytes where they are.
        unsafe { Self::from_raw_parts(bytes.start(), bytes.bytes().len(), false, bytes) }?
            .view(0, layout)
    }

    /// `layout` must fit in `buffer`.
    pub(crate) fn whole(buffer: Buffer, layout: Layout) -> Self {
        Self { buffer, offset: 0, layout }
    }

    /// Some of the same bytes in another layout, starting `offset` bytes after this table does.
    ///
    /// See the example on [`from_raw_parts`](Self::from_raw_parts).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the view would end after this table
    /// does.
    pub fn view(&self, offset: usize, layout: Layout) -> Result<Self> {
        layout.check_fits(offset, self.layout.extent())?;
        Ok(Self { buffer: self.buffer.clone(), offset: self.offset + offset, layout })
    }

    /// A view of some of the rows.
    ///
    /// See the example on [`HostTensor`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the range runs backwards or past the
    /// last row.
    pub fn slice_rows(&self, rows: Range<usize>) -> Result<Self> {
        self.slice(0, rows, self.layout.row_stride())
    }

    /// A view of a range of the second axis, in every row.
    ///
    /// See the example on [`HostTensor`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the table is 1-D, or the range runs
    /// backwards or past the last column.
    pub fn slice_columns(&self, columns: Range<usize>) -> Result<Self> {
        let Some(&count) = self.shape().get(1) else {
            return Err(invalid!("a 1-D table has no columns"));
        };
        self.slice(1, columns, self.layout.row_bytes() / count.max(1))
    }

    fn slice(&self, axis: usize, part: Range<usize>, step: usize) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        if part.start > part.end || part.end > shape[axis] {
            return Err(invalid!("{part:?} is not a range of axis {axis} in shape {shape:?}"));
        }
        shape[axis] = part.len();
        let layout =
            Layout::new(&shape, self.dtype())?.with_row_stride(self.layout.row_stride())?;
        let offset = if layout.nbytes() == 0 { 0 } else { part.start * step };
        self.view(offset, layout)
    }

    /// A contiguous, writable copy in memory that the library allocates.
    ///
    /// See the example on [`build`](Self::build).
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the copy does not fit,
    /// [`InvalidArgument`](crate::Error::InvalidArgument) for a NUMA node that has no memory, and
    /// [`Io`](crate::Error::Io) if the system refuses shared memory, or the space that reading a
    /// sparse file takes. [`Format`](crate::Error::Format) if it maps a file that is damaged.
    pub fn copy(&self, numa: Numa) -> Result<Self> {
        self.prepare_to_read_all()?;
        Self::build(self.shape(), self.dtype(), numa, |bytes| self.try_copy_into(bytes))
    }

    /// The elements in row-major order. `T` must match the table's type.
    ///
    /// See the example on [`HostTensor`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) for another `T`,
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the vector does not fit, and
    /// [`Io`](crate::Error::Io) if reading a sparse file takes space and there is none.
    /// [`Format`](crate::Error::Format) if it maps a file that is damaged.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        T::DTYPE.expect(self.dtype(), "the vector's type")?;
        self.prepare_to_read_all()?;
        let mut values = fallible::zeroed(self.layout.nbytes() / size_of::<T>())?;
        self.try_copy_into(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// The bytes of the rows, without what lies between them.
    ///
    /// See the example on [`build`](Self::build).
    ///
    /// # Panics
    /// If they do not fit in memory. [`to_vec`](Self::to_vec) returns an error instead.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = fallible::zeroed(self.layout.nbytes()).expect("the rows fit in memory");
        self.copy_into(&mut bytes);
        bytes
    }

    fn try_copy_into(&self, out: &mut [u8]) -> Result<()> {
        self.buffer.while_intact(|| {
            self.copy_into(out);
            Ok(())
        })
    }

    /// Passes the elements to `read` under a guard. Returns `None` unless they are `T`, contiguous
    /// and aligned, and also for a sparse file whose holes would take space when read.
    pub(crate) fn with_elements<T: Element>(
        &self,
        read: impl FnOnce(&[T]) -> Result<()>,
    ) -> Option<Result<()>> {
        let (start, len) = (self.as_ptr().cast::<T>(), self.layout.nbytes() / size_of::<T>());
        let is_plain = self.dtype() == T::DTYPE && self.layout.is_contiguous();
        if !is_plain || len == 0 || !start.is_aligned() || self.buffer.reads_take_space() {
            return None;
        }
        Some(access::for_host(&[(self.span(), Access::Read)]).and_then(|_reading| {
            // SAFETY: they are `len` aligned elements, and the guard keeps writers away.
            self.buffer.while_intact(|| read(unsafe { std::slice::from_raw_parts(start, len) }))
        }))
    }

    /// Fills `out`, which is as long as the rows together.
    pub(crate) fn copy_into(&self, out: &mut [u8]) {
        const STRETCH: usize = 4 << 20;
        assert_eq!(out.len(), self.layout.nbytes());
        let _reading = access::read(&self.span());
        // SAFETY: the guard covers the table.
        let copy = |index, stretch: &mut [u8]| unsafe { self.copy_bytes(index * STRETCH, stretch) };
        threads::for_each_chunk(out, STRETCH, copy);
    }

    /// Fills `out` with the bytes of the rows from `at` on, not counting what lies between rows.
    ///
    /// # Safety
    /// A guard must keep the table from changing.
    unsafe fn copy_bytes(&self, mut at: usize, mut out: &mut [u8]) {
        let nbytes = self.layout.nbytes();
        assert!(at + out.len() <= nbytes);
        let (run, stride) = match self.layout.is_contiguous() {
            true => (nbytes, nbytes),
            false => (self.layout.row_bytes(), self.layout.row_stride()),
        };
        while !out.is_empty() {
            let (row, column) = (at / run, at % run);
            let (piece, rest) = out.split_at_mut(out.len().min(run - column));
            // SAFETY: the assertion keeps the piece inside one run of the table, which does not
            // change, and `out` is borrowed mutably, so it is other memory.
            unsafe {
                let source = self.as_ptr().add(row * stride + column);
                source.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len());
            }
            at += piece.len();
            out = rest;
        }
    }

    /// How the rows lie in memory.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The number of rows, followed by the shape of one.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// Whether the table takes writes.
    pub fn is_writable(&self) -> bool {
        self.buffer.is_writable()
    }

    /// Where the bytes live.
    pub fn backing(&self) -> Backing {
        self.buffer.backing()
    }

    /// The first byte of the first row. Access through it bypasses the library's locks.
    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.start().wrapping_add(self.offset)
    }

    /// The whole storage that this is a view of.
    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Whether both are the same view of the same storage.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.buffer.is_same(&other.buffer)
            && self.offset == other.offset
            && self.layout == other.layout
    }

    /// From the start of the first row to the end of the last.
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.as_ptr().addr()..self.as_ptr().addr() + self.layout.extent()
    }

    pub(crate) fn span(&self) -> Span {
        self.buffer.span(self.offset..self.offset + self.layout.extent())
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostTensor({} {:?}, {})", self.dtype(), self.shape(), self.backing())
    }
}
