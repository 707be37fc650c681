//! Arrays that the caller owns.

use std::fmt;

use super::interface::DeviceAddress;
use super::runtime::{DeviceMemory, Queue};
use super::{ArrayMut, ArrayRef, Device, DevicePlace, Place, Stream, View, registry};
use crate::Result;
use crate::error::invalid;
use crate::memory::{Pooled, PooledPart, fallible};
use crate::os::fork::ProcessBound;
use crate::tensor::{DType, Element, Shape, byte_size};

/// A contiguous array on the host or on a device: what a gather returns, and how ids get onto a
/// device.
///
/// Its memory comes from a pool and goes back on drop. On a device the library orders its own uses
/// across streams, so an array may be passed to any call, or dropped, while its work is queued.
///
/// ```
/// use hostgather::{Array, DType, Device};
///
/// let ids = Array::copy_of(&[3i64, 0], Device::CPU)?;
/// assert_eq!(ids.as_slice::<i64>()?, [3, 0]);
///
/// let mut mask = Array::empty(&[2], DType::U8, Device::CPU)?;
/// mask.as_bytes_mut()?.fill(1);
/// assert_eq!(mask.as_bytes()?, [1, 1]);
/// assert_eq!(mask.to_vec::<u8>()?, [1, 1]);
/// # Ok::<(), hostgather::Error>(())
/// ```
pub struct Array {
    storage: Storage,
    dtype: DType,
    shape: Shape,
    nbytes: usize,
}

enum Storage {
    Host(Pooled),
    HostPart(PooledPart),
    Device {
        device: Device,
        /// Kept outside `memory` so that a forked child can still print and pass the array.
        address: DeviceAddress,
        memory: Box<ProcessBound<DeviceMemory>>,
    },
}

