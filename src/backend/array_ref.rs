//! Borrowed arrays: the ids, the values and the outputs that calls are given.

use std::fmt;
use std::ops::Range;

use super::first_user::forked;
use super::interface::DeviceAddress;
use super::runtime::{DeviceMemory, Queue};
use super::{Array, Device, Stream, registry};
use crate::Result;
use crate::error::invalid;
use crate::memory::access::overlap;
use crate::os::fork::ProcessBound;
use crate::tensor::{DType, Element, Layout, Shape, byte_size};

/// An array to read, on the host or on a device.
///
/// Calls take anything that converts to one: `&[T]`, `&[T; N]`, `&Vec<T>` or `&Array`.
///
/// ```
/// use hostgather::{Array, ArrayRef, DType, Device, Layout};
///
/// let ids = [0i32, 1, 2, 3];
/// let start = ids.as_ptr().cast();
/// // SAFETY: `ids` holds four `i32`, and outlives the borrow unchanged.
/// let all = unsafe { ArrayRef::from_raw_parts(Device::CPU, start, &[4], DType::I32) }?;
/// let last_two = all.view(8, &Layout::new(&[2], DType::I32)?)?.reshape(&[1, 2])?;
/// let copy = Array::copy_of(last_two, Device::CPU)?;
/// assert_eq!((copy.shape(), copy.as_slice::<i32>()?), (&[1, 2][..], &[2, 3][..]));
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ArrayRef<'a> {
    pub(crate) view: View<'a>,
}

/// An array to fill, on the host or on a device.
///
/// Calls take anything that converts to one: `&mut [T]`, `&mut Vec<T>` or `&mut Array`.
///
/// ```
/// use hostgather::{ArrayMut, DType, Device, GatherOptions, HostTensor, Layout, UnifiedTensor};
///
/// let table = UnifiedTensor::from(HostTensor::from_vec(vec![7u8, 8], &[2, 1])?);
/// let (mut out, options) = ([0u8; 4], GatherOptions::new());
/// table.gather_into(&[0; 4], ArrayMut::from(&mut out).reshape(&[4, 1])?, &options)?;
///
/// // SAFETY: `out` holds four bytes, which nothing else touches until the gather is over.
/// let all = unsafe { ArrayMut::from_raw_parts(Device::CPU, out.as_mut_ptr(), &[4], DType::U8) }?;
/// let every_other = Layout::new(&[2, 1], DType::U8)?.with_row_stride(2)?;
/// table.gather_into(&[1, 1], all.view(0, &every_other)?, &options)?;
/// assert_eq!(out, [8, 7, 8, 7]);
/// # Ok::<(), hostgather::Error>(())
/// ```
#[derive(Debug)]
pub struct ArrayMut<'a> {
    pub(crate) view: View<'a>,
}

#[derive(Clone)]
pub(crate) struct View<'a> {
    pub place: Place<'a>,
    pub dtype: DType,
    pub shape: Shape,
    /// The stride of the first axis in bytes, or `None` if the array is contiguous.
    pub stride: Option<usize>,
    /// Bytes from the first element to the end of the last, all of them borrowed.
    pub extent: usize,
}

// SAFETY: a view stands for `&[u8]` or `&mut [u8]`, as its wrapper does, or for a borrowed `Array`.
unsafe impl Send for View<'_> {}
// SAFETY: as above; nothing writes through a shared reference to a wrapper.
unsafe impl Sync for View<'_> {}

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Host(*mut u8),
    Device(DevicePlace<'a>),
}

#[derive(Clone, Copy)]
pub(crate) struct DevicePlace<'a> {
    pub device: Device,
    pub address: DeviceAddress,
    /// `None` for another runtime's memory.
    pub owner: Option<&'a ProcessBound<DeviceMemory>>,
}

impl<'a> Place<'a> {
    #[inline]
    pub(crate) fn on_device(self) -> Option<DevicePlace<'a>> {
        match self {
            Self::Host(_) => None,
            Self::Device(place) => Some(place),
        }
    }
}

