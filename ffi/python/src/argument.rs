//! The arrays that a caller passes: first found, then borrowed for the call's device and stream.
#![allow(unsafe_code)]

use std::ops::Deref;

use hostgather::binding::Strided;
use hostgather::{ArrayMut, ArrayRef, DType, Device};
use numpy::PyUntypedArray;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::call::exception;
use crate::framework::{Framework, Place};
use crate::ndarray;
use crate::package::package;

/// Any framework's array, or what NumPy can make one of.
pub struct Argument<'py> {
    pub object: Bound<'py, PyAny>,
    pub framework: Bound<'py, Framework>,
    pub place: Place<'py>,
    /// Its elements, if they were found with no Python code and are fit for their use.
    pub elements: Option<Strided>,
}

impl<'py> Argument<'py> {
    /// `None` unless it is a plain array of NumPy or of a framework with an exchange table.
    #[inline]
    pub fn peek(object: &Bound<'py, PyAny>, is_output: bool) -> Option<Self> {
        static EXCHANGING: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = object.py();
        let (framework, elements) = if let Ok(array) = object.cast_exact::<PyUntypedArray>() {
            let (elements, writable) = ndarray::peek(array)?;
            (writable || !is_output).then_some((Framework::numpy(py).ok()?.clone(), elements))?
        } else {
            let known = EXCHANGING.import(py, "hostgather._frameworks", "EXCHANGING").ok()?;
            let framework =
                known.get_item(object.get_type()).ok()??.cast_into::<Framework>().ok()?;
            let exchange = framework.get().exchange()?;
            let elements =
                if is_output { exchange.output(object) } else { exchange.input(object) }?;
            // Not complex tensors: torch may conjugate one lazily, by a flag that its memory does
            // not show.
            let is_plain = !matches!(elements.dtype, DType::Complex64 | DType::Complex128)
                && (exchange.serves_host || !elements.device.is_cpu());
            is_plain.then_some((framework, elements))?
        };
        let place = Place::Device(elements.device);
        Some(Self { object: object.clone(), framework, place, elements: Some(elements) })
    }

    fn by_adapter(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let framework = package!(py, "_frameworks", "of")?.call1((object,))?;
        let place = Place::named(framework.call_method1(intern!(py, "device_of"), (object,))?)?;
        Ok(Self {
            object: object.clone(),
            framework: framework.cast_into()?,
            place,
            elements: None,
        })
    }

    /// An array to read. If it is not plain, `convert` first gives it the type that its use needs.
    #[inline]
    fn input(
        object: &Bound<'py, PyAny>,
        convert: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        if let Some(plain) = Self::peek(object, false) {
            return Ok(plain);
        }
        let converted = convert()?;
        Self::peek(&converted, false).map_or_else(|| Self::by_adapter(&converted), Ok)
    }

    /// Rows to write, as they are.
    pub fn rows(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::peek(object, false).map_or_else(|| Self::by_adapter(object), Ok)
    }

    /// Ids or offsets.
    #[inline]
    pub fn integers(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::input(object, || package!(object.py(), "_arguments", "integers")?.call1((object,)))
    }

    /// Weights or gradients.
    #[inline]
    pub fn floats(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::input(object, || package!(object.py(), "_arguments", "floats")?.call1((object,)))
    }

    /// An array to fill.
    #[inline]
    pub fn output(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        Self::peek(object, true).map(Ok).unwrap_or_else(|| {
            package!(object.py(), "_arguments", "check_output")?.call1((object,))?;
            Self::by_adapter(object)
        })
    }
}

/// An argument's memory, for one call.
pub enum Memory<'py> {
    /// An array that is not used after the call returns, so a reference is enough.
    Referred(Strided, Bound<'py, PyAny>),
    /// An array that may have to outlive the call.
    Borrowed(Bound<'py, Array>),
}

impl Deref for Memory<'_> {
    type Target = Strided;

    #[inline]
    fn deref(&self) -> &Strided {
        match self {
            Self::Referred(elements, _) => elements,
            Self::Borrowed(array) => array.get(),
        }
    }
}

impl<'py> Memory<'py> {
    /// What a loan must keep.
    pub fn borrowed(&self) -> Option<&Bound<'py, Array>> {
        match self {
            Self::Referred(..) => None,
            Self::Borrowed(array) => Some(array),
        }
    }

    /// # Safety
    /// Work that is given the array must be run by `Loans::lend`, with this among its arrays.
    #[inline]
    pub unsafe fn as_input(&self) -> PyResult<ArrayRef<'_>> {
        // SAFETY: `self` keeps the elements during the call, and its loan from then on. As with any
        // array in Python, keeping other threads away from it is left to the program.
        unsafe {
            match self {
                Self::Referred(elements, _) => elements.as_input().map_err(exception),
                Self::Borrowed(array) => array.get().as_input(),
            }
        }
    }

    /// # Safety
    /// As for [`as_input`](Self::as_input), and it must be one of a [`Lane`]'s outputs.
    #[inline]
    pub unsafe fn as_output(&self) -> PyResult<ArrayMut<'_>> {
        // SAFETY: as in `as_input`. A referred output is new or was found writable by
        // `Argument::output`, and a borrowed one checks that itself.
        unsafe {
            match self {
                Self::Referred(elements, _) => elements.as_output().map_err(exception),
                Self::Borrowed(array) => array.get().as_output(),
            }
        }
    }
}