impl Array {
    /// An array whose elements have no particular values.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the shape needs more than `isize::MAX`
    /// bytes, [`OutOfMemory`](crate::Error::OutOfMemory) if it does not fit, and
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable) if `device` is not present.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        if device.is_cpu() {
            return Self::on_host(shape.into(), dtype);
        }
        let context = registry::context(device)?;
        Self::on_device(shape.into(), dtype, &Queue::new(&context, None)?)
    }

    /// A copy of contiguous data, on `device`. Between two devices it goes through the host.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) unless `data` is contiguous,
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the copy does not fit, and
    /// [`DeviceUnavailable`](crate::Error::DeviceUnavailable) if `device` is not present.
    pub fn copy_of<'a>(data: impl Into<ArrayRef<'a>>, device: Device) -> Result<Self> {
        let data = data.into();
        let Place::Host(source) = data.view.place else {
            return Self::copy_of(&data.to_host(None)?, device);
        };
        let nbytes = data.view.contiguous_bytes("the data")?;
        if device.is_cpu() {
            let array = Self::on_host(data.view.shape, data.view.dtype)?;
            // SAFETY: `data` borrows `nbytes` bytes, and the new array has the same size.
            unsafe { source.copy_to_nonoverlapping(array.as_ptr(), nbytes) };
            return Ok(array);
        }
        let context = registry::context(device)?;
        let queue = Queue::new(&context, None)?;
        queue.refuse_capture("copying an array")?;
        let array = Self::on_device(data.view.shape, data.view.dtype, &queue)?;
        let place = array.view().place.on_device().expect("made on the device");
        // SAFETY: `data` borrows that many contiguous bytes, which nothing changes meanwhile.
        let bytes = unsafe { std::slice::from_raw_parts(source, nbytes) };
        queue.upload_bytes(bytes, place.memory()?.expect("the library's own"), 0)?;
        Ok(array)
    }

    #[inline]
    pub(crate) fn on_host(shape: Shape, dtype: DType) -> Result<Self> {
        let nbytes = byte_size(&shape, dtype)?;
        let storage = Storage::Host(Pooled::take(nbytes)?);
        Ok(Self { storage, dtype, shape, nbytes })
    }

    pub(crate) fn on_device(shape: Shape, dtype: DType, queue: &Queue<'_>) -> Result<Self> {
        let nbytes = byte_size(&shape, dtype)?;
        let memory = DeviceMemory::take(queue, nbytes)?;
        let storage = Storage::Device {
            device: queue.context().device(),
            address: memory.address(),
            memory: Box::new(ProcessBound::new(memory)),
        };
        Ok(Self { storage, dtype, shape, nbytes })
    }

    /// Cuts a new array on the host into arrays of these numbers of rows, without a copy.
    pub(crate) fn split_rows(self, lens: &[usize]) -> impl Iterator<Item = Self> {
        let Self { storage: Storage::Host(memory), dtype, shape, nbytes } = self else {
            panic!("only a whole array on the host can be split");
        };
        let row_bytes = nbytes / shape[0].max(1);
        let parts = PooledPart::split(memory, lens.iter().map(move |len| len * row_bytes));
        parts.zip(lens).map(move |(part, &len)| {
            let mut shape = shape.clone();
            shape[0] = len;
            Self { storage: Storage::HostPart(part), dtype, shape, nbytes: len * row_bytes }
        })
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        match self.storage {
            Storage::Host(_) | Storage::HostPart(_) => Device::CPU,
            Storage::Device { device, .. } => device,
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of the elements together, in bytes.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// The bytes of an array that is on the host.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if it is on a device.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        match &self.storage {
            Storage::Host(memory) => Ok(memory.bytes()),
            Storage::HostPart(memory) => Ok(memory.bytes()),
            Storage::Device { device, .. } => Err(not_on_host(*device)),
        }
    }

    /// The bytes of an array that is on the host, for writing.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if it is on a device.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        match &mut self.storage {
            Storage::Host(memory) => Ok(memory.bytes_mut()),
            Storage::HostPart(memory) => Ok(memory.bytes_mut()),
            Storage::Device { device, .. } => Err(not_on_host(*device)),
        }
    }

    /// The elements of an array that is on the host. `T` must match its type.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) for another `T`, and
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the array is on a device.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        T::DTYPE.expect(self.dtype, "the slice's type")?;
        self.as_bytes().map(bytemuck::cast_slice)
    }

    /// A copy of the elements, waiting for them if they are on a device. `T` must match their type.
    ///
    /// See the example on [`Array`].
    ///
    /// # Errors
    /// [`WrongDType`](crate::Error::WrongDType) for another `T`,
    /// [`OutOfMemory`](crate::Error::OutOfMemory) if the host has no room, and
    /// [`Driver`](crate::Error::Driver) if the copy from a device fails.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match self.storage {
            Storage::Host(_) | Storage::HostPart(_) => {
                fallible::collect(self.as_slice()?.iter().copied())
            }
            Storage::Device { .. } => Self::copy_of(self, Device::CPU)?.to_vec(),
        }
    }

    /// The address of the first element, in the memory of [`device`](Self::device).
    ///
    /// Call [`use_on`](Self::use_on) before queuing work of your own on it.
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.storage {
            Storage::Host(memory) => memory.start(),
            Storage::HostPart(memory) => memory.start(),
            Storage::Device { address, .. } => {
                std::ptr::without_provenance_mut(address.pointer() as usize)
            }
        }
    }

    /// Prepares the array for work that the caller queues on `stream`: the stream waits for the
    /// contents, and once the array is dropped its memory is not reused until that work has run.
    /// For an array on the host it does nothing.
    ///
    /// A stream from [`Stream::from_raw`] may be gone by then, so memory that was used on one is
    /// not reused at once. When 32 such arrays or 256 MiB have piled up, the next allocation
    /// records an event over all the device's streams, which a graph capture in progress does not
    /// survive. CUDA does that without waiting if its driver has `cuCtxRecordEvent`; elsewhere the
    /// host waits for the whole device.
    ///
    /// See the example on [`Backend`](crate::Backend).
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `stream` is another device's, and
    /// [`Capturing`](crate::Error::Capturing) if it is capturing a graph.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        let memory = self.view().place.on_device().map(|place| place.memory()).transpose()?;
        memory.flatten().map_or(Ok(()), |memory| memory.lend(stream))
    }

    /// Queues a copy into another runtime's array on the same CUDA device.
    ///
    /// Unlike after [`use_on`](Self::use_on), the memory can be reused as soon as the copy has run.
    #[doc(hidden)]
    pub fn copy_into<'a>(&self, out: impl Into<ArrayMut<'a>>, stream: &Stream) -> Result<()> {
        let (from, to) = (self.view(), out.into().view);
        let places = from.place.on_device().zip(to.place.on_device());
        let (from, to) = match places {
            Some((a, b)) if a.device == b.device && to.contiguous_bytes("out")? == self.nbytes => {
                (a, b)
            }
            _ => return Err(invalid!("{from:?} cannot be copied into {to:?}")),
        };
        let context = registry::context(from.device)?;
        let _entered = context.enter()?;
        let queue = Queue::new(&context, Some(stream))?;
        queue.refuse_capture("copying an array")?;
        if self.nbytes == 0 {
            return Ok(());
        }
        // SAFETY: both sides hold `nbytes`, and `out` is borrowed mutably, so it is other memory.
        let copy = || unsafe {
            context.accelerator().copy(from.address, to.address, self.nbytes, queue.raw())
        };
        queue.fenced(&[from.memory()?, to.memory()?], copy).map(drop)
    }

    #[inline]
    fn view(&self) -> View<'_> {
        let place = match &self.storage {
            Storage::Host(memory) => Place::Host(memory.start()),
            Storage::HostPart(memory) => Place::Host(memory.start()),
            Storage::Device { device, address, memory } => Place::Device(DevicePlace {
                device: *device,
                address: *address,
                owner: Some(memory),
            }),
        };
        View::contiguous(place, self.shape.clone(), self.dtype, self.nbytes)
    }
}

fn not_on_host(device: Device) -> crate::Error {
    invalid!("the array is on {device}; copy it to the host with to_vec or Array::copy_of")
}

impl<'a> From<&'a Array> for ArrayRef<'a> {
    #[inline]
    fn from(array: &'a Array) -> Self {
        Self { view: array.view() }
    }
}

impl<'a> From<&'a mut Array> for ArrayMut<'a> {
    #[inline]
    fn from(array: &'a mut Array) -> Self {
        Self { view: array.view() }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({} {:?}, {})", self.dtype, self.shape(), self.device())
    }
}