impl<'a> DevicePlace<'a> {
    /// The library's allocation that holds the array, or `None` for another runtime's memory.
    pub(crate) fn memory(&self) -> Result<Option<&'a DeviceMemory>> {
        let reach = |owner: &'a ProcessBound<_>| owner.get().ok_or_else(|| forked(self.device));
        self.owner.map(reach).transpose()
    }
}

impl<'a> View<'a> {
    #[inline]
    pub(super) fn contiguous(place: Place<'a>, shape: Shape, dtype: DType, extent: usize) -> Self {
        Self { place, dtype, shape, stride: None, extent }
    }

    #[inline]
    fn of_slice<T: Element>(start: *mut T, len: usize) -> Self {
        let shape = Shape::from_slice(&[len]);
        Self::contiguous(Place::Host(start.cast()), shape, T::DTYPE, len * size_of::<T>())
    }

    #[inline]
    fn foreign(device: Device, start: *mut u8, shape: &[usize], dtype: DType) -> Result<Self> {
        let extent = byte_size(shape, dtype)?;
        if start.is_null() && extent > 0 {
            return Err(invalid!("an array of shape {shape:?} cannot start at null"));
        }
        let address = DeviceAddress { base: start.addr() as u64, offset: 0 };
        let place = match device.is_cpu() {
            true if extent == 0 => Place::Host(std::ptr::dangling_mut()),
            true => Place::Host(start),
            false => Place::Device(DevicePlace { device, address, owner: None }),
        };
        Ok(Self::contiguous(place, Shape::from_slice(shape), dtype, extent))
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.place.on_device().map_or(Device::CPU, |place| place.device)
    }

    /// The number of elements.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    #[inline]
    pub(crate) fn contiguous_bytes(&self, what: &str) -> Result<usize> {
        match self.stride {
            None => Ok(self.extent),
            Some(_) => Err(invalid!("{what} must be contiguous")),
        }
    }

    /// The range of bytes that the array spans: addresses or, on a device without pointers, offsets
    /// within its allocation.
    #[inline]
    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = match self.place {
            Place::Host(start) => start.addr(),
            Place::Device(place) if place.device.has_pointers() => place.address.pointer() as usize,
            Place::Device(place) => place.address.offset,
        };
        start..start + self.extent
    }

    /// Whether the two have a byte in common.
    #[inline]
    pub(crate) fn overlaps(&self, other: &View<'_>) -> bool {
        let space = |view: &View<'_>| {
            let place = view.place.on_device()?;
            Some((place.device, (!place.device.has_pointers()).then_some(place.address.base)))
        };
        overlap(&self.addresses(), &other.addresses()) && space(self) == space(other)
    }

    /// Fails unless the elements are aligned as a kernel needs.
    pub(crate) fn check_aligned(&self, what: &str) -> Result<()> {
        let (dtype, size) = (self.dtype, self.dtype.size().min(8));
        match (self.addresses().start | self.stride.unwrap_or(0)).is_multiple_of(size) {
            true => Ok(()),
            false => Err(invalid!("{dtype} {what} on a device must be aligned to {size} bytes")),
        }
    }

    fn reshape(self, shape: &[usize]) -> Result<Self> {
        if byte_size(shape, self.dtype)? != self.contiguous_bytes("an array to reshape")? {
            return Err(invalid!("shape {:?} cannot become {shape:?}", &self.shape[..]));
        }
        Ok(Self { shape: shape.into(), ..self })
    }

    fn part(self, offset: usize, layout: &Layout) -> Result<Self> {
        layout.check_fits(offset, self.extent)?;
        let place = match self.place {
            Place::Host(start) => Place::Host(start.wrapping_add(offset)),
            Place::Device(place) => {
                Place::Device(DevicePlace { address: place.address.plus(offset), ..place })
            }
        };
        Ok(Self {
            place,
            dtype: layout.dtype(),
            shape: layout.shape().into(),
            stride: (!layout.is_contiguous()).then(|| layout.row_stride()),
            extent: layout.extent(),
        })
    }
}