/// Where a call's work goes: the host, or a stream of a device.
pub struct Lane<'py> {
    pub device: Device,
    handle: usize,
    /// The framework whose current stream it is, unless the caller named the stream.
    current_of: Option<Bound<'py, Framework>>,
}

impl<'py> Lane<'py> {
    /// On the caller's `stream`, or else on the one that `framework` is using.
    #[inline]
    pub fn new(
        device: Device,
        framework: &Bound<'py, Framework>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let (handle, current_of) = match stream {
            Some(stream) => {
                let handle_of = package!(stream.py(), "_devices", "handle_of")?;
                (handle_of.call1((stream,))?.extract()?, None)
            }
            None if device.is_cpu() => (0, None),
            None => (Framework::current_stream(framework, device)?, Some(framework.clone())),
        };
        Ok(Self { device, handle, current_of })
    }

    /// The stream of work whose rows and ids are on these devices. `None` if it stays on the host.
    #[inline]
    pub fn stream(&self, rows: Device, ids: Device) -> Option<hostgather::Stream> {
        // SAFETY: the handle is a framework's current stream on that device, or one that the program
        // passed as such. The rules for captured gathers are in the documentation of `gather`.
        unsafe { hostgather::binding::stream_of_call(rows, ids, self.handle) }
    }

    /// Whether `framework`'s arrays are ready for this stream, and its allocator orders them by it.
    fn is_current_in(&self, framework: &Bound<'py, Framework>) -> bool {
        self.current_of.as_ref().is_some_and(|leader| leader.is(framework))
    }

    /// The memory of a plain argument that needs neither a copy nor a wait.
    #[inline]
    fn as_it_is(&self, argument: Argument<'py>) -> PyResult<Result<Memory<'py>, Argument<'py>>> {
        let Argument { object, framework, .. } = &argument;
        match (argument.elements.as_ref().map(|found| found.device), framework.get().exchange()) {
            (Some(device), _) if device.is_cpu() => {
                let elements = argument.elements.expect("they have a device");
                Ok(Ok(Memory::Referred(elements, argument.object)))
            }
            (Some(device), Some(exchange))
                if device == self.device && self.is_current_in(framework) =>
            {
                Ok(Ok(Memory::Borrowed(Bound::new(object.py(), exchange.borrow(object)?)?)))
            }
            _ => Ok(Err(argument)),
        }
    }

    /// An array to read, without gaps: where it is if this lane's kernels can read it, and on the
    /// host if not.
    #[inline]
    pub fn input(&self, mut argument: Argument<'py>) -> PyResult<Memory<'py>> {
        argument.elements.take_if(|elements| !elements.is_compact());
        self.as_it_is(argument)?.map(Ok).unwrap_or_else(
            |Argument { object, framework, place, .. }| {
                let py = object.py();
                let memory = match !self.device.is_cpu() && place.device() == self.device {
                    true => framework.call_method1(intern!(py, "lend"), (object, self.handle)),
                    false => framework.call_method1(intern!(py, "to_host"), (object,)),
                };
                Ok(Memory::Borrowed(memory?.cast_into()?))
            },
        )
    }

    /// An array to fill, which came from [`Argument::output`].
    #[inline]
    pub fn output(&self, argument: Argument<'py>) -> PyResult<Memory<'py>> {
        self.as_it_is(argument)?.map(Ok).unwrap_or_else(|Argument { object, framework, .. }| {
            self.borrow(&framework, &object).map(Memory::Borrowed)
        })
    }

    /// An array to fill, which `framework` has just allocated on this lane's device.
    pub fn new_output(
        &self,
        framework: &Bound<'py, Framework>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Memory<'py>> {
        if !self.is_current_in(framework) {
            return self.borrow(framework, object).map(Memory::Borrowed);
        }
        // The framework's allocator reuses memory in stream order, so a reference is enough.
        let elements = match framework.get().exchange().and_then(|exchange| exchange.peek(object)) {
            Some(elements) => elements,
            None => Strided::clone(self.borrow(framework, object)?.get()),
        };
        Ok(Memory::Referred(elements, object.clone()))
    }

    fn borrow(
        &self,
        framework: &Bound<'py, Framework>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Array>> {
        let memory = framework.call_method1(intern!(object.py(), "borrow"), (object, self.handle));
        Ok(memory?.cast_into()?)
    }
}
