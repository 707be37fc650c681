//! Any strided array together with what keeps it alive: the one form in which arrays cross between
//! the frameworks and the crate.
#![allow(unsafe_code)]

use hostgather::{ArrayMut, ArrayRef, DType, Device, HostTensor, Layout, Stream};
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::call::{detached, exception, parse};
use crate::{dlpack, ndarray};

pub type Shape = SmallVec<[usize; 4]>;
/// In bytes.
pub type Strides = SmallVec<[isize; 4]>;

/// An array that any framework can take with its `from_dlpack`.
#[pyclass(frozen, weakref, module = "hostgather._native")]
pub struct Array {
    pub start: *mut u8,
    pub shape: Shape,
    pub strides: Strides,
    pub dtype: DType,
    pub device: Device,
    pub writable: bool,
    /// Keeps every element that the fields above describe where it is.
    pub owner: Owner,
}

// SAFETY: `start` is only an address of memory that `owner` keeps, and owners may be shared and
// dropped on any thread; DLPack asks that of its producers.
unsafe impl Send for Array {}
// SAFETY: as above; no field changes after construction.
unsafe impl Sync for Array {}

pub enum Owner {
    Rows(hostgather::Array),
    Table { _table: HostTensor },
    Producer { _tensor: dlpack::Imported },
    Python { _object: Py<PyAny> },
}

/// The strides of an array with no gaps. They wrap only for a shape that the crate then refuses.
pub fn compact_strides(shape: &[usize], dtype: DType) -> Strides {
    let mut strides = Strides::from_elem(dtype.size() as isize, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis].max(1) as isize);
    }
    strides
}

impl From<hostgather::Array> for Array {
    #[inline]
    fn from(rows: hostgather::Array) -> Self {
        Self {
            start: rows.as_ptr(),
            shape: rows.shape().into(),
            strides: compact_strides(rows.shape(), rows.dtype()),
            dtype: rows.dtype(),
            device: rows.device(),
            writable: true,
            owner: Owner::Rows(rows),
        }
    }
}

impl Array {
    pub fn of_table(table: HostTensor, writable: bool) -> Self {
        let mut strides = compact_strides(table.shape(), table.dtype());
        strides[0] = table.layout().row_stride() as isize;
        Self {
            start: table.as_ptr(),
            shape: table.shape().into(),
            strides,
            dtype: table.dtype(),
            device: Device::CPU,
            writable: writable && table.is_writable(),
            owner: Owner::Table { _table: table },
        }
    }

    /// Whether the axes from `first` on leave no gaps. An axis of one element may have any stride.
    pub fn is_compact_from(&self, first: usize) -> bool {
        let compact = compact_strides(&self.shape, self.dtype);
        let fits = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == compact[axis];
        self.shape.contains(&0) || (first..self.shape.len()).all(fits)
    }

    /// The array as rows, and the bytes from the start of the first to the end of the last.
    pub fn rows(&self) -> PyResult<(Layout, usize)> {
        let compact = Layout::new(&self.shape, self.dtype).map_err(exception)?;
        if self.is_compact_from(0) {
            return Ok((compact.clone(), compact.nbytes()));
        }
        if !self.has_contiguous_rows() {
            let (shape, strides) = (&self.shape, &self.strides);
            return Err(PyValueError::new_err(format!(
                "an array of shape {shape:?} with strides of {strides:?} bytes does not have \
                 contiguous rows; make it contiguous"
            )));
        }
        let layout = compact.with_row_stride(self.strides[0] as usize).map_err(exception)?;
        let extent = layout.extent();
        Ok((layout, extent))
    }