impl ArrayRef<'_> {
    /// Borrows a contiguous array from another runtime.
    ///
    /// See the example on [`ArrayRef`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `start` is null and the array is not
    /// empty, or the shape needs more than `isize::MAX` bytes.
    ///
    /// # Safety
    /// `start` must point to that array in the memory of `device`. It must stay there, unchanged,
    /// while this value lives and, on a device, until the work of the calls that were given it has
    /// run. Its contents must be ready by the time that those calls' streams reach that work.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: Device,
        start: *const u8,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        View::foreign(device, start.cast_mut(), shape, dtype).map(|view| Self { view })
    }

    /// The same elements in another shape.
    ///
    /// See the example on [`ArrayRef`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the array is contiguous and
    /// `shape` has as many elements.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.view.reshape(shape).map(|view| Self { view })
    }

    /// Some of the same bytes in another layout, starting `offset` bytes in.
    ///
    /// See the example on [`ArrayRef`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the view would end after this array
    /// does.
    pub fn view(self, offset: usize, layout: &Layout) -> Result<Self> {
        self.view.part(offset, layout).map(|view| Self { view })
    }

    /// A copy on the host, made after the work on `stream`.
    pub(crate) fn to_host(&self, stream: Option<&Stream>) -> Result<Array> {
        let Place::Device(place) = self.view.place else {
            return Array::copy_of(self.clone(), Device::CPU);
        };
        self.view.contiguous_bytes("an array to copy")?;
        let (memory, context) = (place.memory()?, registry::context(place.device)?);
        let elsewhere = stream.filter(|stream| stream.device() != place.device);
        // Another runtime's array is ready only when the call's stream gets here.
        elsewhere.filter(|_| memory.is_none()).map_or(Ok(()), Stream::synchronize)?;
        let queue = Queue::new(&context, stream.filter(|_| elsewhere.is_none()))?;
        queue.refuse_capture("copying to the host")?;
        let mut copy = Array::on_host(self.view.shape.clone(), self.view.dtype)?;
        // SAFETY: the view borrows as many bytes of this device's memory as the copy has.
        unsafe { queue.download(place.address, memory, copy.as_bytes_mut()?) }?;
        Ok(copy)
    }
}

impl ArrayMut<'_> {
    /// Borrows a contiguous array from another runtime. For rows with gaps between them, borrow
    /// their whole extent as bytes and take a [`view`](Self::view).
    ///
    /// See the example on [`ArrayMut`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `start` is null and the array is not
    /// empty, or the shape needs more than `isize::MAX` bytes.
    ///
    /// # Safety
    /// `start` must point to that array, writable, in the memory of `device`. It must stay there,
    /// and nothing else may touch the elements, while this value lives and, on a device, until the
    /// work of the call that was given it has run.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: Device,
        start: *mut u8,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        View::foreign(device, start, shape, dtype).map(|view| Self { view })
    }

    /// The same elements in another shape.
    ///
    /// See the example on [`ArrayMut`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless the array is contiguous and
    /// `shape` has as many elements.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.view.reshape(shape).map(|view| Self { view })
    }

    /// Some of the same bytes in another layout, starting `offset` bytes in.
    ///
    /// See the example on [`ArrayMut`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the view would end after this array
    /// does.
    pub fn view(self, offset: usize, layout: &Layout) -> Result<Self> {
        self.view.part(offset, layout).map(|view| Self { view })
    }
}

impl<'a, T: Element> From<&'a [T]> for ArrayRef<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        let view = View::of_slice(values.as_ptr().cast_mut(), values.len());
        Self { view }
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for ArrayRef<'a> {
    fn from(values: &'a [T; N]) -> Self {
        values.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for ArrayRef<'a> {
    fn from(values: &'a Vec<T>) -> Self {
        values.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ArrayMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        let view = View::of_slice(values.as_mut_ptr(), values.len());
        Self { view }
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for ArrayMut<'a> {
    fn from(values: &'a mut [T; N]) -> Self {
        values.as_mut_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ArrayMut<'a> {
    fn from(values: &'a mut Vec<T>) -> Self {
        values.as_mut_slice().into()
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.dtype, &self.shape[..], self.device())
    }
}
