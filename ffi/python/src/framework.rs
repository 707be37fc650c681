//! What a call needs of a framework: its stream, its allocator, and its arrays both ways.
//!
//! NumPy and the frameworks with DLPack's exchange table are served here. For any other, each step
//! is a method of its Python adapter.

use std::sync::OnceLock;

use hostgather::{DType, Device};
use numpy::PyArrayDescr;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};

use crate::array::Array;
use crate::call::parse;
use crate::exchange::Exchange;
use crate::ndarray;
use crate::package::package;

/// The base class of the package's adapters.
#[pyclass(frozen, subclass, module = "hostgather._native")]
#[derive(Default)]
pub struct Framework {
    exchange: OnceLock<Py<Exchange>>,
    /// Takes an array, for a framework that counts the writes to each.
    write_counter: OnceLock<Py<PyAny>>,
}

#[pymethods]
impl Framework {
    #[new]
    #[pyo3(signature = (*_arguments))]
    fn new(_arguments: &Bound<'_, PyTuple>) -> Self {
        Self::default()
    }

    fn use_exchange(&self, exchange: Py<Exchange>) {
        _ = self.exchange.set(exchange);
    }

    fn use_write_counter(&self, counter: Py<PyAny>) {
        _ = self.write_counter.set(counter);
    }
}

impl Framework {
    #[inline]
    pub fn numpy(py: Python<'_>) -> PyResult<&Bound<'_, Self>> {
        static NUMPY: PyOnceLock<Py<Framework>> = PyOnceLock::new();
        NUMPY.import(py, "hostgather._frameworks", "NUMPY")
    }

    pub fn torch(py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        Ok(package!(py, "_frameworks", "named")?.call1(("torch",))?.cast_into()?)
    }

    #[inline]
    pub fn exchange(&self) -> Option<&Exchange> {
        self.exchange.get().map(Py::get)
    }

    /// Tells the framework that `array` is being overwritten. By that count autograd refuses a saved
    /// tensor that has changed, and a table over the array refills its caches.
    #[inline]
    pub fn count_write(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let counter = self.write_counter.get();
        counter.map_or(Ok(()), |counter| counter.call1(array.py(), (array,)).map(drop))
    }

    /// The handle of the stream that the framework would put work for `device` on.
    pub fn current_stream(this: &Bound<'_, Self>, device: Device) -> PyResult<usize> {
        match this.get().exchange() {
            Some(exchange) => exchange.stream(this.py(), device),
            None => this
                .call_method1(intern!(this.py(), "current_stream"), (device.to_string(),))?
                .extract(),
        }
    }

    /// A new array on `device` for the current stream, if the framework lends its allocator.
    pub fn empty<'py>(
        this: &Bound<'py, Self>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = this.py();
        if let Some(exchange) = this.get().exchange() {
            return exchange.allocate(py, shape, dtype, device).map(Some);
        }
        let arguments = (PyTuple::new(py, shape)?, dtype.name(), device.to_string());
        Ok(Some(this.call_method1(intern!(py, "empty"), arguments)?).filter(|new| !new.is_none()))
    }

    /// The library's own `rows` as one of the framework's arrays, without a copy.
    #[inline]
    pub fn give<'py>(
        this: &Bound<'py, Self>,
        rows: hostgather::Array,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, is_on_host) = (this.py(), rows.device().is_cpu());
        match this.get().exchange() {
            Some(exchange) if is_on_host && exchange.serves_host => exchange.give(py, rows),
            _ if is_on_host && this.is(Self::numpy(py)?) => {
                let descriptor = numpy_type(py, rows.dtype())?;
                ndarray::export(Bound::new(py, Array::from(rows))?, descriptor)
            }
            _ => this.call_method1(intern!(py, "adopt"), (Array::from(rows),)),
        }
    }
}

#[inline]
fn numpy_type(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static TYPES: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; DType::ALL.len()];
    let find = || {
        let named = package!(py, "_frameworks.numpy", "dtype_named")?;
        PyResult::Ok(named.call1((dtype.name(),))?.cast_into()?.unbind())
    };
    Ok(TYPES[dtype as usize].get_or_try_init(py, find)?.bind(py))
}

/// Where an array is, or is wanted.
#[derive(Clone)]
pub enum Place<'py> {
    Device(Device),
    /// The name of a torch device that there is no kernel for. Its arrays pass through the host.
    TorchOnly(Bound<'py, PyAny>),
}

impl<'py> Place<'py> {
    /// From one of the package's full names, among which those of torch alone are a subclass of `str`.
    pub fn named(name: Bound<'py, PyAny>) -> PyResult<Self> {
        match name.cast_exact::<PyString>() {
            Ok(text) => parse(text.to_str()?).map(Self::Device),
            Err(_) => Ok(Self::TorchOnly(name)),
        }
    }

    pub fn name(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        match self {
            Self::Device(device) => PyString::new(py, &device.to_string()).into_any(),
            Self::TorchOnly(name) => name.clone(),
        }
    }

    /// The device that the library works on for this place.
    #[inline]
    pub fn device(&self) -> Device {
        match self {
            Self::Device(device) => *device,
            Self::TorchOnly(_) => Device::CPU,
        }
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        matches!(self, Self::Device(device) if device.is_cpu())
    }
}