    /// The array for the crate to read.
    ///
    /// # Safety
    /// On a device it must be kept alive until the work that is given it has run.
    pub unsafe fn as_input(&self) -> PyResult<ArrayRef<'_>> {
        // SAFETY: `owner` keeps the elements while `self` is borrowed, and the caller from then on.
        let raw = |shape: &[usize], dtype| unsafe {
            ArrayRef::from_raw_parts(self.device, self.start, shape, dtype)
        };
        let input = match &self.owner {
            Owner::Rows(rows) => Ok(rows.into()),
            _ if self.is_compact_from(0) => raw(&self.shape, self.dtype),
            _ => {
                let (layout, extent) = self.rows()?;
                raw(&[extent], DType::U8).and_then(|bytes| bytes.view(0, &layout))
            }
        };
        input.map_err(exception)
    }

    /// The array for the crate to fill.
    ///
    /// # Safety
    /// As for [`Self::as_input`].
    pub unsafe fn as_output(&self) -> PyResult<ArrayMut<'_>> {
        if !self.writable {
            return Err(PyValueError::new_err("out is read-only"));
        }
        // SAFETY: as in `as_input`, and it is writable. As with any `out=` in Python, keeping other
        // threads away from it is left to the program.
        let raw = |shape: &[usize], dtype| unsafe {
            ArrayMut::from_raw_parts(self.device, self.start, shape, dtype)
        };
        if self.is_compact_from(0) {
            return raw(&self.shape, self.dtype).map_err(exception);
        }
        let (layout, extent) = self.rows()?;
        raw(&[extent], DType::U8).and_then(|bytes| bytes.view(0, &layout)).map_err(exception)
    }

    /// Makes the stream that a DLPack consumer named wait for the contents.
    fn hand_over(&self, py: Python<'_>, stream: Option<isize>) -> PyResult<()> {
        let refuse = |why: &str| Err(PyValueError::new_err(format!("stream {why}")));
        let (rows, handle) = match (&self.owner, stream) {
            (_, None | Some(-1)) if self.device.is_cpu() => return Ok(()),
            _ if self.device.is_cpu() => return refuse("must be None for an array on the host"),
            (_, Some(0)) => return refuse("0 is ambiguous; the legacy default stream is 1"),
            (_, Some(..-1)) => return refuse("must be None, -1, 1, 2 or a stream's handle"),
            (_, Some(-1)) => return Ok(()),
            (Owner::Rows(rows), None | Some(1)) => (rows, 0),
            (Owner::Rows(rows), Some(handle)) => (rows, handle as usize),
            _ => return Err(PyBufferError::new_err("export a device array from its producer")),
        };
        // SAFETY: the protocol has the consumer name a live stream of the array's device.
        let stream = unsafe { Stream::from_raw(self.device, handle) };
        detached(py, || rows.use_on(&stream))
    }
}

#[pymethods]
impl Array {
    /// Consumes a DLPack capsule of either version.
    #[staticmethod]
    fn from_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        dlpack::import(capsule)
    }

    #[staticmethod]
    fn from_numpy(array: &Bound<'_, PyUntypedArray>, dtype: &str) -> PyResult<Self> {
        ndarray::import(array, parse(dtype)?)
    }

    /// A NumPy view, whose `dtype` is any of the right size.
    fn to_numpy<'py>(
        this: &Bound<'py, Self>,
        dtype: &Bound<'py, PyArrayDescr>,
    ) -> PyResult<Bound<'py, PyAny>> {
        ndarray::export(this.clone(), dtype)
    }

    /// The same memory as another type of the same size, or without the right to write it.
    #[pyo3(signature = (dtype, writable = true))]
    fn reinterpret(this: &Bound<'_, Self>, dtype: &str, writable: bool) -> PyResult<Self> {
        let (array, dtype) = (this.get(), parse::<DType>(dtype)?);
        if dtype.size() != array.dtype.size()
            || matches!(array.owner, Owner::Rows(ref rows) if !rows.device().is_cpu())
        {
            return Err(PyValueError::new_err(format!(
                "cannot view {} as {dtype}",
                array.__repr__()
            )));
        }
        Ok(Self {
            shape: array.shape.clone(),
            strides: array.strides.clone(),
            dtype,
            writable: writable && array.writable,
            owner: Owner::Python { _object: this.clone().into_any().unbind() },
            ..*array
        })
    }

    /// A copy of a contiguous array. One from a device's producer is read on the default stream.
    fn copy_to(&self, py: Python<'_>, device: &str) -> PyResult<Self> {
        // SAFETY: `copy_of` has read all of its source when it returns.
        let (source, device) = (unsafe { self.as_input() }?, parse(device)?);
        detached(py, || hostgather::Array::copy_of(source, device)).map(Self::from)
    }

    fn has_contiguous_rows(&self) -> bool {
        let row_bytes = compact_strides(&self.shape, self.dtype).first().copied();
        let apart = || self.strides.first().copied() >= row_bytes;
        self.is_compact_from(0) || (self.is_compact_from(1) && apart())
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name()
    }

    /// The name of the device that holds the elements.
    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    #[getter]
    fn writable(&self) -> bool {
        self.writable
    }

    #[getter]
    fn element_size(&self) -> usize {
        self.dtype.size()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, array) = (this.py(), this.get());
        let moves = dl_device.is_some() && dl_device != Some(array.__dlpack_device__()?);
        if moves && (dl_device != Some(dlpack::HOST) || copy == Some(false)) {
            let message = format!(
                "an array on {} can be exported there, or copied to the host",
                array.device
            );
            return Err(PyBufferError::new_err(message));
        }
        let copied = moves || copy == Some(true);
        let device = if moves { Device::CPU } else { array.device };
        let exported = match copied {
            true => Bound::new(py, array.copy_to(py, &device.to_string())?)?,
            false => this.clone(),
        };
        exported.get().hand_over(py, stream)?;
        dlpack::export(exported, max_version.is_some_and(|(major, _)| major >= 1), copied)
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        dlpack::device_code(self.device)
    }

    fn __repr__(&self) -> String {
        format!("Array({} {:?}, {})", self.dtype, self.shape, self.device)
    }
}
